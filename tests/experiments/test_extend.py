"""Extending a finished run with --extend."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import macft
from macft.runs.trainer_state import TrainerState
from tests.support import runs, samples
from tests.support.released import FIXTURES

STEADY = {"train.schedule": "constant", "train.warmup": 1, "train.eval_every": 1}


@pytest.fixture
def recipe(llama, chats, monkeypatch):
    monkeypatch.setattr("macft.report.page.write_report", lambda *_: None)
    data = {"train": str(chats), "valid": 0.2}
    train = {"steps": 3, "batch_size": 4, "learning_rate": 3e-3}
    return {"model": str(llama), "output": "run", "data": data, "train": train, "lora": {"rank": 4}}


def same(first, second):
    return all(np.array_equal(value, second[name]) for name, value in first.items())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_at_a_constant_rate_it_equals_the_longer_run(task, recipe, machine):
    changes = STEADY | {"machine": machine, "train.steps": 2}
    if task == "dpo":
        changes["data.train"] = samples.pairs()
    first = macft.train(recipe, overrides=changes)
    macft.train(recipe, overrides=changes | {"train.steps": 4}, extend=True)
    extended = macft.train(recipe, overrides=changes | {"train.steps": 8}, extend=True)
    long_run = macft.train(recipe, overrides=changes | {"train.steps": 8, "output": "whole"})
    assert extended.steps == 8
    assert extended.start == first.start
    np.testing.assert_allclose(runs.losses_of(Path("run")), runs.losses_of(Path("whole")), rtol=1e-5)
    assert extended.metrics == pytest.approx(long_run.metrics, rel=1e-4)
    assert Path(f"run/checkpoints/step-{first.best_step}").is_dir()
    assert macft.train(recipe, overrides=changes | {"train.steps": 8}, extend=True) == extended


@pytest.mark.slow
def test_an_extension_that_does_harm_keeps_the_result(recipe, monkeypatch):
    changes = {"data.train": samples.labelled(), "train.steps": 12}
    first = macft.train(recipe, overrides=changes)
    adapter = runs.adapter_of(Path("run"))
    monkeypatch.setattr("macft.training.trainer.learning_rate", lambda *_: 3.0)
    with pytest.raises(macft.MacftError, match=f"of step {first.best_step}"):
        macft.train(recipe, overrides=changes | {"train.steps": 60}, extend=True)
    assert same(adapter, runs.adapter_of(Path("run")))


@pytest.mark.slow
@pytest.mark.parametrize("valid", [0.2, "none"])
def test_a_kill_at_any_rename_leaves_the_old_result_or_the_new_and_the_run_resumes(valid, recipe, chats, monkeypatch):
    changes = {"data.valid": valid, "train.eval_every": 4}
    macft.train(recipe, overrides=changes | {"output": "short"})
    longer = changes | {"train.steps": 5}
    moments = []
    rename = os.rename
    replace = os.replace

    def snapshot(move):
        def moved(source, target):
            move(source, target)
            if Path(target).parent.name in ("run", "checkpoints"):
                moments.append(shutil.copytree("run", f"moment-{len(moments)}"))

        return moved

    shutil.copytree("short", "run")
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", snapshot(rename))
        patch.setattr(os, "replace", snapshot(replace))
        macft.train(recipe, overrides=longer, extend=True)
    old, new = (macft.load(name)._session.source.adapter.tensors for name in ("short", "run"))
    assert not same(old, new)
    assert any(not Path(moment, "adapter").exists() for moment in moments)
    for moment in moments:
        weights = macft.load(moment)._session.source.adapter.tensors
        assert same(old, weights) or same(new, weights), moment
        macft.train(recipe, overrides=longer | {"output": moment}, extend=True)
        assert same(runs.adapter_of(Path("run")), runs.adapter_of(Path(moment))), moment
        assert [line["step"] for line in runs.steps_of(Path(moment))] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_patience_starts_anew(recipe):
    changes = {"train.learning_rate": 0, "train.eval_every": 1, "train.patience": 2, "train.steps": 9}
    assert macft.train(recipe, overrides=changes).steps == 3
    assert macft.train(recipe, overrides=changes | {"train.steps": 10}, extend=True).steps == 5


@pytest.mark.slow
def test_what_cannot_be_extended_is_refused_and_unchanged(recipe):
    with pytest.raises(macft.MacftError, match="no run in"):
        macft.train(recipe, extend=True)
    macft.train(recipe)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    cases = {
        "already has 3 steps": ["--extend"],
        "raise train.epochs": ["train.steps=2", "--extend"],
        "Add --extend": ["train.epochs=4"],
        "lora.rank was 4": ["train.steps=9", "lora.rank=2", "--extend"],
        "Give one of them": ["train.steps=9", "--extend", "--overwrite"],
    }
    for phrase, words in cases.items():
        assert runs.macft_cli("train", "run/recipe.yaml", *words).refused(phrase)
    assert before == {path: path.read_bytes() for path in before}
    shutil.rmtree("run/checkpoints")
    assert runs.macft_cli("train", "run/recipe.yaml", "train.steps=9", "--extend").refused("lora.init=")


@pytest.mark.slow
def test_a_finished_run_in_format_1_is_extended_or_told_the_way_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "format-1"))
    for name in ("interrupted", "finished"):
        outcome = runs.macft_cli("train", f"{name}/recipe.yaml", "train.steps=9", "--extend", "--json")
        if Path(name, "checkpoints").is_dir():
            assert outcome.json["steps"] == 9
            assert outcome.json["measures"]["loss"]["before"] > 0
        else:
            assert outcome.refused("lora.init=")


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"data.valid": "none"}, {"train.best_by": "accuracy"}])
def test_an_extension_that_diverges_never_goes_back_past_the_result(changes, recipe, monkeypatch):
    changes = changes | {"data.train": samples.labelled(), "train.steps": 12}
    macft.train(recipe, overrides=changes)
    adapter = runs.adapter_of(Path("run"))
    monkeypatch.setattr("macft.training.trainer.learning_rate", lambda *_: 3.0)
    monkeypatch.setattr("macft.training.trainer.find_divergence", lambda *_: "it was planted")
    # A classifier can be right more often and yet have a higher loss.
    monkeypatch.setattr("macft.runs.trainer_state.TrainerState.from_json", with_a_higher_loss)
    with pytest.raises(macft.MacftError, match="keeps its best checkpoint"):
        macft.train(recipe, overrides=changes | {"train.steps": 60}, extend=True)
    assert same(adapter, runs.adapter_of(Path("run")))


def with_a_higher_loss(record, read=TrainerState.from_json):
    state = read(record)
    state.best_metrics["valid_loss"] = 9.0
    state.last_good_step = 0
    return state


@pytest.mark.slow
def test_the_first_command_names_the_way_to_finish_an_extension(recipe):
    def stop(line):
        raise KeyboardInterrupt

    macft.train(recipe)
    with pytest.raises(KeyboardInterrupt):
        macft.train(recipe, overrides={"train.steps": 6}, extend=True, callback=stop)
    with pytest.raises(macft.MacftError, match=r"being extended.*add train\.steps=6"):
        macft.train(recipe)
    assert macft.train(recipe, overrides={"train.steps": 6}).steps == 6
