"""safetensors files, read one tensor at a time so that a large model is never whole in memory."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from macft.cache import of_file
from macft.checksums import file_checksum
from macft.errors import MacftError, first_line
from macft.files import bypass_mac_file_cache, write_json
from macft.models.weights.shards import INDEX

FLOATS: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "bfloat16", "F64": "<f8", "U32": "<u4", "U8": "u1", "BOOL": "?"}
_DTYPES |= {"I32": "<i4", "I64": "<i8", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "u1"}
_SHARD_BYTES = 1 << 30
_is_streaming = ContextVar("is_streaming", default=False)


class DiskError(MacftError):
    """A file that could be read a moment ago cannot be now, or is no longer the same."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot go on reading {path}: {cause}. Check the disk, and give the same command again.")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    framework: str | None = None
    """The one that its file says it was written by."""
    stamp: tuple[int, ...] | None = None
    """Of its file, when it was listed."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        # Read, not mapped: mapped pages would count as resident for as long as the file is open.
        self.read_into([(0, result := np.empty(self.shape, self.dtype))])
        return result

    def rows(self, indices: np.ndarray) -> np.ndarray:
        result = np.empty((len(indices), *self.shape[1:]), self.dtype)
        self.read_into((row, result[place : place + 1]) for place, row in enumerate(indices.tolist()))
        return result

    def head(self, count: int) -> np.ndarray:
        self.read_into([(0, result := np.empty(min(count, math.prod(self.shape)), self.dtype))])
        return result

    def read_into(self, pieces: Iterable[tuple[int, np.ndarray]]) -> None:
        """Fills each array, from the given row on."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                if _is_streaming.get():
                    bypass_mac_file_cache(file.fileno())
                for row, values in pieces:
                    file.seek(self.offset + row * row_bytes)
                    if not fill_from(file, values.reshape(-1).view(np.uint8).data):
                        raise DiskError(self.path, "it ends sooner than it did")
                if self.stamp not in (None, _stamp(os.fstat(file.fileno()))):
                    raise DiskError(self.path, "it has changed since it was opened")
        except OSError as error:
            raise DiskError(self.path, error.strerror or first_line(error)) from error


@contextmanager
def streaming_reads() -> Iterator[None]:
    """For weights that do not fit in memory. Cached, they would push out the user's programs, and never be hit."""
    token = _is_streaming.set(True)
    try:
        yield
    finally:
        _is_streaming.reset(token)


def fill_from(file: io.RawIOBase, room: memoryview) -> bool:
    """False if the file ends first."""
    while room.nbytes and (count := file.readinto(room)):
        room = room[count:]
    return not room.nbytes


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Without the time of change, which a backup or an indexer moves by setting an attribute."""
    return status.st_size, status.st_mtime_ns, status.st_ino


@dataclass(frozen=True)
class HeldTensor:
    """In the place of a `StoredTensor`, for values that come from elsewhere."""

    shape: tuple[int, ...]
    rows: Callable[[Any], np.ndarray]
    """The given rows, or with None all of them."""
    framework = None

    def read(self) -> np.ndarray:
        return self.rows(None)


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy") as file:
            framework, slices = (file.metadata() or {}).get("format"), map(file.get_slice, file.offset_keys())
            listed = {name: (one.get_dtype(), one.get_shape()) for name, one in zip(file.offset_keys(), slices)}
        status = path.stat()
    except (SafetensorError, OSError) as error:
        raise MacftError(f"{path} is damaged or incomplete: {first_line(error)}") from error
    tensors, end = {}, status.st_size
    for name, (code, shape) in reversed(listed.items()):  # The format leaves no gaps, and nothing after the last.
        dtype = dtype_named(code, name, path)
        end -= math.prod(shape) * dtype.itemsize
        tensors[name] = StoredTensor(path, end, dtype, tuple(shape), framework, _stamp(status))
    return dict(reversed(tensors.items()))


def dtype_named(code: str, tensor: str, path: Path) -> np.dtype:
    if code not in _DTYPES:
        raise MacftError(f"{path} stores {tensor} as {code}, which is not supported.")
    return np.dtype(_DTYPES[code])


def tensor_checksums(path: Path) -> dict[str, str]:
    """Of each tensor's values."""

    def find() -> dict[str, str]:
        return {name: file_checksum(path, tensor.offset, tensor.nbytes) for name, tensor in list_tensors(path).items()}

    return of_file("checksums", path, find)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    return {name: tensor.read() for name, tensor in list_tensors(path).items()}


def write_tensors(path: Path, tensors: dict[str, np.ndarray], framework: str = "pt") -> None:
    try:
        save_file({name: np.ascontiguousarray(value) for name, value in tensors.items()}, path, {"format": framework})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], framework: str) -> None:
    """Writes a model as it streams in, holding one shard at a time."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_tensors(folder / f"{len(shards)}.safetensors", held, framework)
        shards.append(list(held))
        held.clear()

    for name, value in tensors:
        if held and sum(item.nbytes for item in held.values()) + value.nbytes > _SHARD_BYTES:
            flush()
        held[name] = value
        total += value.nbytes
    flush()

    count = len(shards)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors" for i in range(count)]
    for index, name in enumerate(names):
        (folder / f"{index}.safetensors").rename(folder / name)
    if count > 1:
        homes = {tensor: name for name, shard in zip(names, shards) for tensor in shard}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
