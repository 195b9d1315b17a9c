"""Training on a mix: repeats against real copies, each source's validation, resuming, ranks and sweeps."""

import json

import numpy as np
import pytest

import macft
from macft.errors import MacftError
from macft.runs.metrics_log import read_metrics
from tests.support import documents, pairs, runs, samples, tagging
from tests.support.machines import MLX, needs_mlx
from tests.support.ranks import as_words, launch
from tests.support.runs import macft_cli
from tests.support.samples import write_rows

slow = pytest.mark.slow
NOTES = [{"text": f"The tide turns at {number} in the harbour."} for number in range(15)]
SAMPLING = {"train__group_size": 2, "train__max_new_tokens": 3}
# For each task, its rows and its settings.
TASKS = {
    "sft": (samples.chats(), {}),
    "dpo": (samples.pairs(), {}),
    "orpo": (samples.pairs(), {}),
    "classify": (samples.labelled(24), {"train__class_weights": "balanced"}),
    "multilabel": (samples.multilabelled(24), {"train__class_weights": "balanced"}),
    "tag": (tagging.rows()[:24], {}),
    "embed": (pairs.search_rows(), {}),
    "distill": (samples.partly_answered(), {"train__max_new_tokens": 3}),
    "kto": (samples.rated(), {}),
    "grpo": (samples.chats(), {"reward": "f1", **SAMPLING}),
    "regress": (pairs.scored_pairs(), {}),
    "rerank": (pairs.search_rows(), {}),
}
# The other tasks draw or scale something by the rows that they have, which copies would change.
TASKS_THAT_COPIES_EQUAL = list(TASKS)[:8]


@pytest.fixture
def settings_for(tiny_model, pair_model):
    def settings(task):
        chosen = {"task": task, **TASKS[task][1]}
        if task in ("tag", "embed", "multilabel", "regress", "rerank"):
            chosen["model"] = pair_model("bert")
        if task == "distill":
            chosen["teacher"] = tiny_model(num_hidden_layers=3)
        return chosen

    return settings


def result_of(run):
    return json.loads((run / "run.json").read_text())["result"]


def evaluations_of(run):
    return [line for line in read_metrics(run) if "valid_seconds" in line]


@pytest.mark.parametrize("task", [pytest.param(task, marks=slow) for task in TASKS_THAT_COPIES_EQUAL])
def test_a_repeat_trains_as_copies_of_its_rows_do(task, train, settings_for):
    """One step holds the whole epoch, so that the order plays no part. The labels' priors and weights do."""
    rows = TASKS[task][0]
    settings = settings_for(task) | {"data__valid": "none", "train__batch_size": 64, "train__steps": 2}
    repeated = train(data__train=[rows[:7], {"path": rows[7:9], "repeat": 3}], **settings)
    copied = train(data__train=rows[:7] + rows[7:9] * 3, **settings)
    np.testing.assert_allclose(runs.losses_of(repeated), runs.losses_of(copied), rtol=1e-4)
    assert runs.adapter_gap(repeated, copied) < 1e-2


@pytest.mark.parametrize("task", [pytest.param(task, marks=slow) for task in TASKS])
def test_every_task_trains_on_a_mix_and_validates_each_source(task, train, settings_for):
    rows = TASKS[task][0]
    sources = [{"path": rows[:12], "repeat": 0.5}, {"path": rows[12:], "repeat": 1.5}]
    run = train(data__train=sources, train__steps=2, **settings_for(task))
    result = result_of(run)
    assert np.isfinite(runs.losses_of(run)).all()
    assert [source["name"] for source in result["sources"]] == ["table 1", "table 2"]
    assert all(source["measures"] and source["rows"]["valid"] for source in result["sources"])
    for line in evaluations_of(run):
        name = "reward" if task == "grpo" else "loss"
        by_source = [metrics[name] for metrics in line["sources"].values()]
        if task != "kto":  # Each source has a baseline of its own.
            assert min(by_source) - 1e-6 <= line[f"valid_{name}"] <= max(by_source) + 1e-6


@slow
def test_each_sources_validation_is_what_eval_gives_on_it_and_takes_no_pass(train, chats, tmp_path, monkeypatch):
    from macft.runtime.engine import Engine

    results = Engine.results
    passes = []
    monkeypatch.setattr(Engine, "results", lambda *arguments: passes.append(1) or results(*arguments))
    questions = write_rows(tmp_path / "questions.jsonl", samples.chats(32)[24:])
    notes = write_rows(tmp_path / "notes.jsonl", NOTES)
    settings = {"train__steps": 2, "train__score": "f1", "train__max_new_tokens": 2}
    train(data__valid=questions, **settings)
    passes_for_one = len(passes)
    run = train(data__valid=[questions, notes], report=True, **settings)
    assert len(passes) == 2 * passes_for_one

    last = evaluations_of(run)[-1]
    measures = {source["name"]: source["measures"] for source in result_of(run)["sources"]}
    for file in (questions, notes):
        loss = macft_cli("eval", run, "--data", file, "--json").json["loss"]
        assert last["sources"][file.name]["loss"] == pytest.approx(loss, rel=1e-4)
        assert measures[file.name]["loss"]["after"] == pytest.approx(loss, rel=1e-4)
    assert last["sources"]["questions.jsonl"]["score"] == last["valid_score"]
    assert "score" not in measures["notes.jsonl"] and not measures["chats.jsonl"]
    report = (run / "report.html").read_text()
    assert "By source" in report and "Validation loss by source" in report and "notes.jsonl" in report


