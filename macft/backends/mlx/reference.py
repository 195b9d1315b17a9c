"""Running an export in plain mlx-lm or mlx-vlm, with none of macft's layers, to check that it loads and agrees."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_adapters, load_model

from macft.backends.devices import Device
from macft.backends.mlx.device import on_device, probe
from macft.data.examples import Tokens
from macft.files import read_json
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import spec_from_config


def mlx_lm_logits(base: Path, adapter: Path | None, sequences: Sequence[np.ndarray]) -> np.ndarray | None:
    """Returns the logits of all sequences, (tokens, vocab_size), or None if mlx-lm cannot read an adapter's base."""
    # A whole model's config must work as it was exported. An adapter's base may spell keys as mlx-lm would misread.
    config_overrides = config_for_mlx(spec_from_config(read_json(base / "config.json"))) if adapter else None
    with on_device(_default_device()):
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


def mlx_vlm_logits(folder: Path, tokens: Tokens) -> np.ndarray:
    """Returns the logits of a sequence with one image: (tokens, vocab_size)."""
    from mlx_vlm.utils import load_model as load_vision_model

    (image,) = tokens.images
    with on_device(_default_device()):
        model = load_vision_model(folder)
        model.set_dtype(mx.float32)
        model.eval()
        inputs = {name: mx.array(values) for name, values in image.pixel_inputs().items()}
        token_ids = mx.array([tokens.ids])
        if model.config.model_type == "gemma4":  # The other families find an image's tokens by their id.
            inputs["mm_token_type_ids"] = (token_ids == model.config.image_token_id).astype(mx.int32)
        return np.array(model(token_ids, inputs.pop("pixel_values"), None, **inputs).logits[0])


def _default_device() -> Device:
    device = probe("gpu" if mx.metal.is_available() else "cpu")
    assert isinstance(device, Device)
    return device
