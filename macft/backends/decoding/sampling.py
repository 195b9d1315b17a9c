"""Sampling settings, and the random numbers that a backend samples with.

The host makes the noise, so a seed gives the same completion on any device and in any batch.

Sampling uses the Gumbel-max trick: the argmax of the logits plus Gumbel noise is a sample from their softmax. Unlike a
search in the cumulative sum, it is seldom changed by rounding. The vocabulary is laid out as a square, and a backend
samples a line and then a token within it. That needs noise for two sides of the square, and not for every token.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from macft.backends.decoding.logit_edits import LogitEdits
from macft.errors import MacftError

NOT_FINITE = -1
"""Stands in for the token of a row whose logits overflowed."""
# Every stop string is searched for after every token, so a request to the server must not bring many or long ones.
_MAX_STOP_STRINGS = 16
_MAX_STOP_LENGTH = 256
_MAX_TEMPERATURE = 1e30  # Still finite in float32.
_NO_TOP_P = 2.0  # Rounding may take a cumulative sum past 1, so a top-p of 1 could still drop tokens.


@dataclass(frozen=True)
class Sampling:
    """How one completion is sampled, and when it ends."""

    max_tokens: int = 256
    temperature: float = 0.0
    """0 is greedy decoding."""
    seed: int | None = None
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    stop: tuple[str, ...] = ()
    """The completion ends before the first of these strings."""
    _: KW_ONLY
    schema: str | None = None
    """A JSON Schema that the answer must fit, as `read_schema` returns it."""
    min_p: float = 0.0
    """A token is dropped if its probability is below this share of the likeliest one's."""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Tokens, each with what is added to its logit."""
    top_log_probs: int | None = None
    """If set, each token's log-probability is kept, with those of this many likeliest tokens."""

    @property
    def has_penalties(self) -> bool:
        is_penalised = self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
        return is_penalised or bool(self.logit_bias)

    def __post_init__(self) -> None:
        is_seed_valid = self.seed is None or self.seed >= 0
        if self.max_tokens < 1 or not 0 <= self.temperature < math.inf or not is_seed_valid:
            raise MacftError("max_tokens must be at least 1, and temperature and seed at least 0.")
        if not 0 <= self.top_p <= 1 or self.top_k < 0:
            raise MacftError("top_p must be between 0 and 1, and top_k at least 0. A top_k of 0 keeps every token.")
        are_stops_valid = all(isinstance(text, str) and 0 < len(text) <= _MAX_STOP_LENGTH for text in self.stop)
        if len(self.stop) > _MAX_STOP_STRINGS or not are_stops_valid:
            raise MacftError(
                f"Give at most {_MAX_STOP_STRINGS} stop strings, each of 1 to {_MAX_STOP_LENGTH} characters."
            )
        if self.stop and self.schema is not None:
            raise MacftError("A stop string could cut the JSON short, so it cannot be used with a schema.")


@dataclass(frozen=True)
class SamplingInputs:
    """What a backend needs to sample one token for each row."""

    temperatures: np.ndarray
    """(rows, 1). A row with 0 is greedy."""
    filters: tuple[np.ndarray, np.ndarray] | None
    """Top-k and top-p, each (rows, 1). None if no row has either, which saves sorting the logits."""
    seeds: Sequence[Sequence[int]]
    side: int
    """The side of the square that the vocabulary is laid out as."""
    min_scores: np.ndarray | None = None
    """(rows, 1): the logarithm of each row's `min_p`, if any row has one."""
    edits: LogitEdits | None = None

    def draw_noise(self) -> np.ndarray:
        """Returns (rows, 2, side): Gumbel noise for choosing a line of the square, and a token within the line.

        A backend calls this once its forward pass is under way, so that a GPU does not wait for it.
        """
        noise = np.zeros((len(self.seeds), 2, self.side), np.float32)
        for row in np.flatnonzero(self.temperatures).tolist():
            noise[row] = np.random.default_rng(self.seeds[row]).gumbel(size=(2, self.side))
        return noise


def prepare_sampling(
    rows: Sequence[tuple[Sampling, Sequence[int]]], vocab_size: int, edits: LogitEdits | None = None
) -> SamplingInputs | None:
    """Prepares one token's sampling, from each row's settings and noise seed. Returns None for a plain argmax."""
    samplings = [sampling for sampling, _ in rows]
    not_greedy = [sampling for sampling in samplings if sampling.temperature]
    if not not_greedy and not edits:
        return None

    side = math.isqrt(vocab_size - 1) + 1
    seeds = [seed for _, seed in rows]
    temperatures = _column([min(sampling.temperature, _MAX_TEMPERATURE) for sampling in samplings])
    filters = None
    if any(sampling.top_k or sampling.top_p < 1 for sampling in not_greedy):
        filters = _top_k_and_top_p(samplings, vocab_size)
    min_scores = None
    if any(sampling.min_p for sampling in not_greedy):
        min_scores = _column([math.log(sampling.min_p) if sampling.min_p else -math.inf for sampling in samplings])
    return SamplingInputs(temperatures, filters, seeds, side, min_scores, edits)


def _top_k_and_top_p(samplings: Sequence[Sampling], vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    top_k = np.full((len(samplings), 1), vocab_size, np.int32)
    top_p = np.full((len(samplings), 1), _NO_TOP_P, np.float32)
    for row, sampling in enumerate(samplings):
        if 0 < sampling.top_k < vocab_size:
            top_k[row] = sampling.top_k
        if sampling.top_p < 1:
            top_p[row] = sampling.top_p
    return top_k, top_p


def _column(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32)[:, None]
