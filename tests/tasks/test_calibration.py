"""A classifier's confidence: its calibration, accuracy against coverage, and abstaining."""

import csv
import json
import shutil

import numpy as np
import pytest
import transformers
from scipy.special import expit, softmax

import macft
from macft.adapters.metadata import AdapterMetadata, metadata_record, read_metadata
from macft.data.examples import Examples, sparse_labels
from macft.recipe import Train
from macft.tasks.classify import SingleLabel
from macft.tasks.multilabel import MultiLabel
from tests.support import oracle, runs, samples

TEXTS = ["ocean", "moon and sun, rain and the planet", "tea honey", "sun tea water"]


class FixedLogits:
    """A model that gives these logits."""

    def __init__(self, logits):
        self.logits = logits

    def results(self, *_):
        return self.logits


def with_labels(truth):
    count = len(truth)
    marks = sparse_labels(truth)
    return Examples(np.zeros(count, np.int32), np.ones(count, bool), np.arange(count + 1), np.arange(count), marks)


def drawn_from(task, logits):
    """Draws labels of which the logits give the true probabilities."""
    random = np.random.default_rng(1)
    if task.is_single_label:
        return random.multinomial(1, softmax(logits, axis=1)).astype(bool)
    return random.random(logits.shape) < expit(logits)


def probabilities_of(source, **options):
    with macft.load(source, **options) as model:
        return np.array([list(prediction["scores"].values()) for prediction in model.predict(TEXTS)])


def temperature_between(checkpoint, result):
    """Returns the one factor by which two models' logits differ, after checking that there is one."""
    before, after = (np.diff(np.log(probabilities_of(source))) for source in (checkpoint, result))
    temperature = np.linalg.norm(before) / np.linalg.norm(after)
    np.testing.assert_allclose(before, temperature * after, atol=1e-3)
    return temperature


@pytest.mark.parametrize("task_type", [SingleLabel, MultiLabel])
@pytest.mark.parametrize("temperature", [0.4, 3.0])
def test_a_planted_temperature_is_found_and_fitting_again_changes_nothing(task_type, temperature):
    task = task_type(list("abcde"), class_weights=np.array([9.0, 1, 1, 1, 1]))
    true_logits = np.random.default_rng(0).normal(0, 3, (3000, 5))
    examples = with_labels(drawn_from(task, true_logits))
    logits = temperature * true_logits
    calibration = task.calibrate(Train(), FixedLogits(logits), examples)
    assert calibration.temperature == pytest.approx(temperature, rel=0.06)
    assert np.array_equal(task.decide(calibration.scores), task.decide(logits))
    assert task.details(examples, logits)["calibration_error"] > 0.1
    assert task.details(examples, calibration.scores)["calibration_error"] < 0.03
    assert task.calibrate(Train(), FixedLogits(calibration.scores), examples).temperature == 1


@pytest.mark.parametrize("task_type", [SingleLabel, MultiLabel])
@pytest.mark.parametrize("lean", [0.5, 1.0])
def test_class_weights_move_the_decisions_and_not_the_confidence(task_type, lean, tmp_path):
    weights = np.array([30.0, 10, 1])
    task = task_type(list("abc"), class_weights=weights)
    true_logits = np.random.default_rng(0).normal(0, 1.5, (4000, 3)) - np.log(weights)
    examples = with_labels(drawn_from(task, true_logits))
    logits = 2 * (true_logits + lean * np.log(weights))
    calibration = task.calibrate(Train(), FixedLogits(logits), examples)
    metadata = calibration.task.with_stored_settings(AdapterMetadata())
    (tmp_path / "macft.json").write_text(json.dumps(metadata_record(metadata)))
    stored = task_type.for_scoring(read_metadata(tmp_path))

    predicted = stored.decide(calibration.scores)
    assert np.array_equal(predicted, task.decide(logits))
    if task.is_single_label:
        chance_right = softmax(true_logits, axis=1)[predicted]
    else:
        chance_right = expit(np.where(predicted, true_logits, -true_logits)).prod(axis=1)
    assert np.abs(stored.confidences(calibration.scores) - chance_right).mean() < 0.02
    assert np.abs(task.confidences(calibration.scores) - chance_right).mean() > 0.05


