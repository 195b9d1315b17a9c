"""Withholds the predictions whose confidence is too low, so that a person can take those texts."""

from collections.abc import Sequence
from numbers import Real

from macft.errors import MacftError
from macft.tasks.task import Prediction, Task


def check_min_confidence(task: Task, min_confidence: float | None) -> None:
    """Refuses a threshold that is no probability, or that this task's predictions cannot be held to."""
    if min_confidence is None:
        return
    if not task.gives_confidence:
        raise MacftError(f"A model for {task.description} gives no confidence, so it takes no minimum for that.")
    if not isinstance(min_confidence, Real) or not 0 <= min_confidence <= 1:
        raise MacftError(f"The minimum confidence is a probability from 0 to 1, such as 0.9, not {min_confidence!r}.")


def with_abstentions(task: Task, predictions: Sequence[Prediction], min_confidence: float | None) -> list[Prediction]:
    """Returns the predictions without whatever is below the threshold. With None, they stay as they are."""
    if min_confidence is None:
        return list(predictions)
    return [task.abstain(prediction, min_confidence) for prediction in predictions]
