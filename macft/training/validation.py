"""Measures the model on the validation data. All ranks do it together, and get the same metrics."""

from dataclasses import dataclass

import numpy as np

from macft.inference.evaluation.scoring import ScoredCompletion, score_completions, scorer_failures_shared
from macft.tasks.metrics.confidence_intervals import LOWER_IS_BETTER, Measure, Measures, mean_with_interval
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

    metrics: dict[str, float] = {}
    measures: Measures = {}
    if "loss" in task.metric_names:
        if scores is None:
            scores = task.score(run.engine, examples)
        metrics = task.metrics(examples, scores)
        measures = with_intervals(task, examples, scores, metrics)

    completions: list[ScoredCompletion] = []
    # A model whose outputs are not finite has metrics but no measures, and cannot generate.
    can_generate = bool(measures) or not metrics
    if can_generate:
        for name in run.valid_questions:
            measures[name], completions = _score_completions(run, name)
            metrics[name] = measures[name].value

    logged_metrics = {f"valid_{name}": value for name, value in metrics.items()}
    return ValidationResult(logged_metrics, measures, completions, scores)


def _score_completions(run: TrainingRun, name: str) -> tuple[Measure, list[ScoredCompletion]]:
    """Generates this rank's share of the completions, and returns them with a scorer's mean over all ranks."""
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
    scores = process_group.all_reduce(scores)
    input_groups = [question.group for question in questions]
    return mean_with_interval(name, scores.astype(float), input_groups), completions
