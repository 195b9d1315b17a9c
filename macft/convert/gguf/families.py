"""The families that GGUF is written for. The tests compare each with transformers, in llama.cpp itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gguf

from macft.errors import MacftError, listing
from macft.models.architecture import Architecture
from macft.models.configs import setting
from macft.models.families.family import Pairs
from macft.models.families.verified import interval

Settings = dict[str, Any]
_BIASES = ("attention_bias", "attention_out_bias", "mlp_bias")


@dataclass(frozen=True)
class GgufFamily:
    name: str
    """llama.cpp's, for the architecture."""
    activation: str | None = "silu"
    ropes: tuple[str, ...] = ("yarn",)
    """The rope types that it runs beside the plain one."""
    pairs_neighbours: bool = False
    """Whether its rope turns neighbouring features together, where transformers pairs a head's two halves."""
    has_window: bool = False
    period: int | None = None
    """It takes the last of every so many layers to have no window."""
    biases: tuple[str, ...] = ()
    """The config's switches for biases that it heeds."""
    shifted: str = ""
    """A pattern for the norms that it stores with one added."""
    names: Callable[[Any], Pairs] = lambda _: ()
    """Patterns for what the gguf library cannot name within a block, and their names. Two names get half each."""
    settings: Callable[[Any], Settings] = lambda _: {}
    """For the header, beyond what the shapes tell."""
    needs: Callable[[Any], Settings] = lambda _: {}
    """Config keys that llama.cpp does not read, and the values that it assumes."""

    @property
    def kind(self) -> gguf.MODEL_ARCH | None:
        """None if this version of the gguf library does not know it."""
        return next((kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name), None)


def _gemma_scale(config: Any, largest: int) -> Settings:
    """llama.cpp knows the 27B model, which scales its queries otherwise, by its number of layers."""
    is_largest = config.num_hidden_layers == largest
    return {
        "query_pre_attn_scalar": config.hidden_size // config.num_attention_heads if is_largest else config.head_dim
    }


def _gemma4_settings(config: Any) -> Settings:
    return {
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": setting(config, "hidden_size_per_layer_input", default=0),
    }


def _gemma4_needs(config: Any) -> Settings:
    """llama.cpp shares the keys of the last two layers that have any: one with a window, then one without."""
    kinds, own = list(config.layer_types), config.num_hidden_layers - config.num_kv_shared_layers
    if config.num_kv_shared_layers:
        kinds[own - 2 : own] = ["sliding_attention", "full_attention"]
    is_causal = config.use_bidirectional_attention != "all"
    return {"layer_types": kinds} | ({} if is_causal else {"use_bidirectional_attention": None})


