"""Moving arrays between NumPy and MLX."""

import mlx.core as mx
import numpy as np

from macft.backends.decoding.caches import ArrayOps
from macft.models.weights.tensor_files import FLOATS

ARRAY_OPS = ArrayOps(lambda shape, like: mx.zeros(shape, like.dtype), mx.concatenate, mx.eval)
_CONVERTED_AT_ONCE = 1 << 24


def upload(array: np.ndarray, dtype: mx.Dtype | None = None) -> mx.array:
    if dtype is not None and array.size > _CONVERTED_AT_ONCE and array.dtype.name != str(dtype).rpartition(".")[2]:
        return _converted_in_slices(array, dtype)
    is_bfloat16 = array.dtype == FLOATS["bfloat16"]
    result = mx.array(array.view(np.uint16)).view(mx.bfloat16) if is_bfloat16 else mx.array(array)
    return result if dtype is None else result.astype(dtype)


def _converted_in_slices(array: np.ndarray, dtype: mx.Dtype) -> mx.array:
    """So that an output head is never held in both types."""
    result, height = mx.zeros(array.shape, dtype), max(1, _CONVERTED_AT_ONCE // array[0].size)
    for start in range(0, len(array), height):
        result[start : start + height] = upload(array[start : start + height]).astype(dtype)
        mx.eval(result)
    return result


def to_host(array: mx.array) -> np.ndarray:
    return np.array(array.astype(mx.float32))
