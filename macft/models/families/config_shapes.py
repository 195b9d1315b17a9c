"""A block's sizes as its config gives them.

The sizes of attention and of recurrences always come from here. The shapes of the weights do only for a plan that is
made before any weight is fetched, and they are exact for the verified families.
"""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, NoReturn

from macft.errors import MacftError
from macft.models.blocks import Attention, Recurrence, Shapes
from macft.models.configs import layer_config, setting
from macft.models.families.family import Family
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import estimated_packed_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_RECURRENT_KINDS = ("linear_attention", "mamba")
_CONVOLVING_KINDS = (*_RECURRENT_KINDS, "conv")
_MLP_ONLY_KINDS = ("moe", "mlp")
_USUAL_CONVOLUTION_WIDTH = 4
# MXFP4 has one byte of scale for every 32 values.
_MXFP4_SCALE_BITS = 0.25


def layer_kind(config: PreTrainedConfig, index: int) -> str:
    """Returns a layer's entry in `layer_types`. Without that list, the config's sliding window is for all layers."""
    kinds = setting(config, "layer_types", "layers_block_type")
    if not kinds:
        return "sliding_attention"
    return str(kinds[index])


def attention_of(config: PreTrainedConfig, index: int) -> Attention | None:
    """Returns the sizes of a layer's attention, or None if it has none."""
    kind = layer_kind(config, index)
    layer = layer_config(config, index)
    num_heads = setting(layer, "num_attention_heads")
    if not num_heads or kind in _CONVOLVING_KINDS or kind in _MLP_ONLY_KINDS:
        return None

    head_dim = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
    if not head_dim:
        head_dim = layer.hidden_size // num_heads

    window = None
    if kind == "sliding_attention":
        window = setting(layer, "sliding_window") or None
    if window and setting(layer, "local_attention"):
        window += 1  # ModernBERT's number counts the tokens on each side, and not the token itself.
    return Attention(num_heads, setting(layer, "num_key_value_heads", default=num_heads), head_dim, window)


def recurrence_of(config: PreTrainedConfig) -> Recurrence | None:
    """Returns the sizes of the model's recurrent layers, or None if it has none."""
    gated_delta_heads = setting(config, "linear_num_value_heads")
    if gated_delta_heads:
        return Recurrence(gated_delta_heads, config.linear_key_head_dim, config.linear_value_head_dim)

    state_size = setting(config, "ssm_state_size", "mamba_d_state", "state_size")
    if not state_size:
        return None
    mamba2_heads = setting(config, "mamba_num_heads", "mamba_n_heads", "num_heads")
    if mamba2_heads:
        return Recurrence(mamba2_heads, state_size, setting(config, "mamba_head_dim", "mamba_d_head", "head_dim"))
    # The first Mamba has a state for each channel.
    channels = config.hidden_size * setting(config, "mamba_expand", "expand", default=2)
    return Recurrence(channels, state_size, 1)


def block_weights(
    config: PreTrainedConfig, family: Family, index: int, bits: int | None, is_mxfp4: bool
) -> dict[str, StoredWeight]:
    """Returns a block's matrices and norms, which have shapes and cannot be read.

    `bits` is what the config says that the weights are stored at. With `is_mxfp4`, only the experts are quantized.
    """
    weights = {}
    for path, shape in _matrix_shapes(config, family, index).items():
        weights[f"{path}.weight"] = _matrix(shape, bits, is_mxfp4)

    attention = attention_of(config, index)
    for norm in family.shapes.norms:
        if "self_attn" not in norm:
            weights[f"{norm}.weight"] = StoredWeight((config.hidden_size,), _refuse_to_read)
        elif attention:
            weights[f"{norm}.weight"] = StoredWeight((attention.head_dim,), _refuse_to_read)

    if layer_kind(config, index) in _CONVOLVING_KINDS:
        weights["conv1d.weight"] = StoredWeight((config.hidden_size, 1, _USUAL_CONVOLUTION_WIDTH), _refuse_to_read)
    return weights


