"""Texts as vectors: by an embedding model's own modules, or as the mean hidden state of a text's or a word's tokens."""

from contextlib import ExitStack

import numpy as np

from macft.data.examples import ExampleBuilder
from macft.data.reading.retrieval import positive_columns
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts
from macft.inference.mean_states import mean_hidden_states
from macft.inference.session import InferenceSession
from macft.models.sentence_modules.caveats import say_if_run_otherwise_than_intended
from macft.models.sentence_modules.modules import DOCUMENT, QUERY
from macft.notices import notice
from macft.tasks.common.pooled_texts import PooledTextEncoder
from macft.tasks.common.row_reader import RowReader

_TEXTS_AT_ONCE = 4096


def embedding_size(session: InferenceSession) -> int:
    """Returns the length of a whole text's vector."""
    modules = session.source.metadata.sentence_modules
    if modules:
        return modules.dimensions
    return session.source.model.spec.hidden_size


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
    follows_modules = _follows_modules(session, inputs, prompt_name)
    size = session.source.model.spec.hidden_size
    if follows_modules:
        size = embedding_size(session)
        _say_if_passages_are_passed_over(reader, inputs, prompt_name)

    vectors = np.full((len(inputs.texts), size), np.nan, np.float32)
    indices = inputs.non_empty_indices(empty_gets="a vector of NaN")
    if not indices:
        return vectors
    with ExitStack() as stack:
        if not tuned:
            stack.enter_context(session.untuned())
        if follows_modules:
            texts = [inputs.texts[index] for index in indices]
            computed = _sentence_vectors(session, reader, texts, prompt_name)
        else:
            computed = mean_hidden_states(session.engine, reader, inputs, indices)
    vectors[indices] = session.require_finite(computed)
    reader.announce()
    return vectors


def _follows_modules(session: InferenceSession, inputs: Texts, prompt_name: str | None) -> bool:
    """Tells whether these inputs get an embedding model's own vectors. Words within texts do not."""
    if session.source.metadata.sentence_modules is None:
        return False
    if not any(inputs.words or ()):
        return True
    if prompt_name is not None:
        raise MacftError("A word's embedding takes no prompt. Leave out the prompt's name, or the column word.")
    notice(
        "These rows have the column word, so each gets its word's mean hidden state, without this model's pooling. "
        "For the texts' own vectors, rename that column."
    )
    return False


def _say_if_passages_are_passed_over(reader: RowReader, inputs: Texts, prompt_name: str | None) -> None:
    """Of rows for search, the queries are taken, even where the user means to index the passages."""
    is_chosen = prompt_name == QUERY or reader.settings.text_column != "auto"
    if is_chosen or not inputs.other_cells:
        return
    columns = positive_columns(list(inputs.other_cells[0]))
    if columns:
        notice(f"The column {columns[0]} is not what is embedded. For its passages, set data.text_column={columns[0]}.")


def _sentence_vectors(
    session: InferenceSession, reader: RowReader, texts: list[str], prompt_name: str | None
) -> np.ndarray:
    """Returns what sentence-transformers' `encode` does: (texts, dimensions)."""
    encoder = PooledTextEncoder(reader)
    modules = encoder.modules
    say_if_run_otherwise_than_intended(reader.model)
    if prompt_name is None and modules.needs_prompt_name:
        notice(
            "This model has prompts for search, and these texts get none. Choose one with --prompt-name, or in Python "
            f"with prompt_name: {QUERY} or {DOCUMENT}."
        )

    prompt = modules.prompt(prompt_name)
    vectors = np.empty((len(texts), modules.dimensions), np.float32)
    # Only one chunk's tokens are held at a time, since they take more memory than its vectors.
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = slice(start, start + _TEXTS_AT_ONCE)
        builder = ExampleBuilder()
        for number, tokens in enumerate(encoder.encode(texts[chunk], prompt)):
            builder.add(number, tokens)
        vectors[chunk] = session.engine.results(session.task, builder.build())
    return vectors
