"""A checkpoint is a PEFT adapter, Adam's moments under the same names, and the run's `Progress`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from macft.adapters import expert_lora
from macft.adapters.adapter import B, Tensors
from macft.adapters.reading import PEFT_PREFIX, PEFT_WEIGHTS
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.errors import MacftError, listing
from macft.files import read_json, write_json
from macft.models.weights.tensor_files import list_tensors, read_tensors, write_tensors
from macft.notices import notice
from macft.ownership.outputs import staged_folder
from macft.ownership.records import FILES, METADATA, changed_files, own_checkpoint_files
from macft.ownership.run_outputs import checkpoint_folders, remove_checkpoint, set_aside
from macft.runs.progress import Progress

KEPT = 3
MOMENTS = {"exp_avg": "first", "exp_avg_sq": "second"}
"""Each with the suffix that its tensors have on disk."""
_OPTIMIZER, _PROGRESS = "optimizer.safetensors", "progress.json"


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    read: Callable[[str], Tensors]
    """Gives `weights`, `exp_avg` or `exp_avg_sq`."""


def save_checkpoint(
    run: Path, progress: Progress, state: dict[str, Tensors], template: Source, dropout: float, kept: Sequence[int]
) -> None:
    """`template` is the adapter as it started. Keeps the newest few checkpoints, the best, and those of `kept`."""
    if not all(np.isfinite(value).all() for tensors in state.values() for value in tensors.values()):
        raise MacftError(
            "Training has diverged: the adapter is no longer finite, and was not saved. Lower train.learning_rate."
        )
    with staged_folder(_folder(run, progress.step), own_checkpoint_files) as draft:
        write_adapter(draft, replace(template, adapter=replace(template.adapter, tensors=state["weights"])), dropout)
        write_tensors(
            draft / _OPTIMIZER,
            {f"{name}.{suffix}": value for part, suffix in MOMENTS.items() for name, value in state[part].items()},
        )
        write_json(draft / _PROGRESS, asdict(progress))
    for folder in checkpoint_folders(run)[KEPT:]:
        if folder not in (_folder(run, step) for step in (progress.best_step, progress.sound_step, *kept)):
            remove_checkpoint(folder)


def last_checkpoint(run: Path, like: Tensors) -> Checkpoint | None:
    """The newest that can be read. A damaged one is set aside under another name."""
    for folder in checkpoint_folders(run):
        try:
            return _read(folder, like)
        except (MacftError, KeyError, TypeError) as error:
            notice(f"The checkpoint {folder.name} is damaged ({error}). Going back to the one before.")
            set_aside(folder)
    return None


def saved_weights(run: Path, step: int, like: Tensors) -> Tensors:
    _check_intact(_folder(run, step))
    return _weights(_folder(run, step), like)


def _read(folder: Path, like: Tensors) -> Checkpoint:
    _check_intact(folder)
    moments, progress = list_tensors(folder / _OPTIMIZER), Progress.from_record(read_json(folder / _PROGRESS))
    stored = {part: {name: moments[f"{name}.{suffix}"] for name in like} for part, suffix in MOMENTS.items()}
    weights = _weights(folder, like)
    held = {"weights": {name: weights[name] for name in like}}

    def read(part: str) -> Tensors:
        return held.pop(part) if part in held else {name: tensor.read() for name, tensor in stored[part].items()}

    if FILES not in read_json(folder / METADATA) and progress.updates:
        _check_not_zeroed(held | {part: read(part) for part in MOMENTS}, like)
    return Checkpoint(progress, read)


def _check_intact(folder: Path) -> None:
    if changed := changed_files(folder):
        raise MacftError(f"{listing(changed, 2)} is not as it was written")


def _check_not_zeroed(state: dict[str, Tensors], start: Tensors) -> None:
    """For a checkpoint from before checksums. A tensor that has had a gradient has values and both moments."""
    for name, weight in state["weights"].items():
        has_avg, has_avg_sq = (state[part][name].any() for part in MOMENTS)
        is_gone = not weight.any() and (has_avg_sq or start[name].any())
        # An A has no gradient until its B has moved, and the square of a tiny gradient may be rounded to zero.
        has_moved = name.endswith(B) and weight.any() and not start[name].any()
        if is_gone or (not has_avg and (has_avg_sq or has_moved)):
            raise MacftError(f"{name} has been overwritten with zeros")


def _weights(folder: Path, like: Tensors) -> Tensors:
    stored = {name.removeprefix(PEFT_PREFIX): value for name, value in read_tensors(folder / PEFT_WEIGHTS).items()}
    experts = {
        name.removesuffix(f".{B}"): len(value)
        for name, value in like.items()
        if name.endswith(B) and len(value.shape) == 3
    }
    return expert_lora.from_peft(stored, experts)


def _folder(run: Path, step: int | None) -> Path:
    return run / "checkpoints" / f"step-{step}"
