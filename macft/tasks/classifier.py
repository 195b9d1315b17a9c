"""`classify` and `multilabel`: one head, read through a softmax or through sigmoids."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from macft.adapters.adapter import Tensors
from macft.adapters.source import AdapterMetadata
from macft.data.batching.objectives import Array, ClassLoss, Framework, Totals, padded
from macft.data.examples import Examples
from macft.errors import MacftError, listing
from macft.recipe import Train
from macft.tasks.labelled import read_labelled, resolve_labels
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.task import LearningRates, OpenedRows, Task, TaskData

_MOST_LABELS_IN_MATRIX = 2000
_THRESHOLDS = sorted(np.arange(5, 96) / 100, key=lambda threshold: abs(threshold - 0.5))


@dataclass(frozen=True)
class CrossEntropy(ClassLoss):
    weights: np.ndarray
    """[examples, labels]: each example's weight, at its true label."""

    def loss(self, framework: Framework, logits: Array) -> Totals:
        log_probs = logits - framework.xp.logsumexp(logits, 1)[:, None]
        return {"loss": -(framework.upload(self.weights) * log_probs).sum()}


@dataclass(frozen=True)
class BinaryCrossEntropy(ClassLoss):
    positive_weights: np.ndarray
    """[examples, labels], with 0 where the label does not apply."""
    negative_weights: np.ndarray

    def loss(self, framework: Framework, logits: Array) -> Totals:
        positive_losses = framework.upload(self.positive_weights) * framework.softplus(-logits)
        negative_losses = framework.upload(self.negative_weights) * framework.softplus(logits)
        return {"loss": (positive_losses + negative_losses).sum()}


