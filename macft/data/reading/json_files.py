"""Reads rows from JSON Lines or a JSON array, whichever the file is called, with the line on which each starts."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from macft.data.chat.messages import is_chat
from macft.data.reading.columns import LABEL, MESSAGES, matching, plain_name
from macft.data.reading.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    QUOTED,
    Row,
    is_too_deep,
    too_deep_error,
    too_long_error,
)
from macft.data.reading.spans import exported_rows, spacy_example
from macft.data.reading.tagged_rows import is_one_tagged_text
from macft.errors import MacftError, first_line, listing
from macft.json_types import JsonObject
from macft.notices import notice

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")
_TEXT_AND_ENTITIES = re.compile(rf'\[\s*({QUOTED})\s*,\s*\{{\s*"entities"')
_WRAPPER_KEYS = ("data", "rows", "examples", "records", "items", "train")


class _Item(NamedTuple):
    """A value at the top level of a file, or directly in its outer array."""

    line: int
    value: object


def json_rows(stream: io.TextIOWrapper, name: str, known_names: set[str]) -> Iterator[Row]:
    """Yields a file's rows. A bare text becomes the column `text`, and a bare list the column `messages`."""
    items = _decode_items(stream, name)
    head = list(islice(items, 2))
    if len(head) == 1 and isinstance(head[0].value, dict):
        document = head[0].value
        table = exported_rows(document) or _rows_from_column_lists(document, known_names)
        table = table or _unwrap_rows(document, name, known_names)
        if table:
            for number, fields in enumerate(table, 1):
                yield Row(name, number, fields)
            return

    for line, value in chain(head, items):
        if isinstance(value, dict):
            yield Row(name, line, value)
        elif isinstance(value, str):
            yield Row(name, line, {"text": value})
        elif isinstance(value, list):
            yield Row(name, line, spacy_example(value) or {"messages": value})
        else:
            raise MacftError(f"{name}, line {line}: a row should be a JSON object, not {json.dumps(value)[:40]}.")


def _decode_items(stream: io.TextIOWrapper, name: str) -> Iterator[_Item]:
    """Decodes a file one item at a time, through a buffer that always holds the longest row allowed."""
    buffer = ""
    position = 0
    line = 1
    in_array = False
    at_end_of_file = False
    has_noticed_duplicate = False

    def build_object(pairs: list[tuple[str, object]]) -> JsonObject:
        nonlocal has_noticed_duplicate
        fields = dict(pairs)
        if len(fields) < len(pairs) and not has_noticed_duplicate:
            has_noticed_duplicate = True
            key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            notice(f"{Path(name).name}, line {line}: the key {key[:60]} is given twice. The last value is used.")
        return fields

    decoder = json.JSONDecoder(object_pairs_hook=build_object)
    while True:
        unread = len(buffer) - position
        if not at_end_of_file and unread <= MAX_ROW_CHARACTERS:
            more = stream.read(2 * MAX_ROW_CHARACTERS - unread)
            at_end_of_file = not more
            buffer = buffer[position:] + more
            position = 0

        gap = _BETWEEN_ROWS.match(buffer, position)
        if gap and gap.end() > position:
            end = gap.end()
        elif position == len(buffer):
            if in_array:
                raise MacftError(f"{name}, line {line}: the file ends inside its array. It may have been cut short.")
            return
        elif in_array and buffer[position] == "]":
            in_array = False
            end = position + 1
        elif not in_array and buffer[position] == "[" and not _opens_a_row(buffer, position):
            in_array = True
            end = position + 1
        else:
            value, end = _decode_value(decoder, buffer, position, f"{name}, line {line}")
            yield _Item(line, value)
        line += buffer.count("\n", position, end)
        position = end


def _opens_a_row(text: str, position: int) -> bool:
    """Tells whether the array at `position` holds messages, or a text and its entities. Any other holds the rows."""
    if _TEXT_AND_ENTITIES.match(text, position):
        return True
    opening = _ARRAY_OF_OBJECTS.match(text, position)
    if not opening:
        return False
    try:
        first_object, _ = json.JSONDecoder().raw_decode(text, opening.end())
    except (ValueError, RecursionError):  # Decoding it as a row will say what is wrong.
        return False
    return is_chat([first_object]) and not matching(first_object, LABEL)


def _decode_value(decoder: json.JSONDecoder, text: str, start: int, place: str) -> tuple[object, int]:
    """Returns the value at `start` and where it ends. `place` is the file and line, for messages."""
    try:
        value, end = decoder.raw_decode(text, start)
    except RecursionError:
        raise too_deep_error(place) from None
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MAX_ROW_CHARACTERS:
            raise too_long_error(place) from None
        cause = error.msg.removesuffix(" at")
        excerpt = text[max(start, error.pos - 30) : error.pos + 10]
        raise MacftError(f"{place}: this row is not valid JSON ({cause}, near {excerpt!r}).") from None
    except ValueError as error:
        raise MacftError(f"{place}: {first_line(error)}") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise too_long_error(place)
    # Counting brackets is quick, and spares most rows the walk through their values.
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_NESTING and is_too_deep(value):
        raise too_deep_error(place)
    return value, end


def _unwrap_rows(document: JsonObject, name: str, known_names: set[str]) -> list[JsonObject]:
    """Returns the rows that a file's only object holds, or nothing if that object is itself a row."""
    rows = _inner_rows(document)
    other_keys = [key for key, value in document.items() if not _is_pandas_column(value)]
    known_keys = [key for key in other_keys if plain_name(key) in known_names]
    if not rows or len(known_keys) > 1 or matching(known_keys, MESSAGES):
        return []
    unused_keys = [key for key in other_keys if document[key] is not rows]
    if unused_keys:
        notice(f"{Path(name).name}: these keys beside its rows are not used: {listing(unused_keys)}.")
    return rows


def _inner_rows(document: JsonObject) -> list[JsonObject]:
    """Returns the rows of `{"data": [...]}`, or of the table by columns that pandas' `to_json` writes."""
    for key in _WRAPPER_KEYS:
        rows = document.get(key)
        if isinstance(rows, list) and all(isinstance(row, dict) for row in rows) and not is_chat(rows):
            return rows
    columns = list(document.values())
    if not columns or not all(map(_is_pandas_column, columns)):
        return []
    return [{key: column.get(index) for key, column in document.items()} for index in columns[0]]


def _rows_from_column_lists(document: JsonObject, known_names: set[str]) -> list[JsonObject]:
    """Returns the rows of a table with one list for each column, as pandas' `to_dict("list")` gives it."""
    columns = list(document.values())
    if not all(isinstance(column, list) and not is_chat(column) for column in columns):
        return []
    lengths = set(map(len, columns))
    if len(lengths) != 1 or max(lengths) < 2:
        return []
    if sum(plain_name(key) in known_names for key in document) < 2 or is_one_tagged_text(document):
        return []
    return [dict(zip(document, cells)) for cells in zip(*columns)]


def _is_pandas_column(value: object) -> bool:
    """Tells whether a value maps row numbers to cells."""
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))
