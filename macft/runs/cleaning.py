"""Finds the disk space that `macft clean` can free, in runs and in the cache. It is only ever macft's own files."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from macft.adapters.metadata import check_format
from macft.cache import cache_folder
from macft.errors import MacftError, counted
from macft.files import abandoned_drafts, remove_tree, tree_size
from macft.models.weights import quantized_cache
from macft.models.weights.tensor_files import list_tensors
from macft.notices import notice
from macft.ownership import records
from macft.ownership.outputs import remove_files
from macft.ownership.records import CHECKPOINTS, REPLACEMENT, TEACHER_LOGITS
from macft.ownership.run_outputs import checkpoint_folders, damaged_checkpoints
from macft.runs.finding import CheckpointReaders
from macft.runs.folder import is_locked, locked
from macft.runtime import feature_store


@dataclass(frozen=True)
class Freeable:
    """Files that can go together."""

    path: Path
    description: str
    cost: str
    """What is lost with them."""
    size: int
    free: Callable[[], None]


def freeable_in_runs(runs: list[Path]) -> list[Freeable]:
    """Returns finished runs' checkpoints, apart from those that other runs read. A notice says why any stay."""
    readers = CheckpointReaders(runs)
    return [item for run in runs for item in _freeable_in_run(run, readers)]


def _freeable_in_run(run: Path, readers: CheckpointReaders) -> list[Freeable]:
    record = records.run_record(run)
    if record is None:
        raise MacftError(f"{run} is not a run folder. `macft runs` lists those that there are.")
    check_format(record, run)
    obstacle = _why_checkpoints_stay(run)
    if obstacle:
        notice(f"{run} stays as it is: {obstacle}.")
        return []

    names_by_folder = {}
    for folder, names in _removable_checkpoints(run).items():
        reader = readers.reader_of(folder)
        if reader:
            notice(f"{folder} stays: the run in {reader} names it, and needs it to be resumed or repeated.")
        else:
            names_by_folder[folder] = names
    if not names_by_folder:
        return []
    size = _size(folder / name for folder, names in names_by_folder.items() for name in names)
    description = counted(len(names_by_folder), "checkpoint")
    cost = "The run cannot be extended. lora.init still continues from its result"
    free = partial(_remove_checkpoints, run, set(names_by_folder))
    return [Freeable(run / CHECKPOINTS, description, cost, size, free)]


def _why_checkpoints_stay(run: Path) -> str | None:
    if is_locked(run):
        return "it is training now"
    return _why_checkpoints_are_needed(run)


def _why_checkpoints_are_needed(run: Path) -> str | None:
    if not records.is_finished(run) or records.run_record(run / REPLACEMENT):
        return "it is unfinished, and resumes from its checkpoints"
    if not _is_intact(records.result_folder(run)):
        return "its result is not as it was written, so a checkpoint may be the only good copy"
    return None


def _is_intact(result: Path) -> bool:
    """A legacy result has no checksums, so its weights' files must at least be there and whole."""
    if records.metadata_record(result) is None or records.changed_files(result, r".*\.safetensors"):
        return False
    try:
        tensors_by_file = [list_tensors(path) for path in result.glob("*.safetensors")]
    except MacftError:
        return False
    return any(tensors_by_file)


def _removable_checkpoints(run: Path) -> dict[Path, set[str]]:
    """Returns macft's files in each checkpoint. One that is a link, or that the user has edited, is left whole."""
    if (run / CHECKPOINTS).is_symlink():
        return {}
    unchanged = [folder for folder in checkpoint_folders(run) if not records.changed_files(folder)]
    folders = [folder for folder in [*unchanged, *damaged_checkpoints(run)] if not folder.is_symlink()]
    return {folder: records.owned_checkpoint_files(folder) for folder in folders}


def _remove_checkpoints(run: Path, folders: set[Path]) -> None:
    with locked(run):
        # An extension may have begun since the run was looked at.
        obstacle = _why_checkpoints_are_needed(run)
        if obstacle:
            raise MacftError(f"{run} stays as it is: {obstacle}.")
        for folder, names in _removable_checkpoints(run).items():
            if folder in folders:
                remove_files(folder, names)
        with suppress(OSError):  # It still holds a checkpoint, or something of the user's.
            (run / CHECKPOINTS).rmdir()


def freeable_in_cache() -> list[Freeable]:
    """Returns what is large in the cache. Its small records stay, since they save time and take no room."""
    items = []
    for folder, names in quantized_cache.stored_blocks().items():
        items.append(_files(folder, names, "Quantized weights", "The model is quantized again at its next use"))
    for folder, names in feature_store.unused_features().items():
        items.append(_files(folder, names, "Image features", "The images are encoded again at their next use"))
    for draft in abandoned_drafts(cache_folder(), TEACHER_LOGITS):
        items.append(Freeable(draft, "A killed run's files", "Nothing", tree_size(draft), partial(remove_tree, draft)))
    return items


def _files(folder: Path, names: set[str], description: str, cost: str) -> Freeable:
    size = _size(folder / name for name in names)
    return Freeable(folder, description, cost, size, partial(remove_files, folder, names))


def _size(files: Iterable[Path]) -> int:
    """Returns the bytes that removing these files gives back, which is none for one that has a second name."""
    statuses = [file.stat() for file in files]
    return sum(status.st_size for status in statuses if status.st_nlink == 1)
