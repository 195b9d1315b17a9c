"""The verified families. The tests compare each with transformers and PEFT, on both backends."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from macft.json_types import JsonObject
from macft.models.families.family import (
    LINEAR_CLASSIFIER,
    ClassifierHead,
    Family,
    MlxFamily,
    Pairs,
    ShapeHints,
    SplitLinear,
)
from macft.models.weights.dtypes import numpy_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TWO_NORMS = ShapeHints().norms
_FOUR_NORMS = (*_TWO_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_NO_GATE = (r"mlp\.gate_proj", "")

_TEXT_PART_NAMES = (("^model.", "^model.language_model."),)
_LLAVA_NAMES = (
    ("^model.language_model.", "^language_model.model."),
    ("^lm_head.", "^language_model.lm_head."),
)
_SIGLIP_NAMES = (
    ("vision_tower.", "vision_tower.vision_model."),
    ("^model.vision_tower.", "^vision_tower."),
    ("^model.multi_modal_projector.", "^multi_modal_projector."),
)
MIXTRAL_NAMES = ((".mlp.", ".block_sparse_moe."),)
MIXTRAL_MLX_NAMES = (*MIXTRAL_NAMES, (".experts.", ".switch_mlp."))
GRANITE_ROUTER = (".router.weight", ".router.layer.weight")
GRANITE_NAMES = (
    ("moe.experts.gate_up_proj", "moe.input_linear.weight"),
    ("moe.experts.down_proj", "moe.output_linear.weight"),
    ("moe.router.weight", "moe.router.layer.weight"),
)
UNRENAMED_EXPERTS = ((".experts.", ".experts."),)
"""mlx-lm's names for a family whose experts it does not call `switch_mlp`, as it does most."""

LATENT_HALVES = SplitLinear("self_attn.kv_b_proj", "self_attn.embed_q", "self_attn.unembed_out")
"""mlx-lm splits latent attention's up projection into the part for keys and the part for values."""
LATENT_EPS = (("q_a_layernorm", 1e-6), ("kv_a_layernorm", 1e-6))
QWEN_NORMS = r"(layernorm|_norm|model\.norm)\.weight$"


# The config keys that mlx-lm reads, each from the text model's config as transformers has it.


def _first_index(kinds: list[str], kind: str) -> int:
    """Returns the index of the first layer of this kind, or the number of layers if there is none."""
    return kinds.index(kind) if kind in kinds else len(kinds)


def _full_attention_period(config: JsonObject) -> int:
    return _first_index(config["layer_types"], "full_attention") + 1


