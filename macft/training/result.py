"""The result of a run: what `macft.train` returns, `macft train --json` prints, and run.json stores."""

from typing import TypedDict

from macft.errors import MacftError
from macft.training.assessment import MetricChange
from macft.training.source_assessment import SourceResult


class TrainResult(TypedDict, total=False):
    """A run's result. Of several ranks, only rank 0 knows all of it."""

    output: str
    """The run folder. It is not stored, since the folder may move."""
    backend: str
    device: str
    task: str
    steps: int
    best_step: int | None
    """The step whose weights were kept, if validation or a divergence chose it."""
    metrics: dict[str, float]

    # These are described in `Assessment`.
    verdict: str
    start: dict[str, float]
    measures: dict[str, MetricChange]
    warnings: list[str]
    diverged: bool

    sources: list[SourceResult]
    """Each source's rows and validation, if the data is a mix."""
    next: list[str]
    """Commands to try next, in which RUN stands for the run folder."""
    url: str
    """Where the run is on the Hub, if the recipe pushes it."""


class Diverged(MacftError):
    """Training has diverged. The run has ended in good order, and has a result."""

    def __init__(self, result: TrainResult) -> None:
        super().__init__(result["warnings"][0])
        self.result = result