def _matrix(shape: tuple[int, ...], bits: int | None, is_mxfp4: bool) -> StoredWeight:
    is_experts = len(shape) == 3
    if not bits or (is_mxfp4 and not is_experts):
        return StoredWeight(shape, _refuse_to_read)
    if is_mxfp4:
        packed_bytes = estimated_packed_bytes(math.prod(shape), bits, _MXFP4_SCALE_BITS)
    else:
        packed_bytes = estimated_packed_bytes(math.prod(shape), bits)
    return StoredWeight(shape, _refuse_to_read, packed_bytes, bits)


def _refuse_to_read(_rows: object) -> NoReturn:
    raise MacftError("This model's weights have not been read.")


def _matrix_shapes(config: PreTrainedConfig, family: Family, index: int) -> Shapes:
    """Returns a block's matrices under the family's names. The functions below give them under Llama's."""
    usual_shapes = _token_mixer(config, family, index) | _feed_forward(config, index)
    shapes: Shapes = {}
    for path, (*experts, outputs, inputs) in usual_shapes.items():
        for pattern, replacement in family.shapes.modules:
            path = re.sub(pattern, replacement, path)
        if not path or family.is_unused(config, path, index):
            continue
        if path in shapes:  # Layers that have the same name are fused.
            outputs += shapes[path][-2]
        shapes[path] = (*experts, outputs, inputs)
    return shapes


def _token_mixer(config: PreTrainedConfig, family: Family, index: int) -> Shapes:
    """Returns the matrices of the part that mixes positions: a convolution, a recurrence or attention."""
    kind = layer_kind(config, index)
    hidden_size = config.hidden_size
    if kind == "conv":
        return {
            "conv.in_proj": (3 * hidden_size, hidden_size),
            "conv.out_proj": (hidden_size, hidden_size),
        }
    if kind in _RECURRENT_KINDS:
        recurrence = recurrence_of(config)
        return _recurrent_layer(config, recurrence) if recurrence else {}

    attention = attention_of(config, index)
    if not attention:
        return {}
    if setting(config, "kv_lora_rank"):
        return _latent_attention(config, attention)

    query_size = attention.heads * attention.head_dim
    key_size = attention.num_key_value_heads * attention.head_dim
    shapes: Shapes = {
        "self_attn.q_proj": (query_size, hidden_size),
        "self_attn.k_proj": (key_size, hidden_size),
    }
    keys_are_values = setting(config, "attention_k_eq_v") and kind == "full_attention"
    if not keys_are_values:
        shapes["self_attn.v_proj"] = (key_size, hidden_size)
    if family.shapes.gated_attention:
        shapes["self_attn.gate_proj"] = (query_size, hidden_size)
    shapes["self_attn.o_proj"] = (hidden_size, query_size)
    return shapes


def _recurrent_layer(config: PreTrainedConfig, recurrence: Recurrence) -> Shapes:
    hidden_size = config.hidden_size
    value_size = recurrence.heads * recurrence.value_size
    key_size = setting(config, "linear_num_key_heads", default=0) * recurrence.key_size
    if key_size:  # It is a gated delta layer.
        return {
            "linear_attn.in_proj_qkv": (2 * key_size + value_size, hidden_size),
            "linear_attn.in_proj_z": (value_size, hidden_size),
            "linear_attn.in_proj_b": (recurrence.heads, hidden_size),
            "linear_attn.in_proj_a": (recurrence.heads, hidden_size),
            "linear_attn.out_proj": (hidden_size, value_size),
        }
    key_size = setting(config, "n_groups", "mamba_n_groups") * recurrence.key_size
    return {
        "mamba.in_proj": (2 * value_size + 2 * key_size + recurrence.heads, hidden_size),
        "mamba.out_proj": (hidden_size, value_size),
    }


def _latent_attention(config: PreTrainedConfig, attention: Attention) -> Shapes:
    hidden_size = config.hidden_size
    query_size = attention.heads * attention.head_dim
    key_size = attention.heads * config.qk_nope_head_dim
    value_size = attention.heads * config.v_head_dim
    shapes: Shapes = {}
    if config.q_lora_rank:
        shapes["self_attn.q_a_proj"] = (config.q_lora_rank, hidden_size)
        shapes["self_attn.q_b_proj"] = (query_size, config.q_lora_rank)
    else:
        shapes["self_attn.q_proj"] = (query_size, hidden_size)
    shapes["self_attn.kv_a_proj_with_mqa"] = (config.kv_lora_rank + config.qk_rope_head_dim, hidden_size)
    shapes["self_attn.kv_b_proj"] = (key_size + value_size, config.kv_lora_rank)
    shapes["self_attn.o_proj"] = (hidden_size, value_size)
    return shapes


