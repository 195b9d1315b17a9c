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
    if progress.first_loss is None:
        progress.first_loss, progress.usual_loss = (progress.step, loss), max(loss, start.value if start else 0)
    recent = progress.recent_losses = [*progress.recent_losses[1 - _STEPS_WATCHED :], loss]
    halves = recent[: _STEPS_WATCHED // 2], recent[_STEPS_WATCHED // 2 :]
    is_high = len(recent) == _STEPS_WATCHED and all(_is_far_above(median(h), progress.usual_loss) for h in halves)
    if not is_high and not (progress.step == session.setup.steps and _is_far_above(loss, progress.usual_loss)):
        return None
    if start and session.valid is not None:
        what, before, now = "the validation loss", start.value, _loss_on(session, session.valid)
    else:
        step, before = progress.first_loss
        rows = session.train.take(np.isin(np.arange(len(session.train)), session.setup.order.step(step)))
        what, now = "the loss on its first rows", _loss_on(session, rows)
    if _is_far_above(now, before):
        return f"by step {progress.step:,}, {what} had risen from {before:.3g} to {now:.3g}"
    progress.usual_loss = median(recent)  # The rows are that hard, so do not ask again.
    return None


def _loss_on(session: Session, examples: Examples) -> float:
    task = session.setup.dataset.task
    return task.metrics(examples, session.engine.results(task, examples))["loss"]
