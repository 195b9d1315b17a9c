"""Keeps what a teacher has computed, in parts that are each named by a hash of all that they depend on.

So a part can serve only the teacher and the tokens that it was computed for, and any folder may be searched for it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.process_group import ProcessGroup, all_gather, broadcast
from macft.checksums import checksum
from macft.data.examples import Examples
from macft.data.teacher_logits import Part, read_part
from macft.errors import MacftError
from macft.models.weights.tensor_files import list_tensors, write_tensors

# The first part is small, so that a short pass can be resumed too. Each is twice the one before, up to a size at which
# a teacher that streams from disk spends most of its time computing.
FIRST_PART_TOKENS = 1 << 11
MAX_PART_TOKENS = 1 << 16
_CHECKSUM = "checksum"


def in_parts(indices: np.ndarray, token_counts: np.ndarray) -> list[np.ndarray]:
    """Cuts examples into parts, the same way on any machine. Both arrays are (examples,)."""
    ends = np.cumsum(token_counts)
    parts = []
    start = 0
    size = FIRST_PART_TOKENS
    while start < len(indices):
        tokens_before = ends[start] - token_counts[start]
        stop = max(start + 1, int(np.searchsorted(ends, tokens_before + size, "right")))
        parts.append(indices[start:stop])
        start = stop
        size = min(2 * size, MAX_PART_TOKENS)
    return parts


def part_name(kind: str, settings: object, examples: Examples, indices: np.ndarray) -> str:
    """Returns the file name of the part that holds this kind of result, under these settings, for these examples."""
    pieces = [repr(settings).encode(), np.array(examples.token_counts(indices.tolist()), np.int64).tobytes()]
    for index in indices.tolist():
        (span,) = examples.spans(index)
        pieces += [examples.tokens[span].tobytes(), examples.loss_mask[span].tobytes()]
    return f"{kind}-{checksum(*pieces)}.safetensors"


def write_part(path: Path, name: str, arrays: Tensors) -> None:
    """Writes the part of this name, with a checksum. `path` may be a draft."""
    write_tensors(path, arrays | {_CHECKSUM: _checksum_of(name, arrays)})


def open_part(path: Path) -> Part | None:
    """Returns a file's arrays, which stay on disk, or None if it is missing or damaged."""
    if not path.is_file():
        return None
    try:
        part = list_tensors(path)
        stored_checksum = part.pop(_CHECKSUM, None)
        if stored_checksum and np.array_equal(stored_checksum.read(), _checksum_of(path.name, read_part(part))):
            return part
    except MacftError:
        pass  # It is computed again.
    return None


def _checksum_of(name: str, arrays: Tensors) -> np.ndarray:
    values = [arrays[key].tobytes() for key in sorted(arrays)]
    return np.frombuffer(checksum(name.encode(), *values).encode(), np.uint8)


class PartStore:
    """Finds parts in some folders. This class keeps new parts in memory, and its subclasses on disk."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def find(self, name: str) -> Part | None:
        """Returns the part of this name from the first folder that has it whole."""
        for folder in self._folders:
            part = open_part(folder / name)
            if part:
                return part
        return None

    def add(self, name: str, arrays: Tensors) -> Part:
        """Keeps a new part, and returns it."""
        return arrays


def find_or_compute(store: PartStore, name: str, compute: Callable[[], Tensors], group: ProcessGroup) -> Part:
    """Gives every rank the part that rank 0 has. If that has none, all ranks call `compute`, and rank 0 stores it.

    Ranks that share a disk read rank 0's file. Any other is sent the arrays, and keeps them in its own store.
    """
    part = store.find(name) if group.rank == 0 else None
    if not broadcast(group, part is not None):
        arrays = compute()
        if group.rank == 0:
            part = store.add(name, arrays)

    # The others wait here until the file is written.
    layout = broadcast(group, {key: (values.shape, values.dtype.name) for key, values in (part or {}).items()})
    if group.rank > 0:
        part = store.find(name)
    if all_gather(group, part is None).any():
        arrays = {key: np.zeros(shape, dtype) for key, (shape, dtype) in layout.items()}
        if part and group.rank == 0:
            arrays = read_part(part)
        arrays = {key: group.all_reduce(arrays[key]) for key in layout}
        part = part or store.add(name, arrays)
    assert part
    return part
