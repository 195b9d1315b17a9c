"""Tiny tokenizers of the kinds that published models have."""

import json

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import tiny

MIXED_SCRIPTS = (
    "Ahoy, matey!  It's 2026: naïve café, Привет, 你好 🙂\n\tend 1234567 McDonald's WE'LL a/b...\n\n    x = {\n}/"
)
MARKS = " हिन्दी"


def _trained(tokenizer, size, **settings):
    """It has merges across every place of MIXED_SCRIPTS at which a tokenizer might split."""
    texts = [message["content"] for row in tiny.corpus()[:4] for message in row["messages"]]
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **settings)
    tokenizer.train_from_iterator([*texts, *[MIXED_SCRIPTS + MARKS] * 20], trainer)
    return tokenizer


def gemma():
    """Byte fallback, no leading space, an opening token, and runs of spaces and line breaks as added tokens."""
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trained.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+|▁▁+|▁?[^▁\n]+"), "isolated")
    model = json.loads(_trained(trained, tiny.VOCABULARY - 270).to_str())["model"]
    pieces = ["<bos>", "<pad>", "<eos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *model["vocab"]])}
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n\n")])
    return tokenizer


def byte_level(pattern, *, ignore_merges=False):
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    specials = ["<|im_start|>", "<pad>", "<|im_end|>"]
    _trained(backend, tiny.VOCABULARY, special_tokens=specials, initial_alphabet=as_bytes.alphabet())
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=specials[0], eos_token=specials[2])


def phi3(*, strips):
    """Llama-2's, with markers that may swallow the white space after them."""
    tokenizer = tiny.sentencepiece_tokenizer()
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    kept = {text: index for text, index in described["vocab"].items() if index < tiny.VOCABULARY - 2}
    merges = [tuple(merge) for merge in described["merges"] if "".join(merge) in kept]
    tokenizer = transformers.LlamaTokenizer(vocab=kept, merges=merges)
    markers = [transformers.AddedToken(text, rstrip=strips, special=True) for text in ("<|endoftext|>", "<|end|>")]
    tokenizer.add_tokens(markers, special_tokens=True)
    return tokenizer
