"""Keeps the model and the tokenized data from one run of a sweep to the next."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from macft.adapters.source import Source
from macft.models.base import BaseModel
from macft.recipe_sources import data_sources
from macft.tasks.datasets.dataset import TokenizedData

Value = TypeVar("Value")


class _LastValue(Generic[Value]):
    """A cache with room for one value."""

    def __init__(self) -> None:
        self._entry: tuple[list[object], Value] | None = None

    def get(self, settings: list[object], compute: Callable[[], Value]) -> Value:
        """Returns the cached value if it was computed for the same settings, and otherwise computes it anew."""
        key = [_comparable(setting) for setting in settings]
        if self._entry is None or self._entry[0] != key:
            self._entry = None  # Frees the old value before the new one is computed.
            self._entry = (key, compute())
        return self._entry[1]


def _comparable(setting: object) -> object:
    """Returns the setting, with the identity of any table in it, since `==` cannot compare tables."""
    plain_types = str | float | int | datetime.date
    return [(path if isinstance(path, plain_types) else id(path), repeat) for path, repeat in data_sources(setting)]


@dataclass(frozen=True)
class SetupCache:
    """Lets the next run of a sweep reuse the model and the tokenized data, if its recipe has the same."""

    model: _LastValue[tuple[BaseModel, Source | None]] = field(default_factory=_LastValue)
    data: _LastValue[TokenizedData] = field(default_factory=_LastValue)
    earlier_runs: list[Path] = field(default_factory=list)
    """The folders of the sweep's runs so far, which may hold the teacher's logits that the next one needs."""
