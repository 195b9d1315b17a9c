"""Classifiers, against stock PEFT and scikit-learn."""

import csv
import json

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import macft
from macft.data.examples import Examples, sparse_labels
from macft.models.weights.tensor_files import read_tensors, write_tensors
from macft.ownership.records import add_record
from macft.tasks.classify import SingleLabel
from macft.tasks.common.classifier import class_weights
from macft.tasks.multilabel import MultiLabel
from tests.support import oracle, runs, samples, tiny

TEXTS = ["ocean", "moon and sun, rain and the planet, moon and sun", "tea honey", "=1+1"]


@pytest.mark.slow_except("llama-labelled-4")
@pytest.mark.parametrize(
    ("family", "rows", "bits"),
    [
        ("llama", samples.labelled, 4),
        ("llama", samples.multilabelled, None),
        ("bert", samples.labelled, None),
        ("xlm-roberta", samples.multilabelled, None),
    ],
)
def test_predict_gives_the_scores_of_stock_peft_alone_and_in_a_batch(family, rows, bits, train, tiny_model, machine):
    run = train(machine, model=tiny_model(family), data__train=rows(), quantize=bits or "none")
    with macft.load(run, machine=machine) as model:
        together = model.predict(TEXTS)
        alone = [model.predict(text)[0] for text in TEXTS]
    labels = list(together[0]["scores"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "adapter")
    stock = oracle.stock_model(tiny_model(family), run / "adapter", labels, bits)
    logits = stock(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()
    expected = logits.softmax(-1) if rows is samples.labelled else logits.sigmoid()
    assert labels == ["food", "sea", "sky"]
    for predictions in (together, alone):
        np.testing.assert_allclose(
            [list(prediction["scores"].values()) for prediction in predictions], expected, atol=1e-5
        )


def test_predict_keeps_the_place_of_a_missing_text_and_refuses_a_missing_file(train):
    with macft.load(train(data__train=samples.labelled())) as model:
        assert model.predict(["salt", None, float("nan"), 42.0]) == model.predict(["salt", "", "", "42"])
        with pytest.raises(macft.MacftError, match=r"no file or folder new\.csv"):
            model.predict("new.csv")


@pytest.mark.slow
def test_a_decoder_with_no_pad_token_learns_to_classify(train, tmp_path, machine, capsys):
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.sentencepiece_tokenizer(), pad_token_id=None)
    run = train(machine, model=model, data__train=samples.labelled(96), train__steps=40, train__batch_size=8)
    assert "Task: classify, inferred from the data" in capsys.readouterr().err
    metadata = json.loads((run / "adapter" / "macft.json").read_text())
    assert (metadata["labels"], metadata["pooling"], metadata["pad_token_id"]) == (["food", "sea", "sky"], "last", 2)
    with macft.load(run, machine=machine) as tuned:
        assert tuned.evaluate()["accuracy"] > 0.9
        assert tuned.predict("ocean tides</s>") == tuned.predict("ocean tides")


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_a_new_multilabel_head_starts_at_each_labels_share(family, train, tiny_model, machine):
    rows = [{"text": f"{i} is at sea", "labels": ["common"] * (i % 5 > 0) + ["rare"] * (i < 3)} for i in range(30)]
    settings = {"data__train": rows, "data__valid": "none", "train__learning_rate": 0, "train__steps": 1}
    predictions = macft.load(train(machine, model=tiny_model(family), **settings)).predict(rows)
    shares = [np.mean([row["scores"][label] for row in predictions]) for label in ("common", "rare")]
    assert shares == pytest.approx([25 / 32, 4 / 32], abs=0.04)


def test_a_missing_head_is_an_error(train):
    weights = train(data__train=samples.labelled()) / "adapter" / "adapter_model.safetensors"
    write_tensors(weights, {name: value for name, value in read_tensors(weights).items() if "score" not in name})
    add_record(weights.parent)  # As if it had been saved so, and not damaged.
    with pytest.raises(macft.MacftError, match="lacks its classifier head"):
        macft.load(weights.parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "changes", "keeps_head"),
    [
        (("Positive", "neutral", "negative"), {}, True),
        ((2, 1, 0), {}, True),
        (("positive", "neutral", "negative"), {"data__labels": ["positive", "negative", "neutral"]}, True),
        ((0, 1), {}, False),
        (("good", "bad", "fair"), {}, False),
    ],
)
def test_a_trained_head_is_kept_when_the_labels_match(written, changes, keeps_head, train, tiny_model, capsys):
    model = tiny_model("xlm-roberta", labels=["negative", "neutral", "positive"])
    run = train(
        model=model, data__train=samples.labelled(names=written), train__learning_rate=0, train__steps=1, **changes
    )
    assert ("replaced" in capsys.readouterr().err) != keeps_head
    before, after = (macft.load(source).predict("ocean")[0]["scores"] for source in (model, run))
    assert (after == pytest.approx(before, abs=1e-5)) == keeps_head


