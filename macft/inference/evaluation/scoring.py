"""Generates a completion for each question, and scores it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from macft.backends.decoding.sampling import Sampling
from macft.backends.process_group import ProcessGroup, all_gather
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError, counted
from macft.inference.generation.completions import TextCompletion
from macft.inference.session import InferenceSession
from macft.notices import notice
from macft.tasks.scoring.generation_prompts import Question, answered_questions
from macft.tasks.scoring.scorers import Scorer
from macft.tasks.scoring.user_functions import ScorerFailed, ScorerInput


@dataclass(frozen=True)
class ScoredCompletion:
    """A question, what the model generated for it, and the score of that."""

    question: Question
    text: str
    """The completion, without its reasoning."""
    expected: str | None
    """The row's own answer, without its reasoning."""
    finish_reason: str | None
    score: float


def questions_to_score(
    session: InferenceSession, examples: Examples, rows: Mapping[int, Row], scorer: Scorer
) -> list[Question]:
    """Returns a question for each row that the scorer can score, and tells the user how many are left out."""
    examples = session.task.with_right_answers(examples)
    questions = answered_questions(examples, session.source.model.tokenizer, session.stop_tokens, rows)
    limit = "data.max_length"
    if session.task.has_teacher:
        limit += " or train.max_new_tokens"
    if not questions:
        raise MacftError(
            f"These rows have no whole answer to score: they are plain text, or were truncated by {limit}."
        )
    if scorer.reads_rows and not all(question.row for question in questions):
        raise MacftError("This run has its held-out rows only as tokens. For a function, name them with --data FILE.")
    without_answer = len(np.unique(examples.rows)) - len(questions)
    if without_answer:
        row_count = counted(without_answer, "row")
        notice(f"Not scored: {row_count} of plain text, or with an answer that {limit} truncated.")

    scorable = [question for question in questions if scorer.can_score(_expected_answer(session, question))]
    if not scorable:
        raise MacftError(
            f"The scorer {scorer.name} does not suit this data: each expected answer {scorer.unscorable_reason}."
        )
    if len(scorable) < len(questions):
        unscorable_rows = counted(len(questions) - len(scorable), "row")
        notice(f"Not scored: {unscorable_rows} whose expected answer {scorer.unscorable_reason}.")
    return scorable


def can_be_scored(session: InferenceSession, examples: Examples, scorer: Scorer) -> bool:
    """Returns whether the scorer can score any of the examples."""
    examples = session.task.with_right_answers(examples)
    questions = answered_questions(examples, session.source.model.tokenizer, session.stop_tokens, {})
    return any(scorer.can_score(_expected_answer(session, question)) for question in questions)


def score_completions(
    session: InferenceSession, questions: Sequence[Question], scorer: Scorer, max_tokens: int, schema: str | None = None
) -> Iterator[ScoredCompletion]:
    """Generates greedily, and yields each question's scored completion, in order."""
    for question, completion in zip(questions, session.answer(questions, Sampling(max_tokens, schema=schema))):
        attempt = as_attempt(session, question, completion)
        (score,) = scorer.scores([attempt])
        yield ScoredCompletion(question, attempt.answer, attempt.expected, completion.finish_reason, score)


def as_attempt(session: InferenceSession, question: Question, completion: TextCompletion) -> ScorerInput:
    """Returns a finished completion in the form that a scorer takes."""
    text = session.replies.plain(question.prompt, completion.text)
    token_ids = completion.generated
    if completion.stop_token is not None:
        token_ids.append(completion.stop_token)
    return ScorerInput(text, _expected_answer(session, question), question.row, completion.text, token_ids)


@contextmanager
def scorer_failures_shared(process_group: ProcessGroup) -> Iterator[None]:
    """If a scorer fails within the block on one rank, raises on every rank, so that none is left waiting."""
    try:
        yield
    except ScorerFailed:
        all_gather(process_group, True)
        raise
    if all_gather(process_group, False).any():
        raise ScorerFailed("A scorer failed on another rank, whose message names the row.")


def _expected_answer(session: InferenceSession, question: Question) -> str | None:
    if question.expected is None:
        return None
    return session.replies.plain(question.prompt, question.expected)
