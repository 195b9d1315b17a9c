"""Choosing a GGUF type for each tensor, and encoding a matrix in it.

A matrix whose codes fit the type's blocks, as calibration's and a 4-bit base's do, is not rounded again.
"""

from dataclasses import replace
from typing import TypeGuard

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from macft.convert.merging import changed_tensors, row_chunks
from macft.convert.quantizing.grid import Grid
from macft.convert.request import ExportRequest
from macft.errors import MacftError
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import Quantized, Weight, as_float32, dequantize, quantize

BLOCK_SIZE = 32
"""The number of weights that share a scale in Q8_0, Q4_1 and MXFP4."""
Q4_1_GRID = Grid(4, BLOCK_SIZE, "float16")
Q8_0_GRID = Grid(8, BLOCK_SIZE, "float16", is_symmetric=True)

# Matrices are encoded in chunks, since a 70B model's head is 4 GiB in float32.
_VALUES_PER_CHUNK = 1 << 22


def calibrated_grids(request: ExportRequest) -> dict[str, Grid]:
    """Returns the grid of each matrix that calibration is to round, by its weight's name."""
    changed = changed_tensors(request.base.spec, request.source.adapter)
    grids = {}
    for name, stored in request.base.stored.items():
        if not request.is_block_matrix(name) or stored.shape[-1] % BLOCK_SIZE:
            continue
        if request.bits == 8 or _has_mixed_bits(request, stored):
            grids[name] = Q8_0_GRID
        elif name in changed or not _is_mxfp4(stored):  # MXFP4 that the adapter leaves alone is copied.
            grids[name] = Q4_1_GRID
    return grids


def _has_mixed_bits(request: ExportRequest, stored: StoredWeight) -> bool:
    """Tells whether a base that is stored at up to 4 bits has this matrix at more, as one that rounding harms most."""
    base_bits = request.base.spec.stored_bits
    return base_bits is not None and base_bits <= 4 and (stored.bits is None or stored.bits > 4)


def _is_mxfp4(stored: StoredWeight) -> bool:
    first_row = stored.read(np.arange(1)) if stored.bits else None
    return isinstance(first_row, Quantized) and first_row.mode == "mxfp4"


def choose_tensor_type(request: ExportRequest, name: str, weight: Weight) -> TensorType:
    """Returns the type in which the named tensor is stored."""
    is_embedding_or_head = request.is_embedding_or_head(name)
    if not is_embedding_or_head and not request.is_block_matrix(name):
        return TensorType.F32
    if not request.bits or weight.shape[-1] % BLOCK_SIZE:
        return TensorType.F16
    if request.bits == 8 or fits_q8_0(weight):
        return TensorType.Q8_0

    # The rest is for an export at 4 bits.
    if isinstance(weight, Quantized) and _fits_four_bit_blocks(weight):
        return TensorType.MXFP4 if weight.mode == "mxfp4" else TensorType.Q4_1
    if is_embedding_or_head:
        return TensorType.Q8_0
    if not request.keeps_four_bit_codes:
        return TensorType.Q4_1
    # The base is at 4 bits, but training had this matrix at a higher precision.
    return TensorType.Q8_0 if isinstance(weight, Quantized) else TensorType.F16


def encode_matrix(name: str, weight: Weight, tensor_type: TensorType) -> np.ndarray:
    """Returns a (..., outputs, inputs) weight as float16, or for a quantized type as (..., outputs, bytes) uint8."""
    result: np.ndarray
    if tensor_type == TensorType.F16:
        result = np.empty(weight.shape, np.float16)
    else:
        result = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, tensor_type), np.uint8)

    for rows in row_chunks(weight.shape, _VALUES_PER_CHUNK):
        if tensor_type == TensorType.F16:
            result[rows] = _to_float16(name, as_float32(weight[rows]))
        elif tensor_type == TensorType.Q8_0:
            result[rows] = _eight_bit_blocks(weight[rows])
        else:
            result[rows] = _pack_four_bit_blocks(name, at_four_bits(weight[rows]))
    return result


def fits_q8_0(weight: Weight) -> TypeGuard[Quantized]:
    """Tells whether a weight is quantized to `Q8_0_GRID`."""
    if not isinstance(weight, Quantized) or weight.biases is None or weight.scales.dtype != np.float16:
        return False
    is_symmetric = np.array_equal(weight.biases, weight.scales * np.float16(-Q8_0_GRID.middle_code))
    return weight.bits == Q8_0_GRID.bits and weight.group_size == BLOCK_SIZE and is_symmetric


def _eight_bit_blocks(weight: Weight) -> np.ndarray:
    """Returns the bytes of each row in Q8_0: (..., outputs, bytes) uint8. A block is its scale, and 32 signed codes."""
    if not fits_q8_0(weight):
        return gguf.quantize(as_float32(weight), TensorType.Q8_0)
    codes = weight.words.view(np.uint8).reshape(*weight.scales.shape, BLOCK_SIZE)
    signed_codes = codes - np.uint8(Q8_0_GRID.middle_code)  # It wraps around, into two's complement.
    blocks = np.concatenate([weight.scales[..., None].view(np.uint8), signed_codes], axis=-1)
    return blocks.reshape(*weight.shape[:-1], -1)


def at_four_bits(weight: Weight) -> Quantized:
    """Returns the weight itself if its codes fit GGUF's 4-bit blocks, and otherwise quantizes it so that they do."""
    if isinstance(weight, Quantized) and _fits_four_bit_blocks(weight):
        return weight
    return quantize(as_float32(weight), 4, BLOCK_SIZE)


def _fits_four_bit_blocks(weight: Quantized) -> bool:
    return weight.bits <= 4 and weight.group_size % BLOCK_SIZE == 0 and weight.mode in ("affine", "mxfp4")


def _pack_four_bit_blocks(name: str, weight: Quantized) -> np.ndarray:
    """Returns the bytes of each row in Q4_1 or MXFP4: (..., outputs, bytes) uint8.

    A block is its scale, then in Q4_1 its bias, and then 16 bytes of codes. Byte i holds the codes i and i + 16.
    """
    row_shape = weight.shape[:-1]

    # Dequantizing with scales of one and no biases unpacks the codes.
    unscaled = replace(weight, scales=np.ones(weight.scales.shape, np.float32), biases=None, mode="affine")
    codes = dequantize(unscaled).astype(np.uint8)
    codes = codes.reshape(*row_shape, -1, 2, BLOCK_SIZE // 2)
    code_bytes = codes[..., 0, :] | (codes[..., 1, :] << 4)

    group_values = [weight.scales]
    if weight.mode == "affine":
        biases = np.zeros_like(weight.scales) if weight.biases is None else weight.biases
        group_values = [_to_float16(name, as_float32(weight.scales)), _to_float16(name, as_float32(biases))]

    # A group may span several blocks, and each of those gets a copy of its scale and bias.
    block_parts = []
    for values in group_values:
        block_values = np.repeat(values, weight.group_size // BLOCK_SIZE, axis=-1)
        block_parts.append(block_values[..., None].view(np.uint8))
    blocks = np.concatenate([*block_parts, code_bytes], axis=-1)
    return blocks.reshape(*row_shape, -1)


def _to_float16(name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = values.astype(np.float16)
    if not np.isfinite(result).all():
        raise MacftError(f"{name} does not fit in float16, which GGUF stores it in.")
    return result
