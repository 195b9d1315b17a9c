"""Confidence intervals and paired tests for any metric, by the jackknife.

The rows are dealt into groups, and the metric is computed again with each group left out. The spread of these
replicates gives its standard error.

Two measurements on the same rows leave out the same groups. So their difference has a standard error of its own,
which is far smaller than either's. It needs only the replicates and no row's result, and so fits in a checkpoint.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

LOWER_IS_BETTER = ("loss", "perplexity", "hamming_loss", "rmse", "mae")
_NEVER_NEGATIVE = ("loss", "rmse", "mae")
_CORRELATIONS = ("spearman", "pearson")
_BETWEEN_0_AND_1 = (
    "accuracy",
    "f1",
    "precision",
    "recall",
    "micro_f1",
    "macro_f1",
    "roc_auc",
    "hamming_loss",
    "reward_accuracy",
    "agreement",
    "ndcg",
    "mrr",
    "recall_at_1",
)

MAX_EXPONENT = 700
"""exp() of much more than this overflows a float."""

Change = Literal["better", "worse", "within noise"]

_MAX_GROUPS = 200
_SIGNIFICANCE_LEVEL = 0.05
# A difference this small is rounding.
_NEGLIGIBLE_DIFFERENCE = 1e-6
_NEGLIGIBLE_STANDARD_ERROR = 1e-9
# With this many degrees of freedom, Student's t distribution is the normal one.
_INFINITE_DEGREES_OF_FREEDOM = 1e9


class Jackknife:
    """Deals examples into groups, the same way each time, and sums values with each group left out."""

    def __init__(self, units: np.ndarray) -> None:
        """units: (examples,). Examples with the same number are not independent, and so share a group."""
        distinct_units, unit_of_example = np.unique(units, return_inverse=True)
        self.group_count = min(len(distinct_units), _MAX_GROUPS)
        shuffled_units = np.random.default_rng(0).permutation(len(distinct_units))
        group_of_unit = shuffled_units % self.group_count
        self._group_of_example = group_of_unit[unit_of_example]

    def masks(self) -> Iterator[np.ndarray]:
        """Yields for each group which (examples,) lie outside it, for a metric that is not made of sums."""
        return (self._group_of_example != group for group in range(self.group_count))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sums (examples, ...) values over the examples outside each group, giving (groups, ...)."""
        group_sums = []
        for group in range(self.group_count):
            group_values = values[self._group_of_example == group]
            group_sums.append(group_values.sum(axis=0, dtype=float))
        inside = np.array(group_sums)
        return inside.sum(axis=0) - inside

    def means(self, values: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """Averages (examples,) values over the examples outside each group, giving (groups,).

        Where each value is itself a sum, such as over an example's tokens, `counts` says of how many terms.
        """
        if counts is None:
            counts = np.ones(len(values))
        return self.sums(values) / np.maximum(1, self.sums(counts))


@dataclass(frozen=True)
class Difference:
    """The outcome of a paired test."""

    value: float
    interval: list[float] | None
    """The two ends of its 95% confidence interval, or None if it was measured on one row."""
    p_value: float
    """It is two-sided."""


@dataclass(frozen=True)
class Measure:
    """A metric's value with its jackknife replicates. Checkpoints and run.json store these fields by name."""

    name: str
    value: float
    rows: int
    """How many rows it was measured on."""
    replicates: list[float]
    is_share: bool = False
    """Whether it is a proportion, which lies between 0 and 1."""

    @property
    def interval(self) -> list[float] | None:
        """The two ends of its 95% confidence interval, or None if it was measured on one row."""
        if len(self.replicates) < 2:
            return None
        standard_error = _standard_error(self._on_test_scale(self.replicates))
        if self.is_share:
            return self._wilson_interval(standard_error)

        half_width = _t_quantile(len(self.replicates) - 1) * standard_error
        if self.name == "perplexity":
            low = max(1.0, self.value * math.exp(-half_width))
            high = math.exp(min(math.log(self.value) + half_width, MAX_EXPONENT))
            return [low, high]
        low = self.value - half_width
        high = self.value + half_width
        if self.name in _CORRELATIONS:
            return [max(-1.0, low), min(1.0, high)]
        if self.name in _NEVER_NEGATIVE:
            low = max(0.0, low)
        return [low, high]

    def gain_over(self, other: "Measure") -> float:
        """Returns how much better this value is than the other's. It is negative if this one is worse."""
        difference = self.value - other.value
        if self.name in LOWER_IS_BETTER:
            return -difference
        return difference

    def change_from(self, before: "Measure") -> Change:
        """Judges the change from an earlier measurement on the same rows, by a paired t-test at 95%."""
        if self.difference_from(before).p_value >= _SIGNIFICANCE_LEVEL:
            return "within noise"
        return "better" if self.gain_over(before) > 0 else "worse"

    def difference_from(self, other: "Measure") -> Difference:
        """Tests this value minus that of another measurement on the same rows. Of perplexities, it takes the logs."""
        from scipy.special import stdtr  # Slow to import.

        value, other_value = self._on_test_scale([self.value, other.value])
        difference = float(value - other_value)
        replicates = self._on_test_scale(self.replicates) - self._on_test_scale(other.replicates)
        group_count = len(replicates)
        if group_count < 2:
            return Difference(difference, None, p_value=1.0)
        standard_error = _standard_error(replicates)
        half_width = _t_quantile(group_count - 1) * standard_error
        interval = [difference - half_width, difference + half_width]
        if not abs(difference) > _NEGLIGIBLE_DIFFERENCE:
            return Difference(difference, interval, p_value=1.0)

        t_statistic = abs(difference) / max(standard_error, _NEGLIGIBLE_STANDARD_ERROR)
        p_value = 2 * float(stdtr(group_count - 1, -t_statistic))
        # A group's jackknife pseudo-value is its own part in the difference.
        pseudo_values = group_count * difference - (group_count - 1) * replicates
        agrees = pseudo_values * np.sign(difference) > _NEGLIGIBLE_DIFFERENCE * abs(difference)
        # The t-test is too bold where few groups differ. Five all move one way by chance one time in sixteen.
        chance_that_all_agree = min(1.0, 2 * 0.5 ** int(np.count_nonzero(agrees)))
        return Difference(difference, interval, max(p_value, chance_that_all_agree))

    def _wilson_interval(self, standard_error: float) -> list[float]:
        """Returns Wilson's interval, which unlike Student's does not shrink to nothing at 0 or 1.

        Its sample size n is the number of independent rows that would give this standard error.
        """
        proportion = self.value
        if standard_error > _NEGLIGIBLE_STANDARD_ERROR and 0 < proportion < 1:
            inverse_n = standard_error**2 / (proportion * (1 - proportion))
        elif len(self.replicates) < _MAX_GROUPS:
            inverse_n = 1 / len(self.replicates)  # Each group is one independent unit.
        else:
            inverse_n = 1 / self.rows
        z = _t_quantile(_INFINITE_DEGREES_OF_FREEDOM)
        z_squared_over_n = z * z * inverse_n
        centre = proportion + z_squared_over_n / 2
        half_width = math.sqrt(z_squared_over_n * proportion * (1 - proportion) + z_squared_over_n**2 / 4)
        low = (centre - half_width) / (1 + z_squared_over_n)
        high = (centre + half_width) / (1 + z_squared_over_n)
        # Rounding must not move an end past the value itself, or outside 0 to 1.
        low = max(0.0, min(proportion, low))
        high = min(1.0, max(proportion, high))
        return [low, high]

    def _on_test_scale(self, values: list[float]) -> np.ndarray:
        """Returns the values on a scale where their errors are about normal: for perplexity, the logarithm."""
        if self.name == "perplexity":
            return np.log(values)
        return np.array(values)


Measures = dict[str, Measure]
"""The measures of one evaluation, by the metric's name."""


def finite_measures(metrics: dict[str, float], replicates: dict[str, np.ndarray], row_count: int) -> Measures:
    """Joins each metric to its replicates, and leaves out any that is not finite."""
    measures = {}
    for name, value in metrics.items():
        if math.isfinite(value):
            is_share = name in _BETWEEN_0_AND_1
            measures[name] = Measure(name, value, row_count, replicates[name].tolist(), is_share)
    return measures


def mean_with_interval(name: str, values: np.ndarray, units: Sequence[int | None] = (None,)) -> Measure:
    """Measures the mean of (rows,) values. `units` is as for `Jackknife`; if it has a None, each row stands alone."""
    unit_of_row = np.arange(len(values)) if None in units else np.array(units)
    replicates = Jackknife(unit_of_row).means(values)
    is_share = bool(((values >= 0) & (values <= 1)).all())
    return Measure(name, float(values.mean()), len(values), replicates.tolist(), is_share)


def _standard_error(replicates: np.ndarray) -> float:
    return math.sqrt((len(replicates) - 1) * replicates.var())


def _t_quantile(degrees_of_freedom: float) -> float:
    """Returns how many standard errors a two-sided 95% interval reaches from its centre."""
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(degrees_of_freedom, 0.975))
