"""Reading a block's matrices, or a slice of the head, into a buffer, in the types that the device computes in."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from macft.backends.model_runner import LoadSpec
from macft.models.weights.packed_formats import InFile
from macft.models.weights.quantization import Quantized, Weight
from macft.models.weights.tensor_files import FLOATS, StoredTensor, streaming_reads

ALIGNMENT = 256
HEAD = "lm_head"


@dataclass
class Contents:
    """What a buffer holds."""

    memory: np.ndarray
    weights: dict[str, Weight] = field(default_factory=dict)
    """By module. Their arrays lie in `memory`."""
    stacks: list[tuple[StoredTensor, np.ndarray]] = field(default_factory=list)
    """The stacks of experts that are read one expert at a time."""
    experts: set[int] = field(default_factory=set)
    """Those of them that have been."""
    unsent: list[slice] = field(default_factory=list)
    """The bytes that a device with memory of its own has yet to be given."""
    used: int = 0

    def offset(self, array: np.ndarray) -> int | None:
        """None for an array that found no room in the buffer."""
        start = array.ctypes.data - self.memory.ctypes.data
        return start if 0 <= start < self.memory.nbytes else None

    def claim(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        if self.used + size > self.memory.nbytes:
            return np.empty(shape, dtype)
        start, self.used = self.used, self.used + -(-size // ALIGNMENT) * ALIGNMENT
        return self.memory[start : start + size].view(dtype).reshape(shape)

    def fill(self, tensor: StoredTensor, row: int, values: np.ndarray) -> None:
        if values.dtype == tensor.dtype:
            tensor.read_into([(row, values)])
        else:
            height = max(1, (1 << 22) // values[0].size)
            for start in range(0, len(values), height):
                stored = np.empty(values[start : start + height].shape, tensor.dtype)
                tensor.read_into([(row + start, stored)])
                np.copyto(values[start : start + height], stored, casting="unsafe")
        self.written(values)

    def written(self, values: np.ndarray) -> None:
        if (start := self.offset(values)) is not None:
            self.unsent.append(slice(start, start + values.nbytes))

    @streaming_reads()
    def add_experts(self, wanted: Collection[int]) -> bool:
        """Whether any had to be read."""
        missing = sorted(set(wanted) - self.experts) if self.stacks else []
        for run in np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1) if missing else ():
            for tensor, values in self.stacks:
                self.fill(tensor, int(run[0]), values[run[0] : run[-1] + 1])
        self.experts.update(missing)
        return bool(missing)


@streaming_reads()
def read_unit(load_spec: LoadSpec, unit: int, memory: np.ndarray, experts: Collection[int] | None) -> Contents:
    """A unit is a block, or past the last block a slice of the head. Given `experts`, no others are read yet."""
    contents, dtype = Contents(memory), FLOATS[load_spec.device.dtype]

    def held_as(part: str, stored: np.dtype, mode: str) -> np.dtype:
        is_affine = mode == "affine" and part in ("scales", "biases")
        return dtype if part == "values" or (is_affine and dtype != np.float32) else stored

    for module, source, rows in _sources(load_spec, unit):
        if isinstance(source, InFile):
            parts = {}
            for part, tensor in source.parts.items():
                shape = (len(rows), *tensor.shape[1:]) if rows else tensor.shape
                parts[part] = contents.claim(shape, held_as(part, tensor.dtype, source.mode))
                if experts is not None and len(shape) == 3:
                    contents.stacks.append((tensor, parts[part]))
                else:
                    contents.fill(tensor, rows.start if rows else 0, parts[part])
            contents.weights[module] = source.assembled(parts)
            continue
        given, mode = (source.parts, source.mode) if isinstance(source, Quantized) else ({"values": source}, "")
        copies = {part: contents.claim(a.shape, held_as(part, a.dtype, mode)) for part, a in given.items()}
        for part, values in copies.items():
            np.copyto(values, given[part], casting="unsafe")
            contents.written(values)
        contents.weights[module] = replace(source, **copies) if isinstance(source, Quantized) else copies["values"]  # type: ignore[arg-type]
    contents.add_experts(experts or ())
    return contents


def _sources(load_spec: LoadSpec, unit: int) -> Iterator[tuple[str, InFile | Weight, range | None]]:
    weights, architecture = load_spec.weights, load_spec.weights.architecture
    if unit < architecture.num_layers:
        yield from ((module, source, None) for module, source in weights.matrices(unit))
        return
    rows, head = (
        load_spec.placed.head_slices[unit - architecture.num_layers],
        weights.stored[f"{architecture.lm_head}.weight"],
    )
    yield HEAD, head.in_file or head.read(np.array(rows)), rows
