"""A cache of the activations that come out of the frozen layers below the lowest adapted one.

They are the same in every epoch, so the later epochs can skip those layers.
"""

import numpy as np

from macft.backends.model_runner import BoundaryActivations, ModelRunner
from macft.data.batching.batches import Batcher
from macft.data.batching.order import DataOrder
from macft.data.examples import Examples
from macft.models.embeddings import Embeddings


class FrozenLayerCache:
    """Holds the frozen layers' output for each training example, in host memory.

    An example's output is always computed beside the others that first occur in the same step. Another micro-batch
    would round it differently, and a resumed run would then differ from an unbroken one.
    """

    def __init__(self, examples: Examples, order: DataOrder) -> None:
        self._examples = examples
        self._later_epochs = order.first_occurrences()
        self._newcomers: dict[int, np.ndarray] = {}
        """By example, all the examples that first occur in the step in which it does."""
        self._hidden: dict[int, list[np.ndarray]] = {}
        """By example, a (length, hidden_size) array for each of its sequences."""
        # The form in which the backend passes activations from one layer to the next.
        self._tuple_length = 0
        self._leading_axes = [-1]

    def clear(self) -> None:
        self._hidden = {}

    def get(
        self,
        indices: list[int],
        model_runner: ModelRunner,
        batcher: Batcher,
        embeddings: Embeddings,
        micro_batch_tokens: int,
    ) -> BoundaryActivations:
        """Returns the activations for the micro-batch of these examples, after computing any that are missing."""
        for index in indices:
            if index not in self._hidden:
                neighbours = self._first_micro_batch(index, batcher, micro_batch_tokens)
                self._compute(neighbours, model_runner, batcher, embeddings)

        arrangement = batcher.arrange(self._examples, indices)
        hidden_size = batcher.spec.hidden_size
        hidden = np.zeros((arrangement.size, hidden_size), np.float32)
        sequences = [sequence for index in indices for sequence in self._hidden[index]]
        for positions, sequence in zip(arrangement.prefix_tree.flat_indices, sequences):
            hidden[positions] = sequence
        return BoundaryActivations(hidden.reshape(*self._leading_axes, hidden_size), self._tuple_length)

    def _first_micro_batch(self, index: int, batcher: Batcher, micro_batch_tokens: int) -> list[int]:
        """Returns the examples that are computed together with this one, and itself."""
        while index not in self._newcomers:
            indices, steps = next(self._later_epochs)
            for newcomers in np.split(indices, np.flatnonzero(np.diff(steps)) + 1):
                self._newcomers |= dict.fromkeys(newcomers.tolist(), newcomers)
        micro_batches = batcher.split(self._examples, self._newcomers[index].tolist(), micro_batch_tokens)
        return next(indices for indices in micro_batches if index in indices)

    def _compute(self, indices: list[int], model_runner: ModelRunner, batcher: Batcher, embeddings: Embeddings) -> None:
        arrangement = batcher.arrange(self._examples, indices)
        activations = model_runner.frozen_outputs(batcher.fill(arrangement, embeddings, None))
        self._tuple_length = activations.tuple_length
        self._leading_axes = [1 if size == 1 else -1 for size in activations.values.shape[:-1]]

        hidden = activations.values.reshape(arrangement.size, -1)
        sequence_positions = iter(arrangement.prefix_tree.flat_indices)
        for index in indices:
            self._hidden[index] = [hidden[next(sequence_positions)] for _ in range(self._examples.width)]