@pytest.mark.parametrize("task_type", [SingleLabel, MultiLabel])
def test_few_or_perfectly_separated_rows_give_no_certainty(task_type):
    task = task_type(list("abc"))
    truth = np.eye(3, dtype=bool)[np.arange(30) % 3]
    logits = np.where(truth, 0.5, -0.5)
    calibration = task.calibrate(Train(), FixedLogits(logits), with_labels(truth))
    assert task.probabilities(calibration.scores)[truth] == pytest.approx(31 / 32, abs=0.011)
    assert task.calibrate(Train(), FixedLogits(20 * logits), with_labels(truth)).temperature == 1
    assert task.calibrate(Train(), FixedLogits(-logits), with_labels(truth)).temperature == pytest.approx(10, rel=1e-3)
    assert task.calibrate(Train(), FixedLogits(logits[:19]), with_labels(truth[:19])) is None
    assert task.calibrate(Train(), FixedLogits(logits), with_labels(truth), fits_temperature=False) is None


def test_coverage_and_confused_pairs_equal_a_count_by_hand():
    task = SingleLabel(list("abc"))
    probabilities = [[0.96, 0.02, 0.02], [0.04, 0.92, 0.04], [0.1, 0.75, 0.15], [0.3, 0.25, 0.45], [0.02, 0.02, 0.96]]
    details = task.details(with_labels(np.eye(3, dtype=bool)[[0, 0, 0, 1, 2]]), np.log(probabilities))
    by_threshold = {entry["min_confidence"]: (entry["coverage"], entry["accuracy"]) for entry in details["coverage"]}
    assert by_threshold[0] == (1, 2 / 5)
    assert by_threshold[0.9] == (3 / 5, 2 / 3)
    assert by_threshold[0.95] == (2 / 5, 1)
    assert by_threshold[0.99] == (0, None)
    assert details["calibration_error"] == pytest.approx((2 * 0.04 + 0.92 + 0.75 + 0.45) / 5)
    assert details["confused_pairs"] == [
        {"expected": "a", "predicted": "b", "rows": 2, "support": 3},
        {"expected": "b", "predicted": "c", "rows": 1, "support": 1},
    ]


