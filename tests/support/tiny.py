"""Tiny random models and tokenizers, made on the spot."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from benchmarks.tiny_models import VOCABULARY, language_model_loader, random_model, tiny_config
from macft.recipe_files import shipped_recipes

PLAIN_DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi", "phi3"]
DECODERS = [
    *PLAIN_DECODERS,
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_vl",
    "gemma3",
    "gemma3n_text",
    "gemma4",
    "gemma4_text",
    "gemma4_unified",
    "gpt_oss",
    "lfm2",
    "mistral3",
    "ministral3",
    "nemotron_h",
    "glm4_moe_lite",
    "granitemoehybrid",
    "olmo3",
    "muse_glimmer",
    "mixtral",
    "gpt2",
    "smollm3",
    "seed_oss",
]
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "mpnet", "deberta-v2"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 1,
}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_GEMMA = {"head_dim": 64, "sliding_window": 12, "query_pre_attn_scalar": 48}
_FAMILY_SETTINGS = {
    "mistral": {"sliding_window": 12},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA
    | {
        "hidden_size": 64,  # mlx-lm rounds its square root to bfloat16.
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": _ROPE,
            "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 2.0},
        },
    },
    "phi": {"resid_pdrop": 0.1, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}},
    "phi3": {"sliding_window": 12},
    "modernbert": {
        "local_attention": 12,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "deberta-v2": {
        "relative_attention": True,
        "share_att_key": True,
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 16,
        "pooler_hidden_size": 128,
    },
}


def corpus():
    """Returns the quickstart's chats, which the tiny tokenizers are trained on."""
    path = shipped_recipes()["quickstart"].parent / "data" / "captain.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def _texts():
    return [message["content"] for row in corpus() for message in row["messages"]]


@cache
def _byte_level(specials):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_texts(), trainer)
    return tokenizer.to_str()


def byte_level_tokenizer(specials=("<|im_start|>", "<pad>", "<|im_end|>"), template=CHATML, frame=None, **roles):
    """`specials` are the BOS, padding and EOS tokens. `frame` is a template that puts them around each text."""
    backend = Tokenizer.from_str(_byte_level(tuple(specials)))
    if frame:
        backend.post_processor = processors.TemplateProcessing(
            single=frame, special_tokens=[(text, i) for i, text in enumerate(specials)]
        )
    roles = {"bos_token": specials[0], "pad_token": specials[1], "eos_token": specials[2]} | roles
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def sentencepiece_tokenizer(template=None):
    """Returns a tokenizer like Llama-2's, with byte fallback, a leading space, an opening token, and no pad token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(_texts(), trainers.BpeTrainer(vocab_size=VOCABULARY - 259, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = ["<s>", "<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(
        vocab=vocabulary, merges=[tuple(merge) for merge in model["merges"]], add_bos_token=True
    )
    tokenizer.chat_template = template
    return tokenizer


def make_config(family, **changes):
    if family == "distilbert":
        sizes = {
            "dim": 128,
            "hidden_dim": 192,
            "n_layers": 2,
            "n_heads": 2,
            "vocab_size": VOCABULARY,
            "pad_token_id": 1,
        }
        return transformers.DistilBertConfig(**sizes | changes)
    if family not in (*PLAIN_DECODERS, *ENCODERS):
        return tiny_config(family, **changes)
    settings = _SIZES | {"intermediate_size": 192}
    if family in PLAIN_DECODERS:
        settings |= {"num_key_value_heads": 1, "rope_parameters": _ROPE}
    settings |= _FAMILY_SETTINGS.get(family, {})
    # A config may change the nested dicts that it is given, so it gets copies.
    settings = json.loads(json.dumps(settings | changes))
    return transformers.AutoConfig.for_model(family, **settings)


def make_model(folder, family="llama", labels=None, tokenizer=None, dtype="float32", **changes):
    """Saves a random model and a tokenizer in the folder, and returns that. `changes` are to its config."""
    if labels:
        changes |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    config = make_config(family, **changes)
    if labels:
        loader = transformers.AutoModelForSequenceClassification
    elif family in ENCODERS:
        loader = transformers.AutoModelForMaskedLM
    else:
        loader = language_model_loader(config)
    model = random_model(config, loader)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    if tokenizer is None and family in ENCODERS:
        tokenizer = byte_level_tokenizer(("<s>", "<pad>", "</s>"), None, "<s> $A </s>")
    elif tokenizer is None:
        tokenizer = byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    return folder


def as_mlx_lm_runs_it(family):
    """Returns config changes that avoid what mlx-lm rounds: Gemma 3's embedding scale, and gpt-oss's YaRN range."""
    return {"gemma3": {"hidden_size": 64}, "gpt_oss": {"rope_parameters": _ROPE}}.get(family, {})


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
