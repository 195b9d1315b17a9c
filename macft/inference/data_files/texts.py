"""Reads the texts to classify or embed, from a file or from Python objects."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from macft.data.reading.columns import NO_HEADER, find_column, is_id_column
from macft.data.reading.readers import kind_of
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text, columns_of, is_missing
from macft.data.reading.shapes import text_column
from macft.data.reading.sources import choose_split, find_splits, read_rows
from macft.data.reading.text_pairs import TextInput, TextPair, pair_columns
from macft.data.reading.texts_with_images import TextWithImages
from macft.errors import MacftError, listing
from macft.notices import notice
from macft.recipe import Data

_MAX_ROWS_LISTED = 5


@dataclass(frozen=True)
class Texts:
    """Texts in the order of their rows, the empty ones included."""

    texts: list[str]
    words: list[str] | None = None
    """For each text, the word in it that is to be embedded."""
    other_cells: list[dict[str, object]] = field(default_factory=list)
    """For each text of a table, the rest of its row."""
    second_texts: list[str | None] | None = None
    """For each text that is the first of a pair, the second."""
    with_images: Mapping[int, TextWithImages] = field(default_factory=dict)
    """The texts that have images, by index."""

    @property
    def items(self) -> list[TextInput]:
        """Each text, with any images, or each pair."""
        if self.with_images:
            return [self.with_images.get(index, text) for index, text in enumerate(self.texts)]
        second_texts = self.second_texts or [None] * len(self.texts)
        return [text if second is None else TextPair(text, second) for text, second in zip(self.texts, second_texts)]

    def non_empty_indices(self, empty_gets: str) -> list[int]:
        """Returns the indices of the texts that are not empty, and tells the user what the empty ones get."""
        indices = []
        empty_rows = []
        for index, item in enumerate(self.items):
            texts = item if isinstance(item, TextPair) else [item]
            if any(map(is_missing, texts)):
                empty_rows.append(index + 1)
            else:
                indices.append(index)
        if empty_rows:
            notice(f"An empty text gets {empty_gets}. These rows have one: {listing(empty_rows, _MAX_ROWS_LISTED)}.")
        return indices


def read_texts(data: object, settings: Data, trained_column: str = "auto") -> Texts:
    """Reads a text, a list of texts or rows, a table, or a file. In a .txt file, each line is a text.

    `trained_column` is the text column that training used. It is preferred if the data has it too.
    """
    items = plain_items(data)
    if items is None:
        return texts_of_rows(read_all_rows(data, settings), settings, trained_column)
    rows = [Row("the list given", number, {"text": text}) for number, text in enumerate(items, 1)]
    return Texts([cell_text(row, "text") for row in rows])


def plain_items(data: object) -> Sequence[object] | None:
    """Returns a text or a list of texts as a list, and None for a file, a table or rows."""
    if isinstance(data, str) and not _is_file_name(data):
        return [data]
    if isinstance(data, list | tuple) and not any(isinstance(item, Mapping | os.PathLike | Row) for item in data):
        return data
    return None


def texts_of_rows(rows: list[Row], settings: Data, trained_column: str) -> Texts:
    """Does what `read_texts` does, for rows that have been read."""
    columns = columns_of(rows)
    column = _choose_text_column(rows, columns, settings, trained_column)
    word_column = find_column([name for name in columns if name != column], ("word",), "text_column")
    texts = [cell_text(row, column) for row in rows]
    # Reading a cell marks it as used. The words are read after this, and so stay among the other cells.
    other_cells = [unused_cells(row) for row in rows]
    words = [cell_text(row, word_column) for row in rows] if word_column else None
    return Texts(texts, words, other_cells)


def read_all_rows(data: object, settings: Data) -> list[Row]:
    """Reads every row, even an empty one, so that each can get a result. Of several splits, it prefers `test`."""
    if isinstance(data, list) and data and isinstance(data[0], Row):  # They have been read already.
        return data
    split = choose_split(find_splits(data, settings), "test", "valid", "train")
    if settings.text_unit == "auto":
        settings = settings.model_copy(update={"text_unit": "lines"})
    rows = list(read_rows(split, settings, every_row=True))
    if not rows:
        name = data if isinstance(data, str | os.PathLike) else "The table"
        raise MacftError(f"{name} has no rows.")
    return rows


def _choose_text_column(rows: list[Row], columns: list[str], settings: Data, trained_column: str) -> str:
    if trained_column in columns and {settings.text_column, settings.pair_column} == {"auto"}:
        return trained_column
    pair = pair_columns(rows, settings)
    if pair:
        raise MacftError(
            f"These rows have {pair.description}, and this needs single texts. To use one text alone, set "
            f"data.text_column={pair.text}."
        )
    column = text_column(rows, settings)
    if column:
        return column
    candidates = [name for name in columns if not is_id_column(name)]
    if len(candidates) == 1:
        return candidates[0]
    raise MacftError(
        f"Cannot tell which column holds the text: {listing(columns)}. Name it with data.text_column. {NO_HEADER}"
    )


def _is_file_name(text: str) -> bool:
    """A single word with a data file's suffix counts even if no such file exists, so that a typo is reported."""
    if not kind_of(Path(text)):
        return False
    return len(text.split()) == 1 or os.path.isfile(text)  # noqa: PTH113 (Path.is_file raises on a long text)


def cell_text(row: Row, column: str) -> str:
    try:
        return as_text(row.cell(column), "text")
    except (SkipRow, BadRow) as problem:
        raise MacftError(f"{row.place}: {problem}.") from None


def unused_cells(row: Row) -> dict[str, object]:
    return {name: value for name, value in row.fields.items() if name not in row.used}