@dataclass(frozen=True)
class Classifier(Task):
    """Its scores are the head's logits, [examples, labels]."""

    labels: list[str]
    threshold: float = 0.5
    class_weights: np.ndarray | None = None

    name = "auto"  # Reading the rows decides between its subclasses.
    has_lm_head = False
    is_single_label: ClassVar[bool]
    problem_type: ClassVar[str]
    """As in transformers' config."""

    @classmethod
    def read(cls, reading: Reading, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        texts = [read_labelled(reading, sample, rows) for sample, rows in sources]
        if not texts[0].labels:
            raise reading.nothing_left("training")
        name, labels, splits = resolve_labels(reading, texts, cls.name, existing_labels)
        return TaskData(SingleLabel if name == SingleLabel.name else MultiLabel, splits, labels)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        assert labels
        threshold = 0.5 if settings.threshold == "auto" else settings.threshold
        return cls(labels, threshold, class_weights(settings.class_weights, labels, train, cls.is_single_label))

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        assert metadata.labels
        return cls(metadata.labels, metadata.threshold)

    @property
    def result_width(self) -> int:
        return len(self.labels)

    def results(self, examples: Examples, part: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return outputs

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def decide(self, logits: np.ndarray, threshold: float | None = None) -> np.ndarray:
        """bool [examples, labels]: the predicted labels."""

    @abstractmethod
    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        """Each example's, with no class weights."""

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[dict[str, float | str]]:
        names = np.array(self.labels)
        columns = self.decide(scores), true_labels(examples), self.losses(examples, scores).tolist()
        return [
            {"predicted": "|".join(names[predicted]), "expected": "|".join(names[truth]), "loss": loss}
            for predicted, truth, loss in zip(*columns)
        ]

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        return {"labels": self.labels, "per_label": self._per_label(true_labels(examples), self.decide(scores))}

    def best_threshold(self, examples: Examples, logits: np.ndarray) -> float:
        """By micro F1, or by macro F1 for two classes. Among equals, the nearest to a half."""
        truth = true_labels(examples)
        axis = 0 if self.is_single_label else None

        def f1(threshold: float) -> float:
            predicted = self.decide(logits, threshold)
            hits = (truth & predicted).sum(axis)
            marks = truth.sum(axis) + predicted.sum(axis)
            return float(_macro_f1(np.atleast_1d(hits), np.atleast_1d(marks)))

        return float(max(_THRESHOLDS, key=f1))

    def _weighted(self, truth: np.ndarray) -> np.ndarray:
        return truth * (1.0 if self.class_weights is None else self.class_weights)

    def _per_label(self, truth: np.ndarray, predicted: np.ndarray) -> list[dict[str, object]]:
        hit_counts = (truth & predicted).sum(axis=0).tolist()
        supports = truth.sum(axis=0).tolist()
        prediction_counts = predicted.sum(axis=0).tolist()
        # A label that no row has cannot be found, which says nothing about the model.
        return [
            {
                "label": label,
                "precision": hits / max(1, predictions) if support or predictions else None,
                "recall": hits / support if support else None,
                "f1": 2 * hits / (support + predictions) if support else None,
                "support": support,
            }
            for label, hits, support, predictions in zip(self.labels, hit_counts, supports, prediction_counts)
        ]


class SingleLabel(Classifier):
    name = "classify"
    description = "classification"
    learning_rates = LearningRates(adapter=(5e-4, 1e-4), full=(5e-5, 1e-5))
    measure_names = ("loss", "accuracy", "macro_f1")
    main_measure = "accuracy"
    is_single_label = True
    problem_type = "single_label_classification"

    @property
    def used_settings(self) -> set[str]:
        return {"class_weights", "threshold"} if len(self.labels) == 2 else {"class_weights"}

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> CrossEntropy:
        weight_of_step = self._weighted(true_labels(examples, step)).sum()
        weights = self._weighted(true_labels(examples, part)) / weight_of_step
        return CrossEntropy(padded(weights.astype(np.float32), size))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(_log_softmax(logits))

    def decide(self, logits: np.ndarray, threshold: float | None = None) -> np.ndarray:
        probabilities = self.probabilities(logits)
        if len(self.labels) == 2:
            winners = probabilities[:, 1] > (threshold or self.threshold)
        else:
            winners = probabilities.argmax(axis=1)
        return winners[:, None] == np.arange(len(self.labels))

    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        return -_log_softmax(logits)[true_labels(examples)]

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score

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
        marks = jackknife.sums(truth) + jackknife.sums(predicted)
        return {
            "loss": jackknife.means(self.losses(examples, scores)),
            "accuracy": jackknife.means((truth & predicted).any(axis=1)),
            "macro_f1": _macro_f1(jackknife.sums(truth & predicted), marks),
        }

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """With the confusion matrix: true labels down, predicted across."""
        details = super().details(examples, scores)
        if len(self.labels) <= _MOST_LABELS_IN_MATRIX:
            confusion = true_labels(examples).T.astype(np.float64) @ self.decide(scores)
            details["confusion"] = confusion.astype(int).tolist()
        return details


class MultiLabel(Classifier):
    name = "multilabel"
    description = "multi-label classification"
    learning_rates = LearningRates(adapter=(1e-3, 2e-4), full=(1e-4, 2e-5))
    measure_names = ("loss", "micro_f1", "macro_f1", "roc_auc", "hamming_loss")
    main_measure = "micro_f1"
    is_single_label = False
    problem_type = "multi_label_classification"

    @property
    def used_settings(self) -> set[str]:
        return {"class_weights", "threshold"}

    def initial_head(
        self, head: Tensors, output: str, train: Examples, mean_input: Callable[[], np.ndarray]
    ) -> Tensors:
        """Starts each label at its share of the rows.

        A head that starts every label at a half spends its first steps unlearning that. Their large gradients blur the
        model's features, and make Adam's later steps small.
        """
        assert train.labels is not None
        positives = train.labels.sum(axis=0)
        log_odds = np.log((positives + 1) / (len(train) - positives + 1)).astype(np.float32)
        if f"{output}.bias" in head:
            return head | {f"{output}.bias": log_odds}
        # A decoder's head has no bias in transformers. The direction that its inputs have in common serves as one.
        mean = mean_input()
        return head | {f"{output}.weight": head[f"{output}.weight"] + np.outer(log_odds, mean / (mean @ mean))}

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> BinaryCrossEntropy:
        truth = true_labels(examples, part)
        cells_in_step = len(step) * len(self.labels)
        return BinaryCrossEntropy(
            positive_weights=padded((self._weighted(truth) / cells_in_step).astype(np.float32), size),
            negative_weights=padded((~truth / cells_in_step).astype(np.float32), size),
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def decide(self, logits: np.ndarray, threshold: float | None = None) -> np.ndarray:
        return self.probabilities(logits) >= (threshold or self.threshold)

    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(true_labels(examples), -logits, logits)).mean(axis=1)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import f1_score, hamming_loss, roc_auc_score

        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        truth = true_labels(examples)
        predicted = self.decide(scores)
        areas = [roc_auc_score(truth[:, label], scores[:, label]) for label in _labels_with_a_roc_curve(truth)]
        marks = truth.sum(axis=0) + predicted.sum(axis=0)
        return {
            "loss": float(self.losses(examples, scores).mean()),
            "micro_f1": float(f1_score(truth.ravel(), predicted.ravel(), zero_division=0)),
            "macro_f1": float(_macro_f1((truth & predicted).sum(axis=0), marks)),
            "roc_auc": float(np.mean(areas)) if areas else float("nan"),
            "hamming_loss": float(hamming_loss(truth.ravel(), predicted.ravel())),
        }

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        truth = true_labels(examples)
        predicted = self.decide(scores)
        hits = jackknife.sums(truth & predicted)
        marks = jackknife.sums(truth) + jackknife.sums(predicted)
        return {
            "loss": jackknife.means(self.losses(examples, scores)),
            "micro_f1": 2 * hits.sum(axis=1) / np.maximum(1, marks.sum(axis=1)),
            "macro_f1": _macro_f1(hits, marks),
            "roc_auc": jackknife.means(_roc_auc_influences(truth, scores)),
            "hamming_loss": jackknife.means((truth != predicted).mean(axis=1)),
        }


def class_weights(
    setting: str | dict[str, float], labels: list[str], train: Examples, is_single_label: bool
) -> np.ndarray | None:
    """[labels], from `train.class_weights`. For multi-label data, these weigh each label's positive examples."""
    if isinstance(setting, dict):
        unknown = [name for name in setting if name not in labels]
        if unknown:
            raise MacftError(f"train.class_weights: {unknown[0]} is not one of the labels, {listing(labels)}.")
        return np.array([setting.get(label, 1.0) for label in labels])
    if setting == "none":
        return None
    assert train.labels is not None
    counts = np.maximum(1, train.labels.sum(axis=0))
    if is_single_label:
        return len(train) / (len(labels) * counts)
    return np.maximum(1, len(train) - counts) / counts


def true_labels(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    """bool [examples, labels]."""
    assert examples.labels is not None
    chosen = examples.labels if indices is None else examples.labels[list(indices)]
    return np.asarray(chosen.toarray())


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _macro_f1(hits: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Over the last axis. `marks` counts the true and the predicted. A label with neither has no F1."""
    f1 = 2 * hits / np.maximum(1, marks)
    return f1.sum(axis=-1) / np.maximum(1, np.count_nonzero(marks, axis=-1))


def _labels_with_a_roc_curve(truth: np.ndarray) -> np.ndarray:
    """A label that always or never applies has none."""
    return np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))


def _roc_auc_influences(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A number for each example, whose mean is the mean area and varies as that does (DeLong et al., 1988)."""
    from scipy.stats import rankdata

    labels = _labels_with_a_roc_curve(truth)
    influences = np.zeros(len(truth))
    for label in labels:
        ranks = rankdata(scores[:, label])
        for side, is_positive in ((truth[:, label], True), (~truth[:, label], False)):
            share_below = (ranks[side] - rankdata(scores[side, label])) / np.count_nonzero(~side)
            in_order = share_below if is_positive else 1 - share_below
            influences[side] += in_order.mean() + (in_order - in_order.mean()) / side.mean()
    return influences / max(1, len(labels))
