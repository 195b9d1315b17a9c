"""Reading and writing safetensors files one tensor at a time, so that a large model is never in memory at once."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from macft.cache import cached_for_file
from macft.checksums import file_checksum
from macft.errors import MacftError, first_line
from macft.files import bypass_mac_file_cache, write_json
from macft.models.weights.dtypes import ByTypeName, numpy_dtype
from macft.models.weights.shards import INDEX_FILE, SINGLE_FILE

FLOATS = ByTypeName(numpy_dtype, {name: name for name in ("float32", "float16", "bfloat16")})
"""The float types in which a model can be computed or exported, by name."""

# NumPy's name for each of safetensors' types that macft reads.
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "u1",
    "I64": "<i8",
    "I32": "<i4",
    "U32": "<u4",
    "U8": "u1",
    "BOOL": "?",
}
_SHARD_BYTES = 1 << 30  # An export holds one shard in memory at a time.
_MIN_BYTES_FOR_A_THREAD = 1 << 19
_MAX_READING_THREADS = 4
_is_streaming = ContextVar("is_streaming", default=False)


class DiskError(MacftError):
    """A file that could be read a moment ago cannot be now, or has changed."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot go on reading {path}: {cause}. Check the disk, and give the same command again.")


class FileStamp(NamedTuple):
    """What shows that a file has changed. It has no ctime, which a backup or an indexer moves with an attribute."""

    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in a file. It is read, not mapped: mapped pages count as resident while the file is open."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    framework: str | None = None
    """The framework that wrote the file, by the file's own metadata."""
    stamp: FileStamp | None = None
    """The file's stamp at the time that its tensors were listed."""
    is_on_hub: bool = False
    """Whether only its header has been fetched, so that it cannot be read."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        num_threads = min(self.nbytes // _MIN_BYTES_FOR_A_THREAD, _MAX_READING_THREADS, os.cpu_count() or 1)
        if num_threads < 2 or _is_streaming.get():
            self.read_into([(0, values)])
            return values
        # One core can neither keep an SSD busy, nor fault in new pages as fast as the file cache could fill them.
        rows_for_a_thread = math.ceil(len(values) / num_threads)
        starts = range(0, len(values), rows_for_a_thread)
        pieces = [[(start, values[start : start + rows_for_a_thread])] for start in starts]
        with ThreadPoolExecutor(num_threads) as pool:
            list(pool.map(self.read_into, pieces))  # Taking the results raises any thread's error.
        return values

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Reads only these entries along the first axis."""
        values = np.empty((len(indices), *self.shape[1:]), self.dtype)
        self.read_into((row, values[position : position + 1]) for position, row in enumerate(indices.tolist()))
        return values

    def first_values(self, count: int) -> np.ndarray:
        """Reads at most `count` values from the start, as a flat array."""
        values = np.empty(min(count, math.prod(self.shape)), self.dtype)
        self.read_into([(0, values)])
        return values

    def read_into(self, pieces: Iterable[tuple[int, np.ndarray]]) -> None:
        """For each (row, array), fill the array with the tensor's values from that row on."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                if _is_streaming.get():
                    bypass_mac_file_cache(file.fileno())
                for row, values in pieces:
                    file.seek(self.offset + row * row_bytes)
                    if not fill_from(file, values.reshape(-1).view(np.uint8).data):
                        raise DiskError(self.path, "it ends sooner than it did")
                if self.stamp and self.stamp != FileStamp.of(os.fstat(file.fileno())):
                    raise DiskError(self.path, "it has changed since it was opened")
        except OSError as error:
            raise DiskError(self.path, error.strerror or first_line(error)) from error


@dataclass(frozen=True)
class ComputedTensor:
    """Stands in for a `StoredTensor` whose values come from a function, and not from a safetensors file."""

    shape: tuple[int, ...]
    rows: Callable[[np.ndarray | None], np.ndarray]
    """Gives these entries along the first axis, or with None all of them."""
    framework = None
    is_on_hub = False

    def read(self) -> np.ndarray:
        return self.rows(None)


TensorSource = StoredTensor | ComputedTensor


@contextmanager
def streaming_reads() -> Iterator[None]:
    """Keeps reads out of macOS's file cache, for weights that do not fit in memory.

    In the cache, they would push out the user's programs, and never be hit.
    """
    token = _is_streaming.set(True)
    try:
        yield
    finally:
        _is_streaming.reset(token)


def fill_from(file: io.RawIOBase, buffer: memoryview) -> bool:
    """Fills the buffer from the file, in as many reads as that takes. Return False if the file ends first."""
    while buffer.nbytes:
        count = file.readinto(buffer)
        if not count:
            return False
        buffer = buffer[count:]
    return True


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors, in the order in which it holds them, from its header alone."""
    headers = {}
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            for name in file.offset_keys():
                tensor = file.get_slice(name)
                headers[name] = (tensor.get_dtype(), tuple(tensor.get_shape()))
        stamp = FileStamp.of(path.stat())
    except (SafetensorError, OSError) as error:
        raise MacftError(f"{path} is damaged or incomplete: {first_line(error)}") from error

    # The library gives no offsets. The format leaves no gaps and nothing after the last tensor, so they follow from
    # the sizes, counted from the end.
    tensors = {}
    offset = stamp.size
    for name, (dtype_code, shape) in reversed(headers.items()):
        dtype = dtype_named(dtype_code, name, path)
        offset -= math.prod(shape) * dtype.itemsize
        tensors[name] = StoredTensor(path, offset, dtype, shape, metadata.get("format"), stamp)
    return dict(reversed(tensors.items()))


