"""Generating answers, and scoring them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from macft.backends.decoding.sampling import Sampling
from macft.backends.process_group import ProcessGroup, all_gather
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.inference.answers import Answer
from macft.inference.runner import Runner
from macft.notices import notice
from macft.tasks.questions import Question, last_answers
from macft.tasks.reading import counted
from macft.tasks.scorers import Scorer
from macft.tasks.user_functions import Attempt, ScorerFailed


@dataclass(frozen=True)
class Scored:
    question: Question
    text: str
    expected: str | None
    finish_reason: str | None
    score: float


def questions_to_score(runner: Runner, examples: Examples, rows: Mapping[int, Row], scorer: Scorer) -> list[Question]:
    """Says which rows are left out."""
    examples = runner.task.with_right_answers(examples)
    questions = last_answers(examples, runner.source.model.tokenizer, runner.stops, rows)
    if not questions:
        raise MacftError(
            "These rows have no whole answer to score: they are plain text, or were cut short by data.max_length."
        )
    if scorer.reads_rows and not all(question.row for question in questions):
        raise MacftError("This run has its held-out rows only as tokens. For a function, name them with --data FILE.")
    if lost := len(np.unique(examples.rows)) - len(questions):
        notice(f"Not scored: {counted(lost, 'row')} of plain text, or with an answer that data.max_length cut short.")
    usable = [question for question in questions if scorer.can_score(_expected(runner, question))]
    lack = scorer.lack
    if not usable:
        raise MacftError(f"The scorer {scorer.name} does not suit this data: each row's own answer {lack}.")
    if lost := len(questions) - len(usable):
        notice(f"Not scored: {counted(lost, 'row')} whose own answer {lack}.")
    return usable


def can_be_scored(runner: Runner, examples: Examples, scorer: Scorer) -> bool:
    questions = last_answers(runner.task.with_right_answers(examples), runner.source.model.tokenizer, runner.stops, {})
    return any(scorer.can_score(_expected(runner, question)) for question in questions)


def scored_answers(runner: Runner, questions: Sequence[Question], scorer: Scorer, max_tokens: int) -> Iterator[Scored]:
    """Greedy, and in order."""
    for question, answer in zip(questions, runner.answers((q.prompt for q in questions), Sampling(max_tokens))):
        attempt = as_attempt(runner, question, answer)
        yield Scored(question, attempt.answer, attempt.expected, answer.finish_reason, scorer.scores([attempt])[0])


def as_attempt(runner: Runner, question: Question, answer: Answer) -> Attempt:
    text = runner.replies.plain(question.prompt, answer.text)
    token_ids = answer.generated + ([] if answer.stop_token is None else [answer.stop_token])
    return Attempt(text, _expected(runner, question), question.row, answer.text, token_ids)


@contextmanager
def agreed(group: ProcessGroup) -> Iterator[None]:
    """If a scorer fails on one rank, every rank stops here."""
    try:
        yield
    except ScorerFailed:
        all_gather(group, True)
        raise
    if all_gather(group, False).any():
        raise ScorerFailed("A scorer failed on another rank, whose message names the row.")


def _expected(runner: Runner, question: Question) -> str | None:
    return None if question.expected is None else runner.replies.plain(question.prompt, question.expected)
