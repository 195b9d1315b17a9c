"""Parses labels as people write them (names, numbers, lists, joined names, 0/1 lists) into lists of names.

`is_multilabel` says whether a row may have several labels. It is None where the labels themselves are to show that.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from macft.data.reading.rows import QUOTED, BadRow, SkipRow, as_text, is_missing, parse_cell
from macft.errors import MacftError, listing
from macft.notices import notice

Label = str | tuple[str, ...] | None
"""One name, several, or an empty cell."""

_LIST_ITEM = re.compile(rf"""({QUOTED})|([^,'"\s][^,]*)""")
_QUOTED_ITEMS = re.compile(rf"\s*(({QUOTED})[\s,]*)+")
_NUMBERS = re.compile(r"[\d.,\s]*")
_INTEGER = re.compile(r"-?\d{1,18}")
_SEPARATORS = ("|", ";", ",")
_BOOLEANS = {"false": "0", "true": "1"}
_USUAL_DECIMALS = {"0", "5", "25", "50", "75"}


def as_flag(value: object) -> bool | None:
    """Returns a cell that holds 0, 1, false or true as a bool, and any other as None."""
    number = as_number(value)
    if number in (0, 1):
        return bool(number)
    return None


def as_number(value: object) -> float | None:
    """Returns a cell as a finite number, or None. False and true count as 0 and 1."""
    if not isinstance(value, str | int | float):
        return None
    text = str(value).strip().lower()
    try:
        number = float(_BOOLEANS.get(text, text))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def read_label(value: object) -> Label:
    """Reads a cell of labels. Text is a list where pandas or NumPy could have printed it.

    A bare `[Bug]` stays a name, until `bracketed_lists` has seen the other labels.
    """
    if isinstance(value, str):
        value = _parse_printed_list(value)
    if isinstance(value, list | tuple):
        return tuple(as_text(item, "label") for item in value if not is_missing(item))
    if is_missing(value):
        return None
    return as_text(value, "label")


def bracketed_lists(labels: Iterable[Label], is_multilabel: bool | None) -> dict[Label, Label]:
    """Maps labels such as `[Bug]` to lists, if others beside them are lists. Otherwise they stay names."""
    distinct = set(labels)
    lists: dict[str, tuple[str, ...]] = {}
    for label in distinct:
        if isinstance(label, str):
            inner = _inside_brackets(label, ("[]", "{}"))
            if inner is not None and "]" not in inner:
                lists[label] = tuple(item.strip() for item in _split_items(inner))

    uses = Counter(item for items in lists.values() for item in items)
    # `[Bug, Feature]` is a list if Bug or Feature comes elsewhere too. `[Help, please]` alone is a name.
    combines_names = any(len(items) > 1 and _has_reused_name(items, uses) for items in lists.values())
    has_lists = combines_names or any(isinstance(label, tuple) for label in distinct)
    if is_multilabel or (is_multilabel is None and has_lists):
        return dict(lists.items())
    return {}


def read_flags(values: Mapping[str, object]) -> tuple[str, ...]:
    """Returns the names of the 0/1 columns that are set."""
    for column, value in values.items():
        if not is_missing(value) and as_flag(value) is None:
            hint = "" if as_number(value) is None else ". To learn numbers, set task=regress"
            raise BadRow(f"the column {column} should hold 0 or 1, not {str(value)[:40]!r}{hint}")
    return tuple(column.strip() for column, value in values.items() if as_flag(value))


def vector_width(labels: Sequence[Label]) -> int | None:
    """Returns the length of the lists if they are multi-hot vectors, which mark labels by position with 0 and 1."""
    lists = {label for label in labels if isinstance(label, tuple) and label}
    if not lists or any(as_flag(item) is None for label in lists for item in label):
        return None
    widths = {len(label) for label in lists}
    widest = max(widths)
    # Lists of one or two items may name the labels 0 and 1.
    if len(widths) > 1 and widest > 2:
        raise MacftError(f"The 0/1 lists of labels differ in length: {listing(sorted(widths))}.")
    if len(widths) == 1 and widest > 1:
        return widest
    return None


def find_separator(labels: Sequence[Label], is_multilabel: bool | None) -> str | None:
    """Returns the character that joins several labels in one cell, if any does. Refuse where that is unclear."""
    if is_multilabel is False:
        return None
    cells = {label for label in labels if isinstance(label, str)}
    separators = [separator for separator in _SEPARATORS if any(separator in cell for cell in cells)]
    if not separators:
        return None
    separator = separators[0]
    if is_multilabel:
        return separator

    parts = {cell: set(split_joined(cell, separator)) for cell in cells}
    uses = Counter(part for cell_parts in parts.values() for part in cell_parts)
    joined = sorted(cell for cell in cells if separator in cell)
    reused = [cell for cell in joined if _has_reused_name(parts[cell], uses)]
    if not reused:
        notice(f"Labels such as {joined[0]!r} are taken as one name. If they join several, set task=multilabel.")
        return None
    a_part_stands_alone = any(parts[cell] & cells for cell in joined)
    if len(reused) > len(joined) / 2 and a_part_stands_alone:
        return separator
    raise MacftError(f"The label {reused[0]!r} may be one name or several. Set task=classify or task=multilabel.")


def refuse_numbers(labels: Sequence[Label], is_multilabel: bool | None) -> None:
    """Refuses labels that are scores or lists of probabilities. Integers are classes."""
    _refuse_soft_labels(labels, is_multilabel)
    if is_multilabel is None:
        _refuse_scores(labels)


def fractional_scores(labels: Iterable[str]) -> list[str]:
    """Returns the labels that are numbers with a fraction, if the labels as a whole are scores and not names."""
    names = sorted({label.strip() for label in labels})
    numbers = {name: as_number(name.replace(",", ".")) for name in names}
    fractional = [name for name, number in numbers.items() if number and number % 1]
    # A stray word among scores, such as "n/a", does not make them classes.
    word_count = sum(number is None for number in numbers.values())
    if word_count >= len(names) / 2:
        return []
    if fractional and all("," in name for name in fractional) and _are_joined_ids(names):
        return []
    return fractional


def split_joined(label: str, separator: str | None) -> tuple[str, ...]:
    """Splits a cell into the names that `separator` joins."""
    parts = label.split(separator) if separator else [label]
    return tuple(part.strip() for part in parts if part.strip())


def folded(name: str) -> str:
    """Returns a name without letter case, spaces, a final full stop, or a table's ".0" after an integer."""
    name = unicodedata.normalize("NFKC", name)
    return re.sub(r"\s+|(?<=\d)\.0$|(?<=\w)\.\s*$", "", name).casefold()


def distinct_names(uses: Counter[str]) -> list[str]:
    """Returns the most used spelling of each label, in the order of their values or of the alphabet."""

    def preference(name: str) -> tuple[int, bool, str]:
        # Of spellings that are used equally often, one without padding comes first, and then one in lower case.
        return -uses[name], name != name.strip(), name.swapcase()

    spellings: dict[str, list[str]] = {}
    for name in sorted(uses, key=preference):
        spellings.setdefault(folded(name), []).append(name)
    for group in spellings.values():
        if len(group) > 1:
            notice(
                f"The labels {listing(map(repr, group))} differ only in letter case, spaces or the like, and "
                f"are taken as {group[0].strip()!r}. To keep them apart, list each in data.labels."
            )
    names = [group[0].strip() for group in spellings.values()]
    if all(_INTEGER.fullmatch(folded(name)) for name in names):
        integers = [name.removesuffix(".0") for name in names]
        return sorted(integers, key=lambda name: int(folded(name)))
    return sorted(names)


def match_names(labels: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Maps each label to its index in `names`, if it has one. If none matches by name, all are taken as indices."""
    exact_indices = {name: index for index, name in enumerate(names)}
    folded_indices = {folded(name): index for index, name in enumerate(names)}
    by_name = {}
    for label in labels:
        if label.strip() in exact_indices:
            by_name[label] = exact_indices[label.strip()]
        elif folded(label) in folded_indices:
            by_name[label] = folded_indices[folded(label)]
    if by_name:
        return by_name
    indices = {str(index): index for index in range(len(names))}
    return {label: indices[folded(label)] for label in labels if folded(label) in indices}


def _refuse_soft_labels(labels: Sequence[Label], is_multilabel: bool | None) -> None:
    numbers = []
    for label in set(labels):
        if isinstance(label, tuple):
            numbers += [as_number(item) for item in label]
    if None in numbers:
        return
    fractions = sorted(number for number in numbers if number and number % 1)
    if not fractions:
        return
    are_probabilities = fractions[0] > 0 and fractions[-1] < 1
    if is_multilabel is None or are_probabilities:
        raise MacftError(
            f"The labels are lists of numbers such as {fractions[0]:g}. Set task=regress to learn them as numbers. "
            "A classifier takes no soft labels, and needs the names of each row's labels."
        )


def _refuse_scores(labels: Sequence[Label]) -> None:
    fractional = fractional_scores(label for label in labels if isinstance(label, str))
    if not fractional:
        return
    alternative = ", or task=multilabel if a comma joins several" if "," in fractional[0] else ""
    raise MacftError(
        f"Some labels are numbers such as {fractional[0]}. Set task=regress to learn them as numbers, or "
        f"task=classify to make each a class{alternative}."
    )


def _are_joined_ids(names: list[str]) -> bool:
    """Tells whether labels such as `2,14` can only be lists of ids, and not numbers with a decimal comma."""
    if any(name.count(",") > 1 or ", " in name for name in names):
        return True
    pairs = _comma_pairs(names)
    are_ascending = all((len(first), first) < (len(last), last) for first, last in pairs)
    return (are_ascending or len(pairs) == 1) and _look_like_ids(pairs, names)


def may_be_joined_ids(labels: Iterable[str]) -> bool:
    """Tells whether labels such as `3,1` can as well be lists of ids in any order. No list has an id twice."""
    names = sorted({label.strip() for label in labels})
    if any("." in name for name in names):
        return False
    pairs = _comma_pairs(names)
    return all(first != last for first, last in pairs) and _look_like_ids(pairs, names)


def _comma_pairs(names: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for name in names:
        first, comma, last = name.partition(",")
        if comma:
            pairs.append((first.strip(), last.strip()))
    return pairs


def _look_like_ids(pairs: list[tuple[str, str]], names: list[str]) -> bool:
    """What follows the commas must be no usual decimals, and must mostly occur alone or before a comma too."""
    firsts = {first for first, _ in pairs}
    lasts = {last for _, last in pairs}
    look_like_decimals = lasts <= _USUAL_DECIMALS or any(re.match(r"0\d", last) for last in lasts)
    occur_elsewhere = len(lasts & {*names, *firsts}) > len(lasts) / 2
    return not look_like_decimals and occur_elsewhere


def _has_reused_name(names: Iterable[str], uses: Counter[str]) -> bool:
    return any(uses[name] > 1 for name in names)


def _parse_printed_list(text: str) -> str | list[str]:
    """Returns the items of a list of numbers or of quoted names, and any other text as it is."""
    inner = _inside_brackets(text, ("[]", "{}", "()"))
    if inner is None:
        return text
    # `(1)` is more likely a name than a list.
    if _NUMBERS.fullmatch(inner) and (text.lstrip().startswith("[") or "," in inner or not inner):
        return inner.replace(",", " ").split()
    if _QUOTED_ITEMS.fullmatch(inner):
        return _split_items(inner)
    return text


def _inside_brackets(text: str, bracket_pairs: tuple[str, ...]) -> str | None:
    text = text.strip()
    if text[:1] + text[-1:] in bracket_pairs:
        return text[1:-1]
    return None


def _split_items(inner: str) -> list[str]:
    return [bare or _unquote(quoted) for quoted, bare in _LIST_ITEM.findall(inner)]


def _unquote(item: str) -> str:
    if "\\" in item:
        with suppress(SkipRow):
            return str(parse_cell(item, "labels"))
    return item[1:-1]
