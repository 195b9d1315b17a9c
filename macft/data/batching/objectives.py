"""Losses as data. Weights are normalised over the whole optimizer step here, so that backends only add."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

Array = Any
Upload = Callable[[np.ndarray], Array]
Totals = dict[str, Array]


@dataclass(frozen=True)
class TokenLoss:
    """A function of the log-probabilities of the targets, at the picked positions."""

    targets: np.ndarray
    _: KW_ONLY
    temperature: float = 1.0

    def loss(self, xp: Any, upload: Upload, log_p: Array) -> tuple[Totals, Array]:
        """Its totals by name, and the loss's gradient by each log-probability. `xp` is torch or mlx.core."""
        raise NotImplementedError


@dataclass(frozen=True)
class NextTokens(TokenLoss):
    """loss = -sum(weights * log p)."""

    weights: np.ndarray

    def loss(self, xp: Any, upload: Upload, log_p: Array) -> tuple[Totals, Array]:
        grad = -upload(self.weights)
        return {"loss": (grad * log_p).sum()}, grad


@dataclass(frozen=True)
class Preferences(TokenLoss):
    """margins = beta * (signs @ log p - reference); loss = -weight * sum(log sigmoid(margins))."""

    signs: np.ndarray
    """[pairs, picked]: 1 on a pair's chosen answer, and -1 on its rejected one."""
    reference: np.ndarray
    beta: float
    weight: float

    def loss(self, xp: Any, upload: Upload, log_p: Array) -> tuple[Totals, Array]:
        signs = upload(self.signs)
        margins = self.beta * ((signs * log_p).sum(1) - upload(self.reference))
        pulls = -self.weight * self.beta * xp.sigmoid(-margins)
        return _of_pairs(self.weight, _softplus(xp, -margins), margins), (pulls[:, None] * signs).sum(0)


@dataclass(frozen=True)
class OddsRatios(TokenLoss):
    """loss = -sum(likelihood * log p) - weight * beta * sum(log sigmoid(the log of chosen's odds over rejected's))."""

    likelihood: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray
    """Each [pairs, picked]: what averages an answer's tokens."""
    beta: float
    weight: float
    LEAST_SURPRISE: ClassVar[float] = 1e-30
    """An answer that is certain would have infinite odds."""

    def loss(self, xp: Any, upload: Upload, log_p: Array) -> tuple[Totals, Array]:
        likelihood, chosen, rejected = map(upload, (self.likelihood, self.chosen, self.rejected))
        means = [(side * log_p).sum(1) for side in (chosen, rejected)]
        against = [self.LEAST_SURPRISE - xp.expm1(mean) for mean in means]
        ratios = means[0] - means[1] - xp.log(against[0]) + xp.log(against[1])
        totals = _of_pairs(self.weight, self.beta * _softplus(xp, -ratios), self.beta * (means[0] - means[1]))
        pulls = -self.weight * self.beta * xp.sigmoid(-ratios)
        grad = ((pulls / against[0])[:, None] * chosen - (pulls / against[1])[:, None] * rejected).sum(0) - likelihood
        return totals | {"loss": totals["loss"] - (likelihood * log_p).sum()}, grad


@dataclass(frozen=True)
class Advantages(TokenLoss):
    """loss = sum(weights * ratio * (beta * kl - advantages)), where kl = exp(d) - d - 1 and d = reference - log p.

    The ratio is p over the probability with which the token was drawn. Each answer is trained on once, so it is 1.
    """

    weights: np.ndarray
    advantages: np.ndarray
    reference: np.ndarray
    beta: float

    def loss(self, xp: Any, upload: Upload, log_p: Array) -> tuple[Totals, Array]:
        weights, advantages = upload(self.weights), upload(self.advantages)
        if not self.beta:
            return {"loss": -(weights * advantages).sum() + 0 * log_p.sum()}, -weights * advantages  # NaN shows.
        gaps = (upload(self.reference) - log_p) * (weights > 0)
        kl = (weights * (xp.expm1(gaps) - gaps)).sum()
        return {"loss": self.beta * kl - (weights * advantages).sum(), "kl": kl}, -weights * (
            advantages + self.beta * gaps
        )


class LogitScaling(NamedTuple):
    """logits = cap * tanh(scale * product / cap), or with no cap scale * product."""

    logit_scale: float
    logit_cap: float | None

    @staticmethod
    def of(architecture: Any, temperature: float = 1.0) -> "LogitScaling":
        cap = architecture.logit_cap
        return LogitScaling(architecture.logit_scale / temperature, cap and cap / temperature)


@dataclass(frozen=True)
class Classes:
    """loss = -sum(present * log p + absent * log(1 - p)), each [picked, labels].

    p is the softmax of the head's logits if `absent` is None, and else their sigmoid.
    """

    present: np.ndarray
    absent: np.ndarray | None


Objective = TokenLoss | Classes


def _softplus(xp: Any, x: Array) -> Array:
    return xp.logaddexp(xp.zeros_like(x), x)


def _of_pairs(weight: float, losses: Array, margins: Array) -> Totals:
    sums = {"loss": losses.sum(), "reward_margin": margins.sum(), "reward_accuracy": (margins > 0).sum()}
    return {name: weight * total for name, total in sums.items()}


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """Zeros after the real entries, along the first axis: they weigh nothing."""
    result = np.zeros((size, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result


def mean_weights(owners: np.ndarray, size: int) -> np.ndarray:
    """[size, tokens]: what averages each sequence's tokens. Sequences are counted from 1."""
    members = (owners == np.arange(1, size + 1)[:, None]).astype(np.float32)
    return members / np.maximum(members.sum(axis=1, keepdims=True), 1)
