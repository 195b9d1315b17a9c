"""The passes for blocks that are streamed or split across ranks, and for scoring: one block at a time.

Each block is cut from autograd's graph and differentiated on its own, so that the host can load the next one's weights
in between. A block's outputs become new leaves, and so does whatever it leaves in a mapping for later blocks, as with
Gemma's shared keys. Anything that transformers computes between blocks stays in the graph, and leads to those leaves.
"""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from macft.backends.model_runner import BoundaryActivations
from macft.backends.streaming.lockstep import EndOfStage, Wait
from macft.backends.tape import BlockSchedule, Tape, TapePasses
from macft.backends.torch.arrays import upload
from macft.backends.torch.blocks import BlockForward, BlockOutput
from macft.backends.torch.layers import attention
from macft.backends.torch.model import BlockKwargs, DeviceBatch, TorchModel
from macft.data.batching.batches import MicroBatch


@dataclass
class _Entry:
    """All that one block's backward pass needs."""

    layer_index: int
    leaves: list[object]
    """The block's flattened outputs as later blocks got them. Autograd leaves their gradients on them."""
    get_outputs: Callable[[], list[Tensor]]
    """Returns the same outputs with the block's graph behind them, either saved or recomputed."""


@dataclass
class TorchTape(Tape[Tensor, _Entry]):
    """Also holds the two ends of this rank's blocks."""

    device_batch: DeviceBatch
    received: Tensor | None = None
    """The hidden states that came from the previous rank."""
    last_output: BlockOutput | None = None
    """What the last block that ran returned."""

    @property
    def end(self) -> Tensor:
        """The tensor at which the backward pass begins."""
        if self.hidden is not None:
            return self.hidden
        return tree_leaves(self.last_output)[0]


