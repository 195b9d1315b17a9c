"""Contextual embeddings: the mean of the last hidden states over a text's tokens, or over one word's."""

import re
from collections.abc import Iterable

import numpy as np

from macft.data.examples import ExampleBuilder, Tokens
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN
from macft.runtime.engine import Engine
from macft.tasks.common.row_reader import RowReader


def embed(engine: Engine, reader: RowReader, inputs: Texts, indices: Iterable[int] | None = None) -> np.ndarray:
    """Returns the embeddings of the texts at `indices`, or of all: (texts, hidden_size)."""
    if indices is None:
        indices = range(len(inputs.texts))
    builder = ExampleBuilder()
    for index in indices:
        word = inputs.words[index] if inputs.words else None
        builder.add(index, _tokenize(reader, index, inputs.texts[index], word))
    examples = builder.build()

    def pooled_count(index: int) -> int:
        span = examples.spans(index)[0]
        return int(np.count_nonzero(examples.loss_mask[span]))

    def mean_pool() -> np.ndarray:
        vectors = np.zeros((len(examples), engine.spec.hidden_size), np.float32)
        for batch_indices, hidden in engine.hidden_states(examples, range(len(examples))):
            counts = np.array([pooled_count(index) for index in batch_indices])
            starts = np.cumsum(counts) - counts
            vectors[batch_indices] = np.add.reduceat(hidden, starts) / counts[:, None]
        return vectors

    return engine.retry_on_overflow(lambda: engine.retry_on_oom(mean_pool))


def find_word(word: str, text: str) -> re.Match[str] | None:
    """Finds the word's first occurrence as a whole word, in any letter case."""
    match = re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE)
    if match is None and not word.isascii():  # Some scripts put no spaces between words.
        return re.search(re.escape(word), text)
    return match


def _tokenize(reader: RowReader, index: int, text: str, word: str | None) -> Tokens:
    """Returns the text's tokens, truncated to fit, with a mask on those to pool: the word's, or else all the text's."""
    tokenizer = reader.model.tokenizer
    prefix, suffix = tokenizer.special_prefix_and_suffix
    max_tokens = reader.max_length - len(prefix) - len(suffix)
    if word:
        token_ids, spans = tokenizer.encode_with_spans(text[: max_tokens * MOST_CHARACTERS_PER_TOKEN])
        match = find_word(word, text)
        word_start, word_end = match.span() if match else (0, 0)
        mask = [start < word_end and end > word_start for start, end in spans[:max_tokens]]
    else:
        token_ids = tokenizer.encode([text])[0]
        mask = [True] * min(len(token_ids), max_tokens)

    if len(token_ids) > max_tokens:
        reader.cut.append(len(prefix) + len(token_ids) + len(suffix))
    if not any(mask):
        if word:
            raise MacftError(f"Text {index + 1} does not hold the word {word!r} within {reader.max_length:,} tokens.")
        raise MacftError(f"Text {index + 1} is empty.")
    loss_mask = bytearray(len(prefix)) + bytearray(mask) + bytearray(len(suffix))
    return Tokens(prefix + token_ids[:max_tokens] + suffix, loss_mask)
