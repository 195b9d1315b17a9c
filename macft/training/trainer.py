"""The training loop. It serves every task, backend and number of ranks."""

import math
import time
from collections.abc import Callable

from macft.backends.optimizer import OptimizerStep
from macft.backends.process_group import LostRank, broadcast
from macft.json_types import JsonObject
from macft.models.weights.tensor_files import DiskError
from macft.notices import notice, say
from macft.runs import checkpoints, migrations
from macft.runs.metrics_log import SOURCES
from macft.runtime.recovery import OutOfMemory
from macft.tasks.scoring.user_functions import ScorerFailed
from macft.tasks.task import StepBatch
from macft.training.assessment import sampling_warnings
from macft.training.divergence import find_divergence
from macft.training.gradients import GradientAccumulator, GradientSummary
from macft.training.interrupts import Interrupted
from macft.training.schedule import learning_rate
from macft.training.step_batches import step_batch
from macft.training.training_run import TrainingRun
from macft.training.validation import ValidationResult, validate

Callback = Callable[[JsonObject], object]
"""Is given each line of metrics.jsonl as it is written, on rank 0 only."""

_MIN_SECONDS_BETWEEN_SAVES = 600
# A large adapter is saved less often, because writes wear out a Mac's soldered SSD.
_MAX_SAVED_BYTES_PER_SECOND = 1e6
_CHECKPOINT_BYTES_PER_PARAMETER = 12  # The weight and Adam's two moments, in float32.
_STEPS_BEFORE_SAMPLING_WARNINGS = 10


