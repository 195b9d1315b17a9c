"""What a backend needs to compute a micro-batch's loss.

Each loss is a formula over the framework's arrays, which the backend differentiates. Its weights are normalised over
the whole optimizer step, so the micro-batches' gradients only need to be added.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A torch.Tensor or an mlx.core.array."""
Upload = Callable[[np.ndarray], Array]
Totals = dict[str, Array]
"""Scalars by name, which are summed over a step. `loss` is the one that is differentiated."""


@dataclass(frozen=True)
class Framework:
    """What a loss needs of torch or MLX."""

    xp: ModuleType
    """torch or mlx.core, for the functions that both have under one name."""
    upload: Upload
    stop_gradient: Callable[[Array], Array]

    def softplus(self, x: Array) -> Array:
        """log(1 + exp(x)), which is -log(sigmoid(-x))."""
        return self.xp.logaddexp(self.xp.zeros_like(x), x)


@dataclass(frozen=True)
class TokenLoss(ABC):
    """A loss of the log-probabilities that the model gives to target tokens."""

    targets: np.ndarray
    """[positions]: the token to predict at each loss position."""
    _: KW_ONLY
    temperature: float = 1.0

    @abstractmethod
    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        """`log_probs` is [positions]."""


@dataclass(frozen=True)
class ClassLoss(ABC):
    """A loss of the logits of a classifier's head."""

    @abstractmethod
    def loss(self, framework: Framework, logits: Array) -> Totals:
        """`logits` is [examples, labels]."""


Objective = TokenLoss | ClassLoss


@dataclass(frozen=True)
class NextTokens(TokenLoss):
    """Cross-entropy."""

    weights: np.ndarray
    """[positions]."""

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        return {"loss": -(framework.upload(self.weights) * log_probs).sum()}


class LogitScaling(NamedTuple):
    """logits = cap * tanh(scale * product / cap), or with no cap scale * product."""

    logit_scale: float
    logit_cap: float | None

    @staticmethod
    def of(architecture: Any, temperature: float = 1.0) -> "LogitScaling":
        cap = architecture.logit_cap
        return LogitScaling(architecture.logit_scale / temperature, cap and cap / temperature)


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """Zeros after the real entries, along the first axis: they weigh nothing."""
    result = np.zeros((size, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result


def mean_weights(owners: np.ndarray, size: int) -> np.ndarray:
    """[size, tokens]: what averages each sequence's tokens. Sequences are counted from 1."""
    members = (owners == np.arange(1, size + 1)[:, None]).astype(np.float32)
    return members / np.maximum(members.sum(axis=1, keepdims=True), 1)
