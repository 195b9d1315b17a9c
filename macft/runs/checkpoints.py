"""Saves and reads checkpoints. Each is a PEFT adapter, Adam's moments under the same names, and the `TrainerState`."""

from collections.abc import Sequence
from dataclasses import replace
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
from macft.ownership.records import changed_files, owned_checkpoint_files
from macft.ownership.run_outputs import checkpoint_folders, remove_checkpoint, set_aside
from macft.runs import migrations
from macft.runs.trainer_state import TrainerState

NEWEST_KEPT = 3
"""How many of the newest checkpoints stay on disk, so that a run can still resume if the last is damaged."""
STATE_PARTS = ("weights", "exp_avg", "exp_avg_sq")
"""The trained tensors and Adam's two moments, as `ModelRunner.state_dict` names them."""

_SUFFIX_BY_MOMENT = {"exp_avg": "first", "exp_avg_sq": "second"}
_OPTIMIZER_FILE = "optimizer.safetensors"
_TRAINER_STATE_FILE = "progress.json"


class SavedCheckpoint:
    """A checkpoint on disk that has been checked. Its moments are read on demand, to save memory."""

    def __init__(self, folder: Path, initial_weights: Tensors) -> None:
        """`initial_weights` has the names and shapes of the tensors that the checkpoint must hold."""
        _refuse_changed_files(folder)
        optimizer_tensors = list_tensors(folder / _OPTIMIZER_FILE)
        self.trainer_state = TrainerState.from_json(read_json(folder / _TRAINER_STATE_FILE))
        self._moments = {}
        for moment, suffix in _SUFFIX_BY_MOMENT.items():
            self._moments[moment] = {name: optimizer_tensors[f"{name}.{suffix}"] for name in initial_weights}
        weights = _read_weights(folder, initial_weights)
        self._weights = {name: weights[name] for name in initial_weights}

        if migrations.lacks_checksums(folder) and self.trainer_state.updates:
            exp_avg = self.take("exp_avg")
            exp_avg_sq = self.take("exp_avg_sq")
            migrations.refuse_zeroed_tensors(self._weights, exp_avg, exp_avg_sq, initial_weights)

    def take(self, part: str) -> Tensors:
        """Returns one of `STATE_PARTS`, and keeps no reference to it. The weights can be taken only once."""
        if part == "weights":
            weights = self._weights
            del self._weights
            return weights
        return {name: tensor.read() for name, tensor in self._moments[part].items()}


def save_checkpoint(
    run: Path,
    state: TrainerState,
    tensors_by_part: dict[str, Tensors],
    source: Source,
    dropout: float,
    protected_steps: Sequence[int],
) -> None:
    """Writes the checkpoint of `state.step`, and removes those that are not needed any more.

    `tensors_by_part` has each of `STATE_PARTS`. `source` gives the adapter's config, tokenizer and metadata.
    The newest few checkpoints stay, with the best, the last good one and those of `protected_steps`.
    """
    _refuse_non_finite(tensors_by_part)
    adapter = replace(source.adapter, tensors=tensors_by_part["weights"])
    optimizer_tensors = {}
    for moment, suffix in _SUFFIX_BY_MOMENT.items():
        for name, tensor in tensors_by_part[moment].items():
            optimizer_tensors[f"{name}.{suffix}"] = tensor

    with staged_folder(_folder_of_step(run, state.step), owned_checkpoint_files) as draft:
        write_adapter(draft, replace(source, adapter=adapter), dropout)
        write_tensors(draft / _OPTIMIZER_FILE, optimizer_tensors)
        write_json(draft / _TRAINER_STATE_FILE, state.to_json())

    needed_steps = [state.best_step, state.last_good_step, *protected_steps]
    needed_folders = {_folder_of_step(run, step) for step in needed_steps if step is not None}
    for folder in checkpoint_folders(run)[NEWEST_KEPT:]:
        if folder not in needed_folders:
            remove_checkpoint(folder)


def last_checkpoint(run: Path, initial_weights: Tensors) -> SavedCheckpoint | None:
    """Returns the newest checkpoint that can be read. A damaged one is set aside under another name."""
    for folder in checkpoint_folders(run):
        try:
            return SavedCheckpoint(folder, initial_weights)
        except (MacftError, KeyError, TypeError) as error:
            notice(f"The checkpoint {folder.name} is damaged ({error}). Going back to the one before.")
            set_aside(folder)
    return None


def has_checkpoint(run: Path, step: int) -> bool:
    """Tells whether the checkpoint of this step is still on disk."""
    return _folder_of_step(run, step) in checkpoint_folders(run)


def saved_weights(run: Path, step: int, initial_weights: Tensors) -> Tensors:
    """Returns the trained tensors in the checkpoint of this step, or raises if it is damaged."""
    folder = _folder_of_step(run, step)
    _refuse_changed_files(folder)
    return _read_weights(folder, initial_weights)


def _refuse_non_finite(tensors_by_part: dict[str, Tensors]) -> None:
    for tensors in tensors_by_part.values():
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise MacftError(
                "Training has diverged: the adapter is no longer finite, and was not saved. Lower train.learning_rate."
            )


def _refuse_changed_files(folder: Path) -> None:
    changed = changed_files(folder)
    if changed:
        raise MacftError(f"{listing(changed, 2)} is not as it was written")


def _read_weights(folder: Path, initial_weights: Tensors) -> Tensors:
    """Reads PEFT's file, and gives its tensors the names and shapes that they have in training."""
    peft_tensors = read_tensors(folder / PEFT_WEIGHTS)
    tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in peft_tensors.items()}
    # The adapter of a model with no head lacks the first part of each name, as transformers' `AutoModel` does.
    first_part, _, _ = next(iter(initial_weights)).partition(".")
    if not any(name.startswith(f"{first_part}.") for name in tensors):
        tensors = {f"{first_part}.{name}": tensor for name, tensor in tensors.items()}
    expert_counts = {}
    for name, tensor in initial_weights.items():
        # In training, the experts of a layer are stacked along a leading axis.
        if name.endswith(B) and len(tensor.shape) == 3:
            expert_counts[name.removesuffix(f".{B}")] = len(tensor)
    return expert_lora.from_peft(tensors, expert_counts)


def _folder_of_step(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"
