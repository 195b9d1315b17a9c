"""The forward and backward pass of one step on all ranks, with loss scaling in float16."""

import math
from dataclasses import dataclass

import numpy as np

from macft.backends.process_group import ProcessGroup, broadcast
from macft.runtime.engine import LocalBatch
from macft.runtime.recovery import OutOfMemory
from macft.tasks.task import StepBatch
from macft.training.step_batches import step_batch
from macft.training.training_run import TrainingRun

# A plan below this fraction of the memory budget needs no trial: no measured peak has exceeded its plan by a sixth.
_SURE_TO_FIT = 2 / 3
# In float16, the loss scale halves at each overflow, and doubles after this many updates without one.
_LOSS_SCALE_GROWTH_INTERVAL = 200
_MAX_LOSS_SCALE = 65536.0


@dataclass(frozen=True)
class GradientSummary:
    """Describes a step's gradient. The backend holds the gradient itself, multiplied by `loss_scale`."""

    totals: dict[str, float]
    """The loss, and whatever else the task's objective sums over the step."""
    norm: float
    """The global L2 norm, without the loss scale."""
    loss_scale: float

    @property
    def loss(self) -> float:
        return self.totals["loss"]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.norm)


@dataclass(frozen=True)
class _StepOutcome:
    """What came of the forward and backward pass, on one rank or on all of them."""

    totals: dict[str, float]
    out_of_memory: bool
    interrupted: bool

    def all_reduce(self, process_group: ProcessGroup) -> "_StepOutcome":
        """Sums the totals over the ranks. A flag is set if any rank has set it."""
        local = np.array([*self.totals.values(), self.out_of_memory, self.interrupted], np.float32)
        *sums, ranks_out_of_memory, ranks_interrupted = process_group.all_reduce(local).tolist()
        return _StepOutcome(
            totals=dict(zip(self.totals, sums)),
            out_of_memory=ranks_out_of_memory > 0,
            interrupted=ranks_interrupted > 0,
        )


class GradientAccumulator:
    """Leaves a step's gradient in the backend, summed over all micro-batches and ranks."""

    def __init__(self, run: TrainingRun) -> None:
        self._run = run
        self._engine = run.engine
        self._state = run.state
        self._interrupts = run.interrupts

    def forward_backward(self, step: int, batch: StepBatch) -> GradientSummary:
        """Computes the gradient of a step.

        After an overflow in float16 the step is repeated, where AMP would skip it, so that the run takes the same
        updates in every dtype. The result is not finite only if no lower loss scale or wider dtype helps.
        """
        while True:
            loss_scale = self._state.loss_scale if self._uses_loss_scaling else 1.0
            totals = self._accumulate_on_all_ranks(step, batch, loss_scale)
            norm = self._engine.gradient_norm() / loss_scale
            gradient = GradientSummary(totals, norm, loss_scale)
            if gradient.is_finite:
                return gradient

            lower_scale_may_help = math.isfinite(gradient.loss) and loss_scale > 1
            if lower_scale_may_help:
                self._state.loss_scale = loss_scale / 2
                self._state.updates_at_this_scale = 0
            elif not self._engine.upcast_on_all_ranks():
                return gradient
            self._engine.zero_grad()

    def _accumulate_on_all_ranks(self, step: int, batch: StepBatch, loss_scale: float) -> dict[str, float]:
        """Accumulates this rank's share of the step, and returns the totals of all the ranks."""
        local_batch = self._local_batch(step, batch)
        # The host prepares the next step while the device works on this one, unless that needs the updated weights.
        next_batch = None
        if self._engine.prefetches_next_step and not self._run.task.step_runs_model:
            next_batch = self._local_batch(step + 1, step_batch(self._run, step + 1))
        totals: dict[str, float] = {}
        memory_error = None
        try:
            totals = self._engine.compute_gradient(local_batch, loss_scale, next_batch)
        except OutOfMemory as error:
            memory_error = error

        # One all-reduce carries the flags too, so that every rank stops at the same step.
        local = _StepOutcome(
            totals={name: totals.get(name, 0.0) for name in batch.task.total_names},
            out_of_memory=memory_error is not None,
            interrupted=self._interrupts.is_requested,
        )
        outcome = local.all_reduce(self._engine.process_group)
        if memory_error:
            raise memory_error
        if outcome.out_of_memory:
            raise OutOfMemory("Another rank ran out of memory at its leanest settings.")
        self._interrupts.all_ranks_should_stop = outcome.interrupted
        return outcome.totals

    def _local_batch(self, step: int, batch: StepBatch) -> LocalBatch:
        indices = self._engine.local_indices(batch.examples, batch.indices)
        return LocalBatch(batch, indices, self._dropout_seed(step))

    def _dropout_seed(self, step: int) -> int | None:
        recipe = self._run.recipe
        if not recipe.lora.dropout:
            return None
        return (recipe.seed << 32) | step

    @property
    def _uses_loss_scaling(self) -> bool:
        return self._engine.device.dtype == "float16"

    def update_loss_scale(self) -> None:
        """Counts an update that did not overflow, and doubles the loss scale after enough of them."""
        state = self._state
        state.updates_at_this_scale += 1
        if self._uses_loss_scaling and state.updates_at_this_scale >= _LOSS_SCALE_GROWTH_INTERVAL:
            state.loss_scale = min(2 * state.loss_scale, _MAX_LOSS_SCALE)
            state.updates_at_this_scale = 0

    def try_largest_micro_batch(self) -> None:
        """Runs the micro-batch that needs the most memory and drops its gradient, so that a run fails early."""
        run = self._run
        engine = self._engine
        next_step = self._state.step + 1
        if engine.is_pipeline_parallel:
            # Every stage must run the same one.
            indices = broadcast(engine.process_group, run.plan.largest_batch)
        elif run.plan.footprint.total < _SURE_TO_FIT * engine.device.budget:
            return
        else:
            indices = run.plan.largest_batch

        if run.task.samples_completions:
            # The plan has stand-ins for the longest completions that could be sampled.
            examples = run.plan.workload.examples
        elif set(indices) <= set(run.setup.order.step(next_step)):
            return  # The next step has these examples anyway.
        else:
            examples = run.train_examples
        batch = StepBatch(run.task, examples, indices)
        engine.compute_gradient(LocalBatch(batch, indices, self._dropout_seed(next_step)))
        engine.zero_grad()
