"""Rows from JSON Lines or a JSON array, whichever the file is called, with the line on which each starts."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from macft.data.chat.messages import is_chat
from macft.data.reading.columns import LABEL, MESSAGES, matching, plain_name
from macft.data.reading.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Row, is_too_deep, too_deep, too_long
from macft.errors import MacftError, first_line, listing
from macft.notices import notice

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_OPENS_AN_OBJECT = re.compile(r"\[\s*(?=\{)")
_WRAPPERS = ("data", "rows", "examples", "records", "items", "train")


def json_rows(stream: io.TextIOWrapper, name: str, known: set[str]) -> Iterator[Row]:
    values = _values(stream, name)
    first = list(islice(values, 2))
    if len(first) == 1 and (listed := _rows_of_lists(first[0][1], known)):
        yield from (Row(name, number, fields) for number, fields in enumerate(listed, 1))
        return
    if first and isinstance(outer := first[0][1], dict) and (inner := _wrapped_rows(outer)):
        names = [key for key in outer if plain_name(key) in known and not _is_column(outer[key])]
        if len(first) == 1 and len(names) < 2 and not matching(names, MESSAGES):
            if others := [key for key, value in outer.items() if value is not inner and not _is_column(value)]:
                notice(f"{Path(name).name}: these keys beside its rows are not used: {listing(others)}.")
            yield from (Row(name, number, fields) for number, fields in enumerate(inner, 1))
            return
    for line, value in chain(first, values):
        if not isinstance(value, dict | list | str):
            raise MacftError(f"{name}, line {line}: a row should be a JSON object, not {json.dumps(value)[:40]}.")
        fields = value if isinstance(value, dict) else {"text" if isinstance(value, str) else "messages": value}
        yield Row(name, line, fields)


def _values(stream: io.TextIOWrapper, name: str) -> Iterator[tuple[int, Any]]:
    """Decodes through a window that always holds the longest row allowed."""
    text, at, line = "", 0, 1
    in_array = ended = False
    repeated: set[str] = set()

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs) and not repeated:
            repeated.add(key := Counter(key for key, _ in pairs).most_common(1)[0][0])
            notice(f"{Path(name).name}, line {line}: the key {key[:60]} is given twice. The last value is used.")
        return found

    decoder = json.JSONDecoder(object_pairs_hook=as_object)
    while True:
        if not ended and len(text) - at <= MAX_ROW_CHARACTERS:
            more = stream.read(2 * MAX_ROW_CHARACTERS - len(text) + at)
            text, at, ended = text[at:] + more, 0, not more
        gap = _BETWEEN_ROWS.match(text, at)
        if gap and gap.end() > at:
            line, at = line + text.count("\n", at, gap.end()), gap.end()
        elif at == len(text):
            if in_array:
                raise MacftError(f"{name}, line {line}: the file ends inside its array. It may have been cut short.")
            return
        elif text[at] == ("]" if in_array else "[") and (in_array or not _opens_a_chat(text, at)):
            in_array, at = not in_array, at + 1
        else:
            value, end = _decode(decoder, text, at, f"{name}, line {line}")
            yield line, value
            line, at = line + text.count("\n", at, end), end


def _opens_a_chat(text: str, at: int) -> bool:
    """An array of messages is one row. Any other array holds the rows."""
    opening = _OPENS_AN_OBJECT.match(text, at)
    try:
        first = json.JSONDecoder().raw_decode(text, opening.end())[0] if opening else None
    except (ValueError, RecursionError):  # Decoding it as a row will say what is wrong.
        return False
    return is_chat([first]) and not matching(first or (), LABEL)


def _decode(decoder: json.JSONDecoder, text: str, at: int, place: str) -> tuple[Any, int]:
    try:
        value, end = decoder.raw_decode(text, at)
    except RecursionError:
        raise too_deep(place) from None
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - at > MAX_ROW_CHARACTERS:
            raise too_long(place) from None
        near = text[max(at, error.pos - 30) : error.pos + 10]
        raise MacftError(
            f"{place}: this row is not valid JSON ({error.msg.removesuffix(' at')}, near {near!r})."
        ) from None
    except ValueError as error:
        raise MacftError(f"{place}: {first_line(error)}") from None
    if end - at > MAX_ROW_CHARACTERS:
        raise too_long(place)
    brackets = text.count("[", at, end) + text.count("{", at, end)
    if brackets > MAX_NESTING and isinstance(value, dict | list) and is_too_deep(value):
        raise too_deep(place)
    return value, end


def _wrapped_rows(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of `{"data": [...]}`, or of the table by columns that pandas writes."""
    for key in _WRAPPERS:
        inner = value.get(key)
        if isinstance(inner, list) and all(isinstance(item, dict) for item in inner) and not is_chat(inner):
            return inner
    columns = list(value.values())
    if columns and all(map(_is_column, columns)):
        return [{key: column.get(index) for key, column in value.items()} for index in columns[0]]
    return []


def _rows_of_lists(value: Any, known: set[str]) -> list[dict[str, Any]]:
    """Of a table with one list for each column, as `to_dict("list")` gives it."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if not columns or not all(
        isinstance(c, list) and len(c) == len(columns[0]) > 1 and not is_chat(c) for c in columns
    ):
        return []
    has_names = sum(plain_name(key) in known for key in value) > 1
    return [dict(zip(value, cells)) for cells in zip(*columns)] if has_names else []


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))
