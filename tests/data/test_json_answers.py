"""Several columns as one answer."""

from pathlib import Path

import pytest

import macft
from tests.support.runs import essence

COLUMNS = {"data__completion_column": ["item", "price"]}
AS_OBJECTS = [
    {"prompt": "Read: tea, 2.50", "completion": {"item": "Thé", "price": "2.50"}},
    {"prompt": "Read: salt", "completion": {"item": "Salt", "price": None}},
]


@pytest.mark.parametrize("separator", [",", ";"])
def test_listed_columns_are_trained_as_a_json_object(separator, look):
    lines = [["Price", "prompt", "ITEM"], ["2.50", '"Read: tea, 2.50"', "Thé"], ["", "Read: salt", "Salt"]]
    Path("tags.csv").write_text("".join(separator.join(cells) + "\n" for cells in lines), "utf-8")
    assert essence(look("tags.csv", **COLUMNS))[2] == essence(look(AS_OBJECTS))[2]


def test_a_listed_column_that_is_missing_is_named(look):
    with pytest.raises(macft.MacftError, match=r"line 1: .*no column price.*Did you mean prices"):
        look([{"prompt": "Read.", "item": "Tea", "prices": "2"}], **COLUMNS)


def test_a_run_evaluates_rows_with_those_columns(train):
    rows = [{"prompt": f"Read {number}.", "item": "Tea", "price": number} for number in range(8)]
    as_objects = [{"prompt": row["prompt"], "item + price": {"item": "Tea", "price": row["price"]}} for row in rows]
    with macft.load(train(data__train=rows, train__steps=1, **COLUMNS)) as model:
        assert model.evaluate(rows)["loss"] == model.evaluate(as_objects)["loss"]
