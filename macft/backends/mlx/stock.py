"""An export as plain mlx-lm runs it, with nothing of macft's."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_adapters, load_model

from macft.models.architecture import config_in_both_spellings, read_architecture


def outputs(base: Path, adapter: Path | None, labels: None, sequences: Sequence[np.ndarray]) -> np.ndarray:
    # An export's own config must stand as it is. An adapter's base may be in a spelling that mlx-lm misreads.
    model, _ = load_model(base, model_config=config_in_both_spellings(read_architecture(base)) if adapter else None)
    model.set_dtype(mx.float32)
    if adapter:
        load_adapters(model, str(adapter))
    model.eval()
    return np.concatenate([np.array(model(mx.array(tokens[None]))[0]) for tokens in sequences])
