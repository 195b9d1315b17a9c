"""Reading GGUF's quantized blocks as macft's quantized weights, so that a file can be run without dequantizing it."""

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as TensorType

from macft.models.weights.quantization import Quantized

BITS_BY_TYPE = {TensorType.Q8_0: 8, TensorType.Q4_1: 4, TensorType.MXFP4: 4}
"""The types that `as_quantized` reads."""

_Q8_0_OFFSET = 128  # Its codes are signed, and macft's are not.


def as_quantized(encoded: np.ndarray, tensor_type: TensorType) -> Quantized:
    """Returns the very values of (..., outputs, bytes) uint8, where a block is its scale, any bias, and its codes."""
    _, block_bytes = GGML_QUANT_SIZES[tensor_type]
    blocks = encoded.reshape(*encoded.shape[:-1], -1, block_bytes)
    if tensor_type == TensorType.MXFP4:
        return Quantized(_four_bit_words(blocks[..., 1:]), blocks[..., 0].copy(), None, 4, "mxfp4")
    scales = _floats(blocks[..., :2])
    if tensor_type == TensorType.Q4_1:
        return Quantized(_four_bit_words(blocks[..., 4:]), scales, _floats(blocks[..., 2:4]), 4)
    codes = blocks[..., 2:] + np.uint8(_Q8_0_OFFSET)
    return Quantized(_as_words(codes), scales, -_Q8_0_OFFSET * scales, 8)


def _floats(byte_pairs: np.ndarray) -> np.ndarray:
    """Reads (..., blocks, 2) bytes as float16, and returns (..., blocks) float32."""
    return np.ascontiguousarray(byte_pairs).view(np.float16)[..., 0].astype(np.float32)


def _four_bit_words(code_bytes: np.ndarray) -> np.ndarray:
    """Repacks (..., blocks, 16) bytes. In GGUF, byte i has the codes i and i + 16, and in macft 2i and 2i + 1."""
    even = code_bytes[..., 0::2]
    odd = code_bytes[..., 1::2]
    first_half = (even & 0x0F) | (odd << 4)
    second_half = (even >> 4) | (odd & 0xF0)
    return _as_words(np.concatenate([first_half, second_half], axis=-1))


def _as_words(block_bytes: np.ndarray) -> np.ndarray:
    """Joins each row's blocks: (..., blocks, bytes) uint8 gives (..., words) uint32."""
    return block_bytes.reshape(*block_bytes.shape[:-2], -1).view(np.uint32)
