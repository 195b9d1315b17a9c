"""What the loop needs from a task."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from macft.data.batching.objectives import Objective
from macft.data.examples import Examples
from macft.tasks.measures import Jackknife, Measures, measures_of


class Task(Protocol):
    @property
    def shift(self) -> int:
        """See `Batcher.shift`."""

    @property
    def result_width(self) -> int:
        """How many numbers `results` gives for an example."""

    @property
    def measure_names(self) -> tuple[str, ...]:
        """The keys of `metrics`."""

    @property
    def total_names(self) -> tuple[str, ...]:
        """Of the objective's totals, which each step reports."""

    @property
    def main_measure(self) -> str: ...

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> Objective:
        """The loss of `part`, weighted as its share of `step`, over `size` picked positions."""

    def results(self, examples: Examples, part: Sequence[int], scores: np.ndarray) -> np.ndarray:
        """One row for each example, from a backend's scores at the picked positions."""

    def metrics(self, examples: Examples, results: np.ndarray) -> dict[str, float]: ...

    def replicates(self, examples: Examples, results: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        """The same, without each group of rows."""

    def of_each(self, examples: Examples, results: np.ndarray) -> list[dict[str, Any]]:
        """What there is to say of each example."""


def measured(task: Task, examples: Examples, results: np.ndarray, metrics: dict[str, float]) -> Measures:
    if not np.isfinite(results).all():
        return {}
    jackknife = Jackknife(examples.independent_units)
    return measures_of(metrics, task.replicates(examples, results, jackknife), len(np.unique(examples.rows)))


def trained_tokens(examples: Examples, part: Sequence[int]) -> list[np.ndarray]:
    """For each sequence, the tokens to predict."""
    return [examples.tokens[span][examples.trained[span]] for index in part for span in examples.spans(index)]


def sequence_sums(examples: Examples, part: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """Each sequence's log-probability, [examples, width]."""
    counts = [len(tokens) for tokens in trained_tokens(examples, part)]
    return np.add.reduceat(scores.astype(np.float64), np.cumsum([0, *counts[:-1]])).reshape(len(part), -1)
