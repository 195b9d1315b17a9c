"""Describes each source of a mix: what it gives to training and to validation, and its share of an epoch."""

from typing import TypedDict

import numpy as np

from macft.data.batching.order import DataOrder
from macft.tasks.datasets.dataset import Dataset


class SourceSummary(TypedDict):
    """One source in the result of `macft data`. Its examples and tokens are those of an epoch, with its repeat."""

    name: str
    recognised: list[str]
    """The formats of its rows, in words."""
    repeat: float
    rows: dict[str, int]
    """The number of its rows in each split."""
    examples: int
    tokens: int | None
    """None if they include answers that have yet to be written."""
    trained_tokens: int | None
    """Those in the loss, for a language model that trains on the data's answers."""
    share: float | None
    """Its share of the `trained_tokens` that are known, or where the task has none, of the `tokens`."""


def source_summaries(dataset: Dataset, order: DataOrder) -> list[SourceSummary]:
    """Describes every source, in the order of the recipe."""
    mix = dataset.mix
    train = dataset.train
    task = dataset.task
    source_of_example = mix.source_of(train.rows)

    def per_epoch(values: np.ndarray) -> np.ndarray:
        """Sums (examples,) values over each source's examples in an epoch: (sources,)."""
        return np.bincount(source_of_example, values * order.mean_counts, len(mix.sources))

    example_counts = per_epoch(np.ones(len(train)))
    token_counts = per_epoch(train.lengths.sum(axis=1))
    trains_on_answers = task.output.has_lm_head and not task.samples_completions
    counted_tokens = token_counts
    if trains_on_answers:
        counted_tokens = per_epoch(np.add.reduceat(train.loss_mask, train.offsets[: -1 : train.width], dtype=np.int64))
    is_known = np.ones(len(mix.sources), bool)
    if train.is_unanswered is not None:
        is_known = per_epoch(train.is_unanswered) == 0
    shares = counted_tokens / max(1, counted_tokens[is_known].sum())

    train_rows = mix.row_counts(train)
    valid_rows = mix.row_counts(dataset.valid)
    summaries = []
    for index, source in enumerate(mix.sources):
        summary = SourceSummary(
            name=source.name,
            recognised=dataset.reader.shapes_of(source.rows, source.valid_rows),
            repeat=source.repeat,
            rows={"train": train_rows[index], "valid": valid_rows[index]},
            examples=round(example_counts[index]),
            tokens=None,
            trained_tokens=None,
            share=None,
        )
        if is_known[index]:
            summary["tokens"] = round(token_counts[index])
            summary["share"] = float(shares[index])
        if is_known[index] and trains_on_answers:
            summary["trained_tokens"] = round(counted_tokens[index])
        summaries.append(summary)
    return summaries
