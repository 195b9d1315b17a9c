"""Contextual embeddings: the mean of the last hidden states over a text's tokens, or over one word's."""

import re
from collections.abc import Sequence

import numpy as np

from macft.data.examples import ExampleBuilder, Tokens
from macft.errors import MacftError
from macft.inference.inputs import Texts
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN
from macft.runtime.engine import Engine
from macft.tasks.reading import Reading


def embed(engine: Engine, reading: Reading, given: Texts, places: Sequence[int] | None = None) -> np.ndarray:
    """Of the texts at `places`, or of all."""
    builder = ExampleBuilder()
    for number in range(len(given.texts)) if places is None else places:
        builder.add(number, _marked(reading, number, given.texts[number], given.words[number] if given.words else None))
    examples = builder.build()

    def pool() -> np.ndarray:
        vectors = np.zeros((len(examples), engine.architecture.hidden_size), np.float32)
        for part, hidden in engine.outputs(examples, range(len(examples)), 0, "hidden"):
            counts = np.array([np.count_nonzero(examples.loss_mask[examples.spans(index)[0]]) for index in part])
            vectors[part] = np.add.reduceat(hidden, np.cumsum(counts) - counts) / counts[:, None]
        return vectors

    return engine.in_range(lambda: engine.guarded(pool))


def find_word(word: str, text: str) -> re.Match[str] | None:
    whole = re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE)
    # Some scripts put no spaces between words.
    return whole or (None if word.isascii() else re.search(re.escape(word), text))


def _marked(reading: Reading, number: int, text: str, word: str | None) -> Tokens:
    tokenizer = reading.model.tokenizer
    before, after = tokenizer.frame
    room = reading.max_length - len(before) - len(after)
    ids, spans = (
        tokenizer.encode_with_spans(text[: room * MOST_CHARACTERS_PER_TOKEN])
        if word
        else (tokenizer.encode([text])[0], [])
    )
    if len(ids) > room:
        reading.cut.append(len(before) + len(ids) + len(after))
    start, end = found.span() if word and (found := find_word(word, text)) else (0, 0)
    marks = [first < end and last > start for first, last in spans[:room]] if word else [True] * min(len(ids), room)
    if not any(marks):
        problem = f"does not hold the word {word!r} within {reading.max_length:,} tokens" if word else "is empty"
        raise MacftError(f"Text {number + 1} {problem}.")
    return Tokens(before + ids[:room] + after, bytearray([0] * len(before) + marks + [0] * len(after)))
