"""Recovers from tokenized examples the prompts to generate from, each with the answer that the data expects."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from macft.data.batching.image_inputs import SequenceImages
from macft.data.examples import Examples, Tokens
from macft.data.reading.rows import Row
from macft.json_types import JsonObject
from macft.models.tokenization.tokenizer import Tokenizer
from macft.tasks.common.loss_positions import completion_tokens


@dataclass(frozen=True)
class Question:
    """A prompt to generate an answer to, with what that answer will be scored by."""

    prompt: list[int]
    """The prompt's tokens, which are empty for a row that has no prompt."""
    expected: str | None = None
    """The row's answer, as the model is meant to write it, with any reasoning and markers."""
    row: Row | None = None
    tools: list[JsonObject] | None = None
    """The tools that the row defines."""
    group: int | None = None
    """A number that questions with the same input share, since their scores are not independent."""
    images: SequenceImages | None = None
    """Those of the prompt."""
    row_number: int | None = None
    """As in `Examples.rows`, for a question that was made of an example."""

    def followed_by(self, completion: list[int]) -> Tokens:
        """Returns the prompt with a completion, which is all that the loss mask covers."""
        tokens = completion_tokens(self.prompt + completion, len(self.prompt))
        if self.images:
            return self.images.attached_to(tokens)
        return tokens


def answered_questions(
    examples: Examples, tokenizer: Tokenizer, stop_tokens: Collection[int], rows: Mapping[int, Row]
) -> list[Question]:
    """Returns a question for each row's last answer, which for a preference pair is the chosen one.

    It leaves out plain text, which has no prompt, and answers that were truncated before their stop token.
    """
    last_example_of_row = np.flatnonzero(np.diff(examples.rows, append=-1))
    questions = []
    for index in last_example_of_row.tolist():
        start, end = _last_answer_span(examples, index)
        has_prompt = start > 1  # Plain text is trained from its second token.
        tokens = examples.sequences(index)[0]
        if has_prompt and int(tokens[end - 1]) in stop_tokens:
            questions.append(question_of(examples, index, tokenizer, rows))
    return questions


def question_of(
    examples: Examples, index: int, tokenizer: Tokenizer, rows: Mapping[int, Row] | None = None
) -> Question:
    """Splits an example at its last answer. `rows` holds the original rows by number, if a scorer needs them."""
    tokens = examples.sequences(index)[0].tolist()
    start, end = _last_answer_span(examples, index)
    prompt = tokens[:start]
    answer_without_stop = tokens[start : end - 1]
    expected = tokenizer.decode_after(prompt, answer_without_stop)
    row_number = int(examples.rows[index])
    row = rows.get(row_number) if rows else None
    first_token = examples.spans(index)[0].start
    images = SequenceImages.within(examples, slice(first_token, first_token + start))
    return Question(
        prompt, expected, row, group=int(examples.independent_units[index]), images=images, row_number=row_number
    )


def _last_answer_span(examples: Examples, index: int) -> tuple[int, int]:
    """Returns where the last answer starts and ends, within the example's first sequence."""
    in_answer = examples.in_answer[examples.spans(index)[0]]
    boundaries = np.flatnonzero(np.diff(in_answer, append=False)) + 1
    start, end = boundaries[-2:].tolist()
    return start, end
