"""Quantized exports whose rounding is calibrated, from the run to the written files."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import macft
from macft.convert.formats.mlx_model import MlxFormat
from macft.convert.quantizing import store, tuning
from macft.convert.quantizing.steps import TUNING_STEPS
from macft.errors import MacftError
from macft.models.base import open_model
from macft.models.weights.quantization import as_float32
from tests.support import machines, runs, samples

ROWS = {"data__train": samples.chats(40), "data__valid": 0.25}
SMALL_UPDATE = {"train__learning_rate": 3e-4, **ROWS}


def export(source, machine=machines.TORCH, out="out", to="mlx", quantize=4, **options):
    overrides = {f"machine.{key}": value for key, value in machine.items()}
    return macft.export(source, to=to, out=out, quantize=quantize, overwrite=True, overrides=overrides, **options).check


def plainly(source, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(MlxFormat, "grids", lambda *_: {})
        return export(source, out="plain", min_kept=0, **options)


@pytest.fixture
def packed(monkeypatch):
    """Returns a model as it would be downloaded at 4 bits."""

    def pack(folder):
        plainly(folder, monkeypatch)
        return Path("plain").rename("packed").resolve()

    return pack


@pytest.fixture
def divergences(monkeypatch):
    """The held-out divergence before and after each tuning of the scales."""
    outcomes = []
    tune = tuning.ScaleTuner.tune
    monkeypatch.setattr(tuning.ScaleTuner, "tune", lambda tuner: outcomes.append(tune(tuner)) or outcomes[-1])
    return outcomes


@pytest.mark.slow
def test_a_small_update_to_a_base_stored_at_four_bits_is_kept(machine, train, llama, packed, monkeypatch):
    run = train(model=packed(llama), **SMALL_UPDATE)
    plain = plainly(run, monkeypatch)
    assert plain["tuning_survived"] < 0.5
    for to, bits in (("mlx", 4), ("gguf", 4), ("gguf", 8)):
        check = export(run, machine, out=f"{to}-{bits}", to=to, quantize=bits)
        assert check["tuning_survived"] > 0.85
        assert check["kl_divergence"] < plain["kl_divergence"]
    assert not list(Path("mlx-4").glob("rounded-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "bits", "settings"),
    [
        ("llama", 3, {"method": "dora", "quantize": 4}),
        ("llama", 2, {"method": "full"}),
        ("qwen3_moe", 3, {"lora__experts": True, "quantize": 4}),
        ("qwen3_5_text", 5, {"new_tokens": ["<tag>"]}),
    ],
)
def test_each_kind_of_run_comes_out_nearer_than_by_plain_rounding(
    family, bits, settings, machine, train, tiny_model, divergences, monkeypatch
):
    if bits == 5:  # Rounding leaves so little to gain that it takes all the steps to show.
        monkeypatch.setattr("macft.convert.quantizing.steps.TUNING_STEPS", TUNING_STEPS)
    run = train(model=tiny_model(family), train__steps=2, **ROWS, **settings)
    check = export(run, machine, quantize=bits, min_kept=0)
    assert check["kl_divergence"] < plainly(run, monkeypatch, quantize=bits)["kl_divergence"]
    ((before, after),) = divergences
    assert after < before


@pytest.mark.slow
def test_the_same_run_gives_the_same_bytes_and_tuning_that_harms_is_undone(train, divergences, monkeypatch):
    run = train(quantize=4, **ROWS)
    export(run, out="first")
    export(run, out="second")
    assert runs.contents(Path("first")) == runs.contents(Path("second"))

    normalized = tuning._normalized
    monkeypatch.setattr(tuning, "_normalized", lambda gradient: 40 * normalized(gradient))
    monkeypatch.setattr(tuning, "_FIRST_SHARE_OF_LOSS", 100)
    export(run, out="harmed")
    monkeypatch.setattr(tuning, "_NEGLIGIBLE_DIVERGENCE", np.inf)
    export(run, out="untuned")
    assert divergences[0][1] < divergences[0][0] == divergences[2][1]
    weights = [Path(folder, "model.safetensors").read_bytes() for folder in ("first", "harmed", "untuned")]
    assert weights[0] != weights[1] == weights[2]


def test_a_matrix_that_calibration_got_wrong_fails_the_check(llama, monkeypatch):
    read = store.RoundedMatrices.__getitem__
    monkeypatch.setattr(store.RoundedMatrices, "__getitem__", lambda matrices, name: read(matrices, name)[::-1])
    with pytest.raises(MacftError, match="does not match the source"):
        export(llama)


@pytest.mark.slow
def test_a_base_with_small_groups_and_a_four_bit_embedding_is_copied_exactly(llama):
    mlx_lm = pytest.importorskip("mlx_lm")
    mlx_lm.convert(str(llama), "base", quantize=True, q_group_size=32, dtype="float16")
    assert export("base")["library"] == "mlx-lm"
    base = open_model("base").weights()
    exported = open_model("out").weights()
    for name in base.stored:
        np.testing.assert_array_equal(as_float32(exported.weight(name)), as_float32(base.weight(name)))
    assert json.loads(Path("out/config.json").read_text())["quantization"]["model.embed_tokens"]["bits"] == 4


@pytest.mark.slow
def test_with_no_backend_the_original_weights_are_rounded_or_asked_for(train, llama, packed, monkeypatch):
    with_original = train(quantize=4, train__steps=1)
    without = train(model=packed(llama), train__steps=1)
    for module in ("export", "formats.base", "verification.outputs"):
        monkeypatch.setattr(f"macft.convert.{module}.any_backend_installed", lambda: False)
    check = export(with_original, quantize=8)
    assert check["merged_into"] == "original"
    assert "rounded to the nearest value" in check["not_checked"][-1]
    with pytest.raises(MacftError, match=r"Install mlx or torch.*--base MODEL"):
        export(without)


def test_a_model_that_cannot_be_written_is_refused_before_it_is_calibrated(tiny_model, monkeypatch):
    monkeypatch.setattr("macft.convert.export.calibration_data", None)
    with pytest.raises(MacftError, match="mlx-lm would ignore"):
        export(tiny_model(hidden_act="relu"))


@pytest.mark.slow
def test_an_export_that_is_killed_while_it_tunes_leaves_the_earlier_one_whole(train):
    run = train(quantize=4, train__steps=1)
    export(run, quantize=8)
    earlier = runs.contents(Path("out"))
    program = (
        "import os, signal, sys, macft\n"
        "from macft.convert.quantizing.tuning import ScaleTuner\n"
        "ScaleTuner._step = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "macft.export(sys.argv[1], to='mlx', quantize=4, out='out', overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", program, run], check=False).returncode == -signal.SIGKILL
    assert runs.contents(Path("out")) == earlier
    assert list(Path().glob(".partial-*/rounded-*/*.npy"))
    export(run)
    assert not list(Path().glob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_tunes_in_half_precision_on_a_mac(dtype, train, simulated_mac, divergences):
    run = train(quantize=4, train__steps=2, **ROWS)
    simulated_mac()
    export(run, {"backend": "mlx", "dtype": dtype}, quantize=3, min_kept=0)
    ((before, after),) = divergences
    assert after < before
