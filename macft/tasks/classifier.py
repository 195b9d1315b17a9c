"""`classify` and `multilabel`: one head, read through a softmax or through sigmoids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from macft.data.batching.objectives import Classes, padded
from macft.data.examples import Examples
from macft.errors import MacftError, listing
from macft.tasks.measures import Jackknife

_MOST_LABELS_IN_MATRIX = 2000
_THRESHOLDS = np.array(sorted(np.arange(5, 96) / 100, key=lambda value: abs(value - 0.5)))


@dataclass(frozen=True)
class Classifier:
    labels: list[str]
    exclusive: bool
    """Whether exactly one label applies."""
    threshold: float = 0.5
    class_weights: np.ndarray | None = None
    shift, total_names = 0, ("loss",)

    @property
    def result_width(self) -> int:
        return len(self.labels)

    @property
    def measure_names(self) -> tuple[str, ...]:
        return (
            ("loss", "accuracy", "macro_f1")
            if self.exclusive
            else ("loss", "micro_f1", "macro_f1", "roc_auc", "hamming_loss")
        )

    @property
    def main_measure(self) -> str:
        return self.measure_names[1]

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> Classes:
        truth = _truth(examples, part)
        weights = np.ones(len(self.labels)) if self.class_weights is None else self.class_weights
        present = truth * weights
        if self.exclusive:
            return Classes(padded((present / (_truth(examples, step) * weights).sum()).astype(np.float32), size), None)
        cells = len(step) * len(self.labels)
        return Classes(*(padded((side / cells).astype(np.float32), size) for side in (present, ~truth)))

    def results(self, examples: Examples, part: Sequence[int], scores: np.ndarray) -> np.ndarray:
        return scores

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(self._log_probabilities(logits))

    def decide(self, logits: np.ndarray, threshold: float | None = None) -> np.ndarray:
        """bool [examples, labels]."""
        scores, threshold = self.probabilities(logits), threshold or self.threshold
        if not self.exclusive:
            return scores >= threshold
        winners = scores[:, 1] > threshold if len(self.labels) == 2 else scores.argmax(axis=1)
        return winners[:, None] == np.arange(len(self.labels))

    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        """Each example's, with no class weights."""
        truth = _truth(examples)
        if self.exclusive:
            return -self._log_probabilities(logits)[truth]
        return np.logaddexp(0, np.where(truth, -logits, logits)).mean(axis=1)

    def metrics(self, examples: Examples, results: np.ndarray) -> dict[str, float]:
        from sklearn import metrics

        loss = float(self.losses(examples, results).mean())
        if not np.isfinite(results).all():
            return {"loss": float("nan")}
        truth, guess = _truth(examples), self.decide(results)
        if self.exclusive:
            truth, guess = truth.argmax(axis=1), guess.argmax(axis=1)
            macro = metrics.f1_score(truth, guess, average="macro", zero_division=0)
            return {"loss": loss, "accuracy": float(metrics.accuracy_score(truth, guess)), "macro_f1": float(macro)}
        # A label that always or never applies has no ROC curve.
        ranked = np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))
        areas = [metrics.roc_auc_score(truth[:, label], results[:, label]) for label in ranked]
        return {
            "loss": loss,
            "micro_f1": float(metrics.f1_score(truth.ravel(), guess.ravel(), zero_division=0)),
            "macro_f1": float(_macro_f1((truth & guess).sum(axis=0), truth.sum(axis=0) + guess.sum(axis=0))),
            "roc_auc": float(np.mean(areas)) if areas else float("nan"),
            "hamming_loss": float(metrics.hamming_loss(truth.ravel(), guess.ravel())),
        }

    def replicates(self, examples: Examples, results: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        truth, guess = _truth(examples), self.decide(results)
        hits, marks = jackknife.sums(truth & guess), jackknife.sums(truth) + jackknife.sums(guess)
        found = {"loss": jackknife.means(self.losses(examples, results)), "macro_f1": _macro_f1(hits, marks)}
        if self.exclusive:
            return found | {"accuracy": jackknife.means((truth & guess).any(axis=1))}
        found["micro_f1"] = 2 * hits.sum(axis=1) / np.maximum(1, marks.sum(axis=1))
        found["hamming_loss"] = jackknife.means((truth != guess).mean(axis=1))
        return found | {"roc_auc": jackknife.means(_parts_of_roc_auc(truth, results))}

    def of_each(self, examples: Examples, results: np.ndarray) -> list[dict[str, Any]]:
        names = np.array(self.labels)
        return [
            {"predicted": "|".join(names[guess]), "expected": "|".join(names[truth]), "loss": loss}
            for guess, truth, loss in zip(
                self.decide(results), _truth(examples), self.losses(examples, results).tolist()
            )
        ]

    def details(self, examples: Examples, logits: np.ndarray) -> dict[str, Any]:
        """The table per label, and for `classify` the confusion matrix: true labels down, predicted across."""
        truth, guess = _truth(examples), self.decide(logits)
        details: dict[str, Any] = {"labels": self.labels, "per_label": self._per_label(truth, guess)}
        if self.exclusive and len(self.labels) <= _MOST_LABELS_IN_MATRIX:
            details["confusion"] = (truth.T.astype(np.float64) @ guess).astype(int).tolist()
        return details

    def best_threshold(self, examples: Examples, logits: np.ndarray) -> float:
        """By micro F1, or by macro F1 for two classes. Among equals, the nearest to a half."""
        truth = _truth(examples)

        def f1(threshold: float) -> float:
            guess, axis = self.decide(logits, threshold), 0 if self.exclusive else None
            return float(_macro_f1(*np.atleast_1d((truth & guess).sum(axis), truth.sum(axis) + guess.sum(axis))))

        return float(max(_THRESHOLDS, key=f1))

    def _per_label(self, truth: np.ndarray, guess: np.ndarray) -> list[dict[str, Any]]:
        from sklearn.metrics import precision_recall_fscore_support

        # A further column, since scikit-learn would take a single one for two classes.
        padded_truth, padded_guess = (np.pad(values, ((0, 0), (0, 1))) for values in (truth, guess))
        columns = precision_recall_fscore_support(padded_truth, padded_guess, zero_division=0)
        precision, recall, f1, support = (column.tolist() for column in columns)
        # A label that no row has cannot be found, which says nothing about the model.
        return [
            {
                "label": label,
                "precision": precision[index] if support[index] or guess[:, index].any() else None,
                "recall": recall[index] if support[index] else None,
                "f1": f1[index] if support[index] else None,
                "support": support[index],
            }
            for index, label in enumerate(self.labels)
        ]

    def _log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.exclusive:
            return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return -np.logaddexp(0, -logits)


def class_weights(
    setting: str | dict[str, float], labels: list[str], train: Examples, exclusive: bool
) -> np.ndarray | None:
    """For multi-label data, these weigh each label's positive examples."""
    if isinstance(setting, dict):
        if unknown := [name for name in setting if name not in labels]:
            raise MacftError(f"train.class_weights: {unknown[0]} is not one of the labels, {listing(labels)}.")
        return np.array([setting.get(label, 1.0) for label in labels])
    if setting == "none":
        return None
    assert train.labels is not None
    counts = np.maximum(1, train.labels.sum(axis=0))
    return len(train) / (len(labels) * counts) if exclusive else np.maximum(1, len(train) - counts) / counts


def _macro_f1(hits: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Over the last axis. `marks` counts the true and the predicted. A label with neither has no F1."""
    return (2 * hits / np.maximum(1, marks)).sum(axis=-1) / np.maximum(1, np.count_nonzero(marks, axis=-1))


def _parts_of_roc_auc(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A number for each example, whose mean is the mean area and varies as that does (DeLong et al., 1988)."""
    from scipy.stats import rankdata

    ranked, parts = np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0)), np.zeros(len(truth))
    for label in ranked:
        ranks = rankdata(scores[:, label])
        for side, is_positive in ((truth[:, label], True), (~truth[:, label], False)):
            beaten = (ranks[side] - rankdata(scores[side, label])) / np.count_nonzero(~side)
            in_order = beaten if is_positive else 1 - beaten
            parts[side] += in_order.mean() + (in_order - in_order.mean()) / side.mean()
    return parts / max(1, len(ranked))


def _truth(examples: Examples, rows: Sequence[int] | None = None) -> np.ndarray:
    assert examples.labels is not None
    return np.asarray((examples.labels if rows is None else examples.labels[list(rows)]).toarray())
