"""A run says whether it helped."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import macft
from macft.cli import printing
from macft.recipe import Train
from macft.runs.metrics_log import read_metrics
from macft.runs.trainer_state import TrainerState
from macft.tasks.metrics.confidence_intervals import mean_with_interval
from macft.tasks.sft import Supervised
from macft.training.assessment import assess
from macft.training.trainer import Trainer
from tests.support import facts, runs, samples
from tests.support.released import FIXTURES

NO_OVERLAP = SimpleNamespace(overlap=None, task=Supervised())


def result_of(run):
    return json.loads((run / "run.json").read_text())["result"]


def page_of(run):
    return html.unescape((run / "report.html").read_text())


def evaluations_of(run):
    return [line for line in read_metrics(run) if "valid_loss" in line]


def replace_logged_loss(new_loss, monkeypatch):
    """Makes each step report the loss that `new_loss` gives for its line of metrics."""
    train_step = Trainer.train_step

    def step_with_other_loss(trainer):
        line = train_step(trainer)
        return line | {"loss": new_loss(line)}

    monkeypatch.setattr(Trainer, "train_step", step_with_other_loss)


@pytest.fixture
def questions(tmp_path):
    return facts.write_csv(tmp_path / "facts.csv", facts.rows())


@pytest.fixture
def words(llama, questions):
    return [f"model={llama}", f"data.train={questions}", "output=run", "data.valid=0.25", "lora.rank=4"]


@pytest.mark.slow
def test_answers_are_scored_before_and_after_and_the_summary_has_intervals(words, machine, monkeypatch):
    monkeypatch.setattr("macft.report.page._ANSWER_TOKENS", 8)
    settings = [f"{key.replace('__', '.')}={value}" for key, value in facts.RECIPE.items()]
    words += [*settings, "train.score=exact", "train.eval_every=40", *runs.machine_words(machine)]
    assert re.search(r"score +0 \(0 to 0.24\d\) +1 \(0.75\d to 1\) +12 +better", runs.macft_cli("train", *words).out)
    result = runs.macft_cli("train", *words, "--json").json
    page = page_of(Path("run"))
    assert (result["start"]["valid_score"], result["metrics"]["valid_score"], result["warnings"]) == (0, 1, [])
    assert [line["valid_score"] for line in evaluations_of(Path("run"))][::2] == [0, 1]
    shown = page.partition("Answers before and after")[2]
    assert "1 (0.75" in page
    assert "<|im_" not in page
    assert "assistant" not in shown
    line, prompt, expected = re.search(
        r"facts.csv, line (\d+)</p>\s*<pre>(.*?)</pre>.*?\">(\w+)</td></tr>", shown, re.S
    ).groups()
    assert list(facts.rows()[int(line) - 2].values())[1:] == [prompt, expected]


@pytest.mark.slow
def test_wrong_answers_are_listed_with_their_lines_and_no_gain_is_called_noise(train, questions):
    run = train(
        data__train=questions,
        train__steps=1,
        train__learning_rate=1e-5,
        train__score="exact",
        train__max_new_tokens=3,
        report=True,
    )
    assert "within noise" in result_of(run)["warnings"][0]
    assert "within noise" in page_of(run)
    mistakes = re.findall(r"<td>facts.csv, line (\d+)</td><td class=\"text\">(.*?)</td>", page_of(run))
    assert len(mistakes) == 10
    assert all(facts.rows()[int(line) - 2]["question"] == text for line, text in mistakes)


@pytest.mark.slow
def test_a_classifiers_mistakes_have_their_lines(train, tmp_path):
    rows = samples.labelled()
    run = train(
        data__train=facts.write_csv(tmp_path / "l.csv", rows), train__steps=1, train__learning_rate=0, report=True
    )
    mistakes = re.findall(
        r"<td>l.csv, line (\d+)</td><td class=\"text\">(.*?)</td><td class=\"text\">(\w+)", page_of(run)
    )
    assert mistakes
    assert all(rows[int(line) - 2] == {"text": text, "label": label} for line, text, label in mistakes)


@pytest.mark.slow
def test_best_by_chooses_the_checkpoint_and_patience_follows_it(train, questions):
    calls = []

    def falling(answer, row):
        calls.append(row["id"])
        return [0, 5, 9, 7, 8, 99][(len(calls) - 1) // 10]

    run = train(
        data__train=questions, train__score=falling, train__eval_every=1, train__patience=2, train__max_new_tokens=1
    )
    result = result_of(run)
    losses = [line["valid_loss"] for line in evaluations_of(run)]
    assert (result["steps"], result["best_step"], result["metrics"]["valid_score"]) == (4, 2, 9)
    assert losses[4] < losses[2]
    assert macft.load(run).evaluate()["loss"] == pytest.approx(losses[2])
    calls.clear()
    run = train(
        data__train=questions,
        train__score=falling,
        train__eval_every=2,
        train__best_by="Valid_Loss",
        train__max_new_tokens=1,
    )
    (warning,) = result_of(run)["warnings"]
    assert result_of(run)["best_step"] == 6
    assert "Step 4 had a clearly better score" in warning
    assert "train.best_by=score" in warning


@pytest.mark.slow
def test_a_stored_run_never_runs_its_scorer(train, questions, tmp_path):
    (tmp_path / "check.py").write_text("open('ran', 'w').close()\ndef long(answer, row): return len(answer)")
    run = train(data__train=questions, train__score="check.py:long", train__steps=1, train__max_new_tokens=1)
    Path("ran").unlink()
    assert str(tmp_path) not in (run / "adapter" / "macft.json").read_text()
    for words in (
        ["eval", run],
        ["compare", run, "--max-tokens", 1],
        ["compare", run, run],
        ["plan", run / "recipe.yaml"],
    ):
        assert runs.macft_cli(*words).status == 0
        assert not Path("ran").exists()
    assert runs.macft_cli("train", run / "recipe.yaml", "train.score=f1").refused("train.score was check.py:long")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (["train.score=exakt"], "Unknown scorer 'exakt'"),
        (["train.score=number"], "each expected answer has no number"),
        (["train.best_by=score"], "Set train.score"),
        (["train.best_by=macro_f1"], "This run has loss, perplexity"),
        (["train.score=f1", "data.valid=none"], "needs validation data"),
        (["train.score=f1", "data.text_column=question", "data.label_column=answer"], "train.best_by"),
        (["train.score=f1", "data.text_column=question", "task=sft"], "plain text"),
    ],
)
def test_a_measure_that_the_run_cannot_have_is_refused_before_it_starts(changes, phrase, words):
    assert runs.macft_cli("train", *words, *changes).refused(phrase)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_that_harms_validation_says_so(train, tmp_path):
    rows = samples.labelled()
    wrong = [row | {"label": other["label"]} for row, other in zip(rows, rows[1:])]  # noqa: RUF007
    run = train(data__train=rows, data__valid=wrong, train__steps=30, train__eval_every=10, train__learning_rate=0.01)
    result = result_of(run)
    assert result["warnings"][0].startswith("Validation got worse: loss went from")
    assert not result["diverged"]
    assert result["measures"]["loss"]["change"] == "worse"
    assert "got worse after step 10" in result["warnings"][-1]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [[], ["data.valid=none"], ["train.steps=3"]], ids=str)
def test_a_learning_rate_of_1_stops_early_and_exits_2_each_time(changes, llama, tmp_path):
    data = samples.write_rows(tmp_path / "rows.jsonl", samples.labelled())
    words = [
        f"model={llama}",
        f"data.train={data}",
        "output=run",
        "train.steps=200",
        "train.learning_rate=1",
        "train.warmup=0",
    ]
    for _ in range(2):
        outcome = runs.macft_cli("train", *words, *changes, "--json")
        assert outcome.refused("has diverged", "had risen from", "train.learning_rate=")
        assert "Done" not in outcome.err
        assert json.loads(outcome.out)["diverged"]
        assert len(runs.steps_of(Path("run"))) < 40
    assert "has diverged" in page_of(Path("run"))
    assert macft.load("run").evaluate(data)["loss"] < 1.5
    assert runs.macft_cli("train", *words, *changes, "train.steps=300", "--extend").refused("cannot be extended")


@pytest.mark.slow
@pytest.mark.parametrize("valid", [0.2, "none"])
def test_a_run_that_diverges_late_keeps_its_best_checkpoint(valid, train, monkeypatch, tmp_path):
    monkeypatch.setattr("macft.training.trainer.learning_rate", lambda _, step: 0.002 if step <= 12 else 3.0)
    with pytest.raises(macft.MacftError, match="keeps its best checkpoint"):
        train(
            data__train=samples.labelled(),
            data__valid=valid,
            train__steps=99,
            train__eval_every=2,
            output=tmp_path / "run",
        )
    lines = evaluations_of(tmp_path / "run")
    step = min(lines, key=lambda line: line["valid_loss"])["step"] if lines else 12
    checkpoint = runs.read_tensors(tmp_path / "run" / "checkpoints" / f"step-{step}" / "adapter_model.safetensors")
    assert all(np.array_equal(value, checkpoint[name]) for name, value in runs.adapter_of(tmp_path / "run").items())


@pytest.mark.slow
def test_hard_rows_after_easy_ones_are_no_divergence(train, monkeypatch):
    replace_logged_loss(lambda line: line["loss"] + 9 * (line["step"] > 1), monkeypatch)
    assert result_of(train(train__steps=14))["steps"] == 14


@pytest.mark.slow
@pytest.mark.parametrize("lucky", ["at first", "on validation"])
def test_a_lucky_guess_does_not_acquit_a_diverged_run(lucky, train, monkeypatch):
    from macft.training import divergence

    loss_on = divergence._loss_on

    def guessing(run, rows):
        is_lucky = run.state.step < 20 if lucky == "at first" else rows is run.valid_examples
        return 0.0 if is_lucky else loss_on(run, rows)

    monkeypatch.setattr(divergence, "_loss_on", guessing)
    replace_logged_loss(lambda line: 1 + 50 * (line["step"] > 1), monkeypatch)
    with pytest.raises(macft.MacftError, match="diverged: by step 20" if lucky == "at first" else "its first rows"):
        train(train__steps=30, train__eval_every=10, train__learning_rate=2, train__warmup=0)


@pytest.mark.slow
def test_a_resumed_run_has_the_unbroken_ones_verdict(train, tmp_path):
    def stop(line):
        if line["step"] == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(callback=stop, train__eval_every=2, output=tmp_path / "run")
    resumed = train(train__eval_every=2, output=tmp_path / "run")
    unbroken = train(train__eval_every=2)
    assert result_of(resumed) == result_of(unbroken)
    assert result_of(resumed)["measures"]


def test_runs_in_format_1_get_their_start(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "format-1"))
    for name in ("finished", "interrupted"):
        logged = evaluations_of(Path(name))[0]["valid_loss"]
        assert macft.train(f"{name}/recipe.yaml").start["valid_loss"] == pytest.approx(logged, rel=1e-4)


def test_a_small_loss_is_still_told_when_it_is_within_noise():
    before = np.random.default_rng(0).normal(2, 1, 9)
    start, after = ({"loss": mean_with_interval("loss", values)} for values in (before, before[::-1] + 0.01))
    (warning,) = assess(TrainerState(evaluations={0: start}), Train(best_by="loss"), 5, after, NO_OVERLAP)["warnings"]
    assert "got worse" in warning
    assert "on 9 rows that is within noise" in warning


def test_preferences_at_the_level_of_chance_are_no_gain():
    def measures(margins):
        return {
            "reward_margin": mean_with_interval("reward_margin", margins),
            "reward_accuracy": mean_with_interval("", 1.0 * (margins > 0)),
        }

    state = TrainerState(evaluations={0: measures(np.zeros(100))})
    margins = np.linspace(-0.92, 1.08, 100)
    for shift, change in ((0, "within noise"), (0.6, "better")):
        assessment = assess(state, Train(best_by="loss"), 5, measures(margins + shift), NO_OVERLAP)
        accuracy = assessment["measures"]["reward_accuracy"]
        assert (accuracy["before"], accuracy["change"]) == (0.5, change)


@pytest.mark.parametrize(("last", "warns"), [(1.46, False), (1.8, True)])
def test_the_verdict_leads_and_a_slight_decline_after_the_best_step_is_no_warning(last, warns):
    spread = np.linspace(-0.2, 0.2, 6)
    state = TrainerState(best_step=1, evaluated_step=2)
    state.evaluations = {
        step: {"loss": mean_with_interval("loss", spread + loss)} for step, loss in enumerate([3, 1.43, last])
    }
    assessment = assess(state, Train(best_by="loss"), 1, state.evaluations[1], NO_OVERLAP)
    assert assessment["verdict"] == "Validation is better than before: on 6 rows, loss went from 3 to 1.43."
    assert bool(assessment["warnings"]) == warns


NEXT = {
    "chats": {},
    "plain text": {"data.train": [{"text": f"{n} fair winds"} for n in range(12)]},
    "answers that are cut short": {"data.train": [{"prompt": f"{n}", "completion": "sea " * 40} for n in range(12)]},
    "no validation": {"data.valid": "none"},
    "a classifier with no class in transformers": {"data.train": samples.labelled(), "model": "lfm2"},
    "rewards with no validation": {"task": "grpo", "reward": "f1", "data.valid": "none", "train.max_new_tokens": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEXT)
def test_every_command_under_next_works(kind, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("macft.report.page.write_report", lambda *_: None)
    recipe = {"data.train": samples.chats(12), "data.max_length": 60 if kind == "chats" else 32} | NEXT[kind]
    recipe |= {"model": tiny_model(recipe.get("model", "llama")), "output": "run", "train.steps": 1}
    printing.print_finished_run(macft.train(recipe))
    samples.write_rows(Path("FILE.jsonl"), recipe["data.train"])
    _, _, suggestions = capsys.readouterr().out.partition("Next:\n")
    commands = [shlex.split(line, comments=True)[1:] for line in suggestions.splitlines()]
    assert len(commands) > 1
    for words in commands:
        short = ["--max-tokens", 2] * (words[0] in ("generate", "eval", "compare"))
        outcome = runs.macft_cli(*(word.replace("FILE", "FILE.jsonl") for word in words), *short)
        assert outcome.status == 0, outcome.err
