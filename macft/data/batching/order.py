"""Chooses which examples make up each optimizer step. It depends on the data, the batch size and the seed alone."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from macft.data.batching.bundles import in_bundles
from macft.data.batching.prefix_groups import PrefixGroups
from macft.data.batching.repeats import Repeats
from macft.data.examples import Examples


class FirstOccurrences(NamedTuple):
    """Some examples, in the order in which training first meets them."""

    indices: np.ndarray
    steps: np.ndarray
    """The step in which each of `indices` first occurs."""


class DataOrder:
    """A shuffle that gives every example once an epoch, or as often as `repeats` says. Its last step may be smaller.

    With `groups`, it shuffles bundles of examples that share a prefix, so that a step computes the prefix once.
    """

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: int,
        groups: PrefixGroups | None = None,
        repeats: Repeats | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.epoch_size = count
        """How many of what `batch_size` counts are in an epoch."""
        self.epochs_to_reach_all = 1
        if repeats:
            self.epoch_size = repeats.epoch_size
            self.epochs_to_reach_all = repeats.epochs_to_reach_all
        self.steps_per_epoch = math.ceil(self.epoch_size / batch_size)
        self.groups = groups
        self._repeats = repeats
        self._count = count
        self._seed = seed
        self._epoch: int | None = None
        self._permutation = np.empty(0, int)

    @property
    def mean_counts(self) -> np.ndarray:
        """(examples,): how often each occurs in an epoch, on average."""
        if self._repeats:
            return self._repeats.mean_counts
        return np.ones(self._count)

    def epoch(self, number: int) -> np.ndarray:
        """Returns the examples' indices in this epoch's order. Epochs count from 0."""
        if number != self._epoch:
            self._permutation = self._shuffle(number)
            self._epoch = number
        return self._permutation

    def _shuffle(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([self._seed, 1, epoch])
        if self.groups:
            counts = self._repeats.counts(epoch) if self._repeats else np.ones(self._count, int)
            shuffled = generator.permutation(self._count)
            return in_bundles(shuffled, self.groups.group_of_example, counts, self.batch_size, generator)
        if self._repeats:
            return self._repeats.shuffled(epoch, self.batch_size, generator)
        return generator.permutation(self._count)

    def first_occurrences(self) -> Iterator[FirstOccurrences]:
        """Yields, for each epoch until all the examples have had a turn, those that no earlier epoch has."""
        is_seen = np.zeros(self._count, bool)
        for epoch in range(self.epochs_to_reach_all):
            indices = self.epoch(epoch)
            _, first_places = np.unique(indices, return_index=True)
            places = np.sort(first_places[~is_seen[indices[first_places]]])
            is_seen[indices] = True
            steps_in_epoch = np.searchsorted(self.step_starts(epoch), places, "right")
            yield FirstOccurrences(indices[places], epoch * self.steps_per_epoch + steps_in_epoch)

    def reached(self, steps: int) -> FirstOccurrences:
        """Returns the examples that a run of this many steps trains on."""
        by_epoch = list(islice(self.first_occurrences(), math.ceil(steps / self.steps_per_epoch)))
        indices = np.concatenate([epoch.indices for epoch in by_epoch])
        first_steps = np.concatenate([epoch.steps for epoch in by_epoch])
        is_reached = first_steps <= steps
        return FirstOccurrences(indices[is_reached], first_steps[is_reached])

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
        indices = self.epoch(epoch)
        if not self.groups:
            return np.zeros(len(indices), int)
        groups = self.groups.group_of_example[indices]
        continues_bundle = np.diff(groups, prepend=-1) == 0
        continues_bundle[:: self.batch_size] = False  # A step shares nothing with the one before.
        return self.groups.prefix_lengths[indices] * continues_bundle


class RowOrder(DataOrder):
    """A shuffle of whole rows: a step has `batch_size` rows, each with all of its examples in their own order."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        super().__init__(len(examples), batch_size, seed)
        self._first_examples = np.flatnonzero(np.diff(examples.rows, prepend=-1))
        self._example_counts = np.diff(self._first_examples, append=len(examples))
        repeats = None
        if examples.repeats is not None and examples.sources is not None:
            repeats = Repeats(examples.repeats[self._first_examples], examples.sources[self._first_examples], seed)
        self._row_order = DataOrder(len(self._first_examples), batch_size, seed, repeats=repeats)
        self.epoch_size = self._row_order.epoch_size
        self.steps_per_epoch = self._row_order.steps_per_epoch
        self.epochs_to_reach_all = self._row_order.epochs_to_reach_all

    @property
    def mean_counts(self) -> np.ndarray:
        return np.repeat(self._row_order.mean_counts, self._example_counts)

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


def order_of(
    examples: Examples, batch_size: int, seed: int, *, by_row: bool = False, groups: PrefixGroups | None = None
) -> DataOrder:
    """Returns the order of training examples, with their repeats. `by_row` is `Task.steps_by_row`."""
    if by_row:
        return RowOrder(examples, batch_size, seed)
    repeats = None
    if examples.repeats is not None and examples.sources is not None:
        repeats = Repeats(examples.repeats, examples.sources, seed, groups.group_of_example if groups else None)
    return DataOrder(len(examples), batch_size, seed, groups, repeats)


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