@pytest.mark.slow_except("llama-labelled-lora")
@pytest.mark.parametrize(
    ("family", "rows", "method"),
    [("llama", samples.labelled, "lora"), ("bert", samples.multilabelled, "dora"), ("bert", samples.labelled, "full")],
)
def test_stock_libraries_give_the_calibrated_probabilities(family, rows, method, train, tiny_model, machine):
    settings = {"data__train": rows(160), "method": method, "train__class_weights": "balanced", "train__steps": 12}
    run = train(machine, model=tiny_model(family), **settings)
    calibrated = probabilities_of(run, machine=machine)
    if method == "full":
        folder = run / "model"
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    else:
        folder = run / "adapter"
        stock = oracle.stock_model(tiny_model(family), folder, ["food", "sea", "sky"], None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = stock(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()
    expected = logits.softmax(-1) if rows is samples.labelled else logits.sigmoid()
    np.testing.assert_allclose(calibrated, expected, atol=1e-4)

    assert len(read_metadata(folder).confidence_offsets) == 3
    stored_loss = json.loads((run / "run.json").read_text())["result"]["metrics"]["valid_loss"]
    logged_losses = [line["valid_loss"] for line in runs.read_metrics(run) if "valid_loss" in line]
    assert stored_loss < min(logged_losses[1:])
    assert macft.load(run, machine=machine).evaluate()["loss"] == pytest.approx(stored_loss, abs=1e-4)


@pytest.mark.slow
def test_checkpoints_stay_as_trained_and_no_way_of_going_on_calibrates_twice(train, tmp_path):
    settings = {"data__train": samples.labelled(160), "train__schedule": "constant", "train__warmup": 0}
    plain = train(**settings, train__steps=16, train__calibrate=False)
    run = train(**settings, train__steps=8)
    assert temperature_between(run / "checkpoints" / "step-8", run) < 0.8
    first_result = runs.adapter_of(run)

    # This is as if it had been killed just before it was marked as finished.
    record = json.loads((run / "run.json").read_text())
    del record["result"]
    (run / "run.json").write_text(json.dumps(record))
    train(**settings, train__steps=8, output=run)
    assert all(np.array_equal(tensor, first_result[name]) for name, tensor in runs.adapter_of(run).items())

    train(**settings, train__steps=16, output=run, extend=True)
    runs.assert_same_run(run, train(**settings, train__steps=16), {"device": "cpu"})
    assert np.array_equal(runs.losses_of(run), runs.losses_of(plain))
    assert temperature_between(run / "checkpoints" / "step-16", plain) == pytest.approx(1)

    shutil.copytree(run / "adapter", tmp_path / "start")
    continued = train(**settings, lora__init=tmp_path / "start", train__learning_rate=0, train__steps=1)
    assert temperature_between(run, continued) == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_run_that_was_stored_before_calibration_ends_as_it_would_have(train, tmp_path):
    settings = {"data__train": samples.labelled(160), "output": tmp_path / "stored"}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, callback=runs.stop_at(3))
    record_file = tmp_path / "stored" / "run.json"
    record = json.loads(record_file.read_text())
    del record["settings"]["train.calibrate"]
    record_file.write_text(json.dumps(record))
    run = train(**settings)
    assert temperature_between(run / "checkpoints" / "step-6", run) == pytest.approx(1)
    train(**settings, train__steps=8, train__calibrate=True, extend=True)
    assert temperature_between(run / "checkpoints" / "step-8", run) < 0.8


@pytest.mark.slow
def test_rows_that_were_trained_on_do_not_calibrate(train):
    rows = samples.labelled(60)
    run = train(data__train=rows, data__valid=rows)
    assert temperature_between(run / "checkpoints" / "step-6", run) == pytest.approx(1)


@pytest.mark.slow_except("labelled")
@pytest.mark.parametrize(("rows", "key"), [(samples.labelled, "label"), (samples.multilabelled, "labels")])
def test_predict_abstains_below_the_minimum_confidence(rows, key, train, tmp_path):
    run = train(data__train=rows())
    with macft.load(run) as model:
        plain = model.predict(TEXTS)
        threshold = sorted(prediction["confidence"] for prediction in plain)[2]
        *filtered, empty = model.predict([*TEXTS, ""], min_confidence=threshold)
    assert empty["abstained"] and empty["confidence"] is None
    assert sum(prediction["abstained"] for prediction in filtered) == 2
    for before, after in zip(plain, filtered):
        scores = np.array(list(before["scores"].values()))
        expected = scores.max() if key == "label" else np.maximum(scores, 1 - scores).prod()
        assert after["confidence"] == pytest.approx(expected)
        assert not after[key] if before["confidence"] < threshold else after[key] == before[key]

    (tmp_path / "new.txt").write_text("\n".join(TEXTS))
    assert "no label: 4 of 4" in runs.macft_cli("predict", run, "new.txt", "--min-confidence", 1, "--out", "x.csv").out
    with (tmp_path / "x.csv").open(newline="") as file:
        written = [(row[key], row["abstained"], float(row["confidence"])) for row in csv.DictReader(file)]
    assert written == [("", "True", pytest.approx(prediction["confidence"], abs=1e-5)) for prediction in plain]
    for wrong in (90, "nan"):
        assert runs.macft_cli("predict", run, "new.txt", "--min-confidence", wrong).refused("from 0 to 1")


@pytest.mark.slow
def test_eval_and_the_report_stay_readable_with_77_labels(train):
    rows = [{"text": f"sea {number}", "label": f"<i>{number % 77}"} for number in range(77 * 5)]
    run = train(data__train=rows, report=True)
    printed = runs.macft_cli("eval", run).out
    assert len(printed.splitlines()) < 50
    assert all(words in printed for words in ("15 weakest of 77", "Most confused labels", "Min. confidence"))
    page = (run / "report.html").read_text()
    assert "Accuracy against coverage" in page and "Most confused labels" in page
    assert "<i>" not in page
