"""Exporting a run, an adapter or a model to another format. Start reading at `export.py`.

- `formats/` has the `ExportFormat` interface and one file for each format.
- `request.py`, `merging.py` and `stop_tokens.py` hold what the formats share.
- `quantizing/` rounds a merged model's matrices and tunes their scales, for the formats that quantize.
- `gguf/` reads and writes GGUF files, for the two formats that use them.
- `verification/` checks an export against its source before it is put in place.
- `hub/` uploads a run or an export to the Hugging Face Hub.
"""
