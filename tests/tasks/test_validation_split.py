"""The validation rows are new to the model, and enough for a verdict."""

import json
import random
from collections import Counter

import numpy as np
import pytest

import macft
from macft.recipe_files import load_recipe
from macft.training.setup import open_data
from tests.support import runs, samples
from tests.support.samples import assistant, user


@pytest.fixture
def split(llama):
    """The rows on each side."""

    def sides(rows, **changes):
        dataset = open_data(load_recipe({"model": llama, "data.train": rows} | changes))[2]
        return [
            [] if side is None else [rows[n] for n in np.unique(side.rows)] for side in (dataset.train, dataset.valid)
        ]

    return sides


SHAPES = {
    "labels that disagree": lambda i, copy: {"text": f"about {i}", "label": "ab"[(i + copy) % 2]},
    "lists of labels": lambda i, copy: {"text": f"about {i}", "labels": ["a", "b"][: i % 3]},
    "plain text": lambda i, copy: {"text": f"about {i}"},
    "other answers": lambda i, copy: {"prompt": f"about {i}", "completion": f"answer {copy}"},
    "later turns": lambda i, copy: {
        "messages": [user("Hi"), assistant("Ho"), user(f"about {i}"), assistant(f"{copy}")]
    },
    "pairs": lambda i, copy: {"prompt": f"about {i}", "chosen": f"yes {copy}", "rejected": "no"},
}


@pytest.mark.parametrize("valid", ["auto", 0.3])
@pytest.mark.parametrize("shape", SHAPES)
def test_equal_inputs_stay_on_one_side(shape, valid, split):
    rows = [SHAPES[shape](i, copy) | {"id": i} for i in range(40) for copy in range(1 + i % 5)]
    random.Random(0).shuffle(rows)
    train, held = split(rows, **{"data.valid": valid})
    assert not {row["id"] for row in train} & {row["id"] for row in held}
    assert len(train) + len(held) == len(rows)
    assert 0.1 <= len(held) / len(rows) <= (0.2 if valid == "auto" else 0.3)


def test_one_prompt_for_all_rows_is_no_reason_to_hold_none_out(split):
    train, held = split([{"prompt": "Write a poem.", "completion": f"Poem {i % 20}"} for i in range(40)])
    assert len(held) == 8
    assert not any(row in train for row in held)


@pytest.mark.parametrize("seed", range(4))
def test_an_input_with_very_many_copies_stays_in_training(seed, split):
    _, held = split([{"text": f"about {min(i, 10)}"} for i in range(100)], seed=seed)
    assert 0 < len(held) <= 2


@pytest.mark.parametrize(
    ("count", "labels", "expected"),
    [(9, 2, 0), (40, 2, 8), (770, 77, 154), (1000, 2, 100), (3000, 77, 385), (3000, 2, 150)],
)
def test_the_default_is_what_a_verdict_needs_up_to_a_fifth(count, labels, expected, split):
    _, held = split([{"text": f"about {i}", "label": f"l{i % labels}"} for i in range(count)])
    assert len(held) == expected
    assert len({row["label"] for row in held}) == (labels if held else 0)


def test_a_rare_label_has_a_row_on_each_side(split):
    names = ["common"] * 300 + [f"rare {i // 2}" for i in range(20)] + ["single"]
    train, held = split([{"text": f"about {i}", "label": name} for i, name in enumerate(names)])
    assert {row["label"] for row in train} == set(names)
    assert Counter(row["label"] for row in held) == {"common": 54} | {f"rare {i}": 1 for i in range(10)}


@pytest.mark.slow
def test_copies_of_random_labels_do_not_pass_for_learning(train):
    draw = random.Random(0)
    rows = [{"text": f"{draw.random():.4f}", "label": draw.choice("ab")} for _ in range(40)] * 5
    run = train(data__train=rows, data__valid="auto", train__steps=40, train__batch_size=16, train__learning_rate=5e-3)
    result = json.loads((run / "run.json").read_text())["result"]
    assert result["metrics"]["loss"] < 0.4
    assert all(measure["change"] != "better" for measure in result["measures"].values())
    low, high = result["measures"]["accuracy"]["after_interval"]
    assert high - low > 0.4  # As for 8 rows, and not for 40.


def test_validation_leaves_out_what_training_has_and_says_so(train, tmp_path):
    rows = samples.chats(20)
    overlapping, clean = (samples.write_rows(tmp_path / f"from-{n}.jsonl", rows[n:]) for n in (11, 14))
    run, other = (train(data__train=rows[:14], data__valid=file, train__steps=2) for file in (overlapping, clean))
    result, expected = (json.loads((folder / "run.json").read_text())["result"] for folder in (run, other))
    assert result["measures"] == expected["measures"]
    assert "leaves out 3 rows" in result["warnings"][-1]
    assert macft.load(run).evaluate(overlapping) == macft.load(run).evaluate()


def test_validation_on_the_training_rows_is_never_called_better(train, chats):
    result = json.loads((train(data__valid=chats) / "run.json").read_text())["result"]
    assert result["measures"]["loss"]["change"] == "not held out"
    assert "memorised" in result["warnings"][-1]


@pytest.mark.slow
def test_a_label_with_no_validation_row_has_no_f1(train):
    rows = samples.labelled()
    valid = [row | {"text": f"{row['text']}!"} for row in rows if row["label"] != "sky"]
    run = train(data__train=rows, data__valid=valid, train__steps=1, report=True)
    by_label = {row["label"]: row for row in macft.load(run).evaluate()["per_label"]}
    assert by_label["sky"]["f1"] is by_label["sky"]["recall"] is None
    assert by_label["sea"]["f1"] is not None
    assert "–" in runs.macft_cli("eval", run).out
    assert "–" in (run / "report.html").read_text()
