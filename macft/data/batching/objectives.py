"""Defines what a backend needs to compute a micro-batch's loss.

Each loss is a formula over the framework's arrays, which the backend differentiates. Its weights are normalised over
the whole optimizer step, so the micro-batches' gradients only need to be added.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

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


Objective = TokenLoss | ClassLoss


@dataclass(frozen=True)
class NextTokens(TokenLoss):
    """The weighted cross-entropy of next-token prediction."""

    weights: np.ndarray
    """(loss_positions,): each target's weight in the step's loss, with 0 for padding."""

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        weights = framework.upload(self.weights)
        return {"loss": -(weights * log_probs).sum()}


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
