"""A tokenizer as llama.cpp needs it. One that llama.cpp would split otherwise is refused."""

import json
import re
from typing import Any

import gguf

from macft.adapters.source import Source
from macft.convert.stops import chat_template, stop_tokens
from macft.errors import MacftError
from macft.notices import notice

_CONTRACTIONS, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}+", others: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> tuple[str, str]:
    return rf"{_CONTRACTIONS}|{_LEAD}{letters}|{digits}| ?{others}{_SPACES}", "bytes"


def _cased_words(digits: str, ending: str = "") -> tuple[str, str]:
    words = f"{_LEAD}{_CAPITAL}*{_SMALL}+{ending}|{_LEAD}{_CAPITAL}+{_SMALL}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}", "bytes"


# llama.cpp knows each way of splitting by a name, and not by its pattern.
_SPLITTERS = {
    ("bytes and words",): "gpt-2",
    (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", "bytes"): "gpt-2",
    ("single digits", "bytes and words"): "smollm",
    _words(r"\p{N}{1,3}"): "llama-bpe",
    _words(r"\p{N}"): "qwen2",
    _words(r"\p{N}", r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): "qwen35",
    _words(r"\p{N}{1}", others=r"[^\s\p{L}\p{N}\r\n]+"): "seed-coder",
    _cased_words(r"\p{N}"): "tekken",
    _cased_words(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"): "gpt-4o",
}
_UNMERGEABLE_SCORE = -1e9
# llama-server leaves control tokens out of its output, and its parser for Gemma 4's calls and thoughts needs these.
_GEMMA4_SHOWN_TOKENS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
}


def add_vocabulary(writer: gguf.GGUFWriter, source: Source) -> None:
    tokenizer, size = source.model.tokenizer, source.model.architecture.vocab_size
    described = json.loads(tokenizer.library.backend_tokenizer.to_str())
    model = described["model"]
    if model["type"] != "BPE":
        raise MacftError(f"llama.cpp cannot reproduce this model's {model['type']} tokenizer, so GGUF is refused.")
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    is_sentencepiece = bool(model.get("byte_fallback"))

    texts, kinds = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
    entries = [(index, text, gguf.TokenType.NORMAL) for text, index in model["vocab"].items()]
    for token in described["added_tokens"]:
        is_shown = not token["special"] or (writer.arch == "gemma4" and token["content"] in _GEMMA4_SHOWN_TOKENS)
        kind = gguf.TokenType.USER_DEFINED if is_shown else gguf.TokenType.CONTROL
        entries.append((token["id"], token["content"], kind))
    for index, text, kind in entries:
        if index < size:
            is_byte = is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
            if is_sentencepiece and kind == gguf.TokenType.USER_DEFINED and "▁" in text:
                kind = gguf.TokenType.NORMAL  # Gemma's runs of spaces, which llama.cpp would print as they are spelled.
            texts[index], kinds[index] = text, gguf.TokenType.BYTE if is_byte else kind
    writer.add_token_list(texts)
    writer.add_token_types(kinds)

    if is_sentencepiece:
        # llama.cpp merges the pair whose result scores highest, where this tokenizer takes the earliest merge.
        scores = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        if writer.arch == "gemma4":  # Its own way, which takes the merges themselves.
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges([" ".join(merge) for merge in merges])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
        writer.add_token_scores([scores.get(text, _UNMERGEABLE_SCORE) for text in texts])
        first, later = ("▁" in "".join(tokenizer.library.tokenize(text)) for text in ("a", f"{tokenizer.eos_text}a"))
        writer.add_add_space_prefix(first)
        if first and not later:
            notice("llama.cpp puts a space after each special token that text follows, and this tokenizer does not.")
    else:
        writer.add_tokenizer_model("gpt2")
        splitter = _splitter(described["pre_tokenizer"] or {})
        if splitter in ("tekken", "gpt-4o"):
            notice(
                "llama.cpp splits some words otherwise than this tokenizer: those with combining marks, as in Hindi or "
                "Thai, and those with a capital inside them that is not one of A to Z."
            )
        _check_normalizer(described["normalizer"] or {})
        # Under Llama 3's name, a word that is in the vocabulary is taken whole, whatever the merges would make of it.
        writer.add_tokenizer_pre("dbrx" if splitter == "llama-bpe" and not model.get("ignore_merges") else splitter)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    _add_special_tokens(writer, source)


def _add_special_tokens(writer: gguf.GGUFWriter, source: Source) -> None:
    tokenizer, template = source.model.tokenizer, chat_template(source)
    opening, library = tokenizer.frame[0], tokenizer.library
    writer.add_add_bos_token(bool(opening))
    writer.add_add_eos_token(False)
    writer.add_eos_token_id(tokenizer.eos)
    bos = opening[0] if opening else library.bos_token_id
    known = [(writer.add_bos_token_id, bos), (writer.add_unk_token_id, library.unk_token_id)]
    end_of_turn = tokenizer.encode([template.end_of_turn])[0] if template and template.end_of_turn else []
    others = [token for token in dict.fromkeys([*end_of_turn, *stop_tokens(source)]) if token != tokenizer.eos]
    for add, token in [*known, *zip((writer.add_eot_token_id, writer.add_eom_token_id), others)]:
        if token is not None:
            add(token)
    if template:
        writer.add_chat_template(template.text)


def _splitter(pre_tokenizer: dict[str, Any]) -> str:
    def describe(step: dict[str, Any]) -> str:
        if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
            return "bytes and words" if step["use_regex"] else "bytes"
        if step.get("type") == "Digits" and step["individual_digits"]:
            return "single digits"
        # Both ways of splitting keep each match as a piece, since these patterns leave nothing between matches.
        keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
        if not keeps_matches or "Regex" not in step["pattern"]:
            return str(step.get("type"))
        return str(step["pattern"]["Regex"]).replace("\r", r"\r").replace("\n", r"\n")  # Seed's has them unescaped.

    steps = tuple(map(describe, pre_tokenizer.get("pretokenizers", [pre_tokenizer])))
    if steps not in _SPLITTERS:
        raise MacftError("This tokenizer splits text in a way that macft cannot name to llama.cpp, so GGUF is refused.")
    return _SPLITTERS[steps]


def _check_normalizer(normalizer: dict[str, Any]) -> None:
    """llama.cpp has none for a byte-level tokenizer. NFC, which Qwen's has, leaves nearly all typed text as it is."""
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") not in (None, "NFC"):
            raise MacftError(f"llama.cpp would ignore this tokenizer's {step['type']} normalizer, so GGUF is refused.")
