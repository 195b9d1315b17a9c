"""A cache of quantized blocks on disk, so that a large model is quantized once.

Each block is one file, which is written under a lock and appears atomically. A killed run leaves its finished blocks
for the next, and two runs at once share the work.
"""

import glob
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from macft.cache import cache_folder
from macft.checksums import checksum
from macft.errors import MacftError, first_line
from macft.files import staged, sweep_drafts
from macft.models.weights.tensor_files import DiskError, StoredTensor, list_tensors, read_tensors, write_tensors
from macft.notices import notice, quiet, say

FROM_PARAMETERS = 100_000_000
"""The size from which a model is cached. A smaller one quantizes in about a second."""

_CHECKSUM = "checksum"  # Each file has a tensor of this name, which holds the checksum of the others.
_LOCK_FILE = ".lock"
_MAX_NAME_LENGTH = 50  # Of a model's name within a folder's, which file systems limit.

Tensors = dict[str, np.ndarray]


def root() -> Path:
    """Returns the folder that holds the quantized blocks of all models."""
    return cache_folder() / "quantized"


def model_folder(model: str, bits: int, weights_checksum: str) -> Path:
    """Returns the folder for one model's blocks at one bit width."""
    return root() / f"{_label(model, bits)}-{weights_checksum[:16]}"


def missing(model: str, bits: int, blocks: range) -> list[int]:
    """Returns the blocks that a run would write. It goes by the model's name, since the weights may not be here."""
    absolute_root = root().absolute()
    nearest_existing = next(filter(os.path.exists, (absolute_root, *absolute_root.parents)))
    if not os.access(nearest_existing, os.W_OK):
        return []
    folders = list(root().glob(f"{glob.escape(_label(model, bits))}-*"))
    return [block for block in blocks if not any(_block_path(folder, block).exists() for folder in folders)]


def fetch(folder: Path, block: int, compute: Callable[[], Tensors]) -> Tensors:
    """Returns a block's tensors from the cache, or compute and stores them. An unwritable cache is done without."""
    path = _block_path(folder, block)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK_FILE))
        except OSError as error:
            # What is there can still be read without the lock, since each file appeared atomically.
            tensors = _read(path)
            if not tensors:
                tensors = compute()
                _warn_once_of_no_cache(root(), _cause(error))
            return tensors

        tensors = _read(path)
        if tensors:
            return tensors
        if block == 0:
            say(f"Quantizing the model, once, into {folder}")
        tensors = compute()
        try:
            _write(path, tensors)
        except (MacftError, OSError) as error:
            _warn_once_of_no_cache(root(), _cause(error.__cause__ or error))
        return tensors


def ensure(folder: Path, block: int, compute: Callable[[], Tensors]) -> dict[str, StoredTensor]:
    """Makes sure that a block's file is there and intact, and lists its tensors for streaming."""
    path = _block_path(folder, block)
    if _is_intact(path):
        return list_tensors(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK_FILE):
            # Another run may have written it while this one waited for the lock.
            if not _is_intact(path, quietly=True):
                _write(path, compute())
    except DiskError:
        raise
    except (MacftError, OSError) as error:
        cause = _cause(error.__cause__ or error)
        raise MacftError(
            f"Cannot write the quantized weights to {folder} ({cause}), and they are to be read from there. "
            "Free some disk space, or name another folder with MACFT_CACHE. Finished blocks are kept."
        ) from error
    return list_tensors(path)


def stored_blocks() -> dict[Path, set[str]]:
    """Returns the names of the blocks' files in each model's folder. A file that only has such a name is left out."""
    names_by_folder = {}
    for folder in sorted(root().glob("*")):
        if folder.is_symlink() or not re.fullmatch(r".*-\dbit-[0-9a-f]{16}", folder.name):
            continue
        names = {path.name for path in folder.glob("block-*.safetensors") if _is_block_file(path)}
        if names:
            names_by_folder[folder] = names
    return names_by_folder


def _is_block_file(path: Path) -> bool:
    try:
        return not path.is_symlink() and _CHECKSUM in list_tensors(path)
    except MacftError:
        return False


def _label(model: str, bits: int) -> str:
    return f"{Path(model).name[:_MAX_NAME_LENGTH]}-{bits}bit"


def _block_path(folder: Path, block: int) -> Path:
    return folder / f"block-{block:03}.safetensors"


def _write(path: Path, tensors: Tensors) -> None:
    sweep_drafts(path.parent, r"block-.*", has_lock=True)
    with staged(path) as draft:
        write_tensors(draft, tensors | {_CHECKSUM: _checksum(tensors)}, "mlx")


def _is_intact(path: Path, *, quietly: bool = False) -> bool:
    with quiet(quietly):
        return _read(path) is not None


def _read(path: Path) -> Tensors | None:
    """Returns a block's tensors, or None if its file is missing or damaged."""
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return None
    with suppress(MacftError):
        tensors = read_tensors(path)
        stored_checksum = tensors.pop(_CHECKSUM, None)
        if stored_checksum is not None and np.array_equal(stored_checksum, _checksum(tensors)):
            return tensors
    notice(f"{path} is damaged. Quantizing that block again.")
    return None


def _checksum(tensors: Tensors) -> np.ndarray:
    """Returns the checksum of the tensors' values, as an array of its characters."""
    contents = [np.ascontiguousarray(tensors[name]).view(np.uint8).data for name in sorted(tensors)]
    return np.frombuffer(checksum(*contents).encode(), np.uint8)


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or first_line(error)


@cache
def _warn_once_of_no_cache(folder: Path, cause: str) -> None:
    notice(
        f"Cannot write to {folder} ({cause}), so the model is quantized at each start. MACFT_CACHE names another place."
    )
