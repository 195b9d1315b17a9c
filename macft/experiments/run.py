"""One whole run, from its recipe to its report. `macft train` and `macft.train` both come here."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import cast

import numpy as np

from macft.backends.choice import is_first_rank
from macft.backends.host_memory import fewer_collections
from macft.convert.hub.push import check_login, push
from macft.errors import MacftError, first_line
from macft.experiments.next_commands import next_commands
from macft.files import json_safe
from macft.notices import notice, quiet, say
from macft.ownership import replacement
from macft.recipe import Recipe
from macft.report.progress_bar import ProgressBar
from macft.report.tensorboard_log import TensorBoardLog, require_tensorboard
from macft.report.trackers import Ending, Trackers, require_trackers
from macft.runs import migrations
from macft.training.assessment import assess
from macft.training.awake import prevent_sleep
from macft.training.final_model import FinalModel, save_final_model
from macft.training.forgetting import Forgetting, add_to_assessment, measure_forgetting
from macft.training.result import Diverged, TrainResult
from macft.training.setup_cache import SetupCache
from macft.training.source_assessment import assess_sources, source_warnings
from macft.training.startup import FinishedRun, start_run
from macft.training.trainer import Callback, Trainer
from macft.training.training_run import TrainingRun
from macft.training.validation import ValidationResult


def train_recipe(
    recipe: Recipe,
    *,
    overwrite: bool = False,
    extend: bool = False,
    callback: Callback | None = None,
    cache: SetupCache | None = None,
) -> TrainResult:
    """Trains or resumes a run, and pushes it if the recipe says so. If it diverges, this raises `Diverged`."""
    assert recipe.output
    output = Path(recipe.output)
    is_rank_zero = is_first_rank()
    if overwrite and extend:
        raise MacftError("--extend continues a run, and --overwrite replaces it. Give one of them.")
    if recipe.tensorboard:
        require_tensorboard()
    require_trackers(recipe)
    if recipe.push and is_rank_zero:
        check_login(recipe.push)

    result = TrainResult(output=recipe.output, measures={}, warnings=[], diverged=False, verdict="", next=[])
    with quiet(not is_rank_zero), prevent_sleep(), ExitStack() as stack:
        say("Reading the model and the data.")
        with fewer_collections():
            run = stack.enter_context(start_run(recipe, overwrite=overwrite, extend=extend, cache=cache))
        if isinstance(run, FinishedRun):
            notice(f"The run in {output} has already finished. Add --overwrite to redo it, or --extend to continue.")
            result.update(cast(TrainResult, migrations.with_initial_metrics(run.result, output)))
        else:
            trackers = stack.enter_context(closing(Trackers(recipe, run.folder)))
            best_validation = _train(run, trackers, callback)
            result.update(_finish(run, best_validation))
            trackers.ending = Ending(not result["diverged"], result["verdict"], result["metrics"])

    if result["diverged"]:
        raise Diverged(result)
    if recipe.push and is_rank_zero:
        try:
            result["url"] = push(output, recipe.push)
        except MacftError as error:
            raise MacftError(
                f"{error} The run is finished and saved: `macft push {output} {recipe.push}` tries again."
            ) from error
    return result


def _train(run: TrainingRun, trackers: Trackers, user_callback: Callback | None) -> ValidationResult | None:
    """Runs the trainer with a progress bar and any loggers, and returns its best evaluation."""
    with ExitStack() as stack:
        callbacks: list[Callback] = []
        if run.folder:  # Only rank 0 has it.
            progress_bar = ProgressBar(run.state.step, run.setup.steps)
            callbacks.append(stack.enter_context(progress_bar))
            if run.recipe.tensorboard:
                tensorboard = TensorBoardLog(run.folder, run.state.step)
                callbacks.append(stack.enter_context(closing(tensorboard)))
            callbacks.append(trackers)
            if user_callback:
                callbacks.append(user_callback)
        trainer = Trainer(run, callbacks)
        trainer.train()
    return trainer.best_validation


def _finish(run: TrainingRun, best_validation: ValidationResult | None) -> TrainResult:
    """Saves the final weights, assesses them, writes the report, and marks the run as finished."""
    engine = run.engine
    state = run.state
    result = TrainResult(
        backend=run.plan.device.backend,
        device=run.plan.device.name,
        task=run.recipe.task,
        steps=state.step,
    )

    final_model = None
    forgetting = None
    logits = None
    if engine.is_pipeline_parallel:
        # Each forward pass needs every stage, so all ranks stay for the final validation and the report's logits.
        final_model = save_final_model(run, best_validation)
        forgetting = measure_forgetting(run, final_model)
        if not run.task.output.has_lm_head:
            logits = run.task.score(engine, run.report_examples)
    else:
        # Rank 0 has the whole model, and goes on alone.
        engine.leave_process_group()
        if run.folder:
            final_model = save_final_model(run, best_validation)
            forgetting = measure_forgetting(run, final_model)
    if run.folder is None or final_model is None:
        # The other ranks write nothing, and return only their metrics.
        result["metrics"] = dict(state.best_metrics)
        if state.loss is not None:
            result["metrics"]["loss"] = state.loss
        return result

    measures = final_model.validation.measures if final_model.validation else {}
    step_was_chosen = final_model.validation is not None or state.divergence
    result["best_step"] = final_model.step if step_was_chosen else None
    result["metrics"] = final_model.source.metadata.metrics
    assessment = assess(state, run.recipe.train, final_model.step, measures, run.setup.dataset)
    if forgetting:
        add_to_assessment(assessment, forgetting, run)
    result.update(assessment)
    sources = assess_sources(run, final_model.validation)
    if sources:
        result["sources"] = sources
        result["warnings"] += source_warnings(sources, result["measures"])

    has_learned_nothing = state.divergence and final_model.step == 0
    if has_learned_nothing and run.folder.replaces_a_good_run:
        replacement.discard(run.folder.output)
        result["warnings"][0] += f" The earlier run in {run.folder.output} stays as it was."
        return json_safe(result)

    result["next"] = next_commands(run)
    _try_to_write_report(run, final_model, result, logits, forgetting)
    run.folder.finish(dict(result), {name: asdict(measure) for name, measure in measures.items()})
    return json_safe(result)


def _try_to_write_report(
    run: TrainingRun,
    final_model: FinalModel,
    result: TrainResult,
    logits: np.ndarray | None,
    forgetting: Forgetting | None,
) -> None:
    say("The adapter is saved. Writing its report.")
    try:
        with fewer_collections():
            from macft.report.page import write_report  # Its plotting library is slow to import.

        write_report(run, final_model, result, logits, forgetting)
    except MacftError as error:
        notice(f"The adapter is saved, but its report could not be written: {first_line(error)}")
    except Exception as error:  # noqa: BLE001
        # The report depends on fonts, a plotting library and generation, which can fail in any way. If that were
        # raised, the run would never be marked as finished, and each resume would fail at the same place.
        cause = f"{type(error).__name__}: {first_line(error)}"
        notice(f"The adapter is saved, but its report could not be written: {cause}")
