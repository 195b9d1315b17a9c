"""Runs groups of micro-batches through a model whose layers may be streamed from disk, or split across ranks.

Training follows the 1F1B schedule: each stage runs forward passes until the later stages have work, and then takes
one group forward and one backward in turn. A send may block until its receive, so both ends of a link make their calls
in the same order. A stage that fails keeps taking part, with empty messages, so that all stages reach the point where
they agree on what to do.

The arrays go over the backend's `Transport`, and all else through the host. Over NCCL, a send that is never received
would hold up the card for ever. So the sender first names its arrays, and sends them only once the receiver has room.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from macft.backends.model_runner import BoundaryActivations, ForwardMode, ModelRunner
from macft.backends.process_group import ProcessGroup
from macft.data.batching.batches import MicroBatch

T = TypeVar("T")
BuildGroup = Callable[[], list[MicroBatch]]
"""Builds a group of micro-batches when its turn comes, so that only the groups in flight take memory."""
Message = list[BoundaryActivations] | None
"""Activations or their gradients, one entry for each micro-batch of a group. It is None after a failure."""

_FAILED = -1  # Sent in place of a message's length.
_MAX_AXES = 6  # A receiver must know each array's size in advance, so a shape is sent padded to this length.
_DTYPE_NAMES = ("float32", "float16", "bfloat16")


class Pipeline:
    """This rank's stage of a pipeline, for one call of `train` or `results`."""

    def __init__(
        self,
        model_runner: ModelRunner,
        stages: ProcessGroup,
        check_budget_and_interrupt: Callable[[], None],
        is_recoverable: Callable[[Exception], bool],
    ) -> None:
        """Each rank in `stages` holds some of the layers, in order. `check_budget_and_interrupt` may raise."""
        self._model_runner = model_runner
        self._stages = stages
        self._transport = model_runner.transport(stages)
        self._after_pass = check_budget_and_interrupt
        self._is_recoverable = is_recoverable
        self._previous_rank = stages.rank - 1 if stages.rank > 0 else None
        self._next_rank = stages.rank + 1 if stages.rank + 1 < stages.size else None
        self._is_broken = False
        """Whether this stage has failed, or has heard that another has."""
        self._failure: Exception | None = None

    def train(self, groups: Sequence[BuildGroup], loss_scale: float) -> None:
        """Runs each group forward and backward, which adds its gradient."""
        later_stages = self._stages.size - 1 - self._stages.rank
        warmup_count = min(later_stages, len(groups))
        in_flight: deque[list[object]] = deque()

        for build_group in groups[:warmup_count]:
            inputs = self._receive(self._previous_rank)
            in_flight.append(self._forward(build_group, inputs, "train"))

        inputs = self._receive(self._previous_rank) if warmup_count < len(groups) else None
        for number in range(warmup_count, len(groups)):
            in_flight.append(self._forward(groups[number], inputs, "train"))
            input_grads = self._backward(in_flight.popleft(), loss_scale)
            # The previous stage sends its next activations before it receives these gradients.
            inputs = self._receive(self._previous_rank) if number + 1 < len(groups) else None
            self._send(input_grads, self._previous_rank)
            del input_grads  # They would otherwise be held through the next group's passes.

        while in_flight:
            self._send(self._backward(in_flight.popleft(), loss_scale), self._previous_rank)
        self._raise_failure()

    def results(self, groups: Sequence[BuildGroup], mode: ForwardMode) -> Iterator[list[np.ndarray]]:
        """Yields, for each group, the outputs of its micro-batches. Every stage but the last yields empty lists."""
        for build_group in groups:
            tapes = self._forward(build_group, self._receive(self._previous_rank), mode)
            outputs = None
            if self._next_rank is None:
                outputs = self._attempt(partial(self._model_runner.outputs, tapes, mode))
            del tapes  # They would otherwise be held through the next group's forward pass.
            yield outputs or []
        self._raise_failure()

    def _forward(self, build_group: BuildGroup, inputs: Message, mode: ForwardMode) -> list[object]:
        """Runs a group through this stage's layers, sends the activations on, and returns the tapes."""

        def forward() -> list[object]:
            return self._model_runner.forward(build_group(), inputs, mode)

        # The last stage goes straight on to the loss or the outputs, and is checked after that.
        is_last_stage = self._next_rank is None
        tapes = self._attempt(forward, is_checked=not is_last_stage) or []
        if not is_last_stage:
            activations = self._attempt(partial(self._model_runner.boundary_activations, tapes))
            self._send(activations, self._next_rank)
        return tapes

    def _backward(self, tapes: list[object], loss_scale: float) -> Message:
        """Runs a group backward, from the next stage's gradients or the loss, and returns its inputs' gradients."""
        output_grads = None
        if self._next_rank is not None:
            message = self._receive(self._next_rank) or []
            output_grads = [grad.values for grad in message]

        def backward() -> Message:
            input_grads = self._model_runner.backward(tapes, output_grads, loss_scale)
            return [BoundaryActivations(grad) for grad in input_grads]

        return self._attempt(backward)

    def _attempt(self, work: Callable[[], T], *, is_checked: bool = True) -> T | None:
        """Does the work unless the pipeline is broken. A recoverable error is held back until the schedule ends."""
        if self._is_broken:
            return None
        try:
            result = work()
            if is_checked:
                self._after_pass()
        except Exception as error:
            if self._stages.size == 1 or not self._is_recoverable(error):
                raise
            self._is_broken = True
            self._failure = error.with_traceback(None)  # The traceback would hold the failed pass's arrays.
            return None
        return result

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _send(self, message: Message, destination: int | None) -> None:
        """Sends the number of arrays and a header for each. The arrays follow if the receiver says that it is ready."""
        if destination is None:
            return
        count = _FAILED if message is None else len(message)
        self._stages.send(np.array([count], np.int32), destination)
        if not message:
            return
        self._stages.send(np.array([self._header(activations) for activations in message], np.int32), destination)
        (is_ready,) = self._stages.receive((1,), "int32", destination)
        if is_ready:
            self._transport.send([activations.values for activations in message], destination)
        else:
            self._is_broken = True

    def _receive(self, source: int | None) -> Message:
        """Receives what `_send` sent. The two ends of the pipeline have no source, and get None."""
        if source is None:
            return None
        count = int(self._stages.receive((1,), "int32", source)[0])
        if count == _FAILED:
            self._is_broken = True
        if count in (_FAILED, 0):
            return []
        headers = self._stages.receive((count, 2 + _MAX_AXES), "int32", source).tolist()
        message = self._attempt(lambda: [self._allocate(header) for header in headers], is_checked=False)
        self._stages.send(np.array([message is not None], np.int32), source)
        if message is None:
            return []
        self._transport.receive([activations.values for activations in message], source)
        return message

    def _header(self, activations: BoundaryActivations) -> list[int]:
        """Returns the array's tuple length, its dtype and its padded shape."""
        shape = activations.values.shape
        dtype = _DTYPE_NAMES.index(self._transport.dtype_name(activations.values))
        return [activations.tuple_length, dtype, *shape, *[0] * (_MAX_AXES - len(shape))]

    def _allocate(self, header: list[int]) -> BoundaryActivations:
        tuple_length, dtype, *padded_shape = header
        shape = tuple(size for size in padded_shape if size)
        return BoundaryActivations(self._transport.allocate(shape, _DTYPE_NAMES[dtype]), tuple_length)
