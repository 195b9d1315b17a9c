"""Multiplying by a large matrix, by the route that is fastest on this processor."""

import math
import os
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_VALUES_UPCAST_AT_ONCE = 1 << 22
_MIN_ROWS_TO_UPCAST = 32  # With fewer, upcasting the matrix costs more than it saves.
_MAX_RESCALED_INPUT = 64  # Leaves float16 headroom above for the sums, and below for a row's small values.
# Up to this many rows, as in decoding, a product takes only the time to read the matrix, if all threads read it.
_MAX_ROWS_FOR_BANDS = 5
_MIN_BANDS = 8
_MAX_BANDS = 32
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "fp16_arith"),
}

# oneDNN generates half a MiB of code for each shape, and it and torch would each keep that of 1,024 shapes.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns `x @ matrix.T`, for `x` of (rows, in_features) and `matrix` of (out_features, in_features).

    It is computed in the matrix's dtype. `x` may be float32 beside a float16 matrix, and far out of float16's range.
    """
    if x.dtype != matrix.dtype:
        smallest_peak = torch.finfo(x.dtype).tiny * _MAX_RESCALED_INPUT
        row_scales = x.abs().amax(-1, keepdim=True).clamp_min(smallest_peak) / _MAX_RESCALED_INPUT
        return multiply((x / row_scales).to(matrix.dtype), matrix) * row_scales
    if x.is_cpu and x.dtype == torch.float32:
        if x.shape[0] <= _MAX_ROWS_FOR_BANDS and matrix.is_contiguous() and _band_count(matrix.shape[0]):
            return _multiply_in_bands(x, matrix)
        if mkl_is_slow():
            return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    if x.is_cpu and _is_emulated(x.dtype) and len(x) >= _MIN_ROWS_TO_UPCAST:
        return _multiply_in_float32(x, matrix)
    return functional.linear(x, matrix)


def _multiply_in_bands(x: Tensor, matrix: Tensor) -> Tensor:
    """Does what `multiply` does, as a batch of products with bands of the matrix's rows.

    MKL deals a batch out to its threads, and reads each band where it lies. For one product with a few rows, it may
    take a single thread, and both it and oneDNN may first copy the matrix into a layout of their own.
    """
    out_features, in_features = matrix.shape
    count = _band_count(out_features)
    bands = torch.bmm(matrix.view(count, -1, in_features), x.T.expand(count, -1, -1))
    if x.shape[0] == 1:
        return bands.view(1, out_features)
    return bands.view(out_features, x.shape[0]).T.contiguous()


@cache
def _band_count(out_features: int) -> int:
    """Returns how many equal bands a matrix is cut into, or 0 if that would not keep the threads busy."""
    count = math.gcd(out_features, _MAX_BANDS)
    if count < _MIN_BANDS or not torch.backends.mkl.is_available():
        return 0
    return count


def _multiply_in_float32(x: Tensor, matrix: Tensor) -> Tensor:
    """Does what `multiply` does, upcasting a slice of the matrix at a time."""
    upcast_x = x.float()
    y = x.new_empty((len(x), len(matrix)))
    rows_at_once = max(1, _VALUES_UPCAST_AT_ONCE // matrix.shape[1])
    for matrix_rows, y_columns in zip(matrix.split(rows_at_once), y.split(rows_at_once, dim=1)):
        y_columns.copy_(multiply(upcast_x, matrix_rows.float()))
    return y


@cache
def mkl_is_slow() -> bool:
    """Says whether to use oneDNN. On AMD's processors MKL runs at half its speed, and on Intel's MKL is the faster."""
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", "")
    return "AMD" in cpu_name and torch.backends.mkldnn.is_available()


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    """Says whether this CPU emulates the dtype, which then takes at least four times as long as float32."""
    if dtype not in _NATIVE_INSTRUCTIONS:
        return False
    capabilities = torch.cpu.get_capabilities()
    return not any(capabilities.get(name) for name in _NATIVE_INSTRUCTIONS[dtype])
