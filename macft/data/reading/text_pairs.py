"""Finds and reads the input of a model that judges texts: one text, or a pair of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching, plain_name
from macft.data.reading.rows import Row, SkipRow, as_text, columns_of, is_filled, is_missing
from macft.data.reading.texts_with_images import TextWithImages
from macft.errors import MacftError, listing
from macft.recipe import Data


class TextPair(NamedTuple):
    """Two texts that the model reads together, such as a premise and a hypothesis."""

    text: str
    text_pair: str


TextInput = str | TextPair | TextWithImages


@dataclass(frozen=True)
class TextColumns:
    """The column of a text, and that of the second text if the rows are pairs."""

    text: str
    pair: str | None = None

    @property
    def description(self) -> str:
        if self.pair is None:
            return f"texts in {self.text}"
        return f"pairs of texts in {self.text} and {self.pair}"

    def __contains__(self, column: object) -> bool:
        return column in (self.text, self.pair)

    def read(self, row: Row) -> TextInput:
        """Returns a row's text or pair. It raises `SkipRow` if a text is empty."""
        if row.is_image_column(self.text):
            raise SkipRow("it has no image")
        text = as_text(row.cell(self.text), "text")
        if is_missing(text):
            raise SkipRow("the text is empty")
        if self.pair is None:
            return text
        second_text = as_text(row.cell(self.pair), "second text")
        if is_missing(second_text):
            raise SkipRow("the second text is empty")
        return TextPair(text, second_text)


def character_count(text: TextInput) -> int:
    if isinstance(text, str):
        return len(text)
    if isinstance(text, TextWithImages):
        return len(text.text) + len(text.ids)
    return len(text.text) + len(text.text_pair)


def pair_columns(sample: Sequence[Row], settings: Data) -> TextColumns | None:
    """Finds the two columns of text pairs. A `data.text_column` with no `data.pair_column` is taken alone."""
    if settings.pair_column != "auto":
        return _chosen_pair(columns_of(sample), settings)
    if settings.text_column != "auto":
        return None
    filled_columns = {}
    for row in sample:
        filled_columns.update({plain_name(name): name for name, value in row.fields.items() if is_filled(value)})
    for first, second in names.TEXT_PAIRS:
        if first in filled_columns and second in filled_columns:
            return TextColumns(filled_columns[first], filled_columns[second])
    return None


def _chosen_pair(columns: list[str], settings: Data) -> TextColumns:
    second = str(find_column(columns, (), "pair_column", settings.pair_column))
    if plain_name(settings.text_column) == plain_name(second):
        raise MacftError(f"data.text_column and data.pair_column are both {second}. A pair has two columns.")
    others = [column for column in columns if column != second]
    partners = [first for first, usual_second in names.TEXT_PAIRS if usual_second == plain_name(second)]
    usual_names = partners if matching(others, partners) else (*names.TEXT, *names.QUESTION)
    first = find_column(others, usual_names, "text_column", settings.text_column)
    if first is None:
        raise MacftError(
            f"Cannot tell which column holds the first text of each pair: {listing(others, 30)}. "
            "Name it with data.text_column."
        )
    return TextColumns(first, second)
