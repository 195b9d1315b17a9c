"""Chooses which examples make up each optimizer step. It depends on the data, the batch size and the seed alone."""

import math
from collections.abc import Sequence

import numpy as np

from macft.data.batching.bundles import in_bundles
from macft.data.batching.prefix_groups import PrefixGroups


class DataOrder:
    """A shuffle that gives every example once an epoch. An epoch's last step may be smaller.

    With `groups`, it shuffles bundles of examples that share a prefix, so that a step computes the prefix once.
    """

    def __init__(self, count: int, batch_size: int, seed: int, groups: PrefixGroups | None = None) -> None:
        self.batch_size = batch_size
        self.steps_per_epoch = math.ceil(count / batch_size)
        self.groups = groups
        self._count = count
        self._seed = seed
        self._epoch: int | None = None
        self._permutation = np.empty(0, int)

    def epoch(self, number: int) -> np.ndarray:
        """Returns the examples' indices in this epoch's order. Epochs count from 0."""
        if number != self._epoch:
            generator = np.random.default_rng([self._seed, 1, number])
            permutation = generator.permutation(self._count)
            if self.groups:
                permutation = in_bundles(permutation, self.groups.group_of_example, self.batch_size, generator)
            self._permutation = permutation
            self._epoch = number
        return self._permutation

    def step_starts(self, epoch: int) -> np.ndarray:
        """Returns where each of this epoch's steps begins in its order: (steps_per_epoch,)."""
        return np.arange(self.steps_per_epoch) * self.batch_size

    def step(self, step: int) -> list[int]:
        """Returns the indices of this step's examples. Steps count from 1."""
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        start = step_in_epoch * self.batch_size
        return self.epoch(epoch)[start : start + self.batch_size].tolist()

    def saved_tokens(self, epoch: int) -> np.ndarray:
        """Returns, in this epoch's order, the tokens that each example shares with its bundle: (examples,).

        It is 0 for the first example of each bundle in a step, which computes them.
        """
        if not self.groups:
            return np.zeros(self._count, int)
        indices = self.epoch(epoch)
        groups = self.groups.group_of_example[indices]
        continues_bundle = np.diff(groups, prepend=-1) == 0
        continues_bundle[:: self.batch_size] = False  # A step shares nothing with the one before.
        return self.groups.prefix_lengths[indices] * continues_bundle


class RowOrder(DataOrder):
    """A shuffle of whole rows: a step has `batch_size` rows, each with all of its examples in their own order."""

    def __init__(self, rows: np.ndarray, batch_size: int, seed: int) -> None:
        """rows: (examples,), as `Examples.rows`."""
        super().__init__(len(rows), batch_size, seed)
        self._first_examples = np.flatnonzero(np.diff(rows, prepend=-1))
        self._example_counts = np.diff(self._first_examples, append=len(rows))
        self._row_order = DataOrder(len(self._first_examples), batch_size, seed)
        self.steps_per_epoch = self._row_order.steps_per_epoch

    def epoch(self, number: int) -> np.ndarray:
        return self._examples_of(self._row_order.epoch(number))

    def step_starts(self, epoch: int) -> np.ndarray:
        counts = self._example_counts[self._row_order.epoch(epoch)]
        return (np.cumsum(counts) - counts)[:: self.batch_size]

    def step(self, step: int) -> list[int]:
        return self._examples_of(np.array(self._row_order.step(step))).tolist()

    def _examples_of(self, rows: np.ndarray) -> np.ndarray:
        counts = self._example_counts[rows]
        starts = np.cumsum(counts) - counts
        return np.repeat(self._first_examples[rows] - starts, counts) + np.arange(counts.sum())


def group_micro_batches(
    micro_batches: Sequence[list[int]], token_counts: Sequence[int], max_tokens: int
) -> list[list[list[int]]]:
    """Groups consecutive micro-batches, with up to `max_tokens` in each group. A larger one goes alone."""
    groups: list[list[list[int]]] = []
    group_tokens = 0
    for micro_batch, token_count in zip(micro_batches, token_counts):
        group_tokens += token_count
        if not groups or group_tokens > max_tokens:
            groups.append([])
            group_tokens = token_count
        groups[-1].append(micro_batch)
    return groups
