"""Reads the rows that `embed` and `rerank` share, and works out which passages answer which queries."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import xxhash

from macft.data.examples import Examples
from macft.data.reading.by_file import ByFile
from macft.data.reading.retrieval import RetrievalTexts, retrieval_columns
from macft.data.reading.rows import Row
from macft.errors import counted
from macft.notices import notice
from macft.tasks.common.row_reader import OpenedRows, RowReader

# The values of `Examples.relevance`.
POSITIVE = 1
NEGATIVE = 0
QUERY_ALONE = -1


@dataclass(frozen=True, slots=True)
class RetrievalRow:
    """A query with at least one passage that answers it. None of its negatives answers it, by any row of the data."""

    number: int
    """The row's number in the `RowReader`."""
    query: str
    positives: list[str]
    negatives: list[str]

    @property
    def passages(self) -> list[str]:
        """The positives, and then the negatives."""
        return self.positives + self.negatives


class Answers:
    """The passages that are known to answer each query. Texts are told apart by their `text_key`."""

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        """`pairs` are the keys of a query and of a passage that answers it."""
        self._partners: dict[int, set[int]] = {}
        for query, passage in pairs:
            # Where queries are passages too, as paraphrases are, a text answers itself and a pair holds both ways.
            self._partners.setdefault(query, {query}).add(passage)
            self._partners.setdefault(passage, {passage}).add(query)

    @staticmethod
    def of_rows(rows: Iterable[RetrievalRow]) -> "Answers":
        return Answers((text_key(row.query), text_key(passage)) for row in rows for passage in row.positives)

    @staticmethod
    def of_examples(splits: Iterable[Examples]) -> "Answers":
        keys = [split.text_keys[split.relevance == POSITIVE] for split in splits if split.text_keys is not None]
        return Answers(np.concatenate(keys).tolist())

    def to(self, query: int) -> set[int]:
        """Returns the keys of the passages that must never be this query's negatives."""
        return self._partners.get(query, {query})


def text_key(text: str) -> int:
    """Returns a positive int64 that is equal for texts that differ only in letter case, spacing or Unicode form."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return (xxhash.xxh3_64_intdigest(plain.encode()) >> 1) or 1


def keys_of_queries(examples: Examples) -> np.ndarray:
    """Returns (examples,): the key of the query that each example is, or that it is a passage for."""
    assert examples.text_keys is not None
    return examples.text_keys[:, 0]


def keys_of_passages(examples: Examples) -> np.ndarray:
    """Returns (examples,): the key of each example's passage, which is 0 for a query alone."""
    assert examples.text_keys is not None
    return examples.text_keys[:, 1]


def read_retrieval_splits(reader: RowReader, sources: Sequence[OpenedRows]) -> list[list[RetrievalRow]]:
    """Reads every split as text. A negative that answers its query in any row of any split is left out."""
    splits = []
    for source in sources:
        rows = _read_split(reader, source)
        splits.append(_with_lone_negatives_joined(reader, rows))
    _leave_out_false_negatives(splits)
    return splits


def _leave_out_false_negatives(splits: list[list[RetrievalRow]]) -> None:
    """Replaces each row with one that has only those negatives which no row gives as its query's positive."""
    answers = Answers.of_rows(chain.from_iterable(splits))
    false_negatives = 0
    for split in splits:
        for index, row in enumerate(split):
            answering = answers.to(text_key(row.query))
            negatives = [passage for passage in row.negatives if text_key(passage) not in answering]
            false_negatives += len(row.negatives) - len(negatives)
            split[index] = replace(row, negatives=negatives)
    if false_negatives:
        notice(f"Left out {counted(false_negatives, 'negative')} that the data also gives as the query's positive.")


def _read_split(reader: RowReader, source: OpenedRows) -> list[RetrievalRow]:
    columns_for = ByFile(source.sample, reader.settings, retrieval_columns)

    def parse_row(row: Row) -> tuple[RetrievalTexts, int]:
        columns = columns_for(row)
        texts = columns.read(row)
        reader.shapes[columns.description] += 1
        return texts, len(texts.query)

    # Many rows may have one passage, and then share one string.
    interned: dict[str, str] = {}
    rows = []
    for group in reader.in_groups(source.rows, parse_row):
        for number, texts in group:
            positives = [interned.setdefault(passage, passage) for passage in dict.fromkeys(texts.positives)]
            negatives = [interned.setdefault(passage, passage) for passage in texts.negatives]
            rows.append(RetrievalRow(number, texts.query, positives, negatives))
    return rows


def _with_lone_negatives_joined(reader: RowReader, rows: list[RetrievalRow]) -> list[RetrievalRow]:
    """Moves the passage of each row that is marked 0 to the first row that answers its query."""
    answered_rows = [row for row in rows if row.positives]
    if len(answered_rows) == len(rows):
        return rows
    first_row_of_query = {text_key(row.query): row for row in reversed(answered_rows)}
    for row in rows:
        if row.positives:
            continue
        answered_row = first_row_of_query.get(text_key(row.query))
        if answered_row:
            answered_row.negatives.extend(row.negatives)
        else:
            reader.skip(row.number, "no row has a passage that answers its query")
    return answered_rows
