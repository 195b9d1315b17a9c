"""Reads the texts that a tagger is to tag, each of which may come as a list of words."""

from dataclasses import replace
from pathlib import Path

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching
from macft.data.reading.readers import kind_of
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of, is_filled
from macft.data.reading.tagged_rows import LISTS_OF_WORDS
from macft.data.reading.text_files import open_text
from macft.data.reading.word_lists import as_list, read_words
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts, cell_text, plain_items, read_all_rows, texts_of_rows, unused_cells
from macft.notices import quiet
from macft.recipe import Data
from macft.tasks.task import Task


def read_texts_to_tag(data: object, settings: Data, trained_column: str, task: Task) -> Texts:
    """Does what `read_texts` does, and also takes a list of words in the place of a text.

    The task joins those into a text, which knows where each of them lies.
    """
    items = plain_items(data)
    if items is not None:
        return Texts([_text_or_words(item, number, task) for number, item in enumerate(items, 1)])

    rows = read_all_rows(data, settings)
    column = _column_of_words(rows, settings, trained_column)
    if column is None:
        inputs = texts_of_rows(rows, settings, trained_column)
        return replace(inputs, texts=_with_indents(rows, inputs.texts, settings.encoding))
    texts = [_joined_words(row, column, task) for row in rows]
    # This comes second, since reading the words marks their column as used.
    other_cells = list(map(unused_cells, rows))
    return Texts(texts, other_cells=other_cells)


def _column_of_words(rows: list[Row], settings: Data, trained_column: str) -> str | None:
    """Returns the column to tag, if it holds lists of words. Otherwise the rows are read as any model's texts are."""
    for column in _candidate_columns(columns_of(rows), settings, trained_column):
        if matching([column], LISTS_OF_WORDS) or _has_lists(rows, column):
            return column
    return None


def _candidate_columns(columns: list[str], settings: Data, trained_column: str) -> list[str]:
    """A column of whole texts is preferred, since offsets are of more use in the text as it was written."""
    chosen = find_column(columns, (), "text_column", settings.text_column)
    if chosen:
        return [chosen]
    if trained_column in columns:
        return [trained_column]
    return matching(columns, names.TEXT) or matching(columns, names.WORDS)


def _has_lists(rows: list[Row], column: str) -> bool:
    """In a table the lists are printed, and then all cells are. One text such as [1] among others is a text."""
    cells = [row.fields.get(column) for row in rows]
    if any(isinstance(cell, list) for cell in cells):
        return True
    filled_cells = filter(is_filled, cells)
    lists = list(map(as_list, filled_cells))
    return bool(lists) and None not in lists


def _with_indents(rows: list[Row], texts: list[str], encoding: str) -> list[str]:
    """Gives the lines of a .txt file their indents back, so that an entity's offsets count from the line's start."""
    files = {row.file for row in rows}
    lines_by_file = {file: _lines_by_number(Path(file), encoding) for file in files}
    indented = []
    for row, text in zip(rows, texts):
        line = lines_by_file[row.file].get(row.line, "")
        # The text may also be a paragraph, or a cell of a table.
        if line.strip() == text:
            text = line.rstrip()
        indented.append(text)
    return indented


def _lines_by_number(path: Path, encoding: str) -> dict[int, str]:
    """Returns the lines of a .txt file, numbered from 1. Any other source has none."""
    if not path.is_file() or kind_of(path) != "text":
        return {}
    with quiet(True):  # The first reading gave the notices.
        return dict(enumerate(open_text(path, encoding), 1))


def _text_or_words(item: object, number: int, task: Task) -> str:
    """Reads one item of a list that was given in Python."""
    row = Row("the list given", number, {"text": item})
    if isinstance(item, list | tuple):
        return _joined_words(row, "text", task)
    return cell_text(row, "text")


def _joined_words(row: Row, column: str, task: Task) -> str:
    """Returns the text for a row's list of words."""
    try:
        return task.joined_words(read_words(row.cell(column)))
    except (SkipRow, BadRow) as problem:
        raise MacftError(f"{row.place}: {problem}.") from None
