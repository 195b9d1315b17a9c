"""Rotary frequencies as transformers has them, for MLX: mlx-lm ignores some of their settings, and says nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from macft.errors import MacftError, listing

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray
    magnitude: float = 1.0
    # Longrope turns every position of a sequence by other frequencies once the sequence passes `long_after`.
    long_frequencies: np.ndarray | None = None
    long_after: int | None = None


def make_rope(parameters: Parameters, head_dim: int, context: int) -> Rope:
    """Reads transformers' `rope_parameters`."""
    kind = parameters.get("rope_type") or "default"
    if kind not in (*_KINDS, "proportional"):
        raise MacftError(f"This model's rope type, {kind}, is not supported. These are: {listing(_KINDS)}.")
    width = int(head_dim * (parameters.get("partial_rotary_factor") or 1.0))
    if kind == "proportional":  # The whole head is paired up, and only its first pairs turn.
        pairs = np.arange(0, head_dim, 2)
        turning = np.where(pairs < width // 2 * 2, float(parameters["rope_theta"]) ** -(pairs / head_dim), 0)
        return Rope(turning / (parameters.get("factor") or 1.0))
    plain = float(parameters["rope_theta"]) ** -(np.arange(0, width, 2) / width)
    given = {key: value for key, value in parameters.items() if value is not None}
    original = given.setdefault("original_max_position_embeddings", context)
    return _KINDS[kind](plain, {"factor": context / original, **given})


def _llama3(plain: np.ndarray, parameters: Parameters) -> Rope:
    cycles = parameters["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((cycles - low) / (high - low), 0, 1)
    return Rope(plain * (kept + (1 - kept) / parameters["factor"]))


def _yarn(plain: np.ndarray, parameters: Parameters) -> Rope:
    factor, pairs = parameters["factor"], len(plain)

    def pair_with(cycles: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / (cycles * 2 * math.pi)
        return pairs * math.log(wavelength) / math.log(parameters["rope_theta"])

    def gain(strength: float) -> float:
        return 1.0 + 0.1 * strength * math.log(max(factor, 1.0))

    first, last = pair_with(parameters.get("beta_fast", 32)), pair_with(parameters.get("beta_slow", 1))
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - first) / ((last - first) or 0.001), 0, 1)
    strengths = parameters.get("mscale"), parameters.get("mscale_all_dim")
    magnitude = gain(strengths[0]) / gain(strengths[1]) if strengths[0] and strengths[1] else gain(1.0)
    return Rope(plain * (1 - stretched + stretched / factor), parameters.get("attention_factor", magnitude))


def _longrope(plain: np.ndarray, parameters: Parameters) -> Rope:
    original = parameters["original_max_position_embeddings"]
    magnitude = math.sqrt(1 + math.log(max(parameters["factor"], 1.0)) / math.log(original))
    short, long = (plain / np.array(parameters[key]) for key in ("short_factor", "long_factor"))
    return Rope(short, parameters.get("attention_factor", magnitude), long, original)


_KINDS: dict[str, Callable[[np.ndarray, Parameters], Rope]] = {
    "default": lambda plain, _: Rope(plain),
    # Dynamic scaling begins only past the model's context, which macft never exceeds.
    "dynamic": lambda plain, _: Rope(plain),
    "linear": lambda plain, parameters: Rope(plain / parameters["factor"]),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
