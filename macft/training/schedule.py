"""The length of a run and its learning rate, as functions of the recipe and the step."""

import math

from macft.models.architecture import Architecture
from macft.recipe import Train

_LARGE_MODEL = 2_000_000_000
# For a model below that size, and for one from it up.
_LEARNING_RATES = {"sft": (3e-4, 2e-4), "classify": (5e-4, 1e-4), "multilabel": (1e-3, 2e-4), "dpo": (5e-5, 1e-5)}
_LEARNING_RATES |= {"orpo": (1e-4, 5e-5), "grpo": (1e-4, 1e-5)}
_FOR_FULL_TUNING = {"sft": (5e-5, 2e-5), "classify": (5e-5, 1e-5), "multilabel": (1e-4, 2e-5), "dpo": (2e-6, 5e-7)}
_FOR_FULL_TUNING |= {"orpo": (2e-5, 8e-6), "grpo": (5e-6, 1e-6)}


def default_learning_rate(task: str, architecture: Architecture, method: str = "lora") -> float:
    return (_FOR_FULL_TUNING if method == "full" else _LEARNING_RATES)[task][architecture.parameters >= _LARGE_MODEL]


def total_steps(settings: Train, steps_per_epoch: int) -> int:
    return settings.steps or max(1, math.ceil(round(settings.epochs * steps_per_epoch, 6)))


def learning_rate(settings: Train, step: int) -> float:
    """Steps count from 1. Neither the first nor the last has a rate of zero, which would waste its examples."""
    assert settings.steps and settings.learning_rate != "auto"
    warmup = int(settings.warmup) if settings.warmup >= 1 else math.ceil(round(settings.warmup * settings.steps, 6))
    if step <= warmup:
        return settings.learning_rate * step / warmup
    done = (step - warmup - 1) / (settings.steps - warmup)
    factors = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return settings.learning_rate * factors[settings.schedule]