class Trainer:
    """Trains a run to its end, evaluating it and saving checkpoints on the way. Every rank has one."""

    def __init__(self, run: TrainingRun, callbacks: list[Callback]) -> None:
        self.run = run
        self.engine = run.engine
        self.state = run.state
        self.settings = run.recipe.train
        self.best_validation: ValidationResult | None = None
        """The evaluation of `state.best_step`, unless the run was resumed after that step."""

        self._callbacks = callbacks
        self._gradients = GradientAccumulator(run)
        self._last_saved_step = run.state.step
        self._last_save_time = time.monotonic()
        checkpoint_bytes = _CHECKPOINT_BYTES_PER_PARAMETER * run.plan.workload.trained_parameters
        self._seconds_between_saves = max(_MIN_SECONDS_BETWEEN_SAVES, checkpoint_bytes / _MAX_SAVED_BYTES_PER_SECOND)

    def train(self) -> None:
        """Runs the training loop. If Ctrl-C or a recoverable failure stops it, a checkpoint is saved first."""
        with self.run.interrupts:
            try:
                self._training_loop()
            except (Interrupted, OutOfMemory, LostRank, DiskError, ScorerFailed) as error:
                self._save_before_stopping(error)
                raise

    def _training_loop(self) -> None:
        if not self._is_finished:
            self._gradients.try_largest_micro_batch()
        if self.run.valid_examples is not None and migrations.lacks_initial_evaluation(self.state):
            # An older release's checkpoint lacks step 0's evaluation, so it is repeated with the initial weights.
            with self.engine.with_weights(self.run.source.adapter.tensors):
                self.state.evaluations[0] = validate(self.run).measures
        self._maybe_evaluate_and_save()

        while not self._is_finished:
            metrics = self.train_step()
            self._log(metrics)
            self._maybe_warn_about_sampling()
            self.state.divergence = find_divergence(self.run, metrics["loss"])
            if self.run.interrupts.all_ranks_should_stop:
                raise Interrupted
            self._maybe_evaluate_and_save()

    @property
    def _is_finished(self) -> bool:
        if self.state.step >= self.run.setup.steps or self.state.divergence:
            return True
        patience = self.settings.patience
        return isinstance(patience, int) and self.state.evaluations_since_best >= patience

    # One step.

    def train_step(self) -> JsonObject:
        """Takes one optimizer step, and returns its line of metrics.jsonl.

        The update is the same however the batch is split into micro-batches or across ranks.
        """
        start_time = time.perf_counter()
        step = self.state.step + 1

        batch = step_batch(self.run, step)
        gradient = self._gradients.forward_backward(step, batch)
        rate = learning_rate(self.settings, step)
        if gradient.is_finite:
            self._optimizer_step(gradient, rate)
        else:
            self._skip_update(step)

        self.state.step = step
        if self.run.task.samples_completions:
            self.state.count_completions(batch.metrics, len(batch.examples), self.settings.group_size)

        tokens_by_rank = self._tokens_by_rank(batch)
        metrics: JsonObject = {
            "step": step,
            "loss": gradient.loss,
            "grad_norm": gradient.norm,
            "learning_rate": rate,
            "tokens": sum(tokens_by_rank),
            "seconds": time.perf_counter() - start_time,
            "peak_memory_bytes": self.engine.take_peak_memory(),
            **gradient.totals,
            **batch.metrics,
        }
        if len(tokens_by_rank) > 1:
            metrics["rank_tokens"] = tokens_by_rank
        return metrics

    def _optimizer_step(self, gradient: GradientSummary, rate: float) -> None:
        """Clips the accumulated gradient, undoes its loss scale, and applies AdamW."""
        clip_factor = 1.0
        if self.settings.max_grad_norm:
            # The epsilon is that of torch's clip_grad_norm_.
            clip_factor = min(1.0, self.settings.max_grad_norm / (gradient.norm + 1e-6))
        gradient_factor = clip_factor / gradient.loss_scale
        update = OptimizerStep(rate, self.settings.weight_decay, gradient_factor, self.state.updates + 1)
        self.engine.optimizer_step(update)

        self.state.updates += 1
        self.state.loss = gradient.loss
        self.state.skipped_in_a_row = 0
        self._gradients.update_loss_scale()

    def _skip_update(self, step: int) -> None:
        self.engine.zero_grad()
        self.state.skipped_in_a_row += 1
        notice(f"Step {step} gave a loss or gradient that is not finite. Its update is skipped.")

    def _tokens_by_rank(self, batch: StepBatch) -> list[int]:
        """Counts the tokens that each rank processed. The stages of a pipeline count as one rank."""
        indices = batch.indices
        if self.run.task.samples_completions:
            # A completion counts even if it had no gradient, since sampling it was the work.
            indices = list(range(len(batch.examples)))
        if self.engine.is_pipeline_parallel:
            return [sum(batch.examples.token_counts(indices))]
        indices_by_rank = self.engine.indices_by_rank(batch.examples, indices)
        return [sum(batch.examples.token_counts(rank_indices)) for rank_indices in indices_by_rank]

    def _maybe_warn_about_sampling(self) -> None:
        """Warns early of rewards that teach nothing, while stopping the run would still save time."""
        step = self.state.step
        if step == _STEPS_BEFORE_SAMPLING_WARNINGS and step < self.run.setup.steps:
            for warning in sampling_warnings(self.state, self.settings):
                notice(warning)

    def _log(self, line: JsonObject) -> None:
        if self.run.folder is None:
            return
        self.run.folder.log(line)
        for callback in self._callbacks:
            callback(dict(line))

    # Evaluation and checkpoints.

    def _maybe_evaluate_and_save(self) -> None:
        step = self.state.step
        is_evaluation_step = step % int(self.settings.eval_every) == 0 or self._is_finished
        has_validation = self.run.valid_examples is not None
        if is_evaluation_step and has_validation and self.state.evaluated_step < step:
            self.evaluate()
            if self.state.best_step == step or self._is_finished:
                # A resumed run may have this step's checkpoint already, but without the evaluation in it.
                self._last_saved_step = min(self._last_saved_step, step - 1)

        should_save = self._is_save_due(is_evaluation_step) or self.state.best_step == step or self._is_finished
        if should_save and step > 0 and step > self._last_saved_step:
            self.save_checkpoint()

    def _is_save_due(self, is_evaluation_step: bool) -> bool:
        """Applies `train.save_every`."""
        if self.settings.save_every != "auto":
            return self.state.step % self.settings.save_every == 0
        seconds_since_save = time.monotonic() - self._last_save_time
        is_due = is_evaluation_step or seconds_since_save > self._seconds_between_saves
        if self.engine.is_pipeline_parallel:
            # Every stage takes part in saving, so they all go by rank 0's clock.
            return broadcast(self.engine.process_group, is_due)
        return is_due

    def evaluate(self) -> None:
        """Measures the model on the validation data, logs the result, and keeps track of the best step."""
        state = self.state
        best_by = self.settings.best_by
        start_time = time.perf_counter()
        # The peak so far, of loading and of the trial micro-batch, is reported with the next training step.
        peak_before = self.engine.take_peak_memory()
        validation = validate(self.run)

        state.evaluated_step = state.step
        if state.step > 0:
            state.evaluations_since_best += 1
            if validation.is_better_than(state.best_metrics, best_by):
                self.best_validation = validation
                state.best_step = state.step
                state.evaluations_since_best = 0
                state.best_metrics = {name: value for name, value in validation.metrics.items() if math.isfinite(value)}
        else:
            state.initial_by_source = list(validation.by_source.values())
        state.add_evaluation(validation.measures)

        line: JsonObject = {
            "step": state.step,
            **validation.metrics,
            "valid_seconds": time.perf_counter() - start_time,
            "valid_peak_memory_bytes": self.engine.take_peak_memory(peak_before),
        }
        if validation.by_source:
            line[SOURCES] = validation.source_metrics
        self._log(line)
        is_out_of_patience = self._is_finished and state.step < self.run.setup.steps and not state.divergence
        if is_out_of_patience:
            say(f"Stopping early: no better validation {best_by} in {state.evaluations_since_best} evaluations.")

    def save_checkpoint(self) -> None:
        """Saves the weights, the optimizer's moments and the trainer's state."""
        run = self.run
        state = self.state
        # With no validation data to choose a checkpoint by, a run that diverges goes back to its last good one.
        has_normal_loss = (state.loss or 0) <= state.baseline_loss
        if run.valid_examples is None and has_normal_loss and not state.divergence:
            state.last_good_step = state.step
        state.has_left_float16 = self.engine.device.has_left_float16

        # Only rank 0 writes, but the stages of a pipeline must each send it their layers.
        tensors_by_part = {}
        if run.folder or self.engine.is_pipeline_parallel:
            for part in checkpoints.STATE_PARTS:
                tensors_by_part[part] = self.engine.state_dict(part, copy=False)
        if run.folder:
            checkpoints.save_checkpoint(
                run.folder.path,
                state,
                tensors_by_part,
                run.source,
                dropout=run.recipe.lora.dropout,
                protected_steps=run.folder.steps_kept_before_extensions,
            )
        self._last_saved_step = state.step
        self._last_save_time = time.monotonic()

    def _save_before_stopping(self, error: BaseException) -> None:
        """Saves a checkpoint if it still can, and tells the user how to resume."""
        step = self.state.step
        # Saving a pipeline takes every stage, and only these two errors are raised on all of them together.
        can_save = not self.engine.is_pipeline_parallel or isinstance(error, Interrupted | OutOfMemory)
        if can_save and step > self._last_saved_step:
            self.save_checkpoint()
        if self._last_saved_step <= 0:
            return

        if self._last_saved_step == step:
            stopped = f"Stopped after step {step}, which is saved."
        else:
            stopped = f"Stopped after step {step}, and step {self._last_saved_step} is saved."
        if self.run.folder and self.run.folder.overwrites:
            say(f"{stopped} The same command, without --overwrite, resumes the run.")
        else:
            say(f"{stopped} The same command resumes the run.")
