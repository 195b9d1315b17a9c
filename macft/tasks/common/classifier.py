"""What `classify` and `multilabel` share: a head with one logit for each label, its predictions and its calibration."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from macft.adapters.metadata import AdapterMetadata
from macft.data.examples import Examples
from macft.errors import MacftError, counted, listing
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.notices import say
from macft.recipe import DEFAULT_THRESHOLD, Train
from macft.tasks.common.labelled_texts import read_labelled_splits
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.metrics.calibration import (
    MIN_ROWS_TO_CALIBRATE,
    calibration_error,
    coverage_table,
    fit_prior_correction,
    fit_temperature,
)
from macft.tasks.metrics.classification import most_confused_pairs, per_label_metrics
from macft.tasks.task import Calibration, ExampleMetrics, Prediction, ScoringModel, Task, TaskData, WrongExample

# What `train.threshold: auto` tries: 0.05 to 0.95. The nearest to a half come first, and so win a tie.
_CANDIDATE_THRESHOLDS = sorted(np.arange(5, 96) / 100, key=lambda threshold: abs(threshold - 0.5))
_MAX_CONFUSED_PAIRS = 10
# A temperature must lower the validation loss by this share. One that has been folded in already does not.
_MIN_CALIBRATION_GAIN = 1e-4


@dataclass(frozen=True)
class Classifier(Task):
    """A task that labels whole texts. Its scores are the head's logits: (examples, labels)."""

    labels: list[str]
    """The label names, in the order of the head's outputs."""
    threshold: float = DEFAULT_THRESHOLD
    """The probability from which a label applies. With one label of three or more, the likeliest is taken instead."""
    class_weights: np.ndarray | None = None
    """(labels,): each label's weight in the training loss."""
    confidence_scale: float = 1.0
    confidence_offsets: list[float] | None = None
    """These two take the class weights' lean out of the logits, for `confidences` alone."""

    output = ModelOutput.SEQUENCE_LOGITS
    gives_confidence = True
    can_audit = True
    is_single_label: ClassVar[bool]
    problem_type: ClassVar[str]
    """The value of `problem_type` in transformers' config."""

    @classmethod
    def read(cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        data = read_labelled_splits(reader, sources, existing_labels, is_multilabel=not cls.is_single_label)
        return TaskData(cls, data.splits, data.labels, data.has_pairs)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        assert labels
        # `auto` is settled after training, by `calibrate`.
        threshold = DEFAULT_THRESHOLD if settings.threshold == "auto" else settings.threshold
        weights = class_weights(settings.class_weights, labels, train, cls.is_single_label)
        return cls(labels, threshold, weights)

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        assert metadata.labels
        return cls(
            metadata.labels,
            metadata.threshold,
            confidence_scale=metadata.confidence_scale,
            confidence_offsets=metadata.confidence_offsets,
        )

    def with_stored_settings(self, metadata: AdapterMetadata) -> AdapterMetadata:
        return replace(
            metadata,
            labels=self.labels,
            threshold=self.threshold,
            confidence_scale=self.confidence_scale,
            confidence_offsets=self.confidence_offsets,
        )

    def head_config(self) -> JsonObject:
        return {
            "id2label": {str(index): label for index, label in enumerate(self.labels)},
            "label2id": {label: index for index, label in enumerate(self.labels)},
            "problem_type": self.problem_type,
        }

    @property
    def result_width(self) -> int:
        return len(self.labels)

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return outputs

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns each label's probability: (examples, labels)."""

    @abstractmethod
    def decide(self, logits: np.ndarray) -> np.ndarray:
        """Returns which labels are predicted: bool (examples, labels)."""

    @abstractmethod
    def confidences(self, logits: np.ndarray) -> np.ndarray:
        """Returns the probability that each example's whole prediction is right: (examples,)."""

    @abstractmethod
    def _calibration_loss(self, truth: np.ndarray, logits: np.ndarray) -> float:
        """Returns the loss that the temperature minimises, with smoothed labels. `truth` is bool (examples, labels)."""

    @abstractmethod
    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        """Returns each example's loss, with no class weights: (examples,)."""

    @abstractmethod
    def _threshold_f1(self, truth: np.ndarray, predicted: np.ndarray) -> float:
        """Returns the F1 that `train.threshold: auto` maximises. Both arguments are bool (examples, labels)."""

    @abstractmethod
    def _label_entry(self, names: list[str]) -> JsonObject:
        """Returns the entry of a prediction that names its labels."""

    def predictions(self, scores: np.ndarray) -> list[Prediction]:
        probabilities = self.probabilities(scores).tolist()
        predicted = self.decide(scores)
        confidences = self.confidences(scores).tolist()
        predictions = []
        for text_probabilities, is_predicted, confidence in zip(probabilities, predicted, confidences):
            prediction = self._label_entry(self._label_names(is_predicted))
            prediction["confidence"] = confidence
            prediction["scores"] = dict(zip(self.labels, text_probabilities))
            predictions.append(prediction)
        return predictions

    def empty_prediction(self) -> Prediction:
        prediction = self._label_entry([])
        prediction["confidence"] = None
        prediction["scores"] = dict.fromkeys(self.labels)
        return prediction

    def abstain(self, prediction: Prediction, min_confidence: float) -> Prediction:
        """Keeps the scores, which show the likeliest labels. `abstained` tells this from "no label applies"."""
        confidence = prediction["confidence"]
        if confidence is not None and confidence >= min_confidence:
            return prediction | {"abstained": False}
        return prediction | self._label_entry([]) | {"abstained": True}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        predicted = self.decide(scores)
        truth = true_labels(examples)
        confidences = self.confidences(scores).tolist()
        rows: list[ExampleMetrics] = []
        for index, loss in enumerate(self.losses(examples, scores).tolist()):
            row: ExampleMetrics = {
                "predicted": "|".join(self._label_names(predicted[index])),
                "expected": "|".join(self._label_names(truth[index])),
                "loss": loss,
                "confidence": confidences[index],
            }
            rows.append(row)
        return rows

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        return self._label_names(true_labels(examples, [index])[0])

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Returns each label's metrics, the most confused labels, and how far the confidence can be trusted."""
        truth = true_labels(examples)
        predicted = self.decide(scores)
        confidences = self.confidences(scores)
        is_correct = (predicted == truth).all(axis=1)
        return {
            "labels": self.labels,
            "per_label": per_label_metrics(self.labels, truth, predicted),
            "confused_pairs": most_confused_pairs(self.labels, truth, predicted, _MAX_CONFUSED_PAIRS),
            "calibration_error": calibration_error(confidences, is_correct),
            "coverage": coverage_table(confidences, is_correct, examples.independent_units),
        }

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        truth = true_labels(examples)
        predicted = self.decide(scores)
        losses = self.losses(examples, scores)
        wrong_examples = np.flatnonzero((predicted != truth).any(axis=1))
        worst_first = wrong_examples[np.argsort(-losses[wrong_examples], kind="stable")]
        return [
            WrongExample(
                example=index,
                expected=", ".join(self._label_names(truth[index])) or "none",
                predicted=", ".join(self._label_names(predicted[index])) or "none",
                loss=float(losses[index]),
            )
            for index in worst_first[:count].tolist()
        ]

    def calibrate(
        self, settings: Train, model: ScoringModel, valid: Examples, *, fits_temperature: bool = True
    ) -> Calibration | None:
        """Fits a temperature, and then, if the recipe has `train.threshold: auto`, the threshold with the best F1."""
        row_count = len(np.unique(valid.independent_units))
        if fits_temperature and row_count < MIN_ROWS_TO_CALIBRATE:
            fits_temperature = False
            say(f"The probabilities are not calibrated, since that takes {MIN_ROWS_TO_CALIBRATE} validation rows.")
        if not fits_temperature and settings.threshold != "auto":
            return None

        logits = self.score(model, valid)
        task = self
        sentences = []
        temperature = 1.0
        if fits_temperature:
            temperature = self._best_temperature(valid, logits)
            logits = logits / temperature
            rows = counted(row_count, "validation row")
            sentences.append(f"Calibrated the probabilities on {rows}: the temperature is {temperature:.3g}.")
            task = self._with_prior_correction(valid, logits)
        if settings.threshold == "auto":
            task = replace(task, threshold=self._best_threshold(valid, logits))
            sentences.append(f"Chose the threshold {task.threshold:g} on the validation data.")
        return Calibration(task, logits, " ".join(sentences), temperature)

    def _best_temperature(self, examples: Examples, logits: np.ndarray) -> float:
        """Returns the temperature that fits the examples best, or 1 if it would not lower their loss.

        Class weights play no part, since a confidence must hold for the rows as they come.
        """
        if not np.isfinite(logits).all():
            return 1.0
        temperature = fit_temperature(logits, partial(self._calibration_loss, true_labels(examples)))
        loss_before = self.losses(examples, logits).mean()
        loss_after = self.losses(examples, logits / temperature).mean()
        if loss_after < (1 - _MIN_CALIBRATION_GAIN) * loss_before:
            return temperature
        return 1.0

    def _with_prior_correction(self, examples: Examples, logits: np.ndarray) -> Self:
        """Fits what takes the class weights' lean out of the confidence.

        It stays out of the head. There it would undo the decisions that the weights were set for, and a decoder's head
        has no bias to hold it.
        """
        if self.class_weights is None or not np.isfinite(logits).all():
            return self
        loss = partial(self._calibration_loss, true_labels(examples))
        scale, offsets = fit_prior_correction(logits.astype(np.float64), self.class_weights, loss)
        return replace(self, confidence_scale=scale, confidence_offsets=offsets)

    def _unweighted(self, logits: np.ndarray) -> np.ndarray:
        """Returns the (examples, labels) logits for labels that are as common as they are in the data."""
        if self.confidence_offsets is None:
            return logits
        return self.confidence_scale * logits + np.array(self.confidence_offsets)

    def _best_threshold(self, examples: Examples, logits: np.ndarray) -> float:
        """Returns the threshold with the best F1. Of several that tie, it takes the nearest to a half."""
        truth = true_labels(examples)

        def f1_at(threshold: float) -> float:
            predicted = replace(self, threshold=threshold).decide(logits)
            return self._threshold_f1(truth, predicted)

        return float(max(_CANDIDATE_THRESHOLDS, key=f1_at))

    def _weighted(self, truth: np.ndarray) -> np.ndarray:
        """Turns bool (examples, labels) into floats, with each true label's class weight in its place."""
        if self.class_weights is None:
            return truth.astype(np.float64)
        return truth * self.class_weights

    def _label_names(self, is_set: np.ndarray) -> list[str]:
        """Returns the names of the labels that a bool (labels,) array marks."""
        return [self.labels[index] for index in np.flatnonzero(is_set).tolist()]


def class_weights(
    setting: str | dict[str, float], labels: list[str], train: Examples, is_single_label: bool
) -> np.ndarray | None:
    """Turns `train.class_weights` into (labels,), or None for no weights.

    For multi-label data, a label's weight applies to its positive examples only, as torch's `pos_weight` does.
    """
    if isinstance(setting, dict):
        for name in setting:
            if name not in labels:
                raise MacftError(f"train.class_weights: {name} is not one of the labels, {listing(labels)}.")
        return np.array([setting.get(label, 1.0) for label in labels])
    if setting == "none":
        return None

    # The setting is `balanced`.
    positive_counts, total = label_counts_in_epoch(train)
    positive_counts[positive_counts == 0] = 1
    if is_single_label:
        return total / (len(labels) * positive_counts)
    negative_counts = np.maximum(train.occurrences.min(), total - positive_counts)
    return negative_counts / positive_counts


def label_counts_in_epoch(train: Examples) -> tuple[np.ndarray, float]:
    """Returns how many of an epoch's examples have each label, (labels,), and how many it has in all."""
    assert train.labels is not None
    return train.labels.T @ train.occurrences, float(train.occurrences.sum())


def true_labels(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    """Returns the labels of these examples, or of all, as a dense bool (examples, labels) array."""
    labels = examples.labels
    assert labels is not None
    if indices is not None:
        labels = labels[list(indices)]
    return np.asarray(labels.toarray())
