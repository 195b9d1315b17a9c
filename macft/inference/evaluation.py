"""What `eval` reports: the task's measures, and the score of generated answers beside the base's."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.inference.prompts import has_answers, read_prompts
from macft.inference.result_files import Cells, write_as_they_come, write_results
from macft.inference.runner import Runner
from macft.inference.scoring import Scored, questions_to_score, scored_answers
from macft.notices import notice, tracked
from macft.ownership.outputs import OutputFile
from macft.recipe import SCORERS
from macft.tasks.measures import Measure, mean_of
from macft.tasks.questions import Question
from macft.tasks.reading import counted
from macft.tasks.scorers import Scorer, open_scorer
from macft.tasks.task import measured


def evaluate(
    runner: Runner, data: Any, scorer: Scorer | None = None, max_tokens: int = 256, untuned: bool = False,
    output: OutputFile | None = None,
) -> dict[str, Any]:  # fmt: skip
    name = "score" if scorer else "reward"
    scorer = scorer or _stored_reward(runner)
    examples, rows, questions = _to_score(runner, data, scorer, needs_rows=bool(scorer or output))
    examples = examples and runner.task.with_loss(examples)
    if not examples and not scorer:
        raise MacftError(
            "These prompts have no answers, and a stored run's code is never run. Name its reward with --score."
        )
    found: dict[str, Any] = {}
    with runner.untuned() if untuned else nullcontext():
        if examples:
            found, main = _measures(runner, examples, rows, None if scorer else output)
        if scorer:
            main = _score(runner, questions, scorer, max_tokens, output, "Scoring answers")
            found[name] = main.value
    found |= {"rows": main.rows, "interval": main.interval}
    if scorer and runner.source.is_tuned and not untuned:
        with runner.untuned():
            base = _score(runner, questions, scorer, max_tokens, None, "Scoring the base's answers")
        found["untuned"] = {name: base.value, "interval": base.interval, "change": main.change_from(base)}
    return found


def _stored_reward(runner: Runner) -> Scorer | None:
    """A GRPO run's, if it needs no code of the user's."""
    names = runner.source.metadata.recipe.get("reward")
    return open_scorer(names) if names and all(name in SCORERS for name in names) else None


def _to_score(
    runner: Runner, data: Any, scorer: Scorer | None, needs_rows: bool
) -> tuple[Examples | None, Mapping[int, Row], list[Question]]:
    if scorer:
        runner.require_lm_head()
    # A function of the user's may judge answers to prompts that have none of their own.
    if scorer and scorer.reads_rows and data is not None and not has_answers(runner, given := runner.rows(data)):
        return None, {}, [question for question in read_prompts(runner, given) if question.prompt]
    examples, find_rows = runner.examples_and_rows(data)
    rows = find_rows() if needs_rows else {}
    return examples, rows, questions_to_score(runner, examples, rows, scorer) if scorer else []


def _measures(
    runner: Runner, examples: Examples, rows: Mapping[int, Row], output: OutputFile | None
) -> tuple[dict[str, Any], Measure]:
    task, results = runner.task, runner.results(examples)
    if output:
        own = [rows.get(number) for number in examples.rows.tolist()]
        cells = (each | _line(row) for each, row in zip(task.per_example(examples, results), own))
        write_results(output, cells, [row.fields if row else {} for row in own])
    values = task.metrics(examples, results)
    details = task.details(examples, results)
    return values | details, measured(task, examples, results, values)[task.main_measure]


def _score(
    runner: Runner, questions: list[Question], scorer: Scorer, max_tokens: int, output: OutputFile | None, title: str
) -> Measure:
    scored: list[Scored] = []

    def results() -> Iterator[Cells]:
        for one in tracked(scored_answers(runner, questions, scorer, max_tokens), len(questions), title):
            scored.append(one)
            cells = {"text": one.text, "expected": one.expected, "score": one.score, "finish_reason": one.finish_reason}
            yield cells | _line(one.question.row)

    if output:
        write_as_they_come(output, results(), [q.row.fields if q.row else {} for q in questions])
    else:
        list(results())
    if cut := sum(one.finish_reason == "length" for one in scored):
        many = f"{counted(cut, 'answer')} of {len(scored):,}"
        notice(f"{title}: {many} did not end within {max_tokens:,} tokens (--max-tokens).")
    return mean_of("score", np.array([one.score for one in scored]), [question.group for question in questions])


def _line(row: Row | None) -> Cells:
    return {"line": row.line if row else None}
