"""Blocks that are read from disk in each pass train the model that resident ones do."""

import errno
import io
import multiprocessing
import os
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import macft
from macft.backends.streaming import stream
from macft.models.weights import quantized_cache, tensor_files
from macft.runtime import engine, recovery
from macft.training import startup
from tests.support import runs, samples
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.runs import assert_same_run

SMALL_BATCHES = {"machine__micro_batch_tokens": 64, "train__steps": 3, "train__batch_size": 6}


@pytest.fixture
def units_read(monkeypatch):
    units = []
    read = stream.read_unit

    def noted(load_spec, unit, *rest):
        units.append(unit)
        return read(load_spec, unit, *rest)

    monkeypatch.setattr(stream, "read_unit", noted)
    return units


@pytest.fixture
def deep(tiny_model):
    return tiny_model(num_hidden_layers=6)


@pytest.mark.slow_except("torch-cpu-llama-kept")
@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", pytest.param("qwen3_5", marks=pytest.mark.slow), "nemotron_h"]
)
def test_a_streamed_run_is_the_resident_one_bit_for_bit(family, recompute, train, tiny_model, machine, sliced_head):
    settings = SMALL_BATCHES | {"model": tiny_model(family), "quantize": 4, "lora__dropout": 0.1}
    resident, streamed = (train(machine | {"stream": on, "recompute": recompute}, **settings) for on in (False, True))
    assert_same_run(streamed, resident, machine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"data__train": samples.multilabelled(), "lora__layers": 3},
        {"data__train": samples.pairs(), "quantize": 8},
        {"machine__dtype": "bfloat16", "quantize": 3},
    ],
    ids=["multilabel", "dpo", "bfloat16"],
)
def test_some_blocks_streamed_in_each_task(changes, train, deep, machine, sliced_head):
    resident, streamed = (train(machine | {"stream": n}, model=deep, **SMALL_BATCHES | changes) for n in (0, 4))
    assert_same_run(streamed, resident, machine)


@pytest.mark.slow
def test_a_group_of_micro_batches_reads_each_block_at_most_twice(train, deep, machine, units_read, sliced_head):
    reads = []

    def count(record):
        reads.append(Counter(units_read))
        units_read.clear()

    train(machine | {"stream": True}, count, model=deep, data__valid="none", **SMALL_BATCHES)
    assert set(range(6)) < set(reads[1])
    assert max(reads[1].values()) == 2
    assert all(count == 1 for unit, count in reads[1].items() if unit >= 6)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", pytest.param("mlx", marks=needs_mlx)])
