"""The rule applied to a run folder, which may hold the user's files at any depth."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from macft.errors import MacftError
from macft.ownership import records
from macft.ownership.outputs import is_same, refuse_clashes, remove_files

_CHECKPOINTS = "checkpoints"
_STEP, _DAMAGED = r"step-\d+", r"damaged-step-\d+(-\d+)?"


def checkpoint_folders(run: Path) -> list[Path]:
    """Newest first."""
    return sorted(_own_folders(run, _STEP), key=lambda path: -int(path.name.removeprefix("step-")))


def check(run: Path, inputs: Sequence[Path], result: str) -> None:
    """Refuses, before any work, a folder in which training would replace an input or a file of the user's."""
    is_run, own = records.run_record(run) is not None, records.own_run_files(run)
    checkpoints = _own_folders(run, f"{_STEP}|{_DAMAGED}") if is_run else []
    adapter, earlier = run / result, records.result_folder(run)
    own_adapter = records.own_files(adapter) if result == records.ADAPTER or earlier == adapter else set()
    replaced = [
        adapter,
        earlier,
        *checkpoints,
        *(run / name for name in own),
        *(adapter / name for name in own_adapter),
    ]
    replaced += [folder / name for folder in checkpoints for name in records.own_checkpoint_files(folder)]
    for given in inputs:
        if any(is_same(given, path) for path in replaced):
            raise MacftError(f"Training would replace {given}, which is one of its inputs. Choose another output.")

    # A run can do without its recipe.yaml, so an edited one is left as it is.
    wanted = _named(run, records.RUN_NAMES) - ({"recipe.yaml"} if is_run else set())
    blocked = {name for name in (result, _CHECKPOINTS) if not (run / name).is_dir()}
    refuse_clashes(run, wanted | blocked, own)
    configs = r"|(generation_)?config\.json" * (result == records.MODEL)
    refuse_clashes(adapter, _named(adapter, f"{records.ADAPTER_NAMES}|{records.LOADED_NAMES}{configs}"), own_adapter)
    for name in _named(run / _CHECKPOINTS, _STEP):
        folder = run / _CHECKPOINTS / name
        if not folder.is_dir():
            refuse_clashes(folder.parent, [name], set())
        if folder not in checkpoints:
            refuse_clashes(folder, _named(folder, f"{records.CHECKPOINT_NAMES}|{records.LOADED_NAMES}"), set())


def clear(run: Path, own: set[str]) -> None:
    """Removes what an earlier run wrote, given those of its files that lie outside its adapter and checkpoints."""
    remove_files(result := records.result_folder(run), records.own_files(result))
    for folder in _own_folders(run, f"{_STEP}|{_DAMAGED}") if records.run_record(run) else []:
        remove_checkpoint(folder)
    remove_files(run, own)


def remove_checkpoint(folder: Path) -> None:
    remove_files(folder, records.own_checkpoint_files(folder))


def set_aside(folder: Path) -> None:
    """Renames a damaged checkpoint, so that the step can be saved again."""
    aside = folder.with_name(f"damaged-{folder.name}")
    if _is_checkpoint(aside):
        remove_checkpoint(aside)
    names = itertools.chain([aside], (aside.with_name(f"{aside.name}-{number}") for number in itertools.count(2)))
    folder.rename(next(path for path in names if not os.path.lexists(path)))


def _own_folders(run: Path, pattern: str) -> list[Path]:
    folders = (run / _CHECKPOINTS / name for name in _named(run / _CHECKPOINTS, pattern))
    return [folder for folder in folders if _is_checkpoint(folder)]


def _is_checkpoint(folder: Path) -> bool:
    """Damage may have taken one of these files. With no more than that, only the name is a checkpoint's."""
    return sum((folder / name).is_file() for name in (records.METADATA, "progress.json", "optimizer.safetensors")) > 1


def _named(folder: Path, pattern: str) -> set[str]:
    """In any letter case, as a Mac's disk sees them. `refuse_clashes` then asks the disk itself."""
    return {path.name.lower() for path in folder.glob("*") if re.fullmatch(pattern, path.name.lower())}
