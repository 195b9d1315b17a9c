"""The formula that makes one vector of each text's hidden states, and the losses that are functions of such vectors.

A loss that compares a step's vectors with each other cannot be split into micro-batches. So if the step has several,
the vectors are first computed without a gradient, and each micro-batch then runs backward from the loss's gradient by
its own vectors. This is gradient caching (Gao et al., 2021).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from macft.data.batching.objectives import Array, Framework, Totals, VectorObjective
from macft.data.examples import Examples
from macft.models.sentence_modules.modules import Dense, Normalize, SentenceModules

_MIN_NORM = 1e-12  # As in torch's `normalize`.
_ACTIVATIONS: dict[str, Callable[[Framework, Array], Array]] = {
    "Identity": lambda _, x: x,
    "Tanh": lambda framework, x: framework.xp.tanh(x),
    "ReLU": lambda framework, x: x * (x > 0),
    "GELU": lambda framework, x: x * (1 + framework.xp.erf(x / math.sqrt(2))) / 2,
    "SiLU": lambda framework, x: x * framework.xp.sigmoid(x),
    "Sigmoid": lambda framework, x: framework.xp.sigmoid(x),
}


class VectorLoss(ABC):
    """A loss that is a function of texts' vectors."""

    @abstractmethod
    def loss(self, framework: Framework, vectors: Array) -> Totals:
        """Computes the loss and its metrics from `vectors: (texts, dimensions)`."""

    def parts(self) -> Iterator["VectorLoss"]:
        """Yields losses of the same vectors that add up to this one, and each need little memory."""
        yield self


@dataclass(frozen=True)
class CachedGradient(VectorLoss):
    """Stands in for a micro-batch's part in a step's loss. It has that loss's gradient, and no value that counts."""

    gradient: np.ndarray
    """(texts, dimensions)"""

    def loss(self, framework: Framework, vectors: Array) -> Totals:
        return {"loss": (framework.upload(self.gradient) * vectors).sum()}


@dataclass(frozen=True)
class Reordered(VectorLoss):
    """A step's loss, for a micro-batch that holds all of the step's texts in another order."""

    step_loss: VectorLoss
    places: np.ndarray
    """(texts,): where each of the step's texts is in the micro-batch."""

    def loss(self, framework: Framework, vectors: Array) -> Totals:
        return self.step_loss.loss(framework, vectors[framework.upload(self.places)])


@dataclass(frozen=True)
class Pooling(VectorObjective):
    """Pools each text's loss positions, which are consecutive tokens, and applies the layers that follow."""

    modules: SentenceModules
    counts: np.ndarray
    """(texts,): how many loss positions each text has."""
    first_positions: np.ndarray
    """(texts,): the position of the first of them within its text."""
    vector_loss: VectorLoss | None = None
    """Without one, a backward pass takes its usual memory, and gives a gradient that means nothing."""

    @staticmethod
    def of(modules: SentenceModules, examples: Examples, micro_batch: Sequence[int]) -> "Pooling":
        masks = [examples.loss_mask[examples.spans(index)[0]] for index in micro_batch]
        counts = np.array([np.count_nonzero(mask) for mask in masks])
        first_positions = np.array([mask.argmax() for mask in masks])
        return Pooling(modules, counts, first_positions)

    def vectors(self, framework: Framework, hidden: Array) -> Array:
        pooled = [self._pool(framework, hidden, mode) for mode in self.modules.pooling]
        vectors = framework.xp.concatenate(pooled, 1)
        for layer in self.modules.layers:
            vectors = _apply(framework, layer, vectors)
        return vectors[:, : self.modules.dimensions]

    def loss(self, framework: Framework, hidden: Array) -> Totals:
        vectors = self.vectors(framework, hidden)
        if self.vector_loss is None:
            return {"loss": vectors.mean()}
        return self.vector_loss.loss(framework, vectors)

    def _pool(self, framework: Framework, hidden: Array, mode: str) -> Array:
        """Maps (loss positions, hidden_size), which may be padded, to (texts, hidden_size)."""
        starts = (np.cumsum(self.counts) - self.counts).astype(np.int32)
        lasts = (starts + self.counts - 1).astype(np.int32)
        if mode == "cls":
            return hidden[framework.upload(starts)]
        if mode == "lasttoken":
            return hidden[framework.upload(lasts)]
        if mode == "max":
            return _max_pool(framework, hidden, starts, lasts)

        text_numbers = np.arange(len(self.counts), dtype=np.int32)
        text_of_position = np.repeat(text_numbers, self.counts)
        weights = np.ones(len(text_of_position))
        if mode == "weightedmean":
            weights = np.arange(len(weights)) + (self.first_positions - starts + 1)[text_of_position]
        totals = np.add.reduceat(weights, starts)
        if mode == "mean_sqrt_len_tokens":
            totals = np.sqrt(totals)
        weights = (weights / totals[text_of_position]).astype(np.float32)

        # A matmul adds in a fixed order, which a scatter on a GPU would not.
        padding = (0, len(hidden) - len(weights))
        is_member = framework.upload(np.pad(text_of_position, padding)) == framework.upload(text_numbers)[:, None]
        return (is_member * framework.upload(np.pad(weights, padding))) @ hidden


def normalized(framework: Framework, vectors: Array) -> Array:
    """Scales each row of (texts, dimensions) to a length of 1."""
    squared_norms = (vectors * vectors).sum(1)[:, None]
    return vectors / framework.xp.sqrt(framework.xp.clip(squared_norms, _MIN_NORM**2, None))


def _apply(framework: Framework, layer: Dense | Normalize, vectors: Array) -> Array:
    if isinstance(layer, Normalize):
        return normalized(framework, vectors)
    outputs = vectors @ framework.upload(layer.weight).T
    if layer.bias is not None:
        outputs = outputs + framework.upload(layer.bias)
    return _ACTIVATIONS[layer.activation](framework, outputs)


def _max_pool(framework: Framework, hidden: Array, starts: np.ndarray, lasts: np.ndarray) -> Array:
    """Finds where each text's maxima are without a gradient, so that only they are kept for the backward pass."""
    steps = np.arange((lasts - starts).max() + 1, dtype=np.int32)
    positions = framework.upload(np.minimum(starts[:, None] + steps, lasts[:, None]))
    best_steps = framework.xp.argmax(framework.stop_gradient(hidden)[positions], 1)
    texts = framework.upload(np.arange(len(starts), dtype=np.int32))
    features = framework.upload(np.arange(hidden.shape[1], dtype=np.int32))
    return hidden[positions[texts[:, None], best_steps], features]
