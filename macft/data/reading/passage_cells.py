"""Reads the passages in one cell: a text, an object with a text, or a list of those, which a table may have printed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from macft.data.reading.columns import matching
from macft.data.reading.labels import as_flag, read_label
from macft.data.reading.rows import QUOTED, BadRow, SkipRow, as_text, is_missing, parse_cell
from macft.errors import listing
from macft.json_types import JsonObject

FLAG_NAMES = ("label", "labels", "relevant", "is_relevant", "relevance", "is_selected", "is_duplicate")
"""The names of a column or a key that says whether a passage answers its query."""

_TEXT_KEYS = ("text", "passage", "passage_text", "content", "contents")

_PRINTED_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*['"]\w+['"]\s*:.*\}\s*\]?\s*""", re.DOTALL)
# NumPy prints no commas between items, and pandas prints a missing one as None or nan.
_ITEMS = rf"\s*+(?:(?:{QUOTED}|None|nan|NaN|null)[\s,]*+)*+"
# A tuple has a comma. Without one, this is a quotation in brackets.
_PRINTED_TEXTS = re.compile(rf"\s*+(?:\[{_ITEMS}\]|\(\s*+(?:{QUOTED}),{_ITEMS}\))\s*+")
_QUOTED_TEXT = re.compile(QUOTED)
_LIST_START = re.compile(rf"""\s*+\[\s*+(?:(?:{QUOTED})\s*+,\s*+['"]|\{{\s*+['"]\w+['"]\s*+:)""")
_MAX_CHARACTERS_IN_EXCEL = 32_767
_ANY_QUOTE = "['\"\u2018\u2019\u201c\u201d\u201e]"
_QUOTED_IN_BRACKETS = re.compile(rf"\s*+\[\s*+{_ANY_QUOTE}.*{_ANY_QUOTE}\s*+\]\s*+", re.DOTALL)
_BETWEEN_ITEMS = re.compile(rf"{_ANY_QUOTE}\s*+[,;]\s*+{_ANY_QUOTE}")


class CellPassage(NamedTuple):
    """One passage of a cell."""

    text: str
    is_marked_wrong: bool = False
    """Whether it is an object that says of itself that it does not answer the query."""


def read_passages(cell: object) -> list[CellPassage]:
    """Returns a cell's passages without their outer spaces. Empty ones are left out."""
    if isinstance(cell, str):
        cell = _parsed_if_printed(cell)
    passages = []
    for item in _as_list(cell):
        passage = _read_passage(item)
        if passage.text:
            passages.append(passage)
    return passages


def _as_list(cell: object) -> Sequence[object]:
    if isinstance(cell, list | tuple):
        return cell
    return [cell]


def _parsed_if_printed(text: str) -> object:
    """Returns the list or the object that a table holds as text, and any other text as it is."""
    if _PRINTED_TEXTS.fullmatch(text):
        quoted_texts = ", ".join(_QUOTED_TEXT.findall(text))
        return read_label(f"[{quoted_texts}]")
    if _PRINTED_OBJECTS.fullmatch(text):
        return _printed_objects(text)
    if _QUOTED_IN_BRACKETS.fullmatch(text) and _BETWEEN_ITEMS.search(text):
        raise SkipRow('a list of passages cannot be read. Write it as ["one", "two"], with straight quotation marks')
    if len(text) == _MAX_CHARACTERS_IN_EXCEL and _LIST_START.match(text):
        raise SkipRow(f"a list of passages is cut off, as Excel cuts a cell at {_MAX_CHARACTERS_IN_EXCEL:,} characters")
    return text


def _printed_objects(text: str) -> object:
    """A passage that is itself JSON, with no text in it, stays as it is."""
    try:
        parsed = parse_cell(text, "passages")
    except SkipRow:
        return text
    for item in _as_list(parsed):
        if not isinstance(item, dict) or not matching(item, _TEXT_KEYS):
            return text
    return parsed


def _read_passage(item: object) -> CellPassage:
    if isinstance(item, dict):
        return CellPassage(_titled_text(item), _is_marked_wrong(item))
    return CellPassage(as_text(item, "passage").strip())


def _titled_text(item: JsonObject) -> str:
    """An object's title goes before its text, as in the BEIR benchmark."""
    text_keys = matching(item, _TEXT_KEYS)
    if not text_keys:
        raise BadRow(f"a passage has the keys {listing(item)}, and none of them is text")
    keys = [*matching(item, ["title"]), text_keys[0]]
    parts = [as_text(item[key], "passage") for key in keys]
    return " ".join(filter(None, parts)).strip()


def _is_marked_wrong(item: JsonObject) -> bool:
    for key in matching(item, FLAG_NAMES):
        if not is_missing(item[key]):
            return as_flag(item[key]) is False
    return False
