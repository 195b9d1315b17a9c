"""The formula that makes one vector of each text's hidden states, and the losses that are functions of such vectors.

A loss that compares a step's vectors with each other cannot be split into micro-batches. So if the step has several,
the vectors are first computed without a gradient, and each micro-batch then runs backward from the loss's gradient by
its own vectors. This is gradient caching (Gao et al., 2021).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from macft.data.batching.objectives import Array, Framework, Totals, VectorObjective
from macft.data.examples import Examples
from macft.models.sentence_modules.modules import Dense, Normalize, SentenceModules

_MIN_NORM = 1e-12  # As in torch's `normalize`.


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
        """Reads which tokens to pool from the loss masks of the micro-batch's examples."""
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
        if mode == "cls":
            return hidden[framework.upload(self._starts)]
        if mode == "lasttoken":
            return hidden[framework.upload(self._lasts)]
        if mode == "max":
            return self._max_pool(framework, hidden)
        return self._weighted_sum(framework, hidden, self._weights(mode))

    @property
    def _starts(self) -> np.ndarray:
        """(texts,): the index of each text's first loss position among all of them."""
        ends = np.cumsum(self.counts)
        return (ends - self.counts).astype(np.int32)

    @property
    def _lasts(self) -> np.ndarray:
        """(texts,): the index of each text's last one."""
        ends = np.cumsum(self.counts)
        return (ends - 1).astype(np.int32)

    @property
    def _text_of_position(self) -> np.ndarray:
        """(loss positions,): the number of the text that each is in."""
        return np.repeat(_indices(len(self.counts)), self.counts)

    def _weights(self, mode: str) -> np.ndarray:
        """Returns (loss positions,): the weight of each in its text's vector, for one of the three kinds of mean."""
        text_of_position = self._text_of_position
        weights = np.ones(len(text_of_position))
        if mode == "weightedmean":
            # A token weighs as much as its place in the text, counted from 1 and with any prompt.
            offsets = self.first_positions - self._starts + 1
            weights = np.arange(len(weights)) + offsets[text_of_position]
        totals = np.add.reduceat(weights, self._starts)
        if mode == "mean_sqrt_len_tokens":
            totals = np.sqrt(totals)
        return np.asarray(weights / totals[text_of_position], np.float32)

    def _weighted_sum(self, framework: Framework, hidden: Array, weights: np.ndarray) -> Array:
        """Adds up each text's hidden states. A matmul adds in a fixed order, which a scatter on a GPU would not."""
        padding = (0, len(hidden) - len(weights))
        text_of_position = framework.upload(np.pad(self._text_of_position, padding))
        padded_weights = framework.upload(np.pad(weights, padding))
        texts = framework.upload(_indices(len(self.counts)))
        is_member = text_of_position == texts[:, None]  # (texts, loss positions)
        return (is_member * padded_weights) @ hidden

    def _max_pool(self, framework: Framework, hidden: Array) -> Array:
        """Finds where each text's maxima are without a gradient, so that only they are kept for the backward pass."""
        # A row has one text's positions, and repeats the last of them up to the longest text's number.
        steps = _indices(self.counts.max())
        position_rows = np.minimum(self._starts[:, None] + steps, self._lasts[:, None])
        positions = framework.upload(position_rows)
        candidates = framework.stop_gradient(hidden)[positions]
        best_steps = framework.xp.argmax(candidates, 1)  # (texts, hidden_size)

        texts = framework.upload(_indices(len(self.counts)))
        features = framework.upload(_indices(hidden.shape[1]))
        best_positions = positions[texts[:, None], best_steps]
        return hidden[best_positions, features]


def _indices(count: int) -> np.ndarray:
    """Returns the numbers below `count`, in the type that both backends index with."""
    return np.arange(count, dtype=np.int32)


def normalized(framework: Framework, vectors: Array) -> Array:
    """Scales each row of (texts, dimensions) to a length of 1."""
    squared_norms = (vectors * vectors).sum(1)[:, None]
    # Clipping comes first, since the square root has no finite gradient at 0.
    squared_norms = framework.xp.clip(squared_norms, _MIN_NORM**2, None)
    return vectors / framework.xp.sqrt(squared_norms)


def _apply(framework: Framework, layer: Dense | Normalize, vectors: Array) -> Array:
    if isinstance(layer, Normalize):
        return normalized(framework, vectors)
    outputs = vectors @ framework.upload(layer.weight).T
    if layer.bias is not None:
        outputs = outputs + framework.upload(layer.bias)
    return _activate(framework, layer.activation, outputs)


def _activate(framework: Framework, activation: str, x: Array) -> Array:
    """Applies one of the `ACTIVATION_CLASSES`."""
    xp = framework.xp
    match activation:
        case "Tanh":
            return xp.tanh(x)
        case "ReLU":
            return x * (x > 0)
        case "GELU":
            return x * (1 + xp.erf(x / math.sqrt(2))) / 2
        case "SiLU":
            return x * xp.sigmoid(x)
        case "Sigmoid":
            return xp.sigmoid(x)
    assert activation == "Identity"
    return x