def head_dim(config: JsonObject) -> JsonObject:
    return {"head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]}


def sliding_window_pattern(config: JsonObject) -> JsonObject:
    return {"sliding_window_pattern": _full_attention_period(config)}


def full_attention_interval(config: JsonObject) -> JsonObject:
    return {"full_attention_interval": _full_attention_period(config)}


def _first_k_dense_replace(config: JsonObject) -> JsonObject:
    return {"first_k_dense_replace": _first_index(config["mlp_layer_types"], "sparse")}


def _gemma4_keys(config: JsonObject) -> JsonObject:
    # Only the layers of full attention have a config of their own, and theirs are all alike.
    layer_configs = list((config.get("per_layer_config") or {}).values())
    full_attention = layer_configs[0] if layer_configs else {}
    global_head_dim = config.get("global_head_dim", config["head_dim"])
    global_key_value_heads = config.get("num_global_key_value_heads")
    return {
        "global_head_dim": full_attention.get("head_dim", global_head_dim),
        "num_global_key_value_heads": full_attention.get("num_key_value_heads", global_key_value_heads),
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
    }


def _granite_keys(config: JsonObject) -> JsonObject:
    attention_kinds = ("attention", "full_attention")
    keys = {
        "layer_types": ["attention" if kind in attention_kinds else "mamba" for kind in config["layer_types"]],
        "position_embedding_type": config["position_embedding_type"] or "nope",
    }
    if not config["num_local_experts"]:
        # Without experts, mlx-lm sizes the MLP by the key that transformers keeps for them.
        keys["intermediate_size"] = config["shared_intermediate_size"]
    return keys


def _gpt2_keys(config: JsonObject) -> JsonObject:
    return {"n_ctx": config["n_positions"]}


def _lfm2_keys(config: JsonObject) -> JsonObject:
    return {"block_dim": config["hidden_size"], "block_ff_dim": config["intermediate_size"]}


# Facts that follow from transformers' config object.


def _gemma3_embedding_factor(config: PreTrainedConfig) -> float:
    """Undoes mlx-lm's rounding of the embeddings' scale to bfloat16."""
    scale: float = config.hidden_size**0.5
    return scale / float(numpy_dtype("bfloat16").type(scale))


def _unused_in_kv_shared_layers(config: PreTrainedConfig, layer: int) -> str:
    """Matches the key and value weights of Gemma's last layers, which take an earlier layer's keys and values."""
    first_shared_layer = config.num_hidden_layers - config.num_kv_shared_layers
    if layer >= first_shared_layer:
        return r"self_attn\.(k_proj|v_proj|k_norm)"
    return ""


def granite_logit_scale(config: PreTrainedConfig) -> float:
    return float(1 / config.logits_scaling)


# Decoders.

_LLAMA_MLX = MlxFamily(activation="silu", handled_keys=("use_sliding_window", "max_window_layers"))
_LLAMA = Family(ignores_partial_rotary_factor=True, mlx=_LLAMA_MLX)
_QWEN3 = replace(_LLAMA, shapes=ShapeHints(norms=_TWO_NORMS + _QK_NORMS))
_IDEFICS3 = replace(
    _LLAMA,
    root="model.text_model",
    mlx=replace(_LLAMA_MLX, root="language_model", has_text_model_only=True),
)
_QWEN3_5 = Family(
    shapes=ShapeHints(
        modules=((r"self_attn\.gate_proj", "self_attn.q_proj"),),
        norms=_TWO_NORMS + _QK_NORMS,
        gated_attention=True,
    ),
    mlx=MlxFamily(root="language_model.model", shifted_norms=QWEN_NORMS, config_keys=full_attention_interval),
)
_GEMMA3 = Family(
    overflows_float16=True,
    ignores_partial_rotary_factor=True,
    shapes=ShapeHints(norms=_FOUR_NORMS + _QK_NORMS),
    mlx=MlxFamily(
        config_keys=sliding_window_pattern,
        handled_keys=("attn_logit_softcapping",),  # transformers does not read it either.
        has_sliding_window=True,
        activation="gelu_tanh",
        embedding_factor=_gemma3_embedding_factor,
    ),
)
_GEMMA3N = Family(
    overflows_float16=True,
    unused=_unused_in_kv_shared_layers,
    shapes=ShapeHints(norms=_FOUR_NORMS + _QK_NORMS),
    mlx=MlxFamily(
        model_type="gemma3n",
        root="model.language_model",
        needs_unused_tensors=True,
        has_sliding_window=True,
    ),
)
_GEMMA4 = Family(
    overflows_float16=True,
    unused=_unused_in_kv_shared_layers,
    shapes=ShapeHints(modules=((r"mlp\.experts", "experts"),), norms=_FOUR_NORMS + _QK_NORMS),
    mlx=MlxFamily(
        names=((".experts.", ".experts.switch_glu."),),
        config_keys=_gemma4_keys,
        handled_keys=("use_bidirectional_attention", "per_layer_config"),
        has_sliding_window=True,
    ),
)


def _text_part(family: Family, mlx_model_type: str) -> Family:
    """Returns the family of a multimodal model's text part, where that is loaded alone."""
    return replace(family, checkpoint_names=_TEXT_PART_NAMES, mlx=replace(family.mlx, model_type=mlx_model_type))


_DECODERS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, mlx=replace(_LLAMA_MLX, activation=None, config_keys=head_dim)),
    "qwen3_vl": _QWEN3,
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _text_part(_QWEN3_5, "qwen3_5"),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _text_part(_QWEN3_5, "qwen3_5_moe"),
    "gemma2": Family(
        ignores_partial_rotary_factor=True,
        shapes=ShapeHints(norms=_FOUR_NORMS),
        mlx=MlxFamily(activation="gelu_tanh"),
    ),
    "gemma3": replace(
        _GEMMA3,
        # transformers caps the logits of its text-only class, and not of this one.
        unsupported=("final_logit_softcapping",),
        checkpoint_names=(*_LLAVA_NAMES, *_SIGLIP_NAMES),
    ),
    "gemma3_text": _GEMMA3,
    "gemma3n": _GEMMA3N,
    "gemma3n_text": _text_part(_GEMMA3N, "gemma3n"),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "phi": Family(
        unsupported=("qk_layernorm",),
        shapes=ShapeHints(
            modules=(_NO_GATE, ("o_proj", "dense"), ("up_proj", "fc1"), ("down_proj", "fc2")),
            norms=("input_layernorm",),
        ),
        mlx=MlxFamily(activation="gelu_tanh"),
    ),
    "phi3": Family(
        shapes=ShapeHints(modules=(("[qkv]_proj", "qkv_proj"), ("(gate|up)_proj", "gate_up_proj"))),
        mlx=_LLAMA_MLX,
    ),
    "gpt2": Family(
        unsupported=("add_cross_attention",),
        token_head=LINEAR_CLASSIFIER,
        root="transformer",
        layers="h",
        unused=lambda _config, _layer: r"attn\.(masked_)?bias$(?<!c_attn\.bias)|^multiple_choice_head",
        transposed=True,
        shapes=ShapeHints(
            modules=(
                _NO_GATE,
                ("self_", ""),
                ("[qkv]_proj", "c_attn"),
                ("(o|down)_proj", "c_proj"),
                ("up_proj", "c_fc"),
            )
        ),
        mlx=MlxFamily(
            root="model",
            config_keys=_gpt2_keys,
            handled_keys=("reorder_and_upcast_attn",),
            activation="gelu_tanh",
        ),
    ),
    "gpt_oss": Family(
        has_sinks=True,
        interleaved_experts=True,
        mlx=MlxFamily(names=UNRENAMED_EXPERTS, has_sliding_window=True),
    ),
    "lfm2": Family(
        shapes=ShapeHints(
            modules=(
                ("o_proj", "out_proj"),
                ("mlp", "feed_forward"),
                ("gate_proj", "w1"),
                ("up_proj", "w3"),
                ("down_proj", "w2"),
            ),
            norms=_TWO_NORMS + _QK_NORMS,
        ),
        mlx=MlxFamily(config_keys=_lfm2_keys),
    ),
    "mistral3": replace(_LLAMA, checkpoint_names=_LLAVA_NAMES),
    "ministral3": _LLAMA,
    "mixtral": Family(checkpoint_names=MIXTRAL_NAMES, mlx=MlxFamily(names=MIXTRAL_MLX_NAMES)),
    "nemotron_h": Family(
        checkpoint_names=(("^model.", "^backbone."),),
        unadapted=("out_proj",),
        shapes=ShapeHints(
            modules=(
                (r".*gate_proj", ""),
                (r"^(self_attn|mamba|mlp)", "mixer"),
                ("shared_expert", "shared_experts"),
            ),
            norms=("norm",),
        ),
        mlx=MlxFamily(
            root="backbone",
            names=(
                (".experts.up_proj.", ".switch_mlp.fc1."),
                (".experts.down_proj.", ".switch_mlp.fc2."),
            ),
        ),
    ),
    "glm4_moe_lite": Family(
        runs_on_distinct_tokens=False,
        unadapted=("kv_b_proj",),
        shapes=ShapeHints(modules=(("shared_expert", "shared_experts"),)),
        mlx=MlxFamily(split_linear=LATENT_HALVES, config_keys=_first_k_dense_replace, norm_eps=LATENT_EPS),
    ),
    "granitemoehybrid": Family(
        logit_scale=granite_logit_scale,
        checkpoint_names=GRANITE_NAMES,
        shapes=ShapeHints(
            modules=(
                (r"mlp\.experts", "block_sparse_moe.experts"),
                (r"mlp\.(shared_expert\.)?(gate|up)_proj", "shared_mlp.input_linear"),
                (r"mlp\.(shared_expert\.)?down_proj", "shared_mlp.output_linear"),
            )
        ),
        mlx=MlxFamily(
            names=(GRANITE_ROUTER, (".experts.", ".switch_mlp.")),
            split_linear=SplitLinear("shared_mlp.input_linear", "mlp.gate_proj", "mlp.up_proj"),
            config_keys=_granite_keys,
            required_values=(("mamba_n_groups", 1),),
        ),
    ),
    "olmo3": Family(
        shapes=ShapeHints(norms=("post_attention_layernorm", "post_feedforward_layernorm", *_QK_NORMS)),
        mlx=MlxFamily(has_sliding_window=True),
    ),
    "muse_glimmer": Family(
        logit_scale=lambda config: config.output_multiplier,
        shapes=ShapeHints(norms=_FOUR_NORMS, gated_attention=True),
        mlx=MlxFamily(root="model", has_sliding_window=True),
    ),
    "smollm3": replace(_LLAMA, mlx=replace(_LLAMA_MLX, has_sliding_window=True)),
    "seed_oss": Family(),
}