def dtype_named(code: str, tensor_name: str, path: Path) -> np.dtype:
    """Returns NumPy's type for one of safetensors' codes, or refuses the tensor."""
    if code not in _DTYPES:
        raise MacftError(f"{path} stores {tensor_name} as {code}, which is not supported.")
    return numpy_dtype(_DTYPES[code])


def tensor_checksums(path: Path) -> dict[str, str]:
    """Returns the checksum of each tensor's values. They are cached for as long as the file is unchanged."""

    def compute() -> dict[str, str]:
        return {name: file_checksum(path, tensor.offset, tensor.nbytes) for name, tensor in list_tensors(path).items()}

    return cached_for_file("checksums", path, compute)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    return {name: tensor.read() for name, tensor in list_tensors(path).items()}


def write_tensors(path: Path, tensors: dict[str, np.ndarray], framework: str = "pt") -> None:
    """Writes one safetensors file. `framework` is the `format` in its metadata: `pt` or `mlx`."""
    # np.ascontiguousarray would give a scalar an axis, and then no library would load it.
    contiguous = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    try:
        save_file(contiguous, path, {"format": framework})
    except SafetensorError as error:
        raise OSError(first_line(error)) from error


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], framework: str) -> None:
    """Writes a model as its tensors arrive, holding one shard at a time."""
    # The shards' final names include their count, which is known only at the end.
    names_by_draft: dict[Path, list[str]] = {}
    shard: dict[str, np.ndarray] = {}

    def write_shard() -> None:
        draft = folder / f"{len(names_by_draft)}.safetensors"
        write_tensors(draft, shard, framework)
        names_by_draft[draft] = list(shard)
        shard.clear()

    total_bytes = 0
    for name, values in tensors:
        shard_bytes = sum(tensor.nbytes for tensor in shard.values())
        if shard and shard_bytes + values.nbytes > _SHARD_BYTES:
            write_shard()
        shard[name] = values
        total_bytes += values.nbytes
    write_shard()

    num_shards = len(names_by_draft)
    if num_shards == 1:
        (draft,) = names_by_draft
        draft.rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, (draft, tensor_names) in enumerate(names_by_draft.items(), start=1):
        file_name = f"model-{number:05}-of-{num_shards:05}.safetensors"
        draft.rename(folder / file_name)
        weight_map |= dict.fromkeys(tensor_names, file_name)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
