"""Writing a tokenizer into a GGUF file. A tokenizer that llama.cpp cannot reproduce is refused."""

import json
import re

import gguf

from macft.adapters.source import Source
from macft.convert.gguf.embedding_models import added_end_token
from macft.convert.stop_tokens import chat_template, stop_tokens
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import notice

# How `_describe_step` writes the steps of a pre-tokenizer that are not regular expressions.
_BYTES = "bytes"
_BYTES_AND_WORDS = "bytes and words"
_SINGLE_DIGITS = "single digits"

# The parts from which the published regular expressions are put together.
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER_CASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER_CASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _word_pattern(digits: str, letters: str = r"\p{L}+", symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    """Returns a pattern in the style of Llama 3's."""
    return "|".join([_CONTRACTIONS, _BEFORE_WORD + letters, digits, f" ?{symbols}", _WHITESPACE])


def _cased_word_pattern(digits: str, word_ending: str = "") -> str:
    """Returns a pattern in the style of GPT-4o's, which also splits a word where a capital follows a small letter."""
    lower_case_word = f"{_BEFORE_WORD}{_UPPER_CASE}*{_LOWER_CASE}+{word_ending}"
    upper_case_word = f"{_BEFORE_WORD}{_UPPER_CASE}+{_LOWER_CASE}*{word_ending}"
    return "|".join([lower_case_word, upper_case_word, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])


# llama.cpp knows each pre-tokenizer by a name, and does not read its steps from the file.
_PRE_TOKENIZER_NAMES = {
    (_BYTES_AND_WORDS,): "gpt-2",
    (_GPT2_PATTERN, _BYTES): "gpt-2",
    (_SINGLE_DIGITS, _BYTES_AND_WORDS): "smollm",
    (_word_pattern(r"\p{N}{1,3}"), _BYTES): "llama-bpe",
    (_word_pattern(r"\p{N}"), _BYTES): "qwen2",
    (_word_pattern(r"\p{N}", letters=r"[\p{L}\p{M}]+", symbols=r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"), _BYTES): "qwen35",
    (_word_pattern(r"\p{N}{1}", symbols=r"[^\s\p{L}\p{N}\r\n]+"), _BYTES): "seed-coder",
    (_cased_word_pattern(r"\p{N}"), _BYTES): "tekken",
    (_cased_word_pattern(r"\p{N}{1,3}", word_ending=f"{_CONTRACTIONS}?"), _BYTES): "gpt-4o",
}

_SENTENCEPIECE_SPACE = "▁"
# The score of a token that no merge produces, which is below that of every merge.
_UNMERGEABLE_SCORE = -1e9
# llama-server leaves control tokens out of its output, and its parser for Gemma 4's calls and thoughts needs these.
_GEMMA4_SHOWN_TOKENS = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}


def add_vocabulary(writer: gguf.GGUFWriter, source: Source) -> None:
    """Adds the source's tokens, the rules by which text is split into them, and its chat template."""
    tokenizer = source.model.tokenizer
    tokenizer_json = json.loads(tokenizer.library.backend_tokenizer.to_str())
    model_type = tokenizer_json["model"]["type"]
    if model_type != "BPE":
        raise MacftError(f"llama.cpp cannot reproduce this model's {model_type} tokenizer, so GGUF is refused.")

    token_texts, token_types = _tokens(tokenizer_json, source.model.spec.vocab_size, writer.arch)
    writer.add_token_list(token_texts)
    writer.add_token_types(token_types)
    if _is_sentencepiece(tokenizer_json):
        _add_sentencepiece_rules(writer, tokenizer_json, token_texts, tokenizer)
    else:
        _add_byte_level_rules(writer, tokenizer_json)
    _add_special_tokens(writer, source)


def _is_sentencepiece(tokenizer_json: JsonObject) -> bool:
    return bool(tokenizer_json["model"].get("byte_fallback"))


def _merges(tokenizer_json: JsonObject) -> list[list[str]]:
    """Returns the pairs that BPE merges, the earliest first. tokenizer.json spells a pair as a list or as a string."""
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer_json["model"]["merges"]]


def _tokens(
    tokenizer_json: JsonObject, vocab_size: int, gguf_architecture: str
) -> tuple[list[str], list[gguf.TokenType]]:
    """Returns the text and the type of each row of the embedding. Rows that have no token are marked as unused."""
    entries = [(token_id, text, gguf.TokenType.NORMAL) for text, token_id in tokenizer_json["model"]["vocab"].items()]
    for token in tokenizer_json["added_tokens"]:
        is_parsed_by_server = gguf_architecture == "gemma4" and token["content"] in _GEMMA4_SHOWN_TOKENS
        is_hidden = token["special"] and not is_parsed_by_server
        token_type = gguf.TokenType.CONTROL if is_hidden else gguf.TokenType.USER_DEFINED
        entries.append((token["id"], token["content"], token_type))

    is_sentencepiece = _is_sentencepiece(tokenizer_json)
    token_texts = [f"[PAD{token_id}]" for token_id in range(vocab_size)]
    token_types = [gguf.TokenType.UNUSED] * vocab_size
    for token_id, text, token_type in entries:
        if token_id >= vocab_size:
            continue
        if is_sentencepiece:
            token_type = _sentencepiece_token_type(text, token_type)
        token_texts[token_id] = text
        token_types[token_id] = token_type
    return token_texts, token_types


def _sentencepiece_token_type(text: str, token_type: gguf.TokenType) -> gguf.TokenType:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
        return gguf.TokenType.BYTE
    if token_type == gguf.TokenType.USER_DEFINED and _SENTENCEPIECE_SPACE in text:
        return gguf.TokenType.NORMAL  # These are Gemma's runs of spaces, which llama.cpp would print as spelled.
    return token_type


def _add_sentencepiece_rules(
    writer: gguf.GGUFWriter, tokenizer_json: JsonObject, token_texts: list[str], tokenizer: Tokenizer
) -> None:
    merges = _merges(tokenizer_json)
    if writer.arch == "gemma4":  # llama.cpp has a tokenizer for this family, which reads the merges themselves.
        writer.add_tokenizer_model("gemma4")
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")

    # llama.cpp merges the pair whose result has the highest score, where the tokenizer takes the earliest merge.
    scores: dict[str, float] = {}
    for rank, merge in enumerate(merges):
        scores.setdefault("".join(merge), -float(rank))
    writer.add_token_scores([scores.get(text, _UNMERGEABLE_SCORE) for text in token_texts])

    adds_leading_space = _inserts_space(tokenizer, "a")
    writer.add_add_space_prefix(adds_leading_space)
    if adds_leading_space and not _inserts_space(tokenizer, f"{tokenizer.eos_text}a"):
        notice("llama.cpp puts a space after each special token that text follows, and this tokenizer does not.")


def _inserts_space(tokenizer: Tokenizer, text_without_spaces: str) -> bool:
    return _SENTENCEPIECE_SPACE in "".join(tokenizer.library.tokenize(text_without_spaces))


def _add_byte_level_rules(writer: gguf.GGUFWriter, tokenizer_json: JsonObject) -> None:
    writer.add_tokenizer_model("gpt2")
    pre_tokenizer_name = _pre_tokenizer_name(tokenizer_json["pre_tokenizer"] or {})
    if pre_tokenizer_name in ("tekken", "gpt-4o"):
        notice(
            "llama.cpp splits some words otherwise than this tokenizer: those with combining marks, as in Hindi or "
            "Thai, and those with a capital inside them that is not one of A to Z."
        )
    _check_normalizer(tokenizer_json["normalizer"] or {})
    if pre_tokenizer_name == "llama-bpe" and not tokenizer_json["model"].get("ignore_merges"):
        # Under Llama 3's name, llama.cpp takes a word that is in the vocabulary as one token, whatever the merges
        # would make of it. DBRX's name has the same pattern without that rule.
        pre_tokenizer_name = "dbrx"
    writer.add_tokenizer_pre(pre_tokenizer_name)
    writer.add_token_merges([" ".join(merge) for merge in _merges(tokenizer_json)])


def _pre_tokenizer_name(pre_tokenizer: JsonObject) -> str:
    """Returns llama.cpp's name for a pre-tokenizer, and refuses one that has none."""
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    description = tuple(_describe_step(step) for step in steps)
    if description not in _PRE_TOKENIZER_NAMES:
        raise MacftError("This model's pre-tokenizer is not one that macft can name to llama.cpp, so GGUF is refused.")
    return _PRE_TOKENIZER_NAMES[description]


def _describe_step(step: JsonObject) -> str:
    """Returns one step of a pre-tokenizer as the keys of `_PRE_TOKENIZER_NAMES` spell it."""
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return _BYTES_AND_WORDS if step["use_regex"] else _BYTES
    if step.get("type") == "Digits" and step["individual_digits"]:
        return _SINGLE_DIGITS
    # Both of these keep each match as a piece, since the known patterns leave nothing between their matches.
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if keeps_matches and "Regex" in step["pattern"]:
        pattern = str(step["pattern"]["Regex"])
        return pattern.replace("\r", r"\r").replace("\n", r"\n")  # Seed's pattern has these unescaped.
    return str(step.get("type"))


def _check_normalizer(normalizer: JsonObject) -> None:
    """Refuses a normalizer, since llama.cpp has none for byte-level BPE.

    NFC, which Qwen's tokenizer has, is let through: it leaves nearly all typed text as it is.
    """
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") not in (None, "NFC"):
            raise MacftError(f"llama.cpp would ignore this tokenizer's {step['type']} normalizer, so GGUF is refused.")


def _add_special_tokens(writer: gguf.GGUFWriter, source: Source) -> None:
    """Adds the tokens that open and end a text, and what a language model needs to chat."""
    tokenizer = source.model.tokenizer
    opening_ids = tokenizer.special_prefix_and_suffix[0]
    writer.add_add_bos_token(bool(opening_ids))
    end_id = added_end_token(source)
    writer.add_add_eos_token(end_id is not None)
    writer.add_eos_token_id(tokenizer.eos if end_id is None else end_id)
    bos_id = opening_ids[0] if opening_ids else tokenizer.library.bos_token_id
    if bos_id is not None:
        writer.add_bos_token_id(bos_id)
    if tokenizer.library.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.library.unk_token_id)
    if source.has_lm_head:
        _add_template_and_stop_tokens(writer, source)


def _add_template_and_stop_tokens(writer: gguf.GGUFWriter, source: Source) -> None:
    tokenizer = source.model.tokenizer
    template = chat_template(source)
    # The header has room for two stop tokens beside EOS: the end of a turn, and the end of a message.
    stop_ids = stop_tokens(source)
    if template and template.end_of_turn:
        stop_ids = tokenizer.encode([template.end_of_turn])[0] + stop_ids
    other_stop_ids = [token_id for token_id in dict.fromkeys(stop_ids) if token_id != tokenizer.eos]
    if other_stop_ids:
        writer.add_eot_token_id(other_stop_ids[0])
    if len(other_stop_ids) > 1:
        writer.add_eom_token_id(other_stop_ids[1])

    if template:
        writer.add_chat_template(template.text)
