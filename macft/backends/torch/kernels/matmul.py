"""The product with a large matrix, by the route that is fastest on this processor."""

import os
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_WIDENED_AT_ONCE = 1 << 22
_ROWS_THAT_REPAY_WIDENING = 32
_LARGEST_INPUT = 64  # Leaves float16 room above for the sums, and below for a row's small values.
_NATIVE = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "fp16_arith")}

# oneDNN generates half a MiB of code for each shape, and it and torch would each keep that of 1,024 shapes.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T`, in the matrix's type. x may be float32 beside a float16 matrix, and far out of its range."""
    if x.dtype != matrix.dtype:
        scale = x.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny * _LARGEST_INPUT) / _LARGEST_INPUT
        return multiply((x / scale).to(matrix.dtype), matrix) * scale
    if x.is_cpu and x.dtype == torch.float32 and mkl_is_slow():
        return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    if x.is_cpu and _is_emulated(x.dtype) and len(x) >= _ROWS_THAT_REPAY_WIDENING:
        wide, y = x.float(), x.new_empty((len(x), len(matrix)))
        height = max(1, _WIDENED_AT_ONCE // matrix.shape[1])
        for rows, columns in zip(matrix.split(height), y.split(height, dim=1)):
            columns.copy_(multiply(wide, rows.float()))
        return y
    return functional.linear(x, matrix)


@cache
def mkl_is_slow() -> bool:
    """On AMD's processors it runs at half the speed of oneDNN. On Intel's it is the faster one."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkldnn.is_available()


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    """Emulated half precision takes at least four times as long as float32."""
    return dtype in _NATIVE and not any(map(torch.cpu.get_capabilities().get, _NATIVE[dtype]))
