"""Gives a data set's examples their teacher's top tokens, which stay on disk until a micro-batch needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.data.batching.objectives import TopTokens
from macft.models.weights.tensor_files import StoredTensor

Part = Mapping[str, StoredTensor | np.ndarray]
"""What a teacher has computed for some examples: arrays by name, in a file or in memory."""
NOT_COMPUTED = -1
"""The part of an example that the run never reaches."""


@dataclass(frozen=True)
class TeacherLogits:
    """Says where each example's `TopTokens` lie."""

    parts: Sequence[Part]
    """Each has the fields of a `TopTokens`, for the loss positions of some examples."""
    part_of_example: np.ndarray
    """(examples,): an index into `parts`, or `NOT_COMPUTED`."""
    starts: np.ndarray
    """(examples,): each example's first position within its part."""
    counts: np.ndarray
    """(examples,): each example's number of loss positions."""

    def __getitem__(self, mask: np.ndarray) -> "TeacherLogits":
        """Selects examples, as `Examples.take` does with its arrays."""
        return replace(
            self, part_of_example=self.part_of_example[mask], starts=self.starts[mask], counts=self.counts[mask]
        )

    def read(self, indices: Sequence[int]) -> TopTokens:
        """Returns the top tokens at these examples' loss positions, in their order."""
        by_example = []
        for index in indices:
            assert self.part_of_example[index] != NOT_COMPUTED
            part = self.parts[self.part_of_example[index]]
            start = int(self.starts[index])
            count = int(self.counts[index])
            tokens = read_rows(part["tokens"], start, count)
            log_probs = read_rows(part["log_probs"], start, count)
            by_example.append(TopTokens(tokens, log_probs))
        return TopTokens.concatenate(by_example)


def read_rows(values: StoredTensor | np.ndarray, start: int, count: int) -> np.ndarray:
    """Returns `count` entries along the first axis of one of a part's arrays."""
    if isinstance(values, np.ndarray):
        return values[start : start + count]
    rows = np.empty((count, *values.shape[1:]), values.dtype)
    values.read_into([(start, rows)])
    return rows


def read_part(part: Part) -> dict[str, np.ndarray]:
    """Returns all of a part's arrays."""
    return {name: read_rows(values, 0, values.shape[0]) for name, values in part.items()}
