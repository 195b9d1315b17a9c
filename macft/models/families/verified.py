"""The verified families: the tests compare each with transformers and PEFT, on both backends."""

from dataclasses import replace
from typing import Any

import ml_dtypes

from macft.models.families.family import Family, Head

_TWO_NORMS = Family.norms
_FOUR_NORMS = (*_TWO_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_NO_GATE = (r"mlp\.gate_proj", "")
_TEXT_PART = (("^model.", "^model.language_model."),)
_LLAVA = (("^model.language_model.", "^language_model.model."), ("^lm_head.", "^language_model.lm_head."))
MIXTRAL_NAMES = ((".mlp.", ".block_sparse_moe."),)
GRANITE_ROUTER = (".router.weight", ".router.layer.weight")
GRANITE_EXPERTS = ((".experts.gate_up_proj", ".input_linear.weight"), (".experts.down_proj", ".output_linear.weight"))
GRANITE_NAMES = tuple((f"moe{ours}", f"moe{theirs}") for ours, theirs in (*GRANITE_EXPERTS, GRANITE_ROUTER))
LATENT_HALVES = ("self_attn.kv_b_proj", "self_attn.embed_q", "self_attn.unembed_out")
LATENT_EPS = (("q_a_layernorm", 1e-6), ("kv_a_layernorm", 1e-6))
QWEN_NORMS = r"(layernorm|_norm|model\.norm)\.weight$"


def _period(text: dict[str, Any]) -> int:
    return [*text["layer_types"], "full_attention"].index("full_attention") + 1


def dense_layers(text: dict[str, Any]) -> int:
    return [*text["mlp_layer_types"], "sparse"].index("sparse")


def head_dim(text: dict[str, Any]) -> dict[str, Any]:
    return {"head_dim": text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]}


def window_period(text: dict[str, Any]) -> dict[str, Any]:
    return {"sliding_window_pattern": _period(text)}


def interval(text: dict[str, Any]) -> dict[str, Any]:
    return {"full_attention_interval": _period(text)}


def _gemma3_rounding(config: Any) -> float:
    """mlx-lm rounds the embeddings' scale to bfloat16."""
    return config.hidden_size**0.5 / float(ml_dtypes.bfloat16(config.hidden_size**0.5))


def _gemma4_config(text: dict[str, Any]) -> dict[str, Any]:
    full: dict[str, Any] = next(iter((text.get("per_layer_config") or {}).values()), {})
    return {
        "global_head_dim": full.get("head_dim", text.get("global_head_dim", text["head_dim"])),
        "num_global_key_value_heads": full.get("num_key_value_heads", text.get("num_global_key_value_heads")),
        "hidden_size_per_layer_input": text.get("hidden_size_per_layer_input", 0),
    }


def _shared_keys(config: Any, layer: int) -> str:
    is_shared = layer >= config.num_hidden_layers - config.num_kv_shared_layers
    return r"self_attn\.(k_proj|v_proj|k_norm)" if is_shared else ""


def _granite_config(text: dict[str, Any]) -> dict[str, Any]:
    kinds = ["attention" if kind in ("attention", "full_attention") else "mamba" for kind in text["layer_types"]]
    # Without experts, mlx-lm sizes the MLP by the key that transformers keeps for them.
    dense = {} if text["num_local_experts"] else {"intermediate_size": text["shared_intermediate_size"]}
    return {"layer_types": kinds, "position_embedding_type": text["position_embedding_type"] or "nope", **dense}


def _encoder(root: str, head: Head, attention: tuple[str, str], mlp: tuple[str, str], **more: Any) -> Family:
    modules = (
        (r"mlp\.gate_proj", mlp[0] if more.pop("gated_mlp", False) else ""),
        *((rf"self_attn\.{name[0]}_proj", attention[0].format(name, name[0])) for name in ("query", "key", "value")),
        *zip((r"self_attn\.o_proj", r"mlp\.up_proj", r"mlp\.down_proj"), (attention[1], *mlp)),
    )
    settings: dict[str, Any] = {"layers": "encoder.layer", "unsupported": ("is_decoder", "add_cross_attention")} | more
    return Family(is_encoder=True, root=root, head=head, modules=modules, **settings)


