"""What the blocks below the lowest adapted one give for each example, which is the same in every epoch."""

import numpy as np

from macft.backends.model_runner import BoundaryActivations
from macft.data.batching.order import Order
from macft.data.examples import Examples
from macft.runtime.engine import Engine


class KeptOutputs:
    """An example's outputs are always computed in the micro-batch that it has in the first epoch.

    Another one would round them otherwise, and a resumed run would then differ from an unbroken one.
    """

    def __init__(self, engine: Engine, examples: Examples, order: Order, shift: int) -> None:
        self._engine, self._examples, self._shift = engine, examples, shift
        self._first_epoch, self._batch_size = order.epoch(0), order.batch_size
        self._first_steps = np.argsort(self._first_epoch) // order.batch_size
        self._kept: dict[int, list[np.ndarray]] = {}
        """By example, [length, hidden size] for each of its sequences."""
        self._device, self._width, self._axes = engine.device, 0, [-1]
        """The last two are the form in which the backend has them."""

    def of(self, part: list[int]) -> BoundaryActivations | None:
        engine = self._engine
        if not engine.runtime.keeps_outputs or engine.device != self._device:  # It was widened.
            self._kept, self._device = {}, engine.device
        if not engine.runtime.keeps_outputs:
            return None
        for index in part:
            if index not in self._kept:
                self._compute_with(index)
        arranged = engine.batcher(self._shift).arrange(self._examples, part)
        flat = np.zeros((arranged.size, engine.architecture.hidden_size), np.float32)
        for places, states in zip(arranged.packed.places, (own for index in part for own in self._kept[index])):
            flat[places] = states
        return BoundaryActivations(flat.reshape(*self._axes, flat.shape[1]), self._width)

    def _compute_with(self, index: int) -> None:
        engine, examples, batcher = self._engine, self._examples, self._engine.batcher(self._shift)
        step = self._first_epoch[self._first_steps[index] * self._batch_size :][: self._batch_size].tolist()
        part = next(own for own in batcher.split(examples, step, engine.runtime.micro_batch_tokens) if index in own)
        arranged = batcher.arrange(examples, part)
        found = engine.backend.frozen_outputs(batcher.fill(arranged, engine.embeddings, None))
        self._width, self._axes = found.width, [1 if size == 1 else -1 for size in found.values.shape[:-1]]
        states, places = found.values.reshape(arranged.size, -1), iter(arranged.packed.places)
        self._kept |= {own: [states[next(places)] for _ in range(examples.width)] for own in part}
