"""Single-label classification: each text has exactly one label, and the head's logits go through a softmax."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macft.data.batching.objectives import Array, ClassLoss, Framework, Totals
from macft.data.batching.padding import padded
from macft.data.examples import Examples
from macft.data.reading.shapes import RowKind
from macft.json_types import JsonObject
from macft.tasks.audit.noise import find_doubts
from macft.tasks.audit.probes import token_features
from macft.tasks.audit.targets import Classes
from macft.tasks.common.classifier import Classifier, true_labels
from macft.tasks.common.labelled_texts import read_labelled_splits
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.metrics.calibration import smoothing
from macft.tasks.metrics.classification import LabelCounts
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.multilabel import MultiLabel
from macft.tasks.task import LearningRates, Suspect, TaskData

# The confusion matrix grows with the square of the number of labels.
_MAX_LABELS_IN_CONFUSION_MATRIX = 2000


@dataclass(frozen=True)
class CrossEntropy(ClassLoss):
    """The weighted mean of -log softmax(logits)[label] over a step, as in torch's `CrossEntropyLoss`."""

    weights: np.ndarray
    """(examples, labels): each example's weight at its true label, and 0 elsewhere."""

    def loss(self, framework: Framework, logits: Array) -> Totals:
        weights = framework.upload(self.weights)
        log_probs = logits - framework.xp.logsumexp(logits, 1)[:, None]
        return {"loss": -(weights * log_probs).sum()}


class SingleLabel(Classifier):
    """Learns to give each text one of its labels."""

    name = "classify"
    description = "classification"
    learning_rates = LearningRates(lora_small=5e-4, lora_large=1e-4, full_small=5e-5, full_large=1e-5)
    inferred_from = RowKind.LABELLED
    metric_names = ("loss", "accuracy", "macro_f1")
    main_metric = "accuracy"
    is_single_label = True
    problem_type = "single_label_classification"
    head_activation = "softmax(-1)"

    @classmethod
    def read_inferred(
        cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None
    ) -> TaskData:
        """Hands the rows to `MultiLabel` if some have several labels, which only reading them all can show."""
        data = read_labelled_splits(reader, sources, existing_labels, is_multilabel=None)
        task_type = MultiLabel if data.is_multilabel else cls
        return TaskData(task_type, data.splits, data.labels, data.has_pairs)

    @property
    def is_binary(self) -> bool:
        return len(self.labels) == 2

    @property
    def used_settings(self) -> set[str]:
        if self.is_binary:
            return {"class_weights", "threshold"}
        return {"class_weights"}

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> CrossEntropy:
        total_weight_in_step = self._weighted(true_labels(examples, step)).sum()
        weights = self._weighted(true_labels(examples, micro_batch)) / total_weight_in_step
        return CrossEntropy(padded(weights.astype(np.float32), padded_size))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logits))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        """Predicts the likeliest label. Of two labels, it predicts the second where that is above the threshold."""
        probabilities = self.probabilities(logits)
        if self.is_binary:
            is_second = probabilities[:, 1] > self.threshold
            return np.column_stack([~is_second, is_second])
        likeliest = probabilities.argmax(axis=1)
        return likeliest[:, None] == np.arange(len(self.labels))

    def confidences(self, logits: np.ndarray) -> np.ndarray:
        probabilities = self.probabilities(self._unweighted(logits))
        return probabilities[self.decide(logits)]

    def _calibration_loss(self, truth: np.ndarray, logits: np.ndarray) -> float:
        wrong_share = smoothing(len(truth))
        targets = np.where(truth, 1 - wrong_share, wrong_share / (len(self.labels) - 1))
        return -float((targets * log_softmax(logits)).sum(axis=1).mean())

    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        return -log_softmax(logits)[true_labels(examples)]

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score  # Slow to import.

        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        truth = true_labels(examples).argmax(axis=1)
        predicted = self.decide(scores).argmax(axis=1)
        return {
            "loss": float(self.losses(examples, scores).mean()),
            "accuracy": float(accuracy_score(truth, predicted)),
            "macro_f1": float(f1_score(truth, predicted, average="macro", zero_division=0)),
        }

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        truth = true_labels(examples)
        predicted = self.decide(scores)
        is_correct = (truth & predicted).any(axis=1)
        return {
            "loss": jackknife.means(self.losses(examples, scores)),
            "accuracy": jackknife.means(is_correct),
            "macro_f1": LabelCounts.without_each_group(truth, predicted, jackknife).macro_f1(),
        }

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Adds the confusion matrix, with a row for each true label and a column for each predicted one."""
        details = super().details(examples, scores)
        if len(self.labels) <= _MAX_LABELS_IN_CONFUSION_MATRIX:
            confusion = true_labels(examples).T.astype(np.float64) @ self.decide(scores)
            details["confusion"] = confusion.astype(int).tolist()
        return details

    def audit(self, examples: Examples, outputs: np.ndarray, features: np.ndarray) -> list[Suspect]:
        truth = true_labels(examples)
        targets = Classes(truth)
        doubts = find_doubts(targets, outputs, [features, token_features(examples)], examples.independent_units)
        labels = truth.argmax(axis=1).tolist()
        suggestions = targets.likeliest_other(doubts.scores).tolist()
        return [
            Suspect(index, self.labels[labels[index]], self.labels[suggestions[index]], confidence)
            for index, confidence in enumerate(doubts.chance_any_wrong.tolist())
        ]

    def _threshold_f1(self, truth: np.ndarray, predicted: np.ndarray) -> float:
        return float(LabelCounts.of(truth, predicted).macro_f1())

    def _label_entry(self, names: list[str]) -> JsonObject:
        return {"label": names[0] if names else None}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
