"""Texts to predict or embed, from a file or from Python."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macft.data.reading.columns import NO_HEADER, find_column, is_bookkeeping
from macft.data.reading.readers import kind_of
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text, is_missing
from macft.data.reading.shapes import columns_of, text_column
from macft.data.reading.sources import choose_split, find_splits, read_rows
from macft.data.reading.unsupported import refuse_text_pairs
from macft.errors import MacftError, listing
from macft.notices import notice
from macft.recipe import Data


@dataclass(frozen=True)
class Texts:
    texts: list[str]
    words: list[str] | None = None
    """For each text, a word in it."""
    others: list[dict[str, Any]] = field(default_factory=list)
    """For each text of a table, its row's other cells."""

    def filled(self, given_instead: str) -> list[int]:
        """The places of those that are not empty. Says what the others are given."""
        if empty := [place + 1 for place, text in enumerate(self.texts) if is_missing(text)]:
            notice(f"An empty text gets {given_instead}. These rows have one: {listing(empty, 5)}.")
        return [place for place, text in enumerate(self.texts) if not is_missing(text)]


def read_texts(given: Any, settings: Data, trained_on: str = "auto") -> Texts:
    """`given` is a text, a list of texts or rows, a table, or a file. In a .txt file, each line is a text."""
    if isinstance(given, str) and not _is_file_name(given):
        return Texts([given])
    if isinstance(given, list | tuple) and not any(isinstance(item, Mapping | os.PathLike) for item in given):
        return Texts(
            [_text(Row("the list given", number, {"text": text}), "text") for number, text in enumerate(given, 1)]
        )
    rows = every_row(given, settings)
    columns = columns_of(rows)
    if settings.text_column == "auto" and trained_on in columns:
        column: str | None = trained_on
    else:
        if settings.text_column == "auto":
            refuse_text_pairs(rows)
        others = [name for name in columns if not is_bookkeeping(name)]
        column = text_column(rows, settings) or (others[0] if len(others) == 1 else None)
    if column is None:
        raise MacftError(
            f"Cannot tell which column holds the text: {listing(columns)}. Name it with data.text_column. {NO_HEADER}"
        )
    word = find_column([name for name in columns if name != column], ("word",), "text_column")
    texts = [_text(row, column) for row in rows]
    cells = [{name: value for name, value in row.fields.items() if name not in row.used} for row in rows]
    return Texts(texts, [_text(row, word) for row in rows] if word else None, cells)


def every_row(given: Any, settings: Data) -> list[Row]:
    if settings.text_unit == "auto":
        settings = settings.model_copy(update={"text_unit": "lines"})
    rows = list(read_rows(choose_split(find_splits(given), "test", "valid", "train"), settings, every_row=True))
    if not rows:
        raise MacftError(f"{given if isinstance(given, str | os.PathLike) else 'The table'} has no rows.")
    return rows


def _is_file_name(text: str) -> bool:
    """A mistyped name must be reported, and not taken for a text to score."""
    return bool(kind_of(Path(text))) and (len(text.split()) == 1 or os.path.isfile(text))  # noqa: PTH113 (never raises)


def _text(row: Row, column: str) -> str:
    try:
        return as_text(row.cell(column), "text")
    except (SkipRow, BadRow) as problem:
        raise MacftError(f"{row.place}: {problem}.") from None
