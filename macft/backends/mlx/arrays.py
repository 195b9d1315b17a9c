"""Moving arrays between NumPy and MLX."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx
import numpy as np

from macft.backends.decoding.kv_cache import ArrayOps
from macft.models.weights.dtypes import is_bfloat16

Arrays = dict[str, mx.array]

ARRAY_OPS = ArrayOps(lambda shape, like: mx.zeros(shape, like.dtype), mx.concatenate, mx.eval)
"""What the host's KV cache needs of MLX."""

_VALUES_CAST_AT_ONCE = 1 << 24
_MAX_PIECES_IN_SPLIT = 10


def upload(array: np.ndarray, dtype: mx.Dtype | None = None) -> mx.array:
    """Copies an array into MLX, and casts it if `dtype` is given."""
    if dtype is not None and array.size > _VALUES_CAST_AT_ONCE:
        dtype_name = str(dtype).rpartition(".")[2]
        if array.dtype.name != dtype_name:
            return _cast_in_slices(array, dtype)

    if dtype is None:
        return _from_host(array)
    return _from_host(array).astype(dtype)


def to_host(array: mx.array) -> np.ndarray:
    """Evaluates an array, and returns it in NumPy as float32."""
    return np.array(array.astype(mx.float32))


def split(array: mx.array, sizes: Sequence[int], axis: int = 0) -> list[mx.array]:
    """Cuts an array into views of these sizes, whose gradients are joined by one concatenation.

    Given over ten pieces, `mx.split` takes slices instead, and each slice's gradient is as large as the whole array.
    """
    if len(sizes) == 1:
        return [array]
    boundaries = list(accumulate(sizes[:-1]))
    if len(sizes) <= _MAX_PIECES_IN_SPLIT:
        return mx.split(array, boundaries, axis)
    function = mx.custom_function(lambda whole: mx.split(whole, boundaries, axis))
    function.vjp(lambda _whole, grads, _pieces: mx.concatenate(grads, axis))
    return function(array)


def _from_host(array: np.ndarray) -> mx.array:
    if is_bfloat16(array):
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array)


def _cast_in_slices(array: np.ndarray, dtype: mx.Dtype) -> mx.array:
    """Uploads and casts a few rows at a time, so that a large LM head is never held in both dtypes."""
    result = mx.zeros(array.shape, dtype)
    rows_at_once = max(1, _VALUES_CAST_AT_ONCE // array[0].size)
    for start in range(0, len(array), rows_at_once):
        rows = slice(start, start + rows_at_once)
        result[rows] = upload(array[rows]).astype(dtype)
        mx.eval(result)
    return result
