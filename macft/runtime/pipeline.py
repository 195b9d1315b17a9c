"""Groups of micro-batches through a model whose blocks may be streamed, or lie on several ranks.

Each rank goes forward until the later ones have work, and then takes one group forward and one back in turn. A send
may wait for its receive, so both ends of a link make theirs in the same order. A rank that fails still takes part,
with empty messages, so that all reach the point where they agree on what to do.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from macft.backends.model_runner import BoundaryActivations, Goal, ModelRunner
from macft.backends.process_group import ProcessGroup
from macft.data.batching.batches import MicroBatch

Result = TypeVar("Result")
MakeGroup = Callable[[], list[MicroBatch]]
Message = list[BoundaryActivations] | None
"""None after a failure."""
_MOST_AXES = 6


class Pipeline:
    def __init__(
        self,
        backend: ModelRunner,
        ranks: ProcessGroup,
        watch: Callable[[], None],
        is_recoverable: Callable[[Exception], bool],
    ) -> None:
        """`ranks` are those that each hold a part of the model."""
        self._backend, self._ranks, self._watch, self._is_recoverable = backend, ranks, watch, is_recoverable
        self._before = ranks.rank - 1 if ranks.rank else None
        self._after = ranks.rank + 1 if ranks.rank + 1 < ranks.size else None
        self._is_broken = False
        self._failure: Exception | None = None

    def train(self, groups: Sequence[MakeGroup], loss_scale: float) -> None:
        ahead = min(self._ranks.size - 1 - self._ranks.rank, len(groups))
        waiting: deque[list[Any] | None] = deque()

        def forward(make: MakeGroup, inputs: Message) -> None:
            waiting.append(self._forward(make, inputs, "gradient"))

        def backward() -> Message:
            received, tapes = self._receive(self._after), waiting.popleft() or []
            grads = None if self._after is None else [crossing.values for crossing in received or ()]
            return self._attempt(
                lambda: list(map(BoundaryActivations, self._backend.backward(tapes, grads, loss_scale)))
            )

        for make in groups[:ahead]:
            forward(make, self._receive(self._before))
        inputs = self._receive(self._before) if ahead < len(groups) else None
        for number in range(ahead, len(groups)):
            forward(groups[number], inputs)
            grads = backward()
            inputs = self._receive(self._before) if number + 1 < len(groups) else None
            self._send(grads, self._before)
        for _ in range(ahead):
            self._send(backward(), self._before)
        self._raise_failure()

    def results(self, groups: Sequence[MakeGroup], goal: Goal) -> Iterator[list[np.ndarray]]:
        """For each group, its micro-batches' on the last rank, and none on the others."""
        for make in groups:
            tapes = self._forward(make, self._receive(self._before), goal) or []
            found = self._attempt(partial(self._backend.results, tapes, goal)) if self._after is None else None
            del tapes
            yield found or []
        self._raise_failure()

    def _forward(self, make: MakeGroup, inputs: Message, goal: Goal) -> list[Any] | None:
        tapes = self._attempt(lambda: self._backend.forward(make(), inputs, goal), watches=self._after is not None)
        if self._after is not None:
            self._send(self._attempt(lambda: self._backend.boundary_activations(tapes or [])), self._after)
        return tapes

    def _attempt(self, work: Callable[[], Result], *, watches: bool = True) -> Result | None:
        if self._is_broken:
            return None
        try:
            result = work()
            if watches:
                self._watch()
        except Exception as error:
            if self._ranks.size == 1 or not self._is_recoverable(error):
                raise
            self._is_broken, self._failure = True, error.with_traceback(None)
            return None
        return result

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _send(self, message: Message, to: int | None) -> None:
        if to is None:
            return
        self._ranks.send(np.array([-1 if message is None else len(message)], np.int32), to)
        for crossing in message or ():
            shape = crossing.values.shape
            self._ranks.send(np.array([crossing.width, *shape, *[0] * (_MOST_AXES - len(shape))], np.int32), to)
            self._ranks.send(np.ascontiguousarray(crossing.values), to)

    def _receive(self, source: int | None) -> Message:
        if source is None:
            return None
        count, message = int(self._ranks.receive((1,), "int32", source)[0]), []
        self._is_broken |= count < 0
        for _ in range(count):
            width, *shape = self._ranks.receive((1 + _MOST_AXES,), "int32", source).tolist()
            message.append(
                BoundaryActivations(self._ranks.receive(tuple(filter(None, shape)), "float32", source), width)
            )
        return message
