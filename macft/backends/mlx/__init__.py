"""The MLX backend, for Metal and the CPU. It runs mlx-lm's models.

Start at `model_runner.py`. `model.py` and `blocks.py` put macft's `layers/` into the model that `builder.py` gets from
mlx-lm, and `tape.py` runs it forward and backward one block at a time.
"""

import os

# macOS ends long GPU work while the display is on. Its driver reads this once, so it is set before MLX loads.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
