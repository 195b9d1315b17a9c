"""The families that are not verified, and whose models are checked as they load.

Most need no entry. Those here are the ones that `benchmarks/census.py` found to differ from the usual.
"""

from dataclasses import replace

from macft.json_types import JsonObject
from macft.models.families import verified
from macft.models.families.family import LINEAR_CLASSIFIER, Family, MlxFamily

_MLX = MlxFamily(keeps_rope=True)
CHECKED = Family(verified=False, runs_on_distinct_tokens=False, mlx=_MLX)
"""The family of any type that has no entry."""
_OLDER_THAN_LLAMA = replace(CHECKED, token_head=LINEAR_CLASSIFIER)


def _refused(reason: str) -> Family:
    return replace(CHECKED, refusal=reason)


def _refused_on_mlx(reason: str, family: Family = CHECKED) -> Family:
    return replace(family, mlx=replace(_MLX, refusal=reason))


# The config keys that mlx-lm reads, each from the text model's config as transformers has it.


def _apertus_keys(_config: JsonObject) -> JsonObject:
    return {"mlp_bias": False, "post_norm": False, "qk_norm": True}


def _deepseek_v2_keys(config: JsonObject) -> JsonObject:
    if config["rope_parameters"]["rope_type"] != "default":
        return {}
    # mlx-lm has only yarn for this family, which at a factor of 1 changes nothing.
    return {"rope_scaling": {"type": "yarn", "factor": 1.0, "mscale_all_dim": 0}}


def _exaone_keys(config: JsonObject) -> JsonObject:
    return {"num_layers": config["num_hidden_layers"], "layer_norm_epsilon": config["rms_norm_eps"]}


def _exaone4_keys(config: JsonObject) -> JsonObject:
    if not config["sliding_window"]:
        return {"sliding_window_pattern": None}
    # L stands for a local layer, and G for a global one.
    letters = ["L" if kind == "sliding_attention" else "G" for kind in config["layer_types"]]
    return {"sliding_window_pattern": "".join(letters)}


def _exaone_moe_keys(config: JsonObject) -> JsonObject:
    return {"is_moe_layer": [kind == "sparse" for kind in config["mlp_layer_types"]]}


def _gpt_bigcode_keys(config: JsonObject) -> JsonObject:
    return {"n_inner": config["n_inner"] or 4 * config["n_embd"]}


def _gpt_neox_keys(config: JsonObject) -> JsonObject:
    rope = config["rope_parameters"]
    return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}


def _mamba2_keys(config: JsonObject) -> JsonObject:
    return {"intermediate_size": config["expand"] * config["hidden_size"]}


def _minicpm3_keys(config: JsonObject) -> JsonObject:
    return {"rope_scaling": {"original_max_position_embeddings": config["max_position_embeddings"]}}


def _minimax_m2_keys(config: JsonObject) -> JsonObject:
    return {"shared_intermediate_size": 0, "rotary_dim": config["head_dim"]}


def _solar_keys(config: JsonObject) -> JsonObject:
    return {
        "intermediate_size": 0,
        "first_k_dense_replace": 0,
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
    }


_MAMBA = replace(CHECKED, unadapted=("out_proj",))
_COHERE = replace(CHECKED, logit_scale=lambda config: config.logit_scale)
_GRANITE = replace(CHECKED, logit_scale=verified.granite_logit_scale)
_UNRENAMED_EXPERTS = replace(CHECKED, mlx=replace(_MLX, names=verified.UNRENAMED_EXPERTS))
_GELU_ON_MLX = replace(CHECKED, mlx=replace(_MLX, activation="gelu"))

_CUSTOM_EXPERTS = _refused("its experts do not follow transformers' interface for them")
_FUSED_CONVOLUTION = _refused("transformers joins three stored convolutions into one, which macft does not")
_SPARSE_ATTENTION = _refused("the keys that it attends to depend on ties, which padding breaks otherwise")

_EXAONE_NAMES = (
    ("^model.embed_tokens.", "^transformer.wte."),
    ("^model.norm.", "^transformer.ln_f."),
    ("^model.layers.", "^transformer.h."),
    (".o_proj.", ".out_proj."),
    (".self_attn.", ".attn.attention."),
    (".input_layernorm.", ".ln_1."),
    (".post_attention_layernorm.", ".ln_2."),
    (".gate_proj.", ".c_fc_0."),
    (".up_proj.", ".c_fc_1."),
    (".down_proj.", ".c_proj."),
)
_LAGUNA_SHARED_EXPERT = (".shared_experts.", ".shared_expert.")
_PHIMOE_ROUTER = (".router.weight", ".gate.weight")

