"""Defines a row of data, the ways in which one can be unfit, and the limits on its size."""

import ast
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from macft.data.reading.columns import matching, plain_name
from macft.errors import MacftError
from macft.files import GIB, MIB, readable
from macft.json_types import JsonObject

# These limits lie far above real data. They keep a damaged or hostile file from using up time and memory.
MAX_FILE_BYTES = 2 * GIB
MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64
MAX_MESSAGES = 1000
_MAX_COMPRESSION_RATIO = 500
_ALWAYS_ALLOWED_BYTES = 64 * MIB
_MAX_PYTHON_LITERAL_CHARACTERS = 1 << 20

QUOTED = r"'(?:[^'\\]|\\.)*+'|\"(?:[^\"\\]|\\.)*+\""
"""A regular expression for a string literal, in either kind of quotation marks."""
PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
"""What `json.loads` and `ast.literal_eval` raise on malformed text."""
_STRING_OR_MISSING_COMMA = re.compile(rf"({QUOTED})|\}}\s+(?=\{{)")


class ErrorValue(str):
    """The empty text of a cell that held a spreadsheet's error value."""


@dataclass(slots=True)
class Row:
    """One row of a data file, with where it came from and which of its columns have been read."""

    file: str
    line: int
    """The line on which the row starts. Where there are no lines, its number from 1."""
    fields: JsonObject
    used: set[str] = field(default_factory=set)
    """The columns that have been read. The others are reported as unused."""
    image_columns: tuple[str, ...] = ()
    """The normalised names of the columns in which rows of its data set hold their images."""
    takes_every_image_column: bool = False
    """Whether the user has chosen those columns. Otherwise, two of them may name the same image."""

    def cell(self, column: str | None) -> Any:
        """Returns a column's value, or None, and marks the column as used.

        It is found even if this row's file spells its name differently, as in another letter case.
        """
        if column is None:
            return None
        if column not in self.fields:
            spellings = matching(self.fields, [plain_name(column)])
            if not column or not spellings:
                return None
            column = spellings[0]
        self.used.add(column)
        return self.fields[column]

    def is_image_column(self, column: str | None) -> bool:
        return bool(column and self.image_columns and plain_name(column) in self.image_columns)

    def unused_columns(self) -> list[str]:
        """Returns the columns that hold something and have not been read, apart from a record of the row's source."""
        unread = [column for column, value in self.fields.items() if column not in self.used and is_filled(value)]
        return [column for column in unread if not is_source_record(column, self.fields[column])]

    @property
    def place(self) -> str:
        """The file and the line, for messages."""
        return f"{self.file}, line {self.line}"


class SkipRow(Exception):
    """The row has nothing to train on. It is counted and reported with this reason."""


class BadRow(Exception):
    """The row shows that the data is not what it seemed. Reading stops, and the row is named."""


class RowError(MacftError):
    """The rows cannot be trained on as they are."""


def is_source_record(column: str, value: object) -> bool:
    """Tells whether a cell says which document a row is about, as `macft questions` writes it."""
    return column == "source" and isinstance(value, dict) and "file" in value


def columns_of(rows: Sequence[Row]) -> list[str]:
    """Returns every column of the rows, in the order in which they first appear."""
    return list(dict.fromkeys(column for row in rows for column in row.fields))


def is_missing(value: object) -> bool:
    """Tells whether a cell is None, NaN or blank text."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_filled(value: object) -> bool:
    """Tells whether a cell holds something: it is neither missing, nor an empty list or object."""
    if isinstance(value, dict | list):
        return bool(value)
    return not is_missing(value)


def as_text(value: object, what: str) -> str:
    """Returns a cell as text. A number is taken as it would be typed, and a missing value as empty.

    `what` names the cell in messages.
    """
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise SkipRow(f"the {what} holds half of a surrogate pair, which is no character") from None
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float):
        return str(value)
    raise BadRow(f"the {what} should be text, but is a {type(value).__name__}")


def parse_cell(value: object, what: str) -> object:
    """Parses a structure that a table holds as text: in JSON, or as pandas prints it. Other values pass through.

    `what` names the cell in messages, in the plural.
    """
    if not isinstance(value, str):
        return value
    try:
        structure = _parse_json_or_python(value)
    except PARSE_ERRORS:
        raise SkipRow(f"the {what} are not valid JSON") from None
    if is_too_deep(structure):
        raise BadRow(f"the {what} are nested deeper than the limit of {MAX_NESTING} levels")
    return structure


def _parse_json_or_python(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        literal = text[:_MAX_PYTHON_LITERAL_CHARACTERS].strip()
    # NumPy prints no commas between objects. Strings are matched only so that they stay as they are.
    literal = _STRING_OR_MISSING_COMMA.sub(lambda match: match[1] or "}, ", literal)
    structure = ast.literal_eval(literal)
    json.dumps(structure)  # This raises for what JSON cannot hold, such as a set or bytes.
    return structure


def check_unpacked_size(name: str, packed_bytes: int, unpacked_bytes: int) -> None:
    """Refuses a compressed file that unpacks to far more than real data would."""
    limit = max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * packed_bytes)
    limit = min(limit, MAX_FILE_BYTES)
    if unpacked_bytes > limit:
        raise MacftError(
            f"{name} unpacks to more than {readable(limit)}. The limit is {_MAX_COMPRESSION_RATIO} times a file's "
            f"size, and {readable(MAX_FILE_BYTES)}. If the data is real, unpack it or split it into several files."
        )


def too_long_error(place: str) -> MacftError:
    return MacftError(f"{place}: this row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")


def too_deep_error(place: str) -> MacftError:
    return MacftError(f"{place}: this row is nested deeper than the limit of {MAX_NESTING} levels.")


def is_too_deep(value: object) -> bool:
    """Tells whether lists and objects are nested past the limit. It goes level by level, without recursion."""
    level = [value]
    for _ in range(MAX_NESTING):
        children: list[object] = []
        for parent in level:
            if isinstance(parent, dict):
                children.extend(parent.values())
            elif isinstance(parent, list):
                children.extend(parent)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
