"""Running an export in plain mlx-lm, with none of macft's layers, to check that it loads there and agrees."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_adapters, load_model

from macft.backends.devices import Device
from macft.backends.mlx.device import on_device, probe
from macft.files import read_json
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import spec_from_config


def mlx_lm_logits(base: Path, adapter: Path | None, sequences: Sequence[np.ndarray]) -> np.ndarray | None:
    """Returns the logits of all sequences, (tokens, vocab_size), or None if mlx-lm cannot read an adapter's base."""
    device = probe("gpu" if mx.metal.is_available() else "cpu")
    assert isinstance(device, Device)
    # A whole model's config must work as it was exported. An adapter's base may spell keys as mlx-lm would misread.
    config_overrides = config_for_mlx(spec_from_config(read_json(base / "config.json"))) if adapter else None
    with on_device(device):
        try:
            model, _ = load_model(base, model_config=config_overrides)
        except ValueError:
            if adapter:
                return None
            raise
        model.set_dtype(mx.float32)
        if adapter:
            load_adapters(model, str(adapter))
        model.eval()

        logits = []
        for token_ids in sequences:
            # With no cache, mlx-lm does not share Gemma 3n's keys between layers.
            batch_logits = model(mx.array(token_ids[None]), cache=make_prompt_cache(model))
            logits.append(np.array(batch_logits[0]))
    return np.concatenate(logits)
