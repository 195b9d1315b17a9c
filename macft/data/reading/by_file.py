"""Recognises the columns of each file separately, since files that are read together may have different ones."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from macft.data.reading.columns import COLUMN_KEYS, matching, plain_name
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.recipe import Data

Shape = TypeVar("Shape")


class ByFile(Generic[Shape]):
    """Maps each row to what `recognise` makes of the sampled rows of that row's file."""

    def __init__(
        self, sample: Sequence[Row], settings: Data, recognise: Callable[[Sequence[Row], Data], Shape]
    ) -> None:
        self._sample = sample
        self._settings = settings
        self._recognise = recognise
        rows_by_file: dict[str, list[Row]] = {}
        for row in sample:
            rows_by_file.setdefault(row.file, []).append(row)
        self._file_count = len(rows_by_file)
        self._keys_of_sampled_columns = [
            key for key in COLUMN_KEYS if _has_column(sample, _column_named_by(settings, key))
        ]
        self.shapes = {file: self._recognise_file(rows) for file, rows in rows_by_file.items()}

    def __call__(self, row: Row) -> Shape:
        if row.file not in self.shapes:
            self.shapes[row.file] = self._shape_of_unsampled_file(row)
        return self.shapes[row.file]

    def _shape_of_unsampled_file(self, row: Row) -> Shape:
        """A file is left out of the sample if it has an earlier file's columns, so it takes that file's shape."""
        for sampled_row in self._sample:
            if sampled_row.fields.keys() == row.fields.keys():
                return self.shapes[sampled_row.file]
        return self._recognise_file([row])

    def _recognise_file(self, rows: Sequence[Row]) -> Shape:
        # A setting that names a column applies only to the files that have that column.
        overrides = {}
        for key in self._keys_of_sampled_columns:
            if not _has_column(rows, _column_named_by(self._settings, key)):
                overrides[key] = "auto"
        try:
            return self._recognise(rows, self._settings.model_copy(update=overrides))
        except MacftError:
            if self._file_count == 1:
                raise
            # It may only lack a column that the others have. Its rows are then skipped, with that as the reason.
            return self._recognise(self._sample, self._settings)


def _column_named_by(settings: Data, key: str) -> str | list[str]:
    """Several columns in `completion_column` are one by the time that a row is recognised."""
    if key == "completion_column":
        return settings.answer_column
    column: str | list[str] = getattr(settings, key)
    return column


def _has_column(rows: Sequence[Row], name: str | list[str]) -> bool:
    if not isinstance(name, str):
        return False
    return any(matching(row.fields, [plain_name(name)]) for row in rows)
