"""Turns the outputs at a text's pieces into what `predict` gives: entities, and for a list of words a tag for each."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from macft.data.reading.tag_schemes import OUTSIDE, Tag, find_spans
from macft.json_types import JsonObject
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.words import JoinedWords, Pieces, word_of_each_piece
from macft.tasks.task import Prediction


class _ScoredWord(NamedTuple):
    """A word in which a piece begins. Its tag is that of the first such piece."""

    number: int
    start: int
    """In characters, as is the `end`."""
    end: int
    output: int
    confidence: float


def prediction_for(
    head: HeadTags, text: str, pieces: Pieces, outputs: np.ndarray, confidences: np.ndarray
) -> Prediction:
    """outputs, confidences: (pieces,), the head's likeliest output at each piece, and its probability."""
    words = _scored_words(text, pieces, outputs.tolist(), confidences.tolist())
    tags = [head.tags[word.output] for word in words]
    entities = []
    for span in find_spans(tags):
        entities.append(_entity(text, words[span.start : span.end], span.label))
    if not isinstance(text, JoinedWords):
        return {"entities": entities}
    return {"entities": entities, "tags": _tag_of_each_word(head, text, words)}


def without_doubtful_entities(head: HeadTags, prediction: Prediction, min_confidence: float) -> Prediction:
    """Leaves out the entities below this confidence, and takes their words' tags away."""
    entities = prediction["entities"]
    is_kept = [entity["confidence"] >= min_confidence for entity in entities]
    kept = [entity for entity, keeps in zip(entities, is_kept) if keeps]
    result = prediction | {"entities": kept, "abstained": not all(is_kept)}
    if "tags" in prediction:
        result["tags"] = _tags_of_kept_entities(head, prediction["tags"], is_kept)
    return result


def _scored_words(text: str, pieces: Pieces, outputs: list[int], confidences: list[float]) -> list[_ScoredWord]:
    """Joins the pieces that begin in the same word."""
    words: list[_ScoredWord] = []
    for piece, number in enumerate(word_of_each_piece(text, pieces)):
        end = pieces.ends[piece]
        if words and words[-1].number == number:
            words[-1] = words[-1]._replace(end=end)
        else:
            words.append(_ScoredWord(number, pieces.starts[piece], end, outputs[piece], confidences[piece]))
    return words


def _entity(text: str, words: list[_ScoredWord], label: str) -> JsonObject:
    """Describes the entity that consists of these words."""
    start = words[0].start
    end = words[-1].end
    confidence = sum(word.confidence for word in words) / len(words)
    return {"label": label, "text": text[start:end], "start": start, "end": end, "confidence": confidence}


def _tag_of_each_word(head: HeadTags, text: JoinedWords, words: list[_ScoredWord]) -> list[str | None]:
    """Returns a tag for each word of the list. One with no token of its own has that of the entity around it, or O.

    Where the list has characters, that is so of each space, and of all but the first character of a token.
    """
    outputs = [head.outside] * len(text.word_spans)
    for word in words:
        outputs[word.number] = word.output
    if not head.are_plain:
        _fill_entities(head, text, words, outputs)
    return list(map(head.label_of, outputs))


def _fill_entities(head: HeadTags, text: JoinedWords, words: list[_ScoredWord], outputs: list[int | None]) -> None:
    """Writes the outputs anew for each entity that covers more of the list's words than were scored."""
    starts = [start for start, _ in text.word_spans]
    tags = [head.tags[word.output] for word in words]
    for span in find_spans(tags):
        first = words[span.start].number
        stop = bisect_left(starts, words[span.end - 1].end)
        if span.end < len(words):  # A token may reach into a word that has a tag of its own.
            stop = min(stop, words[span.end].number)
        if stop - first > span.end - span.start:
            outputs[first:stop] = head.outputs(span.label, stop - first)


def _tags_of_kept_entities(head: HeadTags, labels: list[str | None], is_kept: list[bool]) -> list[str | None]:
    """Returns the words' tags with None in each entity that is not kept. The tags mark the entities in their order."""
    tag_of_label: dict[str | None, Tag] = dict(zip(head.labels, head.tags))
    tags = [tag_of_label.get(label, OUTSIDE) for label in labels]
    kept_labels = list(labels)
    for span, keeps in zip(find_spans(tags), is_kept):
        if not keeps:
            kept_labels[span.start : span.end] = [None] * (span.end - span.start)
    return kept_labels
