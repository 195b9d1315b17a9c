"""The tiny models that go to GGUF, and how far llama.cpp's logits are from their source's."""

from pathlib import Path

import numpy as np

from benchmarks.llama_cpp import llama_cpp_logits
from benchmarks.tiny_models import WINDOW
from tests.convert import vocabularies
from tests.support import oracle, tiny
from tests.support.tiny import LLAMA3

TEXT = "Ahoy, matey! The sun be the star that warms our world, and the moon pulls the tides of all seven seas. 1234"
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": np.linspace(1, 2, 24).tolist(), "long_factor": np.linspace(2, 8, 24).tolist()}
ROUTING = ("num_experts_per_tok", "top_k_experts")
NO_WINDOW = {"sliding_window": None}


def windows(period):
    """Returns the config changes for one period of layers, of which only the last has no sliding window."""
    return {"num_hidden_layers": period, "layer_types": ["sliding_attention"] * (period - 1) + ["full_attention"]}


GEMMA3 = windows(6) | {"query_pre_attn_scalar": 32, "head_dim": 32}
# Each case is a tiny model's family, and the changes to its config where llama.cpp assumes the published values.
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "gemma3_text": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 4.0}),
    "gemma4": ("gemma4", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
}
SLOW_CASES = {
    "llama, linear rope": ("llama", {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 3.0}}),
    "llama, yarn": ("llama", {"rope_parameters": YARN}),
    "mistral": ("mistral", NO_WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": False, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 64}),
    "gemma3": ("gemma3", GEMMA3),
    "gemma4_text": ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified", {"attention_k_eq_v": False}),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_text": ("qwen3_5_text", {"linear_num_value_heads": 6, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {"linear_num_value_heads": 2}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [], "rope_parameters": YARN}),
    "qwen3_vl": ("qwen3_vl", {}),
    "mixtral": ("mixtral", {}),
    "mistral3": ("mistral3", {}),
    "ministral3": ("ministral3", {}),
    "phi3": ("phi3", NO_WINDOW),
    "phi3, longrope": ("phi3", NO_WINDOW | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
    "phi": ("phi", {}),
    "gpt2": ("gpt2", {}),
    "smollm3": ("smollm3", {"rope_parameters": YARN}),
    "olmo3": ("olmo3", windows(4)),
    "seed_oss": ("seed_oss", {}),
    "lfm2": ("lfm2", {}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": YARN}),
    "granitemoehybrid": ("granitemoehybrid", {}),
    "granitemoehybrid, dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "layer_types": ["full_attention"] * 4, "position_embedding_type": "rope"},
    ),
    "granitemoehybrid, rope": ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
    "granitemoehybrid, no mamba": ("granitemoehybrid", {"layer_types": ["full_attention"] * 4}),
    "nemotron_h": ("nemotron_h", {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]}),
    "nemotron_h, experts": ("nemotron_h", {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}),
}
ALL_CASES = CASES | SLOW_CASES


def make_base(folder, family, changes):
    tokenizer = vocabularies.gemma() if family.startswith("gemma") else None
    return tiny.make_model(folder / "base", family, tokenizer=tokenizer, **changes)


def with_all_experts_active(family, changes):
    """Adds config changes that send each token to every expert, since rounding can tip a near tie between two."""
    config = tiny.make_config(family, **changes).get_text_config()
    return changes | {key: 4 for key in ROUTING if hasattr(config, key)}


def gaps(file, model, lora=None):
    """Returns the distance between llama.cpp's logits and transformers' for each token, as a share of their spread."""
    lora_flags = ["--lora", lora] if lora else []
    tokens, actual = llama_cpp_logits(Path(file), TEXT, *EXACT, *lora_flags)
    assert len(tokens) > 3 * WINDOW
    expected = oracle.stock_logits(model, tokens).detach().numpy()
    spread = np.linalg.norm(expected - expected.mean(1, keepdims=True), axis=1)
    return np.linalg.norm(actual - expected, axis=1) / spread
