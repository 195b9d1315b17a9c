"""Multiplying by a frozen matrix, or a stack of them, dense or packed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from macft.backends.devices import UNPACKED_AT_ONCE, Device
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.call import Arrays
from macft.models.weights.quantization import Quantized, Weight

MATRIX_PARTS = ("weight", "scales", "biases", "row_scales")


@dataclass(frozen=True)
class Packing:
    bits: int
    group_size: int
    mode: str


def frozen_arrays(
    part: str, weight: Weight, device: Device, view: Callable[[np.ndarray], mx.array] | None = None
) -> tuple[Arrays, Packing | None]:
    """`view` is for a streamed weight, which lies in its buffer in the types that it is needed in."""
    dtype = getattr(mx, device.dtype)
    if not isinstance(weight, Quantized):
        wanted = dtype if part == "weight" else getattr(mx, device.activation_dtype)
        return {part: view(weight) if view else upload(weight, wanted)}, None
    arrays = {name[1:]: (view or upload)(values) for name, values in weight.tensors("").items()}
    if weight.mode == "affine" and dtype != mx.float32:  # Under float32 they stay narrow, which loses nothing.
        arrays |= {name: arrays[name].astype(dtype) for name in ("scales", "biases")}
    return arrays, Packing(weight.bits, weight.group_size, weight.mode)


def multiply(
    x: mx.array, frozen: Mapping[str, Any], packing: Packing | None, fused: bool, *, transpose: bool = True,
    routing: Mapping[str, Any] | None = None,
) -> mx.array:  # fmt: skip
    """`x @ W.T`, or `x @ W`. `fused` is Metal's way: on a CPU it is 25 times slower than unpacking first."""
    row_scales = frozen.get("row_scales")
    if row_scales is not None:
        row_scales = (row_scales[routing["rhs_indices"]] if routing else row_scales).swapaxes(-1, -2)
        x = x if transpose else (x * row_scales).astype(x.dtype)
    if packing and fused and packing.mode != "fp8":
        product, parts = mx.gather_qmm if routing else mx.quantized_matmul, _scales(frozen, x.dtype)
        y = product(x, frozen["weight"], *parts, transpose=transpose, **vars(packing), **(routing or {}))
    elif packing and not routing and frozen["weight"].size * 32 // packing.bits > 2 * UNPACKED_AT_ONCE:
        y = _in_slices(frozen, packing, transpose)(x)
    else:
        weight = unpacked(frozen, packing, x.dtype)
        weight = weight.swapaxes(-1, -2) if transpose else weight
        y = all_gather(x, weight, routing) if routing else x @ weight
    return (y * row_scales).astype(y.dtype) if row_scales is not None and transpose else y


def unpacked(frozen: Mapping[str, Any], packing: Packing | None, dtype: mx.Dtype) -> mx.array:
    """Without its `row_scales`."""
    if not packing:
        return frozen["weight"]
    if packing.mode != "fp8":
        return mx.dequantize(frozen["weight"], *_scales(frozen, dtype), dtype=dtype, **vars(packing))
    groups = mx.unflatten(mx.from_fp8(frozen["weight"].view(mx.uint8), dtype), -1, (-1, packing.group_size))
    return (groups * frozen["scales"][..., None].astype(dtype)).flatten(-2)


def rows_of(frozen: Mapping[str, Any], rows: slice | mx.array) -> Arrays:
    return {name: frozen[name][rows] for name in MATRIX_PARTS if name in frozen}


def all_gather(x: mx.array, matrices: mx.array, routing: Mapping[str, Any]) -> mx.array:
    dtype = mx.float32 if mx.default_device() == mx.cpu else x.dtype  # A CPU has no other kernel.
    return mx.gather_mm(x.astype(dtype), matrices.astype(dtype), **routing).astype(x.dtype)


def _scales(frozen: Mapping[str, Any], dtype: mx.Dtype) -> list[mx.array]:
    """Scales in another float type would silently turn the result into float32."""
    return [frozen[name].astype(dtype) for name in ("scales", "biases")] if "biases" in frozen else [frozen["scales"]]


def _in_slices(frozen: Mapping[str, Any], packing: Packing, transpose: bool) -> Callable[[mx.array], mx.array]:
    """Each slice is unpacked after the product before it. Left alone, MLX would unpack a whole block beforehand."""
    outputs, words = frozen["weight"].shape
    height = max(1, UNPACKED_AT_ONCE * packing.bits // (32 * words))

    def product(x: mx.array, transpose: bool) -> mx.array:
        last, pieces = x, []
        for start in range(0, outputs, height):
            part = rows_of(frozen, slice(start, start + height))
            part["weight"] = mx.depends(part["weight"], last)
            weight = unpacked(part, packing, x.dtype)
            if transpose:
                pieces.append(last := x @ weight.T)
            else:
                piece = (x[..., start : start + height] @ weight).astype(mx.float32)
                last = last + piece if start else piece
        return mx.concatenate(pieces, axis=-1) if transpose else last.astype(x.dtype)

    function = mx.custom_function(lambda x: product(x, transpose))
    function.vjp(lambda _, grad, __: product(grad, not transpose))
    return function
