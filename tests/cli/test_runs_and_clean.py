"""`macft runs` and `macft clean`. tests/ownership has what `clean` must leave alone."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import macft
from macft.files import tree_size
from macft.models.weights import quantized_cache
from macft.runs.folder import lock_run_folder, locked
from tests.support.runs import macft_cli

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def as_json(*words):
    outcome = macft_cli(*words, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.fixture
def stored_runs(tmp_path):
    for name in ("finished", "interrupted"):
        shutil.copytree(FORMAT_1 / name, tmp_path / "runs" / "old" / name)
    return tmp_path / "runs" / "old"


def test_runs_are_listed_with_their_state_measure_and_size(train, stored_runs, tmp_path):
    run = train(output=tmp_path / "runs" / "new")
    (tmp_path / "runs" / "notes").mkdir()
    listed = {Path(entry["output"]).name: entry for entry in as_json("runs")["runs"]}
    statuses = {name: entry["status"] for name, entry in listed.items()}
    assert statuses == {"finished": "finished", "interrupted": "unfinished", "new": "finished"}
    loss = json.loads((run / "run.json").read_text())["result"]["metrics"]["valid_loss"]
    size = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    assert [listed["new"][key] for key in ("measure", "value", "step", "bytes")] == ["loss", loss, 6, size]
    assert f"loss {loss:.4g}" in macft_cli("runs").out

    with locked(stored_runs / "interrupted"):
        assert as_json("runs", stored_runs / "interrupted")["runs"][0]["status"] == "running"
    assert macft_cli("runs", "missing").status == 2


def test_clean_frees_what_it_says_and_the_run_still_works(train):
    run = train(train__save_every=2)
    loss = macft.load(run).evaluate()["loss"]
    before = tree_size(run)
    shown = as_json("clean", run)
    assert shown["bytes"] == tree_size(run / "checkpoints") > 0 and tree_size(run) == before

    assert as_json("clean", run, run, "--yes")["bytes"] == before - tree_size(run) == shown["bytes"]
    assert not (run / "checkpoints").exists()
    assert macft.load(run).evaluate()["loss"] == loss
    assert as_json("clean", run, "--yes")["bytes"] == 0
    with pytest.raises(macft.MacftError, match=r"lora\.init"):
        train(output=run, train__save_every=2, train__steps=8, extend=True)


def test_clean_leaves_the_checkpoints_that_a_run_needs(train, stored_runs):
    outcome = macft_cli("clean", stored_runs / "interrupted", "--yes")
    assert "is unfinished" in outcome.err
    assert tree_size(stored_runs / "interrupted") == tree_size(FORMAT_1 / "interrupted")

    run = train()
    with locked(run):
        assert "is training now" in macft_cli("clean", run, "--yes").err
    (run / "adapter" / "adapter_model.safetensors").write_bytes(b"damaged")
    assert "may be the only good copy" in macft_cli("clean", run, "--yes").err
    assert (run / "checkpoints" / "step-6" / "adapter_model.safetensors").is_file()
    assert macft_cli("clean", run / "adapter", "--yes").status == 2


def steps_left_by_clean(run):
    assert macft_cli("clean", run, "--yes").status == 0
    return [folder.name for folder in run.glob("checkpoints/*")]


@pytest.mark.slow
def test_clean_leaves_the_checkpoint_that_a_run_far_away_continues(train, tmp_path):
    first = train(output=tmp_path / "here" / "first", train__save_every=2)
    settings = {"output": tmp_path / "far" / "away", "lora__init": first / "checkpoints" / "step-4"}
    second = train(**settings)
    assert str(second) in macft_cli("clean", first).err
    assert steps_left_by_clean(first) == ["step-4"]
    train(**settings, train__steps=8, extend=True)
    shutil.rmtree(second)
    assert steps_left_by_clean(first) == []


def test_clean_leaves_the_checkpoint_of_a_run_that_is_still_loading(stored_runs, tmp_path):
    inputs = [stored_runs / "finished" / "checkpoints" / "step-4"]
    with lock_run_folder(tmp_path / "new", overwrite=False, extend=False, inputs=inputs, is_full_tuning=False):
        assert steps_left_by_clean(stored_runs / "finished") == ["step-4"]


@pytest.mark.parametrize("key", ["model", "teacher", "lora.init"])
@pytest.mark.parametrize("way", ["directly", "by a link", "by links to its files", "before a move", "to overwrite"])
def test_clean_leaves_a_checkpoint_that_a_stored_run_names(key, way, stored_runs, tmp_path):
    checkpoint = stored_runs / "finished" / "checkpoints" / "step-4"
    named = tmp_path / "best"
    if way == "by a link":
        named.symlink_to(checkpoint)
    elif way == "by links to its files":
        shutil.copytree(checkpoint, named, copy_function=os.symlink)
    elif way == "before a move":
        named = tmp_path / "gone" / checkpoint.relative_to(stored_runs)
    else:
        named = checkpoint
    reader = stored_runs / "interrupted"
    record = json.loads((reader / "run.json").read_text())
    record["settings"][key] = str(named)
    if way == "to overwrite":
        reader /= ".replacement"
        reader.mkdir()
    (reader / "run.json").write_text(json.dumps(record))
    assert steps_left_by_clean(stored_runs / "finished") == ["step-4"]


@pytest.mark.parametrize("fault", ["weights moved", "weights cut short", "record moved"])
def test_clean_leaves_the_only_good_weights_of_a_run_without_checksums(fault, stored_runs):
    run = stored_runs / "finished"
    assert as_json("clean", run)["bytes"] > 0
    weights = run / "adapter" / "adapter_model.safetensors"
    if fault == "weights moved":
        weights.unlink()
    elif fault == "weights cut short":
        weights.write_bytes(weights.read_bytes()[:-100])
    else:
        (run / "adapter" / "macft.json").unlink()
    assert "may be the only good copy" in macft_cli("clean", run, "--yes").err
    assert (run / "checkpoints" / "step-4" / weights.name).is_file()


def test_a_folder_that_cannot_be_read_does_not_hide_the_runs_beside_it(stored_runs, monkeypatch):
    closed = stored_runs / "lost+found"
    closed.mkdir()
    is_file = Path.is_file

    def refusing(path):  # A folder's mode does not stop root, who may be running the tests.
        if path.parent == closed:
            raise PermissionError(13, "Permission denied", str(path))
        return is_file(path)

    monkeypatch.setattr(Path, "is_file", refusing)
    assert len(as_json("runs", stored_runs)["runs"]) == 2


def test_clean_frees_the_caches_large_files_and_none_of_the_users():
    folder = quantized_cache.model_folder("org/model", 4, "0123456789abcdef")
    quantized_cache.ensure(folder, 0, lambda: {"weight": np.ones(1000, np.float32)})
    cache = folder.parents[1]
    features = cache / "image-features" / ("a" * 32) / f"{'b' * 64}.features"
    draft = cache / ".partial-999999999-teacher-logits" / "part"
    theirs = [folder / "block-001.safetensors", features.with_name("notes.txt"), cache / "quantized" / "mine.bin"]
    for path in [features, draft, *theirs]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("something")

    before = tree_size(cache)
    assert len(as_json("clean")["items"]) == 3 and tree_size(cache) == before
    assert as_json("clean", "--yes")["bytes"] == before - tree_size(cache)
    assert not any(path.exists() for path in (folder / "block-000.safetensors", features, draft))
    assert all(path.read_text() == "something" for path in theirs)
