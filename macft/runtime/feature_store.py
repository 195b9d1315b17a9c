"""Keeps a frozen tower's features in macft's cache, so that an image is encoded once and not in each epoch or run.

Each tower has a folder, and each image a file in that. When the folders together outgrow the size limit, the files
that were used longest ago are removed, but never those of a run that is going on.
"""

import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from macft.cache import cache_folder
from macft.checksums import checksum
from macft.data.images.record import ImageRecord
from macft.errors import MacftError, first_line
from macft.files import GIB, require_space
from macft.notices import notice

LIMIT_VARIABLE = "MACFT_IMAGE_CACHE_GIB"
_DEFAULT_LIMIT_GIB = 20
_CHECKSUM_BYTES = 32
_FOLDER = re.compile(r"[0-9a-f]{32}")
_FEATURES_OR_DRAFT = re.compile(r"[0-9a-f]{64}\.(features|partial-\d+)")
_IN_USE = re.compile(r"in-use-by-(?P<pid>\d{1,9})")


def root() -> Path:
    """Returns the folder that holds the features of all towers."""
    return cache_folder() / "image-features"


def size_limit() -> int:
    """Returns the bytes that the cache may keep between runs."""
    setting = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", setting.strip()):
        raise MacftError(f"{LIMIT_VARIABLE} must be a number of GiB, such as {_DEFAULT_LIMIT_GIB}, and not {setting}.")
    return int(float(setting) * GIB)


class FeatureStore:
    """The stored features of one tower, in one precision on one kind of device.

    A file has the values and then their checksum, so one that a power cut has damaged is only encoded again. The
    system's file cache holds the files in memory for as long as there is room.
    """

    def __init__(self, key: str, token_shape: tuple[int, ...], dtype: np.dtype) -> None:
        """`key` is a checksum of all that the features depend on, apart from the image."""
        self._folder = root() / key
        self._token_shape = token_shape
        self._dtype = dtype
        self._cleanup = ExitStack()
        self._is_reserved = False
        self._has_grown = False

    def read(self, image: ImageRecord) -> np.ndarray | None:
        """Returns the image's features, (tokens, *token_shape), or None if they are missing or damaged."""
        try:
            contents = memoryview(self._path(image).read_bytes())
        except OSError:
            return None
        values = contents[:-_CHECKSUM_BYTES]
        if len(values) != self.size(image) or contents[-_CHECKSUM_BYTES:] != _checksum(image, values):
            return None
        return np.frombuffer(values, self._dtype).reshape(-1, *self._token_shape)

    def write(self, image: ImageRecord, features: np.ndarray) -> None:
        """Stores the features of an image that `reserve` has returned."""
        values = features.astype(self._dtype, copy=False).tobytes()
        path = self._path(image)
        draft = path.with_suffix(f".partial-{os.getpid()}")
        self._has_grown = True
        try:
            draft.write_bytes(values + _checksum(image, values))
            draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise MacftError(
                f"Cannot write the images' features to {self._folder} ({error.strerror or first_line(error)}). Free "
                "some disk space, or name another folder with MACFT_CACHE. Those that are written are kept."
            ) from error

    def size(self, image: ImageRecord) -> int:
        return image.token_count * math.prod(self._token_shape) * self._dtype.itemsize

    def reserve(self, images: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Keeps these images' features until `close`. Returns those that have none yet, and makes room for them."""
        limit = size_limit()
        if not self._is_reserved:
            self._mark_in_use()
        missing = []
        for image in images:
            if self.read(image) is None:
                missing.append(image)
            else:
                with suppress(OSError):
                    os.utime(self._path(image))
        if missing:
            needed = sum(map(self.size, missing))
            _trim(limit - needed, spared={self._path(image) for image in images})
            require_space([(self._folder, needed, "the images' features")])
        return missing

    def close(self) -> None:
        """Brings the cache back within its limit. A run may need more than that while it lasts."""
        self._cleanup.close()
        self._is_reserved = False
        if self._has_grown:
            self._has_grown = False
            _trim(size_limit(), spared=set())

    def _mark_in_use(self) -> None:
        """Tells other processes to leave the folder alone. If it cannot be written, a temporary one takes its place."""
        self._is_reserved = True
        marker = self._folder / f"in-use-by-{os.getpid()}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            notice(
                f"Cannot write to {root()} ({error.strerror or first_line(error)}), so the images are encoded at each "
                "start. MACFT_CACHE names another place."
            )
            self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="macft-features-")))
            return
        self._cleanup.callback(marker.unlink, missing_ok=True)

    def _path(self, image: ImageRecord) -> Path:
        return self._folder / f"{image.digest}.features"


def _checksum(image: ImageRecord, values: bytes | memoryview) -> bytes:
    return checksum(image.digest.encode(), values).encode()


class _StoredFile(NamedTuple):
    last_used: int
    size: int
    path: Path
    is_in_use: bool


def unused_features() -> dict[Path, set[str]]:
    """Returns the names of the files in each tower's folder, unless a run that is going on has reserved it."""
    names_by_folder: dict[Path, set[str]] = {}
    for file in _stored_files():
        if not file.is_in_use:
            names_by_folder.setdefault(file.path.parent, set()).add(file.path.name)
    return names_by_folder


def _trim(limit: int, spared: set[Path]) -> None:
    """Removes the files that were used longest ago, until the rest take at most `limit` bytes."""
    files = sorted(_stored_files())
    total = sum(file.size for file in files)
    for file in files:
        if total <= limit:
            return
        if not file.is_in_use and file.path not in spared:
            with suppress(OSError):
                file.path.unlink()
                total -= file.size


def _stored_files() -> Iterator[_StoredFile]:
    """Yields the files that have a store's names, and no others. Another process may remove any of them meanwhile."""
    for folder in root().glob("*"):
        if not _FOLDER.fullmatch(folder.name) or folder.is_symlink():
            continue
        is_in_use = _is_used_by_another_process(folder)
        for path in folder.glob("*"):
            if _FEATURES_OR_DRAFT.fullmatch(path.name):
                with suppress(OSError):
                    status = path.stat()
                    yield _StoredFile(status.st_mtime_ns, status.st_size, path, is_in_use)


def _is_used_by_another_process(folder: Path) -> bool:
    markers = [_IN_USE.fullmatch(path.name) for path in folder.glob("in-use-by-*")]
    pids = {int(marker["pid"]) for marker in markers if marker}
    return any(map(psutil.pid_exists, pids - {os.getpid()}))
