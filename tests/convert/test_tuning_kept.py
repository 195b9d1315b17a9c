"""A quantized export's check: its metrics beside the run's and the base's, and the share of the tuning kept."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import macft
from macft.convert.quantizing.calibrate import calibrated
from macft.convert.verification import measuring, outputs
from macft.convert.verification.predictions import HiddenStates, compare_predictions
from macft.data.examples import Examples
from macft.models.base import open_model
from tests.support import oracle, runs, samples

ROWS = {"data__train": samples.chats(60), "data__valid": 0.25}


@pytest.fixture
def packed_base(llama, plain_rounding):
    """A base that is stored at 4 bits, as a download from mlx-community is. Later exports are rounded plainly too."""
    return macft.export(llama, to="mlx", out="packed", quantize=4).out


def run_metrics(run, name):
    change = json.loads((run / "run.json").read_text())["result"]["measures"][name]
    return change["before"], change["after"]


def test_the_sweep_over_the_vocabulary_equals_plain_torch(tiny_model, monkeypatch):
    monkeypatch.setattr(outputs, "_HEAD_ROWS_PER_CHUNK", 100)
    weights = open_model(str(tiny_model())).weights()
    random = np.random.default_rng(0)
    hidden = 3 * random.standard_normal((5, weights.spec.hidden_size), np.float32)
    states = [hidden + size * random.standard_normal(hidden.shape, np.float32) for size in (0, 0.3, 1)]
    changes = compare_predictions(*(HiddenStates(weights, values) for values in states))

    head = torch.tensor(weights.weight(f"{weights.spec.lm_head}.weight")).double()
    tuned, export, base = ((torch.tensor(values).double() @ head.T).log_softmax(-1) for values in states)

    def mean(values):
        return (tuned.exp() * values).sum(-1, keepdim=True)

    tuning_move = tuned - base - mean(tuned - base)
    expected = {
        "export_kl": mean(tuned - export),
        "base_kl": mean(tuned - base),
        "covariance": mean(tuning_move * (export - base)),
        "variance": mean(tuning_move**2),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(changes, name), values[:, 0], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_the_figures_are_the_runs_own_and_those_of_the_written_file(machine, train, llama):
    run = train(machine, quantize=4, **ROWS)
    words = ["export", run, "--to", "mlx", "--quantize", 4, "--out", "out", *runs.machine_words(machine)]
    check = runs.macft_cli(*words, "--json").json["check"]
    loss = check["metrics"]["loss"]
    assert (loss["base"], loss["run"]) == pytest.approx(run_metrics(run, "loss"), abs=1e-4)

    macft.export("out", to="hf", out="dense", dtype="float32")
    valid = Examples.load(run / "valid.safetensors")
    exported = oracle.stock_model("dense")
    assert loss["export"] == pytest.approx(oracle.stock_loss(exported, valid).item(), abs=1e-4)
    assert check["tuning_survived"] == pytest.approx((loss["base"] - loss["export"]) / (loss["base"] - loss["run"]))
    assert (check["kept_by"], check["min_kept"], check["checked_on"]) == ("loss", 0.8, "validation rows")
    assert check["rows"] == len(valid)

    tuned = oracle.stock_model(llama, run / "adapter", bits=4)
    divergences = []
    for index in range(len(valid)):
        (span,) = valid.spans(index)
        tuned_log_probs, export_log_probs = (
            oracle.stock_logits(model, valid.tokens[span].tolist()).log_softmax(-1) for model in (tuned, exported)
        )
        by_position = (tuned_log_probs.exp() * (tuned_log_probs - export_log_probs)).sum(-1)
        divergences += by_position[:-1][valid.loss_mask[span][1:].tolist()].tolist()
    assert check["kl_divergence"] == pytest.approx(np.mean(divergences), rel=0.01)

    printed = runs.macft_cli(*words, "--overwrite").out
    assert f"Tuning kept: {check['tuning_survived']:.1%} of the run's gain in loss" in printed
    assert all(f"{value:.4g}" in printed for value in [*loss.values(), check["kl_divergence"]])


@pytest.mark.slow_except("gguf")
@pytest.mark.parametrize("to", ["mlx", "gguf"])
def test_plain_rounding_into_a_4_bit_base_fails_and_loses_nothing(to, packed_base, train):
    run = train(model=packed_base, train__learning_rate=1e-4, **ROWS)
    macft.export(run, to=to, out="out")
    before = runs.contents(Path("out"))
    words = ["export", run, "--to", to, "--quantize", 4, "--out", "out", "--overwrite"]
    outcome = runs.macft_cli(*words)
    assert outcome.refused("80% is required", "15 validation rows", "the base's is", "more bits", "--min-kept")
    assert runs.contents(Path("out")) == before and not list(Path().glob(".partial-*"))

    suggested = outcome.err.split("--min-kept ")[-1].strip().removesuffix(".")
    check = runs.macft_cli(*words, "--min-kept", suggested, "--json").json["check"]
    assert check["tuning_survived"] < 0.8 and check["min_kept"] == float(suggested)


@pytest.mark.slow
def test_a_calibration_that_loses_the_adapter_fails(train, monkeypatch):
    """Its weights are within rounding of the right ones, so only the loss can show it."""

    @contextmanager
    def faulty(request, grids, folder):
        with calibrated(request.without_block_changes(), grids, folder) as untuned:
            yield replace(request, rounded=untuned.rounded)

    monkeypatch.setattr("macft.convert.export.calibrated", faulty)
    with pytest.raises(macft.MacftError, match="80% is required"):
        macft.export(train(train__learning_rate=1e-3, **ROWS), to="gguf", out="out", quantize=4)


@pytest.mark.slow
def test_nothing_is_required_where_the_gain_is_within_noise(packed_base, train, capsys):
    run = train(model=packed_base, train__learning_rate=1e-4, data__valid=0.1)
    check = macft.export(run, to="mlx", out="out", quantize=4).check
    assert check["rows"] == 2 and check["kept_by"] == "logits" and check["tuning_survived"] < 0.5
    assert check["min_kept"] is None and "noise" in check["why_not_required"]
    assert "of the tuning survived" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_a_preference_run_is_judged_by_its_margin(task, packed_base, train):
    rows = samples.rated(60) if task == "kto" else samples.pairs(60)
    run = train(model=packed_base, task=task, data__train=rows, data__valid=0.3, train__learning_rate=1e-4)
    # The 8-bit grid has the 4-bit one's values, so it erases a small update too.
    with pytest.raises(macft.MacftError, match=r"80% is required.*its reward_margin is.*leave out --quantize"):
        macft.export(run, to="mlx", out="out", quantize=8)
    run = train(model=packed_base, task=task, data__train=rows, data__valid=0.3)
    check = macft.export(run, to="mlx", out="out", quantize=8).check
    margin = check["metrics"]["reward_margin"]
    assert (margin["base"], margin["run"]) == pytest.approx(run_metrics(run, "reward_margin"), abs=1e-4)
    assert check["kept_by"] == "reward_margin" and check["tuning_survived"] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_reward_run_is_judged_on_its_own_completions_if_its_reward_rose(packed_base, train):
    def reward(answer, row):
        return float(len(answer))

    settings = {"task": "grpo", "reward": reward, "train__group_size": 4, "train__max_new_tokens": 6}
    run = train(model=packed_base, train__learning_rate=1e-4, train__steps=3, **settings, **ROWS)
    record = json.loads((run / "run.json").read_text())

    def export_after(change, **options):
        record["result"]["measures"]["reward"]["change"] = change
        (run / "run.json").write_text(json.dumps(record))
        return macft.export(run, to="mlx", out="out", quantize=8, overwrite=True, **options).check

    check = export_after("within noise")
    assert check["kept_by"] == "logits" and check["tuning_survived"] < 0.5
    assert check["min_kept"] is None and check["metrics"] is None
    assert export_after("better", min_kept=0.05)["min_kept"] == 0.05
    with pytest.raises(macft.MacftError, match="80% is required"):
        export_after("better")


@pytest.mark.slow
def test_an_adapter_without_a_run_is_judged_on_rows_that_data_gives(packed_base, train):
    run = train(model=packed_base, train__learning_rate=1e-4, **ROWS)
    adapter = shutil.copytree(run / "adapter", "adapter")
    words = ["export", adapter, "--to", "mlx", "--quantize", 4, "--out", "out"]
    rows = samples.write_rows(Path("rows.jsonl"), ROWS["data__train"])
    assert runs.macft_cli(*words, "--data", rows).refused("12 rows left out of calibration", "--min-kept")
    outcome = runs.macft_cli(*words)
    assert outcome.status == 0 and "On general text" in outcome.out and "No share is required" in outcome.out
    assert "name training rows with --data FILE" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"method": "dora"}, {"method": "full"}, {"new_tokens": ["Ahoy"]}], ids=str)
def test_other_methods_and_their_checkpoints_have_the_runs_base(changes, train, plain_rounding):
    run = train(**changes, **ROWS)
    for source in (run, run / "checkpoints" / "step-6"):
        check = macft.export(source, to="gguf", out="out", quantize=8, overwrite=True).check
        loss = check["metrics"]["loss"]
        assert (loss["base"], loss["run"]) == pytest.approx(run_metrics(run, "loss"), abs=1e-4)
        assert check["tuning_survived"] == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_what_a_run_took_over_from_another_counts_as_tuning(train, plain_rounding):
    first = train(**ROWS)
    second = train(lora__init=first, train__steps=1, **ROWS)
    loss = macft.export(second, to="gguf", out="out", quantize=8).check["metrics"]["loss"]
    assert loss["base"] == pytest.approx(run_metrics(first, "loss")[0], abs=1e-4)


@pytest.mark.slow
def test_a_fully_tuned_model_whose_base_is_gone_is_still_compared_with_its_run(llama, train, plain_rounding):
    base = shutil.copytree(llama, Path("base").absolute())
    run = train(model=base, method="full", **ROWS)
    shutil.rmtree(base)
    check = macft.export(run, to="gguf", out="out", quantize=8).check
    assert check["metrics"]["loss"].keys() == {"run", "export"} and "--base" in check["not_checked"][0]


@pytest.mark.slow
def test_a_large_validation_set_is_sampled_and_the_card_has_the_figures(hub, train, plain_rounding, monkeypatch):
    monkeypatch.setattr(measuring, "_MAX_SCORED_TOKENS", 100)
    monkeypatch.setattr(measuring, "_MIN_SCORED_EXAMPLES", 7)
    check = macft.export(train(**ROWS), to="gguf", out="out", quantize=8).check
    assert check["rows"] == 7 and runs.macft_cli("push", "out", "someone/tuned").status == 0
    card = hub.files["README.md"].decode()
    assert "## Metrics before quantization" in card and str(check["kl_divergence"]) in card


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--to", "mlx", "--quantize", 4, "--min-kept", 80], "a share from 0 to 1"),
        (["--to", "mlx", "--quantize", 4, "--min-kept", "nan"], "a share from 0 to 1"),
        (["--to", "gguf", "--min-kept", 0.5], "with --quantize"),
        (["--to", "hf", "--data", "rows.jsonl"], "with --quantize"),
        (["--to", "mlx", "--quantize", 4, "--data", "gone.jsonl"], "no file or folder gone.jsonl"),
        (["--to", "mlx", "--quantize", 4, "--separate-adapter"], "--to gguf --quantize 4"),
        (["--to", "gguf", "--quantize", 8, "--separate-adapter"], "--to gguf --quantize 4"),
        (["--to", "gguf", "--quantize", 4, "--separate-adapter"], "no LoRA"),
    ],
)
def test_options_that_cannot_apply_are_refused(words, phrase, llama):
    assert runs.macft_cli("export", llama, *words, "--out", "out").refused(phrase) and not Path("out").exists()


@pytest.mark.slow
def test_a_distilled_run_is_judged_against_its_teacher_without_loading_it(train, tiny_model, plain_rounding):
    teacher = shutil.copytree(tiny_model(num_hidden_layers=3), Path("teacher").absolute())
    rows = samples.partly_answered(60)
    run = train(task="distill", teacher=teacher, data__train=rows, data__valid=0.25, train__max_new_tokens=4)
    shutil.rmtree(teacher)
    check = macft.export(run, to="gguf", out="out", quantize=8).check
    loss = check["metrics"]["loss"]
    assert (loss["base"], loss["run"]) == pytest.approx(run_metrics(run, "loss"), abs=1e-4)
    assert check["kept_by"] == "loss" and "agreement" in check["metrics"]
    assert macft.export(run, to="gguf", out="out", quantize=8, data=rows, overwrite=True).check["rows"] == check["rows"]
