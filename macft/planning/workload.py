"""A job as far as memory and time depend on it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from macft.adapters.adapter import Adapter
from macft.data.batching.order import Order, share_out
from macft.data.examples import Examples
from macft.models.architecture import Architecture
from macft.planning.block_sizes import BlockSizes, sizes_of

_STEPS_SIMULATED, _STEPS_TIMED = 48, 24
_EPOCHS_SEARCHED = 20


@dataclass(frozen=True)
class Stage:
    layers: range
    rank: int
    ranks: int


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    bits: int | None
    trained_parameters: int
    trained_layers: int
    """From the lowest adapted block up."""
    dropout: bool
    shift: int
    examples: Examples
    steps: list[list[int]]
    """The heaviest steps, or this rank's part of them."""
    total_tokens: float
    process_bytes: int
    """Resident before the model loads, where that is part of the peak."""
    evaluated_tokens: float = 0
    """In all the passes that go only forward."""
    usual_steps: list[list[int]] = field(default_factory=list)
    stage: Stage | None = None
    """This rank's part of a model that is split by layers."""
    whole_layers: tuple[int, ...] = ()
    """Those that are trained in full, and so have no frozen matrices."""

    @property
    def is_pipeline_parallel(self) -> bool:
        return self.stage is not None

    @property
    def layers(self) -> range:
        return self.stage.layers if self.stage else range(self.architecture.num_layers)

    @property
    def own_trained_layers(self) -> range:
        return range(max(self.layers.start, self.architecture.num_layers - self.trained_layers), self.layers.stop)

    @property
    def own_parameters(self) -> int:
        return self.trained_parameters * len(self.own_trained_layers) // self.trained_layers

    @cached_property
    def blocks(self) -> tuple[list[BlockSizes], list[int]]:
        """The kinds of block, and the kind of each from the lowest adapted one up. If none is adapted, the last."""
        indices = self.own_trained_layers or self.layers[-1:]
        sizes = [sizes_of(self.architecture.blocks[index], self.architecture) for index in indices]
        kinds = list(dict.fromkeys(sizes))
        return kinds, [kinds.index(one) for one in sizes]

    @property
    def has_lm_head(self) -> bool:
        return self.shift == 1

    def one_example(self, length: int) -> "Workload":
        """The same job on a single example of this length, with nothing shared and all of it trained."""
        width = self.examples.width
        trained = np.tile(np.arange(length) >= (1 if self.has_lm_head else length - 1), width)
        single = Examples(
            np.arange(width * length, dtype=np.int32), trained, np.arange(width + 1) * length, np.zeros(1, int)
        )
        return replace(self, examples=single, steps=[[0]])


def describe_adapter(adapter: Adapter, architecture: Architecture) -> tuple[int, int]:
    """Its parameter count, and how many layers the backward pass goes through."""
    return sum(value.size for value in adapter.tensors.values()), architecture.num_layers - adapter.first_layer(
        architecture
    )


def heaviest_steps(examples: Examples, order: Order, steps: int, rank: int = 0, ranks: int = 1) -> list[list[int]]:
    """Those with the most tokens, and those with the longest examples."""
    lengths = examples.lengths.sum(axis=1)
    starts = np.arange(order.steps_per_epoch) * order.batch_size
    epochs = (lengths[order.epoch(n)] for n in range(min(_EPOCHS_SEARCHED, math.ceil(steps / order.steps_per_epoch))))
    loads = np.hstack([[np.add.reduceat(epoch, starts), np.maximum.reduceat(epoch, starts)] for epoch in epochs])
    by_total, by_longest = np.argsort(-loads[:, :steps], kind="stable")
    chosen = [
        order.step(index + 1) for index in sorted({*by_total[:_STEPS_SIMULATED].tolist(), *by_longest[:4].tolist()})
    ]
    parts = [share_out(step, lengths[step].tolist(), ranks) for step in chosen]
    return [shares[rank] or shares[0] for shares in parts]


def usual_steps(examples: Examples, order: Order, steps: int, ranks: int = 1) -> list[list[int]]:
    """The first rank's part of the first ones, which are a random sample."""
    chosen = [order.step(number + 1) for number in range(min(steps, _STEPS_TIMED))]
    return [share_out(step, examples.token_counts(step), ranks)[0] for step in chosen]
