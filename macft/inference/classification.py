"""Predicts labels for texts, with a model that has a classifier head."""

from typing import NotRequired, TypedDict

import numpy as np

from macft.data.examples import ExampleBuilder
from macft.inference.inference_session import InferenceSession
from macft.tasks.classifier import Classifier
from macft.tasks.labelled import pooled_texts


class Prediction(TypedDict):
    """One text's result. A single-label model gives `label`, and a multi-label one gives `labels`."""

    label: NotRequired[str | None]
    labels: NotRequired[list[str]]
    scores: dict[str, float | None]
    """Each label's probability."""


def predict(inference: InferenceSession, task: Classifier, data: object) -> list[Prediction]:
    """Returns a prediction for each text of the data. An empty text has no label, and None for each score."""
    reading = inference.reading()
    inputs = inference.read_texts(data)
    indices = inputs.non_empty_indices(empty_gets="no label")
    texts = [inputs.texts[index] for index in indices]
    builder = ExampleBuilder()
    for index, tokens in zip(indices, pooled_texts(reading, texts, inference.source.metadata.pad_token_id)):
        builder.add(index, tokens)
    reading.announce()

    logits = inference.results(builder.build()) if indices else np.zeros((0, len(task.labels)))
    by_index = {}
    for index, probabilities, decisions in zip(indices, task.probabilities(logits).tolist(), task.decide(logits)):
        labels = [label for label, applies in zip(task.labels, decisions) if applies]
        by_index[index] = _prediction(task, labels, dict(zip(task.labels, probabilities)))

    predictions = []
    for index in range(len(inputs.texts)):
        if index in by_index:
            predictions.append(by_index[index])
        else:
            predictions.append(_prediction(task, [], dict.fromkeys(task.labels)))
    return predictions


def _prediction(task: Classifier, labels: list[str], scores: dict[str, float | None]) -> Prediction:
    if task.is_single_label:
        return Prediction(label=labels[0] if labels else None, scores=scores)
    return Prediction(labels=labels, scores=scores)
