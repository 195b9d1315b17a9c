"""A run's result is whole, or it is not passed on, and the old one stays until there is a new one."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest

import macft
from macft import MacftError
from macft.adapters.source import open_source
from tests.support import runs, samples, tiny

DIVERGING = {"data__train": samples.labelled(), "train__learning_rate": 2, "train__steps": 12}


@contextmanager
def states_after_a_kill(folder, monkeypatch):
    """Yields a list, which gets a copy of the folder as it is before each rename or removal in it."""
    copies = []
    seen = []
    is_copying = []

    def watched(function):
        def call(path, *args, **kwargs):
            if not is_copying and str(path).startswith(str(folder)):
                is_copying.append(True)
                state = {name: value for name, value in runs.contents(folder).items() if ".partial-" not in name}
                if state not in seen:
                    seen.append(state)
                    copies.append(shutil.copytree(folder, folder.parent / f"killed-{len(copies)}"))
                is_copying.clear()
            return function(path, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield copies


def weights_of(source):
    return {name: values.tobytes() for name, values in open_source(str(source)).adapter.tensors.items()}


def damage(path):
    content = bytearray(path.read_bytes())
    content[-64:] = bytes(64)
    path.write_bytes(content)


def test_an_overwrite_that_fails_leaves_the_run_as_it_was(train, tmp_path, monkeypatch):
    run = train(train__steps=2)
    before = runs.contents(run)
    (tmp_path / "checks.py").write_text("def score(answer, row):\n    return row['typo']\n")
    with pytest.raises(MacftError, match="KeyError"):
        train(output=run, overwrite=True, train__score="checks.py:score", train__max_new_tokens=2)
    assert runs.contents(run) == before
    with pytest.raises(MacftError, match=r"diverged.*stays as it was"):
        train(output=run, overwrite=True, **DIVERGING)
    assert runs.contents(run) == before

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("macft.runs.checkpoints.write_tensors", full_disk)
    with pytest.raises(MacftError, match="unharmed"):
        train(output=run, overwrite=True, train__steps=3)
    assert runs.contents(run) == before


@pytest.mark.slow
def test_an_interrupted_overwrite_serves_the_old_result_and_resumes(train, capsys):
    run = train(train__steps=2)
    unbroken = train(seed=1)
    old = weights_of(run)
    with pytest.raises(KeyboardInterrupt):
        train(callback=runs.stop_at(3), output=run, overwrite=True, seed=1)
    assert "without --overwrite" in capsys.readouterr().err
    assert weights_of(run) == old
    train(output=run, train__steps=2)
    assert "already finished" in capsys.readouterr().err
    train(output=run, seed=1)
    assert "Resuming after step 3" in capsys.readouterr().err
    assert weights_of(run) == weights_of(unbroken)
    assert not (run / ".replacement").exists()
    assert not (run / "checkpoints/step-2").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["overwrite", "extend"])
def test_a_kill_at_any_point_leaves_a_result_and_a_run_that_can_be_finished(how, train, monkeypatch):
    settings = {"lora__layers": 1, "lora__targets": "q_proj", "data__train": samples.chats(5), "train__batch_size": 1}
    run = train(train__steps=1, **settings)
    (run / "adapter" / "notes.txt").write_text("mine")
    old = weights_of(run)
    with states_after_a_kill(run, monkeypatch) as killed:
        train(output=run, train__steps=2, **settings, **{how: True})
    new = weights_of(run)
    files = runs.contents(run).keys()
    assert len(killed) > 10
    assert new != old
    for copy in killed:
        assert weights_of(copy) in (old, new)
    for copy in killed[::-3]:
        train(output=copy, train__steps=2, **settings, **{how: True})
        assert weights_of(copy) == new
        assert runs.contents(copy).keys() == files


@pytest.mark.slow
def test_a_kill_while_a_report_is_replaced_leaves_it_the_runs_own(train, monkeypatch):
    run = train(train__steps=1, report=True, data__train=samples.labelled(10))
    with states_after_a_kill(run, monkeypatch) as killed:
        train(output=run, train__steps=2, report=True, extend=True, data__train=samples.labelled(10))
    for copy in killed[-4:]:
        train(output=copy, train__steps=3, extend=True, data__train=samples.labelled(10))
        assert len(runs.steps_of(copy)) == 3


def test_a_kill_in_an_export_beside_a_users_file_can_be_made_good(train, monkeypatch, tmp_path):
    first = train(train__steps=1)
    second = train(train__steps=2)
    out = tmp_path / "exports" / "out"
    monkeypatch.setattr("macft.convert.export.verify", lambda *_: {})  # It is the writing that is on trial.
    macft.export(first, to="peft", out=out)
    (out / "notes.txt").write_text("mine")
    with states_after_a_kill(out, monkeypatch) as killed:
        macft.export(second, to="peft", out=out, overwrite=True)
    assert len(killed) > 4
    for copy in killed:
        macft.export(second, to="peft", out=copy, overwrite=True)
        assert runs.contents(copy) == runs.contents(out)


@pytest.mark.parametrize(("method", "file"), [("lora", "adapter/adapter_model"), ("full", "model/model")])
def test_damaged_weights_are_not_passed_on(method, file, train, hub):
    run = train(method=method, train__steps=1)
    damage(run / f"{file}.safetensors")
    for words in (["eval"], ["generate", "Hi"], ["export", "--to", "hf", "--out", "out"], ["push", "someone/tuned"]):
        assert runs.macft_cli(words[0], run, *words[1:]).refused("is not as macft wrote it")
    assert not hub.files
    with pytest.raises(MacftError, match="is not as macft wrote it"):
        train(**{"model": run / "model"} if method == "full" else {"lora__init": run})


def test_weights_that_were_changed_on_purpose_are_used_once_their_record_is_gone(train):
    adapter = train(train__steps=1) / "adapter"
    damage(adapter / "adapter_model.safetensors")
    record = json.loads((adapter / "macft.json").read_text())
    (adapter / "macft.json").write_text(json.dumps({key: value for key, value in record.items() if key != "files"}))
    assert weights_of(adapter)


def test_a_full_runs_base_is_checked_and_may_move(train, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    run = train(model=base, method="full", train__steps=1)
    before = runs.macft_cli("eval", run, "--untuned", "--json").json["loss"]
    damage(base / "model.safetensors")
    assert runs.macft_cli("eval", run, "--untuned").refused("not the base", "--base")
    assert runs.macft_cli("eval", run, "--untuned", "--base", llama, "--json").json["loss"] == before


def test_a_run_that_diverged_and_learned_nothing_is_measured_and_not_used(train, chats, tmp_path, hub):
    run = tmp_path / "run"
    with pytest.raises(MacftError, match="keeps the initial adapter"):
        train(output=run, **DIVERGING)
    for source in (run, run / "adapter"):
        for words in (["predict", chats], ["export", "--to", "hf", "--out", "out"], ["push", "someone/tuned"]):
            assert runs.macft_cli(words[0], source, *words[1:]).refused("diverged", "nothing learned")
    with pytest.raises(MacftError, match="diverged"):
        macft.load(run).embed(["sea"])
    outcome = runs.macft_cli("eval", run, "--json")
    assert outcome.json["loss"] > 0
    assert "diverged" in outcome.err


def test_grpo_does_not_resume_once_a_column_that_only_its_reward_reads_has_changed(train, tmp_path):
    rows = [{"prompt": row["messages"][0]["content"], "word": "sea"} for row in tiny.corpus()[:8]]
    settings = {
        "task": "grpo",
        "reward": lambda answer, row: len(answer) + len(row["word"]),
        "output": tmp_path / "run",
    }
    settings |= {"train__group_size": 2, "train__max_new_tokens": 2, "train__steps": 2}
    with pytest.raises(KeyboardInterrupt):
        train(callback=runs.stop_at(1), data__train=rows, **settings)
    with pytest.raises(MacftError, match="columns that a function of yours reads"):
        train(data__train=[*rows[:-1], rows[-1] | {"word": "sky"}], **settings)
    assert len(runs.steps_of(train(data__train=rows, **settings))) == 2


def test_a_gguf_adapter_that_is_cut_short_is_a_clear_error(train, monkeypatch, tmp_path):
    import gguf

    def close(writer, close=gguf.GGUFWriter.close):
        close(writer)
        os.truncate(writer.path, writer.path.stat().st_size - 100)

    monkeypatch.setattr(gguf.GGUFWriter, "close", close)
    assert runs.macft_cli("export", train(train__steps=1), "--to", "gguf-adapter", "--out", "a.gguf").refused(
        "cut short"
    )
    assert not (tmp_path / "a.gguf").exists()