class TorchTapePasses(TapePasses[TorchTape, Tensor]):
    """Runs groups of micro-batches block by block. `sample_memory` is called at each block, both ways."""

    _model: TorchModel

    def __init__(self, model: TorchModel, sample_memory: Callable[[], None]) -> None:
        super().__init__(model)
        self._sample_memory = sample_memory

    # Forward

    def forward(
        self,
        batches: Sequence[MicroBatch],
        inputs: Sequence[BoundaryActivations] | None,
        training: bool,
        stop: int | None = None,
    ) -> list[TorchTape]:
        # The micro-batches' passes do not end in the reverse of their order, so none can be left to restore a mode.
        with torch.set_grad_enabled(training), attention.without_cudnn():
            return super().forward(batches, inputs, training, stop)

    def _new_tape(self, batch: MicroBatch) -> TorchTape:
        return TorchTape(batch, self._model.upload_batch(batch))

    def _record(
        self, schedule: BlockSchedule, tape: TorchTape, received: BoundaryActivations | None, wait: Wait
    ) -> None:
        model = self._model
        if received:
            tape.received = self._as_input(received.values)
            tape.received.requires_grad_(schedule.input_needs_grad)

        def run_block(index: int, forward: BlockForward, args: tuple, kwargs: BlockKwargs) -> BlockOutput:
            if received and index < schedule.layers.start:
                assert tape.received is not None
                return received.as_block_output(tape.received)
            if index >= schedule.layers.stop:
                raise EndOfStage
            # Other micro-batches run during the wait. Naming `run_block` here would make a cycle that holds the tape.
            this_function = model.run_block
            wait(index)
            model.switch_to(tape.device_batch, this_function)
            self._sample_memory()
            return self._record_block(schedule, tape, index, forward, args, kwargs)

        try:
            with suppress(EndOfStage):
                tape.hidden = model.forward(tape.device_batch, run_block)
        finally:
            model.switch_to(tape.device_batch)

    def _as_input(self, values: np.ndarray | Tensor) -> Tensor:
        """Puts the previous rank's hidden states, or the frozen blocks' cached ones, on the device as a new leaf."""
        model = self._model
        if isinstance(values, np.ndarray):
            return upload(values, model.device, model.activation_dtype)
        return values.detach().to(model.device, model.activation_dtype)

    def _record_block(
        self,
        schedule: BlockSchedule,
        tape: TorchTape,
        index: int,
        forward: BlockForward,
        args: tuple,
        kwargs: BlockKwargs,
    ) -> BlockOutput:
        """Runs one block, cuts its outputs from the graph, and adds its entry to the tape."""
        # A recomputed block must see the mappings as they are now, before it or a later block adds to them.
        original_kwargs = {name: _copy_if_mapping(value) for name, value in kwargs.items()}
        saves_activations = schedule.saves_activations(index)
        with torch.set_grad_enabled(saves_activations):
            outputs, structure = tree_flatten(_run_block(forward, args, kwargs))

        def recompute() -> list[Tensor]:
            return tree_leaves(_run_block(forward, args, original_kwargs))

        leaves = outputs
        if schedule.is_recorded(index):
            leaves = [_as_leaf(output) for output in outputs]
            tape.entries.append(_Entry(index, leaves, outputs.copy if saves_activations else recompute))

        block_output, additions = tree_unflatten(leaves, structure)
        for name, items in additions.items():
            kwargs[name].update(items)
        tape.last_output = block_output
        return block_output

    def boundary_activations(self, tape: TorchTape) -> BoundaryActivations:
        hidden = tape.end.detach().contiguous()
        if isinstance(tape.last_output, tuple):
            return BoundaryActivations(hidden, len(tape.last_output))
        return BoundaryActivations(hidden)

    # Backward

    def start_backward(self, tape: TorchTape, grad: Tensor) -> None:
        if tape.end.requires_grad:
            tape.end.backward(grad.to(tape.end.device, tape.end.dtype))
        tape.hidden = None
        tape.last_output = None

    def backward(self, tapes: list[TorchTape]) -> Sequence[np.ndarray | Tensor]:
        with attention.without_cudnn():
            return super().backward(tapes)

    def _backward_one_block(self, tape: TorchTape) -> None:
        self._model.switch_to(tape.device_batch)
        # No variable holds the entry, so that its leaves and inputs are freed before the block's backward pass.
        outputs, grads = _outputs_with_grads(tape.entries.pop())
        self._sample_memory()
        if outputs:
            # Unverified code may compute one thing between its blocks for several of them. Gemma 4 does that with
            # its per-layer inputs, which have a graph if the images' features need their gradient.
            spec = self._model.spec
            images = tape.batch.images
            trains_per_layer_inputs = bool(spec.hidden_size_per_layer_input and images and images.needs_gradient)
            retain_graph = not spec.family.verified or trains_per_layer_inputs
            torch.autograd.backward(outputs, grads, retain_graph=retain_graph)

    def _finish_backward(self, tapes: list[TorchTape]) -> list[Tensor]:
        grads = []
        for tape in tapes:
            if tape.device_batch.images:
                tape.device_batch.images.hand_back_gradient()
            if tape.received is not None and tape.received.grad is not None:
                grads.append(tape.received.grad.contiguous())
        return grads


def _run_block(forward: BlockForward, args: tuple, kwargs: BlockKwargs) -> tuple[BlockOutput, dict[str, dict]]:
    """Returns the block's output, and the items that it has put into each of its arguments that is a mapping."""
    mappings_before = {name: dict(value) for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    output = forward(*args, **kwargs)
    additions = {}
    for name, before in mappings_before.items():
        additions[name] = {key: item for key, item in kwargs[name].items() if before.get(key) is not item}
    return output, additions


def _outputs_with_grads(entry: _Entry) -> tuple[list[Tensor], list[Tensor]]:
    """Returns those of a block's outputs that the loss depends on, and the gradient w.r.t. each."""
    with torch.enable_grad():
        all_outputs = entry.get_outputs()
    outputs = []
    grads = []
    for output, leaf in zip(all_outputs, entry.leaves, strict=True):
        if isinstance(leaf, Tensor) and leaf.grad is not None and output.requires_grad:
            outputs.append(output)
            grads.append(leaf.grad)
    return outputs, grads


def _copy_if_mapping(value: object) -> object:
    if isinstance(value, MutableMapping):
        return copy.copy(value)
    return value


def _as_leaf(value: object) -> object:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().requires_grad_()
    return value
