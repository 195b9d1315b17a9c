"""Multiplying by a frozen matrix, or by a stack of experts' matrices, dense or quantized.

A frozen matrix is a mapping of arrays. A dense one has only `weight`, (out_features, in_features). In a quantized one,
`weight` is packed into uint32 words, with `scales` and perhaps `biases` for each group, and perhaps `row_scales`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypedDict

import mlx.core as mx
import numpy as np

from macft.backends.devices import DEQUANTIZED_AT_ONCE, Device
from macft.backends.mlx.arrays import Arrays, upload
from macft.models.weights.quantization import Quantized, Weight

FrozenMatrix = Mapping[str, mx.array]
MATRIX_PARTS = ("weight", "scales", "biases", "row_scales")
_WORD_BITS = 32


@dataclass(frozen=True)
class QuantizationFormat:
    """Says how a matrix is packed. The fields are named as MLX's quantized operations name their arguments."""

    bits: int
    group_size: int
    mode: str


class Routing(TypedDict):
    """Says which expert each row goes to, as the keyword arguments of `mx.gather_mm`."""

    rhs_indices: mx.array
    sorted_indices: bool


def frozen_arrays(
    part: str, weight: Weight, device: Device, view: Callable[[np.ndarray], mx.array] | None = None
) -> tuple[Arrays, QuantizationFormat | None]:
    """Puts a layer's `weight` or `bias` on the device, and returns its arrays by name with their format.

    `view` is for a streamed weight, which already lies in a buffer on the device in the dtypes that it is needed in.
    """
    weight_dtype = getattr(mx, device.dtype)
    if not isinstance(weight, Quantized):
        if view:
            return {part: view(weight)}, None
        dtype = weight_dtype if part == "weight" else getattr(mx, device.activation_dtype)
        return {part: upload(weight, dtype)}, None

    to_device = view or upload
    arrays = {name.removeprefix("."): to_device(values) for name, values in weight.tensors("").items()}
    # Under float32 they stay in their stored dtype, which loses nothing.
    if weight.mode == "affine" and weight_dtype != mx.float32:
        for name in ("scales", "biases"):
            arrays[name] = arrays[name].astype(weight_dtype)
    return arrays, QuantizationFormat(weight.bits, weight.group_size, weight.mode)


def frozen_matmul(
    x: mx.array,
    matrix: FrozenMatrix,
    quantization: QuantizationFormat | None,
    fused: bool,
    *,
    transpose: bool = True,
    routing: Routing | None = None,
) -> mx.array:
    """Returns `x @ W.T` for `x` of (..., in_features), or without `transpose`, `x @ W` for (..., out_features).

    `fused` asks for MLX's quantized kernel, as on Metal. On a CPU that is 25 times slower than dequantizing first.
    """
    row_scales = matrix.get("row_scales")
    if row_scales is not None:
        if routing:
            row_scales = row_scales[routing["rhs_indices"]]
        row_scales = row_scales.swapaxes(-1, -2)
        if not transpose:
            x = (x * row_scales).astype(x.dtype)

    if quantization and fused and quantization.mode != "fp8":
        y = _fused_matmul(x, matrix, quantization, transpose, routing)
    elif quantization and not routing and _is_large(matrix, quantization):
        y = _sliced_matmul(x, matrix, quantization, transpose)
    else:
        weight = dequantize(matrix, quantization, x.dtype)
        if transpose:
            weight = weight.swapaxes(-1, -2)
        y = expert_matmul(x, weight, routing) if routing else x @ weight

    if row_scales is not None and transpose:
        y = (y * row_scales).astype(y.dtype)
    return y


def expert_matmul(x: mx.array, matrices: mx.array, routing: Routing) -> mx.array:
    """Multiplies each row of `x`, (..., 1, inputs), by its expert's one of `matrices`, (experts, inputs, outputs)."""
    dtype = x.dtype
    if mx.default_device() == mx.cpu:
        dtype = mx.float32  # A CPU has no other kernel for this.
    return mx.gather_mm(x.astype(dtype), matrices.astype(dtype), **routing).astype(x.dtype)


def dequantize(matrix: FrozenMatrix, quantization: QuantizationFormat | None, dtype: mx.Dtype) -> mx.array:
    """Returns the dense matrix, without applying its `row_scales`. One that is dense already keeps its dtype."""
    if not quantization:
        return matrix["weight"]
    if quantization.mode != "fp8":
        return mx.dequantize(matrix["weight"], *_scales_and_biases(matrix, dtype), dtype=dtype, **vars(quantization))
    values = mx.from_fp8(matrix["weight"].view(mx.uint8), dtype)
    groups = mx.unflatten(values, -1, (-1, quantization.group_size))
    return (groups * matrix["scales"][..., None].astype(dtype)).flatten(-2)


def select_rows(matrix: FrozenMatrix, rows: slice | mx.array) -> Arrays:
    """Returns the frozen matrix that has only these of the output features."""
    return {name: matrix[name][rows] for name in MATRIX_PARTS if name in matrix}


def _scales_and_biases(matrix: FrozenMatrix, dtype: mx.Dtype) -> list[mx.array]:
    if "biases" not in matrix:
        return [matrix["scales"]]
    # Scales in another float dtype than the input's would silently turn the result into float32.
    return [matrix["scales"].astype(dtype), matrix["biases"].astype(dtype)]


def _fused_matmul(
    x: mx.array, matrix: FrozenMatrix, quantization: QuantizationFormat, transpose: bool, routing: Routing | None
) -> mx.array:
    operands = (x, matrix["weight"], *_scales_and_biases(matrix, x.dtype))
    if routing:
        return mx.gather_qmm(*operands, transpose=transpose, **vars(quantization), **routing)
    return mx.quantized_matmul(*operands, transpose=transpose, **vars(quantization))


def _is_large(matrix: FrozenMatrix, quantization: QuantizationFormat) -> bool:
    num_values = matrix["weight"].size * _WORD_BITS // quantization.bits
    return num_values > 2 * DEQUANTIZED_AT_ONCE


def _sliced_matmul(x: mx.array, matrix: FrozenMatrix, quantization: QuantizationFormat, transpose: bool) -> mx.array:
    """Dequantizes a few rows of the matrix at a time, in the backward pass too."""
    out_features, words_per_row = matrix["weight"].shape
    rows_at_once = max(1, DEQUANTIZED_AT_ONCE * quantization.bits // (_WORD_BITS * words_per_row))

    def matmul(x: mx.array, transpose: bool) -> mx.array:
        previous = x
        output_slices = []
        for start in range(0, out_features, rows_at_once):
            rows = slice(start, start + rows_at_once)
            packed = select_rows(matrix, rows)
            # Each slice waits for the matmul before it. Left alone, MLX would dequantize a whole block beforehand.
            packed["weight"] = mx.depends(packed["weight"], previous)
            weight = dequantize(packed, quantization, x.dtype)
            if transpose:
                previous = x @ weight.T
                output_slices.append(previous)
            else:
                term = (x[..., rows] @ weight).astype(mx.float32)
                previous = previous + term if start else term
        if transpose:
            return mx.concatenate(output_slices, axis=-1)
        return previous.astype(x.dtype)

    function = mx.custom_function(lambda x: matmul(x, transpose))
    function.vjp(lambda _x, grad, _output: matmul(grad, not transpose))
    return function(x)