def _feed_forward(config: PreTrainedConfig, index: int) -> Shapes:
    """Returns the matrices of a block's MLP or experts, and of Gemma's small additions to them."""
    if setting(config, "mlp_hidden_act") and layer_kind(config, index) not in _MLP_ONLY_KINDS:
        return {}  # In Nemotron-H, an MLP is a block of its own.
    hidden_size = config.hidden_size

    num_experts = 0
    if _is_sparse(config, index):
        num_experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts")
    shapes: Shapes = {}
    if num_experts:
        shapes |= _mixture(config, num_experts)
    if not num_experts or setting(config, "enable_moe_block"):  # Gemma 4 has a dense MLP beside its experts.
        shapes |= _mlp("mlp", hidden_size, _dense_intermediate_size(config, index))

    per_layer_size = setting(config, "hidden_size_per_layer_input")
    if per_layer_size:
        shapes["per_layer_input_gate"] = (per_layer_size, hidden_size)
        shapes["per_layer_projection"] = (hidden_size, per_layer_size)
    laurel_rank = setting(config, "laurel_rank")
    if laurel_rank:
        shapes["laurel.linear_left"] = (laurel_rank, hidden_size)
        shapes["laurel.linear_right"] = (hidden_size, laurel_rank)
    return shapes


def _mixture(config: PreTrainedConfig, num_experts: int) -> Shapes:
    hidden_size = config.hidden_size
    intermediate_size = setting(config, "moe_intermediate_size", "intermediate_size")
    latent_size = setting(config, "moe_latent_size")
    one_expert = _mlp("mlp.experts", latent_size or hidden_size, intermediate_size)
    shapes: Shapes = {path: (num_experts, *shape) for path, shape in one_expert.items()}

    shared_size = setting(
        config, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
    )
    if not shared_size:
        shared_size = intermediate_size * setting(config, "n_shared_experts", default=0)
    shapes |= _mlp("mlp.shared_expert", hidden_size, shared_size)

    if latent_size:
        shapes["mlp.fc1_latent_proj"] = (latent_size, hidden_size)
        shapes["mlp.fc2_latent_proj"] = (hidden_size, latent_size)
    return shapes


def _mlp(path: str, hidden_size: int, intermediate_size: int | None) -> Shapes:
    if not intermediate_size:
        return {}
    return {
        f"{path}.gate_proj": (intermediate_size, hidden_size),
        f"{path}.up_proj": (intermediate_size, hidden_size),
        f"{path}.down_proj": (hidden_size, intermediate_size),
    }


def _is_sparse(config: PreTrainedConfig, index: int) -> bool:
    """Tells whether this layer has experts, if the model has any."""
    kinds = setting(config, "mlp_layer_types")
    if kinds:
        return bool(kinds[index] == "sparse")
    if (index + 1) % setting(config, "decoder_sparse_step", default=1) != 0:
        return False
    if index in setting(config, "mlp_only_layers", default=()) or layer_kind(config, index) == "mlp":
        return False
    return bool(setting(config, "enable_moe_block", default=True))


def _dense_intermediate_size(config: PreTrainedConfig, index: int) -> int:
    keys = ("shared_intermediate_size", "intermediate_size", "hidden_dim", "n_inner")
    size = setting(config, *keys, default=4 * config.hidden_size)
    if setting(config, "block_auto_adjust_ff_dim"):
        return _lfm2_intermediate_size(config, size)
    if setting(config, "use_double_wide_mlp") and index >= config.num_hidden_layers - config.num_kv_shared_layers:
        return int(2 * size)
    if isinstance(size, list):
        return int(size[index])
    return int(size)


def _lfm2_intermediate_size(config: PreTrainedConfig, stated_size: int) -> int:
    """Takes two thirds of the stated size. With a multiplier, scale that and rounds it up to a multiple."""
    size = int(2 * stated_size / 3)
    if config.block_ffn_dim_multiplier is None:
        return size
    size = int(config.block_ffn_dim_multiplier * size)
    multiple: int = config.block_multiple_of
    return math.ceil(size / multiple) * multiple
