"""The settings that llama.cpp reads from a GGUF file's header."""

import math
from typing import Any

import numpy as np

from macft.convert.gguf.families import Settings
from macft.convert.gguf.layout import GgufLayout
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.models.configs import setting

_NEVER_TURNS = 1e30


def header(layout: GgufLayout) -> Settings:
    """By key, without the architecture's name before it."""
    shape, family, config = layout.architecture, layout.family, layout.architecture.config
    attentions = [block.attention for block in shape.blocks]
    full, windowed = _attention_layers(shape)
    attention = attentions[full]
    assert attention
    epsilon = setting(config, "rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
    has_layer_norms = family.name in ("gpt2", "phi2")
    settings: Settings = {
        "context_length": _context(layout),
        "vocab_size": shape.vocab_size,
        "embedding_length": shape.hidden_size,
        "block_count": shape.num_layers,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": _one_or_each([each.num_key_value_heads if each else 0 for each in attentions]),
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        f"attention.layer_norm{'' if has_layer_norms else '_rms'}_epsilon": float(epsilon),
        "attn_logit_softcapping": shape.attention_cap and float(shape.attention_cap),
        "final_logit_softcapping": shape.logit_cap and float(shape.logit_cap),
    }
    settings |= _feed_forward(layout) | _rope(layout, full)
    if family.has_window and windowed is not None:
        settings |= _window(layout, windowed)
    return {key: value for key, value in (settings | family.settings(config)).items() if value is not None}


def rope_tensors(layout: GgufLayout) -> dict[str, np.ndarray]:
    """What each frequency is divided by, for the rope types that the header cannot describe."""
    shape, index = layout.architecture, _attention_layers(layout.architecture)[0]
    parameters, rope = shape.rope_parameters(index), shape.rope(index)
    if rope is None:
        return {}
    pairs = len(rope.frequencies)
    plain = float(parameters["rope_theta"]) ** -(np.arange(pairs) / pairs)
    tensors = {}
    if rope.long_frequencies is not None:
        tensors = {"rope_factors_short": rope.frequencies, "rope_factors_long": rope.long_frequencies}
    elif parameters.get("rope_type") == "llama3" or layout.family.name == "gemma4":
        tensors = {"rope_freqs": rope.frequencies}
    return {
        f"{name}.weight": np.divide(plain, turns, out=np.full(pairs, _NEVER_TURNS), where=turns > 0).astype(np.float32)
        for name, turns in tensors.items()
    }


def differences(layout: GgufLayout) -> list[str]:
    """Where llama.cpp runs a model otherwise than transformers does, and what the file does about it."""
    shape, context = layout.architecture, _context(layout)
    found = []
    if context < shape.context:
        cause = "ignores this family's sliding window"
        if context == shape.long_after:
            cause = "picks longrope's factors by the context and not by the text"
        found.append(f"llama.cpp {cause}, so the file gives its context as {context:,} tokens.")
    if shape.rope_parameters(_attention_layers(shape)[0]).get("truncate") is False:
        found.append("llama.cpp rounds the range over which yarn blends frequencies, so its outputs differ a little.")
    return found


def _attention_layers(shape: Architecture) -> tuple[int, int | None]:
    """A layer with the longest reach, and one with a window."""
    windows = {index: block.attention.window for index, block in enumerate(shape.blocks) if block.attention}
    if not windows:
        raise MacftError(f"GGUF is not written for a {shape.model_type} model that has no attention.")
    return max(windows, key=lambda index: not windows[index]), next((i for i in windows if windows[i]), None)


def _context(layout: GgufLayout) -> int:
    shape = layout.architecture
    return min(shape.context if layout.family.has_window else shape.least_window, shape.long_after or shape.context)


def _feed_forward(layout: GgufLayout) -> Settings:
    shape = layout.architecture
    matrices = [
        {layout.names(f"{block.prefix}.{path}.weight")[0].split(".")[2]: size for path, size in block.matrices.items()}
        for block in shape.blocks
    ]
    widths = [each.get("ffn_down", each.get("ffn_down_exps", (0,)))[-1] for each in matrices]
    settings: Settings = {"feed_forward_length": _one_or_each(widths)}
    if mixture := next((each for each in matrices if "ffn_down_exps" in each), None):
        settings |= {"expert_count": mixture["ffn_down_exps"][0], "expert_used_count": shape.experts_per_token}
        settings["expert_feed_forward_length"] = mixture["ffn_down_exps"][-1]
        settings["expert_shared_feed_forward_length"] = mixture.get("ffn_down_shexp", (None,))[-1]
    return settings


def _rope(layout: GgufLayout, index: int) -> Settings:
    parameters, rope = layout.architecture.rope_parameters(index), layout.architecture.rope(index)
    if rope is None:
        return {}
    kind, scaling = _rope_type(parameters, layout.family.ropes), dict[str, Any]()
    if kind == "linear":
        scaling = {"type": kind, "factor": float(parameters["factor"])}
    elif kind == "longrope":
        scaling = {"original_context_length": rope.long_after, "attn_factor": float(rope.magnitude)}
    elif kind == "yarn":
        original = parameters.get("original_max_position_embeddings") or layout.architecture.context
        factor = float(parameters.get("factor") or layout.architecture.context / original)
        if (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1) != (32, 1):
            raise MacftError("GGUF is not written for yarn with another beta_fast or beta_slow than the usual.")
        scaling = {"type": kind, "factor": factor, "original_context_length": original}
        scaling["attn_factor"] = rope.magnitude / (1 + 0.1 * math.log(factor))  # llama.cpp applies that much itself.
    settings = {"rope.freq_base": float(parameters["rope_theta"]), "rope.dimension_count": 2 * len(rope.frequencies)}
    return settings | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _window(layout: GgufLayout, index: int) -> Settings:
    shape, name = layout.architecture, layout.family.name
    attention, parameters = shape.blocks[index].attention, shape.rope_parameters(index)
    assert attention
    settings: Settings = {"attention.sliding_window": attention.window}
    if name != "gpt-oss":  # Only there does llama.cpp scale the rope of a layer with a window.
        _rope_type(parameters, ())
        full = shape.rope_parameters(_attention_layers(shape)[0])
        if name == "olmo2" and parameters["rope_theta"] != full["rope_theta"]:
            raise MacftError("GGUF is not written for an olmo3 model whose layers differ in rope_theta.")
        settings["rope.freq_base_swa"] = float(parameters["rope_theta"])
    if name == "gemma3":
        settings["rope.local.freq_base"] = settings["rope.freq_base_swa"]  # Ollama's name for it.
    if name == "gemma4":
        sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
        settings |= dict.fromkeys(sizes, attention.head_dim)
    return settings


def _rope_type(parameters: Settings, known: tuple[str, ...]) -> str:
    kind = str(parameters.get("rope_type") or "default")
    if kind not in ("default", "dynamic", *known):  # Dynamic scaling begins only past the context.
        raise MacftError(f"GGUF is not written for this model's rope type, {kind}.")
    return kind


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values
