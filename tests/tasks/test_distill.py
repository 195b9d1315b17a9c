"""Distillation from a recipe: what it learns, which rows it reads, and which teachers it refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import macft
from macft import MacftError
from macft.data.batching.objectives import TopTokens
from macft.data.examples import Examples
from macft.inference.teacher.plan import TOP_TOKENS
from macft.models.base import Pretrained
from macft.recipe import nested
from tests.support import oracle, runs, samples, tiny
from tests.support.distilling import class_log_probs, stock_kl, stock_log_probs
from tests.support.machines import TORCH

TOKENIZER_SIZE = len(tiny.byte_level_tokenizer())


@pytest.fixture
def teacher(tiny_model):
    return tiny_model(num_hidden_layers=3)


def stock_metrics(student, teacher, examples, vocab_size=TOKENIZER_SIZE):
    """Returns the loss and the agreement from two transformers models' whole logits."""
    with torch.no_grad():
        teacher_log_probs = stock_log_probs(teacher, examples)
        student_log_probs = stock_log_probs(student, examples)
    tokens = teacher_log_probs[:, :vocab_size].topk(TOP_TOKENS).indices
    top = TopTokens(tokens.numpy(), class_log_probs(teacher_log_probs, tokens).numpy())
    agreement = (student_log_probs.argmax(1) == tokens[:, 0]).double().mean()
    return {"loss": stock_kl(student_log_probs, top).mean().item(), "agreement": agreement.item()}


def result_of(run):
    return json.loads((run / "run.json").read_text())["result"]


def test_a_run_measures_what_plain_torch_does_and_comes_nearer_its_teacher(train, llama, teacher, machine):
    run = train(machine, task="distill", teacher=teacher)
    result = result_of(run)
    valid = Examples.load(run / "valid.safetensors")
    stock_teacher = oracle.stock_model(teacher)
    before = stock_metrics(oracle.stock_model(llama), stock_teacher, valid)
    after = stock_metrics(oracle.stock_model(llama, run / "adapter"), stock_teacher, valid)
    for name in ("loss", "agreement"):
        assert result["measures"][name]["before"] == pytest.approx(before[name], rel=1e-4)
        assert result["measures"][name]["after"] == pytest.approx(after[name], rel=1e-4)
    assert after["loss"] < before["loss"]
    assert "loss went from" in result["verdict"]


@pytest.mark.slow
def test_every_backend_and_split_gives_the_same_run(train, teacher, machine):
    settings = {"task": "distill", "teacher": teacher, "quantize": 4, "lora__dropout": 0.1}
    expected = runs.losses_of(train(**settings))
    lean = machine | {"micro_batch_tokens": 48, "loss_chunk": 7, "stream": True}
    np.testing.assert_allclose(runs.losses_of(train(lean, **settings)), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["padded further", "capped", "a mixture", "a 4-bit run", "a full run", "an adapter with new tokens"]
)
def test_each_kind_of_teacher_gives_the_logits_that_transformers_does(kind, train, llama, tiny_model):
    settings = {}
    if kind == "padded further":
        teacher = tiny_model(vocab_size=tiny.VOCABULARY + 64)
        stock_teacher = oracle.stock_model(teacher)
    elif kind in ("capped", "a mixture"):
        teacher = tiny_model("gemma2" if kind == "capped" else "qwen3_moe")
        stock_teacher = oracle.stock_model(teacher)
    elif kind == "a 4-bit run":
        teacher = train(quantize=4, method="dora")
        stock_teacher = oracle.stock_model(llama, teacher / "adapter", bits=4)
    elif kind == "a full run":
        teacher = train(method="full")
        stock_teacher = oracle.stock_model(teacher / "model")
    else:
        settings = {"new_tokens": ["<sail>"]}
        teacher = train(**settings) / "adapter"
        stock_teacher = oracle.stock_model(llama, teacher)

    run = train(task="distill", teacher=teacher, train__steps=2, **settings)
    valid = Examples.load(run / "valid.safetensors")
    student = oracle.stock_model(llama, run / "adapter")
    vocab_size = TOKENIZER_SIZE + len(settings)
    expected = stock_metrics(student, stock_teacher, valid, vocab_size)["loss"]
    assert result_of(run)["metrics"]["valid_loss"] == pytest.approx(expected, rel=1e-4, abs=1e-6)


# Rows without answers.


def shown_examples(llama, teacher, rows, *words):
    data = samples.write_rows(Path("rows.jsonl"), rows)
    settings = [f"model={llama}", f"teacher={teacher}", "task=distill", f"data.train={data}", "data.valid=none"]
    return runs.macft_cli("data", *settings, *words, "--show", 9, "--json").json


