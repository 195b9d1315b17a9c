"""The order of a pipeline's work and messages, with threads for ranks and sends that wait for their receives."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from macft.backends.transport import HostTransport
from macft.runtime.pipeline import Pipeline
from tests.support.stages import Doubling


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


class FullTransport(HostTransport):
    """Has no room for the array with this number."""

    def __init__(self, stages, fails_at):
        super().__init__(stages)
        self._allocations_left = fails_at

    def allocate(self, shape, dtype_name):
        self._allocations_left -= 1
        if not self._allocations_left:
            raise MemoryError
        return super().allocate(shape, dtype_name)


def run(ranks, groups, fails_at=None, full_at=None):
    wires = defaultdict(queue.Queue)
    links = [Link(rank, ranks, wires) for rank in range(ranks)]
    transports = [FullTransport(link, (full_at or {}).get(link.rank, 0)) for link in links]
    stages = [Doubling(transport, (fails_at or {}).get(rank)) for rank, transport in enumerate(transports)]
    for key in np.ndindex(ranks, ranks):
        wires[*key, "values"] = queue.Queue()
        wires[*key, "taken"] = queue.Queue()
    build_groups = [lambda n=n: [np.full((1, n + 1), n, np.float32)] * 2 for n in range(groups)]
    with ThreadPoolExecutor(ranks) as pool:
        pipelines = (Pipeline(stage, link, lambda: None, lambda _: True) for stage, link in zip(stages, links))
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


@pytest.mark.parametrize("allocation", [1, 2, 5, 8])
@pytest.mark.parametrize("rank", range(3))
def test_nothing_is_sent_to_a_rank_that_has_no_room_for_it(rank, allocation):
    _, errors = run(3, 4, full_at={rank: allocation})
    assert [type(error) for error in errors] == [MemoryError if r == rank else type(None) for r in range(3)]
