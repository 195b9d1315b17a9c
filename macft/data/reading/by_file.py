"""Files that are read together may each have columns of their own."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from macft.data.reading.columns import matching, plain_name
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.recipe import Data

Recognised = TypeVar("Recognised")
_COLUMN_KEYS = ("text_column", "label_column", "prompt_column", "completion_column")


class ByFile(Generic[Recognised]):
    """Gives for each row what `recognise` makes of its own file's sample."""

    def __init__(
        self, sample: Sequence[Row], settings: Data, recognise: Callable[[Sequence[Row], Data], Recognised]
    ) -> None:
        self._sample = sample
        self._settings = settings
        self._recognise = recognise
        self._samples: dict[str, list[Row]] = {}
        for row in sample:
            self._samples.setdefault(row.file, []).append(row)
        self.shapes = {file: self._shape(rows) for file, rows in self._samples.items()}

    def __call__(self, row: Row) -> Recognised:
        if row.file not in self.shapes:  # It was left out of the sample for having an earlier file's columns.
            alike = next((known for known in self._sample if known.fields.keys() == row.fields.keys()), None)
            self.shapes[row.file] = self.shapes[alike.file] if alike else self._shape([row])
        return self.shapes[row.file]

    def _shape(self, rows: Sequence[Row]) -> Recognised:
        """A setting that names a column applies to the files that have it."""
        elsewhere = {
            key: "auto"
            for key in _COLUMN_KEYS
            if not _has_column(rows, getattr(self._settings, key))
            and _has_column(self._sample, getattr(self._settings, key))
        }
        try:
            return self._recognise(rows, self._settings.model_copy(update=elsewhere))
        except MacftError:
            if len(self._samples) == 1:
                raise
            # It may only lack a column that the others have. Its rows are then skipped, with that as the reason.
            return self._recognise(self._sample, self._settings)


def _has_column(rows: Sequence[Row], name: str | list[str]) -> bool:
    return isinstance(name, str) and any(matching(row.fields, [plain_name(name)]) for row in rows)
