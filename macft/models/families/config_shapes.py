"""A verified model's matrices and norms from its config alone, for a plan made before any weight is fetched."""

import math
import re
from typing import Any

from macft.errors import MacftError
from macft.models.blocks import Attention, Recurrence
from macft.models.configs import layer_config, setting
from macft.models.families.family import Family
from macft.models.weights.packed_formats import StoredWeight

Shapes = dict[str, tuple[int, ...]]


def layer_kind(config: Any, index: int) -> str:
    kinds = setting(config, "layer_types", "layers_block_type")
    return str(kinds[index]) if kinds else "sliding_attention"


def attention_of(config: Any, index: int) -> Attention | None:
    kind, own = layer_kind(config, index), layer_config(config, index)
    heads = setting(own, "num_attention_heads")
    if not heads or kind in ("linear_attention", "mamba", "conv", "moe", "mlp"):
        return None
    size = getattr(own, "qk_head_dim", None) or getattr(own, "head_dim", None) or own.hidden_size // heads
    window = setting(own, "sliding_window") if kind == "sliding_attention" else None
    if window and setting(own, "local_attention"):  # ModernBERT's counts the tokens on each side.
        window += 1
    return Attention(heads, setting(own, "num_key_value_heads", default=heads), size, window or None)


def recurrence_of(config: Any) -> Recurrence | None:
    if heads := setting(config, "linear_num_value_heads"):
        return Recurrence(heads, config.linear_key_head_dim, config.linear_value_head_dim)
    if not (state := setting(config, "ssm_state_size", "mamba_d_state", "state_size")):
        return None
    if heads := setting(config, "mamba_num_heads", "mamba_n_heads", "num_heads"):
        return Recurrence(heads, state, setting(config, "mamba_head_dim", "mamba_d_head", "head_dim"))
    return Recurrence(config.hidden_size * setting(config, "mamba_expand", "expand", default=2), state, 1)


def block_weights(
    config: Any, family: Family, index: int, bits: int | None, only_experts: bool
) -> dict[str, StoredWeight]:
    """`bits` is what the config says that the weights are stored at."""
    shapes: Shapes = {}
    for path, shape in (_mixer(config, family, index) | _feed_forward(config, index)).items():
        for pattern, replacement in family.modules:
            path = re.sub(pattern, replacement, path)
        if path and not ((unused := family.unused(config, index)) and re.search(unused, path)):
            shapes[path] = (*shape[:-2], shape[-2] + shapes.get(path, (0, 0))[-2], shape[-1])
    weights = {}
    for path, shape in shapes.items():
        own = bits if len(shape) == 3 or not only_experts else None
        size = own and int(math.prod(shape) * (own + (0.25 if only_experts else 0.5)) / 8)
        weights[f"{path}.weight"] = StoredWeight(shape, _absent, size, own)
    attention = attention_of(config, index)
    for norm in family.norms:
        if attention or "self_attn" not in norm:
            size = attention.head_dim if attention and "self_attn" in norm else config.hidden_size
            weights[f"{norm}.weight"] = StoredWeight((size,), _absent)
    if layer_kind(config, index) in ("linear_attention", "mamba", "conv"):
        weights["conv1d.weight"] = StoredWeight((config.hidden_size, 1, 4), _absent)
    return weights


