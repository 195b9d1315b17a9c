"""Running out of memory changes how a step is run, and nothing else."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import macft
from macft.runs.metrics_log import read_metrics
from macft.training import startup
from tests.support import runs, samples
from tests.support.machines import MLX, TORCH, backend_module, needs_mlx


def fail_in_backward(monkeypatch, machine, should_fail, error=None):
    """Raises after part of the micro-batch's gradient has been added."""
    if machine["backend"] == "mlx":
        passes_class = backend_module("mlx", "tape").MlxTapePasses
        out_of_memory = RuntimeError("[metal::malloc] Attempting to allocate")
    else:
        passes_class = backend_module("torch", "resident").ResidentPasses
        out_of_memory = torch.OutOfMemoryError("CUDA")
    backward = passes_class.backward
    calls = []

    def failing(self, *arguments):
        result = backward(self, *arguments)
        if self.runtime.strict:  # The self-check's.
            return result
        calls.append(len(arguments[-1]))
        if should_fail(len(calls)):
            raise error or out_of_memory
        return result

    monkeypatch.setattr(passes_class, "backward", failing)
    return calls


@pytest.mark.slow_except("torch-cpu")
def test_out_of_memory_in_the_middle_of_a_step(train, machine, monkeypatch, capsys):
    expected = train(machine)
    fail_in_backward(monkeypatch, machine, lambda call: call in (4, 6))
    run = train(machine)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(expected), rtol=1e-5)
    assert runs.adapter_gap(run, expected) < 1e-3
    assert capsys.readouterr().err.count("Short of memory") == 2


