"""The end of a run: going back to the checkpoint to keep, and writing it as adapter/."""

import math
from dataclasses import dataclass, replace

from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.backends.process_group import broadcast, broadcast_tensors
from macft.convert.hf import HfFormat
from macft.convert.request import Request
from macft.errors import MacftError
from macft.notices import notice, say
from macft.ownership.outputs import staged_folder
from macft.ownership.records import result_folder
from macft.runs.checkpoints import saved_weights
from macft.tasks.classifier import Classifier
from macft.training.session import Session
from macft.training.validation import Validation, validate


@dataclass(frozen=True)
class Published:
    source: Source
    step: int
    validation: Validation | None


def publish(session: Session, best: Validation | None) -> Published | None:
    """Every rank of the engine's group calls this. `best` is that step's, unless the run was resumed after it."""
    progress, engine, metadata = session.progress, session.engine, session.source.metadata
    step = _step_to_keep(session)
    step = step if step == progress.step or _restore(session, step) else progress.step
    task, kept = session.setup.dataset.task, best if step == progress.best_step else None
    if session.setup.recipe.train.threshold == "auto" and isinstance(task, Classifier) and session.valid is not None:
        logits = engine.results(task, session.valid)
        metadata = replace(metadata, threshold=task.best_threshold(session.valid, logits))
        kept = validate(session, replace(task, threshold=metadata.threshold), logits)
        say(f"Chose the threshold {metadata.threshold:g} on the validation data.")
    elif kept is None and session.valid is not None:
        kept = validate(session)
    metrics = {"loss": progress.loss, **(kept.metrics if kept else {})}
    metadata = replace(
        metadata, metrics={key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}
    )
    # Only a report with sample answers changes the weights again.
    adapter = replace(session.source.adapter, tensors=engine.state("weights", copy=engine.is_whole))
    if not session.folder:
        return None
    result = replace(session.source, adapter=adapter, metadata=metadata, run=session.folder.path)
    with staged_folder(result_folder(session.folder.path)) as draft:
        if adapter.whole:  # In the type that it computed in, so it is the very model that was validated.
            HfFormat().write(Request(result.with_rows_folded(), None, engine.device.dtype, "original"), draft)
        else:
            write_adapter(draft, result, session.setup.recipe.lora.dropout)
    return Published(result, step, kept)


def _step_to_keep(session: Session) -> int:
    progress, name = session.progress, session.setup.recipe.train.best_by
    if progress.divergence:
        # An extended run never goes back past the result that it had.
        earlier = broadcast(session.engine.group, session.folder and session.folder.earlier_steps)
        if session.valid is None:
            return max(progress.sound_step, *earlier, 0)
        start, best = (progress.evaluations.get(step or 0, {}).get(name) for step in (0, progress.best_step))
        is_worse = start and best and best.gain_over(start) <= 0
        return 0 if is_worse and not earlier else progress.best_step or 0
    if session.valid is None:
        return progress.step
    if progress.best_step is None:
        raise MacftError(f"Training has diverged: no validation {name} was finite. Try a lower train.learning_rate.")
    return progress.best_step


def _restore(session: Session, step: int) -> bool:
    engine, weights, is_there = session.engine, session.source.adapter.tensors, True
    try:
        weights = saved_weights(session.folder.path, step, weights) if session.folder and step else weights
    except MacftError as error:
        notice(f"The best checkpoint is lost ({error}). Keeping the last one.")
        is_there = False
    if not broadcast(engine.group, is_there):
        return False
    engine.backend.restore("weights", broadcast_tensors(engine.group, dict(sorted(weights.items()))))
    if not session.progress.divergence:
        name = session.setup.recipe.train.best_by
        best = "lowest" if name == "loss" else "best"
        say(f"Keeping the checkpoint of step {step}, which had the {best} validation {name}.")
    return True
