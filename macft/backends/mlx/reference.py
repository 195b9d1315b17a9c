"""An export as plain mlx-lm runs it, with nothing of macft's."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_adapters, load_model

from macft.backends.devices import Device
from macft.backends.mlx.device import on_device, probe
from macft.models.architecture import config_for_mlx, read_architecture


def outputs(
    base: Path, adapter: Path | None, labels: None, sequences: Sequence[np.ndarray], _: int
) -> np.ndarray | None:
    """None if mlx-lm cannot read an adapter's base, which is no fault of the export."""
    device = probe("gpu" if mx.metal.is_available() else "cpu")
    assert isinstance(device, Device)
    with on_device(device):
        return _outputs(base, adapter, sequences)


def _outputs(base: Path, adapter: Path | None, sequences: Sequence[np.ndarray]) -> np.ndarray | None:
    # An export's own config must stand as it is. An adapter's base may be in a spelling that mlx-lm misreads.
    try:
        model, _ = load_model(base, model_config=config_for_mlx(read_architecture(base)) if adapter else None)
    except ValueError:
        if adapter:
            return None
        raise
    model.set_dtype(mx.float32)
    if adapter:
        load_adapters(model, str(adapter))
    model.eval()
    # With no cache, mlx-lm does not share Gemma 3n's keys between layers.
    return np.concatenate(
        [np.array(model(mx.array(tokens[None]), cache=make_prompt_cache(model))[0]) for tokens in sequences]
    )
