"""Quantizing a merged model so that it keeps its tuning. Start reading at `calibrate.py`.

- `grid.py` says which values a format can store.
- `rounding.py` chooses a matrix's codes, and fits its scales, on the host.
- `store.py` holds the rounded matrices on disk.
- `teacher.py` runs the tuned model, and `tuning.py` tunes the scales against its logits.
"""
