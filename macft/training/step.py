"""One optimizer step: the same update for any split into micro-batches or ranks."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from macft.backends.model_runner import Update
from macft.backends.process_group import broadcast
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

_MOST_SKIPPED_IN_A_ROW = 4
_STEPS_BEFORE_ADVICE = 10
_SURE_TO_FIT = 2 / 3  # Of the budget. No measured peak has passed its plan by a tenth.
_UPDATES_BEFORE_DOUBLING = 200
_HIGHEST_LOSS_SCALE = 65536.0


@dataclass(frozen=True)
class _Gradient:
    """A step's gradient, which the backend holds multiplied by `loss_scale`."""

    totals: dict[str, float]
    """The loss, and whatever else the task's objective sums."""
    norm: float
    loss_scale: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.totals["loss"] + self.norm)


class Steps:
    def __init__(self, session: Session, interrupts: Interrupts) -> None:
        self._session = session
        self._interrupts = interrupts
        self._recipe = session.setup.recipe
        self._order = session.setup.order
        self._task = session.setup.dataset.task
        self._engine = session.engine
        self._progress = session.progress
        self._kept_outputs = KeptOutputs(session.engine, session.train, self._order, self._task.shift)
        self._prefetched: dict[tuple[int, ...], MicroBatch] = {}

    def take(self) -> dict[str, Any]:
        """Takes the next step, and returns its line of metrics.jsonl."""
        started = time.perf_counter()
        number = self._progress.step + 1
        batch = self._step_batch(number)
        gradient = self._compute_gradient(number, batch)
        rate = learning_rate(self._recipe.train, number)
        if gradient.is_finite:
            self._update(gradient, rate)
        else:
            self._engine.backend.discard()
            self._progress.skipped_in_a_row += 1
            notice(f"Step {number} gave a loss or gradient that is not finite. Its update is skipped.")
        self._progress.step = number
        if self._task.samples_completions:
            self._progress.count_answers(batch.metrics, len(batch.examples), self._recipe.train.group_size)

        tokens_by_rank = self._tokens_by_rank(batch)
        line = {
            "step": number,
            "loss": gradient.totals["loss"],
            "grad_norm": gradient.norm,
            "learning_rate": rate,
            "tokens": sum(tokens_by_rank),
            "seconds": time.perf_counter() - started,
            "peak_memory_bytes": self._engine.take_peak(),
            **gradient.totals,
            **batch.metrics,
        }
        if len(tokens_by_rank) > 1:
            return line | {"rank_tokens": tokens_by_rank}
        return line

    def try_largest(self) -> None:
        """Runs the micro-batch that needs the most memory, so that a run that may not fit fails now."""
        engine = self._engine
        plan = self._session.plan
        number = self._progress.step + 1
        if engine.is_pipeline_parallel:
            largest = broadcast(engine.group, plan.largest)  # Every stage must run the same one.
        elif plan.footprint.total < _SURE_TO_FIT * engine.device.budget:
            return
        else:
            largest = plan.largest
        if self._task.samples_completions:
            examples = plan.work.examples  # Stand-ins for the longest completions that could be sampled.
        elif set(largest) <= set(self._order.step(number)):
            return  # The next step has it anyway.
        else:
            examples = self._session.train
        batch = StepBatch(self._task, examples, largest)
        engine.guarded(lambda: self._accumulate(number, batch, largest, loss_scale=1.0))
        engine.backend.discard()

    def check_health(self) -> str | None:
        """Returns what shows that the run has diverged, if its steps do."""
        step = self._progress.step
        last_step = self._session.setup.steps
        if step == _STEPS_BEFORE_ADVICE and step < last_step:
            for advice in about_answers(self._progress, self._recipe.train):
                notice(advice)
        skipped = self._progress.skipped_in_a_row
        ends_mostly_skipped = step == last_step and 2 * skipped > step
        if skipped >= _MOST_SKIPPED_IN_A_ROW or ends_mostly_skipped:
            return f"the loss or its gradient was not finite in {skipped} steps in a row, and none of those was applied"
        return None

    @property
    def _scales_loss(self) -> bool:
        return self._engine.device.dtype == "float16"

    def _step_batch(self, number: int) -> StepBatch:
        return self._task.step_batch(TrainerStep(self._session, number), self._order.step(number))

    def _compute_gradient(self, number: int, batch: StepBatch) -> _Gradient:
        """Repeats the step after an overflow in float16, and does not skip it, so that the run equals any other."""
        engine = self._engine
        while True:
            loss_scale = self._progress.loss_scale if self._scales_loss else 1.0
            totals = self._accumulate_on_all_ranks(number, batch, loss_scale)
            gradient = _Gradient(totals, engine.gradient_norm() / loss_scale, loss_scale)
            if gradient.is_finite:
                return gradient
            lower_scale_may_help = math.isfinite(totals["loss"]) and loss_scale > 1
            if lower_scale_may_help:
                self._progress.loss_scale = loss_scale / 2
                self._progress.updates_at_this_scale = 0
            elif not engine.upcast_together():
                return gradient
            engine.backend.discard()

    def _accumulate_on_all_ranks(self, number: int, batch: StepBatch, loss_scale: float) -> dict[str, float]:
        """Returns the totals, summed over the ranks."""
        engine = self._engine
        my_indices = engine.my_part(batch.examples, batch.indices)
        totals: dict[str, float] = {}
        out_of_memory = None
        try:
            totals = engine.guarded(lambda: self._accumulate(number, batch, my_indices, loss_scale))
        except OutOfMemory as error:
            out_of_memory = error

        # One all-reduce carries the flags too, so that every rank stops at the same step.
        names = batch.task.total_names
        local_totals = [totals.get(name, 0.0) for name in names]
        local_flags = [out_of_memory is not None, self._interrupts.is_requested]
        reduced = engine.group.all_reduce(np.array([*local_totals, *local_flags], np.float32))
        *summed_totals, ranks_out_of_memory, ranks_interrupted = reduced.tolist()
        if ranks_out_of_memory:
            raise out_of_memory or OutOfMemory("Another rank ran out of memory at its leanest settings.")
        self._interrupts.is_agreed = ranks_interrupted > 0
        return dict(zip(names, summed_totals))

    def _accumulate(self, number: int, batch: StepBatch, indices: list[int], loss_scale: float) -> dict[str, float]:
        """Adds these examples' gradient, one micro-batch at a time, and returns their totals."""
        engine = self._engine

        def micro_batch(part: list[int]) -> MicroBatch:
            prefetched = self._prefetched.pop(self._prefetch_key(number, batch, part), None)
            return prefetched or self._micro_batch(number, batch, part)

        engine.accumulate(batch.examples, self._split(batch, indices), micro_batch, loss_scale, self._kept_outputs.of)
        is_asynchronous = engine.device.kind in ("cuda", "mps")
        if is_asynchronous and not self._task.step_runs_model:
            self._prefetch(number + 1)
        return engine.backend.wait()

    def _prefetch(self, number: int) -> None:
        """Builds a step's first micro-batch, while the device is still busy with the step before."""
        batch = self._step_batch(number)
        my_indices = self._engine.my_part(batch.examples, batch.indices)
        self._prefetched = {
            self._prefetch_key(number, batch, part): self._micro_batch(number, batch, part)
            for part in self._split(batch, my_indices)[:1]
        }

    def _prefetch_key(self, number: int, batch: StepBatch, part: list[int]) -> tuple[int, ...]:
        return self._engine.device.upcasts, number, len(batch.indices), *part

    def _split(self, batch: StepBatch, indices: list[int]) -> list[list[int]]:
        batcher = self._engine.batcher(batch.task.shift)
        return batcher.split(batch.examples, indices, self._engine.runtime.micro_batch_tokens)

    def _micro_batch(self, number: int, batch: StepBatch, part: list[int]) -> MicroBatch:
        dropout_seed = (self._recipe.seed << 32 | number) if self._recipe.lora.dropout else None
        return self._engine.training_batch(batch.task, batch.examples, part, batch.indices, dropout_seed)

    def _update(self, gradient: _Gradient, rate: float) -> None:
        settings = self._recipe.train
        progress = self._progress
        clip = min(1.0, settings.max_grad_norm / (gradient.norm + 1e-6)) if settings.max_grad_norm else 1.0
        update = Update(rate, settings.weight_decay, clip / gradient.loss_scale, progress.updates + 1)
        self._engine.backend.update(update)
        progress.updates += 1
        progress.loss = gradient.totals["loss"]
        progress.skipped_in_a_row = 0
        progress.updates_at_this_scale += 1
        if self._scales_loss and progress.updates_at_this_scale >= _UPDATES_BEFORE_DOUBLING:
            progress.loss_scale = min(2 * progress.loss_scale, _HIGHEST_LOSS_SCALE)
            progress.updates_at_this_scale = 0

    def _tokens_by_rank(self, batch: StepBatch) -> list[int]:
        # A completion counts even if it had no gradient, since sampling it was the work.
        indices = range(len(batch.examples)) if self._task.samples_completions else batch.indices
        if self._engine.is_pipeline_parallel:
            return [sum(batch.examples.token_counts(indices))]
        parts = self._engine.parts_by_rank(batch.examples, indices)
        return [sum(batch.examples.token_counts(part)) for part in parts]
