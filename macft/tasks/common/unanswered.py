"""Rows that have a prompt and no answer: reading them among SFT's rows, and putting answers in later.

Until it has an answer, such an example is its prompt and one end token, and is marked in `Examples.is_unanswered`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from macft.data.chat.conversations import Conversation
from macft.data.chat.from_rows import read_chat, read_prompt_and_answer
from macft.data.examples import Examples
from macft.data.reading import columns as names
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column, matching
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of, is_filled, is_missing
from macft.data.reading.shapes import RowShape, supervised_shapes
from macft.errors import MacftError
from macft.recipe import Data
from macft.tasks.common.row_reader import RowReader
from macft.tasks.sft import read_chats_and_texts

# A template shows where an answer starts and how it ends only if there is one. Its text is dropped again.
_PLACEHOLDER = "Answer"
_PLACEHOLDER_COLUMN = "\0answer"  # No real column has this name.


class _ShapeFinder:
    """Finds the shape of each of one file's rows: one of SFT's, or that of a prompt without an answer."""

    def __init__(self, sample: Sequence[Row], settings: Data) -> None:
        self._reads_transcripts = settings.chat_template != "raw"
        self._is_prompt_named = settings.prompt_column != "auto"
        columns = columns_of(sample)
        self._answer = find_column(columns, names.COMPLETION, "completion_column", settings.answer_column)
        self._prompt: str | None = None
        self._chats: str | None = None
        if settings.text_column == "auto" or self._is_prompt_named:
            others = [column for column in columns if column != self._answer]
            self._prompt = find_column(others, names.PROMPT, "prompt_column", settings.prompt_column)
            # A column such as `text` holds prompts only beside a column of answers. Alone, it is plain text.
            fallbacks = ("input", *names.TEXT) if self._answer else ("input", "problem")
            self._prompt = self._prompt or find_column(others, fallbacks, "prompt_column")
        if {settings.text_column, settings.prompt_column, settings.answer_column} == {"auto"}:
            self._chats = next(iter(matching(columns, names.MESSAGES)), None)

        self._prompt_shape = RowShape(f"prompts in {self._prompt}, answered by the teacher", self._read_prompt)
        self._chat_shape = RowShape(f"chats in {self._chats}, answered by the teacher", self._read_chat)
        self._find_supervised: Callable[[Row], RowShape] = lambda _: self._prompt_shape
        try:
            self._find_supervised = supervised_shapes(sample, settings)
        except MacftError:
            if not self._prompt:
                raise

    def __call__(self, row: Row) -> RowShape:
        if self._chats and is_filled(row.fields.get(self._chats)):
            if self._awaits_answer(row, self._chats):
                return self._chat_shape
        elif self._prompt and is_filled(row.fields.get(self._prompt)) and self._has_only_a_prompt(row):
            return self._prompt_shape
        return self._find_supervised(row)

    def is_unanswered(self, row: Row) -> bool:
        return self(row) in (self._prompt_shape, self._chat_shape)

    def _has_only_a_prompt(self, row: Row) -> bool:
        if self._answer:
            return is_missing(row.cell(self._answer))
        # A row with a whole text beside its prompt is plain text, as in SFT, unless the recipe names the prompt.
        texts = [row.fields[column] for column in matching(row.fields, names.TEXT)]
        return self._is_prompt_named or not any(map(is_filled, texts))

    def _awaits_answer(self, row: Row, column: str) -> bool:
        with suppress(SkipRow, BadRow):  # It is raised again when the row is read.
            messages = read_chat(row, column).messages
            return bool(messages) and (messages[-1]["role"] in ("user", "tool") or _is_empty_answer(messages[-1]))
        return False

    def _read_prompt(self, row: Row) -> Conversation:
        assert self._prompt
        with_placeholder = replace(row, fields=row.fields | {_PLACEHOLDER_COLUMN: _PLACEHOLDER})
        chat = read_prompt_and_answer(with_placeholder, self._prompt, _PLACEHOLDER_COLUMN, self._reads_transcripts)
        row.used.discard(_PLACEHOLDER_COLUMN)  # The copy shares this set.
        return _with_only_last_answer_trained(chat)

    def _read_chat(self, row: Row) -> Conversation:
        assert self._chats
        chat = read_chat(row, self._chats)
        if _is_empty_answer(chat.messages[-1]):
            del chat.messages[-1]
        chat.messages.append({"role": "assistant", "content": _PLACEHOLDER})
        return _with_only_last_answer_trained(chat)


def _is_empty_answer(message: dict[str, object]) -> bool:
    return message["role"] == "assistant" and is_missing(message["content"]) and "tool_calls" not in message


def _with_only_last_answer_trained(chat: Conversation) -> Conversation:
    chat.context_only = set(range(len(chat.messages) - 1))
    return chat


def read_with_unanswered(reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
    """Tokenizes whatever SFT reads, and also the prompts that SFT would skip for want of an answer."""
    shape_finder_for = ByFile(sample, reader.settings, _ShapeFinder)
    first_row = reader.row_count
    is_row_unanswered = bytearray()

    def noting_unanswered() -> Iterator[Row]:
        for row in rows:
            is_row_unanswered.append(shape_finder_for(row).is_unanswered(row))
            yield row

    examples = read_chats_and_texts(reader, noting_unanswered(), lambda row: shape_finder_for(row)(row))
    is_unanswered = np.frombuffer(is_row_unanswered, bool)[examples.rows - first_row]
    if not is_unanswered.any():
        return examples

    is_placeholder = examples.loss_mask & np.repeat(is_unanswered, examples.lengths[:, 0])
    is_placeholder[examples.offsets[1:] - 1] = False  # The end token stays.
    return replace(_with_repeats(examples, ~is_placeholder), is_unanswered=is_unanswered)


def unanswered_among(examples: Examples, indices: np.ndarray) -> np.ndarray:
    """Returns those of the examples' `indices` that wait for an answer."""
    if examples.is_unanswered is None:
        return indices[:0]
    return indices[examples.is_unanswered[indices]]


