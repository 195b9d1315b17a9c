"""Finds the columns of numbers that regression learns, and reads a row's numbers from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, is_id_column, matching, plain_name
from macft.data.reading.labels import as_number, fractional_scores, may_be_joined_ids
from macft.data.reading.numbers import Number, parse_number, read_number
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of, is_filled, parse_cell
from macft.data.reading.text_pairs import TextColumns
from macft.errors import MacftError, listing
from macft.recipe import Data

ONLY_TARGET = ""
"""The key of a row's number where it has one column of them, whose name may differ from file to file."""

_PRINTED_LIST = re.compile(r"\s*(\[.*\]|\(.*[,;].*\))\s*", re.DOTALL)


@dataclass(frozen=True)
class ScoredColumns:
    """The columns that a regression model is trained on."""

    texts: TextColumns
    targets: list[str]
    """One column may also hold a list of numbers, or an object with numbers."""

    @property
    def description(self) -> str:
        return f"{self.texts.description}, scored by {listing(self.targets)}"

    def read_numbers(self, row: Row) -> dict[str, Number | None]:
        """Returns a row's numbers, by column, by key in an object, by position in a list, or as the `ONLY_TARGET`."""
        if len(self.targets) > 1:
            return {column.strip(): read_number(row.cell(column), column) for column in self.targets}
        (column,) = self.targets
        return {key: read_number(item, column) for key, item in _items(row.cell(column)).items()}


def scored_columns(sample: Sequence[Row], texts: TextColumns, settings: Data) -> ScoredColumns:
    """Finds the targets: those that the recipe names, one with a usual name, or else every column of numbers."""
    columns = [column for column in columns_of(sample) if column not in texts]
    chosen = chosen_columns(columns, settings.label_column)
    if chosen:
        return ScoredColumns(texts, chosen)
    if settings.labels != "auto":
        named_as_outputs = [matching(columns, [plain_name(label)]) for label in settings.labels]
        if all(named_as_outputs):
            return ScoredColumns(texts, [matches[0] for matches in named_as_outputs])

    usual_names = (*names.SCORE, *names.LABEL)
    numeric = numeric_columns(sample, columns)
    # A usual column that holds no numbers comes last. Reading it will name the first line at fault.
    usual = find_column(numeric, usual_names, "label_column")
    if not numeric:
        usual = find_column(columns, usual_names, "label_column")
    if not usual and not numeric:
        raise MacftError(
            f"No column of {sample[0].file} holds numbers to learn. Its columns are {listing(columns_of(sample), 30)}. "
            "Name the column with data.label_column."
        )
    return ScoredColumns(texts, [usual] if usual else numeric)


def chosen_columns(columns: list[str], setting: str | list[str]) -> list[str]:
    """Returns the columns that `data.label_column` names, as a list or as `a,b`. For `auto` there are none."""
    if setting == "auto":
        return []
    if isinstance(setting, str):
        setting = [setting] if setting in columns else setting.split(",")
    chosen = [str(find_column(columns, (), "label_column", name)) for name in setting]
    return list(dict.fromkeys(chosen))


def numeric_columns(sample: Sequence[Row], columns: Sequence[str]) -> list[str]:
    """Returns those of the columns in which most cells hold numbers, apart from any that only numbers the rows."""
    numeric = []
    for column in columns:
        items = _sampled_items(sample, column)
        number_count = sum(parse_number(item) is not None for item in items)
        if number_count > len(items) / 2 and not is_id_column(column):
            numeric.append(column)
    return numeric


def holds_fractions(sample: Sequence[Row], column: str) -> bool:
    """Tells whether a column holds numbers that are not all whole, and so are no classes."""
    items = [_without_formatting(item) for item in _sampled_items(sample, column)]
    is_called_score = bool(matching([column], names.SCORE))
    # The reader of labels sees all the rows, and asks for the task unless they settle it.
    if not is_called_score and may_be_joined_ids(items):
        return False
    return bool(fractional_scores(items))


def _without_formatting(item: object) -> str:
    """Writes a number such as `$4.50` or `1.250,5` plainly. A bare `4,5` stays, since it may also be two labels."""
    text = str(item)
    number = parse_number(item)
    if number and number.decimal_mark and as_number(text.replace(",", ".")) is None:
        return repr(number.value)
    return text


def _sampled_items(sample: Sequence[Row], column: str) -> list[object]:
    """Returns all that a column's cells hold, with the items of lists one by one."""
    items: list[object] = []
    for row in sample:
        try:
            items += _items(row.fields.get(column)).values()
        except (BadRow, SkipRow):
            items.append(row.fields[column])
    return [item for item in items if is_filled(item)]


def _items(cell: object) -> dict[str, object]:
    """Returns the one item of a plain cell, or those of a list or an object, which a table holds as text."""
    if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell):
        cell = _printed_items(cell.strip()[1:-1])
    elif isinstance(cell, str) and cell.lstrip().startswith("{"):
        cell = parse_cell(cell, "scores")
    if isinstance(cell, dict):
        return {str(key): item for key, item in cell.items()}
    if not isinstance(cell, list | tuple):
        return {ONLY_TARGET: cell}
    if len(cell) == 1:
        return {ONLY_TARGET: cell[0]}
    return {str(position): item for position, item in enumerate(cell)}


def _printed_items(text: str) -> list[str]:
    """Splits `1.5, 2` as Python prints it, `1.5 2.` as NumPy does, and `1,5; 2` with decimal commas."""
    for separator in (";", ", ", ","):
        if separator in text:
            return [item.strip(" '\"") for item in text.split(separator)]
    return text.split()