# Encoders.


def _encoder_shapes(qkv: tuple[str, str, str], output: str, up: str, down: str, gate: str = "") -> ShapeHints:
    """Returns the hints for an encoder whose blocks' linear layers have these names.

    macft's own BERT block on MLX takes its layers' names from these, in this order.
    """
    query, key, value = qkv
    modules: Pairs = (
        (r"mlp\.gate_proj", gate),
        (r"self_attn\.q_proj", query),
        (r"self_attn\.k_proj", key),
        (r"self_attn\.v_proj", value),
        (r"self_attn\.o_proj", output),
        (r"mlp\.up_proj", up),
        (r"mlp\.down_proj", down),
    )
    return ShapeHints(modules)


_ENCODER = Family(
    is_encoder=True,
    token_head=LINEAR_CLASSIFIER,
    unsupported=("is_decoder", "add_cross_attention"),
    layers="encoder.layer",
)
_MODERNBERT_HEAD = ClassifierHead(
    "classifier", "head.dense", "classifier_activation", saved_modules=("head", "classifier"), norm="head.norm"
)
_BERT = replace(
    _ENCODER,
    root="bert",
    # The pooler is trained and saved with the head: many checkpoints lack one, and transformers would invent it.
    head=ClassifierHead("classifier", "bert.pooler.dense", "tanh", saved_modules=("pooler", "classifier")),
    shapes=_encoder_shapes(
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        up="intermediate.dense",
        down="output.dense",
    ),
)
_ROBERTA = replace(
    _BERT,
    root="roberta",
    head=ClassifierHead("classifier.out_proj", "classifier.dense", "tanh", saved_modules=("classifier",)),
    offset_positions=True,
)