@pytest.mark.slow
def test_with_no_leaner_setting_left_it_saves_and_stops(train, machine, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(macft.MacftError, match="leanest settings"):
        fail_in_backward(patch, machine, lambda _: len(runs.steps_of(tmp_path / "run")) == 3)
        train(machine, output=tmp_path / "run")
    assert (tmp_path / "run" / "checkpoints" / "step-3").is_dir()
    resumed = train(machine, output=tmp_path / "run")
    np.testing.assert_allclose(runs.losses_of(resumed), runs.losses_of(train(machine)), rtol=1e-5)


@pytest.mark.slow
@needs_mlx
def test_a_budget_that_proves_too_small(train, monkeypatch, capsys, peak_of_this_test):
    expected = train(MLX, train__batch_size=16)
    budget = int(0.7 * max(record["peak_memory_bytes"] for record in runs.steps_of(expected)))
    load = startup._load_engine

    def load_with_small_budget(load_spec, *rest):
        return load(replace(load_spec, device=replace(load_spec.device, budget=budget)), *rest)

    monkeypatch.setattr(startup, "_load_engine", load_with_small_budget)
    run = train(MLX, train__batch_size=16)
    assert "over the budget" in capsys.readouterr().err
    assert max(record["peak_memory_bytes"] for record in runs.steps_of(run)) <= budget
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(expected), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("failing_call", [1, 4])
def test_out_of_memory_while_generating(failing_call, llama, machine, monkeypatch, capsys):
    model = macft.load(llama, machine=machine)
    prompt = "The ship sailed on. " * 30
    expected = model.generate(prompt, max_tokens=8)
    model_runner = model._session.engine.model_runner
    calls = []
    next_tokens = model_runner.next_tokens

    def failing(*arguments):
        calls.append(next_tokens(*arguments))  # The cache has taken the token.
        if len(calls) == failing_call:
            raise MemoryError
        return calls[-1]

    monkeypatch.setattr(model_runner, "next_tokens", failing)
    assert model.generate(prompt, max_tokens=8) == expected
    assert "Short of memory" in capsys.readouterr().err


def test_an_answer_that_outgrows_the_budget_ends_in_a_message(llama, machine, monkeypatch):
    model = macft.load(llama, machine=machine)
    monkeypatch.setattr(model._session.engine.model_runner, "peak_memory", lambda: 1 << 60)
    with pytest.raises(macft.MacftError, match="Out of memory"):
        model.generate("Hello")


@pytest.mark.slow
def test_the_largest_micro_batch_runs_first_unless_the_run_is_sure_to_fit(train, monkeypatch):
    rows = samples.chats(40)
    rows[17] = {"prompt": "Tell a long tale.", "completion": "The ship sailed on. " * 60}
    train(train__steps=1)  # The self-check has its own micro-batches.
    sizes = fail_in_backward(monkeypatch, TORCH, lambda _: False)
    train(data__train=rows, data__valid="none", train__steps=10)
    assert sizes[0] < max(sizes)
    assert len(sizes) == 10
    sizes.clear()
    monkeypatch.setattr("macft.training.gradients._SURE_TO_FIT", 0)
    train(data__train=rows, data__valid="none", train__steps=10)
    assert sizes[0] == max(sizes) > 2 * min(sizes)
    assert len(sizes) == 11


@needs_mlx
@pytest.mark.slow
def test_memory_is_flat_over_1000_steps_and_evaluation_stays_under_it(train, tiny_model, peak_of_this_test):
    model = tiny_model(hidden_size=64, intermediate_size=64, num_attention_heads=1, num_hidden_layers=1)
    random = np.random.default_rng(0)
    rows = [{"prompt": f"{i}", "completion": "the sea " * random.integers(1, 30)} for i in range(50)]
    run = train(MLX, model=model, data__train=rows, train__steps=1000, train__batch_size=2, train__eval_every=250)
    peaks = np.array([record["peak_memory_bytes"] for record in runs.steps_of(run)])
    assert peaks[700:].max() <= 1.1 * peaks[:300].max()
    assert np.median(peaks[700:]) <= 1.1 * np.median(peaks[:300])
    assert max(record.get("valid_peak_memory_bytes", 0) for record in read_metrics(run)) <= peaks.max()


@pytest.mark.slow
@needs_mlx
def test_macos_stopping_the_gpu_is_explained_and_the_run_resumes(train, monkeypatch, tmp_path):
    error = RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)")
    with monkeypatch.context() as patch, pytest.raises(macft.MacftError, match="display"):
        fail_in_backward(patch, MLX, lambda _: len(runs.steps_of(tmp_path / "run")) == 3, error)
        train(MLX, output=tmp_path / "run", train__save_every=2)
    assert runs.adapter_gap(train(MLX, output=tmp_path / "run"), train(MLX)) == 0


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "0"}, "0")])
def test_the_gpu_watchdog_is_relaxed_before_mlx_loads(variables, expected):
    code = "import os, sys, macft.backends.mlx; print(*map(os.getenv, sys.argv[1:]), 'mlx' in sys.modules)"
    command = [sys.executable, "-c", code, "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("AGX")} | variables
    assert subprocess.check_output(command, env=environment, text=True) == f"{expected} False\n"


@needs_mlx
def test_metal_gets_headroom_and_a_wired_limit_within_its_working_set(monkeypatch):
    import mlx.core as mx

    from macft.backends.mlx import device

    wired = []
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda _: {"max_recommended_working_set_size": 8 << 30})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: wired.append(limit) or 0)
    gpu = device.probe("gpu")
    device.MemoryLimits(replace(gpu, budget=16 << 30)).close()
    assert 7 << 30 < gpu.budget < 8 << 30
    assert wired == [8 << 30, 0]


@needs_mlx
def test_mlx_waits_for_queued_work_before_the_guard_would_trip(llama, monkeypatch):
    import mlx.core as mx

    with macft.load(llama, machine=MLX | {"memory": "4GiB"}) as model:
        model.generate("Hello", max_tokens=1)
        limit = mx.set_memory_limit(4 << 30)
    assert 3 << 30 < limit <= (4 << 30) - (256 << 20)
