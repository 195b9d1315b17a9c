"""The length of a run and its learning rate, as functions of the recipe and the step."""

import math

from macft.recipe import Train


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
