"""A matrix in one of GGUF's types. Codes of up to 4 bits go into its blocks of 32 as they are."""

import math
from dataclasses import replace

import gguf
import numpy as np

from macft.convert.request import Request
from macft.errors import MacftError
from macft.models.weights.quantization import Quantized, Weight, as_float32, dequantize, quantize

TYPES = gguf.GGMLQuantizationType
BLOCK = 32
_VALUES_AT_ONCE = 1 << 22


def stored_type(request: Request, name: str, weight: Weight) -> gguf.GGMLQuantizationType:
    is_table = request.is_table(name)
    if not is_table and not request.is_matrix(name):
        return TYPES.F32
    if not request.quantize or weight.shape[-1] % BLOCK:
        return TYPES.F16
    if request.quantize == 8:
        return TYPES.Q8_0
    if isinstance(weight, Quantized) and _fits(weight):
        return TYPES.MXFP4 if weight.mode == "mxfp4" else TYPES.Q4_1
    if is_table:
        return TYPES.Q8_0
    if not request.keeps_codes:
        return TYPES.Q4_1
    return TYPES.Q8_0 if isinstance(weight, Quantized) else TYPES.F16  # The run had more bits of this one.


def encoded(name: str, weight: Weight, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """Floats, or each row's bytes."""
    height = max(1, _VALUES_AT_ONCE // math.prod(weight.shape[1:]))  # A 70B model's head is 4 GiB in float32.
    shape = weight.shape if kind == TYPES.F16 else gguf.quant_shape_to_byte_shape(weight.shape, kind)
    result = np.empty(shape, np.float16 if kind == TYPES.F16 else np.uint8)
    for start in range(0, len(result), height):
        part = weight[start : start + height]
        if kind == TYPES.F16:
            result[start : start + height] = _float16(name, as_float32(part))
        elif kind == TYPES.Q8_0:
            result[start : start + height] = gguf.quantize(as_float32(part), kind)
        else:
            result[start : start + height] = _repacked(name, at_four_bits(part))
    return result


def at_four_bits(weight: Weight) -> Quantized:
    return weight if isinstance(weight, Quantized) and _fits(weight) else quantize(as_float32(weight), 4, BLOCK)


def _fits(weight: Quantized) -> bool:
    return weight.bits <= 4 and weight.group_size % BLOCK == 0 and weight.mode in ("affine", "mxfp4")


def _repacked(name: str, weight: Quantized) -> np.ndarray:
    """A block is its scale, then any bias, then 16 bytes. Byte i holds the codes i and i + 16."""
    unscaled = replace(weight, scales=np.ones(weight.scales.shape, np.float32), biases=None, mode="affine")
    codes = dequantize(unscaled).astype(np.uint8).reshape(*weight.shape[:-1], -1, 2, BLOCK // 2)
    factors = [weight.scales]
    if weight.mode == "affine":
        biases = np.zeros_like(weight.scales) if weight.biases is None else weight.biases
        factors = [_float16(name, as_float32(part)) for part in (weight.scales, biases)]
    heads = [np.repeat(part, weight.group_size // BLOCK, axis=-1)[..., None].view(np.uint8) for part in factors]
    blocks = np.concatenate([*heads, codes[..., 0, :] | codes[..., 1, :] << 4], axis=-1)
    return blocks.reshape(*weight.shape[:-1], -1)


def _float16(name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float16)
    if not np.isfinite(narrow).all():
        raise MacftError(f"{name} does not fit in float16, which GGUF stores it in.")
    return narrow
