"""Headers, error values and odd labels in tables, and one result for each row of a file."""

import csv
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import macft
from macft.inference.data_files.texts import read_texts
from macft.recipe import Data
from tests.support import runs, samples
from tests.support.runs import essence

ROWS = [["The room was clean", "good"], ["The lift was broken", "bad"], ["A fine view", "good"], ["Too loud", "bad"]]
CLEAN = [{"text": text, "label": label} for text, label in ROWS]


@pytest.fixture(params=["csv", "tsv", "xlsx"])
def table(request, tmp_path):
    def write(rows):
        path = tmp_path / f"table.{request.param}"
        if request.param == "xlsx":
            book = openpyxl.Workbook()
            for row in rows:
                book.active.append(row)
            book.save(path)
        else:
            with path.open("w", newline="") as file:
                csv.writer(file, delimiter="," if request.param == "csv" else "\t").writerows(rows)
        return path

    return write


def test_a_table_with_no_header(table, look):
    with pytest.raises(macft.MacftError, match=r"data\.header=0"):
        look(table(ROWS))
    with pytest.raises(macft.MacftError, match=r"data\.header=0"):
        look(table(ROWS), data__text_column=1, data__label_column=2)
    assert essence(look(table(ROWS), data__header=0, data__text_column=1, data__label_column=2)) == essence(look(CLEAN))


@pytest.mark.parametrize("order", [1, -1], ids=["names first", "names last"])
def test_a_table_with_two_header_rows(order, table, look):
    header = [["text", "label"], ["Open-ended response", "Response"]][::order]
    assert essence(look(table([["A survey"], [], *header, *ROWS]), data__header=2)) == essence(look(CLEAN))


def test_a_label_that_occurs_once_is_pointed_out(table, look, capsys):
    summary = look(table([["text", "label"], ["Open-ended response", "Response"], *ROWS * 2, ["Nice", "godo"]]))
    assert [(entry["label"], entry["line"]) for entry in summary["rare_labels"]] == [("Response", 2), ("godo", 11)]
    assert "data.header=2" in capsys.readouterr().err
    assert look(CLEAN[:2])["rare_labels"] == []


def test_error_values_are_missing_and_na_is_a_label(table, look):
    broken = [["#REF!", "good"], ["Fine", "#N/A"], ["Fine", "#DIV/0!"], ["#WERT!", "bad"]]
    summary = look(table([["text", "label"], *ROWS, *broken, ["#1 hotel", "N/A"]]))
    assert [entry["line"] for entry in summary["skipped"]] == [6, 7, 8, 9]
    assert essence(summary) == essence(look([*CLEAN, {"text": "#1 hotel", "label": "N/A"}]))


def test_brackets_make_a_list_only_beside_lists(table, look):
    def read(*labels):
        return essence(look(table([["text", "label"], *(["It broke", label] for label in labels)])))[:2]

    assert read("[Bug]", "[Feature]", "[Bug] minor") == ("classify", ["[Bug]", "[Bug] minor", "[Feature]"])
    assert read("[Bug]", "[Bug, Feature]") == read("['Bug']", "['Feature']") == ("multilabel", ["Bug", "Feature"])
    assert read("{'Bug', 'Feature'}", "('Bug',)") == read("{Bug}", "{Bug,Feature}") == read("[Bug]", "[Bug, Feature]")
    assert read("[Bug]", "[Help, please]") == ("classify", ["[Bug]", "[Help, please]"])


@pytest.mark.slow
def test_predict_and_embed_give_one_result_for_each_row(table, train, tmp_path):
    run = train(data__train=samples.write_rows(tmp_path / "rows.jsonl", samples.labelled()))
    path = table([["id", "text"], [1, "ocean"], [2, ""], [], ["id", "text"], [4, "#N/A"], [5, "moon"]])
    with macft.load(run) as model:
        predictions = model.predict(path)
        vectors = model.embed(path)
        assert [row["label"] is None for row in predictions] == [False, True, False, True, False]
        assert predictions[::2] == model.predict(["ocean", "text", "moon"])
        assert np.isnan(vectors[1::2]).all()
        assert np.array_equal(vectors[::2], model.embed(["ocean", "text", "moon"]))
        assert [row["label"] is None for row in model.predict(table([["text"], ["text"], ["label"]]))] == [False] * 2
    assert runs.macft_cli("predict", run, table([["id", "text"], [1, ""]]), "--out", "out.csv").status == 0
    assert Path("out.csv").read_text(encoding="utf-8-sig").replace('"', "").splitlines()[1:] == [",,,,,,1"]


def test_escape_codes_are_shown_as_text(llama, tmp_path):
    code = "\x1b]0;title\x07\x1b[2J\x9b31m"
    rows = [{"text": f"A {code}", "label": code * (number % 2) + "x", code: 1.5} for number in range(4)]
    for data in (rows, [{"prompt": code, "completion": code}]):
        path = samples.write_rows(tmp_path / "rows.jsonl", data)
        outcome = runs.macft_cli("data", f"model={llama}", f"data.train={path}")
        assert "\\x1b[2J" in outcome.out
        assert not set("\x1b\x07\x9b") & set(outcome.out + outcome.err)


def test_a_merged_cell_above_the_names_is_a_header_row(table, look):
    assert essence(look(table([["Survey", ""], ["text", "label"], *ROWS]), data__header=2)) == essence(look(CLEAN))


def test_with_no_header_two_possible_separators_are_named(look):
    with pytest.raises(macft.MacftError, match=r"separated by \| or by ,"):
        look("rows.csv", "good,a|b\nbad,a|c\n", data__header=0, data__text_column=1, data__label_column=2)


def test_a_header_that_fits_two_separators_is_not_guessed(look):
    with pytest.raises(macft.MacftError, match=r"separated by , or by ;"):
        look("rows.csv", "text,id;label\ngood,1;a\nbad,2;b\n")


def test_an_error_value_does_not_mean_that_no_label_applies(table, look):
    summary = look(table([["text", "sea", "sky"], ["A", 1, 0], ["B", "#N/A", 1], ["C", 0, 1], ["D", 0, 0]]))
    assert [entry["line"] for entry in summary["skipped"]] == [3]
    assert summary["rows"]["train"] == 3


def test_a_familiar_word_among_bare_texts_is_a_text(table, capsys):
    texts = ["very nice", "review", "question", "last"]
    assert read_texts(table([["Customer feedback"], *zip(texts)]), Data(train="")).texts == texts
    assert "line 1 is taken as the header" in capsys.readouterr().err
    assert read_texts(table([["Customer feedback"], [], ["text"], *zip(texts)]), Data(train="")).texts == texts
