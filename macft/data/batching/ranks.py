"""Divides examples among data-parallel ranks, so that the busiest rank has as little to compute as it can."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from macft.data.batching.prefix_levels import sorted_by_prefix
from macft.data.batching.prefix_tree import TokenSequence
from macft.data.examples import Examples

_Parts = list[list[int]]
"""The indices of each rank's examples."""


def assign_to_ranks(examples: Examples, indices: Sequence[int], ranks: int, shares_prefixes: bool) -> _Parts:
    """Returns each rank's part of these examples. Those with a common prefix stay together where that saves time."""
    by_length = _divide_by_length(examples, indices, ranks)
    if ranks == 1 or len(indices) <= ranks or not shares_prefixes:
        return by_length
    by_prefix = _divide_by_prefix(examples, indices, ranks)
    if _largest_load(examples, by_prefix) < _largest_load(examples, by_length):
        return by_prefix
    return by_length


def _divide_by_length(examples: Examples, indices: Sequence[int], ranks: int) -> _Parts:
    """Gives each example, the longest first, to the rank with the fewest tokens so far."""
    token_counts = examples.token_counts(indices)
    longest_first = sorted(zip(token_counts, indices), reverse=True)
    parts: _Parts = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for token_count, index in longest_first:
        rank = loads.index(min(loads))
        parts[rank].append(index)
        loads[rank] += token_count
    return parts


def _divide_by_prefix(examples: Examples, indices: Sequence[int], ranks: int) -> _Parts:
    """Sorts the examples by prefix, and cuts them into runs of which the largest has the fewest distinct tokens."""
    indices = sorted_by_prefix(examples, indices)
    token_counts = examples.token_counts(indices)
    cumulative_tokens = np.cumsum(_added_tokens(examples, indices))

    def end_of_run(start: int, max_load: int) -> int:
        if start == len(indices):
            return start
        # A rank computes all of its first example, whatever that shares with the one before.
        tokens_before = cumulative_tokens[start] - token_counts[start]
        return int(np.searchsorted(cumulative_tokens, tokens_before + max_load, "right"))

    def edges_within(max_load: int) -> list[int]:
        """Gives each rank in turn as many examples as it can take."""
        edges = [0]
        for _ in range(ranks):
            edges.append(end_of_run(edges[-1], max_load))
        return edges

    def fits(max_load: int) -> bool:
        return edges_within(max_load)[-1] == len(indices)

    # This is a binary search for the least load with which the ranks can take every example.
    loads = range(sum(token_counts))
    least_load = bisect_left(loads, True, lo=max(token_counts), key=fits)
    edges = edges_within(least_load)
    return [indices[start:stop] for start, stop in pairwise(edges)]


def _largest_load(examples: Examples, parts: _Parts) -> int:
    """Counts the distinct tokens of the busiest rank."""
    loads = []
    for part in parts:
        added_tokens = _added_tokens(examples, sorted_by_prefix(examples, part))
        loads.append(int(added_tokens.sum()))
    return max(loads)


def _added_tokens(examples: Examples, indices: Sequence[int]) -> np.ndarray:
    """Counts each example's tokens, without those that it shares with the one before: (indices,)."""
    added = np.array(examples.token_counts(indices), np.int64)
    first_sequences = (_first_sequence(examples, index) for index in indices)
    for number, (previous, sequence) in enumerate(pairwise(first_sequences), 1):
        added[number] -= sequence.shared_with(previous)
    return added


def _first_sequence(examples: Examples, index: int) -> TokenSequence:
    """Returns the keys of an example's first sequence, in a form that can be compared with another's."""
    span = examples.spans(index)[0]
    return TokenSequence(examples.keys[span], loss_positions=np.empty(0, int))
