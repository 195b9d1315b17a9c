"""MLX on Metal and the CPU, with the blocks of mlx-lm."""

import os

# macOS ends long GPU work while the display is on. Its driver reads this once, so it is set before MLX loads.
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
