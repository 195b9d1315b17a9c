"""Sampling, as data for a backend. The host draws the noise, so a seed gives one answer on any device and in any batch.

The largest of the logits plus Gumbel noise is a sample of their softmax, and unlike a search in the cumulative sum, it
is seldom changed by rounding. With the vocabulary laid out as a square, a line is drawn and then a token in it, which
needs noise for two sides and not for every token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macft.errors import MacftError

NOT_FINITE = -1
"""In a token's place, for a row whose logits overflowed."""
MOST_STOPS, LONGEST_STOP = 16, 256


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0
    seed: int | None = None
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or not 0 <= self.temperature < math.inf or (self.seed or 0) < 0:
            raise MacftError("max_tokens must be at least 1, and temperature and seed at least 0.")
        if not 0 <= self.top_p <= 1 or self.top_k < 0:
            raise MacftError("top_p lies between 0 and 1, and top_k is at least 0, which keeps every token.")
        if len(self.stop) > MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= LONGEST_STOP for s in self.stop):
            raise MacftError(f"There may be up to {MOST_STOPS} stop strings, each of 1 to {LONGEST_STOP} characters.")


@dataclass(frozen=True)
class Draws:
    """For each row."""

    temperatures: np.ndarray
    """[rows, 1]. 0 takes the likeliest token."""
    noise: np.ndarray
    """[rows, 2, side of the square]."""
    filters: tuple[np.ndarray, np.ndarray] | None
    """Top-k and top-p, each [rows, 1]. None if no row needs its logits sorted."""


def draw(rows: Sequence[tuple[Sampling, Sequence[int]]], vocab_size: int) -> Draws | None:
    """Each row comes with the numbers that seed this token's noise. None if all are greedy."""
    sampled = [sampling for sampling, _ in rows if sampling.temperature]
    if not sampled:
        return None
    side = math.isqrt(vocab_size - 1) + 1
    noise = np.array([np.random.default_rng(key).gumbel(size=(2, side)) for _, key in rows], np.float32)
    temperatures = np.array([[min(sampling.temperature, 1e30)] for sampling, _ in rows], np.float32)
    if not any(sampling.top_k or sampling.top_p < 1 for sampling in sampled):
        return Draws(temperatures, noise, None)
    top_k = np.array([[min(sampling.top_k or vocab_size, vocab_size)] for sampling, _ in rows], np.int32)
    # Rounding may take a cumulative sum past 1.
    top_p = np.array([[sampling.top_p if sampling.top_p < 1 else 2] for sampling, _ in rows], np.float32)
    return Draws(temperatures, noise, (top_k, top_p))
