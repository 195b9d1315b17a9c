"""Defines what a backend needs to compute a micro-batch's loss.

Each loss is a formula over the framework's arrays, which the backend differentiates. Its weights are normalised over
the whole optimizer step, so the micro-batches' gradients only need to be added.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from macft.data.batching.padding import padded

if TYPE_CHECKING:
    from macft.models.spec import ModelSpec

Array = Any
"""A torch.Tensor or an mlx.core.array. This layer may import neither."""
Upload = Callable[[np.ndarray], Array]
"""Copies an array from the host to the device."""
Totals = dict[str, Array]
"""Scalars by name, which are summed over a step. `loss` is the one that is differentiated."""


@dataclass(frozen=True)
class Framework:
    """The operations that a loss needs from torch or MLX."""

    xp: ModuleType
    """torch or mlx.core, for the functions that both have under one name."""
    upload: Upload
    stop_gradient: Callable[[Array], Array]

    def softplus(self, x: Array) -> Array:
        """Returns log(1 + exp(x)), which is -log(sigmoid(-x))."""
        return self.xp.logaddexp(self.xp.zeros_like(x), x)


@dataclass(frozen=True)
class TokenLoss(ABC):
    """A loss that is a function of the log-probabilities that the model gives to target tokens."""

    targets: np.ndarray
    """(loss_positions,): the token to predict at each loss position."""
    _: KW_ONLY
    temperature: float = 1.0

    @abstractmethod
    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        """Computes the loss and its metrics from the targets' `log_probs: (loss_positions,)`."""


@dataclass(frozen=True)
class ClassLoss(ABC):
    """A loss that is a function of the logits of a classifier's head."""

    @abstractmethod
    def loss(self, framework: Framework, logits: Array) -> Totals:
        """Computes the loss and its metrics from `logits: (examples, labels)`."""


@dataclass(frozen=True)
class SoftTargetLoss(TokenLoss):
    """A `TokenLoss` whose target is a distribution over classes: a few tokens, and one class for all the others.

    `targets` is (loss_positions, tokens), with no token twice at a position. A position's entry of `log_probs` is the
    mean of the model's log-probabilities for the classes, weighted by `target_probs`.
    """

    target_probs: np.ndarray
    """float32 (loss_positions, tokens + 1): each class's share, with the rest's last. They add up to 1."""


class TopTokens(NamedTuple):
    """A model's likeliest next tokens at some positions, the likeliest first."""

    tokens: np.ndarray
    """int32 (positions, count)"""
    log_probs: np.ndarray
    """float32 (positions, count + 1): those of the tokens, and last that of all other tokens together."""

    @property
    def entropies(self) -> np.ndarray:
        """(positions,): the entropy of the distribution over these classes."""
        return -(np.exp(self.log_probs) * self.log_probs).sum(axis=1)

    @staticmethod
    def concatenate(parts: Sequence["TopTokens"]) -> "TopTokens":
        tokens = np.concatenate([part.tokens for part in parts])
        log_probs = np.concatenate([part.log_probs for part in parts])
        return TopTokens(tokens, log_probs)


@dataclass(frozen=True)
class TopK:
    """Asks a forward pass for the `count` likeliest tokens at each loss position, in the place of a loss."""

    count: int
    vocab_size: int
    """Only the tokens below this id are chosen. Any others count among the rest."""

    def unpack(self, outputs: np.ndarray) -> TopTokens:
        """Reads a backend's (positions, 2 * count + 1) outputs: tokens in any order, and their log-probabilities."""
        tokens = outputs[:, : self.count].astype(np.int32)  # float32 holds every id below 2 ** 24.
        log_probs = outputs[:, self.count : -1]
        order = np.lexsort((tokens, -log_probs))
        sorted_log_probs = np.column_stack([np.take_along_axis(log_probs, order, 1), outputs[:, -1]])
        return TopTokens(np.take_along_axis(tokens, order, 1), sorted_log_probs)


class VectorObjective(ABC):
    """Asks a forward pass for one vector for each example, and gives a loss of those. The model needs no head."""

    @abstractmethod
    def vectors(self, framework: Framework, hidden: Array) -> Array:
        """Maps float32 `hidden: (loss_positions, hidden_size)` to (examples, dimensions)."""

    @abstractmethod
    def loss(self, framework: Framework, hidden: Array) -> Totals:
        """Computes the loss and its metrics from the same `hidden`."""


Objective = TokenLoss | ClassLoss | VectorObjective | TopK


@dataclass(frozen=True)
class NextTokens(TokenLoss):
    """The weighted cross-entropy of next-token prediction."""

    weights: np.ndarray
    """(loss_positions,): each target's weight in the step's loss, with 0 for padding."""

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        weights = framework.upload(self.weights)
        return {"loss": -(weights * log_probs).sum()}


@dataclass(frozen=True)
class KlDivergence(SoftTargetLoss):
    """The weighted KL divergence of the model from a teacher, over the teacher's top tokens and the rest.

    kl = sum over the classes of p_teacher * (log p_teacher - log p_model)
    """

    entropies: np.ndarray
    """(loss_positions,): the teacher's."""
    weights: np.ndarray
    """(loss_positions,): each position's weight in the step's loss, with 0 for padding."""

    @staticmethod
    def from_teacher(teacher: TopTokens, weight: float, padded_size: int) -> "KlDivergence":
        """Returns the loss that gives each of the teacher's positions this weight."""
        return KlDivergence(
            targets=padded(teacher.tokens, padded_size),
            target_probs=padded(np.exp(teacher.log_probs), padded_size),
            entropies=padded(teacher.entropies, padded_size),
            weights=padded(np.full(len(teacher.tokens), weight, np.float32), padded_size),
        )

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        divergences = -framework.upload(self.entropies) - log_probs
        return {"loss": (framework.upload(self.weights) * divergences).sum()}


class LogitScaling(NamedTuple):
    """How the output `x` of `lm_head` becomes logits: `cap * tanh(scale * x / cap)`, or `scale * x` with no cap."""

    logit_scale: float
    logit_cap: float | None

    @staticmethod
    def of(spec: "ModelSpec", temperature: float = 1.0) -> "LogitScaling":
        """Returns a model's scaling, with the sampling temperature folded in."""
        cap = spec.logit_cap
        if cap:
            cap = cap / temperature
        return LogitScaling(spec.logit_scale / temperature, cap)


def mean_weights(sequence_ids: np.ndarray, size: int) -> np.ndarray:
    """Returns the (size, tokens) matrix that averages each sequence's tokens, for mean pooling.

    sequence_ids: (tokens,), counted from 1, with 0 for padding.
    """
    ids = np.arange(1, size + 1)
    members = (sequence_ids == ids[:, None]).astype(np.float32)
    lengths = members.sum(axis=1, keepdims=True)
    return members / np.maximum(lengths, 1)