@pytest.mark.parametrize(
    ("row", "words", "is_unanswered"),
    [
        ({"prompt": "Why?"}, [], True),
        ({"instruction": "Why?", "input": "The sea.", "output": " "}, [], True),
        ({"text": "Why?"}, ["data.prompt_column=text"], True),
        ({"messages": [samples.user("Why?")]}, [], True),
        ({"messages": [samples.user("Why?"), samples.assistant("")]}, [], True),
        ({"messages": [samples.user("Why?"), samples.assistant("So."), samples.user("Sure?")]}, [], True),
        ({"prompt": "Why?", "completion": "So."}, [], False),
        ({"messages": [samples.user("Why?"), samples.assistant("So.")]}, [], False),
        ({"text": "Why is the sea salt?"}, [], False),
        ({"prompt": "Why?", "text": "Why is the sea salt?"}, [], False),
    ],
    ids=str,
)
def test_a_row_is_read_as_sft_reads_it_unless_it_lacks_an_answer(row, words, is_unanswered, llama, teacher):
    summary = shown_examples(llama, teacher, [row], *words)
    (example,) = summary["examples"]
    assert not summary["skipped"]
    if not is_unanswered:
        as_sft = shown_examples(llama, "null", [row], *words, "task=sft")
        assert summary["examples"] == as_sft["examples"]
        return
    tokenizer = tiny.byte_level_tokenizer()
    assert tokenizer.decode(example["tokens"]).endswith("<|im_start|>assistant\n<|im_end|>")
    assert sum(example["trained"]) == example["trained"][-1] == 1
    assert "teacher" in example["note"]
    assert not summary["unused"]


def test_rows_without_answers_get_the_teachers_and_the_others_keep_theirs(train, teacher, machine, tmp_path, capsys):
    rows = samples.partly_answered(12)
    valid_file = samples.write_rows(tmp_path / "valid.jsonl", rows[:3])
    train_file = samples.write_rows(tmp_path / "train.jsonl", rows[3:])
    data = {"data__train": train_file, "data__valid": valid_file}
    run = train(machine, task="distill", teacher=teacher, train__max_new_tokens=5, train__steps=1, **data)
    assert "were cut off, at train.max_new_tokens=5" in capsys.readouterr().err

    valid = Examples.load(run / "valid.safetensors")
    tokenizer = tiny.byte_level_tokenizer()
    prompt = tokenizer.apply_chat_template(rows[0]["messages"], add_generation_prompt=True, return_dict=False)
    answer = oracle.stock_answer(oracle.stock_model(teacher), prompt, 5)
    assert valid.sequences(0)[0].tolist() == prompt + answer
    assert valid.loss_mask[valid.spans(0)[0]].tolist() == [False] * len(prompt) + [True] * 5
    assert rows[1]["messages"][-1]["content"] in tokenizer.decode(valid.sequences(1)[0])


@pytest.mark.slow
def test_an_answer_ends_as_the_students_template_does_and_can_be_scored(train, llama, teacher, tmp_path):
    """This teacher stops at the third token that it writes, which the student would not stop at."""
    rows = [{"prompt": f"Why {number}?"} for number in range(4)]
    tokenizer = tiny.byte_level_tokenizer()
    prompt = tokenizer.apply_chat_template([samples.user("Why?")], add_generation_prompt=True, return_dict=False)
    *answer, stop = oracle.stock_answer(oracle.stock_model(teacher), prompt, 3)
    stopping = shutil.copytree(teacher, tmp_path / "stopping")
    (stopping / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, stop]}))

    data = {"data__train": rows, "data__valid": [{"prompt": "Why?"}], "train__max_new_tokens": 6}
    run = train(task="distill", teacher=stopping, train__score="f1", train__steps=1, **data)
    assert Examples.load(run / "valid.safetensors").tokens.tolist() == [*prompt, *answer, tokenizer.eos_token_id]
    assert "valid_score" in result_of(run)["metrics"]


@pytest.mark.slow
def test_a_scorer_names_the_limit_that_cut_off_every_answer(train, teacher):
    data = {"data__train": [{"prompt": "How?"}], "data__valid": [{"prompt": "Why?"}], "train__max_new_tokens": 2}
    with pytest.raises(MacftError, match=r"no whole answer.*train\.max_new_tokens"):
        train(task="distill", teacher=teacher, train__score="f1", **data)


# Evaluating.


