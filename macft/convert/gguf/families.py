"""The model families that GGUF is written for. The tests compare each with transformers, in llama.cpp itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import gguf

from macft.errors import MacftError, listing
from macft.models.configs import setting
from macft.models.families.family import Pairs
from macft.models.families.verified import full_attention_interval
from macft.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

HeaderSettings = dict[str, bool | int | float | str | list[int] | list[bool] | None]
"""Values for a GGUF header, by their keys without the architecture's name in front. A value of None is not written."""
AssumedConfig = Mapping[str, object]
"""Keys of a transformers config that llama.cpp does not read, with the values that it assumes for them."""

_BIAS_SWITCHES = ("attention_bias", "attention_out_bias", "mlp_bias")


@dataclass(frozen=True)
class GgufFamily:
    """How llama.cpp runs one family of models. The functions take the text model's config."""

    name: str
    """llama.cpp's name for the architecture."""
    activation: str | None = "silu"
    rope_types: tuple[str, ...] = ("yarn",)
    """The kinds of RoPE scaling that it has."""
    interleaved_rope: bool = False
    """Whether its RoPE rotates neighbouring features together. transformers pairs the two halves of a head."""
    has_sliding_window: bool = False
    full_attention_interval: int | None = None
    """If set, it assumes that the last of every so many layers has no sliding window."""
    bias_switches: tuple[str, ...] = ()
    """The config's switches for biases that it supports."""
    norms_plus_one: str = ""
    """A regular expression for the norms whose weights it stores with one added."""
    tensor_names: Callable[[PreTrainedConfig], Pairs] = lambda _: ()
    """For tensors in a block that the gguf library cannot name: a regular expression, and its replacement.

    A replacement with two names splits the tensor's rows between them.
    """
    header_settings: Callable[[PreTrainedConfig], HeaderSettings] = lambda _: {}
    """The settings that it needs beyond those which follow from the model's shapes."""
    assumed_config: Callable[[PreTrainedConfig], AssumedConfig] = lambda _: {}
    """A model whose config differs from this is refused."""

    @property
    def model_arch(self) -> gguf.MODEL_ARCH | None:
        """The gguf library's constant for this architecture, or None if the installed version does not know it."""
        for model_arch, name in gguf.MODEL_ARCH_NAMES.items():
            if name == self.name:
                return model_arch
        return None


def gguf_family(spec: ModelSpec) -> GgufFamily:
    """Returns how llama.cpp runs a model, and refuses one that it would compute otherwise than transformers does."""
    refusal = f"GGUF is not written for this {spec.model_type} model"
    family = GGUF_FAMILIES.get(spec.config.model_type)
    if not family or not spec.family.verified:
        names = [name.removesuffix("_text") for name in GGUF_FAMILIES]
        raise MacftError(f"{refusal}. It is for the families {listing(names, len(names))}.")
    family = replace(family, name=_architecture_name(family, spec))
    if family.model_arch is None:
        raise MacftError(f"The gguf package is too old for {spec.model_type}. Upgrade it.")

    ignored_keys = _ignored_config_keys(family, spec)
    if ignored_keys:
        raise MacftError(f"{refusal}: llama.cpp would ignore its {listing(ignored_keys)}.")
    if spec.activation != family.activation:
        raise MacftError(f"{refusal}: llama.cpp would ignore its activation, {spec.activation}.")
    if family.name == "gemma2" and not (spec.tie_word_embeddings and spec.attention_cap and spec.logit_cap):
        raise MacftError(f"{refusal}: llama.cpp needs both of its soft caps, and a tied head.")
    return family


def _architecture_name(family: GgufFamily, spec: ModelSpec) -> str:
    """Returns llama.cpp's name for a model. In two families, that depends on the kinds of block that it has."""
    if family.name == "nemotron_h" and any(block.experts for block in spec.blocks):
        return "nemotron_h_moe"
    if family.name == "granitehybrid" and all(block.attention for block in spec.blocks):
        return "granitemoe" if spec.config.num_local_experts else "granite"
    return family.name


