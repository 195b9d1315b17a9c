"""Reading config.json through transformers, so that both backends understand it alike."""

from __future__ import annotations

import copy
import dataclasses
import re
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import StrictDataclassError

from macft.errors import MacftError, first_line
from macft.json_types import JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

QUANTIZATION_KEYS = ("quantization", "quantization_config")
"""The keys under which mlx-lm and transformers say how a checkpoint is quantized."""

# This stands in for infinity, which JSON lacks. It is just under the largest float32.
_LARGEST_FLOAT = 3e38
# Keys that bear on training from scratch, on generating or on a head, and not on what the blocks compute.
_HARMLESS_KEY = re.compile(
    r"dropout|pdrop|jitter|initiali|_init_|init_scheme|token_id|aux_loss|output_router|use_cache|pretraining_tp|"
    r"^summary_|^mtp_|nextn|num_logits_to_keep|^time_step_(min|max|floor)$|rescale_prenorm|use_mamba|associative_scan|"
    r"^(mamba_)?chunk_size$|cache_dtype|residual_in_fp32|expert_overlap|^linear_(a_log|dt)_|max_position_embeddings|"
    r"model_max_length|tie_word_embeddings|deterministic_flash|sparse_pred|softmax_in_fp32|^legacy$"
)


def read_config(config_json: JsonObject, origin: str) -> PreTrainedConfig:
    """Builds transformers' config object, without the quantization settings. `origin` names the config in errors."""
    from transformers import AutoConfig

    settings = {key: value for key, value in config_json.items() if key not in QUANTIZATION_KEYS}
    try:
        return AutoConfig.for_model(**plain_json(settings))
    except (StrictDataclassError, ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise MacftError(f"{origin} is not a valid config: {first_line(error)}") from error


def setting(config: PreTrainedConfig, *names: str, default: object = None) -> Any:
    """Returns the value of the first of these keys that the config's class declares and that is not None.

    A file may carry keys that its family ignores, as Llama's may a sliding window. Those do not count.
    """
    for name in names:
        is_declared = hasattr(type(config), name) or name in config.attribute_map
        if is_declared:
            value = getattr(config, name, None)
            if value is not None:
                return value
    return default


def uses_rope(config: PreTrainedConfig) -> bool:
    """Tells whether the rope settings apply. Granite's hybrid models carry them even where they have no positions."""
    return bool(getattr(config, "position_embedding_type", "rope") == "rope")


def layer_config(config: PreTrainedConfig, index: int) -> PreTrainedConfig:
    """Returns the config of one layer. It is the model's, unless the layers differ in their sizes."""
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config[index]
    return config


def significant_settings(config: PreTrainedConfig) -> JsonObject:
    """Returns the settings that bear on what a text model computes."""
    from transformers import PreTrainedConfig

    common_keys = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    family_keys = {field.name for field in dataclasses.fields(config)} - common_keys
    family_keys.add("per_layer_config")

    settings = {}
    for key, value in plain_json(config.to_dict()).items():
        if key in family_keys and not _HARMLESS_KEY.search(key):
            settings[key] = value
    if settings.get("rope_parameters"):
        settings["rope_parameters"] = _normalized_rope(settings["rope_parameters"])
    return settings


def _normalized_rope(rope: JsonObject) -> JsonObject:
    """Spells rope's settings in one way, so that two spellings of the same rope are equal."""
    stated = {key: value for key, value in rope.items() if key != "type" and value is not None}
    if "rope_type" in stated:
        return {"partial_rotary_factor": 1.0} | stated
    # The settings are given for each kind of layer.
    return {kind: _normalized_rope(settings) for kind, settings in stated.items() if isinstance(settings, dict)}


def plain_json(config_json: JsonObject) -> JsonObject:
    """Returns a deep copy that JSON can hold. transformers writes infinity as an object, which mlx-lm cannot read."""
    return {key: _plain_value(value) for key, value in config_json.items()}


def _plain_value(value: object) -> object:
    if isinstance(value, dict):
        if "__float__" in value:
            return _plain_value(float(value["__float__"]))
        return plain_json(value)
    if isinstance(value, list | tuple):
        return [_plain_value(item) for item in value]
    if isinstance(value, float):
        return min(value, _LARGEST_FLOAT)
    return copy.copy(value)
