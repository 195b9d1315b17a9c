"""Caches the output of the frozen layers below the first adapted one, which is the same in every epoch."""

import numpy as np

from macft.backends.model_runner import BoundaryActivations
from macft.data.batching.order import DataOrder
from macft.data.examples import Examples
from macft.runtime.engine import Engine


class FrozenLayerCache:
    """Holds, for each training example, the hidden states that enter the first adapted layer.

    An example's hidden states are always computed in the micro-batch that it has in the first epoch. Another
    micro-batch would round them differently, and a resumed run would then differ from an uninterrupted one.
    """

    def __init__(self, engine: Engine, examples: Examples, order: DataOrder, shift: int) -> None:
        self._engine = engine
        self._examples = examples
        self._shift = shift
        self._batch_size = order.batch_size
        self._first_epoch = order.epoch(0)
        self._first_step_by_example = np.argsort(self._first_epoch) // order.batch_size
        self._hidden_by_example: dict[int, list[np.ndarray]] = {}
        """For each of an example's sequences: (length, hidden_size)."""
        self._device = engine.device
        # The backend gets the hidden states back in the form in which it gave them.
        self._backend_width = 0
        self._backend_leading_shape = [-1]

    def outputs_for(self, indices: list[int]) -> BoundaryActivations | None:
        """Returns the frozen layers' output for a micro-batch, or None if the plan has no memory for the cache."""
        engine = self._engine
        # The device changes when the model is upcast after an overflow, and the hidden states change with it.
        if not engine.runtime.caches_frozen_outputs or engine.device != self._device:
            self._hidden_by_example = {}
            self._device = engine.device
        if not engine.runtime.caches_frozen_outputs:
            return None

        sequences = []
        for index in indices:
            if index not in self._hidden_by_example:
                self._compute_micro_batch_of(index)
            sequences.extend(self._hidden_by_example[index])

        arranged = engine.batcher(self._shift).arrange(self._examples, indices)
        hidden_size = engine.architecture.hidden_size
        hidden = np.zeros((arranged.size, hidden_size), np.float32)
        for positions, sequence in zip(arranged.prefix_tree.flat_indices, sequences):
            hidden[positions] = sequence
        return BoundaryActivations(hidden.reshape(*self._backend_leading_shape, hidden_size), self._backend_width)

    def _compute_micro_batch_of(self, index: int) -> None:
        """Runs the frozen layers on this example's micro-batch of the first epoch, and caches all of its examples."""
        engine = self._engine
        examples = self._examples
        batcher = engine.batcher(self._shift)
        step_start = self._first_step_by_example[index] * self._batch_size
        step_indices = self._first_epoch[step_start : step_start + self._batch_size].tolist()
        indices_by_micro_batch = batcher.split(examples, step_indices, engine.runtime.micro_batch_tokens)
        indices = next(candidate for candidate in indices_by_micro_batch if index in candidate)

        arranged = batcher.arrange(examples, indices)
        output = engine.backend.frozen_outputs(batcher.fill(arranged, engine.embeddings, None))
        self._backend_width = output.tuple_length
        self._backend_leading_shape = [1 if size == 1 else -1 for size in output.values.shape[:-1]]

        hidden = output.values.reshape(arranged.size, -1)
        positions_by_sequence = iter(arranged.prefix_tree.flat_indices)
        for example in indices:
            self._hidden_by_example[example] = [hidden[next(positions_by_sequence)] for _ in range(examples.width)]
