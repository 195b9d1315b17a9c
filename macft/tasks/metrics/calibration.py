"""Temperature scaling (Guo et al., 2017), and the measures of whether a confidence can be acted on.

Here `confidences` is always (examples,), and `is_correct` is bool (examples,).
"""

import math
from collections.abc import Callable
from typing import TypedDict

import numpy as np

from macft.tasks.metrics.confidence_intervals import mean_with_interval

MIN_ROWS_TO_CALIBRATE = 20
"""With fewer validation rows, a fitted temperature is mostly noise."""

_MAX_TEMPERATURE = 10.0  # Its reciprocal is the least.
_TEMPERATURE_DECIMALS = 3
_MAX_LEAN = 10.0  # In multiples of the class weights' logarithms.
_CALIBRATION_BINS = 15
_COVERAGE_THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Coverage(TypedDict):
    """What a model does if it answers only where its confidence is at least `min_confidence`."""

    min_confidence: float
    rows: int
    """How many examples it answers."""
    coverage: float
    """Their share of all the examples."""
    accuracy: float | None
    """The share of its answers that are right, or None if it gives none."""
    interval: list[float] | None
    """The accuracy's 95% confidence interval."""


def fit_temperature(logits: np.ndarray, loss: Callable[[np.ndarray], float]) -> float:
    """Returns the temperature T, between 0.1 and 10, that minimises `loss(logits / T)`."""
    from scipy.optimize import minimize_scalar  # Slow to import.

    def loss_at(log_temperature: float) -> float:
        return loss(logits / math.exp(log_temperature))

    bound = math.log(_MAX_TEMPERATURE)
    best = minimize_scalar(loss_at, bounds=(-bound, bound), method="bounded")
    return round(math.exp(best.x), _TEMPERATURE_DECIMALS)


def fit_prior_correction(
    logits: np.ndarray, class_weights: np.ndarray, loss: Callable[[np.ndarray], float]
) -> tuple[float, list[float]]:
    """Returns the scale and the (labels,) offsets that minimise `loss(scale * logits + offsets)`.

    In theory, training with class weights adds their logarithms to the logits. A model that fits its training rows
    closely leans less than that, so one factor is fitted for all the labels. An offset of its own for each label
    would take far more validation rows.
    """
    from scipy.optimize import minimize  # Slow to import.

    log_weights = np.log(class_weights)

    def loss_at(parameters: np.ndarray) -> float:
        scale, lean = parameters
        return loss(scale * logits - lean * log_weights)

    bounds = [(1 / _MAX_TEMPERATURE, _MAX_TEMPERATURE), (0.0, _MAX_LEAN)]
    best = minimize(loss_at, [1.0, 1.0], method="L-BFGS-B", bounds=bounds)
    scale, lean = best.x.round(_TEMPERATURE_DECIMALS).tolist()
    return scale, (-lean * log_weights).tolist()


def smoothing(count: int) -> float:
    """Returns the chance that the next case differs, after `count` that agree. It is Laplace's rule of succession.

    As in Platt scaling, each label is taken to be wrong with this chance. Otherwise rows that are all classified
    rightly would drive the temperature to 0, and every confidence to 1.
    """
    return 1 / (count + 2)


def calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the expected calibration error: the mean gap between confidence and accuracy, in 15 equal bins."""
    bins = np.clip(np.ceil(confidences * _CALIBRATION_BINS).astype(int) - 1, 0, _CALIBRATION_BINS - 1)
    gap_by_bin = np.bincount(bins, weights=confidences - is_correct)
    return float(np.abs(gap_by_bin).sum() / len(confidences))


def coverage_table(confidences: np.ndarray, is_correct: np.ndarray, units: np.ndarray) -> list[Coverage]:
    """Returns accuracy against coverage at the usual thresholds. `units` is as for `Jackknife`."""
    table = []
    for threshold in _COVERAGE_THRESHOLDS:
        is_answered = confidences >= threshold
        entry = Coverage(
            min_confidence=threshold,
            rows=int(is_answered.sum()),
            coverage=float(is_answered.mean()),
            accuracy=None,
            interval=None,
        )
        if is_answered.any():
            accuracy = mean_with_interval("accuracy", is_correct[is_answered], units[is_answered].tolist())
            entry["accuracy"] = accuracy.value
            entry["interval"] = accuracy.interval
        table.append(entry)
    return table
