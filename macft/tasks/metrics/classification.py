"""Precision, recall, F1 and ROC AUC. Here `truth` and `predicted` are always bool (examples, labels)."""

from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np

from macft.tasks.metrics.confidence_intervals import Jackknife


class LabelMetrics(TypedDict):
    """One label's line in the table of `macft eval`. A metric is None where the data cannot show it."""

    label: str
    precision: float | None
    recall: float | None
    f1: float | None
    support: int


class ConfusedPair(TypedDict):
    """A true label, and another that was predicted in its place."""

    expected: str
    predicted: str
    rows: int
    """How many examples that happened to."""
    support: int
    """How many examples have the true label."""


@dataclass(frozen=True)
class LabelCounts:
    """The counts that F1 is computed from. Each is (labels,), or (groups, labels) for a jackknife."""

    true_positives: np.ndarray
    support: np.ndarray
    """How many examples have the label."""
    predictions: np.ndarray
    """How many examples were predicted to have it."""

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray) -> Self:
        """Counts over all examples."""
        return cls(
            true_positives=(truth & predicted).sum(axis=0),
            support=truth.sum(axis=0),
            predictions=predicted.sum(axis=0),
        )

    @classmethod
    def without_each_group(cls, truth: np.ndarray, predicted: np.ndarray, jackknife: Jackknife) -> Self:
        """Counts with each of the jackknife's groups left out in turn."""
        return cls(
            true_positives=jackknife.sums(truth & predicted),
            support=jackknife.sums(truth),
            predictions=jackknife.sums(predicted),
        )

    def macro_f1(self) -> np.ndarray:
        """Returns the mean of the labels' F1. A label that is neither true nor predicted anywhere is left out."""
        occurrences = self.support + self.predictions
        f1 = 2 * self.true_positives / np.maximum(1, occurrences)
        label_count = np.count_nonzero(occurrences, axis=-1)
        return f1.sum(axis=-1) / np.maximum(1, label_count)

    def micro_f1(self) -> np.ndarray:
        """Returns the F1 of all labels' counts added together."""
        occurrences = self.support + self.predictions
        return 2 * self.true_positives.sum(axis=-1) / np.maximum(1, occurrences.sum(axis=-1))


def per_label_metrics(labels: list[str], truth: np.ndarray, predicted: np.ndarray) -> list[LabelMetrics]:
    """Returns each label's precision, recall, F1 and support."""
    return label_table(labels, LabelCounts.of(truth, predicted))


def label_table(labels: list[str], counts: LabelCounts) -> list[LabelMetrics]:
    """Does what `per_label_metrics` does, from counts."""
    table = []
    for index, label in enumerate(labels):
        true_positives = int(counts.true_positives[index])
        support = int(counts.support[index])
        predictions = int(counts.predictions[index])
        metrics = LabelMetrics(label=label, precision=None, recall=None, f1=None, support=support)
        if support or predictions:
            metrics["precision"] = true_positives / max(1, predictions)
        # A label that no row has cannot be found, which says nothing about the model.
        if support:
            metrics["recall"] = true_positives / support
            metrics["f1"] = 2 * true_positives / (support + predictions)
        table.append(metrics)
    return table


def most_confused_pairs(labels: list[str], truth: np.ndarray, predicted: np.ndarray, count: int) -> list[ConfusedPair]:
    """Returns the `count` commonest pairs of a missed label and one that the same example was wrongly given."""
    from scipy.sparse import csr_array  # Slow to import.

    missed = csr_array(truth & ~predicted, dtype=int)
    wrongly_given = csr_array(predicted & ~truth, dtype=int)
    confusion = (missed.T @ wrongly_given).tocoo()
    support = truth.sum(axis=0)
    # Of two pairs with as many rows, the one that takes more of its label's rows comes first.
    order = np.lexsort((confusion.col, confusion.row, support[confusion.row], -confusion.data))
    return [
        ConfusedPair(
            expected=labels[confusion.row[index]],
            predicted=labels[confusion.col[index]],
            rows=int(confusion.data[index]),
            support=int(support[confusion.row[index]]),
        )
        for index in order[:count]
    ]


def macro_roc_auc(truth: np.ndarray, logits: np.ndarray) -> float:
    """Returns the mean ROC AUC of the labels that have a ROC curve, or NaN if none has."""
    from sklearn.metrics import roc_auc_score  # Slow to import.

    areas = [roc_auc_score(truth[:, label], logits[:, label]) for label in _labels_with_a_roc_curve(truth)]
    if not areas:
        return float("nan")
    return float(np.mean(areas))


def roc_auc_influences(truth: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Returns (examples,) values whose mean is the macro ROC AUC, and varies as that does (DeLong et al., 1988).

    With them, the jackknife need not rank the examples again for each group that it leaves out.
    """
    from scipy.stats import rankdata  # Slow to import.

    labels = _labels_with_a_roc_curve(truth)
    influences = np.zeros(len(truth))
    for label in labels:
        ranks = rankdata(logits[:, label])
        for is_positive in (True, False):
            in_class = truth[:, label] == is_positive
            # An example's rank among all, minus its rank in its class, counts the other class's examples below it.
            ranks_in_class = rankdata(logits[in_class, label])
            fraction_below = (ranks[in_class] - ranks_in_class) / np.count_nonzero(~in_class)
            fraction_in_order = fraction_below if is_positive else 1 - fraction_below
            area = fraction_in_order.mean()
            influences[in_class] += area + (fraction_in_order - area) / in_class.mean()
    return influences / max(1, len(labels))


def _labels_with_a_roc_curve(truth: np.ndarray) -> np.ndarray:
    """Returns the indices of the labels that apply to some examples and not to others."""
    return np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))
