"""The exports and their Modelfiles, in a private Ollama server."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import macft
from macft.adapters.metadata import AdapterMetadata
from macft.models.base import open_model
from tests.convert.gguf_cases import ALL_CASES, TEXT, YARN, make_base, with_all_experts_active
from tests.convert.programs import needs_ollama, ollama_server
from tests.support import oracle, samples

QUESTION = [{"role": "user", "content": "What is the sun?"}]
ANSWER = "The sun be the star that warms our world."
IN_LLAMA_CPP = ["llama", "gemma2", "olmo3", "granitemoehybrid"]
IN_ITS_OWN_ENGINE = ["gemma3_text", "gemma4", "qwen3_5_moe", "qwen3_5", "ministral3", "lfm2", "gpt_oss"]
IN_ITS_OWN_ENGINE += ["nemotron_h, experts", "plain qwen3"]
WITH_ITS_OWN_TEMPLATE = ["gemma4", "nemotron_h, experts"]


def base_of(case, folder):
    family, changes = ALL_CASES.get(case, ("qwen3", {}))
    return make_base(folder, family, with_all_experts_active(family, changes))


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.slow
@needs_ollama
def test_a_4_bit_run_gives_its_tuned_answer(ollama, train, tmp_path):
    chat = {"messages": [*QUESTION, {"role": "assistant", "content": ANSWER}]}
    rows = samples.write_rows(tmp_path / "rows.jsonl", [chat] * 4)
    run = train(quantize=4, data__train=rows, data__valid="none", train__steps=40, train__learning_rate=0.01)
    macft.export(run, to="gguf", out="my model.gguf", quantize=4)
    assert "ADAPTER" not in Path("Modelfile").read_text() and not list(Path().glob("*-lora.gguf"))
    ollama.create("tuned", "Modelfile")
    reply = ollama.ask("chat", "tuned", messages=QUESTION)
    assert (reply["message"]["content"], reply["done_reason"]) == (ANSWER, "stop")


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize("case", [*IN_LLAMA_CPP, *IN_ITS_OWN_ENGINE])
def test_ollama_gives_transformers_probabilities(case, ollama, tmp_path):
    base = base_of(case, tmp_path)
    config = open_model(str(base)).spec.config
    adapter = oracle.saved(replace(oracle.random_source(base), metadata=AdapterMetadata(quantize=4)), Path("adapter"))
    model = oracle.stock_model(base, adapter, bits=4)
    tokenizer = open_model(str(base)).tokenizer.library
    if case in IN_ITS_OWN_ENGINE and getattr(config, "sliding_window", None):
        model.config.get_text_config().sliding_window += 1  # That engine's window is one token wider.
    for prompt in (TEXT, f"{TEXT} the", f"{TEXT} sun", f"{TEXT} sea", f"{TEXT} of"):
        expected = oracle.stock_logits(model, tokenizer(prompt).input_ids)[-1].log_softmax(-1).topk(10)
        if "\ufffd" not in tokenizer.decode(expected.indices[:1]):  # Ollama holds back a part of a character.
            break

    macft.export(adapter, to="gguf", out="out")
    if case in WITH_ITS_OWN_TEMPLATE:  # A raw prompt needs none.
        Path("out/Modelfile").write_text("FROM ./model.gguf\n")
    ollama.create("tuned", "out/Modelfile")
    reply = ollama.ask("generate", "tuned", 1, prompt=prompt, raw=True, logprobs=True, top_logprobs=10)
    log_probs = [token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]]
    np.testing.assert_allclose(log_probs, expected.values.detach(), atol=0.02)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [("qwen3_vl", {}, "wants the vision part"), ("qwen3", {"rope_parameters": YARN}, "applies yarn otherwise")],
)
def test_what_else_ollama_cannot_do_gives_a_notice(family, changes, words, tiny_model, capsys):
    macft.export(tiny_model(family, **changes), to="gguf", out="out")
    assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("case", WITH_ITS_OWN_TEMPLATE)
def test_no_modelfile_is_written_whose_template_ollama_would_ignore(case, llama, tmp_path, capsys):
    macft.export(llama, to="gguf", out="out.gguf")
    macft.export(base_of(case, tmp_path), to="gguf", out="out.gguf", overwrite=True)
    assert "Ollama ignores a Modelfile's template" in capsys.readouterr().err
    assert not list(tmp_path.glob("*Modelfile"))


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize("case", WITH_ITS_OWN_TEMPLATE)
def test_ollama_does_ignore_it(case, ollama, tmp_path):
    macft.export(base_of(case, tmp_path), to="gguf", out="out.gguf")
    Path("Modelfile").write_text('FROM ./out.gguf\nTEMPLATE """OURS {{ .Prompt }}"""\n')
    ollama.create("tuned", "Modelfile")
    reply = ollama.ask("chat", "tuned", messages=QUESTION, _debug_render_only=True)
    assert "OURS" not in reply["_debug_info"]["rendered_template"]


@needs_ollama
@pytest.mark.hub
def test_a_4_bit_smollm2_gives_its_tuned_answer(ollama):
    changes = ["quantize=4", "train.steps=12", "data.valid=none"]
    run = macft.train(macft.recipe_files.load_recipe("quickstart", changes)).output
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = macft.load(run).generate(question)
    macft.export(run, to="gguf", out="out", quantize=4)
    ollama.create("tuned", "out/Modelfile")
    tuned = ollama.ask("chat", "tuned", messages=question)["message"]["content"]
    untuned = macft.load("HuggingFaceTB/SmolLM2-135M-Instruct").generate(question, max_tokens=5)
    assert tuned == answer and answer.startswith("Ahoy") and not untuned.startswith("Ahoy")
