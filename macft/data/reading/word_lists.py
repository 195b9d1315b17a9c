"""Reads a cell of words or of their tags: a list, a list that was printed as text, or a text with spaces."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from macft.data.reading.rows import PARSE_ERRORS, QUOTED, as_text
from macft.data.reading.tag_schemes import is_bio_tag

_PRINTED_ITEM = re.compile(rf"({QUOTED})|([^\s,]+)")


def read_words(cell: object) -> list[str]:
    """Returns the words of a list, which may be printed as text, or those between a text's spaces."""
    items = as_list(cell)
    if items is None:
        return as_text(cell, "text").split()
    return [as_text(item, "word") for item in items]


def read_tags(cell: object) -> list[str]:
    """Returns the tags of a list, which may be printed as text, or those between a text's spaces or commas."""
    items = as_list(cell)
    if items is None:
        return _split_tags(as_text(cell, "tags"))
    return [as_text(item, "tag").strip() for item in items]


def items_of_any_cell(cell: object) -> list[str]:
    """Does what `read_tags` does, for a cell that may hold anything. It never raises."""
    items = as_list(cell)
    if items is not None:
        return list(map(str, items))
    if isinstance(cell, str):
        return _split_tags(cell)
    return []


def as_list(cell: object) -> Sequence[object] | None:
    """Returns a list, or one that JSON, pandas or NumPy has printed, and None for anything else."""
    if isinstance(cell, list | tuple):
        return cell
    if not isinstance(cell, str):
        return None
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(*PARSE_ERRORS):
        return list(json.loads(cell))
    with suppress(*PARSE_ERRORS):
        return _printed_items(cell[1:-1])
    return None


def _printed_items(text: str) -> list[str] | None:
    """Parses what stands between a list's brackets. NumPy prints no commas, so Python would join its strings."""
    items = []
    for quoted, bare in _PRINTED_ITEM.findall(text):
        if quoted:
            items.append(_unquoted(quoted))
        elif bare.lstrip("-").isdecimal() or is_bio_tag(bare):
            items.append(bare)
        else:
            return None
    return items


def _unquoted(literal: str) -> str:
    """Returns the text of a string literal. Few have an escape, and parsing one is slow."""
    if "\\" in literal:
        return str(ast.literal_eval(literal))
    return literal[1:-1]


def _split_tags(text: str) -> list[str]:
    """Splits at spaces, or at commas if those part BIO tags. A comma may itself be a part of speech."""
    between_commas = [part.strip() for part in text.split(",")]
    if len(between_commas) > 1 and all(map(is_bio_tag, between_commas)):
        return between_commas
    return text.split()
