"""CUDA graphs for small micro-batches, whose kernels the host could not launch as fast as the device runs them.

The forward pass is one graph and the backward pass another, so any loss can run between them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from macft.backends.torch.layers.attention import VarlenLayout
from macft.backends.torch.model import DeviceBatch
from macft.backends.torch.resident import ResidentPasses
from macft.errors import first_line
from macft.notices import notice

_MAX_RECORDINGS = 48


@dataclass(frozen=True)
class _Recording:
    """The two graphs for one shape of micro-batch, with the tensors that they read and write."""

    inputs: list[Tensor]
    hidden: Tensor
    """(tokens, hidden_size): where the forward graph leaves the final hidden states."""
    grad: Tensor
    """(tokens, hidden_size): where the backward graph takes the gradient w.r.t. them from."""
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class CudaGraphs:
    """Captures the passes for each shape that it meets a second time, and replays them from then on."""

    def __init__(self, passes: ResidentPasses) -> None:
        self._passes = passes
        self._capture_stream = torch.cuda.Stream()
        # One memory pool serves all, since a forward graph is always followed at once by its own backward graph.
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._shapes_seen: set[tuple[int, ...]] = set()
        self._max_recordings = _MAX_RECORDINGS

    def run(self, batch: DeviceBatch, loss_gradient: Callable[[Tensor], Tensor]) -> bool:
        """Adds the micro-batch's gradient and returns True, or returns False to leave that to the caller.

        `loss_gradient` maps the final hidden states, (tokens, hidden_size), to the gradient w.r.t. them.
        """
        assert isinstance(batch.layout, VarlenLayout)
        if batch.images:  # Their number of tokens would be one more dimension of the shapes.
            return False
        inputs = [batch.embedding_indices, batch.position_ids, *batch.embedding_rows]
        optional_inputs = (batch.dropout_keys, batch.is_long, batch.token_type_ids)
        inputs += [tensor for tensor in optional_inputs if tensor is not None]
        inputs += batch.layout.index_tensors
        lengths = [len(tensor) for tensor in inputs]
        shape = (*lengths, *batch.layout.sizes.tolist())
        if shape not in self._recordings and not self._try_recording(shape, inputs, batch):
            return False

        recording = self._recordings[shape]
        for recorded_input, new_input in zip(recording.inputs, inputs):
            recorded_input.copy_(new_input)
        recording.forward.replay()
        recording.grad.copy_(loss_gradient(recording.hidden))
        recording.backward.replay()
        return True

    def _try_recording(self, shape: tuple[int, ...], inputs: list[Tensor], batch: DeviceBatch) -> bool:
        # A shape's first run may compile and tune kernels, which a graph cannot hold.
        if shape not in self._shapes_seen or len(self._recordings) >= self._max_recordings:
            self._shapes_seen.add(shape)
            return False
        try:
            self._recordings[shape] = self._record(inputs, batch)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # Capturing runs nothing, so the gradient is untouched.
            if self._passes.runtime.strict:
                raise
            notice(f"CUDA graphs do not work here ({first_line(error)}), so small steps are slower.")
            self._max_recordings = 0
            return False
        return True

    def _record(self, inputs: list[Tensor], batch: DeviceBatch) -> _Recording:
        forward_graph = torch.cuda.CUDAGraph()
        backward_graph = torch.cuda.CUDAGraph()
        # One buffer serves for the hidden states and their gradient, since the loss has read the former by then.
        embeddings = batch.embedding_rows[0]
        buffer = embeddings.new_empty((len(batch.embedding_indices), embeddings.shape[1]))

        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            forward_graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                hidden = self._passes.forward(batch)
                buffer.copy_(hidden)
            finally:
                forward_graph.capture_end()
            backward_graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._passes.backward(hidden, buffer)
            finally:
                backward_graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._capture_stream)
        return _Recording(inputs, hidden=buffer, grad=buffer, forward=forward_graph, backward=backward_graph)
