"""Every run that leaves a chat model measures its loss on general chats, and says when it forgot."""

import html
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import macft
from macft.data.general import replay_prompts, short_chats
from macft.inference.evaluation.compare import TRUNCATION_MARK
from macft.runtime.engine import Engine
from macft.runtime.recovery import OutOfMemory
from macft.tasks.metrics.confidence_intervals import mean_with_interval
from macft.training import forgetting
from macft.training.forgetting import Forgetting, general_examples
from tests.support import oracle, runs, samples, templates, tiny
from tests.support.machines import TORCH

TEXTS = [{"text": f"the sea and the tides, part {number}"} for number in range(8)]
SHORT = {"train__steps": 2, "data__valid": "none", "train__learning_rate": 0.02}


@pytest.fixture
def all_chats(monkeypatch):
    monkeypatch.setattr(forgetting, "short_chats", short_chats)


def result_of(run):
    return json.loads((run / "run.json").read_text())["result"]


def general_loss(run):
    return result_of(run)["measures"].get("general_loss")


def stock_general_loss(base, model):
    """Uses transformers alone: the mean cross-entropy of the answers' words, after the template's prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    losses = []
    for chat in forgetting.short_chats():
        messages = [samples.user(chat["prompt"])]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(chat["completion"], add_special_tokens=False)
        with torch.no_grad():
            logits = oracle.stock_logits(model, prompt + answer)[len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    return torch.cat(losses).mean().item()


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("case", ["lora", "full", "dora", "4 bits", "streamed", "lora.init", "text", "max_length"])
def test_it_is_transformers_loss_of_the_starting_model_and_of_the_result(case, train, llama, machine, tmp_path):
    init = oracle.saved(oracle.random_source(llama), tmp_path / "init") if case == "lora.init" else None
    settings = {
        "full": {"method": "full", "train__learning_rate": 1e-3},
        "dora": {"method": "dora"},
        "4 bits": {"quantize": 4},
        "streamed": {"machine__stream": True},
        "lora.init": {"lora__init": init},
        "text": {"data__train": TEXTS},
        "max_length": {"data__train": TEXTS, "data__max_length": 4},
    }.get(case, {})
    run = train(machine, **SHORT | settings)

    bits = settings.get("quantize")
    start = oracle.stock_model(llama, init, bits=bits)
    tuned = (
        oracle.stock_model(run / "model") if case == "full" else oracle.stock_model(llama, run / "adapter", bits=bits)
    )
    measure = general_loss(run)
    assert measure["before"] == pytest.approx(stock_general_loss(llama, start), abs=2e-4)
    assert measure["after"] == pytest.approx(stock_general_loss(llama, tuned), abs=2e-4)
    assert abs(measure["after"] - measure["before"]) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"data__train": samples.pairs(8)},
        {"data__train": samples.rated(8), "task": "kto"},
        {"task": "grpo", "reward": "f1", "train__group_size": 2, "train__max_new_tokens": 3},
        {"task": "distill"},
    ],
    ids=["dpo", "kto", "grpo", "distill"],
)
def test_other_tasks_have_the_same_cross_entropy(settings, train, llama, tiny_model):
    if settings.get("task") == "distill":
        settings = settings | {"teacher": tiny_model(num_hidden_layers=3)}
    run = train(**SHORT | settings)
    expected = stock_general_loss(llama, oracle.stock_model(llama, run / "adapter"))
    assert general_loss(run)["after"] == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_it_is_of_the_checkpoint_that_is_kept_also_after_a_resume_and_an_extension(train, llama, tmp_path):
    settings = {"output": tmp_path / "run", "train__eval_every": 1, "train__learning_rate": 0.03}
    settings |= {"data__train": samples.chats(4), "data__valid": TEXTS, "train__schedule": "constant"}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, train__steps=3, callback=runs.stop_at(2))
    before = general_loss(train(**settings, train__steps=3))["before"]
    run = train(**settings, train__steps=4, extend=True)
    assert result_of(run)["best_step"] < 4
    expected = stock_general_loss(llama, oracle.stock_model(llama, run / "adapter"))
    assert general_loss(run)["after"] == pytest.approx(expected, abs=2e-4)
    assert general_loss(run)["before"] == before == pytest.approx(stock_general_loss(llama, oracle.stock_model(llama)))


@pytest.mark.slow
def test_a_model_that_does_not_chat_has_none(train, tmp_path):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.byte_level_tokenizer(template=None))
    assert general_loss(train(**SHORT, data__train=samples.labelled(12))) is None
    assert general_loss(train(**SHORT, model=base, data__train=TEXTS)) is None
    assert general_loss(train(**SHORT, model=base))  # It is taught to chat.


@pytest.mark.slow
def test_a_failed_measurement_costs_nothing_and_a_good_one_changes_nothing(train, monkeypatch, capsys):
    measured = train(**SHORT)

    def out_of_memory(*_):
        raise OutOfMemory("Out of memory.")

    monkeypatch.setattr(Engine, "results", out_of_memory)
    failed = train(**SHORT)
    assert general_loss(failed) is None and "general chats was not measured: Out of memory" in capsys.readouterr().err
    runs.assert_same_run(measured, failed, TORCH)


@pytest.mark.slow_except("qwen3")
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill", "gemma", "llama3", "plain"])
def test_only_the_words_of_an_answer_count_in_any_template(name, all_chats, tmp_path):
    template = templates.make_template(templates.template_text(name), tmp_path, sentencepiece=name == "plain")
    examples = general_examples(template, 4096)
    answers = []
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        answers.append(template.tokenizer.decode(examples.tokens[span][examples.loss_mask[span]].tolist()).strip())
    assert answers == [chat["completion"] for chat in short_chats()]

    limit = int(np.median(examples.lengths))
    assert general_examples(template, limit).lengths.max() <= limit
    assert not general_examples(template, 4)


@pytest.mark.parametrize(
    ("before", "rise", "change"),
    [(1.2, 0.6, "worse"), (1.2, 0.4, "slightly worse"), (4, 0.9, "slightly worse"), (1.2, -0.2, "better")],
)
def test_the_rule(before, rise, change):
    def loss(values):
        return mean_with_interval("loss", values)

    noise = np.random.default_rng(0).normal(0, 0.05, 32)
    measured = Forgetting(loss(np.full(32, before)), loss(before + rise + noise), most_changed=None)
    assert measured.change == change
    one_chat = np.append(np.zeros(31), 32 * rise)
    assert replace(measured, after=loss(before + one_chat)).change == "within noise"


@pytest.mark.slow
def test_a_chat_model_that_learns_one_answer_is_told_so_and_a_gentle_run_is_not(train, all_chats, monkeypatch):
    monkeypatch.setattr("macft.report.page._ANSWER_TOKENS", 8)
    settings = {"data__valid": "none", "train__batch_size": 8}
    teaching = {"method": "full", "data__train": short_chats(), "train__steps": 30, "train__learning_rate": 3e-3}
    settings["model"] = train(**settings, **teaching) / "model"
    settings["data__train"] = [{"prompt": f"Row {number}?", "completion": "SELECT SELECT"} for number in range(8)]

    run = train(**settings, train__steps=12, train__learning_rate=0.02, report=True)
    result = result_of(run)
    assert general_loss(run)["change"] == "worse" and general_loss(run)["rows"] == 32
    assert "forgot" in result["verdict"] and "train.replay=0.2" in result["verdict"]
    assert "train.replay=0.2" in result["warnings"][-1]
    page = html.unescape((run / "report.html").read_text())
    assert result["verdict"] in page and "<td>general_loss</td>" in page
    section = page.partition("A general answer before and after")[2].partition("<h2>")[0]
    (question,) = [chat["prompt"] for chat in short_chats() if f"<pre>{chat['prompt']}</pre>" in section]
    shown = [text.removesuffix(TRUNCATION_MARK) for text in re.findall('"text">(.*?)</td>', section, re.DOTALL)]
    for text, source in zip(shown, (settings["model"], run), strict=True):
        with macft.load(source, machine=TORCH) as model:
            assert text == model.generate(question, max_tokens=8).strip()
    assert shown[0] != shown[1]

    gentle = train(**settings, train__steps=2, train__learning_rate=1e-4)
    assert "forgot" not in result_of(gentle)["verdict"] and not result_of(gentle)["warnings"]
    assert [warning.split()[0] for warning in macft.compare(run, gentle).warnings if "forgot" in warning] == [run.name]


def test_no_measured_question_is_replayed():
    prompts = replay_prompts()
    assert len(set(prompts)) == len(prompts) > 300
    assert not any(chat["prompt"].lower() in prompt.lower() for chat in short_chats() for prompt in prompts)
