"""Moving arrays between NumPy and MLX."""

import mlx.core as mx
import numpy as np

from macft.backends.decoding.kv_cache import ArrayOps
from macft.models.weights.tensor_files import FLOATS

Arrays = dict[str, mx.array]

ARRAY_OPS = ArrayOps(lambda shape, like: mx.zeros(shape, like.dtype), mx.concatenate, mx.eval)
"""What the host's KV cache needs of MLX."""

_VALUES_CAST_AT_ONCE = 1 << 24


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


def _from_host(array: np.ndarray) -> mx.array:
    if array.dtype == FLOATS["bfloat16"]:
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
