"""`macft audit` finds planted wrong labels, also where the model has memorised them."""

import csv

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import macft
from macft.tasks.audit import probes
from macft.tasks.audit.noise import find_doubts
from macft.tasks.audit.targets import Classes, LabelSets, Numbers
from tests.support import runs, samples

NAMES = ("sea", "sky", "food")
CHANGED = (10, 41, 72, 103)


def clusters(count=400):
    """Returns bool (count, 4) classes, and features that tell them apart."""
    random = np.random.default_rng(0)
    truth = np.eye(4, dtype=bool)[random.integers(0, 4, count)]
    return truth, truth @ random.normal(size=(4, 16)) + random.normal(0, 0.5, (count, 16))


def first_rows(doubts, count):
    return set(np.argsort(-doubts.chance_any_wrong)[:count].tolist())


def with_changed_labels(count=120):
    rows = samples.labelled(count)
    for index in CHANGED:
        rows[index]["label"] = NAMES[(index + 1) % 3]
    return rows


def test_a_probe_never_sees_the_label_of_a_row_or_of_its_copies():
    truth, features = clusters()
    features = probes.normalized(features)
    units = np.arange(len(truth)) // 2
    changed = truth.copy()
    changed[:2] = np.roll(truth[:2], 1, axis=1)
    for probe in (probes.discriminant_scores, probes.ridge_predictions):
        before = probe(features, truth, units)
        after = probe(features, changed, units)
        np.testing.assert_allclose(after[:2], before[:2], atol=1e-9)
        assert not np.allclose(after, before)


def test_the_discriminant_is_scikit_learns():
    truth, features = clusters(4000)
    features = probes.normalized(features)
    scores = probes.discriminant_scores(features, truth, np.arange(len(truth)))
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=0.5, priors=[0.25] * 4).fit(features, truth.argmax(1))
    np.testing.assert_allclose(np.diff(scores), np.diff(reference.decision_function(features)), rtol=0.05, atol=1)


@pytest.mark.parametrize("kind", [Classes, LabelSets, Numbers])
@pytest.mark.parametrize("judge", ["probe", "model"])
def test_either_judge_is_enough_where_the_other_is_blind(kind, judge):
    """The probe must outweigh a model that has memorised the labels, and the model a probe that knows nothing."""
    truth, features = clusters()
    labels = truth.copy()
    labels[:20] = np.roll(truth[:20], 1, axis=1)
    noise = np.random.default_rng(1).normal(size=features.shape)
    learned = labels if judge == "probe" else truth
    outputs = learned + 0.05 * noise[:, :4] if kind is Numbers else np.where(learned, 5, -5) + noise[:, :4]
    targets = kind(labels + 0.0 if kind is Numbers else labels)
    doubts = find_doubts(targets, outputs, [features if judge == "probe" else noise], np.arange(len(truth)))
    assert len(first_rows(doubts, 20) & set(range(20))) >= 19
    assert 15 <= np.count_nonzero(doubts.chance_any_wrong > 0.5) <= 25


def test_clean_labels_raise_no_alarm_and_a_wild_number_does():
    truth, features = clusters()
    units = np.arange(len(truth))
    assert find_doubts(Classes(truth), 10.0 * truth, [features], units).chance_any_wrong.max() < 0.5

    values = np.random.default_rng(0).normal(3, 1, (len(truth), 2))
    values[7, 0] = 45e6
    values[::3, 1] = np.nan
    doubts = find_doubts(Numbers(values), np.full(values.shape, 3.0), [features], units)
    assert np.flatnonzero(doubts.chance_any_wrong > 0.9).tolist() == [7]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("bert", "full")])
def test_wrong_labels_that_the_model_has_memorised_come_first(family, method, train, tiny_model, tmp_path, machine):
    rows = with_changed_labels()
    file = samples.write_rows(tmp_path / "rows.jsonl", rows)
    # The wrong labels are repeated, so that a few steps memorise them.
    repeated = rows + [rows[index] for index in CHANGED] * 15
    settings = {"data__valid": "none", "train__steps": 60, "train__batch_size": 32, "train__learning_rate": 5e-3}
    run = train(machine, model=tiny_model(family), method=method, data__train=repeated, **settings)
    with macft.load(run, machine=machine) as model:
        predictions = model.predict([rows[index]["text"] for index in CHANGED])
        assert [prediction["label"] for prediction in predictions] == [rows[index]["label"] for index in CHANGED]
        with pytest.raises(macft.MacftError, match="given in Python"):
            model.audit()
        entries = model.audit(file)["rows"]
    first = sorted((entry["line"], entry["label"], entry["suggested"]) for entry in entries[:4])
    assert first == [(index + 1, rows[index]["label"], NAMES[index % 3]) for index in CHANGED]