def _ignored_config_keys(family: GgufFamily, spec: ModelSpec) -> list[str]:
    """Returns the keys whose values in the model's config are not those that llama.cpp assumes."""
    config = spec.config
    assumed: dict[str, object] = {}
    for key in _BIAS_SWITCHES:
        if key not in family.bias_switches and setting(config, key):
            assumed[key] = False
    assumed.update(family.assumed_config(config))
    if family.full_attention_interval:
        assumed["layer_types"] = _layer_types(
            spec.num_hidden_layers, family.full_attention_interval, "sliding_attention"
        )
    return [key for key, value in assumed.items() if getattr(config, key, value) != value]


def _layer_types(num_layers: int, full_attention_interval: int, other_type: str) -> list[str]:
    """Returns transformers' `layer_types` for a model in which the last of every so many layers has full attention."""
    layer_types = [other_type] * num_layers
    for index in range(full_attention_interval - 1, num_layers, full_attention_interval):
        layer_types[index] = "full_attention"
    return layer_types


# Gemma

# llama.cpp recognises the 27B models, which scale their queries otherwise, by their number of layers.
_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62


def _gemma_query_scale(config: PreTrainedConfig, layers_of_27b: int) -> AssumedConfig:
    if config.num_hidden_layers == layers_of_27b:
        return {"query_pre_attn_scalar": config.hidden_size // config.num_attention_heads}
    return {"query_pre_attn_scalar": config.head_dim}


def _gemma4_header(config: PreTrainedConfig) -> HeaderSettings:
    return {
        "attention.sliding_window_pattern": [layer_type == "sliding_attention" for layer_type in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": setting(config, "hidden_size_per_layer_input", default=0),
    }


def _gemma4_assumed_config(config: PreTrainedConfig) -> AssumedConfig:
    layer_types = list(config.layer_types)
    if config.num_kv_shared_layers:
        # llama.cpp shares the keys of the last two layers that compute any: one with a window, and then one without.
        first_sharing_layer = config.num_hidden_layers - config.num_kv_shared_layers
        layer_types[first_sharing_layer - 2 : first_sharing_layer] = ["sliding_attention", "full_attention"]
    assumed: dict[str, object] = {"layer_types": layer_types}
    if config.use_bidirectional_attention == "all":
        assumed["use_bidirectional_attention"] = None
    return assumed


_GEMMA3 = GgufFamily(
    "gemma3",
    activation="gelu_tanh",
    rope_types=("linear",),
    has_sliding_window=True,
    full_attention_interval=6,
    norms_plus_one=r"norm\.weight$",
    assumed_config=lambda config: _gemma_query_scale(config, _GEMMA3_27B_LAYERS),
)
_GEMMA2 = replace(
    _GEMMA3,
    name="gemma2",
    rope_types=(),
    full_attention_interval=2,
    assumed_config=lambda config: _gemma_query_scale(config, _GEMMA2_27B_LAYERS),
)
_GEMMA4 = GgufFamily(
    "gemma4",
    activation="gelu_tanh",
    rope_types=("proportional",),
    has_sliding_window=True,
    tensor_names=lambda _: (
        (r"router\.scale", "ffn_gate_inp.scale"),
        (r"router\.per_expert_scale", "ffn_down_exps.scale"),
        ("layer_scalar", "layer_output_scale.weight"),
    ),
    header_settings=_gemma4_header,
    assumed_config=_gemma4_assumed_config,
)


# Llama and Mistral


def _ministral_header(config: PreTrainedConfig) -> HeaderSettings:
    rope = config.rope_parameters
    beta = float(rope.get("llama_4_scaling_beta") or 0)
    return {
        # Only Ollama reads the first two.
        "rope.scaling.mscale": float(rope.get("mscale") or 0),
        "rope.scaling.mscale_all_dim": float(rope.get("mscale_all_dim") or 0),
        "rope.scaling_beta": beta,
        "attention.temperature_scale": beta,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def _smollm3_assumed_config(config: PreTrainedConfig) -> AssumedConfig:
    # Every fourth layer has no RoPE. Despite the key's name, 1 marks a layer that has it.
    return {"no_rope_layers": [int(index % 4 != 3) for index in range(config.num_hidden_layers)]}


_LLAMA = GgufFamily(
    "llama",
    rope_types=("linear", "llama3", "yarn"),
    interleaved_rope=True,
    bias_switches=("attention_bias", "mlp_bias"),
)


# Hybrids with state-space or linear attention layers

_TIME_STEP_NAME = (r".*\.dt_bias", "ssm_dt.bias")
_MAMBA_NAMES = (_TIME_STEP_NAME, (r".*\.A_log", "ssm_a"), (r".*\.D$", "ssm_d"))
_UNBOUNDED_TIME_STEP = 1e30  # Any upper limit above this is as good as none.


def _state_space_header(*, heads: int, head_dim: int, state_size: int, groups: int, conv_kernel: int) -> HeaderSettings:
    return {
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_dim,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.conv_kernel": conv_kernel,
    }


def _mamba_assumed_config(config: PreTrainedConfig) -> dict[str, object]:
    assumed: dict[str, object] = {"mamba_proj_bias": False}
    lower_limit, upper_limit = config.time_step_limit or (0, math.inf)
    is_unlimited = lower_limit == 0 and upper_limit > _UNBOUNDED_TIME_STEP
    if not is_unlimited:
        assumed["time_step_limit"] = None
    return assumed


def _granite_header(config: PreTrainedConfig) -> HeaderSettings:
    settings = _state_space_header(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        state_size=config.mamba_d_state,
        groups=config.mamba_n_groups,
        conv_kernel=config.mamba_d_conv,
    )
    settings["attention.scale"] = float(config.attention_multiplier)
    settings["embedding_scale"] = float(config.embedding_multiplier)
    settings["residual_scale"] = float(config.residual_multiplier)
    settings["logit_scale"] = float(config.logits_scaling)
    # In this family, llama.cpp takes this key as its switch for having RoPE at all.
    settings["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    return settings


def _granite_tensor_names(config: PreTrainedConfig) -> Pairs:
    suffix = "_shexp" if config.num_local_experts else ""  # Beside experts, the MLP counts as a shared expert.
    return (
        *_MAMBA_NAMES,
        (r"shared_mlp\.input_linear\.weight", f"ffn_gate{suffix}.weight ffn_up{suffix}.weight"),
        (r"shared_mlp\.output_linear", f"ffn_down{suffix}"),
        (r"block_sparse_moe\.router", "ffn_gate_inp"),
    )


def _granite_assumed_config(config: PreTrainedConfig) -> AssumedConfig:
    return _mamba_assumed_config(config) | {"mamba_n_groups": 1, "mamba_expand": 2}


def _nemotron_header(config: PreTrainedConfig) -> HeaderSettings:
    settings = _state_space_header(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        state_size=config.ssm_state_size,
        groups=config.n_groups,
        conv_kernel=config.conv_kernel,
    )
    settings["expert_weights_norm"] = config.norm_topk_prob
    settings["expert_weights_scale"] = float(config.routed_scaling_factor)
    settings["expert_shared_count"] = config.n_shared_experts
    return settings


def _nemotron_assumed_config(config: PreTrainedConfig) -> AssumedConfig:
    return _mamba_assumed_config(config) | {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_bias": False,
        "n_group": 1,
        "moe_latent_size": None,
    }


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


# Qwen

_DEFAULT_MROPE_SECTIONS = (11, 11, 10)


def _mrope_header(config: PreTrainedConfig) -> HeaderSettings:
    """Returns the sections of multimodal RoPE. With text alone, they all have the same position."""
    sections = config.rope_parameters.get("mrope_section", _DEFAULT_MROPE_SECTIONS)
    return {"rope.dimension_sections": [*sections, 0]}


def _qwen3_5_header(config: PreTrainedConfig) -> HeaderSettings:
    settings = _state_space_header(
        heads=config.linear_num_value_heads,
        head_dim=config.linear_value_head_dim,
        state_size=config.linear_key_head_dim,
        groups=config.linear_num_key_heads,
        conv_kernel=config.linear_conv_kernel_dim,
    )
    settings |= _mrope_header(config)
    settings |= full_attention_interval(config.to_dict())
    settings["attention.head_count_kv"] = config.num_key_value_heads
    return settings


def _qwen3_5_assumed_config(config: PreTrainedConfig) -> AssumedConfig:
    period = full_attention_interval(config.to_dict())["full_attention_interval"]
    # The value heads are reordered after quantization, so each must fill whole blocks.
    block_size, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_1]
    head_dim = math.ceil(config.linear_value_head_dim / block_size) * block_size
    return {
        "layer_types": _layer_types(config.num_hidden_layers, period, "linear_attention"),
        "linear_value_head_dim": head_dim,
        "linear_key_head_dim": head_dim,
    }


_QWEN3_5 = GgufFamily(
    "qwen35",
    rope_types=(),
    norms_plus_one=r"(?<!linear_attn\.)norm\.weight$",
    tensor_names=lambda _: (_TIME_STEP_NAME,),
    header_settings=_qwen3_5_header,
    assumed_config=_qwen3_5_assumed_config,
)


GGUF_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "ministral3": GgufFamily("mistral3", interleaved_rope=True, header_settings=_ministral_header),
    "qwen2": GgufFamily("qwen2"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3_moe": GgufFamily(
        "qwen3moe",
        assumed_config=lambda _: {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True},
    ),
    "qwen3_vl_text": GgufFamily("qwen3vl", rope_types=(), header_settings=_mrope_header),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="qwen35moe"),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi": GgufFamily("phi2", activation="gelu_tanh", rope_types=()),
    "phi3": GgufFamily("phi3", rope_types=("longrope",)),
    "gpt2": GgufFamily(
        "gpt2",
        activation="gelu_tanh",
        assumed_config=lambda _: {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
    "smollm3": GgufFamily("smollm3", interleaved_rope=True, assumed_config=_smollm3_assumed_config),
    "olmo3": GgufFamily("olmo2", has_sliding_window=True, full_attention_interval=4),
    "seed_oss": GgufFamily("seed_oss", rope_types=(), bias_switches=("attention_bias",)),
    "lfm2": GgufFamily(
        "lfm2",
        activation=None,
        rope_types=(),
        header_settings=lambda config: {"shortconv.l_cache": config.conv_L_cache},
        assumed_config=lambda _: {"conv_bias": False},
    ),
    "gpt_oss": GgufFamily(
        "gpt-oss",
        has_sliding_window=True,
        full_attention_interval=2,
        bias_switches=("attention_bias",),
        tensor_names=lambda _: ((r"self_attn\.sinks", "attn_sinks.weight"),),
        assumed_config=lambda _: {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    ),
    "granitemoehybrid": GgufFamily(
        "granitehybrid",
        rope_types=(),
        interleaved_rope=True,
        tensor_names=_granite_tensor_names,
        header_settings=_granite_header,
        assumed_config=_granite_assumed_config,
    ),
    "nemotron_h": GgufFamily(
        "nemotron_h",
        activation=None,
        tensor_names=lambda _: _NEMOTRON_NAMES,
        header_settings=_nemotron_header,
        assumed_config=_nemotron_assumed_config,
    ),
}
"""The families, by the `model_type` of the text model."""
