"""A tiny random model of any type that transformers has, with every kind of layer that the real one has."""

import dataclasses
import json
from typing import Any

import torch
import transformers

VOCABULARY, WINDOW = 640, 12
# Each is used if the type's config has it.
_SMALL: dict[str, Any] = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
for _value, _keys in {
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
}.items():
    _SMALL |= dict.fromkeys(_keys.split(), _value)

_LOCAL_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR_FULL = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4, "head_dim": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
_SECTIONS = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1}
_GEMMA4 = _LOCAL_GLOBAL | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA4 |= {"final_logit_softcapping": 4.0, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_PARTICULAR: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "gemma2", "gpt_oss", "mellum", "laguna"), _LOCAL_GLOBAL),
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "minicpm3", "longcat_flash"), _LATENT
    ),
    **dict.fromkeys(("granite", "granitemoe"), _GRANITE),
    **dict.fromkeys(("qwen3_next", "minimax"), _LINEAR_FULL),
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text"),
        _LINEAR_FULL | {"rope_parameters": _SECTIONS | {"partial_rotary_factor": 0.25}},
    ),
    "bailing_hybrid": _LATENT | {"layer_group_size": 2},
    "cohere2": _LOCAL_GLOBAL | {"sliding_window_pattern": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 128},
    },
    "dots1": {"max_window_layers": 4},
    "falcon_h1": {"mamba_n_heads": 4},
    "gemma3_text": _LOCAL_GLOBAL | {"query_pre_attn_scalar": 48},
    "gemma3n_text": _LOCAL_GLOBAL | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.7, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe_lite": {"num_key_value_heads": 4, "v_head_dim": 48},
    "gpt_neox": {"intermediate_size": 512},
    "minicpm3": _LATENT | {"tie_word_embeddings": False},
    "gpt_oss": _LOCAL_GLOBAL | {"intermediate_size": 64, "rope_parameters": _YARN | {"truncate": False}},
    "granitemoehybrid": _GRANITE | _LINEAR_FULL | {"intermediate_size": 64, "position_embedding_type": "nope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": _LATENT | _LINEAR_FULL,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"head_dim": 48},
    "ministral3": {
        "sliding_window": None,
        "rope_parameters": _YARN
        | {
            "llama_4_scaling_beta": 0.2,
            "original_max_position_embeddings": 16,
            "factor": 64.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "nemotron_h": {"sliding_window": None, "routed_scaling_factor": 2.5},
    "olmo3": _LOCAL_GLOBAL
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
            "full_attention": _YARN | {"rope_theta": 5e5},
        }
    },
    "olmo_hybrid": _LINEAR_FULL | {"linear_num_key_heads": 4},
    "qwen3_moe": {"mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_vl_text": {"rope_parameters": _SECTIONS | {"mrope_section": [6, 5, 5]}},
}
_SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1, "head_dim": 16}
_SMALL_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "out_hidden_size": 128}
_SMALL_TOWER |= {"deepstack_visual_indexes": [0], "position_embedding_size": 16, "mm_embed_dim": 32}
_SMALL_TOWER |= {"output_proj_dims": 32, "mm_posemb_size": 16, "num_position_embeddings": 16}


def tiny_config(model_type: str, **changes: Any) -> Any:
    """`changes` are to the text model."""
    usual = transformers.AutoConfig.for_model(model_type)
    text = usual.get_text_config()
    settings = _declared(text, _SMALL)
    if getattr(text, "sliding_window", None) is None:  # As the published models have none.
        settings.pop("sliding_window", None)
    if (rope := getattr(text, "rope_parameters", None)) and rope.get("rope_type") == "default":
        settings["rope_parameters"] = rope | {"rope_theta": 500.0}  # No default, so that it cannot go unread.
    settings = json.loads(json.dumps(settings | _PARTICULAR.get(text.model_type, {}) | changes))
    if text is usual:
        return transformers.AutoConfig.for_model(model_type, **settings)
    parts = {name: getattr(usual, name) for name in ("vision_config", "audio_config") if getattr(usual, name, None)}
    towers = {name: _declared(part, _SMALL_TOWER) | {"model_type": part.model_type} for name, part in parts.items()}
    sizes = _declared(usual, {"out_hidden_size": 128, "projector_hidden_size": 32})
    return transformers.AutoConfig.for_model(
        model_type, text_config=settings | {"model_type": text.model_type}, **towers, **sizes
    )


def language_model_loader(config: Any) -> Any:
    is_wrapped = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def random_model(config: Any, loader: Any) -> Any:
    """Every weight is random, norms and biases too, so that none can be ignored unnoticed."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = loader.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):  # As in trained models, a state then lasts for many tokens.
                parameter.fill_(-4)
            if parameter.ndim < 2:
                parameter.add_(torch.randn_like(parameter) * 0.1)
            else:
                parameter.normal_(0, parameter.shape[1 if parameter.ndim == 2 else -1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                buffer.add_(torch.randn_like(buffer) * 0.1)
    return model


def _declared(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    names = {item.name for item in dataclasses.fields(config)}
    return {key: value for key, value in values.items() if key in names}
