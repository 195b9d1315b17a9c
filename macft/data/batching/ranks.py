"""Divides examples among data-parallel ranks, so that the busiest rank has as little to compute as it can."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from macft.data.batching.prefix_levels import sorted_by_prefix
from macft.data.batching.prefix_tree import TokenSequence
from macft.data.examples import Examples


def assign_to_ranks(examples: Examples, indices: Sequence[int], ranks: int, shares_prefixes: bool) -> list[list[int]]:
    """Returns each rank's part of these examples. Those with a common prefix stay together where that saves time."""
    by_length = _divide_by_length(examples, indices, ranks)
    if ranks == 1 or len(indices) <= ranks or not shares_prefixes:
        return by_length
    by_prefix = _divide_by_prefix(examples, sorted_by_prefix(examples, indices), ranks)

    def largest_load(parts: list[list[int]]) -> int:
        return max(int(_added_tokens(examples, sorted_by_prefix(examples, part)).sum()) for part in parts)

    return min(by_length, by_prefix, key=largest_load)


def _divide_by_length(examples: Examples, indices: Sequence[int], ranks: int) -> list[list[int]]:
    """Gives each example, the longest first, to the rank with the fewest tokens so far."""
    parts: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for token_count, index in sorted(zip(examples.token_counts(indices), indices), reverse=True):
        rank = loads.index(min(loads))
        parts[rank].append(index)
        loads[rank] += token_count
    return parts


def _divide_by_prefix(examples: Examples, sorted_indices: list[int], ranks: int) -> list[list[int]]:
    """Cuts examples that are sorted by prefix into runs, of which the largest has the fewest distinct tokens."""
    token_counts = examples.token_counts(sorted_indices)
    cumulative_tokens = np.cumsum(_added_tokens(examples, sorted_indices))

    def edges_within(max_load: int) -> list[int]:
        edges = [0]
        for _ in range(ranks):
            start = edges[-1]
            stop = start
            if start < len(sorted_indices):
                # A rank computes all of its first example, whatever that shares with the one before.
                tokens_before = cumulative_tokens[start] - token_counts[start]
                stop = int(np.searchsorted(cumulative_tokens, tokens_before + max_load, "right"))
            edges.append(stop)
        return edges

    def fits(max_load: int) -> bool:
        return edges_within(max_load)[-1] == len(sorted_indices)

    least_load = bisect_left(range(sum(token_counts)), True, lo=max(token_counts), key=fits)
    return [sorted_indices[start:stop] for start, stop in pairwise(edges_within(least_load))]


def _added_tokens(examples: Examples, indices: list[int]) -> np.ndarray:
    """Counts each example's tokens, without those that it shares with the one before: (indices,)."""
    added = np.array(examples.token_counts(indices), np.int64)
    first_sequences = (_first_sequence(examples, index) for index in indices)
    for number, (previous, sequence) in enumerate(pairwise(first_sequences), 1):
        added[number] -= sequence.shared_with(previous)
    return added


def _first_sequence(examples: Examples, index: int) -> TokenSequence:
    keys = examples.keys[examples.spans(index)[0]]
    return TokenSequence(keys, loss_positions=np.empty(0, int))