@pytest.mark.slow
def test_eval_needs_the_teacher_only_for_rows_that_the_run_has_not_seen(train, llama, teacher, tmp_path):
    movable = shutil.copytree(teacher, tmp_path / "teacher")
    run = train(task="distill", teacher=movable, train__max_new_tokens=4, report=True)
    assert "agreement" in (run / "report.html").read_text()
    other = samples.write_rows(tmp_path / "other.jsonl", samples.chats(30)[24:])
    prompts = samples.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Why?"}, {"prompt": "How?"}])
    words = runs.machine_words(TORCH)

    with macft.load(run, machine=TORCH) as model:
        examples = model._session.read_eval_data(str(other)).examples
    expected = stock_metrics(oracle.stock_model(llama, run / "adapter"), oracle.stock_model(teacher), examples)
    evaluated = runs.macft_cli("eval", run, "--data", other, "--out", "rows.csv", *words, "--json").json
    assert {name: evaluated[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "agreement" in Path("rows.csv").read_text()
    assert runs.macft_cli("eval", run, "--data", prompts, *words, "--json").json["rows"] == 2

    shutil.rmtree(movable)
    compared = runs.macft_cli("compare", run, "--max-tokens", 2, *words, "--json").json
    assert compared["tuned"]["loss"] == pytest.approx(result_of(run)["metrics"]["valid_loss"], rel=1e-5)
    assert compared["base"]["loss"] == pytest.approx(result_of(run)["start"]["valid_loss"], rel=1e-5)
    outcome = runs.macft_cli("eval", run, "--data", other, *words, "--json")
    assert "perplexity" in outcome.json and "not a KL divergence" in outcome.err
    assert runs.macft_cli("eval", run, "--data", prompts, *words).refused("no teacher to write them")


# Refusing.


@pytest.fixture
def no_weights(monkeypatch):
    def fail(_):
        raise AssertionError("The weights were fetched.")

    monkeypatch.setattr(Pretrained, "open_weights", fail)


def with_tokenizer(model, tokenizer, folder):
    shutil.copytree(model, folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("difference", ["another tokenizer", "another marker", "more tokens", "fewer tokens"])
def test_another_vocabulary_is_refused_before_any_weights_are_fetched(difference, train, teacher, tmp_path, no_weights):
    tokenizer = tiny.byte_level_tokenizer()
    if difference == "another tokenizer":
        tokenizer = tiny.sentencepiece_tokenizer()
    elif difference == "another marker":
        tokenizer = tiny.byte_level_tokenizer(("<|start|>", "<pad>", "<|im_end|>"))
    elif difference == "more tokens":
        tokenizer.add_tokens(["<sail>"])
    new_tokens = ["<sail>"] if difference == "fewer tokens" else []
    other = with_tokenizer(teacher, tokenizer, tmp_path / "other")
    with pytest.raises(MacftError, match=r"another vocabulary.*macft generate TEACHER --data.*task=sft") as refusal:
        train(task="distill", teacher=other, new_tokens=new_tokens)
    assert ("<sail>" in str(refusal.value)) == difference.endswith("tokens")
    assert not list(tmp_path.glob("run-*"))


def test_a_recipe_that_cannot_work_is_refused(train, teacher, tiny_model, no_weights):
    for settings, message in [
        ({"task": "distill"}, "needs a teacher"),
        ({"teacher": teacher}, "applies to task=distill only"),
        ({"task": "grpo", "reward": "f1", "teacher": teacher}, "applies to task=distill only"),
        ({"task": "distill", "teacher": "./nowhere"}, "teacher: .*nowhere"),
        ({"task": "distill", "teacher": teacher, "train__temperature": 2}, "train.temperature"),
        ({"task": "distill", "teacher": teacher, "output": teacher}, "teacher is the run in output"),
        ({"task": "distill", "teacher": tiny_model("bert")}, "an encoder"),
        ({"task": "distill", "teacher": tiny_model(max_position_embeddings=32)}, "Set data.max_length=32"),
    ]:
        with pytest.raises(MacftError, match=message):
            train(**settings)


@pytest.mark.parametrize("is_other", [False, True])
def test_a_teacher_with_another_chat_template_gets_a_notice(is_other, llama, teacher, chats, tmp_path, capsys):
    template = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>") if is_other else tiny.CHATML
    other = with_tokenizer(teacher, tiny.byte_level_tokenizer(template=template), tmp_path / "other")
    settings = {"model": llama, "task": "distill", "teacher": other, "data.train": chats}
    assert macft.plan(nested(settings), hardware="t4").fits
    assert ("differs from its own" in capsys.readouterr().err) == is_other
