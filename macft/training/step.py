"""One optimizer step: the same update for any split into micro-batches or ranks."""

import math
import time
from typing import Any

import numpy as np

from macft.backends.process_group import broadcast
from macft.backends.protocol import Update
from macft.data.batching.batches import MicroBatch
from macft.notices import notice
from macft.runtime.engine import OutOfMemory
from macft.tasks.task import StepBatch
from macft.training.interrupts import Interrupts
from macft.training.kept_outputs import KeptOutputs
from macft.training.rollouts import TrainerStep
from macft.training.schedule import learning_rate
from macft.training.session import Session
from macft.training.verdict import about_answers

_MOST_SKIPPED_IN_A_ROW, _STEPS_BEFORE_ADVICE = 4, 10
_SURE_TO_FIT = 2 / 3  # Of the budget. No measured peak has passed its plan by a tenth.
_UPDATES_BEFORE_DOUBLING, _HIGHEST_SCALE = 200, 65536.0


class Steps:
    def __init__(self, session: Session, interrupts: Interrupts) -> None:
        self._session, self._recipe, self._order = session, session.setup.recipe, session.setup.order
        self._engine, self._progress, self._interrupts = session.engine, session.progress, interrupts
        self._task = session.setup.dataset.task
        self._kept = KeptOutputs(session.engine, session.train, self._order, self._task.shift)
        self._ahead: dict[tuple[int, ...], MicroBatch] = {}

    @property
    def _scales_loss(self) -> bool:
        return self._engine.device.dtype == "float16"

    def try_largest(self) -> None:
        """Runs the micro-batch that needs the most memory, so that a run that may not fit fails now."""
        session, engine, number = self._session, self._engine, self._progress.step + 1
        if not engine.is_pipeline_parallel and session.plan.footprint.total < _SURE_TO_FIT * engine.device.budget:
            return
        part = broadcast(engine.group, session.plan.largest) if engine.is_pipeline_parallel else session.plan.largest
        if self._task.samples_completions or not set(part) <= set(self._order.step(number)):
            examples = session.plan.work.examples if self._task.samples_completions else session.train
            work = StepBatch(self._task, examples, part)
            self._engine.guarded(lambda: self._accumulate(number, work, part, 1.0))
            self._engine.backend.discard()

    def take(self) -> dict[str, Any]:
        """Takes the next step, and returns its line of metrics.jsonl."""
        engine, progress, settings = self._engine, self._progress, self._recipe.train
        started, number = time.perf_counter(), progress.step + 1
        work = self._work(number)
        totals, norm, scale = self._gradient(number, work)
        loss = totals.pop("loss")
        rate = learning_rate(settings, number)
        if math.isfinite(loss + norm):
            clip = min(1.0, settings.max_grad_norm / (norm + 1e-6)) if settings.max_grad_norm else 1.0
            engine.backend.update(Update(rate, settings.weight_decay, clip / scale, progress.updates + 1))
            self._count_update(loss)
        else:
            engine.backend.discard()
            progress.skipped_in_a_row += 1
            notice(f"Step {number} gave a loss or gradient that is not finite. Its update is skipped.")
        progress.step = number
        if self._task.samples_completions:
            progress.count_answers(work.metrics, len(work.examples), settings.group_size)

        indices = range(len(work.examples)) if self._task.samples_completions else work.indices
        parts = [indices] if engine.is_pipeline_parallel else engine.parts_by_rank(work.examples, indices)
        tokens = [sum(work.examples.token_counts(part)) for part in parts]
        record = {"step": number, "loss": loss, "grad_norm": norm, "learning_rate": rate, "tokens": sum(tokens)}
        record |= {
            "seconds": time.perf_counter() - started,
            "peak_memory_bytes": engine.take_peak(),
            **totals,
            **work.metrics,
        }
        return record | ({"rank_tokens": tokens} if len(tokens) > 1 else {})

    def check_health(self) -> str | None:
        """Returns what shows that the run has diverged, if its steps do."""
        skipped = self._progress.skipped_in_a_row
        if self._progress.step == _STEPS_BEFORE_ADVICE < self._session.setup.steps:
            for advice in about_answers(self._progress, self._recipe.train):
                notice(advice)
        if skipped >= _MOST_SKIPPED_IN_A_ROW or (
            skipped and self._progress.step == self._recipe.train.steps and skipped * 2 > self._progress.step
        ):
            return f"the loss or its gradient was not finite in {skipped} steps in a row, and none of those was applied"
        return None

    def _work(self, number: int) -> StepBatch:
        return self._task.step_batch(TrainerStep(self._session, number), self._order.step(number))

    def _gradient(self, number: int, work: StepBatch) -> tuple[dict[str, float], float, float]:
        """The step's totals, its gradient's norm, and the scale that the gradient is held at."""
        engine, progress = self._engine, self._progress
        while True:
            scale = progress.loss_scale if self._scales_loss else 1.0
            totals = self._agreed_totals(number, work, scale)
            norm = engine.gradient_norm() / scale
            if math.isfinite(norm + totals["loss"]):
                return totals, norm, scale
            if not math.isfinite(totals["loss"]) or scale <= 1:  # No lower scale can help.
                if not engine.upcast_together():
                    return totals, norm, scale
            else:  # The scaled gradient overflowed. Repeating the step keeps float16's run the same as any other's.
                progress.loss_scale, progress.updates_at_this_scale = scale / 2, 0
            engine.backend.discard()

    def _agreed_totals(self, number: int, work: StepBatch, scale: float) -> dict[str, float]:
        """Also tells every rank whether any must stop."""
        engine, failure, names = self._engine, None, work.task.total_names
        try:
            totals = engine.guarded(
                lambda: self._accumulate(number, work, engine.my_part(work.examples, work.indices), scale)
            )
        except OutOfMemory as error:
            totals, failure = {}, error
        own = [*(totals.get(name, 0.0) for name in names), failure is not None, self._interrupts.is_requested]
        *summed, failures, stops = engine.group.all_reduce(np.array(own, np.float32)).tolist()
        if failures:
            raise failure or OutOfMemory("Another rank ran out of memory at its leanest settings.")
        self._interrupts.is_agreed = stops > 0
        return dict(zip(names, summed))

    def _accumulate(self, number: int, work: StepBatch, mine: list[int], scale: float) -> dict[str, float]:
        engine = self._engine

        def batch(part: list[int]) -> MicroBatch:
            ready = self._ahead.pop((engine.device.upcasts, number, len(work.indices), *part), None)
            return ready or self._batch(number, work, part)

        engine.accumulate(work.examples, self._split(work, mine), batch, scale, self._kept.of)
        # The device is still at work, so the host has time to spare.
        if engine.device.kind in ("cuda", "mps") and not self._task.step_runs_model:
            following = self._work(number + 1)
            parts = self._split(following, engine.my_part(following.examples, following.indices))[:1]
            key = engine.device.upcasts, number + 1, len(following.indices)
            self._ahead = {(*key, *part): self._batch(number + 1, following, part) for part in parts}
        return engine.backend.wait()

    def _split(self, work: StepBatch, indices: list[int]) -> list[list[int]]:
        return self._engine.batcher(work.task.shift).split(
            work.examples, indices, self._engine.runtime.micro_batch_tokens
        )

    def _batch(self, number: int, work: StepBatch, part: list[int]) -> MicroBatch:
        seed = self._recipe.seed << 32 | number if self._recipe.lora.dropout else None
        return self._engine.training_batch(work.task, work.examples, part, work.indices, seed)

    def _count_update(self, loss: float) -> None:
        progress = self._progress
        progress.updates, progress.loss, progress.skipped_in_a_row = progress.updates + 1, loss, 0
        progress.updates_at_this_scale += 1
        if progress.updates_at_this_scale >= _UPDATES_BEFORE_DOUBLING and self._scales_loss:
            progress.loss_scale, progress.updates_at_this_scale = min(2 * progress.loss_scale, _HIGHEST_SCALE), 0
