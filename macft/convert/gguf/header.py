"""The settings that llama.cpp reads from a GGUF file's header, and the RoPE tensors that stand in for some."""

import math

import numpy as np

from macft.convert.gguf.families import HeaderSettings
from macft.convert.gguf.layout import GgufLayout
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.configs import setting
from macft.models.rope import Rope
from macft.models.spec import ModelSpec

# Dividing a frequency by this stops its rotation.
_NO_ROTATION_DIVISOR = 1e30
# llama.cpp does not read YaRN's two betas from the file.
_YARN_BETA_FAST = 32
_YARN_BETA_SLOW = 1


def header_settings(layout: GgufLayout) -> HeaderSettings:
    """Returns the model's settings, and refuses a kind of RoPE that llama.cpp does not have for its family."""
    spec = layout.spec
    settings: HeaderSettings = {
        "context_length": _context_length(layout),
        "vocab_size": spec.vocab_size,
        "embedding_length": spec.hidden_size,
        "block_count": spec.num_hidden_layers,
    }
    settings |= _attention_settings(spec)
    if spec.vision and spec.vision.deepstack_layers:
        settings["n_deepstack_layers"] = spec.vision.deepstack_layers

    epsilon = setting(spec.config, "rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
    if layout.family.name in ("gpt2", "phi2"):
        settings["attention.layer_norm_epsilon"] = float(epsilon)
    else:
        settings["attention.layer_norm_rms_epsilon"] = float(epsilon)
    if spec.attention_cap is not None:
        settings["attn_logit_softcapping"] = float(spec.attention_cap)
    if spec.logit_cap is not None:
        settings["final_logit_softcapping"] = float(spec.logit_cap)

    settings |= _feed_forward_settings(layout)
    settings |= _rope_settings(layout)
    if layout.family.has_sliding_window:
        settings |= _sliding_window_settings(layout)
    settings |= layout.family.header_settings(spec.config)
    return {key: value for key, value in settings.items() if value is not None}


def rope_tensors(layout: GgufLayout) -> dict[str, np.ndarray]:
    """Returns the divisors of each unscaled RoPE frequency, for the kinds of scaling that a header cannot describe."""
    spec = layout.spec
    layer = _full_attention_layer(spec)
    parameters = spec.rope_parameters(layer)
    rope = spec.rope(layer)
    if rope is None:
        return {}
    if rope.long_frequencies is not None:
        return {
            "rope_factors_short.weight": _frequency_divisors(parameters, rope.frequencies),
            "rope_factors_long.weight": _frequency_divisors(parameters, rope.long_frequencies),
        }
    if parameters.get("rope_type") == "llama3" or layout.family.name == "gemma4":
        return {"rope_freqs.weight": _frequency_divisors(parameters, rope.frequencies)}
    return {}


def _frequency_divisors(parameters: JsonObject, frequencies: np.ndarray) -> np.ndarray:
    """Returns what the unscaled frequencies must be divided by to give `frequencies`: (rotated pairs,) float32."""
    pairs = len(frequencies)
    unscaled = float(parameters["rope_theta"]) ** -(np.arange(pairs) / pairs)
    divisors = np.full(pairs, _NO_ROTATION_DIVISOR)
    np.divide(unscaled, frequencies, out=divisors, where=frequencies > 0)
    return divisors.astype(np.float32)


def differences_from_transformers(layout: GgufLayout) -> list[str]:
    """Returns a message for each way in which llama.cpp runs this model otherwise than transformers does."""
    spec = layout.spec
    messages = []
    context_length = _context_length(layout)
    if context_length < spec.max_position_embeddings:
        if context_length == spec.longrope_threshold:
            cause = "picks longrope's factors by the context and not by the text"
        else:
            cause = "ignores this family's sliding window"
        messages.append(f"llama.cpp {cause}, so the file gives its context as {context_length:,} tokens.")
    if spec.rope_parameters(_full_attention_layer(spec)).get("truncate") is False:
        messages.append(
            "llama.cpp rounds the range over which yarn blends frequencies, so its outputs differ a little."
        )
    return messages


def _context_length(layout: GgufLayout) -> int:
    """Returns the longest context within which llama.cpp computes what transformers does."""
    spec = layout.spec
    length = spec.max_position_embeddings
    if not layout.family.has_sliding_window:
        length = min(length, spec.smallest_window)
    if spec.longrope_threshold:
        length = min(length, spec.longrope_threshold)
    return length


def _full_attention_layer(spec: ModelSpec) -> int:
    """Returns the first layer whose attention has no sliding window, or if all have one the first with attention."""
    windows = {index: block.attention.window for index, block in enumerate(spec.blocks) if block.attention}
    if not windows:
        raise MacftError(f"GGUF is not written for a {spec.model_type} model that has no attention.")
    for index, window in windows.items():
        if not window:
            return index
    return min(windows)


def _sliding_window_layer(spec: ModelSpec) -> int | None:
    """Returns the first layer whose attention has a sliding window, if any has."""
    for index, block in enumerate(spec.blocks):
        if block.attention and block.attention.window:
            return index
    return None


def _attention_settings(spec: ModelSpec) -> HeaderSettings:
    attention = spec.blocks[_full_attention_layer(spec)].attention
    assert attention
    key_value_heads = [block.attention.num_key_value_heads if block.attention else 0 for block in spec.blocks]
    return {
        "attention.head_count": attention.heads,
        "attention.head_count_kv": _one_or_per_layer(key_value_heads),
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
    }


def _feed_forward_settings(layout: GgufLayout) -> HeaderSettings:
    """Returns the sizes of the MLPs and the experts, which are the input sizes of their down projections."""
    shapes_by_block = _matrix_shapes(layout)
    widths = []
    for shapes in shapes_by_block:
        down_shape = shapes.get("ffn_down") or shapes.get("ffn_down_exps")
        widths.append(down_shape[-1] if down_shape else 0)
    settings: HeaderSettings = {"feed_forward_length": _one_or_per_layer(widths)}

    blocks_with_experts = [shapes for shapes in shapes_by_block if "ffn_down_exps" in shapes]
    if blocks_with_experts:
        shapes = blocks_with_experts[0]
        expert_count, _, expert_width = shapes["ffn_down_exps"]
        settings["expert_count"] = expert_count
        settings["expert_used_count"] = layout.spec.experts_per_token
        settings["expert_feed_forward_length"] = expert_width
        if "ffn_down_shexp" in shapes:
            settings["expert_shared_feed_forward_length"] = shapes["ffn_down_shexp"][-1]
    return settings


def _matrix_shapes(layout: GgufLayout) -> list[dict[str, tuple[int, ...]]]:
    """Returns the shapes of each block's matrices, by llama.cpp's names within a block, such as `ffn_down`."""
    shapes_by_block = []
    for block in layout.spec.blocks:
        shapes = {}
        for path, shape in block.matrices.items():
            gguf_name = layout.gguf_names(f"{block.prefix}.{path}.weight")[0]
            shapes[gguf_name.split(".")[2]] = shape  # As in blk.0.ffn_down.weight.
        shapes_by_block.append(shapes)
    return shapes_by_block


def _rope_settings(layout: GgufLayout) -> HeaderSettings:
    """Returns the RoPE settings of the layers with full attention."""
    spec = layout.spec
    layer = _full_attention_layer(spec)
    parameters = spec.rope_parameters(layer)
    rope = spec.rope(layer)
    if rope is None:
        return {}
    rope_type = _checked_rope_type(parameters, layout.family.rope_types)
    settings: HeaderSettings = {
        "rope.freq_base": float(parameters["rope_theta"]),
        "rope.dimension_count": 2 * len(rope.frequencies),
    }
    if rope_type == "linear":
        settings["rope.scaling.type"] = rope_type
        settings["rope.scaling.factor"] = float(parameters["factor"])
    elif rope_type == "longrope":
        settings["rope.scaling.original_context_length"] = rope.longrope_threshold
        settings["rope.scaling.attn_factor"] = float(rope.magnitude)
    elif rope_type == "yarn":
        settings |= _yarn_settings(parameters, rope, spec.max_position_embeddings)
    return settings


def _yarn_settings(parameters: JsonObject, rope: Rope, context_length: int) -> HeaderSettings:
    beta_fast = parameters.get("beta_fast") or _YARN_BETA_FAST
    beta_slow = parameters.get("beta_slow") or _YARN_BETA_SLOW
    if beta_fast != _YARN_BETA_FAST or beta_slow != _YARN_BETA_SLOW:
        raise MacftError("GGUF is not written for yarn with another beta_fast or beta_slow than the usual.")
    original_length = parameters.get("original_max_position_embeddings") or context_length
    factor = float(parameters.get("factor") or context_length / original_length)
    # llama.cpp applies YaRN's usual attention factor itself, so the file gives only what is left.
    usual_attention_factor = 1 + 0.1 * math.log(factor)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_length,
        "rope.scaling.attn_factor": rope.magnitude / usual_attention_factor,
    }


