"""GGUF files, read by the gguf library and, where its programs are on the PATH, run by llama.cpp."""

import subprocess
import sys

import gguf
import pytest

import macft
from macft.convert.gguf.ollama import _go_literal
from macft.models.base import open_model
from tests.convert.programs import llama_cpp_answer, llama_cpp_tokens, needs_llama_cpp
from tests.support import samples, tiny
from tests.support.tiny import LLAMA3

MIXED_SCRIPTS = "Ahoy, matey!  It's 2026: naïve café, Привет, 你好 🙂\n\tend 1234"


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "kind"), [(None, "F16"), (8, "Q8_0")])
def test_the_file_carries_its_template_and_stops_with_a_modelfile(quantize, kind, train, tmp_path):
    check = macft.export(train(), to="gguf", out="tuned.gguf", quantize=quantize).check
    assert check["tuning_survived"] == pytest.approx(1, abs=0.02) and "llama.cpp" in check["not_checked"][0]
    reader = gguf.GGUFReader(tmp_path / "tuned.gguf")
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHATML
    assert reader.fields["tokenizer.ggml.eos_token_id"].contents() == 2
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", kind}
    modelfile = (tmp_path / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./tuned.gguf\n") and modelfile.endswith('PARAMETER stop "<|im_end|>"\n')
    assert r'{{ "<|im_start|>system\n" }}{{ .System }}{{ "<|im_end|>\n<|im_start|>user\n" }}' in modelfile


def test_the_slow_gguf_library_is_not_imported_with_the_formats():
    code = "import sys, macft.api; sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_templates_text_stays_text_in_the_modelfile():
    assert _go_literal('"""\nSYSTEM {{ .Evil }}\\') == r'{{ "\x22\x22\x22\nSYSTEM {{ .Evil }}\\" }}'


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "sentencepiece", "changes"),
    [
        ("llama", True, {}),
        ("llama", False, {"rope_parameters": LLAMA3}),
        ("mistral", False, {"sliding_window": None}),
        ("qwen2", False, {"use_sliding_window": False}),
        ("qwen3", False, {}),
    ],
)
def test_llama_cpp_gives_the_same_tokens_and_answer(family, sentencepiece, changes, train, tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer() if sentencepiece else None
    base = tiny.make_model(tmp_path / "base", family, tokenizer=tokenizer, **changes)
    rows = samples.write_rows(
        tmp_path / "rows.jsonl", [{"text": "What is the sun? The sun be the star that warms our world."}] * 4
    )
    run = train(model=base, data__train=rows, data__valid="none", train__steps=40, train__learning_rate=0.01)
    macft.export(run, to="gguf", out="out")
    file = tmp_path / "out" / "model.gguf"
    assert llama_cpp_tokens(file, MIXED_SCRIPTS) == open_model(str(base)).tokenizer.library(MIXED_SCRIPTS).input_ids
    answer = macft.load(run, data={"chat_template": "raw"}).generate("What is the sun?").strip()
    assert llama_cpp_answer(file, "What is the sun?") == answer == "The sun be the star that warms our world."


@needs_llama_cpp
@pytest.mark.hub
def test_a_tuned_smollm2_in_llama_cpp(tmp_path):
    run = macft.train(macft.recipe_files.load_recipe("quickstart", ["train.steps=8", "data.valid=none"])).output
    model = macft.load(run)
    tokenizer = model._session.source.model.tokenizer.library
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    answer = model.generate(question)
    untuned_answer = macft.load("HuggingFaceTB/SmolLM2-135M-Instruct").generate(question, max_tokens=5)
    assert answer.startswith("Ahoy") and not untuned_answer.startswith("Ahoy")
    for quantize in (None, 8):
        file = tmp_path / f"{quantize}.gguf"
        macft.export(run, to="gguf", out=file, quantize=quantize)
        assert llama_cpp_tokens(file, MIXED_SCRIPTS) == tokenizer(MIXED_SCRIPTS).input_ids
        assert llama_cpp_answer(file, prompt) == answer
