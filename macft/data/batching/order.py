"""Which examples make up each optimizer step, and each rank's part of them. It depends on the seed alone."""

from collections.abc import Callable, Sequence

import numpy as np


class Order:
    """Every example once an epoch. An epoch's last step may be smaller."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self._count, self.batch_size, self._seed = count, batch_size, seed
        self.steps_per_epoch = -(-count // batch_size)
        self._held: tuple[int, np.ndarray] | None = None

    def epoch(self, number: int) -> np.ndarray:
        if self._held is None or self._held[0] != number:
            self._held = number, np.random.default_rng([self._seed, 1, number]).permutation(self._count)
        return self._held[1]

    def step(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        return self.epoch(epoch)[place * self.batch_size : (place + 1) * self.batch_size].tolist()


def share_out(examples: Sequence[int], tokens: Sequence[int], ranks: int) -> list[list[int]]:
    """Gives each example, the longest first, to the rank with the fewest tokens so far."""
    parts: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for count, example in sorted(zip(tokens, examples), reverse=True):
        rank = loads.index(min(loads))
        parts[rank].append(example)
        loads[rank] += count
    return parts


def in_groups(parts: Sequence[list[int]], tokens: Sequence[int], cap: int) -> list[list[list[int]]]:
    """Runs of micro-batches with up to `cap` tokens in each. A larger one goes alone."""
    groups: list[list[list[int]]] = []
    held = 0
    for part, count in zip(parts, tokens):
        if not groups or (held := held + count) > cap:
            groups.append([])
            held = count
        groups[-1].append(part)
    return groups


def cheapest_cuts(costs: np.ndarray, reach: Callable[[int], int]) -> list[slice]:
    """Cuts a list into spans. One that begins at `start` costs `costs[start]`, and may end up to `reach(start)`."""
    count = len(costs)
    if not count or reach(0) == count:
        return [slice(0, count)] * bool(count)
    least, ends = np.zeros(count + 1), [0] * count
    for start in reversed(range(count)):
        stop = reach(start)
        ends[start] = stop - int(least[stop:start:-1].argmin())  # Of equals, the longest.
        least[start] = costs[start] + least[ends[start]]
    spans = [slice(0, ends[0])]
    while (start := spans[-1].stop) < count:
        spans.append(slice(start, ends[start]))
    return spans
