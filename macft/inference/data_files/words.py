"""Reads the texts that a tagger is to tag, each of which may come as a list of words."""

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of
from macft.data.reading.tagged_rows import read_words
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts, cell_text, plain_items, read_all_rows, texts_of_rows, unused_cells
from macft.recipe import Data
from macft.tasks.task import Task

_LISTS_OF_WORDS = ("tokens", "words")


def read_texts_to_tag(data: object, settings: Data, trained_column: str, task: Task) -> Texts:
    """Does what `read_texts` does, and also takes a list of words in the place of a text."""
    items = plain_items(data)
    if items is not None:
        rows = [Row("the list given", number, {"text": item}) for number, item in enumerate(items, 1)]
        return Texts([_text(row, "text", task) for row in rows])
    rows = read_all_rows(data, settings)
    column = _column_of_words(rows, settings, trained_column)
    if column is None:
        return texts_of_rows(rows, settings, trained_column)
    texts = [_text(row, column, task, has_words=True) for row in rows]
    return Texts(texts, other_cells=[unused_cells(row) for row in rows])


def _column_of_words(rows: list[Row], settings: Data, trained_column: str) -> str | None:
    """A column of whole texts is preferred, since offsets are of more use in the text as it was written."""
    columns = columns_of(rows)
    chosen = find_column(columns, (), "text_column", settings.text_column)
    candidates = [chosen] if chosen else [column for column in columns if column == trained_column]
    for column in candidates or matching(columns, names.TEXT) or matching(columns, names.WORDS):
        has_lists = any(isinstance(row.fields.get(column), list) for row in rows)
        if has_lists or matching([column], _LISTS_OF_WORDS):
            return column
    return None


def _text(row: Row, column: str, task: Task, *, has_words: bool = False) -> str:
    cell = row.cell(column)
    if not has_words and not isinstance(cell, list | tuple):
        return cell_text(row, column)
    try:
        return task.joined_words(read_words(cell))
    except (SkipRow, BadRow) as problem:
        raise MacftError(f"{row.place}: {problem}.") from None
