"""Finds runs: those in a folder, and those that read another run's checkpoint."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from macft.cache import recall_all
from macft.ownership.outputs import is_same
from macft.ownership.records import REPLACEMENT, run_record
from macft.runs.folder import CHECKPOINT_READERS, is_locked

# A project's folder holds runs/, which holds a sweep, which holds a run.
_MAX_DEPTH = 3
_DEFAULT_RUNS_FOLDER = Path("runs")
_KEYS_THAT_NAME_WEIGHTS = ("model", "teacher", "lora.init")


def run_folders(folder: Path, depth: int = _MAX_DEPTH) -> list[Path]:
    """Returns the folder if it is a run, and otherwise the runs below it. Hidden folders and links are left out."""
    if run_record(folder):
        return [folder]
    runs = []
    if depth > 0:
        for child in sorted(folder.glob("[!.]*/")):
            if not child.is_symlink():
                with suppress(PermissionError):  # Such as a disk's lost+found, or another user's folder.
                    runs += run_folders(child, depth - 1)
    return runs


class CheckpointReaders:
    """Tells which run has a checkpoint as its `model`, `teacher` or `lora.init`.

    A run leaves a note in the cache as it starts from one, so it is found wherever it lies. Since a run may have been
    moved or the cache lost, the runs beside `nearby_runs` and those in runs/ are read too.
    """

    def __init__(self, nearby_runs: Iterable[Path]) -> None:
        self._readers_by_name: dict[str, list[tuple[Path, Path]]] = defaultdict(list)
        """For the name of a folder that is read, in lower case: each such folder, with the run that reads it."""
        runs = []
        for note in recall_all(CHECKPOINT_READERS):
            run = Path(note["run"])
            runs.append(run)
            with suppress(OSError):
                if is_locked(run):  # It has no run.json until its model has loaded.
                    self._add(run, map(Path, note["folders"]))
        for folder in {_DEFAULT_RUNS_FOLDER, *(run.resolve().parent for run in nearby_runs)}:
            with suppress(OSError):
                runs += run_folders(folder, depth=2)
        for run in dict.fromkeys(runs):
            with suppress(OSError):
                self._add(run, _folders_read_by(run) + _folders_read_by(run / REPLACEMENT))

    def reader_of(self, checkpoint: Path) -> Path | None:
        """Returns a run that reads the checkpoint, if there is one."""
        for folder, run in self._readers_by_name[checkpoint.name.lower()]:
            # Once a project has moved, its runs name a place that is gone, until each is resumed.
            has_moved = not os.path.lexists(folder) and folder.parts[-3:] == checkpoint.resolve().parts[-3:]
            if has_moved or is_same(folder, checkpoint):
                return run
        return None

    def _add(self, run: Path, folders: Iterable[Path]) -> None:
        for folder in folders:
            self._readers_by_name[folder.name.lower()].append((folder, run))


def _folders_read_by(run: Path) -> list[Path]:
    """Returns the folders of the weights that a run names, and those into which their files are links."""
    record = run_record(run)
    settings = record["settings"] if record else {}
    names = [settings.get(key) for key in _KEYS_THAT_NAME_WEIGHTS]
    folders = []
    for name in names:
        if isinstance(name, str):
            folder = Path(os.path.realpath(name))
            links = [path for path in folder.glob("*") if path.is_symlink()]
            folders += [folder, *(Path(os.path.realpath(link)).parent for link in links)]
    return folders
