"""The one loop: step, evaluate, save. It serves every task, backend and number of ranks."""

import math
import time
from collections.abc import Callable
from typing import Any

from macft.backends.process_group import broadcast
from macft.backends.rank_watch import LostRank
from macft.models.weights.tensor_files import DiskError
from macft.notices import say
from macft.runs.checkpoints import MOMENTS, save_checkpoint
from macft.runtime.engine import OutOfMemory
from macft.tasks.user_functions import ScorerFailed
from macft.training.divergence import find_divergence
from macft.training.interrupts import Interrupted, Interrupts
from macft.training.session import Session
from macft.training.step import Steps
from macft.training.validation import Validation, validate, validate_start

Observer = Callable[[dict[str, Any]], object]
_SECONDS_BETWEEN_SAVES = 600
_BYTES_SAVED_A_SECOND = 1e6  # A large adapter is saved more seldom: writes wear a Mac's soldered SSD.


class Loop:
    def __init__(self, session: Session, observer: Observer) -> None:
        self._session, self._observer = session, observer
        self._progress, self._settings = session.progress, session.setup.recipe.train
        self._saved_step, self._saved_at = session.progress.step, time.monotonic()
        size = 12 * session.plan.work.trained_parameters
        self._seconds_between_saves = max(_SECONDS_BETWEEN_SAVES, size / _BYTES_SAVED_A_SECOND)
        self.best: Validation | None = None

    def run(self) -> None:
        session, progress = self._session, self._progress
        with Interrupts() as interrupts:
            steps = Steps(session, interrupts)
            if session.engine.group.size == 1:
                session.engine.between_batches = interrupts.check
            try:
                if not self._is_over:
                    steps.try_largest()
                if progress.step and session.valid is not None and 0 not in progress.evaluations:
                    progress.evaluations[0] = validate_start(session)
                self._evaluate_and_save()
                while not self._is_over:
                    self._report(record := steps.take())
                    progress.divergence = steps.check_health() or find_divergence(session, record["loss"])
                    if interrupts.is_agreed:
                        raise Interrupted
                    self._evaluate_and_save()
            except (Interrupted, OutOfMemory, LostRank, DiskError, ScorerFailed) as error:
                # Saving a split model takes every rank, and they agree only on the first two.
                can_save = not session.engine.is_pipeline_parallel or isinstance(error, Interrupted | OutOfMemory)
                if progress.step > self._saved_step and can_save:
                    self._save()
                if self._saved_step > 0:
                    saved = "which" if self._saved_step == progress.step else f"and step {self._saved_step}"
                    how = ", without --overwrite," if session.folder and session.folder.overwrites else ""
                    say(f"Stopped after step {progress.step}, {saved} is saved. The same command{how} resumes the run.")
                raise
            finally:
                session.engine.between_batches = lambda: None

    @property
    def _is_over(self) -> bool:
        patience = self._settings.patience
        is_stale = isinstance(patience, int) and self._progress.evaluations_since_best >= patience
        return is_stale or bool(self._progress.divergence) or self._progress.step >= self._session.setup.steps

    def _evaluate_and_save(self) -> None:
        progress, step, every = self._progress, self._progress.step, self._settings.save_every
        engine = self._session.engine
        is_due = step % int(self._settings.eval_every) == 0 or self._is_over
        if is_due and self._session.valid is not None and progress.evaluated_step < step:
            self._evaluate()
            if progress.best_step == step or self._is_over:
                self._saved_step = min(self._saved_step, step - 1)
        if every == "auto":
            wants_save = is_due or time.monotonic() - self._saved_at > self._seconds_between_saves
            wants_save = broadcast(engine.group, wants_save) if engine.is_pipeline_parallel else wants_save
        else:
            wants_save = step % every == 0
        if step > max(0, self._saved_step) and (wants_save or progress.best_step == step or self._is_over):
            self._save()

    def _evaluate(self) -> None:
        progress, engine, started = self._progress, self._session.engine, time.perf_counter()
        earlier = engine.take_peak()  # That of loading and of the trial batch belongs to the first step.
        found, name = validate(self._session), self._settings.best_by
        progress.evaluated_step = progress.step
        if progress.step:
            progress.evaluations_since_best += 1
            if found.beats(progress.best_metrics, name):
                self.best, progress.best_step, progress.evaluations_since_best = found, progress.step, 0
                progress.best_metrics = {key: value for key, value in found.metrics.items() if math.isfinite(value)}
        progress.add_evaluation(found.measures)
        costs = {"valid_seconds": time.perf_counter() - started, "valid_peak_memory_bytes": engine.take_peak(earlier)}
        self._report({"step": progress.step, **found.metrics, **costs})
        if self._is_over and progress.step < self._session.setup.steps and not progress.divergence:
            say(f"Stopping early: no better validation {name} in {progress.evaluations_since_best} evaluations.")

    def _report(self, record: dict[str, Any]) -> None:
        if self._session.folder:
            self._session.folder.log(record)
            self._observer(record)

    def _save(self) -> None:
        session, progress = self._session, self._progress
        if session.valid is None and not progress.divergence and (progress.loss or 0) <= progress.usual_loss:
            progress.sound_step = progress.step
        progress.widened = session.engine.device.has_left_float16
        takes_part = session.folder or session.engine.is_pipeline_parallel
        state = {part: session.engine.state(part, copy=False) for part in ("weights", *MOMENTS) if takes_part}
        if session.folder:
            dropout = session.setup.recipe.lora.dropout
            save_checkpoint(session.folder.path, progress, state, session.source, dropout, session.folder.earlier_steps)
        self._saved_step, self._saved_at = progress.step, time.monotonic()
