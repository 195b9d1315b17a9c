"""Triton kernels that multiply each expert's rows by that expert's matrix, for all the experts in one launch.

The rows are sorted by expert. `offsets`, (experts + 1,) in int32, says where each expert's rows begin. It stays on the
device: enough programs are launched for any routing, and each finds its own expert. A quantized matrix is unpacked tile
by tile inside the product, so no dense copy of it exists.

torch's `grouped_mm` does not serve. It takes only dense matrices, and except in bfloat16 on Hopper or Blackwell's
data-centre cards it copies the offsets to the host and loops over the experts.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from macft.backends.torch.kernels.quantized_matmul import FrozenMatrix
from macft.backends.torch.kernels.unpack_kernel import dequantize_tile
from macft.models.weights.quantization import WORD_BITS

_TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_MIN_TILE_SIDE = 16  # Of `tl.dot`.
# Up to this many rows for the average expert, short tiles are used, so that less of a tile is padding.
_FEW_ROWS = 48


class _Tile(NamedTuple):
    """What one program computes, (height, width), and how much of the summed axis it takes at a time."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int
    """How many steps along the summed axis are loaded ahead."""

    def within(self, width: int, depth: int) -> "_Tile":
        """Shrinks the tile for a narrow product, such as LoRA's."""
        return self._replace(width=_side_within(self.width, width), depth=_side_within(self.depth, depth))


_SHORT_TILE = _Tile(32, 64, 64, warps=4, stages=3)
_TALL_TILE = _Tile(128, 128, 64, warps=8, stages=3)
_GRAD_TILE = _Tile(64, 64, 32, warps=4, stages=3)
# Without tensor cores, each thread holds its operands in registers, which have room only for small tiles.
_SHORT_FMA_TILE = _Tile(16, 64, 16, warps=4, stages=2)
_TALL_FMA_TILE = _Tile(64, 64, 16, warps=4, stages=2)


@triton.jit
def _find_rows(offsets, row_tile, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, HEIGHT: tl.constexpr):
    """Returns a row tile's expert, its first row, and the end of that expert's rows. A spare tile gets no rows.

    Each expert's rows are cut into tiles of their own. `SLOTS` is `EXPERTS`, rounded up to a power of two.
    """
    experts = tl.arange(0, SLOTS)
    starts = tl.load(offsets + experts, experts < EXPERTS, 0)
    stops = tl.load(offsets + experts + 1, experts < EXPERTS, 0)
    tile_counts = (stops - starts + HEIGHT - 1) // HEIGHT
    first_tiles = tl.cumsum(tile_counts, 0) - tile_counts
    tile_in_expert = row_tile - first_tiles
    # At most one expert has the tile, so each sum picks out that expert's value.
    has_tile = (tile_in_expert >= 0) & (tile_in_expert < tile_counts)
    expert = tl.sum(tl.where(has_tile, experts, 0), 0)
    start = tl.sum(tl.where(has_tile, starts + tile_in_expert * HEIGHT, 0), 0)
    stop = tl.sum(tl.where(has_tile, stops, 0), 0)
    return expert, start, stop