def _mixer(config: Any, family: Family, index: int) -> Shapes:
    kind, hidden = layer_kind(config, index), config.hidden_size
    if kind == "conv":
        return {"conv.in_proj": (3 * hidden, hidden), "conv.out_proj": (hidden, hidden)}
    if kind in ("linear_attention", "mamba") and (state := recurrence_of(config)):
        values = state.heads * state.value_size
        if keys := setting(config, "linear_num_key_heads", default=0) * state.key_size:
            sizes = {"qkv": 2 * keys + values, "z": values, "b": state.heads, "a": state.heads}
            inputs = {f"linear_attn.in_proj_{name}": (size, hidden) for name, size in sizes.items()}
            return inputs | {"linear_attn.out_proj": (hidden, values)}
        keys = setting(config, "n_groups", "mamba_n_groups") * state.key_size
        return {"mamba.in_proj": (2 * values + 2 * keys + state.heads, hidden), "mamba.out_proj": (hidden, values)}
    if not (attention := attention_of(config, index)):
        return {}
    queries, keys = attention.heads * attention.head_dim, attention.num_key_value_heads * attention.head_dim
    shapes = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    if family.gated_attention:
        shapes["gate_proj"] = queries, hidden
    if setting(config, "attention_k_eq_v") and kind == "full_attention":
        del shapes["v_proj"]
    if rank := setting(config, "kv_lora_rank"):
        low, values = config.q_lora_rank, attention.heads * config.v_head_dim
        shapes = {"q_a_proj": (low, hidden), "q_b_proj": (queries, low)} if low else {"q_proj": (queries, hidden)}
        shapes["kv_a_proj_with_mqa"] = rank + config.qk_rope_head_dim, hidden
        shapes["kv_b_proj"], queries = (attention.heads * config.qk_nope_head_dim + values, rank), values
    return {f"self_attn.{name}": shape for name, shape in (shapes | {"o_proj": (hidden, queries)}).items()}


def _feed_forward(config: Any, index: int) -> Shapes:
    kind, hidden = layer_kind(config, index), config.hidden_size

    def mlp(path: str, inner: int | None, *stack: int, width: int = hidden) -> Shapes:
        if not inner:
            return {}
        inward = (*stack, inner, width)
        return {f"{path}.gate_proj": inward, f"{path}.up_proj": inward, f"{path}.down_proj": (*stack, width, inner)}

    shapes: Shapes = {}
    if setting(config, "mlp_hidden_act") and kind not in ("mlp", "moe"):  # There, an MLP is a block of its own.
        return {}
    count = setting(config, "num_local_experts", "num_experts", "n_routed_experts") if _is_sparse(config, index) else 0
    if count:
        inner, latent = (
            setting(config, "moe_intermediate_size", "intermediate_size"),
            setting(config, "moe_latent_size"),
        )
        shared = setting(
            config, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
        )
        shapes |= mlp("mlp.experts", inner, count, width=latent or hidden)
        shapes |= mlp("mlp.shared_expert", shared or inner * setting(config, "n_shared_experts", default=0))
        shapes |= {"mlp.fc1_latent_proj": (latent, hidden), "mlp.fc2_latent_proj": (hidden, latent)} if latent else {}
    if not count or setting(config, "enable_moe_block"):
        shapes |= mlp("mlp", _dense_width(config, index))
    if width := setting(config, "hidden_size_per_layer_input"):
        shapes |= {"per_layer_input_gate": (width, hidden), "per_layer_projection": (hidden, width)}
    if rank := setting(config, "laurel_rank"):
        shapes |= {"laurel.linear_left": (rank, hidden), "laurel.linear_right": (hidden, rank)}
    return shapes


def _is_sparse(config: Any, index: int) -> bool:
    if kinds := setting(config, "mlp_layer_types"):
        return bool(kinds[index] == "sparse")
    is_its_turn = (index + 1) % setting(config, "decoder_sparse_step", default=1) == 0
    is_dense = index in setting(config, "mlp_only_layers", default=()) or layer_kind(config, index) == "mlp"
    return is_its_turn and not is_dense and setting(config, "enable_moe_block", default=True)


def _dense_width(config: Any, index: int) -> int:
    names = ("shared_intermediate_size", "intermediate_size", "hidden_dim", "n_inner")
    inner = setting(config, *names, default=4 * config.hidden_size)
    if setting(config, "block_auto_adjust_ff_dim"):
        inner, factor = int(2 * inner / 3), config.block_ffn_dim_multiplier
        return (
            inner if factor is None else -(-int(factor * inner) // config.block_multiple_of) * config.block_multiple_of
        )
    if setting(config, "use_double_wide_mlp") and index >= config.num_hidden_layers - config.num_kv_shared_layers:
        return int(2 * inner)
    return int(inner[index] if isinstance(inner, list) else inner)


def _absent(_: Any) -> Any:
    raise MacftError("This model's weights have not been read.")
