"""Tells the user what each source of a mix gives, and refuses one that gives nothing."""

from collections.abc import Sequence

from macft.data.examples import Examples
from macft.data.mix import Mix, MixedSource
from macft.errors import MacftError, counted, listing
from macft.notices import notice, say
from macft.tasks.common.row_reader import RowReader

_MAX_SOURCES_ANNOUNCED = 8


def refuse_unusable_sources(mix: Mix, reader: RowReader, splits: Sequence[Examples], task_name: str) -> None:
    """Raises if every row of some source was skipped. `splits` are the examples as they were read."""
    if not mix.is_mixed:
        return
    counts_by_split = [mix.row_counts(examples) for examples in splits]
    for source, *usable_counts in zip(mix.sources, *counts_by_split):
        rows = source.rows or source.valid_rows
        if not rows or any(usable_counts):
            continue
        file, line = reader.place(rows.start)
        reasons = [row.reason for row in reader.skipped if (row.file, row.line) == (file, line)]
        cause = f" For example, {file}, line {line}: {reasons[0]}." if reasons else ""
        raise MacftError(
            f"No row of {source.name} is usable for the task {task_name}.{cause} All the sources of a run serve one "
            "task, so mend this one or leave it out."
        )


def announce_sources(mix: Mix, train: Examples, valid: Examples | None) -> None:
    """Says how many rows each source trains on, and which of them validation does not cover."""
    empty_names = [source.name for source in mix.sources if not source.rows and not source.valid_rows]
    if empty_names:
        notice(f"These sources have no rows: {listing(empty_names)}.")
    if not mix.is_mixed:
        return
    trained = [(source, count) for source, count in zip(mix.sources, mix.row_counts(train)) if count]
    descriptions = [_described(source, count) for source, count in trained[:_MAX_SOURCES_ANNOUNCED]]
    if len(trained) > len(descriptions):
        descriptions.append(f"and {len(trained) - len(descriptions):,} more")
    say(f"Sources: {'; '.join(descriptions)}.")
    if valid is not None and not mix.validated_sources(valid):
        notice("There are too many sources to validate each. A pattern such as parts/*.jsonl counts as one.")


def _described(source: MixedSource, row_count: int) -> str:
    description = f"{source.name}, {counted(row_count, 'row')}"
    if source.repeat != 1:
        description += f" × {source.repeat:.4g}"
    return description
