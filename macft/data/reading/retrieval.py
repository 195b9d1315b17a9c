"""Recognises and reads rows for search: a query, the passages that answer it, and any that do not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching, plain_name
from macft.data.reading.labels import as_flag, as_number, read_label
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text, columns_of, is_filled, is_missing, parse_cell
from macft.errors import MacftError, listing
from macft.recipe import Data

_QUERY = ("query", "anchor", "question")
_POSITIVE_COLUMN = re.compile(r"(pos|positives?)(_?\d+|_(passage|doc|document|text|context|ctx)s?)?")
_NEGATIVE_COLUMN = re.compile(r"(hard_)?(neg|negatives?)(_?\d+|_(passage|doc|document|text|context|ctx)s?)?")
# Once the recipe names the task, these columns serve too. An earlier group of names wins over a later one.
_OTHER_QUERIES = (("sentence1", "sentence_1", "question1", "text1", "premise"), names.QUESTION, ("text", "title"))
_OTHER_POSITIVES = (
    ("passage", "passages", "document", "documents", "context", "paragraph"),
    ("sentence2", "sentence_2", "question2", "text2", "text_pair", "hypothesis"),
    names.COMPLETION,
    ("text", "sentence", "content", "body"),
)
_RELEVANCE = ("label", "labels", "relevant", "is_relevant", "relevance", "score", "is_duplicate")
_PASSAGE_KEYS = ("text", "passage", "content", "contents")
_PRINTED_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*['"]\w+['"]\s*:.*\}\s*\]?\s*""", re.DOTALL)
_PRINTED_TEXTS = re.compile(r"""\s*\[\s*(['"].*['"]\s*)?\]\s*""", re.DOTALL)


class RetrievalTexts(NamedTuple):
    """What one row says of a query."""

    query: str
    positives: list[str]
    negatives: list[str]


@dataclass(frozen=True)
class RetrievalColumns:
    """The columns that a search model is trained on."""

    query: str
    positives: list[str]
    negatives: list[str]
    relevance: str | None = None
    """A column of 0 and 1, which says whether the row's passage answers its query."""

    @property
    def description(self) -> str:
        description = f"queries in {self.query}, their passages in {listing(self.positives, 3)}"
        if self.negatives:
            description += f", negatives in {listing(self.negatives, 3)}"
        if self.relevance:
            description += f", marked as answers or not by {self.relevance}"
        return description

    def read(self, row: Row) -> RetrievalTexts:
        """Returns a row's texts, without their outer spaces. Only a row that is marked 0 has no positive."""
        query = as_text(row.cell(self.query), "query").strip()
        positives = [passage for column in self.positives for passage in _passages(row.cell(column))]
        negatives = [passage for column in self.negatives for passage in _passages(row.cell(column))]
        if not query:
            raise SkipRow("the query is empty")
        if not positives:
            raise SkipRow("it has no passage that answers the query")
        if self.relevance and not _is_relevant(row, self.relevance):
            return RetrievalTexts(query, [], positives + negatives)
        return RetrievalTexts(query, positives, negatives)


def has_retrieval_columns(sample: Sequence[Row]) -> bool:
    """Tells whether the rows plainly hold queries and positives. A `positive` column of numbers is a label."""
    columns = columns_of(sample)
    if not matching(columns, _QUERY):
        return False
    positive_columns = _fully_matching(columns, _POSITIVE_COLUMN)
    cells = [row.fields.get(column) for row in sample for column in positive_columns]
    filled_cells = [cell for cell in cells if is_filled(cell)]
    text_count = sum(as_number(cell) is None for cell in filled_cells)
    return text_count > len(filled_cells) / 2


def retrieval_columns(sample: Sequence[Row], settings: Data) -> RetrievalColumns:
    """Finds the columns, or refuses. `data.text_column` names the query's, and `data.pair_column` the positive's."""
    columns = columns_of(sample)
    negatives = _fully_matching(columns, _NEGATIVE_COLUMN)
    positives = _fully_matching(columns, _POSITIVE_COLUMN)
    if settings.pair_column != "auto":
        positives = [str(find_column(columns, (), "pair_column", settings.pair_column))]

    others = [column for column in columns if column not in positives]
    query = find_column(others, _QUERY, "text_column", settings.text_column)
    query = query or _first_usual(others, _OTHER_QUERIES, "text_column")
    if not positives:
        positive = _first_usual([column for column in others if column != query], _OTHER_POSITIVES, "pair_column")
        positives = [positive] if positive else []
    if not query or not positives:
        raise MacftError(
            f"Cannot tell the queries from their passages in {sample[0].file}, whose columns are "
            f"{listing(columns, 30)}. Name them query and positive, or set data.text_column and data.pair_column."
        )

    negatives = [column for column in negatives if column not in (query, *positives)]
    # A passage that is called positive is one, whatever score a miner has left beside it.
    relevance = None
    is_called_positive = bool(_fully_matching(positives, _POSITIVE_COLUMN))
    if isinstance(settings.label_column, str) and (settings.label_column != "auto" or not is_called_positive):
        others = [column for column in columns if column not in (query, *positives)]
        relevance = find_column(others, _RELEVANCE, "label_column", settings.label_column)
    return RetrievalColumns(query, positives, negatives, relevance)


def _fully_matching(columns: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    return [column for column in columns if pattern.fullmatch(plain_name(column))]


def _first_usual(columns: Sequence[str], name_groups: Sequence[Sequence[str]], key: str) -> str | None:
    for usual_names in name_groups:
        column = find_column(columns, usual_names, key)
        if column:
            return column
    return None


def _is_relevant(row: Row, column: str) -> bool:
    cell = row.cell(column)
    if is_missing(cell):
        raise SkipRow(f"its {column} is empty")
    flag = as_flag(cell)
    if flag is None:
        raise BadRow(
            f"the column {column} holds {str(cell)[:40]!r}, and a passage either answers a query (1) or does not (0). "
            "Keep only the rows whose passage does, without that column. To learn the numbers, set task=regress"
        )
    return flag


def _passages(cell: object) -> list[str]:
    """Returns the passages in a cell: a text, an object with a text, or a list of those, which may be printed."""
    if isinstance(cell, str) and _PRINTED_TEXTS.fullmatch(cell):
        cell = read_label(cell)
    elif isinstance(cell, str) and _PRINTED_OBJECTS.fullmatch(cell):
        cell = _printed_passages(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    passages = [_passage_text(item).strip() for item in items]
    return [passage for passage in passages if passage]


def _printed_passages(text: str) -> object:
    """Parses objects that a table holds as text. A passage that is itself JSON, with no text in it, stays as it is."""
    try:
        parsed = parse_cell(text, "passages")
    except SkipRow:
        return text
    items = parsed if isinstance(parsed, list) else [parsed]
    if all(isinstance(item, dict) and matching(item, _PASSAGE_KEYS) for item in items):
        return parsed
    return text


def _passage_text(item: object) -> str:
    """Returns a passage's text. An object's title goes before it, as in the BEIR benchmark."""
    if not isinstance(item, dict):
        return as_text(item, "passage")
    text_keys = matching(item, _PASSAGE_KEYS)
    if not text_keys:
        raise BadRow(f"a passage has the keys {listing(item)}, and none of them is text")
    parts = [as_text(item[key], "passage") for key in [*matching(item, ["title"]), text_keys[0]]]
    return " ".join(filter(None, parts))
