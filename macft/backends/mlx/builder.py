"""Building mlx-lm's model with no weights, from a config that it must read as transformers does."""

import dataclasses
import re
from importlib import import_module
from importlib.util import find_spec

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import MODEL_REMAPPING

from macft.backends.mlx.layers.encoders import make_encoder
from macft.backends.refusals import library_errors, refusal
from macft.models.configs import significant_settings
from macft.models.portable_configs import config_for_mlx
from macft.models.spec import ModelSpec

# Config keys that mlx-lm need not read. The tensors' shapes show whether the sizes were heeded, and macft itself sees
# to biases, ropes, windows and the head.
_CHECKED_ELSEWHERE = re.compile(
    r"_(dim|rank|heads|experts)$|(hidden|intermediate|vocab)_size|bias$|^n_inner$|layer_types|block_type|rope_parameters|"
    r"sliding_window|^final_logit_softcapping$|max_window_layers|expand$"
)
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")


def build_model(spec: ModelSpec) -> nn.Module:
    """Returns the whole model. Its random weights are never evaluated, so they take no memory."""
    # The layers draw their first values from the global random state, which belongs to the calling program.
    high_word, low_word = mx.random.state[0].tolist()
    try:
        if spec.family.is_encoder:
            return make_encoder(spec)
        return _build_language_model(spec)
    finally:
        mx.random.seed(high_word << 32 | low_word)


def _build_language_model(spec: ModelSpec) -> nn.Module:
    family = spec.family
    config = config_for_mlx(spec)
    if family.mlx.refusal:
        raise refusal(spec, "MLX", family.mlx.refusal)
    if family.mlx.has_text_model_only:
        config = config["text_config"]
    model_type = MODEL_REMAPPING.get(config["model_type"], config["model_type"])
    module_name = f"mlx_lm.models.{model_type}"
    if not find_spec(module_name):
        raise refusal(spec, "MLX", "this version of mlx-lm does not have it")

    if family.verified:  # macft applies these settings itself, and mlx-lm fails on some of their values.
        text_config = config.get("text_config", config)
        text_config["rope_scaling"] = None
        text_config["final_logit_softcapping"] = None
        if family.mlx.activation:
            text_config.pop("layer_types", None)

    with library_errors(spec, "MLX", "building it"):
        module = import_module(module_name)
        model = module.Model(module.ModelArgs.from_dict(config))
    ignored = _ignored_setting(spec, model)
    if ignored:
        raise refusal(spec, "MLX", f"mlx-lm would ignore its {ignored}")
    if family.mlx.has_text_model_only:
        model = _TextPart(model)
    return model.eval()


class _TextPart(nn.Module):
    """Holds the backbone of one of mlx-lm's language models, under the name that mlx-vlm has for it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.language_model = model.model


def _ignored_setting(spec: ModelSpec, model: nn.Module) -> str | None:
    """Names a setting in the config that changes the model in transformers, but not in mlx-lm."""
    config = spec.config
    for key, required in spec.family.mlx.required_values:
        if getattr(config, key) != required:
            return key

    heeded = _heeded_keys(spec, model)
    defaults = significant_settings(type(config)())
    for key, value in significant_settings(config).items():
        if value != defaults.get(key) and key not in heeded and not _CHECKED_ELSEWHERE.search(key):
            return key

    if spec.family.verified:
        return None
    if spec.smallest_window < spec.max_position_embeddings and "sliding_window" not in heeded:
        return "sliding_window"
    return _ignored_rope_setting(spec, heeded)


def _heeded_keys(spec: ModelSpec, model: nn.Module) -> set[str]:
    """Returns the config keys that mlx-lm's `ModelArgs` have, or that macft applies for it."""
    heeded = set(spec.family.mlx.handled_keys)
    for module in model.modules():
        for attribute in vars(module).values():
            if dataclasses.is_dataclass(attribute):
                heeded.update(field.name for field in dataclasses.fields(attribute))
    heeded |= {key for alias, key in spec.config.attribute_map.items() if alias in heeded}
    if spec.family.mlx.activation:
        heeded.update(_ACTIVATION_KEYS)
    return heeded


def _ignored_rope_setting(spec: ModelSpec, heeded: set[str]) -> str | None:
    if not spec.family.mlx.keeps_rope or "rope_parameters" in heeded:
        return None
    for index in range(spec.num_hidden_layers):
        rope = spec.rope_parameters(index)
        if rope.get("rope_type", "default") != "default" and "rope_scaling" not in heeded:
            return f"rope type, {rope['rope_type']}"
        if rope.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in heeded:
            return "partial_rotary_factor"
    return None