def _sliding_window_settings(layout: GgufLayout) -> HeaderSettings:
    """Returns the settings of the layers that have a sliding window, whose keys end in `_swa`."""
    spec = layout.spec
    layer = _sliding_window_layer(spec)
    if layer is None:
        return {}
    attention = spec.blocks[layer].attention
    assert attention
    parameters = spec.rope_parameters(layer)
    family_name = layout.family.name

    settings: HeaderSettings = {"attention.sliding_window": attention.window}
    if family_name != "gpt-oss":  # Only in that family does llama.cpp scale the RoPE of a layer with a window.
        _checked_rope_type(parameters, supported=())
        full_parameters = spec.rope_parameters(_full_attention_layer(spec))
        if family_name == "olmo2" and parameters["rope_theta"] != full_parameters["rope_theta"]:
            raise MacftError("GGUF is not written for an olmo3 model whose layers differ in rope_theta.")
        settings["rope.freq_base_swa"] = float(parameters["rope_theta"])
    if family_name == "gemma3":
        settings["rope.local.freq_base"] = settings["rope.freq_base_swa"]  # This is Ollama's name for it.
    if family_name == "gemma4":
        settings["attention.key_length_swa"] = attention.head_dim
        settings["attention.value_length_swa"] = attention.head_dim
        settings["rope.dimension_count_swa"] = attention.head_dim
    return settings


def _checked_rope_type(parameters: JsonObject, supported: tuple[str, ...]) -> str:
    """Returns the kind of RoPE scaling, and refuses one that is not among those supported."""
    rope_type = str(parameters.get("rope_type") or "default")
    # Dynamic scaling begins only past the context, so within it there is none.
    if rope_type not in ("default", "dynamic", *supported):
        raise MacftError(f"GGUF is not written for this model's rope type, {rope_type}.")
    return rope_type


def _one_or_per_layer(values: list[int]) -> int | list[int]:
    """Returns the single value if every layer has the same, and otherwise the list."""
    return values[0] if len(set(values)) == 1 else values