def with_labels(truth):
    count = len(truth)
    marks = sparse_labels(truth)
    return Examples(np.zeros(count, np.int32), np.ones(count, bool), np.arange(count + 1), np.arange(count), marks)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_scikit_learns_also_where_a_label_never_occurs(seed):
    random = np.random.default_rng(seed)
    labels = list("abcde")
    logits = random.normal(size=(40, 5)) - [0, 0, 0, 0, 9 * (seed % 2)]
    classes = random.integers(0, 4, 40)
    task = SingleLabel(labels)
    examples = with_labels(np.eye(5, dtype=bool)[classes])
    guess = logits.argmax(1)
    assert task.metrics(examples, logits) == pytest.approx(
        {
            "loss": metrics.log_loss(classes, torch.tensor(logits).softmax(1), labels=range(5)),
            "accuracy": metrics.accuracy_score(classes, guess),
            "macro_f1": metrics.f1_score(classes, guess, average="macro"),
        }
    )
    details = task.details(examples, logits)
    assert details["confusion"] == metrics.confusion_matrix(classes, guess, labels=range(5)).tolist()
    table = np.transpose(metrics.precision_recall_fscore_support(classes, guess, labels=range(5), zero_division=np.nan))
    table[4, 2] = np.nan  # With no true row, its F1 would be 0 whatever the model did.
    np.testing.assert_allclose(np.array([list(row.values())[1:] for row in details["per_label"]], float), table)

    truth = (random.random((40, 5)) < 0.4) & [True, True, True, True, False]
    assert MultiLabel(labels).metrics(with_labels(truth), logits) == pytest.approx(
        {
            "loss": torch.nn.BCEWithLogitsLoss()(torch.tensor(logits), torch.tensor(truth).double()).item(),
            "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
            "macro_f1": metrics.f1_score(truth, logits > 0, average="macro", zero_division=np.nan),
            "roc_auc": metrics.roc_auc_score(truth[:, :4], logits[:, :4]),
            "hamming_loss": metrics.hamming_loss(truth, logits > 0),
        }
    )


def test_balanced_class_weights_are_scikit_learns():
    from sklearn.utils.class_weight import compute_class_weight

    classes = np.array([0] * 7 + [1] * 2 + [2])
    weights = class_weights("balanced", list("abc"), with_labels(np.eye(3, dtype=bool)[classes]), True)
    np.testing.assert_allclose(weights, compute_class_weight("balanced", classes=np.arange(3), y=classes))


@pytest.mark.slow
def test_the_threshold_is_chosen_on_validation_data_and_saved(train):
    plain, tuned = (train(data__train=samples.multilabelled(), train__threshold=value) for value in (0.5, "auto"))
    threshold = json.loads((tuned / "adapter" / "macft.json").read_text())["threshold"]
    assert threshold != 0.5
    assert macft.load(tuned).evaluate()["micro_f1"] > macft.load(plain).evaluate()["micro_f1"]
    for prediction in macft.load(tuned).predict(TEXTS):
        assert prediction["labels"] == [label for label, score in prediction["scores"].items() if score >= threshold]


def test_predictions_keep_formulas_as_text_and_one_row_for_each_text(train, tmp_path):
    run = train(data__train=samples.labelled(names=("=sea", "-1")))
    texts = [*TEXTS, "@SUM(A1)", " +2", ""]
    samples.write_rows(tmp_path / "new.jsonl", [{"id": index, "text": text} for index, text in enumerate(texts)])
    assert len(runs.macft_cli("predict", run, "new.jsonl", "--out", "out.csv", "--json").json["predictions"]) == 7
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == [*TEXTS[:3], "'=1+1", "'@SUM(A1)", "' +2", ""]
    assert {row["label"] for row in rows[:-1]} <= {"'=sea", "-1"}
    assert rows[-1]["label"] == ""
    assert runs.macft_cli("predict", run, "new.jsonl", "--out", "out.csv").refused("exists")
    assert runs.macft_cli("predict", run, "new.jsonl", "--out", "out.jsonl").status == 0
    assert [json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == texts


@pytest.mark.slow
def test_eval_prints_the_tables_and_names_an_unknown_label(train, tmp_path):
    run = train(data__train=samples.labelled())
    assert all(
        word in runs.macft_cli("eval", run).out
        for word in ("accuracy", "macro_f1", "precision", "columns are predictions")
    )
    samples.write_rows(tmp_path / "new.jsonl", [{"text": "tea", "label": "Food"}, {"text": "tea", "label": "drink"}])
    assert runs.macft_cli("eval", run, "--data", "new.jsonl").refused("line 2", "'drink'")