def test_a_killed_streamed_run_resumes_to_the_resident_ones_adapter(backend, deep, chats, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    recipe = {"model": str(deep), "data.train": str(chats), "quantize": 4, "lora.rank": 4, "train.batch_size": 4}
    recipe |= {"train.steps": 10, "train.save_every": 2, "machine.micro_batch_tokens": 64, "machine.backend": backend}

    def start(name, streamed):
        changes = {"output": str(tmp_path / name), "machine.stream": streamed, "machine.device": "cpu"}
        process = context.Process(target=macft.train, args=[recipe | changes])
        process.start()
        return process

    process = start("killed", True)
    while process.is_alive() and len(runs.steps_of(tmp_path / "killed")) < 3:
        time.sleep(0.005)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not (tmp_path / "killed" / "adapter").exists()
    start("killed", 3).join()
    start("resident", False).join()
    assert_same_run(tmp_path / "killed", tmp_path / "resident", TORCH)


@pytest.mark.slow
def test_few_tokens_read_only_the_experts_that_they_choose(train, tiny_model, machine, monkeypatch):
    model = tiny_model(
        "qwen3_moe", num_experts=64, num_experts_per_tok=2, num_hidden_layers=3, moe_intermediate_size=64
    )
    rows = [{"text": word} for word in ("the sea", "a ship", "rum")]
    settings = {"model": model, "data__train": rows, "data__valid": "none", "quantize": 4}
    settings |= {"train__batch_size": 1, "train__steps": 3}
    resident = train(machine, **settings)
    fill = tensor_files.fill_from
    read = []
    totals = []
    monkeypatch.setattr(
        tensor_files, "fill_from", lambda file, buffer: read.append(buffer.nbytes) or fill(file, buffer)
    )
    for share in (0, 0.5):
        monkeypatch.setattr(stream, "_MAX_EXPERT_FRACTION_ON_DEMAND", share)
        run = train(machine | {"stream": True}, lambda _: totals.append(sum(read)), **settings)
        assert_same_run(run, resident, machine)
    assert totals[5] - totals[3] < 0.4 * (totals[2] - totals[0])


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
def test_mlx_picks_experts_without_evaluating_the_backward_pass_early(recompute, train, tiny_model, monkeypatch):
    """Only some BLAS kernels show the rounding that it would change."""
    from macft.backends.mlx import tape
    from macft.backends.mlx.forward_context import BlockContext

    backward = tape._block_backward
    reuse_indices = BlockContext.reuse_indices
    were_saved = []

    def watched(block, name, indices):
        value = reuse_indices(block, name, indices)
        were_saved.append(any(value is saved for saved in block.saved_outputs.values()))
        return value

    def watched_backward(*args):
        with monkeypatch.context() as patch:
            patch.setattr(BlockContext, "reuse_indices", watched)
            return backward(*args)

    monkeypatch.setattr(tape, "_block_backward", watched_backward)
    monkeypatch.setattr(stream, "_MAX_EXPERT_FRACTION_ON_DEMAND", 2)
    train(MLX | {"stream": True, "recompute": recompute}, model=tiny_model("qwen3_moe"), quantize=4, train__steps=1)
    assert were_saved
    assert all(were_saved)


@pytest.mark.slow
def test_an_mlx_checkpoint_streams_from_its_own_files(train, deep, machine, sliced_head):
    macft.export(deep, to="mlx", out="packed", quantize=4)
    resident, streamed = (train(machine | {"stream": on}, model="packed", **SMALL_BATCHES) for on in (False, True))
    assert_same_run(streamed, resident, machine)
    assert not quantized_cache.root().exists()


@pytest.mark.slow
def test_a_streamed_model_answers_and_scores_as_a_resident_one(train, tiny_model, machine, sliced_head, capsys):
    run = train(machine, model=tiny_model("qwen3_5_moe"), quantize=4, train__steps=2)
    answers = []
    losses = []
    embeddings = []
    for streams in (False, True):
        with macft.load(run, machine=machine | {"stream": streams, "micro_batch_tokens": 64}) as model:
            answers.append(model.generate("Hello", max_tokens=5))
            losses.append(model.evaluate()["loss"])
            embeddings.append(model.embed(["a", "the sea"]))
    assert answers[0] == answers[1]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    np.testing.assert_allclose(embeddings[0], embeddings[1], atol=1e-5)
    assert capsys.readouterr().err.count("Generation is slow") == 1


def shorten(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [(os.remove, "No such file"), (shorten, "ends sooner|has changed"), (overwrite, "has changed")]
)
@pytest.mark.parametrize("bits", ["none", 4], ids=["the model's file", "the cache's"])
def test_a_failing_disk_ends_in_a_clear_error_and_a_run_that_resumes(fault, cause, bits, train, deep, tmp_path, capsys):
    model = shutil.copytree(deep, tmp_path / "model")
    machine = TORCH | {"stream": True}
    settings = {"model": model, "quantize": bits, "train__steps": 4, "data__valid": "none"}

    def damage(record):
        if record["step"] == 2:
            fault(next(quantized_cache.root().glob("*/block-003*")) if bits == 4 else model / "model.safetensors")

    with pytest.raises(macft.MacftError, match=rf"Cannot go on reading .*safetensors: .*({cause})"):
        train(machine, damage, output=tmp_path / "run", **settings)
    shutil.copy(deep / "model.safetensors", model)
    assert_same_run(train(machine, output=tmp_path / "run", **settings), train(**settings), TORCH)
    assert "Resuming after step 2" in capsys.readouterr().err


def test_a_read_that_comes_in_pieces_is_completed(tmp_path):
    class Slow(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:3])

    buffer = bytearray(10)
    assert tensor_files.fill_from(Slow(bytes(range(10))), memoryview(buffer))
    assert buffer == bytes(range(10))
    assert not tensor_files.fill_from(Slow(bytes(9)), memoryview(buffer))