CHECKED_FAMILIES: dict[str, Family] = {
    "afmoe": _UNRENAMED_EXPERTS,
    "apertus": replace(CHECKED, mlx=replace(_MLX, config_keys=_apertus_keys)),
    "bailing_hybrid": _FUSED_CONVOLUTION,
    "bitnet": _refused_on_mlx("mlx-lm takes its linear layers to be ternary"),
    "cohere": _COHERE,
    "cohere2": replace(_COHERE, mlx=replace(_MLX, config_keys=verified.sliding_window_pattern)),
    "dbrx": _CUSTOM_EXPERTS,
    "deepseek_v2": replace(CHECKED, mlx=replace(_MLX, config_keys=_deepseek_v2_keys, norm_eps=verified.LATENT_EPS)),
    "deepseek_v3": replace(
        CHECKED,
        unadapted=("kv_b_proj",),
        mlx=replace(_MLX, split_linear=verified.LATENT_HALVES, norm_eps=verified.LATENT_EPS),
    ),
    "deepseek_v32": _SPARSE_ATTENTION,
    "dots1": _UNRENAMED_EXPERTS,
    "ernie4_5_moe": _refused_on_mlx(
        "mlx-lm leaves out its routers' bias",
        replace(CHECKED, checkpoint_names=((".gate.moe_statics.", ".moe_statics."),)),
    ),
    "exaone": replace(
        CHECKED,
        checkpoint_names=_EXAONE_NAMES,
        mlx=replace(
            _MLX,
            root="transformer",
            names=_EXAONE_NAMES,
            config_keys=_exaone_keys,
            handled_keys=("num_hidden_layers", "rms_norm_eps"),
        ),
    ),
    "exaone4": replace(CHECKED, mlx=replace(_MLX, config_keys=_exaone4_keys)),
    "exaone_moe": replace(
        CHECKED,
        checkpoint_names=((".mlp.gate.e_score_", ".mlp.e_score_"),),
        mlx=replace(_MLX, config_keys=_exaone_moe_keys),
    ),
    "falcon_h1": _refused_on_mlx(
        "mlx-lm folds its multipliers into its weights",
        replace(_MAMBA, logit_scale=lambda config: config.lm_head_multiplier),
    ),
    "falcon_mamba": _MAMBA,
    "gemma": _GELU_ON_MLX,
    "glm": replace(CHECKED, mlx=MlxFamily(keeps_rope=False)),
    "glm_moe_dsa": _SPARSE_ATTENTION,
    **dict.fromkeys(("biogpt", "bloom", "falcon", "gpt_neo", "gpt-sw3", "mpt"), _OLDER_THAN_LLAMA),
    "gpt_bigcode": replace(_OLDER_THAN_LLAMA, mlx=replace(_MLX, config_keys=_gpt_bigcode_keys, activation="gelu")),
    "gpt_neox": replace(
        _OLDER_THAN_LLAMA,
        unused=lambda _config, _layer: r"attention\.(masked_)?bias$",
        mlx=MlxFamily(
            root="model",
            names=(("^gpt_neox.layers.", "^gpt_neox.h."), ("^embed_out.", "^gpt_neox.embed_out.")),
            config_keys=_gpt_neox_keys,
            keeps_rope=False,
            activation="gelu_tanh",
        ),
    ),
    "gptj": replace(
        CHECKED,
        unused=lambda _config, _layer: r"attn\.(masked_)?bias$",
        mlx=replace(_MLX, root="model"),
    ),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        checkpoint_names=verified.GRANITE_NAMES,
        mlx=replace(_MLX, names=(verified.GRANITE_ROUTER,)),
    ),
    "jamba": _refused_on_mlx("mlx-lm weighs its experts otherwise than transformers does"),
    "kimi_linear": _FUSED_CONVOLUTION,
    "laguna": replace(
        CHECKED,
        checkpoint_names=((".gate.e_score_", ".experts.e_score_"), _LAGUNA_SHARED_EXPERT),
        unadapted=("shared_experts",),  # PEFT garbles their names as it loads an adapter.
        mlx=replace(_MLX, names=(_LAGUNA_SHARED_EXPERT, (".gate.weight", ".gate.proj.weight"))),
    ),
    "lfm2_moe": replace(
        CHECKED,
        mlx=replace(_MLX, names=((".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."))),
    ),
    "llama4": _CUSTOM_EXPERTS,
    "llama4_text": _CUSTOM_EXPERTS,
    "longcat_flash": _refused("each of its blocks holds two layers, and some of its experts have no weights"),
    "mamba": _MAMBA,
    "mamba2": replace(_MAMBA, mlx=replace(_MLX, config_keys=_mamba2_keys, required_values=(("n_groups", 1),))),
    "mimo_v2_flash": _refused_on_mlx(
        "mlx-lm reads another config for it",
        replace(CHECKED, checkpoint_names=((".sinks", ".attention_sink_bias"),)),
    ),
    "minicpm3": replace(
        CHECKED,
        logit_scale=lambda config: config.dim_model_base / config.hidden_size,
        mlx=replace(_MLX, config_keys=_minicpm3_keys),
    ),
    "minimax": _refused_on_mlx(
        "in mlx-lm, that name is another model's",
        replace(CHECKED, checkpoint_names=verified.MIXTRAL_NAMES),
    ),
    "minimax_m2": replace(
        CHECKED,
        checkpoint_names=verified.MIXTRAL_NAMES,
        mlx=MlxFamily(names=verified.MIXTRAL_MLX_NAMES, config_keys=_minimax_m2_keys, keeps_rope=False),
    ),
    "nanochat": _refused_on_mlx("mlx-lm has it under other names, and with a cap of its own"),
    "olmo": _refused_on_mlx("mlx-lm has only its first layout, and needs another package for that"),
    "olmo_hybrid": _FUSED_CONVOLUTION,
    "phimoe": replace(
        CHECKED,
        checkpoint_names=(*verified.MIXTRAL_NAMES, _PHIMOE_ROUTER),
        mlx=replace(_MLX, names=(*verified.MIXTRAL_MLX_NAMES, _PHIMOE_ROUTER)),
    ),
    "qwen3_next": replace(
        CHECKED,
        mlx=replace(_MLX, shifted_norms=verified.QWEN_NORMS, config_keys=verified.full_attention_interval),
    ),
    "recurrent_gemma": _refused("transformers keeps its recurrent state in its layers, and not in a cache"),
    "starcoder2": _GELU_ON_MLX,
    "solar_open": replace(CHECKED, mlx=replace(_MLX, config_keys=_solar_keys)),
}
