"""Telling a run that has diverged from one that met hard rows, or overfits."""

import math
from collections.abc import Iterator
from statistics import median

import numpy as np

from macft.data.examples import Examples
from macft.tasks.measures import Measure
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
    is_first, is_last = progress.first_loss is None, progress.step == session.setup.steps
    if progress.first_loss is None:
        progress.first_loss = progress.step, loss
    # A diverged classifier guesses, and can get a few rows right, so a passed check holds only for a while.
    if is_first or is_last or progress.step % int(session.setup.recipe.train.eval_every) == 0:
        progress.usual_loss = max(progress.first_loss[1], start.value if start else 0)
    recent = progress.recent_losses = [*progress.recent_losses[1 - _STEPS_WATCHED :], loss]
    halves = recent[: _STEPS_WATCHED // 2], recent[_STEPS_WATCHED // 2 :]
    is_high = len(recent) == _STEPS_WATCHED and all(_is_far_above(median(h), progress.usual_loss) for h in halves)
    if not is_high and not (is_last and _is_far_above(loss, progress.usual_loss)):
        return None
    for what, before, rows in _scored_before(session, start, with_first_rows=is_high):
        if _is_far_above(now := _loss_on(session, rows), before):
            return f"by step {progress.step:,}, {what} had risen from {before:.3g} to {now:.3g}"
    progress.usual_loss = median(recent)  # The rows are that hard.
    return None


def _scored_before(
    session: Session, start: Measure | None, with_first_rows: bool
) -> Iterator[tuple[str, float, Examples]]:
    """Rows with a name for their loss, and its first value. With no validation, the first step's always serve."""
    if start and session.valid is not None:
        yield "the validation loss", start.value, session.valid
        if not with_first_rows:
            return
    assert session.progress.first_loss
    step, loss = session.progress.first_loss
    rows = session.train.take(np.isin(np.arange(len(session.train)), session.setup.order.step(step)))
    yield "the loss on its first rows", loss, rows


def _loss_on(session: Session, examples: Examples) -> float:
    task = session.setup.dataset.task
    return task.metrics(examples, task.score(session.engine, examples))["loss"]
