"""Tells attention, convolutions and recurrences where each sequence lies in the flat list of tokens."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from macft.data.batching.padding import FINE, USUAL, Buckets, Rounding, bucket_step, round_up
from macft.data.batching.prefix_tree import PrefixTree

# One more row group is one more call of attention, so it must save enough padding. A GPU counts the padded slots
# that it saves. A CPU counts pairs of a query and a key, since there a group costs about as much as 6,000 of them.
_MAX_GROUPS = 4
_MIN_SAVED_SLOTS = 256
_MIN_SAVED_PAIRS = 6000
# A row can start a new group only if it is at most this fraction of the current group's width.
_MAX_WIDTH_RATIO = 0.7
_MAX_WIDTH_RATIO_ON_CPU = 0.85
# A prefix that only some rows share takes one more group for their suffixes. On a GPU it also brings new shapes.
_MIN_BRANCH_TOKENS = 32
_MIN_PAIRS_SAVED_BY_A_BRANCH = 1 << 17
_MIN_PAIRS_SAVED_BY_A_BRANCH_ON_CPU = 2 * _MIN_SAVED_PAIRS

_REACH_BUCKETS = Buckets(2, 64)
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
    lookahead: np.ndarray | None = None
    """(rows, query_length): how many keys after its own each query sees. It is set only if an image's token does."""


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


def as_row_groups(
    tree: PrefixTree, size: int, causal: bool, rounding: Rounding = USUAL, lookahead: np.ndarray | None = None
) -> RowGroups:
    """Groups the sequences by length. Each long prefix that several of them share becomes a row of its own.

    `lookahead` is (size,): how many of the tokens after it each token sees, where images attend in both directions.
    """
    groups = []
    for query_start, rows in sorted(_rows_by_query_start(tree, rounding, lookahead).items()):
        groups += _group_by_length(sorted(rows, key=len, reverse=True), query_start, rounding)
    layout = _pad_groups(groups, size, causal, rounding)
    if lookahead is None:
        return layout
    return replace(layout, groups=[_with_lookahead(group, lookahead) for group in layout.groups])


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


def tiles(queries: int, keys: int, window: int | None, height: int, reach: int = 0) -> list[tuple[slice, slice]]:
    """Cuts causal attention into tiles of `height` queries. Returns each one's queries, and the keys that they see.

    A query may also see up to `reach` keys after its own.
    """
    offset = keys - queries
    spans = []
    for start in range(0, queries, height):
        stop = min(start + height, queries)
        first_key = 0
        if window:
            first_key = max(0, offset + start - window + 1)
        spans.append((slice(start, stop), slice(first_key, min(keys, offset + stop + reach))))
    return spans


def reach_of(lookahead: np.ndarray | None) -> int:
    """Returns the `reach` of the tiles for queries with this lookahead. It is rounded up, so that few shapes occur."""
    if lookahead is None:
        return 0
    return round_up(int(lookahead.max()), *_REACH_BUCKETS)


def _with_lookahead(group: RowGroup, lookahead: np.ndarray) -> RowGroup:
    """A group of text alone, such as the questions after a shared image, stays causal and keeps the fused kernels."""
    of_queries = lookahead[group.queries]
    if not of_queries.any():
        return group
    return replace(group, lookahead=of_queries)


def _to_end_of_image(length: int, row: np.ndarray, lookahead: np.ndarray | None) -> int:
    """Lengthens a row's prefix until it holds every key that its queries see. Rows share an image whole, if at all."""
    if lookahead is None or not length:
        return length
    return length + int(lookahead[row[length - 1]])


def _rows_by_query_start(
    tree: PrefixTree, rounding: Rounding, lookahead: np.ndarray | None
) -> dict[int, list[np.ndarray]]:
    """Returns attention's rows of flat indices, by the position of their first query.

    Where a shared prefix is worth a row of its own, the queries of the sequences that continue it start after it.
    """
    rows_by_start = defaultdict(list)
    common_length = _to_end_of_image(_common_prefix_length(tree, rounding), tree.flat_indices[0], lookahead)
    if common_length:
        rows_by_start[0].append(tree.flat_indices[0][:common_length])

    rows = [tree.flat_indices[index] for index in tree.order]
    query_starts = np.full(len(rows), common_length)
    branches = [(0, len(rows))]
    while branches:
        first, stop = branches.pop()
        query_start = int(query_starts[first])
        shared_lengths = tree.shared_lengths[first + 1 : stop]
        if max(shared_lengths, default=0) < query_start + _MIN_BRANCH_TOKENS:
            continue
        shared_length = min(shared_lengths)
        prefix_length = _branch_prefix_length(rows[first:stop], shared_length, query_start, rounding)
        prefix_length = _to_end_of_image(prefix_length, rows[first], lookahead)
        if prefix_length:
            rows_by_start[query_start].append(rows[first][:prefix_length])
            query_starts[first:stop] = prefix_length
        forks = [place for place, length in enumerate(shared_lengths, first + 1) if length == shared_length]
        branches += pairwise([first, *forks, stop])

    for row, query_start in zip(tree.flat_indices, query_starts[np.argsort(tree.order)].tolist()):
        if len(row) > query_start:
            rows_by_start[query_start].append(row)
    return rows_by_start


def _branch_prefix_length(rows: list[np.ndarray], shared_length: int, query_start: int, rounding: Rounding) -> int:
    """Returns how much of the prefix that these rows share gets a row of its own, or 0 if that would not pay."""
    step = bucket_step(shared_length, *rounding.width)
    length = shared_length // step * step
    if length < query_start + _MIN_BRANCH_TOKENS:
        return 0
    pairs_together = sum(_attention_pairs(query_start, len(row)) for row in rows)
    pairs_apart = _attention_pairs(query_start, length) + sum(_attention_pairs(length, len(row)) for row in rows)
    min_saved_pairs = _MIN_PAIRS_SAVED_BY_A_BRANCH_ON_CPU if rounding is FINE else _MIN_PAIRS_SAVED_BY_A_BRANCH
    if pairs_together - pairs_apart < min_saved_pairs:
        return 0
    return length


def _attention_pairs(query_start: int, length: int) -> int:
    """Counts the query-key pairs of one row. A kernel skips the masked half only where every key is a query too."""
    if query_start == 0:
        return length * length // 2
    return (length - query_start) * length


def _common_prefix_length(tree: PrefixTree, rounding: Rounding) -> int:
    """Returns the length of the prefix that all sequences share, or 0 if it is too short to pay for its own group."""
    longest = max(map(len, tree.flat_indices))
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
