"""Rows for search as people have them, their validation split, and the metrics of a ranking."""

import csv

import numpy as np
import pytest

from macft.data.reading.passage_cells import CellPassage, read_passages
from macft.data.reading.rows import SkipRow
from macft.errors import MacftError
from macft.models.base import open_model
from macft.recipe import Data, Recipe
from macft.tasks.common.retrieval_rows import read_retrieval_splits, text_key
from macft.tasks.common.row_reader import RowReader
from macft.tasks.metrics.retrieval import Rankings, ranks_of_relevant
from macft.training.setup import open_data

EXPECTED = [("sea", ["waves"], ["sand", "rock"]), ("sky", ["stars"], [])]
LAYOUTS = {
    "numbered": [
        {"Anchor": "sea", "Positive": "waves ", "negative_1": "sand", "Negative 2": "rock"},
        {"Anchor": "sky", "Positive": "stars", "negative_1": None},
    ],
    "lists": [
        {"query": "sea", "pos": ["waves"], "neg": ["sand", "rock"]},
        {"query": "sky", "pos": ["stars"], "neg": []},
    ],
    "objects": [
        {
            "query": "sea",
            "positive_passages": [{"text": "waves"}],
            "negative_passages": [{"text": "sand"}, {"text": "rock"}],
        },
        {"query": "sky", "positive_passages": [{"title": "", "text": "stars"}], "negative_passages": []},
    ],
    "gaps in lists": [
        {"query": "sea", "positive": ["waves", None], "negative": ("sand", "rock")},
        {"query": "sky", "positive": ("stars",), "negative": [float("nan")]},
    ],
    "as pandas names them": [
        {"query": "sea", "positive": "waves", "negative": "sand", "negative.1": "rock"},
        {"query": "sky", "positive": "stars"},
    ],
    "marked objects": [
        {
            "query": "sea",
            "passages": [{"text": text, "is_selected": int(text == "waves")} for text in ("sand", "waves", "rock")],
        },
        {"query": "sky", "passages": [{"text": "stars", "label": 3}]},
    ],
    "labelled": [
        {"question": query, "passage": passage, "label": label}
        for query, passage, label in [("sea", "sand", 0), ("sea", "waves", 1), ("sea", "rock", 0), ("sky", "stars", 1)]
    ],
}


def read(model, parts, **settings):
    reader = RowReader(open_model(str(model)), Data(train="", **settings))
    (rows,) = read_retrieval_splits(reader, [reader.rows(parts)])
    return [(row.query, row.positives, row.negatives) for row in rows]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_in_memory_and_printed_in_a_table(layout, llama, tmp_path):
    rows = LAYOUTS[layout]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    assert read(llama, [rows]) == read(llama, [tmp_path / "rows.csv"]) == EXPECTED


def test_other_columns_can_be_named_and_graded_pairs_are_refused(llama):
    rows = [{"frage": "sea", "absatz": "[1] waves", "score": 3.5}]
    with pytest.raises(MacftError, match=r"data\.pair_column"):
        read(llama, [rows])
    with pytest.raises(MacftError, match="task=regress"):
        read(llama, [rows], text_column="frage", pair_column="absatz")
    del rows[0]["score"]
    assert read(llama, [rows], text_column="frage", pair_column="absatz") == [("sea", ["[1] waves"], [])]


@pytest.mark.parametrize("text", ['("a quotation")', "['open', 'and' never closed]", '{"id": 3}', "[citation needed]"])
def test_a_passage_that_only_resembles_a_list_stays_text(text):
    assert read_passages(text) == [CellPassage(text)]


def test_a_damaged_list_is_not_taken_for_one_passage():
    with pytest.raises(SkipRow, match="Excel"):
        read_passages(str(["a long passage"] * 3000)[:32_767])
    for text in ("[\u201cwaves\u201d, \u201csalt\u201d]", "['it's wet', 'salt']", '["waves"; "salt"]'):
        with pytest.raises(SkipRow, match="straight quotation marks"):
            read_passages(text)


