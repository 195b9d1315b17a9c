"""Contextual embeddings: the mean of the last hidden states of a text's tokens, or of one word's within it."""

import re
from collections.abc import Iterable

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN, Tokenizer
from macft.runtime.engine import Engine
from macft.tasks.common.row_reader import RowReader


def mean_hidden_states(
    engine: Engine, reader: RowReader, inputs: Texts, indices: Iterable[int] | None = None
) -> np.ndarray:
    """Returns the contextual embeddings of the texts at `indices`, or of all: (texts, hidden_size).

    A text that has a word gets the mean over that word's tokens.
    """
    if indices is None:
        indices = range(len(inputs.texts))
    builder = ExampleBuilder()
    for index in indices:
        word = None
        if inputs.words:
            word = inputs.words[index]
        tokens = _tokenize(reader, index, inputs.texts[index], word)
        builder.add(index, tokens)
    examples = builder.build()

    def within_memory() -> np.ndarray:
        return engine.retry_on_oom(lambda: _mean_pool(engine, examples))

    # float16 may overflow, and the engine then runs again in a wider type.
    return engine.retry_on_overflow(within_memory)


def _mean_pool(engine: Engine, examples: Examples) -> np.ndarray:
    """Returns (examples, hidden_size): the mean over the tokens in each example's loss mask."""
    count = len(examples)
    vectors = np.zeros((count, engine.spec.hidden_size), np.float32)
    for indices, hidden in engine.hidden_states(examples, range(count)):
        # `hidden` has the masked tokens of one example after those of another.
        counts = np.array([_masked_count(examples, index) for index in indices])
        starts = np.cumsum(counts) - counts
        sums = np.add.reduceat(hidden, starts)
        vectors[indices] = sums / counts[:, None]
    return vectors


def _masked_count(examples: Examples, index: int) -> int:
    """Returns how many of an example's tokens are pooled."""
    (span,) = examples.spans(index)
    return int(np.count_nonzero(examples.loss_mask[span]))


def find_word(word: str, text: str) -> re.Match[str] | None:
    """Finds the word's first occurrence as a whole word, in any letter case.

    In a script that has no spaces, a part of a longer run of letters will do.
    """
    pattern = re.escape(word)
    match = re.search(rf"(?<!\w){pattern}(?!\w)", text, re.IGNORECASE)
    if match is None and not word.isascii():
        return re.search(pattern, text)
    return match


def _tokenize(reader: RowReader, index: int, text: str, word: str | None) -> Tokens:
    """Returns the text's tokens, truncated to fit, with a mask on those to pool: the word's, or else all the text's.

    `index` is the text's, for messages.
    """
    tokenizer = reader.model.tokenizer
    prefix, suffix = tokenizer.special_prefix_and_suffix
    special_count = len(prefix) + len(suffix)
    max_tokens = reader.max_length - special_count
    if word:
        token_ids, mask = _encode_with_word(tokenizer, text, word, max_tokens)
    else:
        (token_ids,) = tokenizer.encode([text])
        mask = [True] * len(token_ids)

    if len(token_ids) > max_tokens:
        reader.cut.append(special_count + len(token_ids))
        token_ids = token_ids[:max_tokens]
        mask = mask[:max_tokens]
    if not any(mask):
        problem = "is empty"
        if word:
            problem = f"does not hold the word {word!r} within {reader.max_length:,} tokens"
        raise MacftError(f"Text {index + 1} {problem}.")

    # The special tokens are not pooled.
    return Tokens(
        ids=prefix + token_ids + suffix,
        loss_mask=bytearray(len(prefix)) + bytearray(mask) + bytearray(len(suffix)),
    )


def _encode_with_word(tokenizer: Tokenizer, text: str, word: str, max_tokens: int) -> tuple[list[int], list[bool]]:
    """Returns a text's tokens, at least up to `max_tokens`, and for each whether it overlaps the word."""
    # Offsets take much memory, so what cannot be within the limit is not encoded.
    max_characters = max_tokens * MOST_CHARACTERS_PER_TOKEN
    token_ids, spans = tokenizer.encode_with_spans(text[:max_characters])
    match = find_word(word, text)
    if match is None:
        return token_ids, []
    word_start, word_end = match.span()
    mask = []
    for start, end in spans:
        # A token may begin with the space before the word, so it need not lie wholly within it.
        overlaps_word = start < word_end and end > word_start
        mask.append(overlaps_word)
    return token_ids, mask
