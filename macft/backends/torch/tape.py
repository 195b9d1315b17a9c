"""Blocks that are streamed or split across ranks. Each is cut from autograd's graph, and differentiated on its own.

A block's outputs are new leaves, and so is whatever it leaves in a mapping for later blocks, as with Gemma's shared
keys. Anything that the library computes between blocks stays in the graph, and leads back to those leaves.
"""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from macft.backends.model_runner import BoundaryActivations, LoadSpec
from macft.backends.streaming.lockstep import EndOfStage, Wait, in_lockstep
from macft.backends.torch.arrays import upload
from macft.backends.torch.layers import attention
from macft.backends.torch.model import Context, TorchModel
from macft.data.batching.batches import MicroBatch


@dataclass
class _Entry:
    index: int
    leaves: list[Any]
    outputs: Callable[[], list[Any]]
    """The tensors that the leaves were cut from: kept, or computed again."""


@dataclass
class Tape:
    batch: MicroBatch
    context: Context
    entries: list[_Entry] = field(default_factory=list)
    received: Tensor | None = None
    last: Any = None
    """The last block's result."""
    hidden: Any = None
    """The last hidden states, on the last rank."""

    @property
    def end(self) -> Tensor:
        """Where its backward pass begins."""
        return self.hidden if self.hidden is not None else tree_leaves(self.last)[0]


class TapedPasses:
    def __init__(
        self, load_spec: LoadSpec, model: TorchModel, first_layer: int, watch_memory: Callable[[], None]
    ) -> None:
        self._model, self._layers, self._first, self._watch_memory = (
            model,
            load_spec.placed.layers,
            first_layer,
            watch_memory,
        )
        self.recompute = 0

    def forward(
        self,
        batches: Sequence[MicroBatch],
        inputs: Sequence[BoundaryActivations] | None,
        training: bool,
        stop: int | None = None,
    ) -> list[Tape]:
        """`stop` is a block to end before."""
        tapes = [Tape(batch, self._model.context(batch)) for batch in batches]
        run = partial(self._pass, range(self._layers.start, stop or self._layers.stop), training)
        passes = [partial(run, tape, inputs[n] if inputs else None) for n, tape in enumerate(tapes)]
        # The passes do not end in the reverse of their order, so none can be left to restore a mode.
        with torch.set_grad_enabled(training), attention.lean_kernels():
            in_lockstep(passes, self._model.holding)
        return tapes

    def start_back(self, tape: Tape, grad: Tensor) -> None:
        if tape.end.requires_grad:
            tape.end.backward(grad.to(tape.end.dtype))
        tape.hidden = tape.last = None

    def backward(self, tapes: list[Tape]) -> list[Tensor]:
        """Returns the gradients by the hidden states that came from the rank before, if it trains any block."""
        while tapes[0].entries:
            with self._model.holding(tapes[0].entries[-1].index), attention.lean_kernels():
                for tape in tapes:
                    self._back_through_block(tape)
        return [grad for tape in tapes if tape.received is not None and (grad := tape.received.grad) is not None]

    def _pass(
        self, layers: range, training: bool, tape: Tape, received: BoundaryActivations | None, wait: Wait
    ) -> None:
        model, lowest = self._model, max(self._first, layers.start)
        if received:
            tape.received = upload(received.values, model.device, model.activation_dtype)
            tape.received.requires_grad_(training and layers.start > self._first)

        def run_block(index: int, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if received and index < layers.start:
                return received.result(tape.received)
            if index >= layers.stop:
                raise EndOfStage
            own = model.runner
            wait(index)
            model.turn_to(tape.context, own)  # Other passes have run meanwhile.
            self._watch_memory()
            is_taped = training and index >= lowest
            keeps = is_taped and index >= lowest + self.recompute
            again = partial(_outputs, forward, args, {name: _copied(value) for name, value in kwargs.items()})
            with torch.set_grad_enabled(keeps):
                outputs, form = tree_flatten(_outputs(forward, args, kwargs))
            leaves = [_leaf(value) for value in outputs] if is_taped else outputs
            tape.last, added = tree_unflatten(leaves, form)
            for name, entries in added.items():
                kwargs[name].update(entries)
            if is_taped:
                tape.entries.append(_Entry(index, leaves, outputs.copy if keeps else lambda: tree_leaves(again())))
            return tape.last

        try:
            with suppress(EndOfStage):
                tape.hidden = model.hidden(tape.context, run_block)
        finally:
            model.turn_to(tape.context)

    def _back_through_block(self, tape: Tape) -> None:
        self._model.turn_to(tape.context)
        entry = tape.entries.pop()
        with torch.enable_grad():
            pairs = zip(entry.outputs(), entry.leaves, strict=True)
            used = [(output, leaf.grad) for output, leaf in pairs if getattr(leaf, "grad", None) is not None]
        del entry, pairs
        self._watch_memory()
        if used := [pair for pair in used if pair[0].requires_grad]:
            # Unverified code may compute one thing between its blocks for several of them.
            outputs, grads = zip(*used)
            torch.autograd.backward(outputs, grads, retain_graph=not self._model.architecture.family.verified)


def _outputs(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The block's result, and what it has put into each of its arguments that is a mapping."""
    before = {name: dict(value) for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    result = forward(*args, **kwargs)
    added = {name: {k: v for k, v in kwargs[name].items() if held.get(k) is not v} for name, held in before.items()}
    return result, added


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, MutableMapping) else value


def _leaf(value: Any) -> Any:
    return value.detach().requires_grad_() if isinstance(value, Tensor) and value.is_floating_point() else value
