"""Turns the outputs at a text's pieces into what `predict` gives: entities, and for a list of words a tag for each."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

import numpy as np

from macft.data.reading.tag_schemes import OUTSIDE, Span, Tag, find_spans
from macft.json_types import JsonObject
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.words import JoinedWords, Pieces, word_of_each_piece
from macft.tasks.task import Prediction


@dataclass(slots=True)
class _ScoredWord:
    """A word in which a piece begins. Its output is that of the first such piece."""

    number: int
    """Its place in the list of words. In a text that came with no list, each piece is a word."""
    start: int
    """In characters, as is the `end`."""
    end: int
    output: int
    confidence: float


def prediction_for(
    head: HeadTags, text: str, pieces: Pieces, outputs: np.ndarray, confidences: np.ndarray
) -> Prediction:
    """Returns a text's `entities`, and its `tags` if it came as a list of words.

    `outputs` and `confidences` are (pieces,): the head's likeliest output at each piece, and its probability.
    """
    words = _scored_words(text, pieces, outputs.tolist(), confidences.tolist())
    tags = [head.tags[word.output] for word in words]
    spans = list(find_spans(tags))
    entities = [_entity(text, words, span) for span in spans]
    if not isinstance(text, JoinedWords):
        return {"entities": entities}
    return {"entities": entities, "tags": _tag_of_each_word(head, text, words, spans)}


def without_doubtful_entities(head: HeadTags, prediction: Prediction, min_confidence: float) -> Prediction:
    """Leaves out the entities below this confidence, and takes their words' tags away."""
    entities = prediction["entities"]
    is_kept = [entity["confidence"] >= min_confidence for entity in entities]
    changes = {
        "entities": list(compress(entities, is_kept)),
        "abstained": not all(is_kept),
    }
    if "tags" in prediction:
        changes["tags"] = _tags_of_kept_entities(head, prediction["tags"], is_kept)
    return prediction | changes


def _scored_words(text: str, pieces: Pieces, outputs: list[int], confidences: list[float]) -> list[_ScoredWord]:
    """Joins the pieces that begin in the same word."""
    words: list[_ScoredWord] = []
    previous_number = None
    for piece, number in enumerate(word_of_each_piece(text, pieces)):
        end = pieces.ends[piece]
        if number == previous_number:
            words[-1].end = end
            continue
        start = pieces.starts[piece]
        words.append(_ScoredWord(number, start, end, outputs[piece], confidences[piece]))
        previous_number = number
    return words


def _entity(text: str, words: list[_ScoredWord], span: Span) -> JsonObject:
    """Describes the entity that consists of this span of the words."""
    entity_words = words[span.start : span.end]
    start = entity_words[0].start
    end = entity_words[-1].end
    return {
        "label": span.label,
        "text": text[start:end],
        "start": start,
        "end": end,
        "confidence": fmean(word.confidence for word in entity_words),
    }


def _tag_of_each_word(
    head: HeadTags, text: JoinedWords, words: list[_ScoredWord], spans: list[Span]
) -> list[str | None]:
    """Returns a tag for each word of the list. One with no token of its own has that of the entity around it, or O.

    Where the list has characters, that is so of each space, and of all but the first character of a token. A head of
    plain tags has no O, and gives such a word None.
    """
    outputs = [head.outside] * len(text.word_spans)
    for word in words:
        outputs[word.number] = word.output

    if not head.are_plain:
        word_starts = [start for start, _ in text.word_spans]
        for span in spans:
            first, stop = _range_in_list(span, words, word_starts)
            # The model's own tags are kept wherever it has given one to each word.
            has_unscored_words = stop - first > span.end - span.start
            if has_unscored_words:
                outputs[first:stop] = head.outputs(span.label, stop - first)
    return list(map(head.label_of, outputs))


def _range_in_list(span: Span, words: list[_ScoredWord], word_starts: list[int]) -> tuple[int, int]:
    """Returns the number of the list's first word that an entity covers, and that of the first word after it."""
    first_word = words[span.start]
    last_word = words[span.end - 1]
    stop = bisect_left(word_starts, last_word.end)
    # Its last token may reach into a word that has a tag of its own.
    if span.end < len(words):
        stop = min(stop, words[span.end].number)
    return first_word.number, stop


def _tags_of_kept_entities(head: HeadTags, labels: list[str | None], is_kept: list[bool]) -> list[str | None]:
    """Returns the words' tags, with None in each entity that is not kept.

    The tags mark the same entities as the prediction lists, in the same order. `is_kept` has an item for each.
    """
    tag_of_label: dict[str | None, Tag] = dict(zip(head.labels, head.tags))
    tags = [tag_of_label.get(label, OUTSIDE) for label in labels]
    kept_labels = list(labels)
    for span, keeps in zip(find_spans(tags), is_kept):
        if not keeps:
            for word in range(span.start, span.end):
                kept_labels[word] = None
    return kept_labels
