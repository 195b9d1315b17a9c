"""mlx-lm's model, unevaluated, from a config that it reads as transformers does."""

import dataclasses
import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.utils import MODEL_REMAPPING

from macft.backends.mlx.arrays import to_host
from macft.backends.mlx.layers.encoders import make_encoder
from macft.backends.refusals import library_errors, refusal
from macft.models.architecture import Architecture, config_for_mlx
from macft.models.configs import meaning
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights

# The shapes of the tensors show whether these were heeded. Biases, ropes, windows and the head are seen to by macft.
_SEEN_OTHERWISE = re.compile(
    r"_(dim|rank|heads|experts)$|(hidden|intermediate|vocab)_size|bias$|^n_inner$|layer_types|block_type|rope_parameters|"
    r"sliding_window|^final_logit_softcapping$|max_window_layers|expand$"
)
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
_VALUES_ALWAYS_COMPARED = 1 << 16


def build(architecture: Architecture) -> Any:
    # The layers draw their first values from the global random state, which is not ours to move.
    high, low = mx.random.state[0].tolist()
    try:
        return make_encoder(architecture) if architecture.family.is_encoder else _language_model(architecture)
    finally:
        mx.random.seed(high << 32 | low)


def _language_model(architecture: Architecture) -> Any:
    config = config_for_mlx(architecture)
    name = f"mlx_lm.models.{MODEL_REMAPPING.get(config['model_type'], config['model_type'])}"
    if architecture.family.mlx_refusal or not find_spec(name):
        raise refusal(architecture, "MLX", architecture.family.mlx_refusal or "this version of mlx-lm does not have it")
    text = config.get("text_config", config)
    if architecture.family.verified:  # macft applies these itself, and mlx-lm fails on some.
        text |= {"rope_scaling": None, "final_logit_softcapping": None}
        if architecture.family.mlx_activation:
            text.pop("layer_types", None)
    with library_errors(architecture, "MLX", "building it"):
        library = import_module(name)
        model = library.Model(library.ModelArgs.from_dict(config))
    if key := _unread_key(architecture, model):
        raise refusal(architecture, "MLX", f"mlx-lm would ignore its {key}")
    return model.eval()


def _unread_key(architecture: Architecture, model: Any) -> str | None:
    family, config = architecture.family, architecture.config
    settings = [
        value for module in model.modules() for value in vars(module).values() if dataclasses.is_dataclass(value)
    ]
    read = {item.name for value in settings for item in dataclasses.fields(value)} | set(family.mlx_handled)
    read |= {key for alias, key in config.attribute_map.items() if alias in read}
    read.update(_ACTIVATION_KEYS if family.mlx_activation else ())
    if key := next((key for key, value in family.mlx_needs if getattr(config, key) != value), None):
        return key
    usual = meaning(type(config)())
    changed = (key for key, value in meaning(config).items() if value != usual.get(key))
    if key := next((key for key in changed if key not in read and not _SEEN_OTHERWISE.search(key)), None):
        return key
    if family.verified:
        return None
    if architecture.least_window < architecture.context and "sliding_window" not in read:
        return "sliding_window"
    for rope in map(architecture.rope_parameters, range(architecture.num_layers if family.mlx_keeps_rope else 0)):
        if rope.get("rope_type", "default") != "default" and not read & {"rope_scaling", "rope_parameters"}:
            return f"rope type, {rope['rope_type']}"
        if rope.get("partial_rotary_factor", 1) != 1 and not read & {"partial_rotary_factor", "rope_parameters"}:
            return "partial_rotary_factor"
    return None


def rewritten_tensor(weights: Weights) -> str | None:
    """One that mlx-lm changes on loading in a way that macft does not. Large ones are compared in two blocks."""
    architecture = weights.architecture
    if weights.is_mlx or architecture.stored_bits or architecture.family.is_encoder:
        return None
    model, stored = (
        build(architecture),
        {name: array for path in weights.paths for name, array in mx.load(str(path)).items()},
    )
    theirs = model.sanitize(stored) if hasattr(model, "sanitize") else stored
    del stored
    ends = architecture.blocks[0], architecture.blocks[-1]
    names = [
        f"{block.prefix}.{name}"
        for block in architecture.blocks
        for name, weight in block.weights.items()
        if np.prod(weight.shape) <= _VALUES_ALWAYS_COMPARED or (block in ends and len(weight.shape) < 3)
    ]
    for name in names + [name for name in weights.outside_blocks() if len(weights.stored[name].shape) < 2]:
        for mlx_name, values in architecture.mlx_layout.to_mlx(name, as_float32(weights.weight(name))):
            # A name that mlx-lm would not find is no danger: macft has found its place.
            found = to_host(theirs.pop(mlx_name)) if mlx_name in theirs else values
            if found.squeeze().shape != values.squeeze().shape or not np.allclose(found, values, 0.01, 1e-6):
                return name
    return None
