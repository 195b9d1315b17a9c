"""llama.cpp splits a text as the model's own tokenizer does, for each kind that the published families have."""

import gguf
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

import macft
from macft.models.base import open_model
from tests.convert import vocabularies
from tests.convert.gguf_cases import ALL_CASES, make_base
from tests.convert.programs import llama_cpp_tokens, needs_llama_cpp
from tests.convert.vocabularies import MARKS, MIXED_SCRIPTS
from tests.support import tiny

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SEED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def assert_same_tokens(base, text):
    macft.export(base, to="gguf", out="out.gguf")
    assert llama_cpp_tokens("out.gguf", text) == open_model(str(base)).tokenizer.library(text).input_ids
    return gguf.GGUFReader("out.gguf").fields


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "pattern", "ignore_merges"),
    [
        ("llama-bpe", LLAMA3, True),
        ("dbrx", LLAMA3, False),
        ("qwen2", QWEN2, False),
        ("qwen35", QWEN3_5, False),
        ("seed-coder", SEED, False),
        ("seed-coder", SEED.replace(r"\r", "\r").replace(r"\n", "\n"), False),  # As it is published.
        ("gpt-2", r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", False),
        ("tekken", TEKKEN, True),
        ("gpt-4o", O200K, False),
    ],
    ids=lambda value: str(value)[:10],
)
def test_byte_level_tokenizers(name, pattern, ignore_merges, tmp_path, capsys):
    base = tiny.make_model(tmp_path / "base", tokenizer=vocabularies.byte_level(pattern, ignore_merges=ignore_merges))
    assert assert_same_tokens(base, MIXED_SCRIPTS)["tokenizer.ggml.pre"].contents() == name
    is_same = llama_cpp_tokens("out.gguf", MARKS) == open_model(str(base)).tokenizer.library(MARKS).input_ids
    has_notice = "combining marks" in capsys.readouterr().err
    assert has_notice == (name in ("tekken", "gpt-4o")) and (is_same or has_notice)


@needs_llama_cpp
@pytest.mark.parametrize("case", ["gemma2", "gemma4_unified"])
def test_gemmas_tokenizer(case, tmp_path):
    fields = assert_same_tokens(make_base(tmp_path, *ALL_CASES[case]), f"{MIXED_SCRIPTS}{MARKS}<eos>Zürich ß")
    kinds = dict(zip(fields["tokenizer.ggml.tokens"].contents(), fields["tokenizer.ggml.token_type"].contents()))
    assert kinds["▁▁▁▁"] == gguf.TokenType.NORMAL  # Only then is it printed as spaces.


@needs_llama_cpp
@pytest.mark.parametrize(("folder", "strips"), [("tuned", True), ("Phi-3-like", False)])
def test_spaces_after_a_marker_are_dropped_only_where_the_tokenizer_drops_them(folder, strips, tmp_path):
    base = tiny.make_model(tmp_path / folder, tokenizer=vocabularies.phi3(strips=strips))
    macft.export(base, to="gguf", out="out.gguf")
    with_break, without = (llama_cpp_tokens("out.gguf", f"<|end|>{gap}The sun") for gap in ("\n", ""))
    assert (with_break == without) == strips


@needs_llama_cpp
def test_the_space_that_llama_cpp_puts_after_a_marker_gives_a_notice(tmp_path, capsys):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.sentencepiece_tokenizer())
    macft.export(base, to="gguf", out="out.gguf")
    assert llama_cpp_tokens("out.gguf", "a</s>The") == open_model(str(base)).tokenizer.library("a</s> The").input_ids
    assert "puts a space after each special token" in capsys.readouterr().err


def test_a_pre_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path):
    base = tiny.make_model(tmp_path / "base", tokenizer=vocabularies.byte_level(r"\w+|\W"))
    with pytest.raises(macft.MacftError, match="pre-tokenizer is not one that macft can name to llama"):
        macft.export(base, to="gguf", out="out.gguf")


@pytest.mark.parametrize("part", ["behavior", "normalizer"])
def test_a_known_pattern_that_is_used_in_another_way_is_refused(part, tmp_path):
    tokenizer = vocabularies.byte_level(LLAMA3)
    if part == "behavior":
        tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(LLAMA3), "contiguous")
    else:
        tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(macft.MacftError, match="GGUF is refused"):
        macft.export(tiny.make_model(tmp_path / "base", tokenizer=tokenizer), to="gguf", out="out.gguf")


@needs_llama_cpp
def test_llama_cpp_prints_the_quotes_of_gemma_4s_tool_calls(tmp_path):
    family, changes = ALL_CASES["gemma4_unified"]
    tokenizer = vocabularies.gemma()
    tokenizer.add_tokens(['<|"|>', "<|tool_call>", "<turn|>"], special_tokens=True)
    base = tiny.make_model(tmp_path / "base", family, tokenizer=tokenizer, **changes | {"vocab_size": len(tokenizer)})
    fields = assert_same_tokens(base, '<|tool_call>call:f{a:<|"|>sea<|"|>}<turn|>')
    kinds = dict(zip(fields["tokenizer.ggml.tokens"].contents(), fields["tokenizer.ggml.token_type"].contents()))
    assert kinds['<|"|>'] == kinds["<|tool_call>"] == gguf.TokenType.USER_DEFINED
    assert kinds["<turn|>"] == gguf.TokenType.CONTROL
