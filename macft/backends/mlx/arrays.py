"""Moving arrays between NumPy and MLX."""

import mlx.core as mx
import numpy as np

from macft.models.tensor_files import FLOATS


def upload(array: np.ndarray, dtype: mx.Dtype | None = None) -> mx.array:
    is_bfloat16 = array.dtype == FLOATS["bfloat16"]
    result = mx.array(array.view(np.uint16)).view(mx.bfloat16) if is_bfloat16 else mx.array(array)
    return result if dtype is None else result.astype(dtype)


def to_host(array: mx.array) -> np.ndarray:
    return np.array(array.astype(mx.float32))
