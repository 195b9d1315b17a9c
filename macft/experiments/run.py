"""One run, from its recipe to its report."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from macft.backends.choice import is_first_rank
from macft.backends.host_memory import fewer_collections
from macft.backends.process_group import SingleProcess
from macft.convert.push import check_login, push
from macft.errors import MacftError, first_line
from macft.experiments.next_commands import next_commands
from macft.files import json_safe
from macft.notices import notice, quiet, say
from macft.ownership import replacement
from macft.recipe import Recipe
from macft.report.progress_bar import ProgressBar
from macft.report.tensorboard_log import TensorBoardLog, require_tensorboard
from macft.runs.folder import starting_metrics
from macft.tasks.classifier import Classifier
from macft.training.awake import kept_awake
from macft.training.loop import Loop, Observer
from macft.training.publishing import publish
from macft.training.session import Session, open_session
from macft.training.setup import Reuse
from macft.training.verdict import Diverged, verdict


def train_recipe(
    recipe: Recipe, *, overwrite: bool = False, extend: bool = False, callback: Observer | None = None,
    reuse: Reuse | None = None,
) -> dict[str, Any]:  # fmt: skip
    assert recipe.output
    output, is_first = Path(recipe.output), is_first_rank()
    if overwrite and extend:
        raise MacftError("--extend carries a run on, and --overwrite replaces it. Give one of them.")
    if recipe.tensorboard:
        require_tensorboard()
    if recipe.push and is_first:
        check_login(recipe.push)
    with quiet(not is_first), kept_awake(), ExitStack() as stack:
        say("Reading the model and the data.")
        with fewer_collections():
            session = stack.enter_context(open_session(recipe, overwrite, extend, reuse))
        if isinstance(session, Session):
            result = _run(session, callback)
        else:
            notice(f"The run in {output} has already finished. Add --overwrite to redo it, or --extend to continue.")
            result = session | {"start": session.get("start") or starting_metrics(output)}
    result = {
        "output": recipe.output,
        "measures": {},
        "warnings": [],
        "diverged": False,
        "verdict": "",
        "next": [],
    } | result
    if result["diverged"]:
        raise Diverged(result)
    if recipe.push and is_first:
        try:
            result["url"] = push(output, recipe.push)
        except MacftError as error:
            raise MacftError(
                f"{error} The run is finished and saved: `macft push {output} {recipe.push}` tries again."
            ) from error
    return result


def _run(session: Session, callback: Observer | None) -> dict[str, Any]:
    recipe, folder, progress, device = session.setup.recipe, session.folder, session.progress, session.plan.device
    observers: list[Observer] = []
    loop = Loop(session, lambda record: [observe(dict(record)) for observe in observers])
    with ExitStack() as stack:
        if folder:
            observers.append(stack.enter_context(ProgressBar(progress.step, session.setup.steps)))
            if recipe.tensorboard:
                observers.append(stack.enter_context(closing(TensorBoardLog(folder, progress.step))))
            observers += [callback] if callback else []
        loop.run()
    result: dict[str, Any] = {
        "backend": device.backend,
        "device": device.name,
        "task": recipe.task,
        "steps": progress.step,
    }
    engine, task, logits = session.engine, session.setup.dataset.task, None
    if not engine.is_pipeline_parallel:
        engine.group = SingleProcess()  # The other ranks have finished.
    kept = publish(session, loop.best) if folder or engine.is_pipeline_parallel else None
    if engine.is_pipeline_parallel and isinstance(task, Classifier):  # The report needs every rank for these.
        logits = engine.results(task, session.reported)
    if folder is None or kept is None:
        return result | {"metrics": {"loss": progress.loss, **progress.best_metrics}}

    measures = kept.validation.measures if kept.validation else {}
    result["best_step"] = kept.step if kept.validation or progress.divergence else None
    result |= {"metrics": kept.source.metadata.metrics} | verdict(
        progress, recipe.train, kept.step, measures, session.setup.dataset
    )
    if progress.divergence and not kept.step and folder.replaces_a_sound_run:
        replacement.discard(folder.output)
        result["warnings"][0] += f" The earlier run in {folder.output} stays as it was."
        return dict(json_safe(result))
    result["next"] = next_commands(session)
    say("The adapter is saved. Writing its report.")
    try:
        with fewer_collections():
            from macft.report.page import write_report  # Its plotting library is slow to import.

        write_report(session, kept, result, logits)
    except Exception as error:  # noqa: BLE001 (whatever it is, the run is finished)
        notice(f"The adapter is saved, but its report could not be written: {first_line(error)}")
    folder.finish(result, {name: asdict(measure) for name, measure in measures.items()})
    return dict(json_safe(result))