@triton.jit
def _grouped_matmul(
    x, weight, scales, biases, row_scales, offsets, y, factor, expert_stride, row_stride,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, MODE: tl.constexpr, WEIGHT_DTYPE: tl.constexpr,
    BACKWARD: tl.constexpr, ADDS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes one tile of `y`, or adds to it. Each expert's matrix is (OUTPUTS, INPUTS)."""
    X_WIDTH: tl.constexpr = OUTPUTS if BACKWARD else INPUTS
    Y_WIDTH: tl.constexpr = INPUTS if BACKWARD else OUTPUTS
    COLUMN_TILES: tl.constexpr = (Y_WIDTH + WIDTH - 1) // WIDTH
    # Neighbouring programs share their rows of `x`, which so stay in the cache.
    row_tile = tl.program_id(0) // COLUMN_TILES
    column_tile = tl.program_id(0) % COLUMN_TILES
    expert, start, stop = _find_rows(offsets, row_tile, EXPERTS, SLOTS, HEIGHT)
    if start >= stop:
        return

    # A whole tensor may have over 2 ** 31 values, though one expert's part of it does not.
    expert = expert.to(tl.int64)
    x += start.to(tl.int64) * X_WIDTH
    y += start.to(tl.int64) * Y_WIDTH
    weight += expert * expert_stride
    if scales is not None:
        scales += expert * (OUTPUTS * (INPUTS // GROUP))
    if biases is not None:
        biases += expert * (OUTPUTS * (INPUTS // GROUP))
    if row_scales is not None:
        row_scales += expert * OUTPUTS

    rows = tl.arange(0, HEIGHT)[:, None]
    has_row = rows < stop - start
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range((X_WIDTH + DEPTH - 1) // DEPTH):
        x_columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        x_tile = tl.load(x + rows * X_WIDTH + x_columns, has_row & (x_columns < X_WIDTH), 0)
        if BACKWARD:
            weight_tile = _load_weight_tile(
                weight, scales, biases, row_scales, row_stride, step, column_tile,
                OUTPUTS, INPUTS, BITS, GROUP, MODE, WEIGHT_DTYPE, DEPTH, WIDTH,
            ).to(x_tile.dtype)  # fmt: skip
        else:
            weight_tile = _load_weight_tile(
                weight, scales, biases, row_scales, row_stride, column_tile, step,
                OUTPUTS, INPUTS, BITS, GROUP, MODE, WEIGHT_DTYPE, WIDTH, DEPTH,
            ).to(x_tile.dtype).T  # fmt: skip
        total = tl.dot(x_tile, weight_tile, total, input_precision="ieee")

    y_columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    y_tile = y + rows * Y_WIDTH + y_columns
    is_inside = has_row & (y_columns < Y_WIDTH)
    total *= factor
    if ADDS:
        total += tl.load(y_tile, is_inside, 0).to(tl.float32)
    tl.store(y_tile, total.to(y.dtype.element_ty), is_inside)


@triton.jit
def _load_weight_tile(
    weight, scales, biases, row_scales, row_stride, row_tile, column_tile,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, MODE: tl.constexpr,
    WEIGHT_DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns (ROWS, COLUMNS) of one expert's matrix, with zeros past its edges."""
    rows = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    if scales is None:
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(weight + rows * row_stride + columns, (rows < OUTPUTS) & (columns < INPUTS), 0)
    else:
        tile = dequantize_tile(
            weight, scales, biases, row_scales, rows, column_tile, OUTPUTS, INPUTS, BITS, GROUP, MODE, COLUMNS
        ).to(WEIGHT_DTYPE)
    return tile


@triton.jit
def _grouped_weight_grad(
    grad_y, x, offsets, grad_weight,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes one tile of one expert's gradient, (OUTPUTS, INPUTS), as a sum over that expert's rows."""
    COLUMN_TILES: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
    row_tile = tl.program_id(0) // COLUMN_TILES
    column_tile = tl.program_id(0) % COLUMN_TILES
    expert = tl.program_id(1)
    outputs = row_tile * HEIGHT + tl.arange(0, HEIGHT)
    inputs = column_tile * WIDTH + tl.arange(0, WIDTH)
    has_output = outputs < OUTPUTS
    has_input = inputs < INPUTS
    first_row = tl.load(offsets + expert)
    stop = tl.load(offsets + expert + 1)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(first_row, stop, DEPTH):
        rows = (start + tl.arange(0, DEPTH)[:, None]).to(tl.int64)
        has_row = rows < stop
        grad_tile = tl.load(grad_y + rows * OUTPUTS + outputs[None, :], has_row & has_output[None, :], 0)
        x_tile = tl.load(x + rows * INPUTS + inputs[None, :], has_row & has_input[None, :], 0)
        total = tl.dot(grad_tile.T, x_tile, total, input_precision="ieee")

    grad_weight += expert.to(tl.int64) * (OUTPUTS * INPUTS)
    weight_tile = grad_weight + outputs[:, None] * INPUTS + inputs[None, :]
    is_inside = has_output[:, None] & has_input[None, :]
    tl.store(weight_tile, total.to(grad_weight.dtype.element_ty), is_inside)


def grouped_matmul(
    x: Tensor,
    matrices: FrozenMatrix,
    offsets: Tensor,
    *,
    backward: bool,
    factor: float = 1.0,
    add_to: Tensor | None = None,
) -> Tensor:
    """Returns `factor * x @ W.T` or, if `backward`, `factor * x @ W`, where each row has its own expert's W.

    `x` must be contiguous. The matrices are cast to its dtype, and the sums are float32. With `add_to`, the result is
    added to that tensor in place.
    """
    weight = matrices.weight
    assert x.is_contiguous() and weight.stride(2) == 1
    num_experts, out_features, in_features = weight.shape
    group_size = 0
    if matrices.scales is not None:
        in_features = matrices.in_features
        group_size = in_features // matrices.scales.shape[2]
    num_rows, x_width = x.shape
    y_width = in_features if backward else out_features
    y = x.new_empty((num_rows, y_width)) if add_to is None else add_to

    tile = _matmul_tile(x, is_short=num_rows <= _FEW_ROWS * num_experts)
    if matrices.scales is not None and WORD_BITS % matrices.bits:
        # Codes that straddle words are loaded one by one, which takes several times the registers and shared memory.
        tile = _matmul_tile(x, is_short=True)._replace(stages=1)
    tile = tile.within(y_width, x_width)
    # At worst, every expert that has any rows ends with a tile of one row.
    most_row_tiles = min(num_rows, (num_rows + num_experts * (tile.height - 1)) // tile.height)
    kernel = partial(
        _grouped_matmul[(most_row_tiles * _count_tiles(y_width, tile.width),)],
        x,
        weight,
        matrices.scales,
        matrices.biases,
        matrices.row_scales,
        offsets,
        y,
        float(factor),
        weight.stride(0),
        weight.stride(1),
        EXPERTS=num_experts,
        SLOTS=_next_power_of_two(num_experts),
        OUTPUTS=out_features,
        INPUTS=in_features,
        BITS=matrices.bits,
        GROUP=group_size,
        MODE=matrices.mode,
        WEIGHT_DTYPE=_TRITON_DTYPES[matrices.dtype],
        BACKWARD=backward,
        ADDS=add_to is not None,
    )
    _launch(kernel, tile)
    return y


def grouped_weight_grad(grad_y: Tensor, x: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `grad_y.T @ x` over each expert's rows: (experts, out_features, in_features). Both must be contiguous."""
    assert grad_y.is_contiguous() and x.is_contiguous()
    num_experts = len(offsets) - 1
    out_features = grad_y.shape[1]
    in_features = x.shape[1]
    grad_weight = x.new_empty((num_experts, out_features, in_features), dtype=dtype)

    tile = _GRAD_TILE if _uses_tensor_cores(x) else _TALL_FMA_TILE
    tile = tile._replace(height=_side_within(tile.height, out_features), width=_side_within(tile.width, in_features))
    tiles_per_expert = _count_tiles(out_features, tile.height) * _count_tiles(in_features, tile.width)
    kernel = _grouped_weight_grad[tiles_per_expert, num_experts]
    _launch(partial(kernel, grad_y, x, offsets, grad_weight, OUTPUTS=out_features, INPUTS=in_features), tile)
    return grad_weight


def _matmul_tile(x: Tensor, is_short: bool) -> _Tile:
    if _uses_tensor_cores(x):
        return _SHORT_TILE if is_short else _TALL_TILE
    return _SHORT_FMA_TILE if is_short else _TALL_FMA_TILE


def _uses_tensor_cores(x: Tensor) -> bool:
    """Triton uses them only from Ampere on, and not for true float32."""
    return x.dtype != torch.float32 and not _is_before_ampere(x.device)


@cache
def _is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _launch(kernel: Callable[..., object], tile: _Tile) -> None:
    options = {"HEIGHT": tile.height, "WIDTH": tile.width, "DEPTH": tile.depth, "num_warps": tile.warps}
    try:
        kernel(**options, num_stages=tile.stages)
    except triton.OutOfResources:
        # What is loaded ahead lies in shared memory, and how much that is depends on the format, the card and Triton.
        kernel(**options, num_stages=1)


def _side_within(side: int, size: int) -> int:
    return max(_MIN_TILE_SIDE, min(side, _next_power_of_two(size)))


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _count_tiles(size: int, side: int) -> int:
    return -(-size // side)
