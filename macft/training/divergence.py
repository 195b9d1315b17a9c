"""Telling a run that has diverged from one that met hard rows, or overfits."""

import math
from statistics import median

import numpy as np

from macft.data.examples import Examples
from macft.training.session import Session

_STEPS_WATCHED = 10


def _is_far_above(loss: float, start: float) -> bool:
    return not loss <= start + min(2.0, max(1.0, start / 2))


def find_divergence(session: Session, loss: float) -> str | None:
    """After each step, on every rank. A high training loss only raises the question: rows scored before settle it."""
    progress = session.progress
    if not math.isfinite(loss) or "loss" not in session.setup.dataset.task.measure_names:  # GRPO's stays near 0.
        return None
    start = progress.evaluations.get(0, {}).get("loss")
    is_last = progress.step == session.setup.steps
    is_first, progress.first_loss = progress.first_loss is None, progress.first_loss or (progress.step, loss)
    first_step, first_loss = progress.first_loss
    # A diverged classifier guesses, and can get a few rows right, so an acquittal lasts only until the next evaluation.
    if is_first or is_last or progress.step % int(session.setup.recipe.train.eval_every) == 0:
        progress.usual_loss = max(first_loss, start.value if start else 0)
    recent = progress.recent_losses = [*progress.recent_losses[1 - _STEPS_WATCHED :], loss]
    halves = recent[: _STEPS_WATCHED // 2], recent[_STEPS_WATCHED // 2 :]
    is_high = len(recent) == _STEPS_WATCHED and all(_is_far_above(median(h), progress.usual_loss) for h in halves)
    if not is_high and not (is_last and _is_far_above(loss, progress.usual_loss)):
        return None
    scored_before = []
    if start and session.valid is not None:
        scored_before.append(("the validation loss", start.value, session.valid))
    if is_high or not scored_before:
        rows = session.train.take(np.isin(np.arange(len(session.train)), session.setup.order.step(first_step)))
        scored_before.append(("the loss on its first rows", first_loss, rows))
    for what, before, rows in scored_before:
        if _is_far_above(now := _loss_on(session, rows), before):
            return f"by step {progress.step:,}, {what} had risen from {before:.3g} to {now:.3g}"
    progress.usual_loss = median(recent)  # The rows are that hard.
    return None


def _loss_on(session: Session, examples: Examples) -> float:
    task = session.setup.dataset.task
    return task.metrics(examples, session.engine.results(task, examples))["loss"]
