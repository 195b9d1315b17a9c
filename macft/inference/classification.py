"""Predicts labels for texts, with a model that has a classifier head."""

from macft.data.examples import ExampleBuilder
from macft.inference.session import InferenceSession
from macft.tasks.common.text_inputs import InputEncoder
from macft.tasks.task import Prediction


def predict(session: InferenceSession, data: object) -> list[Prediction]:
    """Returns a prediction for each text of the data. An empty text has no label, and None for each score."""
    reader = session.data.row_reader()
    inputs = session.data.read_texts(data, may_be_pairs=True)
    if session.data.tags_words:
        return session.task.tag_texts(reader, inputs.texts, session.results)
    indices = inputs.non_empty_indices(empty_gets="no label")
    items = inputs.items
    encoder = InputEncoder(reader, session.source.metadata.pad_token_id)
    builder = ExampleBuilder()
    for index, tokens in zip(indices, encoder.encode([items[index] for index in indices])):
        builder.add(index, tokens)
    reader.announce()

    task = session.task
    predictions = [task.empty_prediction() for _ in inputs.texts]
    if indices:
        logits = session.results(builder.build())
        for index, prediction in zip(indices, task.predictions(logits)):
            predictions[index] = prediction
    return predictions
