"""Knows which source each row of a run came from, and how often a source's rows occur in an epoch."""

from dataclasses import dataclass, replace

import numpy as np

from macft.data.examples import Examples

# Each source's metrics take a pass over the validation data's results, and room in every checkpoint.
_MAX_VALIDATED_SOURCES = 100


@dataclass(frozen=True)
class MixedSource:
    """One source of a run's rows. Rows are numbered source after source, so that each has ranges of its own."""

    name: str
    """A short name that no other source of the run has."""
    repeat: float = 1.0
    rows: range = range(0)
    """The rows of its training split. Some of them may be held out for validation."""
    valid_rows: range = range(0)
    """The rows of its own validation split. What `data.valid` names has only these."""


@dataclass(frozen=True)
class Mix:
    """The sources of a run, in the order of the recipe."""

    sources: tuple[MixedSource, ...] = ()

    @property
    def is_mixed(self) -> bool:
        """Whether there is anything to say of each source: a split has several, or one is repeated."""
        training_count = sum(bool(source.rows) for source in self.sources)
        validation_count = sum(bool(source.valid_rows) for source in self.sources)
        return training_count > 1 or validation_count > 1 or self.has_repeats

    @property
    def has_repeats(self) -> bool:
        return any(source.repeat != 1 for source in self.sources)

    def with_source(self, source: MixedSource) -> "Mix":
        return Mix((*self.sources, source))

    def source_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns the index into `sources` for each of these row numbers."""
        source_by_first_row = {}
        for index, source in enumerate(self.sources):
            for numbers in (source.rows, source.valid_rows):
                if numbers:
                    source_by_first_row[numbers.start] = index
        first_rows = sorted(source_by_first_row)
        indices = np.array([source_by_first_row[row] for row in first_rows], np.int32)
        return indices[np.searchsorted(first_rows, rows, "right") - 1]

    def row_counts(self, examples: Examples | None) -> list[int]:
        """Counts each source's rows among these examples."""
        if examples is None:
            return [0] * len(self.sources)
        return np.bincount(self.source_of(np.unique(examples.rows)), minlength=len(self.sources)).tolist()

    def validated_sources(self, valid: Examples) -> dict[str, int]:
        """Returns the sources that have metrics of their own, as indices into `sources` by name."""
        if not self.is_mixed:
            return {}
        indices = np.unique(self.source_of(valid.rows)).tolist()
        if len(indices) > _MAX_VALIDATED_SOURCES:
            return {}
        return {self.sources[index].name: index for index in indices}

    def with_repeats(self, train: Examples) -> Examples:
        """Fills in `Examples.sources` and `Examples.repeats`, unless every row occurs once in an epoch."""
        if not self.has_repeats:
            return train
        sources = self.source_of(train.rows)
        repeats = np.array([source.repeat for source in self.sources], np.float64)
        return replace(train, sources=sources, repeats=repeats[sources])
