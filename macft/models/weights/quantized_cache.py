"""Quantized blocks on disk, so that a large model is quantized once.

Each block is one file that appears whole, under a lock. A killed run leaves the finished blocks for the next,
and two runs at once share the work.
"""

import glob
import os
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

FROM_PARAMETERS = 100_000_000  # A smaller model quantizes in about a second.
_CHECKSUM = "checksum"


def root() -> Path:
    return cache_folder() / "quantized"


def label(model: str, bits: int | None) -> str:
    return f"{Path(model).name[:50]}-{bits}bit"


def missing(model: str, bits: int, blocks: range) -> list[int]:
    """Those that a run would write, judging by the model's name."""
    nearest = next(filter(os.path.exists, (root().absolute(), *root().absolute().parents)))
    folders = list(root().glob(f"{glob.escape(label(model, bits))}-*"))
    is_writable = os.access(nearest, os.W_OK)
    return [block for block in blocks if is_writable and not any(_path(folder, block).exists() for folder in folders)]


def fetch(folder: Path, block: int, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    path = _path(folder, block)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock"))
        except OSError as error:  # What is there can still be read, since each file appeared whole.
            return _read(path) or _uncached(compute(), error)
        if tensors := _read(path):
            return tensors
        if block == 0:
            say(f"Quantizing the model, once, into {folder}")
        tensors = compute()
        try:
            _write(path, tensors)
        except (MacftError, OSError) as error:
            return _uncached(tensors, error.__cause__ or error)
        return tensors


def ensure(folder: Path, block: int, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, StoredTensor]:
    """The block's tensors in their file, once that is there and whole."""
    path = _path(folder, block)
    if not _is_whole(path):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                if not (path.is_file() and _is_whole(path, quietly=True)):
                    _write(path, compute())
        except DiskError:
            raise
        except (MacftError, OSError) as error:
            raise MacftError(
                f"Cannot write the quantized weights to {folder} ({_cause(error.__cause__ or error)}), and they are to "
                "be read from there. Make room, or name another place with MACFT_CACHE. Finished blocks are kept."
            ) from error
    return list_tensors(path)


def _path(folder: Path, block: int) -> Path:
    return folder / f"block-{block:03}.safetensors"


def _write(path: Path, tensors: dict[str, np.ndarray]) -> None:
    sweep_drafts(path.parent, r"block-.*", has_lock=True)
    with staged(path) as draft:
        write_tensors(draft, tensors | {_CHECKSUM: _checksum(tensors)}, "mlx")


def _is_whole(path: Path, *, quietly: bool = False) -> bool:
    with quiet(quietly):
        return _read(path) is not None


def _read(path: Path) -> dict[str, np.ndarray] | None:
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        return None
    with suppress(MacftError):
        tensors = read_tensors(path)
        if np.array_equal(tensors.pop(_CHECKSUM, []), _checksum(tensors)):
            return tensors
    notice(f"{path} is damaged. Quantizing that block again.")
    return None


def _checksum(tensors: dict[str, np.ndarray]) -> np.ndarray:
    values = (np.ascontiguousarray(tensors[name]).view(np.uint8).data for name in sorted(tensors))
    return np.frombuffer(checksum(*values).encode(), np.uint8)


def _uncached(tensors: dict[str, np.ndarray], error: BaseException) -> dict[str, np.ndarray]:
    _say_once(root(), _cause(error))
    return tensors


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or first_line(error)


@cache
def _say_once(folder: Path, cause: str) -> None:
    notice(
        f"Cannot write to {folder} ({cause}), so the model is quantized at each start. MACFT_CACHE names another place."
    )
