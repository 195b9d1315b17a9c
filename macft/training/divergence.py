"""Tells a run that has diverged from one that has only met hard rows, or that overfits.

A high training loss only raises the suspicion. It is settled by measuring the loss again on rows whose loss is
known from the start of the run.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from macft.data.examples import Examples
from macft.runs.trainer_state import TrainerState
from macft.tasks.metrics.confidence_intervals import Measure
from macft.training.training_run import TrainingRun

_MAX_SKIPPED_IN_A_ROW = 4
_LOSS_WINDOW_STEPS = 10


@dataclass(frozen=True)
class _KnownLoss:
    """Examples whose loss was measured at the start of the run."""

    description: str
    initial_loss: float
    examples: Examples


def find_divergence(run: TrainingRun, loss: float) -> str | None:
    """Returns the evidence that the run has diverged, if there is any. Every rank calls it after each step."""
    state = run.state
    skipped = state.skipped_in_a_row
    ends_mostly_skipped = state.step == run.setup.steps and 2 * skipped > state.step
    if skipped >= _MAX_SKIPPED_IN_A_ROW or ends_mostly_skipped:
        return f"the loss or its gradient was not finite in {skipped} steps in a row, and none of those was applied"

    # A policy-gradient loss stays near 0, and says nothing of how good the model is.
    if not math.isfinite(loss) or "loss" not in run.task.metric_names:
        return None
    return _find_risen_loss(run, loss)


def _find_risen_loss(run: TrainingRun, loss: float) -> str | None:
    state = run.state
    initial_validation = state.evaluations.get(0, {}).get("loss")
    is_first_step = state.first_loss is None
    is_last_step = state.step == run.setup.steps
    is_evaluation_step = state.step % int(run.recipe.train.eval_every) == 0
    if state.first_loss is None:
        state.first_loss = (state.step, loss)

    # A diverged classifier guesses, and can get a few rows right. So a raised baseline holds only for a while.
    if is_first_step or is_last_step or is_evaluation_step:
        _, first_loss = state.first_loss
        validation_loss = initial_validation.value if initial_validation else 0
        state.baseline_loss = max(first_loss, validation_loss)
    state.recent_losses = [*state.recent_losses, loss][-_LOSS_WINDOW_STEPS:]

    stays_high = _has_stayed_high(state)
    ends_high = is_last_step and _is_far_above(loss, state.baseline_loss)
    if not stays_high and not ends_high:
        return None
    for known in _known_losses(run, initial_validation, include_first_batch=stays_high):
        current_loss = _loss_on(run, known.examples)
        if _is_far_above(current_loss, known.initial_loss):
            rise = f"from {known.initial_loss:.3g} to {current_loss:.3g}"
            return f"by step {state.step:,}, {known.description} had risen {rise}"

    # The model is no worse than it was, so the recent rows are simply that hard.
    state.baseline_loss = median(state.recent_losses)
    return None


def _is_far_above(loss: float, baseline: float) -> bool:
    """Tells whether a loss is NaN or 50% above the baseline, with that margin clamped to between 1 and 2."""
    margin = min(2.0, max(1.0, baseline / 2))
    return not loss <= baseline + margin


def _has_stayed_high(state: TrainerState) -> bool:
    """Tells whether the median loss is far above the baseline in both halves of the window."""
    if len(state.recent_losses) < _LOSS_WINDOW_STEPS:
        return False
    middle = _LOSS_WINDOW_STEPS // 2
    halves = (state.recent_losses[:middle], state.recent_losses[middle:])
    return all(_is_far_above(median(half), state.baseline_loss) for half in halves)


def _known_losses(
    run: TrainingRun, initial_validation: Measure | None, *, include_first_batch: bool
) -> Iterator[_KnownLoss]:
    """Yields the validation data, and then the first step's batch. Without the former, the latter always serves."""
    if initial_validation and run.valid_examples is not None:
        yield _KnownLoss("the validation loss", initial_validation.value, run.valid_examples)
        if not include_first_batch:
            return
    assert run.state.first_loss
    first_step, first_loss = run.state.first_loss
    in_first_batch = np.isin(np.arange(len(run.train_examples)), run.setup.order.step(first_step))
    yield _KnownLoss("the loss on its first rows", first_loss, run.train_examples.take(in_first_batch))


def _loss_on(run: TrainingRun, examples: Examples) -> float:
    scores = run.task.score(run.engine, examples)
    return run.task.metrics(examples, scores)["loss"]
