"""Numbers and pairs of texts, as people save them."""

import json

import pytest

from macft import MacftError
from macft.data.reading.numbers import parse_number

TEXTS = ["the sea is wide", "a red sky", "tea and bread", "fair winds to you"]


def scored(values, column="label"):
    return [{"text": text, column: value} for text, value in zip(TEXTS, values)]


def labels_of(summary):
    return [example["labels"] for example in summary["examples"]]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (" 4,5 ", 4.5),
        ("−0.25", -0.25),
        (".5", 0.5),
        ("0,125", 0.125),
        ("1.250,5 €", 1250.5),
        ("-$1,250.50", -1250.5),
        ("1\u00a0250,5", 1250.5),
        ("1'250.5", 1250.5),
        ("12,34,567", 1234567),
        ("1,5E-03", 0.0015),
        ("4.5%", 0.045),
        ("٤.٥", 4.5),
        ("TRUE", 1),
    ],
)
def test_a_number_is_read_as_it_was_meant(cell, value):
    assert parse_number(cell).value == value


@pytest.mark.parametrize("cell", ["4/5", "1.2.3", "1,2,3", "4 5", "1_0", "inf", "four", "3-4", "(5)", "."])
def test_what_is_no_plain_number_is_not_guessed_at(cell):
    assert parse_number(cell) is None


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,250", "0,5"], ["1.25", "0.5"]),
        (["1,250", "2,000.5"], ["1250", "2000.5"]),
        (["1.250", "2.000,5"], ["1250", "2000.5"]),
        (["1.250", "4"], ["1.25", "4"]),
        (["1.250", "980", "0.5"], ["1.25", "980", "0.5"]),
    ],
)
def test_the_files_other_numbers_settle_a_mark_before_three_digits(cells, values, look):
    assert labels_of(look(scored(cells), task="regress")) == [[value] for value in values]


@pytest.mark.parametrize("cells", [["980", "1,250"], ["980", "1.250"], ["4,5", "3.125"]])
def test_a_mark_that_nothing_settles_is_refused_with_its_line(cells, look):
    with pytest.raises(MacftError, match="line 2: its number may be"):
        look(scored(cells), task="regress")


def test_a_number_that_may_have_lost_its_percent_sign_is_refused_with_its_line(look):
    assert labels_of(look(scored(["45%", "0", "0.5"]), task="regress")) == [["0.45"], ["0"], ["0.5"]]
    with pytest.raises(MacftError, match="line 2: its number has no % sign"):
        look(scored(["45%", "45"]), task="regress")


@pytest.mark.parametrize("column", ["label", "Score", "rating"])
def test_fractions_are_scores_and_whole_numbers_are_classes(column, look):
    summary = look("a.csv", f"text;{column}\nsea;1,5\nsky;4,5\ntea;\nfog;n/a\nsun;4\n")
    assert (summary["task"], summary["labels"]) == ("regress", [column])
    assert labels_of(summary) == [["1.5"], ["4.5"], ["4"]]
    assert [entry["line"] for entry in summary["skipped"]] == [4, 5]
    assert look(scored([1, 5, 3, 1], column))["task"] == "classify"
    assert look(scored([1, 5, 3, 1], column), task="regress")["task"] == "regress"


def test_ids_that_commas_join_in_any_order_are_not_taken_for_decimals(look):
    cells = ["3,1", "1", "1,2", "2"]
    with pytest.raises(MacftError, match=r"task=regress.*task=multilabel if a comma joins"):
        look(scored(cells))
    assert look(scored(cells, "score"))["task"] == "regress"
    assert look(scored(["3,1", "1", "2,2", "2"]))["task"] == "regress"


def test_prices_are_scores_and_a_row_of_totals_is_none(look):
    summary = look("a.csv", 'text,label\nTotal,$1.50\nsky,"$1,200.25"\ntea,$3.00\nTotal:,"$1,204.75"\n')
    assert labels_of(summary) == [["1.5"], ["1200.25"], ["3"]]
    assert [entry["line"] for entry in summary["skipped"]] == [5]


def test_several_targets_may_be_columns_a_list_or_an_object(look):
    numbers = [[1.5, -2], [2.5, None], [3, 4], [0, 1]]
    columns = [{"id": index, "text": TEXTS[index], "V": v, "A": a} for index, (v, a) in enumerate(numbers)]
    objects = [dict(zip("VA", row)) for row in numbers]
    expected = [["V=1.5", "A=-2"], ["V=2.5"], ["V=3", "A=4"], ["V=0", "A=1"]]
    assert labels_of(look(columns, task="regress")) == expected
    assert labels_of(look(columns, data__label_column="V,A")) == expected
    assert labels_of(look(scored(objects))) == expected
    assert labels_of(look(scored(map(json.dumps, objects)))) == expected
    for lists in (numbers, map(str, numbers)):
        assert labels_of(look(scored(lists), task="regress", data__labels="V,A")) == expected
    assert labels_of(look(columns, task="regress", data__labels="A,V"))[0] == ["A=-2", "V=1.5"]


@pytest.mark.parametrize(
    ("rows", "changes", "phrase"),
    [
        (scored([1.5, 2, "good", 3]), {}, "line 3: the column label should hold a number"),
        (scored([1.5, 2, 1e300, 3]), {}, "beyond the limit"),
        (scored([[1.5, 2], [1, 2, 3]]), {}, "line 2: it has 3 numbers"),
        (scored([1.5] * 4), {}, "the same number"),
        (scored("abab", "kind"), {"task": "regress"}, "No column"),
        (scored([[0.1, 0.9], [0.8, 0.2]]), {"task": "multilabel"}, "task=regress"),
        ([{"text": f"no. {number}", "score": number} for number in range(30)], {}, "task=regress"),
        ([{"text": f"no. {number}", "score": 1.5} for number in range(1200)], {"task": "classify"}, "two labels"),
        ([{"premise": text, "hypothesis": "so"} for text in TEXTS], {}, "data.label_column"),
        (scored("abab"), {"data__pair_column": "text", "data__text_column": "text"}, "two columns"),
    ],
)
def test_unclear_rows_are_refused_with_the_way_out(rows, changes, phrase, look):
    with pytest.raises(MacftError, match=phrase):
        look(rows, **changes)


@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        ("Sentence1", "Sentence2", {}),
        ("premise", "hypothesis", {}),
        ("review", "reply", {"data__pair_column": "reply"}),
        ("a", "b", {"data__text_column": "a", "data__pair_column": "b"}),
    ],
)
def test_both_texts_of_a_pair_reach_the_model_in_their_order(first, second, changes, look):
    rows = [{second: " so", first: text, "label": label} for text, label in zip(TEXTS, "abab")]
    joined = look([{"text": f"{text} so", "label": label} for text, label in zip(TEXTS, "abab")])
    summary = look([*rows, rows[0] | {second: ""}], **changes)
    assert summary["examples"] == joined["examples"]
    assert [entry["reason"] for entry in summary["skipped"]] == ["the second text is empty"]


def test_pairs_and_single_texts_do_not_mix(look):
    pairs = [row | {"text_pair": "so"} for row in scored("abab")]
    with pytest.raises(MacftError, match="rows before it have pairs"):
        look(pairs, data__valid=scored("abab"))
