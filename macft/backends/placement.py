"""Where each block's matrices are: in memory, on disk until the block runs, or on another rank."""

import math
from dataclasses import dataclass

from macft.backends.devices import Device
from macft.models.spec import ModelSpec
from macft.models.weights.quantization import GROUP_SIZE

HEAD_SLICE_VALUES = 1 << 24
"""The most parameters in one slice of a sliced lm_head."""
_SLICES_IN_A_LARGE_HEAD = 8


@dataclass(frozen=True)
class Placement:
    layers: range
    """The blocks that this rank computes."""
    is_last: bool
    """Whether this rank has the last block, and so the final norm and the head."""
    streamed: tuple[int, ...] = ()
    """The blocks whose matrices are read from disk in each pass."""
    head_slices: tuple[range, ...] = ()
    """Ranges of the vocabulary, if the lm_head is multiplied in slices."""
    buffers: int = 2
    """How many buffers streamed blocks are read into. With two, one is filled while the other is in use."""

    @property
    def is_fully_resident(self) -> bool:
        """Whether the whole model is in this process's memory."""
        return not self.streamed and self.is_last and self.layers.start == 0

    @property
    def streams_head(self) -> bool:
        return bool(self.streamed and self.head_slices)

    def is_resident(self, layer: int) -> bool:
        return layer in self.layers and layer not in self.streamed


def place(spec: ModelSpec, device: Device, stream: int = 0, layers: range | None = None) -> Placement:
    """Places this rank's `layers`, by default all, with `stream` of them read from disk."""
    layers = layers or range(spec.num_hidden_layers)
    is_last = layers.stop == spec.num_hidden_layers

    # The streamed blocks are spread evenly, so that the resident ones between them give each read time to finish.
    count = min(stream, len(layers))
    midpoints = [(2 * number + 1) * len(layers) // (2 * count) for number in range(count)]
    streamed = tuple(layers[midpoint] for midpoint in midpoints)

    head_slices: tuple[range, ...] = ()
    head_parameters = spec.vocab_size * spec.hidden_size
    has_large_head = is_last and head_parameters > _SLICES_IN_A_LARGE_HEAD * HEAD_SLICE_VALUES
    # A CPU slices a resident head too, so that there a streamed run equals a resident one bit for bit.
    if has_large_head and (streamed or device.kind == "cpu"):
        rows_per_slice = max(1, HEAD_SLICE_VALUES // spec.hidden_size)
        head_slices = in_slices(spec.vocab_size, rows_per_slice)
    return Placement(layers, is_last, streamed, head_slices)


def in_slices(size: int, rows_per_slice: int) -> tuple[range, ...]:
    return tuple(range(start, min(start + rows_per_slice, size)) for start in range(0, size, rows_per_slice))


def matrix_bytes(spec: ModelSpec, layer: int, bits: int | None, device: Device) -> int:
    """Returns the size on the device of one block's matrices, with those that can be quantized at `bits`."""
    sizes = spec.blocks[layer].matrix_sizes
    bytes_per_weight: float = device.weight_bytes
    if bits and not spec.stored_bits:
        has_float32_scales = device.dtype == "float32" and spec.stored_dtype == "float32"
        scale_bytes = 4 if has_float32_scales else 2
        # Each group of weights has a scale and a bias.
        bytes_per_weight = bits / 8 + 2 * scale_bytes / GROUP_SIZE
    return sizes.packed_bytes + sizes.unquantizable * device.weight_bytes + int(sizes.quantizable * bytes_per_weight)


def buffer_bytes(spec: ModelSpec, placement: Placement, bits: int | None, device: Device, has_lm_head: bool) -> int:
    """Returns the size of each buffer that streamed blocks, and slices of the lm_head, are read into."""
    sizes = [matrix_bytes(spec, layer, bits, device) for layer in placement.streamed]
    if has_lm_head and placement.streams_head:
        sizes.append(head_slice_bytes(spec, placement, device))
    return max(sizes, default=0)


def head_bytes(spec: ModelSpec, device: Device, *, stays_quantized: bool = True) -> int:
    """Returns the size on the device of the lm_head."""
    quantized_bytes = spec.weight_sizes.packed_head_bytes
    if quantized_bytes and stays_quantized:
        return quantized_bytes
    return spec.vocab_size * spec.hidden_size * device.weight_bytes


def head_slice_bytes(spec: ModelSpec, placement: Placement, device: Device) -> int:
    rows = max(map(len, placement.head_slices), default=0)
    return math.ceil(head_bytes(spec, device) * rows / spec.vocab_size)
