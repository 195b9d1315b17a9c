"""Checks and clears a run folder, which may hold the user's files at any depth."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from macft.errors import MacftError
from macft.ownership import records
from macft.ownership.outputs import is_same, refuse_clashes, remove_files
from macft.ownership.records import CHECKPOINTS

# Regular expressions for the names of checkpoints' folders.
_STEP = r"step-\d+"
_DAMAGED = r"damaged-step-\d+(-\d+)?"
_STEP_OR_DAMAGED = f"{_STEP}|{_DAMAGED}"
_CHECKPOINT_TELLTALES = (records.METADATA, "progress.json", "optimizer.safetensors")


def checkpoint_folders(run: Path) -> list[Path]:
    """Returns a run's checkpoints, the newest first."""
    folders = _find_checkpoints(run, _STEP)
    return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step-")), reverse=True)


def damaged_checkpoints(run: Path) -> list[Path]:
    """Returns the checkpoints that a resume has set aside."""
    return _find_checkpoints(run, _DAMAGED)


def check(run: Path, inputs: Sequence[Path], result: str) -> None:
    """Refuses, before any work, a folder in which training would replace an input or a file of the user's.

    `result` is the name of the folder that the new run's result will go to: `ADAPTER` or `MODEL`.
    """
    is_run = records.run_record(run) is not None
    run_files = records.owned_run_files(run)
    checkpoints = _owned_checkpoints(run)
    new_result = run / result
    old_result = records.result_folder(run)
    result_files: set[str] = set()
    if result == records.ADAPTER or old_result == new_result:
        result_files = records.owned_files(new_result)

    replaced = [new_result, old_result, *checkpoints]
    replaced += [run / name for name in run_files]
    replaced += [new_result / name for name in result_files]
    for checkpoint in checkpoints:
        replaced += [checkpoint / name for name in records.owned_checkpoint_files(checkpoint)]
    for input_path in inputs:
        if any(is_same(input_path, path) for path in replaced):
            raise MacftError(f"Training would replace {input_path}, which is one of its inputs. Choose another output.")

    needed_names = _matching_names(run, records.RUN_NAMES)
    if is_run:
        # A run can do without its recipe.yaml, so an edited one is left as it is.
        needed_names.discard(records.RECIPE)
    # A file may stand where the run needs a folder.
    needed_names |= {name for name in (result, CHECKPOINTS) if not (run / name).is_dir()}
    refuse_clashes(run, needed_names, run_files)

    result_pattern = f"{records.ADAPTER_NAMES}|{records.LOADED_NAMES}"
    if result == records.MODEL:
        result_pattern += r"|(generation_)?config\.json"
    refuse_clashes(new_result, _matching_names(new_result, result_pattern), result_files)
    _refuse_foreign_checkpoints(run, checkpoints)


def clear(run: Path, run_files: set[str]) -> None:
    """Removes an earlier run's result and checkpoints, and then these other files of its folder."""
    result = records.result_folder(run)
    remove_files(result, records.owned_files(result))
    for checkpoint in _owned_checkpoints(run):
        remove_checkpoint(checkpoint)
    remove_files(run, run_files)


def remove_checkpoint(folder: Path) -> None:
    remove_files(folder, records.owned_checkpoint_files(folder))


def set_aside(folder: Path) -> None:
    """Renames a damaged checkpoint, so that the step can be saved again."""
    name = f"damaged-{folder.name}"
    target = folder.with_name(name)
    if _is_checkpoint(target):
        remove_checkpoint(target)
    number = 1
    while os.path.lexists(target):
        number += 1
        target = folder.with_name(f"{name}-{number}")
    folder.rename(target)


def _refuse_foreign_checkpoints(run: Path, owned_checkpoints: list[Path]) -> None:
    """Refuses if something of the user's lies where a checkpoint's files could go."""
    pattern = f"{records.CHECKPOINT_NAMES}|{records.LOADED_NAMES}"
    for name in _matching_names(run / CHECKPOINTS, _STEP):
        folder = run / CHECKPOINTS / name
        if not folder.is_dir():
            refuse_clashes(folder.parent, [name], set())
        if folder not in owned_checkpoints:
            refuse_clashes(folder, _matching_names(folder, pattern), set())


def _owned_checkpoints(run: Path) -> list[Path]:
    """Returns a run's checkpoints, with the damaged ones. A folder that is not a run of macft's has none."""
    if records.run_record(run) is None:
        return []
    return _find_checkpoints(run, _STEP_OR_DAMAGED)


def _find_checkpoints(run: Path, pattern: str) -> list[Path]:
    folders = [run / CHECKPOINTS / name for name in _matching_names(run / CHECKPOINTS, pattern)]
    return [folder for folder in folders if _is_checkpoint(folder)]


def _is_checkpoint(folder: Path) -> bool:
    """Tells a checkpoint from a folder that is only named like one. Damage may have taken one of its three files."""
    return sum((folder / name).is_file() for name in _CHECKPOINT_TELLTALES) >= 2


def _matching_names(folder: Path, pattern: str) -> set[str]:
    """Returns the matching names in lower case, as a Mac's disk sees them. `refuse_clashes` then asks the disk."""
    names = {path.name.lower() for path in folder.glob("*")}
    return {name for name in names if re.fullmatch(pattern, name)}
