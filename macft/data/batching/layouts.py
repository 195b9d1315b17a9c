"""Tells attention, convolutions and recurrences where each sequence lies in the flat list of tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from macft.data.batching.padding import FINE, USUAL, Buckets, Rounding, round_up
from macft.data.batching.prefix_tree import PrefixTree

# One more row group is one more call of attention, so it must save enough padding. A GPU counts the padded slots
# that it saves. A CPU counts pairs of a query and a key, since there a group costs about as much as 6,000 of them.
_MAX_GROUPS = 4
_MIN_SAVED_SLOTS = 256
_MIN_SAVED_PAIRS = 6000
# A row can start a new group only if it is at most this fraction of the current group's width.
_MAX_WIDTH_RATIO = 0.7
_MAX_WIDTH_RATIO_ON_CPU = 0.85

_VARLEN_SEQUENCE_BUCKETS = Buckets(1, 8)
_VARLEN_MAX_SEQLEN_BUCKETS = Buckets(1, 256)
_VARLEN_MIN_KEY_STEP = 512


@dataclass(frozen=True)
class RowGroup:
    """Right-padded rows of flat indices, for one call of attention. A row's queries are the last of its keys."""

    queries: np.ndarray
    """(rows, query_length)."""
    keys: np.ndarray
    """(rows, key_length)."""
    key_mask: np.ndarray | None
    """bool (rows, key_length), false at padding. Only an encoder needs it: causal attention never looks right."""


@dataclass(frozen=True)
class RowGroups:
    """A layout in which sequences of like length are padded to a common width."""

    groups: list[RowGroup]
    token_slots: np.ndarray
    """(tokens,): each token's slot among all groups' queries. It gathers the outputs back into the flat list."""


@dataclass(frozen=True)
class Varlen:
    """The layout of FlashAttention's variable-length form.

    A sequence's queries are the tokens that it does not share with the one before, and its keys are all its tokens.
    """

    keys: np.ndarray | None
    """The keys' flat indices, or None if nothing is shared. Unused slots point one past the last token."""
    cu_seqlens_q: np.ndarray
    """(sequences + 1,): where each sequence's queries start, and then where the last one's end."""
    cu_seqlens_k: np.ndarray
    """(sequences + 1,): the same for the keys."""
    max_seqlen: int


Layout = RowGroups | Varlen


class _UnpaddedGroup(NamedTuple):
    query_start: int
    """The positions before this one serve only as keys."""
    rows: list[np.ndarray]
    """The flat indices of each sequence, longest first."""


def as_row_groups(tree: PrefixTree, size: int, causal: bool, rounding: Rounding = USUAL) -> RowGroups:
    """Groups the sequences by length. A long prefix that all of them share becomes a group of its own."""
    rows = sorted(tree.flat_indices, key=len, reverse=True)
    prefix_length = _common_prefix_length(tree, len(rows[0]), rounding)
    groups = []
    if prefix_length:
        groups.append(_UnpaddedGroup(0, [rows[0][:prefix_length]]))
    longer_rows = [row for row in rows if len(row) > prefix_length]
    groups += _group_by_length(longer_rows, prefix_length, rounding)
    return _pad_groups(groups, size, causal, rounding)


def as_padded_rows(tree: PrefixTree, size: int, causal: bool, max_width: int, rounding: Rounding = USUAL) -> RowGroups:
    """Makes one group of whole sequences, for the libraries' own code that mixes positions."""
    rows = sorted(tree.flat_indices, key=len, reverse=True)
    return _pad_groups([_UnpaddedGroup(0, rows)], size, causal, rounding, max_width)


