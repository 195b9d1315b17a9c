"""Joins the rows of a table that has one word in each, with its tag and its sentence's number, into sentences."""

from collections.abc import Iterator
from itertools import chain

from macft.data.reading import columns as names
from macft.data.reading.columns import matching
from macft.data.reading.rows import Row, is_missing
from macft.json_types import JsonObject

_SENTENCE_NUMBERS = ("sentence_#", "sentence#", "sentence_id", "sentence_idx", "sentence_no", "sentence_number",
                     "sent_id", "sent_idx")  # fmt: skip


def joined_into_sentences(rows: Iterator[Row]) -> Iterator[Row]:
    """Yields the rows of any other table as they are."""
    first = next(rows, None)
    if first is None:
        return
    rows = chain([first], rows)
    numbers = matching(first.fields, _SENTENCE_NUMBERS)
    words = matching(first.fields, names.WORDS)
    if numbers and words and _is_one_word(first.fields[words[0]]):
        rows = _sentences(rows, numbers[0])
    yield from rows


def _is_one_word(cell: object) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    is_printed_list = cell.startswith("[") and cell.endswith("]")
    return len(cell.split()) == 1 and not is_printed_list


def _sentences(rows: Iterator[Row], number_column: str) -> Iterator[Row]:
    """A sentence's number may stand in its first row only."""
    words: list[Row] = []
    for row in rows:
        number = row.fields.get(number_column)
        if words and not is_missing(number) and number != words[0].fields.get(number_column):
            yield _as_one_row(words, number_column)
            words = []
        words.append(row)
    yield _as_one_row(words, number_column)


def _as_one_row(words: list[Row], number_column: str) -> Row:
    first = words[0]
    fields: JsonObject = {column: [word.fields.get(column) for word in words] for column in first.fields}
    fields[number_column] = first.fields.get(number_column)
    return Row(first.file, first.line, fields, used={number_column})
