"""Reads a unit of weights from disk into a buffer, in the dtypes that the device computes in.

A unit is one layer's matrices or one slice of the LM head. The slices are numbered on from the last layer.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from macft.backends.load_spec import LoadSpec
from macft.models.weights.packed_formats import InFile
from macft.models.weights.quantization import Quantized, Weight
from macft.models.weights.tensor_files import FLOATS, StoredTensor, streaming_reads

ALIGNMENT = 256
"""Each array in a buffer starts at a multiple of this many bytes, so that it can be viewed as any dtype."""
HEAD = "lm_head"
_VALUES_CAST_AT_ONCE = 1 << 22  # Bounds the temporary array for a tensor that is stored in another dtype.


class ExpertStack(NamedTuple):
    """A stack of experts' matrices, (experts, ...), which is read only as far as the router needs it."""

    on_disk: StoredTensor
    in_buffer: np.ndarray


@dataclass
class BufferContents:
    """What has been read into one buffer."""

    memory: np.ndarray
    """The buffer's bytes."""
    weights: dict[str, Weight] = field(default_factory=dict)
    """By module. Their arrays are views of `memory`."""
    expert_stacks: list[ExpertStack] = field(default_factory=list)
    experts_read: set[int] = field(default_factory=set)
    unsent: list[slice] = field(default_factory=list)
    """The byte ranges that have yet to be copied to a device that has memory of its own."""
    used_bytes: int = 0

    def offset(self, array: np.ndarray) -> int | None:
        """Returns the byte at which the array starts in the buffer, or None for an array that did not fit in it."""
        start = array.ctypes.data - self.memory.ctypes.data
        if 0 <= start < self.memory.nbytes:
            return start
        return None

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialized array in the buffer, or outside it if the buffer is full."""
        size = int(np.prod(shape)) * dtype.itemsize
        start = self.used_bytes
        if start + size > self.memory.nbytes:
            return np.empty(shape, dtype)
        self.used_bytes += math.ceil(size / ALIGNMENT) * ALIGNMENT
        return self.memory[start : start + size].view(dtype).reshape(shape)

    def read_rows(self, tensor: StoredTensor, first_row: int, destination: np.ndarray) -> None:
        """Fills `destination` with the tensor's rows from `first_row` on, cast to its dtype."""
        if destination.dtype == tensor.dtype:
            tensor.read_into([(first_row, destination)])
        else:
            rows_at_once = max(1, _VALUES_CAST_AT_ONCE // destination[0].size)
            for start in range(0, len(destination), rows_at_once):
                chunk = destination[start : start + rows_at_once]
                as_stored = np.empty(chunk.shape, tensor.dtype)
                tensor.read_into([(first_row + start, as_stored)])
                np.copyto(chunk, as_stored, casting="unsafe")
        self._mark_unsent(destination)

    def copy_in(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Returns a copy of the array in the buffer, cast to `dtype`."""
        copy = self.allocate(array.shape, dtype)
        np.copyto(copy, array, casting="unsafe")
        self._mark_unsent(copy)
        return copy

    @streaming_reads()
    def read_experts(self, experts: Collection[int]) -> bool:
        """Reads those of the experts that are not in the buffer yet. Returns whether there were any."""
        if not self.expert_stacks:
            return False
        missing = sorted(set(experts) - self.experts_read)
        if not missing:
            return False
        # Consecutive experts lie side by side in the file, and take one read.
        gaps = np.flatnonzero(np.diff(missing) > 1) + 1
        for consecutive in np.split(missing, gaps):
            first = int(consecutive[0])
            for stack in self.expert_stacks:
                self.read_rows(stack.on_disk, first, stack.in_buffer[first : first + len(consecutive)])
        self.experts_read.update(missing)
        return True

    def read_all_experts(self) -> None:
        if self.expert_stacks:
            expert_count = len(self.expert_stacks[0].in_buffer)
            self.read_experts(range(expert_count))

    def _mark_unsent(self, array: np.ndarray) -> None:
        start = self.offset(array)
        if start is not None:
            self.unsent.append(slice(start, start + array.nbytes))


@streaming_reads()
def read_unit(load_spec: LoadSpec, unit: int, memory: np.ndarray, experts: Collection[int] | None) -> BufferContents:
    """Reads a unit into `memory`. Of a mixture of experts, it reads only `experts`, or all if that is None."""
    contents = BufferContents(memory)
    compute_dtype = FLOATS[load_spec.device.dtype]
    for module, source, rows in _weight_sources(load_spec, unit):
        if isinstance(source, InFile):
            weight = _read_weight(contents, source, rows, compute_dtype, defers_experts=experts is not None)
        else:
            weight = _copy_weight(contents, source, compute_dtype)
        contents.weights[module] = weight
    contents.read_experts(experts or ())
    return contents


def _weight_sources(load_spec: LoadSpec, unit: int) -> Iterator[tuple[str, InFile | Weight, range | None]]:
    """Yields each module of a unit, its weight in a file or in memory, and for the LM head the rows to take."""
    weights = load_spec.weights
    model_spec = weights.spec
    if unit < model_spec.num_hidden_layers:
        for module, source in weights.matrices(unit):
            yield module, source, None
    else:
        rows = load_spec.resolved_placement.head_slices[unit - model_spec.num_hidden_layers]
        head = weights.stored[f"{model_spec.lm_head}.weight"]
        yield HEAD, head.in_file or head.read(np.array(rows)), rows


def _read_weight(
    contents: BufferContents, source: InFile, rows: range | None, compute_dtype: np.dtype, *, defers_experts: bool
) -> Weight:
    """Reads a weight straight from its file into the buffer."""
    parts = {}
    for part, tensor in source.parts.items():
        shape = tensor.shape
        first_row = 0
        if rows:
            shape = (len(rows), *tensor.shape[1:])
            first_row = rows.start
        parts[part] = contents.allocate(shape, _dtype_in_buffer(part, tensor.dtype, source.mode, compute_dtype))
        is_expert_stack = len(shape) == 3
        if is_expert_stack and defers_experts:
            contents.expert_stacks.append(ExpertStack(tensor, parts[part]))
        else:
            contents.read_rows(tensor, first_row, parts[part])
    return source.assembled(parts)


def _copy_weight(contents: BufferContents, weight: Weight, compute_dtype: np.dtype) -> Weight:
    """Copies into the buffer a weight that had to be converted after it was read."""
    if not isinstance(weight, Quantized):
        return contents.copy_in(weight, compute_dtype)
    parts = {}
    for part, array in weight.parts.items():
        parts[part] = contents.copy_in(array, _dtype_in_buffer(part, array.dtype, weight.mode, compute_dtype))
    return Quantized(
        words=parts["words"],
        scales=parts["scales"],
        biases=parts.get("biases"),
        bits=weight.bits,
        mode=weight.mode,
        row_scales=parts.get("row_scales"),
    )


def _dtype_in_buffer(part: str, stored_dtype: np.dtype, mode: str, compute_dtype: np.dtype) -> np.dtype:
    """Dense values are cast to the compute dtype, and so are affine scales and biases if that is half precision."""
    if part == "values":
        return compute_dtype
    is_affine_scale = mode == "affine" and part in ("scales", "biases")
    if is_affine_scale and compute_dtype != np.float32:
        return compute_dtype
    return stored_dtype