def as_varlen(tree: PrefixTree, size: int, sizes_per_doubling: int) -> Varlen:
    """Lays the sequences end to end. `sizes_per_doubling` says how finely the number of keys is rounded up."""
    rows = []
    query_lengths = []
    for index, shared_length in zip(tree.order, tree.shared_lengths):
        row = tree.flat_indices[index]
        if len(row) > shared_length:
            rows.append(row)
            query_lengths.append(len(row) - shared_length)
    if size > tree.token_count:
        # The padding attends to itself, so that the kernel writes every output.
        rows.append(np.arange(tree.token_count, size, dtype=np.int32))
        query_lengths.append(size - tree.token_count)
    key_lengths = [len(row) for row in rows]

    sequence_count = round_up(len(tree.order), *_VARLEN_SEQUENCE_BUCKETS) + 1  # One more holds the padding.
    empty_sequences = [0] * (sequence_count - len(rows))
    cu_seqlens_q = np.cumsum([0, *query_lengths, *empty_sequences], dtype=np.int32)
    cu_seqlens_k = np.cumsum([0, *key_lengths, *empty_sequences], dtype=np.int32)
    keys = None
    if any(tree.shared_lengths):
        key_count = int(cu_seqlens_k[-1])
        keys = np.full(round_up(key_count, sizes_per_doubling, _VARLEN_MIN_KEY_STEP), size, np.int32)
        keys[:key_count] = np.concatenate(rows)
    max_seqlen = round_up(max(key_lengths), *_VARLEN_MAX_SEQLEN_BUCKETS)
    return Varlen(keys, cu_seqlens_q, cu_seqlens_k, max_seqlen)


def tiles(queries: int, keys: int, window: int | None, height: int) -> list[tuple[slice, slice]]:
    """Cuts causal attention into tiles of `height` queries. Returns each one's queries, and the keys that they see."""
    offset = keys - queries
    spans = []
    for start in range(0, queries, height):
        stop = min(start + height, queries)
        first_key = 0
        if window:
            first_key = max(0, offset + start - window + 1)
        spans.append((slice(start, stop), slice(first_key, offset + stop)))
    return spans


def _common_prefix_length(tree: PrefixTree, longest: int, rounding: Rounding) -> int:
    """Returns the length of the prefix that all sequences share, or 0 if it is too short to pay for its own group."""
    if rounding is FINE:
        step = 4
        min_length = max(16, longest // 6)
    else:
        step = 16
        min_length = max(64, longest // 3)
    length = min(tree.shared_lengths[1:], default=0) // step * step
    if length < min_length:
        return 0
    return length


def _group_by_length(longest_first: list[np.ndarray], query_start: int, rounding: Rounding) -> list[_UnpaddedGroup]:
    """Starts a new group at each row that is so much shorter than its group's first that the saving pays for it."""
    groups: list[_UnpaddedGroup] = []
    group_width = 0
    for number, row in enumerate(longest_first):
        row_width = len(row) - query_start
        rows_left = len(longest_first) - number
        if rounding is FINE:
            saved_pairs = (group_width * (query_start + group_width) - row_width * len(row)) * rows_left
            saves_enough = row_width <= _MAX_WIDTH_RATIO_ON_CPU * group_width and saved_pairs >= _MIN_SAVED_PAIRS
        else:
            saved_slots = (group_width - row_width) * rows_left
            is_much_shorter = row_width <= _MAX_WIDTH_RATIO * group_width
            saves_enough = is_much_shorter and saved_slots >= _MIN_SAVED_SLOTS and len(groups) < _MAX_GROUPS
        if not groups or saves_enough:
            groups.append(_UnpaddedGroup(query_start, []))
            group_width = row_width
        groups[-1].rows.append(row)
    return groups


def _pad_groups(
    groups: list[_UnpaddedGroup], size: int, causal: bool, rounding: Rounding, max_width: int | None = None
) -> RowGroups:
    """Pads each group to a rectangle. Rounding up does not take a row past `max_width`."""
    padded_groups = []
    token_slots = np.zeros(size, np.int32)
    first_slot = 0
    for query_start, rows in groups:
        longest = len(rows[0])
        width = round_up(longest - query_start, *rounding.width)
        if max_width:
            width = max(longest, min(width, max_width))
        row_count = round_up(len(rows), *rounding.rows)
        keys = np.zeros((row_count, query_start + width), np.int32)
        key_mask = np.zeros(keys.shape, bool)
        key_mask[:, 0] = True  # A row that is all padding must still attend to something.
        for number, row in enumerate(rows):
            keys[number, : len(row)] = row
            key_mask[number, : len(row)] = True
            row_slot = first_slot + number * width
            token_slots[row[query_start:]] = row_slot + np.arange(len(row) - query_start)
        queries = np.ascontiguousarray(keys[:, query_start:])
        padded_groups.append(RowGroup(queries, keys, None if causal else key_mask))
        first_slot += row_count * width
    return RowGroups(padded_groups, token_slots)
