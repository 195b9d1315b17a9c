"""Running a model one block at a time, and recording on a tape what the backward pass will need.

A backward pass that goes block by block needs only one block's weights at a time. That allows blocks to be streamed
from disk, or split across ranks. Several micro-batches pass through each block together, so that they share its read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from macft.backends.model import ArrayT, FrozenModel
from macft.backends.model_runner import BoundaryActivations
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.streaming.lockstep import Wait, in_lockstep
from macft.data.batching.batches import MicroBatch


class TapeEntry(Protocol):
    """A backend's record of one block's forward pass."""

    @property
    def layer_index(self) -> int: ...


EntryT = TypeVar("EntryT", bound=TapeEntry)


@dataclass
class Tape(Generic[ArrayT, EntryT]):
    """The record of one micro-batch's forward pass through this rank's blocks."""

    batch: MicroBatch
    _: KW_ONLY
    entries: list[EntryT] = field(default_factory=list)
    """One for each block that needs a backward pass, the lowest first."""
    hidden: ArrayT | None = None
    """(tokens, hidden_size): the final hidden states. Only the last rank has them, until the backward pass starts."""


TapeT = TypeVar("TapeT", bound=Tape)


@dataclass(frozen=True)
class BlockSchedule:
    """Says which blocks a forward pass runs, and what each of them keeps for the backward pass."""

    layers: range
    training: bool
    first_trained: int
    """The lowest trained block of the whole model, which may be on another rank."""
    recompute: int
    """As `RuntimeConfig.recompute`."""

    @property
    def input_needs_grad(self) -> bool:
        """Whether a block below these is trained, and so waits for the gradient w.r.t. their input."""
        return self.training and self.layers.start > self.first_trained

    def is_recorded(self, index: int) -> bool:
        """Says whether the backward pass reaches this block."""
        return self.training and index >= self.first_trained

    def saves_activations(self, index: int) -> bool:
        """Says whether this block saves its activations. If a recorded block does not, it is recomputed."""
        lowest_recorded = max(self.first_trained, self.layers.start)
        return self.training and index >= lowest_recorded + self.recompute


class TapePasses(ABC, Generic[TapeT, ArrayT]):
    """Runs groups of micro-batches forward and backward. A backend supplies the work on one micro-batch."""

    def __init__(self, model: FrozenModel[ArrayT]) -> None:
        self._model = model
        self._layers = model.load_spec.resolved_placement.layers
        self.runtime = RuntimeConfig()
        self.after_block: Callable[[int], None] | None = None
        """Is given a block's index once all micro-batches have passed it either way, while it has its weights."""

    def configure(self, runtime: RuntimeConfig) -> None:
        self.runtime = runtime

    def forward(
        self,
        batches: Sequence[MicroBatch],
        inputs: Sequence[BoundaryActivations] | None,
        training: bool,
        stop: int | None = None,
    ) -> list[TapeT]:
        """Runs this rank's blocks, or those below block `stop`, and returns a tape for each micro-batch.

        `inputs` come from the previous rank. On the first rank, they are the cached outputs of the frozen blocks.
        """
        first_trained = self._model.adapter.layout.first_layer
        start = self._layers.start
        if inputs and start == 0:
            start = first_trained
        layers = range(start, stop or self._layers.stop)
        schedule = BlockSchedule(layers, training, first_trained, self.runtime.recompute)

        tapes = [self._new_tape(batch) for batch in batches]
        passes = []
        for number, tape in enumerate(tapes):
            received = inputs[number] if inputs else None
            passes.append(partial(self._record, schedule, tape, received))
        in_lockstep(passes, self._passing_block)
        return tapes

    def backward(self, tapes: list[TapeT]) -> Sequence[np.ndarray | ArrayT]:
        """Adds every recorded block's gradient to the optimizer's, after `start_backward` on each tape.

        Returns the gradients w.r.t. the hidden states that came from the previous rank, if that trains any block.
        """
        while tapes[0].entries:
            with self._passing_block(tapes[0].entries[-1].layer_index):
                for tape in tapes:
                    self._backward_one_block(tape)
        return self._finish_backward(tapes)

    @contextmanager
    def _passing_block(self, index: int) -> Iterator[None]:
        with self._model.block_loaded(index):
            yield
            if self.after_block:
                self.after_block(index)

    @abstractmethod
    def boundary_activations(self, tape: TapeT) -> BoundaryActivations:
        """Returns the output of the last block that ran, as the runner's `transport` carries it."""

    @abstractmethod
    def start_backward(self, tape: TapeT, grad: ArrayT) -> None:
        """Takes the gradient w.r.t. the final hidden states, or by those that went to the next rank, in their shape."""

    @abstractmethod
    def _new_tape(self, batch: MicroBatch) -> TapeT:
        """Uploads a micro-batch, and returns its empty tape."""

    @abstractmethod
    def _record(self, schedule: BlockSchedule, tape: TapeT, received: BoundaryActivations | None, wait: Wait) -> None:
        """Runs one micro-batch forward. Before each block it calls `wait(index)`, which returns once that is loaded."""

    @abstractmethod
    def _backward_one_block(self, tape: TapeT) -> None:
        """Takes the last entry off the tape, and runs that block's backward pass."""

    @abstractmethod
    def _finish_backward(self, tapes: list[TapeT]) -> Sequence[np.ndarray | ArrayT]:
        """Carries the gradient on to any trained embedding rows, and returns the gradients for the previous rank."""
