"""How attention, the one step that is not token-wise, finds each sequence in the flat list of distinct tokens."""

from dataclasses import dataclass

import numpy as np

from macft.data.batching.packing import FINE, USUAL, Packed, Rounding, round_up

_LEAST_TRUNK, _LEAST_FINE_TRUNK = 64, 16
_LEAST_SAVED_SLOTS, _MOST_GROUPS = 256, 4
_LEAST_SAVED_PAIRS = 6000  # Of a query and a key. On a CPU, one more group costs about as much.


@dataclass(frozen=True)
class RowGroup:
    """Right-padded rows of flat indices. A row's queries are the last of its keys."""

    queries: np.ndarray
    keys: np.ndarray
    real_keys: np.ndarray | None
    """bool, shaped as `keys`. Only an encoder needs it: causal attention never looks right, where the padding is."""


@dataclass(frozen=True)
class RowGroups:
    groups: list[RowGroup]
    back: np.ndarray
    """For each flat token, its slot among all groups' queries."""


@dataclass(frozen=True)
class Varlen:
    """For FlashAttention's variable-length form. Each sequence's own tokens attend to the whole sequence."""

    keys: np.ndarray | None
    """Flat indices, or None if nothing is shared. Unused slots point one past the last token."""
    query_starts: np.ndarray
    key_starts: np.ndarray
    longest: int


Layout = RowGroups | Varlen


def as_row_groups(packed: Packed, size: int, causal: bool, rounding: Rounding = USUAL) -> RowGroups:
    """Rows of like length form a group. A long prefix that all rows share is a group of its own."""
    rows, step = sorted(packed.places, key=len, reverse=True), 4 if rounding is FINE else 16
    trunk = min(packed.shared[1:], default=0) // step * step
    if trunk < (
        max(_LEAST_FINE_TRUNK, len(rows[0]) // 6) if rounding is FINE else max(_LEAST_TRUNK, len(rows[0]) // 3)
    ):
        trunk = 0
    groups = [(0, [rows[0][:trunk]])] if trunk else []
    groups += [(trunk, group) for group in _by_length([row for row in rows if len(row) > trunk], trunk, rounding)]
    return _laid_out(groups, size, causal, rounding)


def as_padded_rows(packed: Packed, size: int, causal: bool, context: int, rounding: Rounding = USUAL) -> RowGroups:
    """One group of whole rows, for the libraries' own code that mixes positions."""
    return _laid_out([(0, sorted(packed.places, key=len, reverse=True))], size, causal, rounding, context)


def _laid_out(
    groups: list[tuple[int, list[np.ndarray]]], size: int, causal: bool, rounding: Rounding, widest: int | None = None
) -> RowGroups:
    made, back, first_slot = [], np.zeros(size, np.int32), 0
    for start, group in groups:
        width = round_up(len(group[0]) - start, *rounding.width)
        width = max(len(group[0]), min(width, widest)) if widest else width
        keys = np.zeros((round_up(len(group), *rounding.rows), start + width), np.int32)
        real = np.zeros(keys.shape, bool)
        real[:, 0] = True  # A row that is all padding must still attend to something.
        for number, row in enumerate(group):
            keys[number, : len(row)], real[number, : len(row)] = row, True
            back[row[start:]] = first_slot + number * width + np.arange(len(row) - start)
        made.append(RowGroup(np.ascontiguousarray(keys[:, start:]), keys, None if causal else real))
        first_slot += len(keys) * width
    return RowGroups(made, back)


def as_varlen(packed: Packed, size: int, sizes_per_doubling: int) -> Varlen:
    rows = [(packed.places[index], start) for index, start in zip(packed.order, packed.shared)]
    # The padding attends to itself, so that the kernel writes every output.
    rows.append((np.arange(packed.count, size, dtype=np.int32), 0))
    rows = [(row, start) for row, start in rows if len(row) > start]
    empty = [0] * (round_up(len(packed.order), 1, 8) + 1 - len(rows))
    query_starts = np.cumsum([0, *(len(row) - start for row, start in rows), *empty], dtype=np.int32)
    key_starts = np.cumsum([0, *(len(row) for row, _ in rows), *empty], dtype=np.int32)
    keys = None
    if any(packed.shared):
        keys = np.full(round_up(int(key_starts[-1]), sizes_per_doubling, 512), size, np.int32)
        keys[: key_starts[-1]] = np.concatenate([row for row, _ in rows])
    return Varlen(keys, query_starts, key_starts, round_up(max(len(row) for row, _ in rows), 1, 256))


def _by_length(longest_first: list[np.ndarray], start: int, rounding: Rounding) -> list[list[np.ndarray]]:
    groups: list[list[np.ndarray]] = []
    for number, row in enumerate(longest_first):
        width, own, left = len(groups[-1][0]) - start if groups else 0, len(row) - start, len(longest_first) - number
        if rounding is FINE:
            saves_enough = (
                own <= 0.85 * width and (width * (start + width) - own * len(row)) * left >= _LEAST_SAVED_PAIRS
            )
        else:
            saves_enough = (
                own <= 0.7 * width and (width - own) * left >= _LEAST_SAVED_SLOTS and len(groups) < _MOST_GROUPS
            )
        if not groups or saves_enough:
            groups.append([])
        groups[-1].append(row)
    return groups


def tiles(queries: int, keys: int, window: int | None, height: int) -> list[tuple[slice, slice]]:
    """Causal attention in strips of queries, each with only the keys that it can see."""
    offset = keys - queries
    edges = [(start, min(start + height, queries)) for start in range(0, queries, height)]
    return [(slice(a, b), slice(max(0, offset + a - window + 1) if window else 0, offset + b)) for a, b in edges]