@pytest.mark.parametrize(
    "passages",
    [{"pos": [7, 12]}, {"pos": "[7, 12]"}, {"positive": "doc_17"}, {"positive": "waves", "negative": ["D155", "D9"]}],
    ids=str,
)
def test_ids_are_not_taken_for_passages(passages, llama):
    rows = [{"query": "sea", **passages}]
    with pytest.raises(MacftError, match="ids or numbers"):
        read(llama, [rows])
    assert read(llama, [rows], pair_column=next(iter(passages)))


def test_a_positive_that_is_labelled_0_is_asked_about(llama):
    rows = [{"anchor": "sea", "positive": "waves", "label": 1}, {"anchor": "sea", "positive": "sand", "label": 0}]
    with pytest.raises(MacftError, match=r"data\.label_column=label"):
        read(llama, [rows])
    assert read(llama, [rows], label_column="label") == [("sea", ["waves"], ["sand"])]
    assert read(llama, [rows], pair_column="positive") == [("sea", ["waves"], []), ("sea", ["sand"], [])]


def split_keys(model, rows, valid="auto"):
    _, _, dataset = open_data(Recipe(model=model, data={"train": rows, "valid": valid}))
    return [[set(keys) - {0} for keys in split.text_keys.T.tolist()] for split in (dataset.train, dataset.valid)]


def test_validation_shares_no_query_and_no_passage_with_training(llama):
    rows = [{"query": f"question {number}", "positive": f"passage {number // 3}"} for number in range(90)]
    rows += [{"query": f"Question  {6 * pair}", "positive": f"passage {2 * pair + 1}"} for pair in range(15)]
    (train_queries, train_passages), (valid_queries, valid_passages) = split_keys(llama, rows)
    assert len(valid_passages) == 6
    assert not train_queries & valid_queries and not train_passages & valid_passages


def test_a_passage_with_very_many_queries_stays_in_training_as_a_class_would(llama):
    rows = [{"query": f"question {number}", "positive": f"entry {number % 3}"} for number in range(90)]
    (train_queries, train_passages), (valid_queries, _) = split_keys(llama, rows)
    assert len(train_passages) == 3 and len(valid_queries) == 18 and not train_queries & valid_queries


def test_a_validation_file_loses_only_the_queries_that_training_has(llama):
    rows = [{"query": f"question {number}", "positive": f"passage {number}"} for number in range(4)]
    valid = [rows[0] | {"positive": "another"}, rows[1] | {"query": "new"}]
    (_, train_passages), (valid_queries, valid_passages) = split_keys(llama, rows, valid)
    assert len(valid_queries) == 1 and valid_passages < train_passages


def test_a_validation_file_loses_a_pair_that_training_has_the_other_way_round(llama):
    rows = [{"query": f"question {number}", "positive": f"passage {number}"} for number in range(4)]
    valid = [{"query": "passage 0", "positive": "question 0"}, {"query": "passage 1", "positive": "question 2"}]
    _, (valid_queries, _) = split_keys(llama, rows, valid)
    assert valid_queries == {text_key("passage 1")}


def test_the_metrics_are_scikit_learns_and_a_tie_is_lost():
    from sklearn.metrics import ndcg_score

    random = np.random.default_rng(0)
    scores = random.standard_normal((30, 25))
    is_relevant = random.random(scores.shape) < 0.1
    is_relevant[:, 0] = True
    rankings = Rankings.from_ranks(np.arange(30), map(ranks_of_relevant, scores, is_relevant))
    in_order = np.take_along_axis(is_relevant, np.argsort(-scores), 1)
    assert rankings.metrics() == pytest.approx(
        {
            "ndcg": ndcg_score(is_relevant, scores, k=10),
            "mrr": np.mean(1 / (1 + in_order.argmax(1))),
            "recall_at_1": np.mean(in_order[:, 0] / in_order.sum(1)),
        }
    )
    assert ranks_of_relevant(np.zeros(5), np.arange(5) < 1).tolist() == [5]
    assert ranks_of_relevant(np.zeros(5), np.arange(5) < 2).tolist() == [4, 5]
