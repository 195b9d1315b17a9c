"""A model's config as other readers need it: transformers 4 and 5, and mlx-lm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from macft.json_types import JsonObject
from macft.models.configs import plain_json
from macft.models.families.family import Family
from macft.models.families.verified import head_dim
from macft.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def config_in_both_spellings(spec: ModelSpec) -> JsonObject:
    """Returns a config.json that has transformers 5's keys, and the older ones that transformers 4 and mlx-lm read.

    For example, it has both `rope_parameters` and `rope_theta`.
    """
    return _in_both_spellings(spec.full_config, spec.family, spec.tie_word_embeddings)


def config_for_mlx(spec: ModelSpec) -> JsonObject:
    """Returns the config from which mlx-lm builds this model."""
    config = config_in_both_spellings(spec)
    if not spec.family.verified:
        # These keys are not known to be harmless to transformers, so only mlx-lm gets them.
        config |= spec.family.mlx.config_keys(config)
        if "num_attention_heads" in config and "hidden_size" in config:
            # Many of mlx-lm's models have no default for these two.
            config = {"rope_scaling": None} | config | head_dim(config)

    wrapper_type = spec.family.mlx.model_type
    if wrapper_type and "text_config" not in config:
        # mlx-lm knows this text model only as part of another.
        return {"model_type": wrapper_type, "text_config": config, "tie_word_embeddings": spec.tie_word_embeddings}
    return config


def _in_both_spellings(config: PreTrainedConfig, family: Family, tie_word_embeddings: bool) -> JsonObject:
    settings = plain_json(config.to_diff_dict())
    settings = {key: value for key, value in settings.items() if not key.startswith("_")}

    text_config = config.get_text_config()
    if text_config is not config:
        settings["text_config"] = _in_both_spellings(text_config, family, tie_word_embeddings)
        settings["text_config"]["model_type"] = text_config.model_type
        settings["tie_word_embeddings"] = tie_word_embeddings
        settings["vocab_size"] = text_config.vocab_size
        return settings

    settings["tie_word_embeddings"] = tie_word_embeddings
    aliases = {}
    for alias, key in config.attribute_map.items():
        if key in settings and "expert" in key:
            aliases[alias] = settings[key]
    settings |= aliases

    older_keys = _older_rope_keys(settings.get("rope_parameters"))
    if family.verified:
        older_keys |= family.mlx.config_keys(settings)
    return settings | older_keys


def _older_rope_keys(rope: JsonObject | None) -> JsonObject:
    """Spells `rope_parameters` as transformers 4 did: `rope_theta`, `rope_scaling` and their like."""
    if not rope:
        return {}
    keys: JsonObject = {}
    by_layer_kind = [rope[kind] for kind in ("full_attention", "sliding_attention") if rope.get(kind)]
    if by_layer_kind:
        keys["rope_local_base_freq"] = by_layer_kind[-1]["rope_theta"]
        rotary_factors = {settings.get("partial_rotary_factor") for settings in by_layer_kind}
        if len(rotary_factors) > 1:
            return {}  # There is no older spelling for that.
    main_rope: JsonObject = by_layer_kind[0] if by_layer_kind else rope

    top_level = {key: main_rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in main_rope}
    if main_rope.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in main_rope.items() if key not in top_level}
        keys["rope_scaling"] = scaling | {"type": main_rope["rope_type"]}
    return keys | top_level
