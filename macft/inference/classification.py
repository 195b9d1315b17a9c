"""Predicts labels for texts, with a model that has a classifier head."""

from macft.data.examples import ExampleBuilder
from macft.inference.session import InferenceSession
from macft.tasks.common.labelled_texts import encode_for_classifier
from macft.tasks.task import Prediction


def predict(session: InferenceSession, data: object) -> list[Prediction]:
    """Returns a prediction for each text of the data. An empty text has no label, and None for each score."""
    reader = session.row_reader()
    inputs = session.read_texts(data)
    indices = inputs.non_empty_indices(empty_gets="no label")
    texts = [inputs.texts[index] for index in indices]
    builder = ExampleBuilder()
    for index, tokens in zip(indices, encode_for_classifier(reader, texts, session.source.metadata.pad_token_id)):
        builder.add(index, tokens)
    reader.announce()

    task = session.task
    predictions = [task.empty_prediction() for _ in inputs.texts]
    if indices:
        logits = session.results(builder.build())
        for index, prediction in zip(indices, task.predictions(logits)):
            predictions[index] = prediction
    return predictions
