"""Where each block's matrices are: in memory, on disk until the block runs, or on another rank."""

import math
from dataclasses import dataclass

from macft.backends.devices import Device
from macft.models.architecture import Architecture
from macft.models.weights.quantization import GROUP_SIZE

HEAD_SLICE_VALUES = 1 << 24
_SLICES_IN_A_LARGE_HEAD = 8


@dataclass(frozen=True)
class Placement:
    layers: range
    """The blocks that this rank computes."""
    is_last: bool
    streamed: tuple[int, ...] = ()
    head_slices: tuple[range, ...] = ()
    """Of the vocabulary, where the output head is not multiplied as a whole."""
    buffers: int = 2

    @property
    def is_whole(self) -> bool:
        """Whether the whole model is in this process's memory."""
        return not self.streamed and self.is_last and not self.layers.start

    @property
    def streams_head(self) -> bool:
        return bool(self.streamed and self.head_slices)

    def holds(self, index: int) -> bool:
        return index in self.layers and index not in self.streamed


def place(architecture: Architecture, device: Device, stream: int = 0, layers: range | None = None) -> Placement:
    """The streamed blocks are spread evenly, so that the resident ones give their reads time."""
    own, size = layers or range(architecture.num_layers), architecture.vocab_size
    count, is_last = min(stream, len(own)), own.stop == architecture.num_layers
    streamed = tuple(own[(2 * number + 1) * len(own) // (2 * count)] for number in range(count))
    # A CPU slices a resident head too, so that there streaming changes no bit.
    is_large = size * architecture.hidden_size > _SLICES_IN_A_LARGE_HEAD * HEAD_SLICE_VALUES
    is_sliced = is_large and is_last and (streamed or device.kind == "cpu")
    slices = in_slices(size, max(1, HEAD_SLICE_VALUES // architecture.hidden_size)) if is_sliced else ()
    return Placement(own, is_last, streamed, slices)


def in_slices(size: int, height: int) -> tuple[range, ...]:
    return tuple(range(start, min(start + height, size)) for start in range(0, size, height))


def matrix_bytes(architecture: Architecture, index: int, bits: int | None, device: Device) -> int:
    """What a device holds of one block's matrices."""
    sizes, width = architecture.blocks[index].matrix_sizes, 4 if device.dtype == "float32" else 2
    scale_width = 4 if width == 4 and architecture.stored_dtype == "float32" else 2
    is_quantized = bits and not architecture.stored_bits
    each = bits / 8 + 2 * scale_width / GROUP_SIZE if bits and is_quantized else width
    return sizes.packed_bytes + sizes.odd * width + int(sizes.quantizable * each)


def buffer_bytes(
    architecture: Architecture, placement: Placement, bits: int | None, device: Device, has_lm_head: bool
) -> int:
    """Of each buffer that streamed blocks, and slices of the head, are read into."""
    sizes = [matrix_bytes(architecture, index, bits, device) for index in placement.streamed]
    sizes += [head_slice_bytes(architecture, placement, device)] if has_lm_head and placement.streams_head else []
    return max(sizes, default=0)


def head_bytes(architecture: Architecture, device: Device, *, stays_packed: bool = True) -> int:
    dense = architecture.vocab_size * architecture.hidden_size * (4 if device.dtype == "float32" else 2)
    return (architecture.weight_sizes.packed_head_bytes if stays_packed else None) or dense


def head_slice_bytes(architecture: Architecture, placement: Placement, device: Device) -> int:
    rows = max(map(len, placement.head_slices), default=0)
    return math.ceil(head_bytes(architecture, device) * rows / architecture.vocab_size)
