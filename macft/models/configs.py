"""config.json, read through transformers so that both backends understand it alike, and spelled for other readers."""

import copy
import dataclasses
import re
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from macft.errors import MacftError, first_line
from macft.models.families.family import Family

_LARGEST_FLOAT = 3e38
# Keys that bear on training from scratch, on generating or on a head, and not on what the blocks compute.
_HARMLESS = re.compile(
    r"dropout|pdrop|jitter|initiali|_init_|init_scheme|token_id|aux_loss|output_router|use_cache|pretraining_tp|"
    r"^summary_|^mtp_|nextn|num_logits_to_keep|^time_step_(min|max|floor)$|rescale_prenorm|use_mamba|associative_scan|"
    r"^(mamba_)?chunk_size$|cache_dtype|residual_in_fp32|expert_overlap|^linear_(a_log|dt)_|max_position_embeddings|"
    r"model_max_length|tie_word_embeddings|deterministic_flash|sparse_pred|softmax_in_fp32|^legacy$"
)


def read_config(stored: dict[str, Any], origin: str) -> Any:
    from transformers import AutoConfig

    settings = {key: value for key, value in stored.items() if key not in ("quantization", "quantization_config")}
    try:
        return AutoConfig.for_model(**_plain(settings))
    except (StrictDataclassError, ValueError, TypeError, KeyError, ZeroDivisionError) as error:
        raise MacftError(f"{origin} is not a valid config: {first_line(error)}") from error


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first that the config has. A file may carry keys that its family ignores, as Llama does a sliding window."""
    known = [name for name in names if hasattr(type(config), name) or name in config.attribute_map]
    return next((value for name in known if (value := getattr(config, name, None)) is not None), default)


def uses_rope(config: Any) -> bool:
    """Granite's hybrid models carry rope's settings even where they have no positions."""
    return getattr(config, "position_embedding_type", "rope") == "rope"


def layer_config(config: Any, index: int) -> Any:
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


def meaning(config: Any) -> dict[str, Any]:
    """The values that bear on what a text model computes."""
    from transformers import PreTrainedConfig

    common = {item.name for item in dataclasses.fields(PreTrainedConfig)}
    keys = {item.name for item in dataclasses.fields(config)} - common | {"per_layer_config"}
    values = {
        key: value for key, value in _plain(config.to_dict()).items() if key in keys and not _HARMLESS.search(key)
    }
    return values | ({"rope_parameters": _rope_meaning(rope)} if (rope := values.get("rope_parameters")) else {})


def in_both_spellings(config: Any, family: Family, tied: bool) -> dict[str, Any]:
    """As transformers 5 reads it, and as mlx-lm and transformers 4 do."""
    spelled = {key: value for key, value in _plain(config.to_diff_dict()).items() if not key.startswith("_")}
    if (text := config.get_text_config()) is not config:
        spelled["text_config"] = in_both_spellings(text, family, tied) | {"model_type": text.model_type}
        return spelled | {"tie_word_embeddings": tied, "vocab_size": text.vocab_size}
    spelled["tie_word_embeddings"] = tied
    spelled |= {
        alias: spelled[key] for alias, key in config.attribute_map.items() if key in spelled and "expert" in key
    }
    return (
        spelled | _older_rope(spelled.get("rope_parameters")) | (family.mlx_config(spelled) if family.verified else {})
    )


def _older_rope(rope: dict[str, Any] | None) -> dict[str, Any]:
    if not rope:
        return {}
    older = {}
    if by_layer := [rope[kind] for kind in ("full_attention", "sliding_attention") if rope.get(kind)]:
        rope, older["rope_local_base_freq"] = by_layer[0], by_layer[-1]["rope_theta"]
    if len({layer.get("partial_rotary_factor") for layer in by_layer}) > 1:
        return {}  # There is no older spelling for that.
    outside = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in rope.items() if key not in outside}
        older["rope_scaling"] = scaling | {"type": rope["rope_type"]}
    return older | outside


def _rope_meaning(rope: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in rope.items() if key != "type" and value is not None}
    if "rope_type" not in given:
        return {kind: _rope_meaning(layer) for kind, layer in given.items() if isinstance(layer, dict)}
    return {"partial_rotary_factor": 1.0} | given


def _plain(value: Any) -> Any:
    """A deep copy that JSON can hold. transformers writes an infinity as an object, which mlx-lm cannot read."""
    if isinstance(value, dict):
        if "__float__" in value:
            return _plain(float(value["__float__"]))
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return min(value, _LARGEST_FLOAT) if isinstance(value, float) else copy.copy(value)
