"""Joins a recipe's sources into its training and validation splits, and keeps track of which rows each one gave."""

from collections.abc import Iterator, Sequence
from itertools import islice

from macft.data.mix import Mix, MixedSource
from macft.data.reading.sources import (
    DEFAULT_SETTINGS,
    FoundSource,
    choose_split,
    find_each_source,
    merged_splits,
    unique_names,
)
from macft.recipe import Data
from macft.tasks.common.row_reader import SplitParts


class MixedSplits:
    """The files and tables that a recipe's `data.train` and `data.valid` name."""

    def __init__(self, train_setting: object, valid_setting: object, settings: Data = DEFAULT_SETTINGS) -> None:
        self._sources = find_each_source(train_setting, settings)
        choose_split(merged_splits(self._sources), "train")  # This raises if there is none.
        for source in self._sources:
            choose_split(source.splits, "train", "valid")
        self._train_parts = [source.splits.get("train", []) for source in self._sources]
        self._valid_parts: list[SplitParts] = [[] for _ in self._sources]

        # The type is tested first, since a table in memory cannot be compared with a string.
        keyword = valid_setting if isinstance(valid_setting, str) else None
        if keyword == "auto":
            self._valid_parts = [source.splits.get("valid", []) for source in self._sources]
        elif keyword != "none" and not isinstance(valid_setting, float):
            self._add_validation_sources(find_each_source(valid_setting, settings))

    def _add_validation_sources(self, sources: Sequence[FoundSource]) -> None:
        for source in sources:
            self._sources.append(source)
            self._train_parts.append([])
            self._valid_parts.append(choose_split(source.splits, "valid", "train", "test"))

    @property
    def splits(self) -> list[SplitParts]:
        """The parts of the training split, followed by those of the validation split if there is one."""
        train = [part for parts in self._train_parts for part in parts]
        valid = [part for parts in self._valid_parts for part in parts]
        return [train, valid] if valid else [train]

    def mix(self, rows_per_part: Sequence[int]) -> Mix:
        """Returns each source's row numbers, given how many rows each part of `splits` has."""
        ranges = list(_row_ranges([*self._train_parts, *self._valid_parts], iter(rows_per_part)))
        names = unique_names([source.name for source in self._sources])
        sources = []
        for index, source in enumerate(self._sources):
            valid_rows = ranges[len(self._sources) + index]
            sources.append(MixedSource(names[index], source.repeat, ranges[index], valid_rows))
        return Mix(tuple(sources))


def _row_ranges(parts_by_source: Sequence[SplitParts], rows_per_part: Iterator[int]) -> Iterator[range]:
    start = 0
    for parts in parts_by_source:
        stop = start + sum(islice(rows_per_part, len(parts)))
        yield range(start, stop)
        start = stop
