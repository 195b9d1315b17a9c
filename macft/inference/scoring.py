"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from macft.inference.evaluation.scoring import (
    ScoredCompletion as Scored,
    as_attempt,
    can_be_scored,
    questions_to_score,
    score_completions as scored_answers,
    scorer_failures_shared as agreed,
)
