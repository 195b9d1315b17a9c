"""The length of a run and its learning rate, as functions of the recipe and the step."""

import math

from macft.recipe import Train


def total_steps(settings: Train, steps_per_epoch: int) -> int:
    """Returns `train.steps` if it is set, and otherwise the steps in `train.epochs`."""
    if settings.steps:
        return settings.steps
    return max(1, _round_up(settings.epochs * steps_per_epoch))


def learning_rate(settings: Train, step: int) -> float:
    """Returns the learning rate of a step, counted from 1: a linear warm-up, and then `train.schedule`.

    Neither the first step nor the last has a rate of zero, which would waste its examples.
    """
    assert settings.steps and settings.learning_rate != "auto"
    peak_rate = settings.learning_rate
    warmup_steps = _warmup_steps(settings.warmup, settings.steps)
    if step <= warmup_steps:
        return peak_rate * step / warmup_steps

    progress = (step - warmup_steps - 1) / (settings.steps - warmup_steps)
    if settings.schedule == "linear":
        return peak_rate * (1 - progress)
    if settings.schedule == "cosine":
        return peak_rate * ((1 + math.cos(math.pi * progress)) / 2)
    return float(peak_rate)


def _warmup_steps(warmup: float, run_steps: int) -> int:
    """Reads `train.warmup` as a number of steps if it is 1 or more, and otherwise as a fraction of the run."""
    if warmup >= 1:
        return int(warmup)
    return _round_up(warmup * run_steps)


def _round_up(steps: float) -> int:
    """Rounds up, but not for a floating-point error such as that in 0.07 * 100."""
    return math.ceil(round(steps, 6))
