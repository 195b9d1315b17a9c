"""Labels as people write them (names, numbers, lists, joined names, 0/1 lists), brought to lists of names."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from macft.data.reading.rows import QUOTED, BadRow, SkipRow, as_text, is_missing, parsed
from macft.errors import MacftError, listing
from macft.notices import notice

Label = str | tuple[str, ...] | None
"""One name, several, or an empty cell."""

_LIST_ITEM = re.compile(rf"""({QUOTED})|([^,'"\s][^,]*)""")
_QUOTED_ITEMS = re.compile(rf"\s*(({QUOTED})[\s,]*)+")
_NUMBERS = re.compile(r"[\d.,\s]*")
_SEPARATORS = ("|", ";", ",")


def as_flag(value: Any) -> bool | None:
    number = as_number(value)
    return bool(number) if number in (0, 1) else None


def as_number(value: Any) -> float | None:
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    try:
        number = float({"false": "0", "true": "1"}.get(text, text))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def read_label(value: Any) -> Label:
    """Text is a list where pandas or NumPy could have printed it. A bare `[Bug]` waits for `bracketed_lists`."""
    if isinstance(value, str) and (inner := _inside_brackets(value, "[{(")) is not None:
        if _NUMBERS.fullmatch(inner) and (value.lstrip()[0] == "[" or "," in inner or not inner):
            value = inner.replace(",", " ").split()
        elif _QUOTED_ITEMS.fullmatch(inner):
            value = _items(inner)
    if isinstance(value, list | tuple):
        return tuple(_name(item) for item in value if not is_missing(item))
    return None if is_missing(value) else _name(value)


def bracketed_lists(labels: Iterable[Label], task: str) -> dict[Label, Label]:
    """Labels such as `[Bug]` as lists, if others beside them are lists. Otherwise they are names."""
    distinct = set(labels)
    found: dict[Label, Label] = {
        label: tuple(item.strip() for item in _items(inner))
        for label in distinct
        if isinstance(label, str) and (inner := _inside_brackets(label)) is not None and "]" not in inner
    }
    uses = Counter(item for items in found.values() for item in items or ())
    is_combined = any(len(items or ()) > 1 and any(uses[item] > 1 for item in items or ()) for items in found.values())
    has_lists = is_combined or any(isinstance(label, tuple) for label in distinct)
    if task == "multilabel" or (has_lists and task == "auto"):
        return found
    return {}


def read_flags(values: dict[str, Any]) -> tuple[str, ...]:
    """The names of the 0/1 columns that are set."""
    for column, value in values.items():
        if not is_missing(value) and as_flag(value) is None:
            raise BadRow(f"the column {column} should hold 0 or 1, not {str(value)[:40]!r}")
    return tuple(column.strip() for column, value in values.items() if as_flag(value))


def vector_width(labels: Sequence[Label]) -> int | None:
    """The length of the lists, if they mark labels by position with 0 and 1."""
    lists = {label for label in labels if isinstance(label, tuple) and label}
    if not lists or any(as_flag(item) is None for label in lists for item in label):
        return None
    widths = {len(label) for label in lists}
    if len(widths) > 1 and max(widths) > 2:
        raise MacftError(f"The 0/1 lists of labels differ in length: {listing(sorted(widths))}.")
    return max(widths) if len(widths) == 1 and max(widths) > 1 else None


def find_separator(labels: Sequence[Label], task: str) -> str | None:
    """What joins several labels in one cell, if anything does."""
    whole = {label for label in labels if isinstance(label, str)}
    separator = next((mark for mark in _SEPARATORS if any(mark in label for label in whole)), None)
    if separator is None or task != "auto":
        return separator if task == "multilabel" else None
    parts = {label: set(split_joined(label, separator)) for label in whole}
    uses = Counter(part for found in parts.values() for part in found)
    joined = sorted(label for label in whole if separator in label)
    reused = [label for label in joined if any(uses[part] > 1 for part in parts[label])]
    if not reused:
        notice(f"Labels such as {joined[0]!r} are taken as one name. If they join several, set task=multilabel.")
        return None
    if len(reused) > len(joined) / 2 and any(part in whole for label in joined for part in parts[label]):
        return separator
    raise MacftError(f"The label {reused[0]!r} may be one name or several. Set task=classify or task=multilabel.")


def refuse_numbers(labels: Sequence[Label], task: str) -> None:
    """A score is no class, and a list of probabilities is no list of names. Whole numbers are classes."""
    items = {item for label in set(labels) if isinstance(label, tuple) for item in label}
    shares = [as_number(item) for item in items]
    fractions = [] if None in shares else sorted(share for share in shares if share and share % 1)
    if fractions and (task == "auto" or 0 < fractions[0] <= fractions[-1] < 1):
        raise MacftError(
            f"The labels are lists of numbers such as {fractions[0]:g}. No task of macft's learns soft labels or "
            "several scores. Give each row the names of its labels, with task=classify or task=multilabel."
        )
    names = sorted({label.strip() for label in labels if isinstance(label, str)})
    if task != "auto" or not names:
        return
    numbers = {name: as_number(name.replace(",", ".")) for name in names}
    fractional = [name for name, number in numbers.items() if number and number % 1]
    # A stray word among scores, such as "n/a", does not make them classes.
    if not fractional or 2 * sum(number is None for number in numbers.values()) >= len(names):
        return
    if all("," in name for name in fractional) and _are_joined_ids(names):
        return
    several = ", task=multilabel if a comma joins several" if "," in fractional[0] else ""
    raise MacftError(
        f"The labels are numbers such as {fractional[0]}, which call for regression, and macft has no such task. "
        f"Set task=classify to make each a class{several}, or round them to whole numbers."
    )


def _are_joined_ids(names: list[str]) -> bool:
    """Whether labels such as `2,14` can only be lists of ids, and not numbers with a decimal comma."""
    lists = [[part.strip() for part in name.split(",")] for name in names if "," in name]
    if any(len(parts) > 2 for parts in lists) or any(", " in name for name in names):
        return True
    firsts, lasts = ({parts[side] for parts in lists} for side in (0, 1))
    has_usual_fractions = lasts <= {"0", "5", "25", "50", "75"} or any(re.match(r"0\d", last) for last in lasts)
    are_sorted = all(len(first) < len(last) or (len(first) == len(last) and first < last) for first, last in lists)
    occur_elsewhere = len(lasts & {*names, *firsts}) > len(lasts) / 2
    return not has_usual_fractions and (are_sorted or len(lists) == 1) and occur_elsewhere


def split_joined(label: str, separator: str | None) -> tuple[str, ...]:
    return tuple(part.strip() for part in (label.split(separator) if separator else [label]) if part.strip())


def folded(name: str) -> str:
    """What is left of a name without letter case, spaces, a full stop, or a table's ".0" after a whole number."""
    return re.sub(r"\s+|(?<=\d)\.0$|(?<=\w)\.\s*$", "", unicodedata.normalize("NFKC", name)).casefold()


def distinct_names(uses: Counter[str]) -> list[str]:
    """One spelling for each label, the most used, in the order of their values or of the alphabet."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(uses, key=lambda name: (-uses[name], name != name.strip(), name.swapcase())):
        spellings.setdefault(folded(name), []).append(name)
    for group in spellings.values():
        if len(group) > 1:
            notice(
                f"The labels {listing(map(repr, group))} differ only in letter case, spaces or the like, and "
                f"are taken as {group[0].strip()!r}. To keep them apart, list each in data.labels."
            )
    names = [group[0].strip() for group in spellings.values()]
    if all(re.fullmatch(r"-?\d{1,18}", folded(name)) for name in names):
        return [str(name) for name in sorted((name.removesuffix(".0") for name in names), key=lambda n: int(folded(n)))]
    return sorted(names)


def match_names(used: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The place in `names` of each label that has one: by name, or else with all of them taken as indices."""
    exact = {name: index for index, name in enumerate(names)}
    loose = {folded(name): index for index, name in enumerate(names)}
    places = {label: exact.get(label.strip(), loose.get(folded(label))) for label in used}
    by_name = {label: place for label, place in places.items() if place is not None}
    indices = {str(index): index for index in range(len(names))}
    return by_name or {label: indices[folded(label)] for label in used if folded(label) in indices}


def _inside_brackets(text: str, openings: str = "[{") -> str | None:
    text = text.strip()
    return text[1:-1] if text[:1] + text[-1:] in ("[]", "{}", "()") and text[0] in openings else None


def _items(inner: str) -> list[str]:
    return [bare or _unquoted(quoted) for quoted, bare in _LIST_ITEM.findall(inner)]


def _unquoted(item: str) -> str:
    if "\\" in item:
        with suppress(SkipRow):
            return str(parsed(item, "labels"))
    return item[1:-1]


def _name(value: Any) -> str:
    return as_text(value, "label")
