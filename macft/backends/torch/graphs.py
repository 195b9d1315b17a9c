"""CUDA graphs for small micro-batches, which the host could not launch as fast as the device runs them.

The sweep forward is one graph and the sweep back another, so any loss can run between them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from macft.backends.torch.layers.attention import InSequences
from macft.backends.torch.model import Context
from macft.backends.torch.passes import BlockPasses
from macft.errors import first_line
from macft.notices import notice

_MOST_GRAPHS = 48


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]
    output: Tensor
    grad: Tensor
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class Graphs:
    def __init__(self, passes: BlockPasses) -> None:
        self._passes = passes
        self._stream = torch.cuda.Stream()
        # One pool serves all: a forward graph is always followed at once by its own backward graph.
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: dict[tuple[object, ...], _Recording] = {}
        self._seen: set[tuple[object, ...]] = set()
        self._most = _MOST_GRAPHS

    def run(self, context: Context, loss: Callable[[Tensor], Tensor]) -> bool:
        """Accumulates the gradient, or returns False to leave this micro-batch to the plain sweep."""
        places, inputs = context.places, context.tensors
        assert isinstance(places, InSequences)
        shape = (*(len(tensor) for tensor in inputs), *places.sizes.tolist())
        if shape not in self._recordings:
            # A shape's first run may compile and tune kernels, which a recording cannot hold.
            if shape not in self._seen or len(self._recordings) >= self._most:
                self._seen.add(shape)
                return False
            try:
                self._recordings[shape] = self._record(inputs, context)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # Recording runs nothing, so the gradient is untouched.
                if self._passes.runtime.strict:
                    raise
                notice(f"CUDA graphs do not work here ({first_line(error)}), so small steps are slower.")
                self._most = 0
                return False
        recording = self._recordings[shape]
        for held, given in zip(recording.inputs, inputs):
            held.copy_(given)
        recording.forward.replay()
        recording.grad.copy_(loss(recording.output))
        recording.backward.replay()
        return True

    def _record(self, inputs: list[Tensor], context: Context) -> _Recording:
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # The output is not needed once the loss has read it.
        output = grad = context.tables[0].new_empty((len(context.tokens), context.tables[0].shape[1]))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                hidden = self._passes.forward(context)
                output.copy_(hidden)
            finally:
                forward.capture_end()
            backward.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._passes.backward(hidden, grad)
            finally:
                backward.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return _Recording(inputs, output, grad, forward, backward)
