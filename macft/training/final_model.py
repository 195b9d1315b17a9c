"""The end of a run: restores the best checkpoint, and writes it as adapter/ or, after full tuning, as model/."""

import math
from dataclasses import dataclass, replace

from macft.adapters.classifier_head import head_layers
from macft.adapters.output_layer import with_scaled_outputs
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.backends.process_group import broadcast, broadcast_tensors
from macft.convert.formats.hf import HfFormat
from macft.convert.formats.peft import why_peft_would_misread
from macft.convert.request import ExportRequest
from macft.errors import MacftError
from macft.notices import notice, say
from macft.ownership.outputs import staged_folder
from macft.ownership.records import result_folder
from macft.runs.checkpoints import saved_weights
from macft.tasks.task import Calibration
from macft.training.training_run import TrainingRun
from macft.training.validation import ValidationResult, validate


@dataclass(frozen=True)
class FinalModel:
    """The weights that a run has written as its result."""

    source: Source
    step: int
    """The step whose checkpoint they come from."""
    validation: ValidationResult | None
    calibration: Calibration | None = None
    """Its temperature is in the head of `source`. The engine's head stays the checkpoint's."""


def save_final_model(run: TrainingRun, best_validation: ValidationResult | None) -> FinalModel | None:
    """Loads the checkpoint to keep into the engine, and writes it out.

    Every rank of the engine's process group must call this, and only rank 0 gets a result. `best_validation` is the
    evaluation of the best step, if it is at hand.
    """
    engine = run.engine
    step = _step_to_keep(run)
    if step != run.state.step and not _restore_weights(run, step):
        step = run.state.step

    metadata = run.source.metadata
    validation = best_validation if step == run.state.best_step else None
    calibration = None
    if run.valid_examples is not None:
        calibration = run.task.calibrate(
            run.recipe.train, engine, run.valid_examples, fits_temperature=_may_fit_temperature(run)
        )
        if calibration:
            metadata = calibration.task.with_stored_settings(metadata)
            validation = validate(run, calibration.task, calibration.scores)
            say(calibration.description)
        elif validation is None:
            validation = validate(run)
    metadata = replace(metadata, metrics=_finite_metrics(run.state.loss, validation))

    # Only a report with sample answers changes the weights again, and it needs the whole model in memory.
    weights = engine.state_dict("weights", copy=engine.holds_whole_model)
    if run.folder is None:
        return None
    if calibration and calibration.temperature != 1:
        # Only the result gets it. A resume or an extension starts from a checkpoint, and so cannot apply it twice.
        output_layer = head_layers(engine.spec, run.task.output).output
        weights = with_scaled_outputs(weights, output_layer, 1 / calibration.temperature)
    adapter = replace(run.source.adapter, tensors=weights)
    source = replace(run.source, adapter=adapter, metadata=metadata, run=run.folder.path)
    with staged_folder(result_folder(run.folder.path)) as draft:
        if adapter.fully_trained:
            # It is saved in the dtype that it computed in, so it is the very model that was validated.
            request = ExportRequest(
                source.with_token_rows_in_model(), bits=None, dtype=engine.device.dtype, merge_into="original"
            )
            HfFormat().write(request, draft)
        else:
            write_adapter(draft, source, run.recipe.lora.dropout)
            problem = why_peft_would_misread(source.with_token_rows_in_model())
            if problem:
                notice(problem)
    return FinalModel(source, step, validation, calibration)


def _may_fit_temperature(run: TrainingRun) -> bool:
    """It may not after a divergence, nor on validation rows that the model may have memorised."""
    overlap = run.setup.dataset.overlap
    is_held_out = overlap is None or overlap.are_left_out
    return run.recipe.train.calibrate is True and is_held_out and not run.state.divergence


def _step_to_keep(run: TrainingRun) -> int:
    """Returns the step whose weights become the result. Step 0 stands for the initial weights."""
    state = run.state
    if state.divergence:
        return _step_to_keep_after_divergence(run)
    if run.valid_examples is None:
        return state.step
    if state.best_step is None:
        best_by = run.recipe.train.best_by
        raise MacftError(f"Training has diverged: no validation {best_by} was finite. Try a lower train.learning_rate.")
    return state.best_step


def _step_to_keep_after_divergence(run: TrainingRun) -> int:
    state = run.state
    # An extended run never goes back past the result that it had.
    earlier_results = run.folder.steps_kept_before_extensions if run.folder else []
    earlier_results = broadcast(run.engine.process_group, earlier_results)
    if run.valid_examples is None:
        return max([state.last_good_step, *earlier_results])

    best_step = state.best_step or 0
    best_by = run.recipe.train.best_by
    initial = state.evaluations.get(0, {}).get(best_by)
    best = state.evaluations.get(best_step, {}).get(best_by)
    never_improved = initial is not None and best is not None and best.gain_over(initial) <= 0
    if never_improved and not earlier_results:
        return 0
    return best_step


def _restore_weights(run: TrainingRun, step: int) -> bool:
    """Loads a step's weights on every rank. Returns False if its checkpoint cannot be read."""
    engine = run.engine
    weights = run.source.adapter.tensors
    is_readable = True
    if run.folder and step > 0:
        try:
            weights = saved_weights(run.folder.path, step, weights)
        except MacftError as error:
            notice(f"The best checkpoint is lost ({error}). Keeping the last one.")
            is_readable = False
    if not broadcast(engine.process_group, is_readable):
        return False

    # Every rank must take the tensors in the same order.
    sorted_weights = dict(sorted(weights.items()))
    engine.load_state_dict("weights", broadcast_tensors(engine.process_group, sorted_weights))
    if not run.state.divergence:
        best_by = run.recipe.train.best_by
        superlative = "lowest" if best_by == "loss" else "best"
        say(f"Keeping the checkpoint of step {step}, which had the {superlative} validation {best_by}.")
    return True


def _finite_metrics(training_loss: float | None, validation: ValidationResult | None) -> dict[str, float]:
    metrics = {}
    if training_loss is not None:
        metrics["loss"] = training_loss
    if validation:
        metrics.update(validation.metrics)
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
