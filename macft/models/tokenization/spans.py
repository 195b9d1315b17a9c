"""Tokenizes a user's text of any length, and tells which characters each token stands for."""

from collections.abc import Iterator

import numpy as np

from macft.models.tokenization.long_texts import pieces_of
from macft.models.tokenization.tokenizer import Tokenizer, break_in_marker


def encode_as_plain_text(tokenizer: Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a text's tokens as int32 (tokens,), and the start and end of each as (tokens, 2).

    A special token that the text spells out, such as `</s>`, is written with ordinary tokens.
    """
    ids = [np.zeros(0, np.int32)]
    spans = [np.zeros((0, 2), np.int64)]
    for part_start, part in _cut_inside_markers(tokenizer, text):
        for context_start, start, end in pieces_of(part, tokenizer.encode):
            context = part[context_start:start]
            if part_start and not start:
                context = "\n"  # After a line break, a tokenizer does not add the space that it may begin a text with.
            piece_ids, piece_spans = _encode_after(tokenizer, context, part[start:end])
            ids.append(piece_ids)
            spans.append(piece_spans + part_start + start)
    return np.concatenate(ids), np.concatenate(spans)


def _cut_inside_markers(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, str]]:
    """Yields parts of a text that hold no special token, each with its position."""
    start = 0
    marker = tokenizer.ending_markers.search(text)
    while marker:
        end = marker.start() + break_in_marker(marker[0])
        yield start, text[start:end]
        start = end
        marker = tokenizer.ending_markers.search(text, start)
    yield start, text[start:]


def _encode_after(tokenizer: Tokenizer, context: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens and spans that `text` adds after `context`, or its own if a token would span both."""
    context_ids, _ = tokenizer.encode_with_spans(context)
    ids, spans = tokenizer.encode_with_spans(context + text)
    count = len(context_ids)
    if ids[:count] != context_ids:
        return _encode_after(tokenizer, "", text)
    span_array = np.array(spans[count:], np.int64).reshape(-1, 2)
    return np.array(ids[count:], np.int32), np.maximum(span_array - len(context), 0)