def answer_limits(examples: Examples, max_new_tokens: int, max_length: int) -> np.ndarray:
    """Returns the most tokens, with the end token, that each example's answer could be given: (examples,)."""
    prompt_lengths = examples.lengths[:, 0] - 1
    return np.minimum(max_new_tokens, max_length - prompt_lengths)


def with_answers(examples: Examples, indices: np.ndarray, answers: np.ndarray, lengths: np.ndarray) -> Examples:
    """Puts answers in the place of these examples' end tokens. Any other unanswered example stays as it is.

    indices: (answered examples,), in ascending order.
    answers: (tokens,), end to end.
    lengths: (answered examples,), each at least 1.
    """
    end_tokens = examples.offsets[indices + 1] - 1
    repeats = np.ones(len(examples.tokens), np.int32)
    repeats[end_tokens] = lengths
    is_end_token = np.zeros(len(examples.tokens), bool)
    is_end_token[end_tokens] = True
    answered = _with_repeats(examples, repeats)
    is_in_answer = np.repeat(is_end_token, repeats)
    answered.tokens[is_in_answer] = answers
    if answered.prefix_keys is not None:
        answered.prefix_keys[is_in_answer] = answers
    assert examples.is_unanswered is not None
    is_unanswered = examples.is_unanswered.copy()
    is_unanswered[indices] = False
    return replace(answered, is_unanswered=is_unanswered)


def with_longest_answers(examples: Examples, indices: np.ndarray, limits: np.ndarray) -> Examples:
    """Answers those of `indices` that wait for it with stand-ins that run to their `limits`, to plan with."""
    unanswered = unanswered_among(examples, indices)
    if not len(unanswered):
        return examples
    lengths = limits[unanswered]
    distinct_tokens = np.repeat(unanswered, lengths)  # Answers to one prompt share nothing.
    return with_answers(examples, unanswered, distinct_tokens, lengths)


def _with_repeats(examples: Examples, repeats: np.ndarray) -> Examples:
    """Repeats each token, with its loss mask and its key, as often as `repeats` says: (tokens,)."""
    lengths = np.add.reduceat(repeats, examples.offsets[:-1], dtype=np.int64)
    prefix_keys = None if examples.prefix_keys is None else np.repeat(examples.prefix_keys, repeats)
    return replace(
        examples,
        tokens=np.repeat(examples.tokens, repeats),
        loss_mask=np.repeat(examples.loss_mask, repeats),
        prefix_keys=prefix_keys,
        offsets=np.concatenate([[0], np.cumsum(lengths)]),
    )
