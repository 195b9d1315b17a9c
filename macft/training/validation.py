"""Measures the model on the validation data. All ranks do it together, and get the same metrics."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from macft.data.examples import Examples
from macft.inference.evaluation.scoring import ScoredCompletion, score_completions, scorer_failures_shared
from macft.tasks.datasets.replay import users_mix
from macft.tasks.metrics.confidence_intervals import LOWER_IS_BETTER, Measure, Measures, mean_with_interval
from macft.tasks.scoring.generation_prompts import Question
from macft.tasks.task import Task, with_intervals
from macft.training.training_run import TrainingRun


@dataclass(frozen=True)
class ValidationResult:
    """The outcome of one evaluation."""

    metrics: dict[str, float]
    """The values, under their names in metrics.jsonl, such as `valid_loss`."""
    measures: Measures
    """The finite ones with their uncertainty, under their plain names, such as `loss`."""
    completions: list[ScoredCompletion]
    """What this rank generated for the last scorer, if the run has one."""
    scores: np.ndarray | None
    """What `Task.score` gave, which spares the report another pass."""
    by_source: dict[str, Measures]
    """For a mix, the measures on each source's rows, by its name. They come from the same pass."""

    @property
    def source_metrics(self) -> dict[str, dict[str, float]]:
        """The values in `by_source`, as metrics.jsonl has them."""
        values = {}
        for source, measures in self.by_source.items():
            values[source] = {name: measure.value for name, measure in measures.items()}
        return values

    def is_better_than(self, best_metrics: dict[str, float], best_by: str) -> bool:
        """Compares by the metric `best_by`. A tie, as between scores that are both still 0, goes to the lower loss."""
        if best_by not in self.measures:
            return False
        if not best_metrics:
            return True
        return _sort_key(self.metrics, best_by) > _sort_key(best_metrics, best_by)


def _sort_key(metrics: dict[str, float], best_by: str) -> tuple[float, float]:
    """Returns a key that is larger for better metrics."""
    value = metrics[f"valid_{best_by}"]
    if best_by in LOWER_IS_BETTER:
        value = -value
    return value, -metrics.get("valid_loss", 0)


def validate(run: TrainingRun, task: Task | None = None, scores: np.ndarray | None = None) -> ValidationResult:
    """Computes the task's metrics on the validation data, and then generates completions for each scorer.

    `task` stands in for the run's task. `scores` saves a forward pass where the result of `task.score` is at hand.
    """
    examples = run.valid_examples
    assert examples is not None
    if task is None:
        task = run.task

    mix = users_mix(run.setup.dataset.mix)
    sources = mix.validated_sources(examples)

    metrics: dict[str, float] = {}
    measures: Measures = {}
    by_source: dict[str, Measures] = {name: {} for name in sources}
    if "loss" in task.metric_names:
        if scores is None:
            scores = task.score(run.engine, examples)
        metrics = task.metrics(examples, scores)
        measures = with_intervals(task, examples, scores, metrics)
        for source, index in sources.items():
            by_source[source] = _measures_of_part(task, examples, scores, mix.source_of(examples.rows) == index)

    completions: list[ScoredCompletion] = []
    # A model whose outputs are not finite has metrics but no measures, and cannot generate.
    can_generate = bool(measures) or not metrics
    if can_generate:
        for name, questions in run.valid_questions.items():
            question_scores, completions = _score_completions(run, name)
            measures[name] = _mean_score(name, questions, question_scores)
            metrics[name] = measures[name].value
            for source, index in sources.items():
                is_in_source = mix.source_of(np.array([question.row_number for question in questions])) == index
                if is_in_source.any():
                    source_questions = list(compress(questions, is_in_source))
                    by_source[source][name] = _mean_score(name, source_questions, question_scores[is_in_source])

    logged_metrics = {f"valid_{name}": value for name, value in metrics.items()}
    return ValidationResult(logged_metrics, measures, completions, scores, by_source)


def _measures_of_part(task: Task, examples: Examples, scores: np.ndarray, is_in_part: np.ndarray) -> Measures:
    """Measures the examples that `is_in_part: (examples,)` marks, given the scores of all."""
    part = examples.take(is_in_part)
    part_scores = scores[np.repeat(is_in_part, task.result_counts(examples))]
    return with_intervals(task, part, part_scores, task.metrics(part, part_scores))


def _mean_score(name: str, questions: list[Question], scores: np.ndarray) -> Measure:
    return mean_with_interval(name, scores, [question.group for question in questions])


def _score_completions(run: TrainingRun, name: str) -> tuple[np.ndarray, list[ScoredCompletion]]:
    """Generates this rank's share of the completions, and returns them after all ranks' scores: (questions,)."""
    process_group = run.engine.process_group
    questions = run.valid_questions[name]
    local_share = slice(process_group.rank, None, process_group.size)
    max_new_tokens = run.recipe.train.max_new_tokens
    with scorer_failures_shared(process_group):
        completions = list(
            score_completions(run.inference_session, questions[local_share], run.scorers[name], max_new_tokens)
        )

    scores = np.zeros(len(questions), np.float32)
    scores[local_share] = [completion.score for completion in completions]
    return process_group.all_reduce(scores).astype(float), completions
