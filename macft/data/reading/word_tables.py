"""Joins the rows of a table that has one word in each, with its tag, into sentences."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise

from macft.data.reading import columns as names
from macft.data.reading.columns import matching
from macft.data.reading.rows import Row, is_filled, is_missing
from macft.data.reading.tag_schemes import mark_entities
from macft.json_types import JsonObject

SENTENCE_NUMBERS = ("sentence_#", "sentence#", "sentence_id", "sentence_idx", "sentence_no", "sentence_number",
                    "sent_id", "sent_idx")  # fmt: skip
"""The names of a column that says which sentence a word is in."""
# These may as well be for a single word, so they count only beside BIO tags, and if their values repeat.
_POSSIBLE_SENTENCE_NUMBERS = ("sentence", "sent", "id", "text_id", "doc", "doc_id", "document_id")
_WORDS_AND_TAGS = (*names.WORDS, *names.TAGS)
_SAMPLE_ROWS = 500


def joined_into_sentences(rows: Iterator[Row]) -> Iterator[Row]:
    """Yields a row for each sentence of a table of words, and the rows of any other table as they are.

    A sentence's row has a list in each column, and the line of its first word.
    """
    first = next(rows, None)
    if first is None:
        return
    rows = chain([first], rows)
    if not matching(first.fields, names.WORDS):
        yield from rows
        return

    # Only the cells can tell a row for each word from a row for each sentence, whose columns have the same names.
    sample = list(islice(rows, _SAMPLE_ROWS))
    rows = chain(sample, rows)
    if not _has_single_words(sample):
        yield from rows
        return
    number_column = _column_of_numbers(sample)
    if number_column:
        yield from _sentences_by_number(rows, number_column)
    elif _has_entity_tags(sample):
        yield from _sentences_between_empty_rows(rows, _lines_per_row(sample))
    else:
        yield from rows


def is_one_word(cell: object) -> bool:
    """Tells a word, which a spreadsheet may hold as a number, from a text and from a list of words."""
    if not isinstance(cell, str):
        return isinstance(cell, int | float) and not is_missing(cell)
    # A list of one word, or one that is printed without spaces, has no space in it either.
    is_printed_list = cell.startswith("[") and cell.endswith("]")
    return len(cell.split()) == 1 and not is_printed_list


def _has_single_words(sample: list[Row]) -> bool:
    """Tells whether most rows have one word. A few may have none, or a name with a space such as New York."""
    column, *_ = matching(sample[0].fields, names.WORDS)
    word_count = sum(is_one_word(row.fields.get(column)) for row in sample)
    row_count = len(sample) - sum(map(_is_empty, sample))
    return word_count > row_count / 2


def _column_of_numbers(sample: list[Row]) -> str | None:
    """Returns the column that says which sentence each word is in, if there is one."""
    columns = sample[0].fields
    numbers = matching(columns, SENTENCE_NUMBERS)
    if numbers:
        return numbers[0]
    for column in matching(columns, _POSSIBLE_SENTENCE_NUMBERS):
        # A sentence has at least two words on average.
        values_repeat = len(_distinct_cells(sample, column)) <= len(sample) / 2
        if values_repeat and _has_entity_tags(sample):
            return column
    return None


def _has_entity_tags(sample: list[Row]) -> bool:
    """Tells whether the words have BIO tags. With other labels, they may be words to classify."""
    columns = matching(sample[0].fields, names.TAGS)
    return any(mark_entities(_distinct_cells(sample, column)) for column in columns)


def _distinct_cells(sample: list[Row], column: str) -> set[str]:
    """Returns the different values that a column has, as text."""
    cells = (row.fields.get(column) for row in sample)
    return {str(cell) for cell in cells if is_filled(cell)}


def _lines_per_row(sample: list[Row]) -> int:
    """Returns how many lines lie between the starts of two rows that have no empty one between them.

    That is 1 in a table, and more in an indented JSON array.
    """
    return min(row.line - previous.line for previous, row in pairwise(sample))


def _is_empty(row: Row) -> bool:
    """Tells whether a row has neither a word nor a tag. It may still have an index."""
    columns = matching(row.fields, _WORDS_AND_TAGS)
    return all(is_missing(row.fields[column]) for column in columns)


def _sentences_by_number(rows: Iterator[Row], number_column: str) -> Iterator[Row]:
    """Begins a sentence at each new number. A sentence's number may stand in its first row only."""
    words: list[Row] = []
    current_number = None
    for row in rows:
        number = row.fields.get(number_column)
        if not is_missing(number) and number != current_number:
            if words:
                yield _as_one_row(words, number_column)
            words = []
            current_number = number
        if not _is_empty(row):
            words.append(row)
    if words:
        yield _as_one_row(words, number_column)


def _sentences_between_empty_rows(rows: Iterator[Row], lines_per_row: int) -> Iterator[Row]:
    """Begins a sentence after each empty row. A reader may have dropped those, so they are known by the lines."""
    words: list[Row] = []
    for row in rows:
        if _is_empty(row):
            continue
        follows_empty_row = words and row.line - words[-1].line > lines_per_row
        if follows_empty_row:
            yield _as_one_row(words)
            words = []
        words.append(row)
    yield _as_one_row(words)


def _as_one_row(words: list[Row], number_column: str | None = None) -> Row:
    """Returns a row with a list for each column, and the sentence's number."""
    first = words[0]
    fields: JsonObject = {}
    for column in first.fields:
        if column != number_column:
            fields[column] = [word.fields.get(column) for word in words]
    # Under a name such as `sentence`, the number would pass for the text.
    if number_column is None or matching([number_column], names.TEXT):
        return Row(first.file, first.line, fields)
    fields[number_column] = first.fields.get(number_column)
    return Row(first.file, first.line, fields, used={number_column})
