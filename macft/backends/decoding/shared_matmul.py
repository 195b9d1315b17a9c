"""Batches the matmuls of rows that each need a forward pass of their own, since only the library knows their caches.

Each pass is a coroutine, which pauses at every linear layer. There, one matmul serves all the rows.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import NamedTuple

from greenlet import getcurrent, greenlet

from macft.data.batching.objectives import Array


class _Request(NamedTuple):
    """What a paused pass is waiting to have computed."""

    layer: object
    compute: Callable[..., Array]
    inputs: tuple[Array, ...]


class SharedMatmul:
    """Runs several forward passes together, and joins the inputs that they give to the same layer."""

    def __init__(self, concatenate: Callable[[list[Array]], Array]) -> None:
        self._concatenate = concatenate
        self._coroutines: list[greenlet] = []

    @property
    def is_running(self) -> bool:
        """Whether the code that asks is inside one of the passes."""
        return bool(self._coroutines) and getcurrent() in self._coroutines

    def matmul(self, layer: object, compute: Callable[..., Array], *inputs: Array) -> Array:
        """Returns `compute(*inputs)`, from within a pass. It must treat each entry of the first axis independently."""
        return self._scheduler.switch(_Request(layer, compute, inputs))

    def run(self, passes: Sequence[Callable[[], Array]]) -> list[Array]:
        """Runs the passes to their ends, and returns their results."""
        self._scheduler = getcurrent()
        coroutines = [greenlet(forward_pass) for forward_pass in passes]
        self._coroutines = coroutines
        try:
            # What each coroutine last handed over: a request while it is paused, and its result once it has ended.
            latest = {}
            for coroutine in coroutines:
                coroutine.gr_context = copy_context()
                latest[coroutine] = coroutine.switch()
            while True:
                paused = [coroutine for coroutine in coroutines if not coroutine.dead]
                if not paused:
                    return list(latest.values())
                layer = latest[paused[0]].layer
                at_this_layer = [coroutine for coroutine in paused if latest[coroutine].layer is layer]
                outputs = self._compute_together([latest[coroutine] for coroutine in at_this_layer])
                for coroutine, output in zip(at_this_layer, outputs):
                    latest[coroutine] = coroutine.switch(output)
        finally:
            self._coroutines = []
            # After an error, unwind the passes that are still paused. A greenlet is true while it is.
            for coroutine in coroutines:
                if coroutine:
                    coroutine.throw()

    def _compute_together(self, requests: list[_Request]) -> list[Array]:
        """Computes requests for one layer in a single call, and returns each one's rows of the output."""
        inputs_by_argument = zip(*(request.inputs for request in requests))
        joined_inputs = [self._concatenate(list(inputs)) for inputs in inputs_by_argument]
        joined_output = requests[0].compute(*joined_inputs)
        outputs = []
        start = 0
        for request in requests:
            end = start + len(request.inputs[0])
            outputs.append(joined_output[start:end])
            start = end
        return outputs
