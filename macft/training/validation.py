"""Measuring the model on the held-out rows. All ranks do it together, and get the same result."""

from dataclasses import dataclass, field

import numpy as np

from macft.inference.scoring import Scored, agreed, scored_answers
from macft.tasks.measures import LOWER_IS_BETTER, Measures, mean_of
from macft.tasks.task import Task, measured
from macft.training.session import Session


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]
    """Under their names in metrics.jsonl."""
    measures: Measures
    answers: list[Scored] = field(default_factory=list)
    """This rank's."""

    def beats(self, best: dict[str, float], name: str) -> bool:
        """A tie, as between scores that are both still 0, goes to the lower loss."""

        def merit(metrics: dict[str, float]) -> tuple[float, float]:
            return metrics[f"valid_{name}"] * (-1 if name in LOWER_IS_BETTER else 1), -metrics.get("valid_loss", 0)

        return name in self.measures and (not best or merit(self.metrics) > merit(best))


def validate(session: Session, task: Task | None = None, results: np.ndarray | None = None) -> Validation:
    task, valid = task or session.setup.dataset.task, session.valid
    assert valid is not None
    metrics, measures, answers = dict[str, float](), Measures(), list[Scored]()
    if "loss" in task.measure_names:
        results = task.score(session.engine, valid) if results is None else results
        metrics = task.metrics(valid, results)
        measures = measured(task, valid, results, metrics)
    for name, questions in session.questions.items() if measures or not metrics else ():
        group, tokens = session.engine.group, session.setup.recipe.train.max_new_tokens
        scores, mine = np.zeros(len(questions), np.float32), slice(group.rank, None, group.size)
        with agreed(group):
            answers = list(scored_answers(session.runner, questions[mine], session.scorers[name], tokens))
        scores[mine] = [answer.score for answer in answers]
        measures[name] = mean_of(
            name, group.all_reduce(scores).astype(float), [question.group for question in questions]
        )
        metrics[name] = measures[name].value
    return Validation({f"valid_{name}": value for name, value in metrics.items()}, measures, answers)


def validate_start(session: Session) -> Measures:
    """For a run that an earlier macft began, which kept no more than the values."""
    with session.engine.with_weights(session.source.adapter.tensors):
        return validate(session).measures
