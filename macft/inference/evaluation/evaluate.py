"""Computes what `eval` reports: the task's metrics, and the score of generated completions beside the base model's."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError, counted
from macft.inference.data_files.prompts import has_answers, read_prompts
from macft.inference.data_files.results import Cells, write_as_they_come, write_results
from macft.inference.evaluation.scoring import ScoredCompletion, questions_to_score, score_completions
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.notices import notice, tracked
from macft.ownership.outputs import OutputFile
from macft.recipe_values import SCORERS
from macft.tasks.metrics.confidence_intervals import Measure, mean_with_interval
from macft.tasks.scoring.generation_prompts import Question
from macft.tasks.scoring.scorers import Scorer, open_scorer
from macft.tasks.task import with_intervals


@dataclass(frozen=True)
class Evaluation:
    """The result of `eval`."""

    metrics: dict[str, float]
    """The task's metrics, by name."""
    details: dict[str, object]
    """The task's tables, such as a confusion matrix."""
    main: Measure
    """The measure that gets a confidence interval: `score` or `reward` if there is a scorer, or else the task's."""
    untuned: Measure | None = None
    """The score or reward of the model before tuning, on the same rows."""

    def as_json(self) -> JsonObject:
        """Returns what `--json` prints. Its first keys depend on the task."""
        result: JsonObject = {**self.metrics, **self.details}
        result[self.main.name] = self.main.value
        result["rows"] = self.main.rows
        result["interval"] = self.main.interval
        if self.untuned:
            result["untuned"] = {
                self.main.name: self.untuned.value,
                "interval": self.untuned.interval,
                "change": self.main.change_from(self.untuned),
            }
        return result


class EvalInputs(NamedTuple):
    """What a model is measured on."""

    examples: Examples | None
    """Those that the task has a loss for. None for prompts that come without answers."""
    rows: Mapping[int, Row]
    """By number, if they are needed."""
    questions: list[Question]
    """Those that the scorer can score."""


def evaluate(
    session: InferenceSession,
    data: object,
    scorer: Scorer | None,
    max_tokens: int,
    untuned: bool = False,
    output: OutputFile | None = None,
    schema: str | None = None,
) -> Evaluation:
    """Measures the model on `data`, or if that is None on the run's held-out rows.

    With a scorer, it also generates a greedy completion for each row, of up to `max_tokens`, and scores that.
    With a `schema`, that is JSON which fits it, and the scorer is `json` by default. `output` gets each row's result.
    """
    if schema is not None and not scorer and not stored_reward(session):
        scorer = open_scorer("json")
    score_name = "score" if scorer else "reward"
    scorer = scorer or stored_reward(session)
    examples, rows, questions = read_inputs(session, data, scorer, needs_rows=bool(scorer or output))
    if scorer is None:
        if not examples:
            raise MacftError(
                "These prompts have no answers, and a stored run's code is never run. Name its reward with --score."
            )
        with session.untuned() if untuned else nullcontext():
            return _task_metrics(session, examples, rows, output)

    with session.untuned() if untuned else nullcontext():
        task_evaluation = _task_metrics(session, examples, rows, None) if examples else None
        score = mean_score(session, questions, scorer, max_tokens, output, "Scoring answers", schema)

    untuned_score = None
    if session.source.is_tuned and not untuned:
        with session.untuned():
            title = "Scoring the base's answers"
            untuned_score = mean_score(session, questions, scorer, max_tokens, None, title, schema)
    score = replace(score, name=score_name)
    if task_evaluation:
        return replace(task_evaluation, main=score, untuned=untuned_score)
    return Evaluation({}, {}, score, untuned_score)


def stored_reward(session: InferenceSession) -> Scorer | None:
    """Returns the reward that the run trained on, if it is built in. A stored run's own code is never run."""
    names = session.source.metadata.recipe.get("reward")
    if names and all(name in SCORERS for name in names):
        return open_scorer(names)
    return None


def read_inputs(session: InferenceSession, data: object, scorer: Scorer | None, needs_rows: bool) -> EvalInputs:
    """Reads `data`, or if that is None the run's held-out rows."""
    if scorer:
        session.require_lm_head()
    # A function of the user's can score the completions of prompts that have no answers of their own.
    if scorer and scorer.reads_rows and data is not None:
        data_rows = session.data.read_rows(data)
        if not has_answers(session, data_rows):
            questions = [question for question in read_prompts(session, data_rows) if question.prompt]
            return EvalInputs(None, {}, questions)

    examples, load_rows = session.read_eval_data(data)
    rows = load_rows() if needs_rows else {}
    questions = questions_to_score(session, examples, rows, scorer) if scorer else []
    if examples:
        examples = session.task.with_loss(examples)
    return EvalInputs(examples, rows, questions)


def _task_metrics(
    session: InferenceSession, examples: Examples, rows: Mapping[int, Row], output: OutputFile | None
) -> Evaluation:
    task = session.task
    results = session.results(examples)
    if output:
        per_example = task.per_example(examples, results)
        example_rows = [rows.get(number) for number in compress(examples.rows.tolist(), per_example)]
        cells = ({**columns, "line": _line(row)} for columns, row in zip(filter(None, per_example), example_rows))
        write_results(output, cells, [_input_cells(row) for row in example_rows])
    metrics = task.metrics(examples, results)
    details = task.details(examples, results)
    measures = with_intervals(task, examples, results, metrics)
    return Evaluation(metrics, details, measures[task.main_metric])


def mean_score(
    session: InferenceSession,
    questions: list[Question],
    scorer: Scorer,
    max_tokens: int,
    output: OutputFile | None,
    title: str,
    schema: str | None = None,
) -> Measure:
    """Generates and scores the completions, behind a progress bar with this title."""
    completions: list[ScoredCompletion] = []

    def result_rows() -> Iterator[Cells]:
        scored = score_completions(session, questions, scorer, max_tokens, schema)
        for completion in tracked(scored, len(questions), title):
            completions.append(completion)
            yield {
                "text": completion.text,
                "expected": completion.expected,
                "score": completion.score,
                "finish_reason": completion.finish_reason,
                "line": _line(completion.question.row),
            }

    if output:
        write_as_they_come(output, result_rows(), [_input_cells(question.row) for question in questions])
    else:
        list(result_rows())

    truncated_count = sum(completion.finish_reason == "length" for completion in completions)
    if truncated_count:
        how_many = f"{counted(truncated_count, 'answer')} of {len(completions):,}"
        notice(f"{title}: {how_many} did not end within {max_tokens:,} tokens (--max-tokens).")
    scores = np.array([completion.score for completion in completions])
    return mean_with_interval("score", scores, [question.group for question in questions])


def _line(row: Row | None) -> int | None:
    return row.line if row else None


def _input_cells(row: Row | None) -> Cells:
    return row.fields if row else {}