@slow
def test_a_source_that_got_worse_is_named_though_the_whole_got_better(llama, tmp_path):
    def answering(name, topic, answer, count):
        rows = [{"prompt": f"{topic} {number}?", "completion": answer} for number in range(count)]
        return write_rows(tmp_path / f"{name}.jsonl", rows)

    large = answering("large", "sea", "water water water", 150)
    small = answering("small", "sky", "moon", 50)
    sources = json.dumps([str(large), {"path": str(small), "repeat": 0.001}])
    settings = ["train.steps=12", "train.learning_rate=1e-2", f"output={tmp_path / 'run'}"]
    outcome = macft_cli("train", f"model={llama}", f"data.train={sources}", *settings)
    assert "Validation is better than before" in outcome.out
    assert "Validation on small.jsonl got worse" in outcome.out and "Raise its repeat" in outcome.out
    assert "  small.jsonl: loss " in outcome.err and "× 0.001" in outcome.err


@slow
@pytest.mark.parametrize("task", ["sft", "distill"])
def test_a_resumed_and_extended_mix_is_the_unbroken_run(task, train, settings_for, tmp_path):
    """The frozen layers' outputs and a teacher's logits are needed for rows whose turn comes late."""
    rows = documents.questions_about(6, 4) if task == "sft" else TASKS[task][0]
    settings = settings_for(task) | {"lora__layers": 1, "train__schedule": "constant", "train__warmup": 0}
    settings["data__train"] = [{"path": rows[:20], "repeat": 0.25}, {"path": rows[20:], "repeat": 2}]
    settings |= {"train__eval_every": 3, "train__steps": 12}
    unbroken = train(**settings)

    run = tmp_path / "run"
    train(output=run, **settings | {"train__steps": 3})
    with pytest.raises(KeyboardInterrupt):
        train(output=run, extend=True, callback=runs.stop_at(8), **settings)
    train(output=run, **settings)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(unbroken), rtol=0 if task == "sft" else 1e-4)
    before, unbroken_before = (result_of(each)["sources"][0]["measures"] for each in (run, unbroken))
    assert before["loss"]["before"] == unbroken_before["loss"]["before"]

    settings["data__train"][1]["repeat"] = 3
    with pytest.raises(MacftError, match=r"content of data\.train has changed"):
        train(output=run, **settings)


@slow
def test_dpo_has_a_reference_for_the_rows_that_the_first_epoch_lacks(train):
    sources = [{"path": samples.pairs(12), "repeat": 0.3}]
    run = train(data__train=sources, data__valid="none", train__learning_rate=0, train__steps=3)
    np.testing.assert_allclose(runs.losses_of(run), np.log(2), atol=1e-4)


@slow
def test_the_frozen_layers_run_once_for_each_example_and_change_no_loss(train, monkeypatch):
    from macft.runtime.frozen_layer_cache import FrozenLayerCache

    compute = FrozenLayerCache._compute
    computed = []

    def recorded(cache, indices, *rest):
        computed.extend(indices)
        compute(cache, indices, *rest)

    monkeypatch.setattr(FrozenLayerCache, "_compute", recorded)
    sources = [{"path": NOTES[:8], "repeat": 0.5}, {"path": samples.chats(2), "repeat": 6}]
    settings = {"data__train": sources, "data__valid": "none", "lora__layers": 1, "train__steps": 8}
    cached = runs.losses_of(train(**settings))
    assert sorted(computed) == list(range(10))
    monkeypatch.setattr("macft.planning.headroom.with_frozen_layer_cache", lambda plan: plan)
    np.testing.assert_allclose(cached, runs.losses_of(train(**settings)), rtol=1e-4)


@slow
@needs_mlx
def test_two_ranks_on_mlx_train_a_mix_as_torch_does_alone(train, llama, chats, tmp_path):
    notes = write_rows(tmp_path / "notes.jsonl", NOTES)
    twice = write_rows(tmp_path / "twice.jsonl", [{"prompt": "Who are you?", "completion": "The captain."}])
    sources = [str(chats), {"path": str(notes), "repeat": 0.5}, {"path": str(twice), "repeat": 30}]
    settings = {"model": llama, "data__valid": 0.2, "lora__rank": 4, "train__steps": 3, "train__batch_size": 4}
    settings["train__learning_rate"] = 3e-3
    run = tmp_path / "run"
    words = [*as_words(settings), f"data.train={json.dumps(sources)}", f"output={run}", "machine.device=cpu"]
    process = launch(MLX["backend"], words)
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    alone = train(data__train=sources, **settings)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(alone), atol=1e-4)
    by_source = evaluations_of(run)[-1]["sources"]
    assert list(by_source) == ["chats.jsonl", "notes.jsonl"]
    for name, metrics in evaluations_of(alone)[-1]["sources"].items():
        assert by_source[name]["loss"] == pytest.approx(metrics["loss"], abs=1e-4)


@slow
def test_a_sweep_ranks_repeats_on_the_same_rows(llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("macft.report.page.write_report", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "notes.jsonl", NOTES)
    tried = "data.train=[chats.jsonl, notes.jsonl],[chats.jsonl, {path: notes.jsonl, repeat: 3}]"
    settings = [f"model={llama}", "train.epochs=1", "train.batch_size=16", "output=sweep"]
    outcome = macft_cli("sweep", *settings, "--try", tried)
    assert outcome.status == 0 and "Best by validation loss" in outcome.out
    (repeated,) = (tmp_path / "sweep").glob("train-chats.jsonl+notes.jsonl-x3-*")
    result = result_of(repeated)
    chat_rows, note_rows = (source["rows"]["train"] for source in result["sources"])
    assert result["steps"] == np.ceil((chat_rows + 3 * note_rows) / 16)
    # Its stored recipe is the same run, and a notebook shows its sources.
    assert "notes.jsonl" in macft.train(repeated / "recipe.yaml")._repr_html_()
