"""Embedding models as GGUF: their vectors in llama.cpp and Ollama, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest

import macft
from tests.convert.programs import llama_server, needs_llama_cpp, needs_ollama, ollama_server
from tests.support import runs, tiny
from tests.support.machines import TORCH
from tests.support.sentence_models import MEAN_POOLING, like_qwen3_embedding, search_rows, with_old_files

TEXTS = ["Where does the tide go?", "The moon pulls the tides of all seven seas."]


def llama_cpp_vectors(file, texts, *flags):
    # llama-embedding gives the same, but its logger can lose the last numbers.
    with llama_server(file, "--embeddings", *flags) as server:
        return np.array(server.embeddings(texts))


def trained(train, base):
    settings = {"data__train": search_rows(8), "data__valid": "none", "train__steps": 4, "train__learning_rate": 5e-3}
    return train(model=base, **settings)


def distance(actual, expected):
    return np.linalg.norm(actual - expected, axis=1).max()


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Qwen3-Embedding", "mean"])
def test_llama_cpp_gives_a_runs_vectors(kind, train, tmp_path):
    if kind == "mean":
        llama = tiny.make_model(tmp_path / "llama", tokenizer=tiny.sentencepiece_tokenizer())
        base = with_old_files(llama, tmp_path / "base")
    else:
        base = like_qwen3_embedding(tmp_path / "base")
    run = trained(train, base)
    with macft.load(run, machine=TORCH) as model:
        expected = model.embed(TEXTS, prompt_name="query")
        assert distance(model.embed(TEXTS, prompt_name="query", tuned=False), expected) > 0.3

    prompt = json.loads((run / "adapter" / "config_sentence_transformers.json").read_text())["prompts"]["query"]
    for quantize, tolerance in (("f16", 0.01), ("8", 0.08)):
        outcome = runs.macft_cli("export", run, "--to", "gguf", "--quantize", quantize, "--out", f"{quantize}.gguf")
        assert "llama-server --embeddings" in outcome.err
        assert (repr(prompt) in outcome.err) == bool(prompt)
        assert distance(llama_cpp_vectors(f"{quantize}.gguf", [prompt + text for text in TEXTS]), expected) < tolerance


@needs_llama_cpp
@pytest.mark.slow
def test_four_bits_need_a_separate_adapter_and_the_card_says_how_to_run_it(train, llama, hub):
    run = train(model=llama, data__train=search_rows(8), data__valid="none", train__steps=4, quantize=4)
    export = ["export", run, "--to", "gguf", "--quantize", "4", "--out", "search"]
    assert runs.macft_cli(*export).refused("--separate-adapter")
    assert runs.macft_cli("export", run, "--to", "gguf-adapter", "--out", "search").refused("how an embedding model")
    assert runs.macft_cli(*export, "--separate-adapter").status == 0

    expected = macft.load(run, machine=TORCH).embed(TEXTS)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    with_adapter = llama_cpp_vectors("search/model.gguf", TEXTS, "--lora", "search/model-lora.gguf")
    assert distance(with_adapter, expected) < 0.08 < distance(llama_cpp_vectors("search/model.gguf", TEXTS), expected)
    assert runs.macft_cli("push", "search", "someone/search").status == 0
    assert b'--embeddings --model "model.gguf" --lora "model-lora.gguf"' in hub.files["README.md"]


@needs_ollama
@pytest.mark.slow
def test_ollama_embeds_with_the_modelfile(tmp_path):
    base = like_qwen3_embedding(tmp_path / "base")
    assert runs.macft_cli("export", base, "--to", "gguf", "--out", "search.gguf").status == 0
    with ollama_server(tmp_path) as ollama:
        ollama.create("search", Path("Modelfile"))
        reply = ollama.ask("embed", "search", input=TEXTS)
    expected = macft.load(base, machine=TORCH).embed(TEXTS, prompt_name="document")
    assert distance(np.array(reply["embeddings"]), expected) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("macft.convert.gguf.writer.pooling_settings", lambda _: {"pooling_type": 1}), "wrong pooling_type"),
        (("macft.convert.gguf.vocabulary.added_end_token", lambda _: None), "other special tokens"),
    ],
)
def test_the_check_finds_a_wrong_pooling_and_a_lost_end_token(fault, message, tmp_path, monkeypatch):
    monkeypatch.setattr(*fault)
    base = like_qwen3_embedding(tmp_path / "base")
    assert runs.macft_cli("export", base, "--to", "gguf", "--out", "search.gguf").refused(message)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, "is an encoder"),
        ("llama", {"pooling": MEAN_POOLING | {"pooling_mode_max_tokens": True}}, "max and mean"),
        ("llama", {"do_lower_case": True}, "do_lower_case"),
        (
            "llama",
            {"pooling": MEAN_POOLING | {"include_prompt": False}, "prompts": {"prompts": {"query": "Q: "}}},
            "leaves its prompt out",
        ),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, changes, message, tiny_model, tmp_path):
    base = with_old_files(tiny_model(family), tmp_path / "base", **changes)
    assert runs.macft_cli("export", base, "--to", "gguf", "--out", "search.gguf").refused(message)
