"""A run is never lost: interruptions, kills, damage, full disks and used folders."""

import errno
import json
import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from filelock import FileLock

import macft
from macft.runs.checkpoints import saved_weights
from macft.runs.metrics_log import read_metrics
from macft.tasks.common.row_reader import RowReader
from macft.training import setup
from tests.support import runs, samples
from tests.support.damage import LONGER, interrupted, signal_at, zero_half
from tests.support.machines import MLX, TORCH, needs_mlx


def history(run):
    lines = []
    for line in read_metrics(run):
        lines.append({key: value for key, value in line.items() if not key.endswith(("seconds", "bytes"))})
    return lines


@pytest.mark.slow_except("torch-cpu-2-7")
@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 7), (signal.SIGTERM, 5)])
def test_a_signal_saves_first_and_the_run_resumes_exactly(number, step, train, machine, tmp_path):
    if machine["device"] != "cpu":
        pytest.skip("a GPU adds in no fixed order")
    with pytest.raises(KeyboardInterrupt):
        train(machine, signal_at(step, number), output=tmp_path / "run", **LONGER)
    assert (tmp_path / "run" / "checkpoints" / f"step-{step}").is_dir()
    resumed = train(machine, output=tmp_path / "run", **LONGER)
    unbroken = train(machine, **LONGER)
    assert runs.adapter_gap(resumed, unbroken) == 0
    assert history(resumed) == history(unbroken)


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize(("first", "second"), [(TORCH, MLX), (MLX, TORCH)], ids=["torch to mlx", "mlx to torch"])
def test_a_run_resumes_on_the_other_backend(first, second, train, tmp_path):
    resumed = train(second | {"recompute": True}, output=interrupted(train, tmp_path / "run", first), **LONGER)
    unbroken = train(first, **LONGER)
    np.testing.assert_allclose(runs.losses_of(resumed), runs.losses_of(unbroken), atol=1e-4)
    assert runs.adapter_gap(resumed, unbroken) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", pytest.param("mlx", marks=[needs_mlx, pytest.mark.slow])])
def test_sigkill_at_20_random_moments(backend, llama, chats, tmp_path):
    # A fork server that has the libraries loaded makes each new process cost a moment, and not seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    recipe = {"model": str(llama), "data.train": str(chats), "data.valid": 0.2, "lora.dropout": 0.1, "lora.rank": 4}
    recipe |= {"train.steps": 40, "train.batch_size": 2, "train.save_every": 1, "train.eval_every": 7}
    recipe |= {"machine.backend": backend, "machine.device": "cpu"}
    run = tmp_path / "killed"
    moments = random.Random(0)
    during_a_save = 0

    def drafts(process):
        with suppress(FileNotFoundError):  # A run that starts afresh clears the folder.
            return list((run / "checkpoints").glob(f".partial-{process.pid}-*"))

    for kill in range(20):
        process = context.Process(target=macft.train, args=[recipe | {"output": str(run)}])
        process.start()
        # Half of the kills aim at a save. The others come at any time after one, or while the run starts.
        while kill % 5 and process.is_alive() and not drafts(process):
            time.sleep(0.0005)
        time.sleep(moments.uniform(0, 0.002 if kill % 2 else 0.06))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_a_save += bool(drafts(process))
    assert during_a_save >= 3
    assert list((run / "checkpoints").glob("step-*"))

    for output in (run, tmp_path / "unbroken"):
        process = context.Process(target=macft.train, args=[recipe | {"output": str(output)}])
        process.start()
        process.join()
    assert runs.adapter_gap(run, tmp_path / "unbroken") == 0
    assert history(run) == history(tmp_path / "unbroken")
    assert not list(run.glob("**/.partial-*"))


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, tmp_path, capsys):
    run = interrupted(train, tmp_path / "run")
    os.truncate(run / "checkpoints" / "step-7" / "optimizer.safetensors", 100)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    unbroken = train(**LONGER)
    assert runs.adapter_gap(train(output=run, **LONGER), unbroken) == 0
    assert history(run) == history(unbroken)
    assert "step-7 is damaged" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "optimizer.safetensors", "macft.json"])
def test_a_checkpoint_that_is_half_zeros_gives_way_too(name, train, tmp_path, capsys):
    run = interrupted(train, tmp_path / "run")
    zero_half(run / "checkpoints" / "step-7" / name)
    if name != "macft.json":
        macft.load(run)
        assert "Using its checkpoint step-6" in capsys.readouterr().err
    assert runs.adapter_gap(train(output=run, **LONGER), train(**LONGER)) == 0
    assert "step-7 is damaged" in capsys.readouterr().err
    train(output=run, overwrite=True)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-5", "step-6"]