def test_the_command_names_each_file_and_line_and_its_table_is_safe_in_a_spreadsheet(train, tmp_path):
    rows = with_changed_labels()
    rows[41]["text"] = f"=cmd() {rows[41]['text']}\nsun moon"
    for name, part in (("train.csv", rows[:90]), ("valid.csv", rows[90:])):
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, ["text", "label"])
            writer.writeheader()
            writer.writerows(part)
    run = train(data__train=tmp_path / "train.csv", data__valid=tmp_path / "valid.csv")

    printed = runs.macft_cli("audit", run, "--out", "doubts.csv").out
    assert "train.csv:12" in printed and rows[10]["text"] in printed and "4 of the 120 rows" in printed
    with (tmp_path / "doubts.csv").open(newline="") as file:
        written = list(csv.DictReader(file))
    assert len(written) == 120
    confidences = [float(row["confidence"]) for row in written]
    assert confidences == sorted(confidences, reverse=True)
    by_place = {(row["file"], int(row["line"])): row for row in written[:4]}
    places = [("train.csv", 12), ("train.csv", 43), ("train.csv", 75), ("valid.csv", 15)]
    assert sorted(by_place) == [(str(tmp_path / name), line) for name, line in places]
    assert by_place[str(tmp_path / "train.csv"), 43]["text"] == f"'{rows[41]['text']}"

    assert runs.macft_cli("audit", run, "--out", "doubts.csv").refused("exists")
    assert runs.macft_cli("audit", run, "--out", "valid.csv", "--overwrite").status == 2
    (tmp_path / "train.csv").rename(tmp_path / "moved.csv")
    assert runs.macft_cli("audit", run).refused("train.csv", "--data")


@pytest.mark.slow
def test_sets_of_labels_and_numbers_get_suggestions_of_their_own_kind(train):
    rows = samples.multilabelled(160)
    index = next(index for index, row in enumerate(rows) if len(row["labels"]) == 2)
    true_labels = sorted(rows[index]["labels"])
    rows[index]["labels"] = true_labels[:1]
    first = macft.load(train(data__train=rows)).audit(rows)["rows"][0]
    assert (first["line"], first["label"], first["suggested"]) == (index + 1, true_labels[:1], true_labels)

    rows = [{"text": row["text"], "score": row["label"]} for row in samples.labelled(120, names=(1.5, 2.5, 4.5))]
    rows[30]["score"] = 4.5
    first = macft.load(train(data__train=rows, task="regress")).audit(rows)["rows"][0]
    assert (first["line"], first["label"]) == (31, 4.5)
    assert first["suggested"] == pytest.approx(1.5, abs=0.5)


@pytest.mark.slow
def test_a_wrong_tag_is_named_with_its_word(train, tiny_model):
    tag_by_word = {"ocean": "B-LOC", "moon": "B-LOC", "tea": "O", "bread": "O", "and": "O"}
    sentences = np.random.default_rng(0).choice(list(tag_by_word), (80, 5)).tolist()
    sentences[20][2] = "ocean"
    rows = [{"tokens": words, "tags": [tag_by_word[word] for word in words]} for words in sentences]
    rows[20]["tags"][2] = "O"
    result = macft.load(train(model=tiny_model("bert"), data__train=rows)).audit(rows)
    assert (len(result["rows"]), result["likely_wrong"]) == (80, 1)
    first = result["rows"][0]
    assert (first["line"], first["word"], first["label"], first["suggested"]) == (21, "ocean", "O", "B-LOC")


@pytest.mark.slow
def test_what_cannot_be_audited_is_refused(train):
    assert runs.macft_cli("audit", train(train__steps=1)).refused("audit checks classes", "eval --out")
    with pytest.raises(macft.MacftError, match="needs 10"):
        macft.load(train(data__train=samples.labelled(), train__steps=1)).audit(samples.labelled(6))
