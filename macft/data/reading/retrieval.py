"""Recognises and reads rows for search: a query, the passages that answer it, and any that do not."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching, plain_name
from macft.data.reading.labels import as_flag, as_number
from macft.data.reading.passage_cells import FLAG_NAMES, read_passages
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text, columns_of, is_filled, is_missing
from macft.errors import MacftError, listing
from macft.recipe import Data

_QUERY = ("query", "anchor", "question")
# pandas numbers the columns that have the same name, as in `negative.1`.
_COLUMN_ENDING = r"([_.]?\d+|_(passage|doc|document|text|context|ctx)s?)?"
_POSITIVE_COLUMN = re.compile(rf"(pos|positives?){_COLUMN_ENDING}")
_NEGATIVE_COLUMN = re.compile(rf"(hard_)?(neg|negatives?){_COLUMN_ENDING}")

# Once the recipe names the task, these columns serve too. An earlier group of names wins over a later one.
_OTHER_QUERIES = (
    ("sentence1", "sentence_1", "question1", "text1", "premise"),
    names.QUESTION,
    ("text", "title"),
)
_OTHER_POSITIVES = (
    ("passage", "passages", "document", "documents", "context", "paragraph"),
    ("sentence2", "sentence_2", "question2", "text2", "text_pair", "hypothesis"),
    names.COMPLETION,
    ("text", "sentence", "content", "body"),
)
_RELEVANCE = (*FLAG_NAMES, "score")

# An id or a number is one word with a digit in it.
_ID = re.compile(r"(?=.*\d)[\w.:#/+-]{1,64}", re.ASCII)
_PRINTED_NUMBERS = re.compile(r"\[[\d\s,.+-]+\]")
_CELLS_EXAMINED = 200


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
        positives = []
        negatives = []
        for column in self.positives:
            for passage in read_passages(row.cell(column)):
                if passage.is_marked_wrong:
                    negatives.append(passage.text)
                else:
                    positives.append(passage.text)
        for column in self.negatives:
            negatives += [passage.text for passage in read_passages(row.cell(column))]

        if not query:
            raise SkipRow("the query is empty")
        if not positives:
            raise SkipRow("it has no passage that answers the query")
        if self.relevance and not _is_relevant(row, self.relevance):
            return RetrievalTexts(query, [], positives + negatives)
        return RetrievalTexts(query, positives, negatives)


def positive_columns(columns: Sequence[str]) -> list[str]:
    """Returns the columns whose names say that they hold the passages that answer a query."""
    return _fully_matching(columns, _POSITIVE_COLUMN)


def has_retrieval_columns(sample: Sequence[Row]) -> bool:
    """Tells whether the rows plainly hold queries and positives. A `positive` column of numbers is a label."""
    columns = columns_of(sample)
    if not matching(columns, _QUERY):
        return False
    cells = []
    for column in positive_columns(columns):
        cells += _filled_cells(sample, column)
    text_count = sum(as_number(cell) is None for cell in cells)
    return text_count > len(cells) / 2


def retrieval_columns(sample: Sequence[Row], settings: Data) -> RetrievalColumns:
    """Finds the columns, or refuses. `data.text_column` names the query's, and `data.pair_column` the positive's."""
    query, positives = _query_and_positives(sample, settings)
    other_columns = _without(columns_of(sample), [query, *positives])
    negatives = _fully_matching(other_columns, _NEGATIVE_COLUMN)
    if settings.pair_column == "auto":
        _refuse_ids(sample, positives + negatives)
    relevance = _relevance_column(sample, positives, other_columns, settings)
    return RetrievalColumns(query, positives, negatives, relevance)


def _query_and_positives(sample: Sequence[Row], settings: Data) -> tuple[str, list[str]]:
    columns = columns_of(sample)
    positives = positive_columns(columns)
    if settings.pair_column != "auto":
        positives = [str(find_column(columns, (), "pair_column", settings.pair_column))]

    candidates = _without(columns, positives)
    query = find_column(candidates, _QUERY, "text_column", settings.text_column)
    if not query:
        query = _first_usual(candidates, _OTHER_QUERIES, "text_column")
    if query and not positives:
        positive = _first_usual(_without(columns, [query]), _OTHER_POSITIVES, "pair_column")
        if positive:
            positives = [positive]

    if not query or not positives:
        raise MacftError(
            f"Cannot tell the queries from their passages in {sample[0].file}, whose columns are "
            f"{listing(columns, 30)}. Name them query and positive, or set data.text_column and data.pair_column."
        )
    return query, positives


def _relevance_column(
    sample: Sequence[Row], positives: list[str], other_columns: list[str], settings: Data
) -> str | None:
    """Returns the column that marks each row's passage as an answer or not, if there is one."""
    if not isinstance(settings.label_column, str):
        return None
    if settings.label_column != "auto" or not positive_columns(positives):
        return find_column(other_columns, _RELEVANCE, "label_column", settings.label_column)

    # A passage that is called positive is one, whatever score a miner has left beside it. But 0 and 1 are no scores.
    for column in matching(other_columns, FLAG_NAMES):
        flags = set(map(as_flag, _filled_cells(sample, column)))
        if flags == {False, True} and settings.pair_column == "auto":
            raise MacftError(
                f"The column {column} has 0 beside some passages in {positives[0]}. If those do not answer their "
                f"queries, set data.label_column={column}, and the task. If they do, set "
                f"data.pair_column={positives[0]}."
            )
    return None


def _refuse_ids(sample: Sequence[Row], columns: list[str]) -> None:
    """Refuses a column of passages' ids, flags or scores, which would be trained on as if they were passages."""
    for column in columns:
        texts = []
        for cell in _filled_cells(sample, column)[:_CELLS_EXAMINED]:
            with suppress(SkipRow, BadRow):  # Reading the row reports it, with its line.
                texts += [passage.text for passage in read_passages(cell)]
        if texts and all(map(_looks_like_ids, texts)):
            raise MacftError(
                f"The column {column} holds ids or numbers, such as {texts[0][:20]}, and not passages. Put each "
                "passage's text in their place. To train on them as they are, name the positives' column with "
                "data.pair_column."
            )


def _looks_like_ids(text: str) -> bool:
    return bool(_ID.fullmatch(text) or _PRINTED_NUMBERS.fullmatch(text))


def _filled_cells(sample: Sequence[Row], column: str) -> list[object]:
    cells = (row.fields.get(column) for row in sample)
    return list(filter(is_filled, cells))


def _without(columns: Sequence[str], taken: Sequence[str]) -> list[str]:
    return [column for column in columns if column not in taken]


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
