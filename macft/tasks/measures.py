"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.metrics.confidence_intervals import LOWER_IS_BETTER, Change, Jackknife, Measure, Measures
from macft.tasks.metrics.confidence_intervals import mean_with_interval as mean_of

__all__ = ["LOWER_IS_BETTER", "Change", "Jackknife", "Measure", "Measures", "mean_of"]
