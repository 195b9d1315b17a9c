"""Builds a tiny random model of any type that transformers has, with every kind of layer that the real one has."""

import dataclasses
import json
from typing import TYPE_CHECKING, Protocol

import torch
import transformers

from macft.json_types import JsonObject

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

VOCABULARY = 640
WINDOW = 12
"""The sliding window, in tokens."""
_ROPE_THETA = 500.0  # It is no type's default, so a backend that fails to read it gets other results.

# For each tiny value, the config keys that take it. A key is set only if the type's config has it.
_KEYS_BY_VALUE = {
    1024: "max_position_embeddings n_positions max_seq_len model_max_length",
    600: "vocab_size_per_layer_input",
    128: "hidden_size n_embd d_model lru_width intermediate_size_mlp ffn_hidden_size mamba_d_ssm",
    192: "intermediate_size shared_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank expert_ffn_hidden_size block_multiple_of dim_model_base",
    32: "head_dim v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head "
    "hidden_size_per_layer_input index_head_dim state_size ssm_state_size mamba_d_state",
    16: "qk_nope_head_dim qk_rope_head_dim rotary_dim laurel_rank chunk_size mamba_chunk_size attention_chunk_size",
    WINDOW: "sliding_window attention_window_size",
    8: "index_topk mamba_n_heads mamba_num_heads num_heads time_step_rank mamba_dt_rank",
    4: "num_hidden_layers n_layer n_layers num_attention_heads n_head n_heads linear_num_value_heads linear_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token top_k_experts moe_k "
    "moe_topk n_groups num_layers zero_expert_num",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers n_shared_experts",
}
_SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}

_LOCAL_GLOBAL: JsonObject = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR_FULL: JsonObject = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONV_FULL = {"layer_types": ["conv", "full_attention"] * 2}
_LATENT_ATTENTION = {"num_key_value_heads": 4, "head_dim": 16}
_YARN = {"rope_type": "yarn", "rope_theta": _ROPE_THETA, "factor": 4.0, "original_max_position_embeddings": 256}
_MROPE = {"rope_type": "default", "rope_theta": _ROPE_THETA, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1}
_QWEN3_5 = _LINEAR_FULL | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.25}}
_GEMMA4 = {
    **_LOCAL_GLOBAL,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 4.0,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
# These are set after the tiny values. They keep a type's sizes consistent, or turn on layers that it would lack.
_SETTINGS_BY_TYPE: dict[str, JsonObject] = {
    "afmoe": _LOCAL_GLOBAL,
    "bailing_hybrid": _LATENT_ATTENTION | {"layer_group_size": 2},
    "cohere2": _LOCAL_GLOBAL | {"sliding_window_pattern": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 128},
    },
    "deepseek_v2": _LATENT_ATTENTION,
    "deepseek_v3": _LATENT_ATTENTION,
    "deepseek_v32": _LATENT_ATTENTION,
    "dots1": {"max_window_layers": 4},
    "exaone4": _LOCAL_GLOBAL,
    "falcon_h1": {"mamba_n_heads": 4},
    "gemma2": _LOCAL_GLOBAL,
    "gemma3_text": _LOCAL_GLOBAL | {"query_pre_attn_scalar": 48},
    "gemma3n_text": _LOCAL_GLOBAL | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.7, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe_lite": {"num_key_value_heads": 4, "v_head_dim": 48},
    "glm_moe_dsa": _LATENT_ATTENTION,
    "gpt_neox": {"intermediate_size": 512},
    "gpt_oss": _LOCAL_GLOBAL | {"intermediate_size": 64, "rope_parameters": _YARN | {"truncate": False}},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE | _LINEAR_FULL | {"intermediate_size": 64, "position_embedding_type": "nope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": _LATENT_ATTENTION | _LINEAR_FULL,
    "laguna": _LOCAL_GLOBAL,
    "lfm2": _CONV_FULL,
    "lfm2_moe": _CONV_FULL,
    "longcat_flash": _LATENT_ATTENTION,
    "mellum": _LOCAL_GLOBAL,
    "mimo_v2_flash": {"head_dim": 48},
    "minicpm3": _LATENT_ATTENTION | {"tie_word_embeddings": False},
    "minimax": _LINEAR_FULL,
    "ministral3": {
        "sliding_window": None,
        "rope_parameters": {
            **_YARN,
            "llama_4_scaling_beta": 0.2,
            "original_max_position_embeddings": 16,
            "factor": 64.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "nemotron_h": {"sliding_window": None, "routed_scaling_factor": 2.5},
    "olmo3": {
        **_LOCAL_GLOBAL,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
            "full_attention": _YARN | {"rope_theta": 5e5},
        },
    },
    "olmo_hybrid": _LINEAR_FULL | {"linear_num_key_heads": 4},
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": {"mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_next": _LINEAR_FULL,
    "qwen3_vl_text": {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}},
}
# These are for a multimodal model's vision and audio towers, and for the projections from them.
_TOWER_SETTINGS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "depth": 1,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_heads": 2,
    "out_hidden_size": 128,
    "deepstack_visual_indexes": [0],
    "position_embedding_size": 16,
    "mm_embed_dim": 32,
    "output_proj_dims": 32,
    "mm_posemb_size": 16,
    "num_position_embeddings": 16,
}
_PROJECTOR_SETTINGS = {"out_hidden_size": 128, "projector_hidden_size": 32}


