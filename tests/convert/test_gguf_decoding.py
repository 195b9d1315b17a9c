"""A GGUF file's matrices are run as they are quantized, with the values that the gguf library decodes."""

import gguf
import numpy as np
import pytest

from macft.convert.gguf.decoding import BITS_BY_TYPE, as_quantized
from macft.models.weights.quantization import dequantize


@pytest.mark.parametrize("tensor_type", BITS_BY_TYPE, ids=lambda tensor_type: tensor_type.name)
@pytest.mark.parametrize("shape", [(5, 96), (3, 4, 64)], ids=["matrix", "experts"])
def test_the_values_are_the_librarys(tensor_type, shape):
    encoded = gguf.quantize(np.random.default_rng(0).standard_normal(shape, np.float32), tensor_type)
    weight = as_quantized(encoded, tensor_type)
    assert weight.bits == BITS_BY_TYPE[tensor_type]
    np.testing.assert_array_equal(dequantize(weight), gguf.dequantize(encoded, tensor_type))
