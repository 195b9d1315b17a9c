"""Rotary frequencies as transformers computes them. MLX uses these, since mlx-lm silently ignores some settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from macft.errors import MacftError, listing
from macft.json_types import JsonObject

# YaRN's defaults: pairs that rotate more often than the first number within the original context are left alone, and
# those that rotate less often than the second are fully interpolated.
_YARN_BETA_FAST = 32
_YARN_BETA_SLOW = 1
_YARN_MIN_RAMP_WIDTH = 0.001  # It stands in for a width of 0, which cannot be divided by.


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding."""

    frequencies: np.ndarray
    """(rotary_dim / 2,): the angle by which each pair of features rotates from one position to the next."""
    magnitude: float = 1.0
    """The factor on the cosines and sines, which transformers calls `attention_factor`."""
    long_frequencies: np.ndarray | None = None
    """With longrope, the frequencies for every position of a sequence that is longer than the threshold."""
    longrope_threshold: int | None = None


def make_rope(parameters: JsonObject, head_dim: int, max_position_embeddings: int) -> Rope:
    """Builds the rotary embedding that transformers' `rope_parameters` describe."""
    rope_type = parameters.get("rope_type") or "default"
    if rope_type != "proportional" and rope_type not in _SCALINGS:
        raise MacftError(f"This model's rope type, {rope_type}, is not supported. These are: {listing(_SCALINGS)}.")
    rotary_dim = int(head_dim * (parameters.get("partial_rotary_factor") or 1.0))
    if rope_type == "proportional":
        return _proportional(parameters, head_dim, rotary_dim)

    exponents = np.arange(0, rotary_dim, 2) / rotary_dim
    frequencies = float(parameters["rope_theta"]) ** -exponents
    settings = {key: value for key, value in parameters.items() if value is not None}
    original_length = settings.setdefault("original_max_position_embeddings", max_position_embeddings)
    settings.setdefault("factor", max_position_embeddings / original_length)
    return _SCALINGS[rope_type](frequencies, settings)


def mrope_cos_and_sin(rope: Rope, section: tuple[int, ...], positions: np.ndarray) -> np.ndarray:
    """Returns (2, tokens, rotary_dim / 2) for interleaved M-RoPE, whose `positions` are (3, tokens).

    The frequencies follow time, the row and the column in turn. Past an axis's `section`, time takes its turns.
    """
    pairs = np.arange(len(rope.frequencies))
    axes = np.where(pairs < 3 * np.array(section)[pairs % 3], pairs % 3, 0)
    angles = positions[axes].T.astype(np.float32) * rope.frequencies.astype(np.float32)
    return np.stack([np.cos(angles), np.sin(angles)]) * np.float32(rope.magnitude)


def _proportional(parameters: JsonObject, head_dim: int, rotary_dim: int) -> Rope:
    """Pairs up the entire head, and rotate only its first pairs."""
    pair_starts = np.arange(0, head_dim, 2)
    frequencies = float(parameters["rope_theta"]) ** -(pair_starts / head_dim)
    is_rotated = pair_starts < rotary_dim // 2 * 2
    factor = parameters.get("factor") or 1.0
    return Rope(np.where(is_rotated, frequencies, 0) / factor)


def _unscaled(frequencies: np.ndarray, _parameters: JsonObject) -> Rope:
    return Rope(frequencies)


def _linear(frequencies: np.ndarray, parameters: JsonObject) -> Rope:
    return Rope(frequencies / parameters["factor"])


def _llama3(frequencies: np.ndarray, parameters: JsonObject) -> Rope:
    """Slow the low frequencies by the factor, leave the high ones, and blend those between."""
    rotations = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    unscaled_share = np.clip((rotations - low) / (high - low), 0, 1)
    return Rope(frequencies * (unscaled_share + (1 - unscaled_share) / parameters["factor"]))


def _yarn(frequencies: np.ndarray, parameters: JsonObject) -> Rope:
    """Slow the frequencies along a ramp over the pairs, and raise the magnitude with the factor."""
    factor = parameters["factor"]
    num_pairs = len(frequencies)

    def pair_that_rotates(rotations: float) -> float:
        """Returns the index of the pair that rotates this many times within the original context."""
        inverse_frequency = parameters["original_max_position_embeddings"] / (rotations * 2 * math.pi)
        return num_pairs * math.log(inverse_frequency) / math.log(parameters["rope_theta"])

    def magnitude_at(mscale: float) -> float:
        return 1.0 + 0.1 * mscale * math.log(max(factor, 1.0))

    ramp_start = pair_that_rotates(parameters.get("beta_fast", _YARN_BETA_FAST))
    ramp_end = pair_that_rotates(parameters.get("beta_slow", _YARN_BETA_SLOW))
    if parameters.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * num_pairs - 1)
    ramp_width = (ramp_end - ramp_start) or _YARN_MIN_RAMP_WIDTH
    scaled_share = np.clip((np.arange(num_pairs) - ramp_start) / ramp_width, 0, 1)

    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        magnitude = magnitude_at(parameters["mscale"]) / magnitude_at(parameters["mscale_all_dim"])
    else:
        magnitude = magnitude_at(1.0)
    scaled = frequencies * (1 - scaled_share + scaled_share / factor)
    return Rope(scaled, parameters.get("attention_factor", magnitude))


def _longrope(frequencies: np.ndarray, parameters: JsonObject) -> Rope:
    """Divides each frequency by a factor of its own, from one list for short sequences and another for long ones."""
    original_length = parameters["original_max_position_embeddings"]
    magnitude = math.sqrt(1 + math.log(max(parameters["factor"], 1.0)) / math.log(original_length))
    return Rope(
        frequencies=frequencies / np.array(parameters["short_factor"]),
        magnitude=parameters.get("attention_factor", magnitude),
        long_frequencies=frequencies / np.array(parameters["long_factor"]),
        longrope_threshold=original_length,
    )


_SCALINGS: dict[str, Callable[[np.ndarray, JsonObject], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # Dynamic scaling begins only past the model's context, which macft never exceeds.
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
