"""The order of a pipeline's work and messages, with threads for ranks and sends that wait for their receives."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from macft.backends.model_runner import BoundaryActivations
from macft.runtime.pipeline import Pipeline


@dataclass
class Link:
    rank: int
    size: int
    wires: dict

    def send(self, values, to):
        self.wires[self.rank, to, "values"].put(values)
        self.wires[self.rank, to, "taken"].get(timeout=10)

    def receive(self, shape, dtype, source):
        values = self.wires[source, self.rank, "values"].get(timeout=10)
        self.wires[source, self.rank, "taken"].put(True)
        assert (values.shape, values.dtype) == (shape, dtype)
        return values


class Doubling:
    """A stage that doubles its input, and so its gradient. The loss's gradient is the last stage's output."""

    def __init__(self, fails_at):
        self.held = 0
        self.most = 0
        self.grads = []
        self.calls = 0
        self.fails_at = fails_at

    def forward(self, batches, inputs, goal):
        self._count(1)
        if inputs:
            return [2 * activations.values for activations in inputs]
        return [2 * values for values in batches]

    def boundary_activations(self, tapes):
        return list(map(BoundaryActivations, tapes))

    def backward(self, tapes, grads, scale):
        self._count(-1)
        input_grads = [2 * grad for grad in grads or tapes]
        self.grads += input_grads
        return input_grads

    def _count(self, change):
        self.calls = self.calls + 1
        self.held = self.held + change
        self.most = max(self.most, self.held)
        if self.calls == self.fails_at:
            raise MemoryError


def run(ranks, groups, fails_at=None):
    stages = [Doubling((fails_at or {}).get(rank)) for rank in range(ranks)]
    wires = defaultdict(queue.Queue)
    for key in np.ndindex(ranks, ranks):
        wires[*key, "values"] = queue.Queue()
        wires[*key, "taken"] = queue.Queue()
    build_groups = [lambda n=n: [np.full((1, n + 1), n, np.float32)] * 2 for n in range(groups)]
    with ThreadPoolExecutor(ranks) as pool:
        pipelines = (Pipeline(s, Link(r, ranks, wires), lambda: None, lambda _: True) for r, s in enumerate(stages))
        futures = [pool.submit(pipeline.train, build_groups, 1.0) for pipeline in pipelines]
        errors = [future.exception() for future in futures]
    assert all(wire.empty() for wire in wires.values())
    return stages, errors


@pytest.mark.parametrize("groups", [1, 2, 3, 7])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_each_gradient_comes_back_and_few_groups_are_held(ranks, groups):
    stages, errors = run(ranks, groups)
    assert not any(errors)
    assert [grad[0, 0] for grad in stages[0].grads] == [n * 4**ranks for n in range(groups) for _ in range(2)]
    assert [stage.most for stage in stages] == [min(groups, ranks - rank) for rank in range(ranks)]


@pytest.mark.parametrize("call", [1, 2, 5, 8])
@pytest.mark.parametrize("rank", range(3))
def test_a_rank_that_runs_out_of_memory_leaves_none_waiting(rank, call):
    _, errors = run(3, 4, {rank: call})
    assert [type(error) for error in errors] == [MemoryError if r == rank else type(None) for r in range(3)]
