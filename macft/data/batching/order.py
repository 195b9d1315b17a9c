"""Chooses which examples make up each optimizer step. It depends on the data, the batch size and the seed alone."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from macft.data.batching.prefix_groups import PrefixGroups, bundle_counts, bundle_size, places_within

# How many of the waiting bundles are searched for one that fills a step exactly.
_LOOKAHEAD = 32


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
                permutation = _in_bundles(permutation, self.groups, self.batch_size, generator)
            self._permutation = permutation
            self._epoch = number
        return self._permutation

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
        continues_bundle = np.diff(self.groups.group_of_example[indices], prepend=-1) == 0
        continues_bundle[:: self.batch_size] = False
        return self.groups.prefix_lengths[indices] * continues_bundle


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


class _Bundle(NamedTuple):
    group: int
    indices: list[int]


def _in_bundles(
    shuffled: np.ndarray, groups: PrefixGroups, batch_size: int, generator: np.random.Generator
) -> np.ndarray:
    """Reorders shuffled examples so that each step is made of a few bundles."""
    bundles = _shuffled_bundles(shuffled, groups, batch_size, generator)
    order = np.empty_like(shuffled)
    waiting: list[_Bundle] = []
    groups_in_step: set[int] = set()
    filled = 0
    while filled < len(order):
        room = batch_size - filled % batch_size
        if room == batch_size:
            groups_in_step.clear()
        waiting += islice(bundles, _LOOKAHEAD - len(waiting))
        group, indices = waiting.pop(_next_bundle(waiting, room, groups_in_step))
        if len(indices) > room:
            waiting.append(_Bundle(group, indices[room:]))
            indices = indices[:room]
        order[filled : filled + len(indices)] = indices
        filled += len(indices)
        groups_in_step.add(group)
    return order


def _shuffled_bundles(
    shuffled: np.ndarray, groups: PrefixGroups, batch_size: int, generator: np.random.Generator
) -> Iterator[_Bundle]:
    """Cuts each group into bundles, and yields them in a random order in which a group's are evenly spaced."""
    sizes = groups.sizes
    group = groups.group_of_example[shuffled]
    counts = bundle_counts(sizes, batch_size)[group]
    bundle_in_group = np.minimum(places_within(group) // bundle_size(batch_size), counts - 1)
    phases = generator.random(len(sizes))
    share_of_epoch = (bundle_in_group + phases[group]) / counts

    by_bundle = np.lexsort((group, share_of_epoch))
    indices = shuffled[by_bundle]
    group = group[by_bundle]
    starts_bundle = (np.diff(group, prepend=-1) != 0) | (np.diff(bundle_in_group[by_bundle], prepend=-1) != 0)
    starts = np.flatnonzero(starts_bundle)
    for start, stop in zip(starts, np.append(starts[1:], len(indices))):
        yield _Bundle(int(group[start]), indices[start:stop].tolist())


def _next_bundle(waiting: list[_Bundle], room: int, groups_in_step: set[int]) -> int:
    """Returns the place of the first bundle that fills the step exactly, or else of the first one.

    A group that the step already has is passed over, unless no other is waiting.
    """
    for place, (group, indices) in enumerate(waiting):
        if len(indices) == room and group not in groups_in_step:
            return place
    for place, (group, _) in enumerate(waiting):
        if group not in groups_in_step:
            return place
    return 0