def _bert(root: str, head: Head, query: str = "attention.self.{0}", **more: Any) -> Family:
    return _encoder(root, head, (query, "attention.output.dense"), ("intermediate.dense", "output.dense"), **more)


_LLAMA = Family(
    rotates_whole_heads=True, mlx_activation="silu", mlx_handled=("use_sliding_window", "max_window_layers")
)
_QWEN3 = replace(_LLAMA, norms=_TWO_NORMS + _HEAD_NORMS)
_GEMMA3 = Family(
    rotates_whole_heads=True,
    unsupported=("use_bidirectional_attention",),
    overflows_float16=True,
    mlx_has_window=True,
    norms=_FOUR_NORMS + _HEAD_NORMS,
    mlx_config=window_period,
    mlx_handled=("attn_logit_softcapping",),  # transformers does not read it either.
    mlx_activation="gelu_tanh",
    mlx_embedding_factor=_gemma3_rounding,
)
_GEMMA3N = Family(
    overflows_float16=True,
    mlx_has_window=True,
    unused=_shared_keys,
    norms=_FOUR_NORMS + _HEAD_NORMS,
    mlx_wants_unused=True,
    mlx_type="gemma3n",
    mlx_root="model.language_model",
)
_GEMMA4 = Family(
    overflows_float16=True,
    mlx_has_window=True,
    unused=_shared_keys,
    modules=((r"mlp\.experts", "experts"),),
    norms=_FOUR_NORMS + _HEAD_NORMS,
    mlx_names=((".experts.", ".experts.switch_glu."),),
    mlx_config=_gemma4_config,
    mlx_handled=("use_bidirectional_attention", "per_layer_config"),
)
_QWEN3_5 = Family(
    gated_attention=True,
    modules=((r"self_attn\.gate_proj", "self_attn.q_proj"),),
    norms=_TWO_NORMS + _HEAD_NORMS,
    mlx_root="language_model.model",
    mlx_shifted=QWEN_NORMS,
    mlx_config=interval,
)
_ROBERTA = _bert(
    "roberta", Head("classifier.out_proj", "classifier.dense", "tanh", ("classifier",)), offset_positions=True
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, mlx_activation=None, mlx_config=head_dim),
    "qwen3_vl": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": replace(_QWEN3_5, published=_TEXT_PART, mlx_type="qwen3_5"),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, published=_TEXT_PART, mlx_type="qwen3_5_moe"),
    "gemma2": Family(
        rotates_whole_heads=True,
        unsupported=("use_bidirectional_attention",),
        norms=_FOUR_NORMS,
        mlx_activation="gelu_tanh",
    ),
    # transformers caps the logits of its text-only class, and not of this one.
    "gemma3": replace(_GEMMA3, published=_LLAVA, unsupported=(*_GEMMA3.unsupported, "final_logit_softcapping")),
    "gemma3_text": _GEMMA3,
    "gemma3n": _GEMMA3N,
    "gemma3n_text": replace(_GEMMA3N, published=_TEXT_PART),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "phi": Family(
        unsupported=("qk_layernorm",),
        modules=(_NO_GATE, ("o_proj", "dense"), ("up_proj", "fc1"), ("down_proj", "fc2")),
        norms=("input_layernorm",),
        mlx_activation="gelu_tanh",
    ),
    "phi3": replace(
        _LLAMA, rotates_whole_heads=False, modules=(("[qkv]_proj", "qkv_proj"), ("(gate|up)_proj", "gate_up_proj"))
    ),
    "gpt2": Family(
        unsupported=("add_cross_attention",),
        root="transformer",
        layers="h",
        unused=lambda *_: r"attn\.(masked_)?bias$(?<!c_attn\.bias)|^multiple_choice_head",
        transposed=True,
        modules=(_NO_GATE, ("self_", ""), ("[qkv]_proj", "c_attn"), ("(o|down)_proj", "c_proj"), ("up_proj", "c_fc")),
        mlx_root="model",
        mlx_config=lambda text: {"n_ctx": text["n_positions"]},
        mlx_handled=("reorder_and_upcast_attn",),
        mlx_activation="gelu_tanh",
    ),
    "gpt_oss": Family(
        mlx_has_window=True, has_sinks=True, interleaved_experts=True, mlx_names=((".experts.", ".experts."),)
    ),
    "lfm2": Family(
        modules=(
            ("o_proj", "out_proj"),
            ("mlp", "feed_forward"),
            ("gate_proj", "w1"),
            ("up_proj", "w3"),
            ("down_proj", "w2"),
        ),
        norms=_TWO_NORMS + _HEAD_NORMS,
        mlx_config=lambda text: {"block_dim": text["hidden_size"], "block_ff_dim": text["intermediate_size"]},
    ),
    "mistral3": replace(_LLAMA, published=_LLAVA),
    "ministral3": _LLAMA,
    "mixtral": Family(published=MIXTRAL_NAMES, mlx_names=(*MIXTRAL_NAMES, (".experts.", ".switch_mlp."))),
    "nemotron_h": Family(
        published=(("^model.", "^backbone."),),
        unadapted=("out_proj",),
        modules=((r".*gate_proj", ""), (r"^(self_attn|mamba|mlp)", "mixer"), ("shared_expert", "shared_experts")),
        norms=("norm",),
        mlx_root="backbone",
        mlx_names=((".experts.up_proj.", ".switch_mlp.fc1."), (".experts.down_proj.", ".switch_mlp.fc2.")),
    ),
    "glm4_moe_lite": Family(
        flat=False,
        unadapted=("kv_b_proj",),
        modules=(("shared_expert", "shared_experts"),),
        mlx_halves=LATENT_HALVES,
        mlx_config=lambda text: {"first_k_dense_replace": dense_layers(text)},
        mlx_norm_eps=LATENT_EPS,
    ),
    "granitemoehybrid": Family(
        logit_scale=lambda config: 1 / config.logits_scaling,
        published=GRANITE_NAMES,
        modules=(
            (r"mlp\.experts", "block_sparse_moe.experts"),
            (r"mlp\.(shared_expert\.)?(gate|up)_proj", "shared_mlp.input_linear"),
            (r"mlp\.(shared_expert\.)?down_proj", "shared_mlp.output_linear"),
        ),
        mlx_names=(GRANITE_ROUTER, (".experts.", ".switch_mlp.")),
        mlx_halves=("shared_mlp.input_linear", "mlp.gate_proj", "mlp.up_proj"),
        mlx_config=_granite_config,
        mlx_needs=(("mamba_n_groups", 1),),
    ),
    "olmo3": Family(
        mlx_has_window=True, norms=("post_attention_layernorm", "post_feedforward_layernorm", *_HEAD_NORMS)
    ),
    "muse_glimmer": Family(
        logit_scale=lambda config: config.output_multiplier,
        norms=_FOUR_NORMS,
        gated_attention=True,
        mlx_root="model",
        mlx_has_window=True,
    ),
    "smollm3": replace(_LLAMA, mlx_has_window=True),
    "seed_oss": Family(),
    # BERT's pooler is trained and saved with the head: many checkpoints lack one, and transformers would invent it.
    "bert": _bert("bert", Head("classifier", "bert.pooler.dense", "tanh", ("pooler", "classifier"))),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _encoder(
        "distilbert",
        Head("classifier", "pre_classifier", "relu", ("pre_classifier", "classifier")),
        ("attention.{1}_lin", "attention.out_lin"),
        ("ffn.lin1", "ffn.lin2"),
        layers="transformer.layer",
    ),
    "modernbert": _encoder(
        "model",
        Head("classifier", "head.dense", "classifier_activation", ("head", "classifier"), "head.norm"),
        ("attn.Wqkv", "attn.Wo"),
        ("mlp.Wi", "mlp.Wo"),
        layers="layers",
        gated_mlp=True,
    ),
    "deberta-v2": _bert(
        "deberta",
        Head("classifier", "pooler.dense", "pooler_hidden_act", ("pooler", "classifier")),
        "attention.self.{0}_proj",
        flat=False,
        unsupported=("conv_kernel_size", "position_biased_input", "type_vocab_size"),
        unused=lambda *_: r"position_embeddings|\._weight$",
    ),
}