@pytest.mark.slow
def test_a_damaged_best_checkpoint_or_result_is_not_used(train, tmp_path):
    run = interrupted(train, tmp_path / "run", step=11, train__learning_rate=0.3)
    best = json.loads((run / "checkpoints" / "step-11" / "progress.json").read_text())["best_step"]
    zero_half(run / "checkpoints" / f"step-{best}" / "adapter_model.safetensors")
    with pytest.raises(macft.MacftError, match="not as it was written"):
        saved_weights(run, best, {})
    zero_half(train() / "adapter" / "adapter_model.safetensors")
    with pytest.raises(macft.MacftError, match="damaged, replaced or gone"):
        macft.load(tmp_path / "run-1")


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_good(train, tmp_path, monkeypatch):
    def full(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = interrupted(train, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(macft.MacftError, match="No space left"):
        patch.setattr("macft.runs.checkpoints.write_tensors", full)
        train(output=run, **LONGER)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-5", "step-6", "step-7"]
    assert runs.adapter_gap(train(output=run, **LONGER), train(**LONGER)) == 0


def test_too_little_disk_is_refused_before_training(train, monkeypatch, tmp_path):
    monkeypatch.setattr("psutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(macft.MacftError, match="for checkpoints"):
        train(output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_changed_settings_data_or_model_are_refused_by_name(train, tmp_path, chats, tiny_model):
    run = interrupted(train, tmp_path / "run")
    other = samples.write_rows(tmp_path / "other.jsonl", samples.chats(25))
    for changes, named in [
        ({"lora__rank": 8}, "lora.rank was 4 and is now 8"),
        ({"train__learning_rate": 1}, "train.learning_rate"),
        ({"data__max_length": 50}, "data.max_length"),
        ({"data__train": other}, "data.train has changed"),
        ({"model": tiny_model(dtype="float16")}, "model has changed"),
    ]:
        with pytest.raises(macft.MacftError, match=named):
            train(output=run, **LONGER | changes)
    assert len(runs.steps_of(train(output=run, data__train=chats.rename(tmp_path / "moved.jsonl"), **LONGER))) == 12


@pytest.mark.slow
def test_a_finished_run_is_left_alone_unless_overwritten(train, tmp_path):
    run = train()
    (run / "notes.txt").write_text("mine")
    written = (run / "adapter" / "adapter_model.safetensors").stat().st_mtime_ns
    train(output=run)
    for changes, message in [
        ({"train__steps": 3}, "--overwrite"),
        ({"overwrite": True, "data__train": "gone.csv"}, "no file"),
    ]:
        with pytest.raises(macft.MacftError, match=message):
            train(output=run, **changes)
    assert (run / "adapter" / "adapter_model.safetensors").stat().st_mtime_ns == written
    assert len(runs.steps_of(train(output=run, overwrite=True, train__steps=3))) == 3
    assert (run / "notes.txt").read_text() == "mine"
    assert [p.name for p in (run / "checkpoints").iterdir()] == ["step-3"]


def test_a_folder_in_use_or_of_other_files_is_refused(train, tmp_path):
    run = interrupted(train, tmp_path / "run")
    with FileLock(run / ".lock"), pytest.raises(macft.MacftError, match="locked"):
        train(output=run, overwrite=True, **LONGER)
    with pytest.raises(macft.MacftError, match="is not a run"):
        train(output=tmp_path)


@pytest.mark.slow
def test_ctrl_c_exits_130(llama, chats, tmp_path):
    process = runs.start_macft(
        "train", f"model={llama}", f"data.train={chats}", "output=run", "train.steps=100000", "machine.device=cpu"
    )
    runs.wait_for_step(process, tmp_path / "run", 2)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "resumes" in err
    assert "Traceback" not in err
    assert (tmp_path / "run" / "checkpoints" / f"step-{len(runs.steps_of(tmp_path / 'run'))}").is_dir()


def test_resuming_an_interrupted_overwrite_reads_the_data_once(train, monkeypatch, capsys):
    run = train(train__steps=1)
    with pytest.raises(KeyboardInterrupt):
        train(callback=runs.stop_at(1), output=run, overwrite=True, train__steps=2)
    capsys.readouterr()
    read_data = mock.Mock(wraps=setup.read_data)
    monkeypatch.setattr(setup, "read_data", read_data)

    train(output=run, train__steps=1)  # This is the recipe of the run that was to be replaced.
    assert capsys.readouterr().err.count("Task: sft") == 1

    read_data.reset_mock()
    train(output=run, train__steps=2)
    messages = capsys.readouterr().err
    assert read_data.call_count == 1
    assert messages.count("Task: sft") == 1
    assert "Resuming after step 1" in messages


def test_the_rows_for_a_custom_scorer_are_read_back_once(train):
    with mock.patch.object(RowReader, "rows_again", autospec=True, side_effect=RowReader.rows_again) as rows_again:
        train(train__steps=1, train__score=lambda answer, row: len(answer), train__max_new_tokens=1)
    assert rows_again.call_count == 1
