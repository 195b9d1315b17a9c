"""Whole runs: the same on each backend, read by other libraries, and never silently wrong."""

import json
import logging
import os
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import yaml

import macft
from macft.data.examples import Examples
from macft.recipe import Train
from macft.runs.metrics_log import read_metrics
from macft.training.schedule import learning_rate
from tests.support import oracle, runs, samples
from tests.support.machines import MLX, TORCH, needs_mlx


@needs_mlx
@pytest.mark.parametrize("quantize", ["none", 4])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_mlx_and_torch_agree_on_each_of_20_steps(compiles, quantize, train, request):
    for fixture in ("mlx_compiles", "as_on_a_mac") if compiles else ():
        request.getfixturevalue(fixture)
    on_torch = train(TORCH, quantize=quantize, train__steps=20)
    on_mlx = train(MLX | {"compile": compiles}, quantize=quantize, train__steps=20)
    np.testing.assert_allclose(runs.losses_of(on_mlx), runs.losses_of(on_torch), atol=1e-4)
    assert runs.losses_of(on_torch)[-1] < runs.losses_of(on_torch)[0] - 1


@pytest.mark.parametrize("bits", [None, 4])
def test_the_adapter_gives_the_reported_loss_in_stock_peft(bits, train, machine, llama, chats):
    run = train(machine, quantize=bits or "none")
    reported = runs.macft_cli("eval", run, "--json", *runs.machine_words(machine)).json
    peft_model = oracle.stock_model(llama, run / "adapter", bits=bits)
    loss = oracle.stock_loss(peft_model, Examples.load(run / "valid.safetensors"))
    assert reported["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert reported["perplexity"] == pytest.approx(np.exp(loss.item()), rel=1e-4)
    best_loss = min(line["valid_loss"] for line in read_metrics(run) if "valid_loss" in line)
    assert reported["loss"] == pytest.approx(best_loss, rel=1e-5)


@needs_mlx
def test_a_model_that_mlx_lm_quantized_trains_on_both_backends(train, tiny_model, tmp_path):
    from mlx_lm import convert

    convert(str(tiny_model(dtype="float16")), str(tmp_path / "packed"), quantize=True)
    on_torch, on_mlx = (train(machine, model=tmp_path / "packed") for machine in (TORCH, MLX))
    np.testing.assert_allclose(runs.losses_of(on_mlx), runs.losses_of(on_torch), atol=1e-4)
    assert yaml.safe_load((on_torch / "recipe.yaml").read_text())["quantize"] == 4
    with pytest.raises(macft.MacftError, match="stored at 4 bits"):
        train(model=tmp_path / "packed", quantize=8)


def test_every_split_of_a_step_gives_the_same_run(train, machine):
    unsplit = train(machine)
    split = train(machine | {"micro_batch_tokens": 1, "recompute": True, "loss_chunk": 5})
    np.testing.assert_allclose(runs.losses_of(split), runs.losses_of(unsplit), rtol=1e-5)
    assert runs.adapter_gap(split, unsplit) < 1e-3


def test_every_row_is_used_once_an_epoch_and_once_an_evaluation(train, llama, chats):
    run = train(data__valid=chats, train__steps=None, train__epochs=2, train__batch_size=7, train__learning_rate=0)
    examples = Examples.load(run / "valid.safetensors")
    tokens = [record["tokens"] for record in runs.steps_of(run)]
    assert len(tokens) == 8
    assert sum(tokens[:4]) == sum(tokens[4:]) == len(examples.tokens)
    assert tokens[:4] != tokens[4:]
    alone = oracle.stock_loss(oracle.stock_model(llama), examples).item()
    assert read_metrics(run)[-1]["valid_loss"] == pytest.approx(alone, rel=1e-5)


def test_the_tuned_model_stops_when_its_pad_token_is_its_end_token(train, tmp_path, machine):
    from tests.support import tiny

    tokenizer = tiny.byte_level_tokenizer(pad_token="<|im_end|>")
    model = tiny.make_model(tmp_path / "model", tokenizer=tokenizer, pad_token_id=2)
    data = samples.write_rows(tmp_path / "one.jsonl", [{"prompt": f"Say {i}", "completion": "Ahoy!"} for i in range(8)])
    run = train(machine, model=model, data__train=data, data__valid="none", train__steps=40, train__learning_rate=0.007)
    with macft.load(run, machine=machine) as tuned:
        assert tuned.generate("Say 3", max_tokens=30) == "Ahoy!"


def test_the_run_folder_is_whole_and_works_after_a_move(train, tmp_path):
    run = train(report=True, train__save_every=1)
    names = {path.name for path in run.iterdir()}
    assert {"recipe.yaml", "metrics.jsonl", "adapter", "checkpoints", "report.html", "run.json"} <= names
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-4", "step-5", "step-6"]
    keys = {"step", "loss", "grad_norm", "learning_rate", "tokens", "seconds", "peak_memory_bytes"}
    assert [record["step"] for record in runs.steps_of(run) if record.keys() == keys] == [1, 2, 3, 4, 5, 6]
    before = runs.macft_cli("eval", run, "--json").json
    moved = shutil.move(run, tmp_path / "elsewhere")
    assert runs.macft_cli("eval", moved, "--json").json == before
    assert runs.macft_cli("train", moved / "recipe.yaml", "--json").json["steps"] == 6


def test_the_best_checkpoint_is_kept_and_patience_stops_early(train):
    run = train(train__steps=200, train__eval_every=4, train__patience=2, train__learning_rate=0.02)
    evaluations = {
        line["step"]: line["valid_loss"] for line in read_metrics(run) if "valid_loss" in line and line["step"]
    }
    best = min(evaluations, key=evaluations.get)
    assert len(runs.steps_of(run)) == best + 8 < 200
    assert macft.load(run).evaluate()["loss"] == pytest.approx(evaluations[best], rel=1e-5)


def test_clipping_bounds_the_update(train):
    run = train(train__steps=1, train__max_grad_norm=1e-3, data__valid="none")
    moments = runs.read_tensors(run / "checkpoints" / "step-1" / "optimizer.safetensors")
    norm = np.sqrt(sum(np.square(value).sum() for name, value in moments.items() if name.endswith("first")))
    assert runs.steps_of(run)[0]["grad_norm"] > 0.1
    assert norm == pytest.approx(0.1 * 1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("warmup", [2, 0.3])
def test_schedules(schedule, rates, warmup):
    settings = Train(steps=6, learning_rate=1, schedule=schedule, warmup=warmup)
    assert [learning_rate(settings, step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


@pytest.mark.slow
def test_float16_repeats_a_step_that_overflows(train, machine, monkeypatch):
    from macft.runs.trainer_state import TrainerState

    expected = runs.losses_of(train(machine))
    monkeypatch.setattr(TrainerState, "from_json", lambda _: TrainerState(loss_scale=2.0**30))
    run = train(machine | {"dtype": "float16"})
    np.testing.assert_allclose(runs.losses_of(run), expected, rtol=5e-3)
    saved = json.loads((run / "checkpoints" / "step-6" / "progress.json").read_text())
    assert saved["updates"] == 6
    assert saved["loss_scale"] < 2**30


@pytest.mark.slow
@pytest.mark.parametrize("bad_steps", [{3}, {3, 4, 5, 6}])
def test_non_finite_steps_are_skipped_and_stop_the_run_if_they_repeat(bad_steps, train, machine, monkeypatch, tmp_path):
    from macft.runtime.engine import Engine
    from macft.training.gradients import GradientAccumulator

    local_batch_of = GradientAccumulator._local_batch
    micro_batch_of = Engine._training_micro_batch
    bad_batches = []

    def noted(self, step, batch):
        local_batch = local_batch_of(self, step, batch)
        if step in bad_steps:
            bad_batches.append(local_batch)
        return local_batch

    def poisoned(self, local_batch, indices):
        micro_batch = micro_batch_of(self, local_batch, indices)
        if any(local_batch is bad for bad in bad_batches):
            micro_batch.embedding_rows[0][micro_batch.embedding_indices[0]] = np.nan
        return micro_batch

    monkeypatch.setattr(GradientAccumulator, "_local_batch", noted)
    monkeypatch.setattr(Engine, "_training_micro_batch", poisoned)
    settings = {"output": tmp_path / "run", "train__steps": 8, "train__save_every": 1}
    if len(bad_steps) == 1:
        was_skipped = [record["loss"] is None for record in runs.steps_of(train(machine, **settings))]
        assert was_skipped == [step == 3 for step in range(1, 9)]
    else:
        with pytest.raises(macft.MacftError, match="diverged"):
            train(machine, **settings)
        assert json.loads((tmp_path / "run" / "run.json").read_text())["result"]["diverged"]
    saved = list((tmp_path / "run").glob("**/adapter_model.safetensors"))
    assert saved
    assert all(np.isfinite(value).all() for path in saved for value in runs.read_tensors(path).values())


@pytest.mark.slow
def test_torchs_global_state_is_neither_used_nor_changed(train):
    expected = runs.losses_of(train(lora__dropout=0.1))
    random_state = torch.get_rng_state()
    level = logging.root.level
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            actual = runs.losses_of(train(lora__dropout=0.1, report=True))
            assert torch.is_inference_mode_enabled()
            assert torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    assert (actual == expected).all()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert logging.root.level == level


@needs_mlx
def test_mlxs_global_state_is_given_back(train):
    import mlx.core as mx

    mx.random.seed(7)
    expected = mx.random.uniform().item()
    limit = mx.set_cache_limit(12345)
    mx.random.seed(7)
    train(MLX)
    assert mx.set_cache_limit(limit) == 12345
    assert mx.random.uniform().item() == expected


def test_the_callback_and_tensorboard_get_every_record(train):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    seen = []
    run = train(callback=seen.append, tensorboard=True)
    assert seen == read_metrics(run)
    events = accumulator.EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(runs.losses_of(run))
    assert events.Scalars("valid/loss")[-1].step == 6


@pytest.mark.slow
def test_training_from_a_notebook_thread_on_rows_in_memory(train, monkeypatch, capsys):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, data__train=samples.chats()).result()
    shown = capsys.readouterr().err
    assert "\r" + "█" * 20 + " 6/6" in shown
    assert "tokens/s" in shown
    assert "left" in shown
    assert "torch on cpu" in shown
    assert (runs.losses_of(run) == runs.losses_of(train())).all()


def test_a_mac_is_kept_awake_while_it_trains(train, tmp_path, monkeypatch):
    program = tmp_path / "caffeinate"
    program.write_text(f'#!/bin/sh\necho $$ "$@" > {tmp_path}/asked\nexec sleep 600\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("macft.training.awake.sys", SimpleNamespace(platform="darwin"))
    was_running = []
    train(callback=lambda _: was_running.append(psutil.pid_exists(int((tmp_path / "asked").read_text().split()[0]))))
    helper, *flags = (tmp_path / "asked").read_text().split()
    assert flags == ["-i", "-w", str(os.getpid())]
    assert all(was_running)
    assert not psutil.pid_exists(int(helper))