class ModelLoader(Protocol):
    """One of transformers' `AutoModelFor...` classes."""

    def from_config(self, config: "PreTrainedConfig") -> "PreTrainedModel": ...

    def from_pretrained(self, path: object, **options: object) -> "PreTrainedModel": ...


def tiny_config(model_type: str, **changes: object) -> "PreTrainedConfig":
    """Returns a type's config with tiny sizes. In a multimodal config, `changes` are to the text model."""
    default_config = transformers.AutoConfig.for_model(model_type)
    text_config = default_config.get_text_config()
    text_settings = _text_settings(text_config) | changes
    # The round trip makes a deep copy, which transformers is free to change.
    text_settings = json.loads(json.dumps(text_settings))
    if text_config is default_config:
        return transformers.AutoConfig.for_model(model_type, **text_settings)

    settings = {"text_config": text_settings | {"model_type": text_config.model_type}}
    for name in ("vision_config", "audio_config"):
        tower_config = getattr(default_config, name, None)
        if tower_config:
            settings[name] = _declared_in(tower_config, _TOWER_SETTINGS) | {"model_type": tower_config.model_type}
    settings |= _declared_in(default_config, _PROJECTOR_SETTINGS)
    return transformers.AutoConfig.for_model(model_type, **settings)


def _text_settings(default_config: "PreTrainedConfig") -> JsonObject:
    """Returns the settings that make a text model tiny."""
    settings = {"vocab_size": VOCABULARY, **_SPECIAL_TOKENS}
    for value, keys in _KEYS_BY_VALUE.items():
        settings |= dict.fromkeys(keys.split(), value)
    declared = _declared_in(default_config, settings)

    if getattr(default_config, "sliding_window", None) is None:  # The published models have none either.
        declared.pop("sliding_window", None)
    rope = getattr(default_config, "rope_parameters", None)
    if rope and rope.get("rope_type") == "default":
        declared["rope_parameters"] = rope | {"rope_theta": _ROPE_THETA}
    return declared | _SETTINGS_BY_TYPE.get(default_config.model_type, {})


def _declared_in(config: "PreTrainedConfig", settings: JsonObject) -> JsonObject:
    """Returns the settings that the config has a field for."""
    field_names = {field.name for field in dataclasses.fields(config)}
    return {key: value for key, value in settings.items() if key in field_names}


def language_model_loader(config: "PreTrainedConfig") -> ModelLoader:
    """Returns the class that loads this config's model with its lm_head."""
    if config.get_text_config() is config:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def random_model(config: "PreTrainedConfig", loader: ModelLoader) -> "PreTrainedModel":
    """Builds a model whose every weight is random, norms and biases too, so that none can be ignored unnoticed."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = loader.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):  # As in trained models, a state then lasts for many tokens.
                parameter.fill_(-4)
            if parameter.ndim < 2:
                parameter.add_(torch.randn_like(parameter) * 0.1)
            else:
                fan_in = parameter.shape[-1]
                parameter.normal_(0, fan_in**-0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                buffer.add_(torch.randn_like(buffer) * 0.1)
    return model
