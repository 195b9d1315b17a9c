"""A model whose residual stream is past float16's 65,504, as Gemma 3's is, runs as it does in float32."""

import shutil

import numpy as np
import pytest

import macft
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.training.trainer import Trainer
from tests.support import runs, samples
from tests.support.machines import TORCH
from tests.support.ranks import as_words, launch
from tests.support.runs import assert_same_run


def upcast_after_step(step, monkeypatch):
    """Makes every run leave float16 after this step, as it would after an overflow."""
    train_step = Trainer.train_step

    def upcast_and_step(trainer):
        if trainer.state.step == step:
            trainer.engine.upcast()
        return train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", upcast_and_step)


@pytest.fixture
def overflowing(tiny_model, tmp_path):
    def make(family):
        folder = shutil.copytree(tiny_model(family), tmp_path / family)
        tensors = read_tensors(folder / "model.safetensors")
        if family == "llama":
            for name, factor in (("up_proj", 300), ("down_proj", 300)):
                tensors[f"model.layers.0.mlp.{name}.weight"] *= factor
        else:
            tensors["model.layers.0.post_feedforward_layernorm.weight"] += 40_000
        write_tensors(folder / "model.safetensors", tensors)
        return folder

    return make


@pytest.mark.slow
@pytest.mark.parametrize("valid", [0.2, "none"], ids=["found in evaluation", "found in a step"])
@pytest.mark.parametrize(("family", "quantize"), [("llama", 4), ("llama", "none"), ("gemma3_text", 4)])
def test_training(family, quantize, valid, overflowing, train, machine, capsys):
    settings = {"model": overflowing(family), "quantize": quantize, "data__valid": valid, "train__steps": 3}
    losses = runs.losses_of(train(machine | {"dtype": "float16"}, **settings))
    err = capsys.readouterr().err
    np.testing.assert_allclose(losses, runs.losses_of(train(machine, **settings)), rtol=5e-3)
    assert "skipped" not in err
    assert err.count("overflow float16") == (family == "llama")  # Gemma 3 is planned for.


@pytest.mark.slow
def test_an_overflow_in_the_middle_of_a_run_keeps_the_optimizer(train, machine, monkeypatch):
    expected = train(machine | {"dtype": "float16"})
    upcast_after_step(3, monkeypatch)
    assert 0 < runs.adapter_gap(train(machine | {"dtype": "float16"}), expected) < 0.01


@pytest.mark.slow
def test_using_a_model(overflowing, train, machine):
    folder = overflowing("llama")
    half, single = (machine | {"dtype": dtype} for dtype in ("float16", "float32"))
    answers = [macft.load(folder, machine=chosen).generate("Hello", max_tokens=4) for chosen in (half, single)]
    vectors = [macft.load(folder, machine=chosen).embed(["Hello"]) for chosen in (half, single)]
    assert answers[0] == answers[1]
    assert np.abs(vectors[0] - vectors[1]).max() < 0.02
    labelled = [train(chosen, model=folder, data__train=samples.multilabelled()) for chosen in (half, single)]
    np.testing.assert_allclose(*map(runs.losses_of, labelled), rtol=0.01)


@pytest.mark.slow
def test_a_resumed_run_stays_in_float32_after_an_overflow(train, machine, monkeypatch, tmp_path, capsys):
    def stop(line):
        if line["step"] == 4:
            raise KeyboardInterrupt

    half = machine | {"dtype": "float16"}
    upcast_after_step(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(half, stop, output=tmp_path / "run", train__save_every=1)
    assert_same_run(train(half, output=tmp_path / "run", train__save_every=1), train(half), machine)
    assert "Resuming after step 3" in capsys.readouterr().err


UPCASTS_THE_SECOND_RANK = """
import runpy, sys
from macft.training.trainer import Trainer

train_step = Trainer.train_step
def upcast_on_the_second_rank(trainer):
    if trainer.engine.process_group.rank:
        trainer.engine.upcast()
    return train_step(trainer)
Trainer.train_step = upcast_on_the_second_rank
sys.argv = sys.argv[2:]
runpy.run_module("macft", run_name="__main__")
"""


@pytest.mark.slow
def test_ranks_repeat_a_step_together_though_one_has_overflowed_before(overflowing, train, chats, tmp_path):
    """Each rank draws its own answers, so one may find the overflow alone."""
    settings = {"model": overflowing("llama"), "data__train": chats, "data__valid": "none", "lora__rank": 4}
    settings |= {"train__steps": 3, "train__batch_size": 4, "train__learning_rate": 1e-3}
    words = [*as_words(settings), "output=run", "machine.device=cpu", "machine.dtype=float16"]
    process = launch("torch", words, python_flags=["-c", UPCASTS_THE_SECOND_RANK])
    err = process.communicate(timeout=120)[1]
    assert process.returncode == 0, err
    assert "skipped" not in err, err
    alone = train(TORCH | {"dtype": "float16"}, **settings)
    for name in ("loss", "grad_norm"):
        actual, expected = ([line[name] for line in runs.steps_of(run)] for run in (tmp_path / "run", alone))
        np.testing.assert_allclose(actual, expected, rtol=0.01)
