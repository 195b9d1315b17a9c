"""A measure with its uncertainty, by the jackknife: it is taken again with each group of rows left out.

Two measures on the same rows leave out the same groups, so their difference has an uncertainty of its own, which is
far smaller than either's. That needs no row's result, and so fits in a checkpoint.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

LOWER_IS_BETTER = ("loss", "perplexity", "hamming_loss")
Change = Literal["better", "worse", "within noise"]
_SHARES = ("accuracy", "micro_f1", "macro_f1", "roc_auc", "hamming_loss", "reward_accuracy")
_MOST_GROUPS = 200
_FEWEST_FOR_A_VERDICT = 6  # Five rows that all move one way do so by chance one time in sixteen.


class Jackknife:
    def __init__(self, units: np.ndarray) -> None:
        """Examples with the same number in `units` are not independent, and are left out together."""
        numbers, places = np.unique(units, return_inverse=True)
        self.count = min(len(numbers), _MOST_GROUPS)
        self._groups = (np.random.default_rng(0).permutation(len(numbers)) % self.count)[places]

    def sums(self, values: np.ndarray) -> np.ndarray:
        """[groups, ...]: over the examples outside each group."""
        inside = np.array([values[self._groups == group].sum(axis=0, dtype=float) for group in range(self.count)])
        return inside.sum(axis=0) - inside

    def means(self, values: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        return self.sums(values) / np.maximum(1, self.sums(np.ones(len(values)) if counts is None else counts))


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    rows: int
    replicates: list[float]
    is_share: bool = False
    """Whether it lies between 0 and 1."""

    @property
    def interval(self) -> list[float] | None:
        """95%. One row gives none."""
        if len(self.replicates) < 2:
            return None
        value, error = self.value, _standard_error(self._scaled(self.replicates))
        if self.is_share:
            # Wilson's, for as many rows as would give this error. It does not shrink to nothing at 0 or 1.
            z = _quantile(math.inf)
            units = len(self.replicates) if len(self.replicates) < _MOST_GROUPS else self.rows
            spread = z * z * (error**2 / (value * (1 - value)) if error > 1e-9 and 0 < value < 1 else 1 / units)
            centre, half = value + spread / 2, math.sqrt(spread * value * (1 - value) + spread**2 / 4)
            return [
                max(0.0, min(value, (centre - half) / (1 + spread))),
                min(1.0, max(value, (centre + half) / (1 + spread))),
            ]
        half = _quantile(len(self.replicates) - 1) * error
        if self.name == "perplexity":
            return [max(1.0, value * math.exp(-half)), math.exp(min(math.log(value) + half, 700))]
        return [max(0.0, value - half) if self.name == "loss" else value - half, value + half]

    def gain_over(self, other: "Measure") -> float:
        return (self.value - other.value) * (-1 if self.name in LOWER_IS_BETTER else 1)

    def change_from(self, before: "Measure") -> Change:
        """By a paired test at 95%. Both must be of the same rows."""
        difference = float(np.subtract(*self._scaled([self.value, before.value])))
        replicates = self._scaled(self.replicates) - self._scaled(before.replicates)
        count = len(replicates)
        own = (count * difference - (count - 1) * replicates) * np.sign(difference)  # Each group's part in it.
        is_broad = np.count_nonzero(own > 1e-6 * abs(difference)) >= _FEWEST_FOR_A_VERDICT
        if not is_broad or abs(difference) <= max(1e-6, _quantile(count - 1) * _standard_error(replicates)):
            return "within noise"
        return "better" if self.gain_over(before) > 0 else "worse"

    def _scaled(self, values: list[float]) -> np.ndarray:
        return np.log(values) if self.name == "perplexity" else np.array(values)


Measures = dict[str, Measure]


def measures_of(values: dict[str, float], replicates: dict[str, np.ndarray], rows: int) -> Measures:
    """Those that are finite."""
    return {
        name: Measure(name, value, rows, replicates[name].tolist(), name in _SHARES)
        for name, value in values.items()
        if math.isfinite(value)
    }


def mean_of(name: str, values: np.ndarray, units: Sequence[int | None] = (None,)) -> Measure:
    """Of one number for each row. `units` are as for `Jackknife`, and are None where each row stands alone."""
    numbers = np.arange(len(values)) if None in units else np.array(units)
    replicates = Jackknife(numbers).means(values).tolist()
    return Measure(name, float(values.mean()), len(values), replicates, bool(((values >= 0) & (values <= 1)).all()))


def _standard_error(replicates: np.ndarray) -> float:
    return math.sqrt((len(replicates) - 1) * replicates.var())


def _quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(min(degrees_of_freedom, 1e9), 0.975))
