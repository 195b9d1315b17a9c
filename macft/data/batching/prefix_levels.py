"""Walks the prefix tree of a whole data set from its root, without building it or copying its tokens.

The walk goes a block of tokens at a time, and follows only the sequences that still share their prefix with another.
So it takes time in proportion to the shared tokens, and a few numbers of memory for each sequence.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from macft.data.batching.hashing import block_hashes
from macft.data.examples import Examples

BLOCK_TOKENS = 16
_BLOCKS_HASHED_AT_ONCE = 2048  # They then stay in the processor's cache.
# A collision would only put unrelated sequences side by side: a micro-batch compares the keys themselves.
_HASH_BITS = 40


class PrefixLevel(NamedTuple):
    """The nodes of the tree at one depth. A node holds the sequences whose first `length` keys are equal."""

    length: int
    members: np.ndarray
    """(members,): the numbers of the sequences that have come this far, sorted by node."""
    nodes: np.ndarray
    """(members,): each one's node, counted from 0."""
    sizes: np.ndarray
    """(members,): how many sequences are in each one's node."""


def prefix_levels(keys: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Iterator[PrefixLevel]:
    """Yields the levels of the tree of some sequences, which lie in `keys` at `starts` and have these `lengths`."""
    members = np.arange(len(starts))
    nodes = np.zeros(len(starts), np.int64)
    sizes = np.full(len(starts), len(starts))
    for length in count(BLOCK_TOKENS, BLOCK_TOKENS):
        is_shared = sizes > 1
        is_long_enough = lengths[members] >= length
        goes_on = is_shared & is_long_enough
        if not goes_on.any():
            return
        members = members[goes_on]
        block_starts = starts[members] + length - BLOCK_TOKENS
        paths = _paths(nodes[goes_on], _hashes_at(keys, block_starts))

        by_path = np.argsort(paths, kind="stable")
        members = members[by_path]
        paths = paths[by_path]
        is_new_node = np.diff(paths, prepend=paths[0]) != 0
        nodes = np.cumsum(is_new_node)
        sizes = np.bincount(nodes)[nodes]
        yield PrefixLevel(length, members, nodes, sizes)


def sorted_by_prefix(examples: Examples, indices: Sequence[int]) -> list[int]:
    """Moves the examples that have a common prefix up to the first of them. The order is otherwise kept."""
    unsorted = np.asarray(indices, np.int64)
    first_sequences = unsorted * examples.width
    starts = examples.offsets[first_sequences]
    lengths = examples.offsets[first_sequences + 1] - starts
    places = np.arange(len(unsorted))
    for level in prefix_levels(examples.keys, starts, lengths):
        # The members trade the places that they have, so that each node's follow its first.
        old_places = places[level.members]
        node_starts = np.flatnonzero(np.diff(level.nodes, prepend=-1))
        first_place_of_node = np.minimum.reduceat(old_places, node_starts)
        by_first_place = np.argsort(first_place_of_node[level.nodes], kind="stable")
        places[level.members[by_first_place]] = np.sort(old_places)
    return unsorted[np.argsort(places)].tolist()


def _paths(parents: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Packs each sequence's node and the hash of its next block into one uint64, which sorts by node.

    All three arrays are (sequences,).
    """
    high_bits = parents.astype(np.uint64) << np.uint64(_HASH_BITS)
    low_bits = hashes >> np.uint64(64 - _HASH_BITS)
    return high_bits | low_bits


def _hashes_at(keys: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Hashes the block of keys at each of `starts`."""
    blocks = sliding_window_view(keys, BLOCK_TOKENS)
    hashes = np.empty(len(starts), np.uint64)
    for first in range(0, len(starts), _BLOCKS_HASHED_AT_ONCE):
        chunk = slice(first, first + _BLOCKS_HASHED_AT_ONCE)
        hashes[chunk] = block_hashes(blocks[starts[chunk]])
    return hashes
