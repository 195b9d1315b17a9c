"""Regression, against transformers, stock PEFT and SciPy."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from scipy import stats

import macft
from macft.adapters.output_layer import with_scaled_outputs
from macft.data.examples import Examples
from macft.recipe_files import load_recipe
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.regress import Regression
from macft.training.setup import open_data
from tests.support import oracle, pairs, runs, samples

TARGETS = ["price", "share"]
TEXTS = ["the sea", "rope and sail and mast, and a fair wind"]


def values_of(source, inputs, **options):
    with macft.load(source, **options) as model:
        predictions = model.predict(inputs)
    return np.array([list(row["values"].values()) if "values" in row else [row["value"]] for row in predictions])


@pytest.mark.slow_except("bert")
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_gradient_is_that_of_transformers_on_scaled_targets(family, pair_model, machine, tmp_path):
    base = pair_model(family)
    # With standard deviations that are powers of two, the head on the device is exactly the one that transformers has.
    scaled = np.random.default_rng(0).normal(size=(7, 2))
    scaled /= scaled.std(axis=0)
    scales = np.array([256, 1 / 1024], np.float32)
    rows = [row | dict(zip(TARGETS, values)) for row, values in zip(pairs.scored_pairs(7), (scaled * scales).tolist())]
    recipe = load_recipe({"model": base, "data.train": rows, "data.valid": "none", "data.label_column": TARGETS})
    _, _, dataset = open_data(recipe)

    source = oracle.random_source(base, TARGETS, task="regress")
    stock = oracle.stock_model(base, oracle.saved(source, tmp_path / "adapter"), TARGETS)
    stock.config.problem_type = "regression"
    loss = stock(**pairs.stock_inputs(base, rows), labels=torch.tensor(scaled).float()).loss
    loss.backward()

    tensors = with_scaled_outputs(source.adapter.tensors, source.model.spec.family.head.output, scales)
    adapter = replace(source.adapter, tensors=tensors, output_scales=dataset.task.output_scales)
    with oracle.Harness(replace(source, adapter=adapter), machine) as harness:
        for tokens in (4096, 24):
            gradient = harness.gradient(dataset.task, dataset.train, micro_batch_tokens=tokens)
            oracle.assert_same_gradient(gradient, (loss.item(), oracle.stock_gradients(stock)))
        for name, values in harness.engine.state_dict("weights").items():
            np.testing.assert_array_equal(values, tensors[name])


def with_values(values):
    count = len(values)
    return Examples(
        np.ones(count, np.int32), np.ones(count, bool), np.arange(count + 1), np.arange(count), values=values
    )


def test_metrics_and_the_loss_leave_out_missing_numbers():
    random = np.random.default_rng(0)
    truth = random.integers(1, 6, (30, 2)).astype(float)
    truth[::4, 1] = np.nan
    predicted = np.nan_to_num(truth, nan=99) + random.normal(size=truth.shape)
    task = Regression(TARGETS, np.array([1.0, 2.0]))
    examples = with_values(truth)
    metrics = task.metrics(examples, predicted)

    columns = [(t[~np.isnan(t)], p[~np.isnan(t)]) for t, p in zip(truth.T, predicted.T)]
    assert metrics["spearman"] == pytest.approx(np.mean([stats.spearmanr(*column)[0] for column in columns]))
    assert metrics["pearson"] == pytest.approx(np.mean([stats.pearsonr(*column)[0] for column in columns]))
    assert metrics["rmse"] == pytest.approx(np.mean([np.sqrt(np.mean((t - p) ** 2)) for t, p in columns]))
    assert metrics["mae"] == pytest.approx(np.mean([np.mean(abs(t - p)) for t, p in columns]))

    objective = task.objective(examples, range(30), range(30), 30)
    assert np.square((predicted - objective.targets) * objective.weights).sum() == pytest.approx(metrics["loss"])
    jackknife = Jackknife(examples.rows)
    is_kept = next(jackknife.masks())
    first_replicates = {name: values[0] for name, values in task.replicates(examples, predicted, jackknife).items()}
    assert first_replicates == pytest.approx(task.metrics(examples.take(is_kept), predicted[is_kept]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_units_do_not_change_what_is_learned(family, train, pair_model, machine):
    def learned(factor):
        rows = [{"text": row["text"], "score": row["price"] * factor} for row in pairs.scored_pairs()]
        run = train(machine, model=pair_model(family), data__train=rows, task="regress", train__steps=4)
        return runs.losses_of(run), values_of(run, TEXTS, machine=machine) / factor

    losses, values = learned(1)
    other_losses, other_values = learned(2.0**-24)
    np.testing.assert_allclose(other_losses, losses, rtol=1e-4)
    np.testing.assert_allclose(other_values, values, rtol=1e-4)
    assert losses[0] < 2  # It starts at the mean, which is five standard deviations from zero.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"method": "dora", "report": True}),
        ("llama", {"quantize": 4, "machine__stream": True}),
        ("roberta", {"method": "full", "train__learning_rate": 1e-4}),
    ],
)
def test_results_checkpoints_and_exports_give_the_targets_units(family, changes, train, pair_model, machine):
    base = pair_model(family)
    rows = pairs.scored_pairs()
    run = train(machine, model=base, data__train=rows, data__label_column=TARGETS, data__valid="none", **changes)
    values = values_of(run, rows[:3], machine=machine)
    assert (abs(values - [1200, 0.0015]) < [900, 0.004]).all()
    (checkpoint,) = (run / "checkpoints").iterdir()
    np.testing.assert_allclose(values_of(checkpoint, rows[:3], machine=machine), values, rtol=1e-4)

    if changes.get("method") != "full":
        stock = oracle.stock_model(base, run / "adapter", TARGETS, changes.get("quantize"))
        np.testing.assert_allclose(stock(**pairs.stock_inputs(base, rows[:3])).logits.detach(), values, rtol=1e-3)
    macft.export(run, to="hf", out="exported")
    pipeline = transformers.pipeline("text-classification", "exported", top_k=None, device="cpu")
    (entries,) = pipeline([{"text": rows[0]["text"], "text_pair": rows[0]["text_pair"]}])
    assert {entry["label"]: entry["score"] for entry in entries} == pytest.approx(dict(zip(TARGETS, values[0])), 1e-3)
    if changes.get("report"):
        assert "Per target" in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one_and_another_continues_from_it(train, pair_model, machine, tmp_path):
    rows = pairs.scored_pairs()
    settings = {"model": pair_model("llama"), "data__train": rows, "data__label_column": TARGETS}
    unbroken = train(machine, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(machine, callback=runs.stop_at(2), output=tmp_path / "broken", **settings)
    runs.assert_same_run(train(machine, output=tmp_path / "broken", **settings), unbroken, machine)

    continued = train(machine, lora__init=unbroken, train__learning_rate=0, train__steps=1, **settings)
    np.testing.assert_allclose(values_of(continued, rows), values_of(unbroken, rows), rtol=1e-5)
    outcome = runs.macft_cli("eval", unbroken, "--out", "rows.csv")
    assert "spearman" in outcome.out and "share" in outcome.out
    assert "predicted_price" in (tmp_path / "rows.csv").read_text()


@pytest.mark.slow
def test_stock_regression_models_and_adapters_give_their_own_numbers(pair_model, train, tmp_path):
    full_model = pair_model("bert", labels=["LABEL_0"], problem_type="regression")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(pair_model("bert"), num_labels=1)
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["pooler"], init_lora_weights=False)
    adapted = peft.get_peft_model(stock, config).eval()
    adapted.save_pretrained("adapter")

    inputs = transformers.AutoTokenizer.from_pretrained(full_model)(TEXTS, padding=True, return_tensors="pt")
    for source, model in ((full_model, oracle.stock_model(full_model, labels=["x"])), ("adapter", adapted)):
        expected = model(**inputs).logits.detach()
        np.testing.assert_allclose(values_of(source, TEXTS), expected, atol=1e-5)
        macft.export(source, to="hf", out="exported", overwrite=True)
        entries = transformers.pipeline("text-classification", "exported", device="cpu")(TEXTS)
        np.testing.assert_allclose([[entry["score"]] for entry in entries], expected, atol=1e-5)

    rows = [{"text": row["text"], "rating": row["price"]} for row in pairs.scored_pairs()]
    assert macft.load(full_model).evaluate(rows)["rmse"] > 900
    run = train(model=full_model, data__train=rows, train__learning_rate=0, train__steps=1)
    np.testing.assert_allclose(values_of(run, TEXTS), values_of(full_model, TEXTS), atol=1e-5)
    samples.write_rows(tmp_path / "new.jsonl", [{"text": TEXTS[0]}, {"text": ""}])
    assert "no value" in runs.macft_cli("predict", run, "new.jsonl").out