def test_a_full_disk_keeps_the_blocks_that_were_quantized(train, deep, monkeypatch):
    write = quantized_cache.write_tensors
    written = []

    def filling(path, *rest):
        written.append(path)
        if len(written) == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *rest)

    monkeypatch.setattr(quantized_cache, "write_tensors", filling)
    with pytest.raises(macft.MacftError, match=r"No space left.*MACFT_CACHE"):
        train(TORCH | {"stream": True}, model=deep, quantize=4)
    train(TORCH | {"stream": True}, model=deep, quantize=4, train__steps=1)
    assert len(written) == 7


@pytest.mark.slow
@needs_mlx
def test_a_small_budget_streams_and_stays_within_it(train, tiny_model, capsys, peak_of_this_test):
    settings = {"model": tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=10), "train__steps": 2}
    settings |= {"machine__micro_batch_tokens": 64}
    run = train(MLX | {"memory": "30MiB"}, report=True, **settings)
    messages = capsys.readouterr().err
    assert "blocks are read from disk" in messages
    assert "should take about" in messages
    assert "Short of memory" not in messages
    assert max(record["peak_memory_bytes"] for record in runs.steps_of(run)) <= 30 << 20
    assert (run / "report.html").is_file()
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(train(MLX, **settings)), rtol=1e-6)


@pytest.mark.slow
@needs_mlx
def test_a_run_that_outgrows_its_plan_streams_more(train, tiny_model, monkeypatch, capsys, peak_of_this_test):
    settings = {"model": tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=10), "train__steps": 2}
    expected = train(MLX, **settings)
    load = startup._load_engine

    def load_with_small_budget(load_spec, *rest):
        return load(replace(load_spec, device=replace(load_spec.device, budget=32 << 20)), *rest)

    monkeypatch.setattr(startup, "_load_engine", load_with_small_budget)
    np.testing.assert_allclose(runs.losses_of(train(MLX, **settings)), runs.losses_of(expected), rtol=1e-5)
    assert "Repeating with stream=" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_end_of_a_streamed_pass(train, deep, tmp_path, monkeypatch):
    borrowed = []
    borrow = stream.WeightStream.load
    run = tmp_path / "run"

    def interrupted(self, unit, lend):
        if len(runs.steps_of(run)) == 2:
            borrowed.append(unit)
            signal.raise_signal(signal.SIGTERM)
        return borrow(self, unit, lend)

    monkeypatch.setattr(stream.WeightStream, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(TORCH | {"stream": True}, model=deep, output=run)
    assert borrowed == [0]
    assert (run / "checkpoints" / "step-2").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["_cache_streamed_blocks", "load_model_runner"])
def test_a_run_is_saved_if_it_cannot_go_over_to_streaming(failing, train, deep, tmp_path, monkeypatch):
    def fail(*_):
        raise tensor_files.DiskError(deep, "Input/output error")

    def run_short(record):
        if record["step"] == 2:
            patch.setattr(engine.Engine, "check_budget_and_interrupt", lambda _: (_ for _ in ()).throw(MemoryError()))
            patch.setattr(recovery, failing, fail)

    settings = {"model": deep, "output": tmp_path / "run", "train__steps": 3, "data__valid": "none"}
    with monkeypatch.context() as patch, pytest.raises(macft.MacftError, match="Input/output error"):
        train(TORCH, run_short, **settings)
    assert (tmp_path / "run" / "checkpoints" / "step-2").is_dir()
    assert_same_run(train(**settings), train(**settings | {"output": tmp_path / "unbroken"}), TORCH)