_ENCODERS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": replace(
        _ENCODER,
        root="distilbert",
        layers="transformer.layer",
        head=ClassifierHead("classifier", "pre_classifier", "relu", saved_modules=("pre_classifier", "classifier")),
        shapes=_encoder_shapes(
            qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            output="attention.out_lin",
            up="ffn.lin1",
            down="ffn.lin2",
        ),
    ),
    "modernbert": replace(
        _ENCODER,
        root="model",
        layers="layers",
        head=_MODERNBERT_HEAD,
        token_head=_MODERNBERT_HEAD,
        shapes=_encoder_shapes(
            qkv=("attn.Wqkv", "attn.Wqkv", "attn.Wqkv"),
            output="attn.Wo",
            gate="mlp.Wi",
            up="mlp.Wi",
            down="mlp.Wo",
        ),
    ),
    "mpnet": replace(
        _ROBERTA,
        runs_on_distinct_tokens=False,
        root="mpnet",
        shapes=_encoder_shapes(
            qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            output="attention.attn.o",
            up="intermediate.dense",
            down="output.dense",
        ),
    ),
    "deberta-v2": replace(
        _ENCODER,
        unsupported=("conv_kernel_size", "position_biased_input", "type_vocab_size"),
        runs_on_distinct_tokens=False,
        root="deberta",
        unused=lambda _config, _layer: r"position_embeddings|\._weight$",
        head=ClassifierHead("classifier", "pooler.dense", "pooler_hidden_act", saved_modules=("pooler", "classifier")),
        shapes=_encoder_shapes(
            qkv=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
            output="attention.output.dense",
            up="intermediate.dense",
            down="output.dense",
        ),
    ),
}

FAMILIES = _DECODERS | _ENCODERS
"""Each verified family, by its `model_type`."""
