"""Runs several micro-batches through one layer before any goes on to the next, so that they share one read of it.

The library's model owns the loop over its layers. So each micro-batch's forward pass is a coroutine, which pauses
before each layer.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context

from greenlet import getcurrent, greenlet

Wait = Callable[[int], None]
"""Pauses a forward pass until the layer with this index has its weights."""


class EndOfStage(BaseException):
    """Ends the library's forward pass after the last layer that this rank computes."""


def in_lockstep(
    passes: Sequence[Callable[[Wait], None]], holding: Callable[[int], AbstractContextManager[object]]
) -> None:
    """Runs the forward passes layer by layer.

    Each pass calls `wait(index)` before a layer, and resumes inside `holding(index)`, where the layer has its weights.
    """
    wait = getcurrent().switch
    coroutines = [greenlet(forward_pass) for forward_pass in passes]
    try:
        for coroutine in coroutines:
            coroutine.gr_context = copy_context()
            layer_index = coroutine.switch(wait)
        while not coroutines[-1].dead:
            with holding(layer_index):
                for coroutine in coroutines:
                    layer_index = coroutine.switch()
    finally:
        # After an error, unwind the passes that are still paused. A greenlet is true while it is.
        for coroutine in reversed(coroutines):
            if coroutine:
                coroutine.throw()
