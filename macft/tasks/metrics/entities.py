"""Precision, recall and F1 over whole entities, as conlleval and seqeval count them.

An entity is found only if its first word, its last word and its type are all right.
"""

from dataclasses import dataclass

import numpy as np

from macft.data.reading.tag_schemes import Span
from macft.tasks.metrics.classification import LabelCounts


@dataclass(frozen=True)
class EntityMatch:
    """The true and the predicted entities of a data set, with its words numbered across all texts."""

    true: list[Span]
    predicted: list[Span]

    @property
    def _kinds(self) -> tuple[list[Span], list[Span], list[Span]]:
        """The entities that were found, the true ones, and the predicted ones."""
        true = set(self.true)
        true_positives = [span for span in self.predicted if span in true]
        return true_positives, self.true, self.predicted

    def counts_by_type(self, types: list[str]) -> LabelCounts:
        """Counts the found, true and predicted entities of each type."""
        index_of_type = {name: index for index, name in enumerate(types)}
        counts = []
        for spans in self._kinds:
            indices = [index_of_type[span.label] for span in spans]
            counts.append(_occurrences(indices, len(types)))
        return LabelCounts(*counts)

    def counts_by_example(self, example_of_word: np.ndarray, example_count: int) -> np.ndarray:
        """Counts the found, true and predicted entities that begin in each example: (examples, 3)."""
        counts = []
        for spans in self._kinds:
            first_words = [span.start for span in spans]
            counts.append(_occurrences(example_of_word[first_words], example_count))
        return np.column_stack(counts)


def micro_averages(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Turns the (..., 3) counts of found, true and predicted entities into F1, precision and recall: (...)."""
    true_positives, support, predictions = np.moveaxis(counts, -1, 0)
    # With nothing to divide by, each is 0, as in seqeval.
    return {
        "f1": 2 * true_positives / np.maximum(1, support + predictions),
        "precision": true_positives / np.maximum(1, predictions),
        "recall": true_positives / np.maximum(1, support),
    }


def _occurrences(indices: list[int] | np.ndarray, size: int) -> np.ndarray:
    """Counts how often each index below `size` occurs: (size,). There may be no index at all."""
    return np.bincount(np.asarray(indices, int), minlength=size)