def _ministral_settings(config: Any) -> Settings:
    rope = config.rope_parameters
    beta = float(rope.get("llama_4_scaling_beta") or 0)
    for_ollama = {f"rope.scaling.{key}": float(rope.get(key) or 0) for key in ("mscale", "mscale_all_dim")}
    return for_ollama | {
        "rope.scaling_beta": beta,
        "attention.temperature_scale": beta,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def _sections(config: Any) -> Settings:
    """With text alone, every section has the same position."""
    return {"rope.dimension_sections": [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0]}


def _state_space(heads: int, head_dim: int, state: int, groups: int, kernel: int) -> Settings:
    sizes = {"time_step_rank": heads, "inner_size": heads * head_dim, "state_size": state}
    return {f"ssm.{key}": value for key, value in (sizes | {"group_count": groups, "conv_kernel": kernel}).items()}


def _mamba_needs(config: Any) -> Settings:
    low, high = config.time_step_limit or (0, math.inf)
    return {"mamba_proj_bias": False} | ({} if low == 0 and high > 1e30 else {"time_step_limit": None})


def _qwen3_5_settings(config: Any) -> Settings:
    values = config.linear_num_value_heads, config.linear_value_head_dim
    keys = config.linear_key_head_dim, config.linear_num_key_heads
    return (
        _state_space(*values, *keys, config.linear_conv_kernel_dim)
        | _sections(config)
        | interval(config.to_dict())
        | {"attention.head_count_kv": config.num_key_value_heads}
    )


def _qwen3_5_needs(config: Any) -> Settings:
    period = interval(config.to_dict())["full_attention_interval"]
    kinds = [
        "linear_attention" if (index + 1) % period else "full_attention" for index in range(config.num_hidden_layers)
    ]
    size = -(-config.linear_value_head_dim // 32) * 32  # Its heads are reordered, in whole blocks of weights.
    return {"layer_types": kinds, "linear_value_head_dim": size, "linear_key_head_dim": size}


def _granite_settings(config: Any) -> Settings:
    sizes = config.mamba_n_heads, config.mamba_d_head, config.mamba_d_state, config.mamba_n_groups, config.mamba_d_conv
    return _state_space(*sizes) | {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
        "rope.scaling.finetuned": config.position_embedding_type == "rope",  # llama.cpp's switch for any rope at all.
    }


def _granite_names(config: Any) -> Pairs:
    shared = "_shexp" if config.num_local_experts else ""
    return (
        *_MAMBA_NAMES,
        (r"shared_mlp\.input_linear\.weight", f"ffn_gate{shared}.weight ffn_up{shared}.weight"),
        (r"shared_mlp\.output_linear", f"ffn_down{shared}"),
        (r"block_sparse_moe\.router", "ffn_gate_inp"),
    )


def _nemotron_settings(config: Any) -> Settings:
    sizes = config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size, config.n_groups, config.conv_kernel
    routing = {
        "expert_weights_norm": config.norm_topk_prob,
        "expert_weights_scale": float(config.routed_scaling_factor),
    }
    return _state_space(*sizes) | routing | {"expert_shared_count": config.n_shared_experts}


_TIME_STEP = (r".*\.dt_bias", "ssm_dt.bias")
_MAMBA_NAMES = (_TIME_STEP, (r".*\.A_log", "ssm_a"), (r".*\.D$", "ssm_d"))
_NEMOTRON_NAMES = (
    *_MAMBA_NAMES,
    (r"mixer\.(conv1d|norm)", r"ssm_\1"),
    (r"mixer\.(in|out)_proj", r"ssm_\1"),
    (r"mixer\.([qkv])_proj", r"attn_\1"),
    (r"mixer\.o_proj", "attn_output"),
    (r"mixer\.(up|down)_proj", r"ffn_\1"),
    (r"mixer\.shared_experts\.(up|down)_proj", r"ffn_\1_shexp"),
    (r"mixer\.gate\.e_score_correction_bias", "exp_probs_b.bias"),
    (r"mixer\.gate", "ffn_gate_inp"),
)
_NEMOTRON_NEEDS: Settings = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_bias": False}
_NEMOTRON_NEEDS |= {"n_group": 1, "moe_latent_size": None}
_GEMMA4_NAMES = (
    (r"router\.scale", "ffn_gate_inp.scale"),
    (r"router\.per_expert_scale", "ffn_down_exps.scale"),
    ("layer_scalar", "layer_output_scale.weight"),
)
_LLAMA = GgufFamily(
    "llama", ropes=("linear", "llama3", "yarn"), pairs_neighbours=True, biases=("attention_bias", "mlp_bias")
)
_GEMMA = GgufFamily("gemma3", "gelu_tanh", ("linear",), has_window=True, period=6, shifted=r"norm\.weight$")
_GEMMA4 = GgufFamily(
    "gemma4",
    "gelu_tanh",
    ("proportional",),
    has_window=True,
    names=lambda _: _GEMMA4_NAMES,
    settings=_gemma4_settings,
    needs=_gemma4_needs,
)
_QWEN3_5 = GgufFamily(
    "qwen35",
    ropes=(),
    shifted=r"(?<!linear_attn\.)norm\.weight$",
    names=lambda _: (_TIME_STEP,),
    settings=_qwen3_5_settings,
    needs=_qwen3_5_needs,
)

# By the type of the text model.
GGUF_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "ministral3": GgufFamily("mistral3", pairs_neighbours=True, settings=_ministral_settings),
    "qwen2": GgufFamily("qwen2"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3_moe": GgufFamily(
        "qwen3moe", needs=lambda _: {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
    ),
    "qwen3_vl_text": GgufFamily("qwen3vl", ropes=(), settings=_sections),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="qwen35moe"),
    "gemma2": replace(_GEMMA, name="gemma2", ropes=(), period=2, needs=lambda config: _gemma_scale(config, 46)),
    "gemma3_text": replace(_GEMMA, needs=lambda config: _gemma_scale(config, 62)),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi": GgufFamily("phi2", "gelu_tanh", ()),
    "phi3": GgufFamily("phi3", ropes=("longrope",)),
    "gpt2": GgufFamily(
        "gpt2", "gelu_tanh", needs=lambda _: {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    ),
    "smollm3": GgufFamily(
        "smollm3",
        pairs_neighbours=True,
        needs=lambda config: {"no_rope_layers": [int(index % 4 < 3) for index in range(config.num_hidden_layers)]},
    ),
    "olmo3": GgufFamily("olmo2", has_window=True, period=4),
    "seed_oss": GgufFamily("seed_oss", ropes=(), biases=("attention_bias",)),
    "lfm2": GgufFamily(
        "lfm2",
        None,
        (),
        settings=lambda config: {"shortconv.l_cache": config.conv_L_cache},
        needs=lambda _: {"conv_bias": False},
    ),
    "gpt_oss": GgufFamily(
        "gpt-oss",
        has_window=True,
        period=2,
        biases=("attention_bias",),
        names=lambda _: ((r"self_attn\.sinks", "attn_sinks.weight"),),
        needs=lambda _: {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    ),
    "granitemoehybrid": GgufFamily(
        "granitehybrid",
        ropes=(),
        pairs_neighbours=True,
        names=_granite_names,
        settings=_granite_settings,
        needs=lambda config: _mamba_needs(config) | {"mamba_n_groups": 1, "mamba_expand": 2},
    ),
    "nemotron_h": GgufFamily(
        "nemotron_h",
        None,
        names=lambda _: _NEMOTRON_NAMES,
        settings=_nemotron_settings,
        needs=lambda config: _mamba_needs(config) | _NEMOTRON_NEEDS,
    ),
}


def gguf_family(architecture: Architecture) -> GgufFamily:
    """Refuses a model that llama.cpp would compute otherwise."""
    config, refusal = architecture.config, f"GGUF is not written for this {architecture.model_type} model"
    family = GGUF_FAMILIES.get(config.model_type)
    if not family or not architecture.family.verified:
        names = listing((name.removesuffix("_text") for name in GGUF_FAMILIES), len(GGUF_FAMILIES))
        raise MacftError(f"{refusal}. It is for the families {names}.")
    if family.name == "nemotron_h" and any(block.experts for block in architecture.blocks):
        family = replace(family, name="nemotron_h_moe")
    if family.name == "granitehybrid" and all(block.attention for block in architecture.blocks):
        family = replace(family, name="granitemoe" if config.num_local_experts else "granite")
    if family.kind is None:
        raise MacftError(f"The gguf package is too old for {architecture.model_type}. Upgrade it.")
    needs = {key: False for key in _BIASES if key not in family.biases and setting(config, key)} | family.needs(config)
    if family.period:
        kinds = ["sliding_attention"] * (family.period - 1) + ["full_attention"]
        needs["layer_types"] = [kinds[index % family.period] for index in range(architecture.num_layers)]
    if wrong := [key for key, value in needs.items() if getattr(config, key, value) != value]:
        raise MacftError(f"{refusal}: llama.cpp would ignore its {listing(wrong)}.")
    if architecture.activation != family.activation:
        raise MacftError(f"{refusal}: llama.cpp would ignore its activation, {architecture.activation}.")
    if family.name == "gemma2" and not (architecture.tied and architecture.attention_cap and architecture.logit_cap):
        raise MacftError(f"{refusal}: llama.cpp needs both of its soft caps, and a tied head.")
    return family
