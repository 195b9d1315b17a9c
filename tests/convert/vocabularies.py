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
    """Trains merges across every place of MIXED_SCRIPTS at which a tokenizer might split."""
    texts = [message["content"] for row in tiny.corpus()[:4] for message in row["messages"]]
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **settings)
    tokenizer.train_from_iterator([*texts, *[MIXED_SCRIPTS + MARKS] * 20], trainer)
    return tokenizer


def gemma():
    """Returns one like Gemma's: byte fallback, no leading space, BOS, and runs of white space as added tokens."""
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
    backend.pre_tokenizer = as_bytes
    backend.decoder = decoders.ByteLevel()
    specials = ["<|im_start|>", "<pad>", "<|im_end|>"]
    _trained(backend, tiny.VOCABULARY, special_tokens=specials, initial_alphabet=as_bytes.alphabet())
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=specials[0], eos_token=specials[2])


def phi3(*, strips):
    """Returns Llama-2's kind, with special tokens that swallow the white space after them if `strips` is set."""
    tokenizer = tiny.sentencepiece_tokenizer()
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    vocabulary = {text: index for text, index in bpe["vocab"].items() if index < tiny.VOCABULARY - 2}
    merges = [tuple(merge) for merge in bpe["merges"] if "".join(merge) in vocabulary]
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges)
    markers = [transformers.AddedToken(text, rstrip=strips, special=True) for text in ("<|endoftext|>", "<|end|>")]
    tokenizer.add_tokens(markers, special_tokens=True)
    return tokenizer
