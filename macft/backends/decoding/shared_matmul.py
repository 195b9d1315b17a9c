"""Batching rows that each need a pass of their own, since only the library knows the form of their caches.

Each pass is a coroutine, which waits at every linear layer. There, one product serves all the rows.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from itertools import accumulate, pairwise
from typing import Any

from greenlet import getcurrent, greenlet

from macft.data.batching.objectives import Array


class SharedProducts:
    def __init__(self, concatenate: Callable[[list[Array]], Array]) -> None:
        self._concatenate = concatenate
        self._passes: list[greenlet] = []

    @property
    def is_running(self) -> bool:
        """Whether the code that asks is one of the passes."""
        return bool(self._passes) and getcurrent() in self._passes

    def product(self, layer: object, compute: Callable[..., Array], *inputs: Array) -> Array:
        """`compute(*inputs)`, which must treat each entry of their first axis by itself."""
        return self._leader.switch((layer, compute, inputs))

    def run(self, passes: Sequence[Callable[[], Array]]) -> list[Array]:
        self._leader = getcurrent()
        self._passes = runs = [greenlet(one) for one in passes]
        try:
            given: dict[greenlet, Any] = {}
            for run in runs:
                run.gr_context = copy_context()
                given[run] = run.switch()
            while waiting := [run for run in runs if not run.dead]:
                layer, compute, _ = given[waiting[0]]
                group = [run for run in waiting if given[run][0] is layer]
                inputs = [given[run][2] for run in group]
                outputs = compute(*(self._concatenate(list(parts)) for parts in zip(*inputs)))
                for run, span in zip(group, pairwise(accumulate((len(own[0]) for own in inputs), initial=0))):
                    given[run] = run.switch(outputs[slice(*span)])
            return list(given.values())
        finally:
            self._passes = []
            for run in filter(None, runs):
                run.throw()
