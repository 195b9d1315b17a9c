"""Chooses which examples make up each optimizer step, and each rank's part of them. It depends on the seed alone."""

import math
from collections.abc import Sequence

import numpy as np


class DataOrder:
    """A shuffle that gives every example once an epoch. An epoch's last step may be smaller."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.batch_size = batch_size
        self.steps_per_epoch = math.ceil(count / batch_size)
        self._count = count
        self._seed = seed
        self._epoch: int | None = None
        self._permutation = np.empty(0, int)

    def epoch(self, number: int) -> np.ndarray:
        """Returns the examples' indices in this epoch's order. Epochs count from 0."""
        if number != self._epoch:
            generator = np.random.default_rng([self._seed, 1, number])
            self._permutation = generator.permutation(self._count)
            self._epoch = number
        return self._permutation

    def step(self, step: int) -> list[int]:
        """Returns the indices of this step's examples. Steps count from 1."""
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        start = step_in_epoch * self.batch_size
        return self.epoch(epoch)[start : start + self.batch_size].tolist()


def assign_to_ranks(examples: Sequence[int], token_counts: Sequence[int], ranks: int) -> list[list[int]]:
    """Gives each example, the longest first, to the rank with the fewest tokens so far. Returns each rank's part."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for token_count, example in sorted(zip(token_counts, examples), reverse=True):
        rank = loads.index(min(loads))
        assigned[rank].append(example)
        loads[rank] += token_count
    return assigned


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
