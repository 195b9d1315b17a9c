"""Entries for types that are not verified, and that the census (`benchmarks/census.py`) found in need of one."""

from dataclasses import replace
from typing import Any

from macft.models.families import verified
from macft.models.families.family import Family

CHECKED = Family(verified=False, flat=False, mlx_keeps_rope=True)
_OWN_EXPERTS = "its experts do not follow transformers' interface for them"
_FUSED_CONVOLUTION = "transformers joins three stored convolutions into one, which macft does not"


def _entry(**particulars: Any) -> Family:
    return replace(CHECKED, **particulars)


def _window_pattern(text: dict[str, Any]) -> dict[str, Any]:
    letters = "".join("L" if kind == "sliding_attention" else "G" for kind in text["layer_types"])
    return {"sliding_window_pattern": letters if text["sliding_window"] else None}


def _neox_config(text: dict[str, Any]) -> dict[str, Any]:
    rope = text["rope_parameters"]
    return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}


def _deepseek_v2_config(text: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm has only yarn for it, which at a factor of 1 changes nothing."""
    is_plain = text["rope_parameters"]["rope_type"] == "default"
    return {"rope_scaling": {"type": "yarn", "factor": 1.0, "mscale_all_dim": 0}} if is_plain else {}


def _solar_config(text: dict[str, Any]) -> dict[str, Any]:
    factor = text["rope_parameters"].get("partial_rotary_factor", 1.0)
    return {"intermediate_size": 0, "first_k_dense_replace": 0, "partial_rotary_factor": factor}


def _minicpm3_config(text: dict[str, Any]) -> dict[str, Any]:
    return {"rope_scaling": {"original_max_position_embeddings": text["max_position_embeddings"]}}


_MAMBA = _entry(unadapted=("out_proj",))
_COHERE = _entry(logit_scale=lambda config: config.logit_scale)
_GRANITE = _entry(logit_scale=lambda config: 1 / config.logits_scaling)
_EXPERTS_BY_THAT_NAME = ((".experts.", ".experts."),)
_LATENT = _entry(unadapted=("kv_b_proj",), mlx_halves=verified.LATENT_HALVES, mlx_norm_eps=verified.LATENT_EPS)
_SPARSE_ATTENTION = _entry(refusal="the keys that it attends to depend on ties, which padding breaks otherwise")
_MIXTRAL_EXPERTS = (*verified.MIXTRAL_NAMES, (".experts.", ".switch_mlp."))
_EXAONE_NAMES = (
    *((f"^model.{ours}.", f"^transformer.{theirs}.") for ours, theirs in (("embed_tokens", "wte"), ("norm", "ln_f"))),
    ("^model.layers.", "^transformer.h."),
    (".o_proj.", ".out_proj."),
    (".self_attn.", ".attn.attention."),
    (".input_layernorm.", ".ln_1."),
    (".post_attention_layernorm.", ".ln_2."),
    *((f".{ours}_proj.", f".{theirs}.") for ours, theirs in (("gate", "c_fc_0"), ("up", "c_fc_1"), ("down", "c_proj"))),
)

CHECKED_FAMILIES: dict[str, Family] = {
    "afmoe": _entry(mlx_names=_EXPERTS_BY_THAT_NAME),
    "apertus": _entry(mlx_config=lambda _: {"mlp_bias": False, "post_norm": False, "qk_norm": True}),
    "bailing_hybrid": _entry(refusal=_FUSED_CONVOLUTION),
    "bitnet": _entry(mlx_refusal="mlx-lm takes its linear layers to be ternary"),
    "cohere": _COHERE,
    "cohere2": replace(_COHERE, mlx_config=verified.window_period),
    "dbrx": _entry(refusal=_OWN_EXPERTS),
    "deepseek_v2": _entry(mlx_norm_eps=verified.LATENT_EPS, mlx_config=_deepseek_v2_config),
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE_ATTENTION,
    "dots1": _entry(mlx_names=_EXPERTS_BY_THAT_NAME),
    "ernie4_5_moe": _entry(
        published=((".gate.moe_statics.", ".moe_statics."),), mlx_refusal="mlx-lm leaves out its routers' bias"
    ),
    "exaone": _entry(
        published=_EXAONE_NAMES,
        mlx_root="transformer",
        mlx_names=_EXAONE_NAMES,
        mlx_config=lambda text: {"num_layers": text["num_hidden_layers"], "layer_norm_epsilon": text["rms_norm_eps"]},
        mlx_handled=("num_hidden_layers", "rms_norm_eps"),
    ),
    "exaone4": _entry(mlx_config=_window_pattern),
    "exaone_moe": _entry(
        published=((".mlp.gate.e_score_", ".mlp.e_score_"),),
        mlx_config=lambda text: {"is_moe_layer": [kind == "sparse" for kind in text["mlp_layer_types"]]},
    ),
    "falcon_h1": replace(
        _MAMBA,
        logit_scale=lambda config: config.lm_head_multiplier,
        mlx_refusal="mlx-lm folds its multipliers into its weights",
    ),
    "falcon_mamba": _MAMBA,
    "gemma": _entry(mlx_activation="gelu"),
    "glm": _entry(mlx_keeps_rope=False),
    "glm_moe_dsa": _SPARSE_ATTENTION,
    "gpt_bigcode": _entry(
        mlx_activation="gelu", mlx_config=lambda text: {"n_inner": text["n_inner"] or 4 * text["n_embd"]}
    ),
    "gpt_neox": _entry(
        unused=lambda *_: r"attention\.(masked_)?bias$",
        mlx_root="model",
        mlx_names=(("^gpt_neox.layers.", "^gpt_neox.h."), ("^embed_out.", "^gpt_neox.embed_out.")),
        mlx_config=_neox_config,
        mlx_activation="gelu_tanh",
        mlx_keeps_rope=False,
    ),
    "gptj": _entry(unused=lambda *_: r"attn\.(masked_)?bias$", mlx_root="model"),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, published=verified.GRANITE_NAMES, mlx_names=(verified.GRANITE_ROUTER,)),
    "jamba": _entry(mlx_refusal="mlx-lm weighs its experts otherwise than transformers does"),
    "kimi_linear": _entry(refusal=_FUSED_CONVOLUTION),
    "laguna": _entry(
        unadapted=("shared_experts",),  # PEFT garbles their names as it loads an adapter.
        published=((".gate.e_score_", ".experts.e_score_"), (".shared_experts.", ".shared_expert.")),
        mlx_names=((".shared_experts.", ".shared_expert."), (".gate.weight", ".gate.proj.weight")),
    ),
    "lfm2_moe": _entry(mlx_names=((".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."))),
    "llama4": _entry(refusal=_OWN_EXPERTS),
    "llama4_text": _entry(refusal=_OWN_EXPERTS),
    "longcat_flash": _entry(refusal="each of its blocks holds two layers, and some of its experts have no weights"),
    "mamba": _MAMBA,
    "mamba2": replace(
        _MAMBA,
        mlx_needs=(("n_groups", 1),),
        mlx_config=lambda text: {"intermediate_size": text["expand"] * text["hidden_size"]},
    ),
    "mimo_v2_flash": _entry(
        published=((".sinks", ".attention_sink_bias"),), mlx_refusal="mlx-lm reads another config for it"
    ),
    "minicpm3": _entry(
        logit_scale=lambda config: config.dim_model_base / config.hidden_size, mlx_config=_minicpm3_config
    ),
    "minimax": _entry(published=verified.MIXTRAL_NAMES, mlx_refusal="in mlx-lm, that name is another model's"),
    "minimax_m2": _entry(
        published=verified.MIXTRAL_NAMES,
        mlx_names=_MIXTRAL_EXPERTS,
        mlx_config=lambda text: {"shared_intermediate_size": 0, "rotary_dim": text["head_dim"]},
        mlx_keeps_rope=False,
    ),
    "nanochat": _entry(mlx_refusal="mlx-lm has it under other names, and with a cap of its own"),
    "olmo": _entry(mlx_refusal="mlx-lm has only its first layout, and needs another package for that"),
    "olmo_hybrid": _entry(refusal=_FUSED_CONVOLUTION),
    "phimoe": _entry(
        published=(*verified.MIXTRAL_NAMES, (".router.weight", ".gate.weight")),
        mlx_names=(*_MIXTRAL_EXPERTS, (".router.weight", ".gate.weight")),
    ),
    "qwen3_next": _entry(mlx_shifted=verified.QWEN_NORMS, mlx_config=verified.interval),
    "recurrent_gemma": _entry(refusal="transformers keeps its recurrent state in its layers, and not in a cache"),
    "starcoder2": _entry(mlx_activation="gelu"),
    "solar_open": _entry(mlx_config=_solar_config),
}
