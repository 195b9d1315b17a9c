"""Texts as vectors: by an embedding model's own modules, or as the mean hidden state of a text's or a word's tokens."""

import re
from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np

from macft.data.examples import ExampleBuilder, Tokens
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts
from macft.inference.session import InferenceSession
from macft.models.sentence_modules.modules import DOCUMENT, QUERY
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN
from macft.notices import notice
from macft.runtime.engine import Engine
from macft.tasks.common.pooled_texts import PooledTextEncoder
from macft.tasks.common.row_reader import RowReader

_TEXTS_AT_ONCE = 4096


def embedding_size(session: InferenceSession) -> int:
    """Returns the length of a whole text's vector."""
    modules = session.source.metadata.sentence_modules
    return modules.dimensions if modules else session.source.model.spec.hidden_size


def check_prompt_name(session: InferenceSession, prompt_name: str | None) -> None:
    """Refuses the name of a prompt that the model does not have."""
    modules = session.source.metadata.sentence_modules
    if modules:
        modules.prompt(prompt_name)
    elif prompt_name is not None:
        raise MacftError("Only an embedding model has prompts: a run of task=embed, or a sentence-transformers model.")


def embed_texts(session: InferenceSession, data: object, prompt_name: str | None, *, tuned: bool) -> np.ndarray:
    """Does what `Model.embed` does."""
    check_prompt_name(session, prompt_name)
    reader = session.data.row_reader()
    inputs = session.data.read_texts(data)
    follows_modules = session.source.metadata.sentence_modules is not None and not any(inputs.words or ())
    if prompt_name is not None and not follows_modules:
        raise MacftError("A word's embedding takes no prompt. Leave out the prompt's name, or the column word.")
    indices = inputs.non_empty_indices(empty_gets="a vector of NaN")
    size = embedding_size(session) if follows_modules else session.source.model.spec.hidden_size
    vectors = np.full((len(inputs.texts), size), np.nan, np.float32)
    if indices:
        with nullcontext() if tuned else session.untuned():
            if follows_modules:
                computed = _sentence_vectors(session, reader, [inputs.texts[index] for index in indices], prompt_name)
            else:
                computed = mean_hidden_states(session.engine, reader, inputs, indices)
        vectors[indices] = session.require_finite(computed)
    reader.announce()
    return vectors


def _sentence_vectors(
    session: InferenceSession, reader: RowReader, texts: list[str], prompt_name: str | None
) -> np.ndarray:
    """Returns what sentence-transformers' `encode` does: (texts, dimensions)."""
    encoder = PooledTextEncoder(reader)
    modules = encoder.modules
    if prompt_name is None and not modules.prompt() and (modules.prompt(QUERY) or modules.prompt(DOCUMENT)):
        notice(
            "This model has prompts for search, and these texts get none. Choose one with --prompt-name, or in Python "
            f"with prompt_name: {QUERY} or {DOCUMENT}."
        )
    vectors = np.empty((len(texts), modules.dimensions), np.float32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = slice(start, start + _TEXTS_AT_ONCE)
        builder = ExampleBuilder()
        for number, tokens in enumerate(encoder.encode(texts[chunk], modules.prompt(prompt_name))):
            builder.add(number, tokens)
        vectors[chunk] = session.engine.results(session.task, builder.build())
    return vectors


def mean_hidden_states(
    engine: Engine, reader: RowReader, inputs: Texts, indices: Iterable[int] | None = None
) -> np.ndarray:
    """Returns the contextual embeddings of the texts at `indices`, or of all: (texts, hidden_size)."""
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
