"""A Triton kernel that unpacks a quantized matrix in one pass, in any of `Quantized`'s modes.

The small floats are decoded with integer operations, since cards before Ada have no 8-bit float types.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from macft.models.weights.quantization import WORD_BITS

# Each program unpacks one tile of the matrix.
_ROWS = 64
_COLUMNS = 128
_WARPS = 4


@triton.jit
def _from_e2m1(codes):
    """Moves the sign, exponent and mantissa to their places in a float16, whose exponent has a bias that is 14 more."""
    half = ((codes & 0x8) << 12) | ((codes & 0x7) << 9)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _from_e4m3(codes):
    """Does as `_from_e2m1`, with a bias that is 8 more. A code whose exponent and mantissa are all ones is NaN."""
    magnitude = codes & 0x7F
    half = ((codes & 0x80) << 8) | tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _from_e8m0(codes):
    """Makes each code a float32's exponent. The two ends need a mantissa bit: 0 is 2 ** -127, and 255 is NaN."""
    mantissa = tl.where((codes == 0) | (codes == 255), 1 << 22, 0)
    return ((codes << 23) | mantissa).to(tl.float32, bitcast=True)


@triton.jit
def dequantize_tile(
    words, scales, biases, row_scales, rows, column_tile,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, MODE: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns a float32 tile of an (OUTPUTS, INPUTS) matrix, with zeros past its edges. `rows` is (height, 1)."""
    PER_WORD: tl.constexpr = 32 // BITS
    row_words = words + rows * (INPUTS * BITS // 32)
    if 32 % BITS == 0 and GROUP % PER_WORD == 0:  # A word's codes share a scale, so each word is loaded once.
        word_columns = column_tile * (COLUMNS // PER_WORD) + tl.arange(0, COLUMNS // PER_WORD)[None, :]
        is_inside = (rows < OUTPUTS) & (word_columns < INPUTS // PER_WORD)
        group_columns = word_columns // (GROUP // PER_WORD)
        packed = tl.load(row_words + word_columns, is_inside, 0)
        shifts = tl.arange(0, PER_WORD) * BITS
        codes = packed[:, :, None] >> shifts[None, None, :]
    else:  # A code may straddle two words.
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        is_inside = (rows < OUTPUTS) & (columns < INPUTS)
        group_columns = columns // GROUP
        first_word = row_words + columns * BITS // 32
        shifts = (columns * BITS % 32).to(tl.uint32)
        low = tl.load(first_word, is_inside, 0).to(tl.uint32, bitcast=True)
        high = tl.load(first_word + 1, is_inside & (shifts + BITS > 32), 0).to(tl.uint32, bitcast=True)
        # The high word is shifted in two steps, since a shift by 32 is undefined.
        joined = (low >> shifts) | (high << (31 - shifts) << 1)
        codes = joined.to(tl.int32, bitcast=True)[:, :, None]
    codes = codes & ((1 << BITS) - 1)

    groups = rows * (INPUTS // GROUP) + group_columns
    stored_scales = tl.load(scales + groups, is_inside, 0)
    if MODE == "nvfp4":
        group_scales = _from_e4m3(stored_scales.to(tl.int32))
    elif MODE == "mxfp4" or MODE == "mxfp8":
        group_scales = _from_e8m0(stored_scales.to(tl.int32))
    else:
        group_scales = stored_scales.to(tl.float32)
    if row_scales is not None:
        group_scales = group_scales * tl.load(row_scales + rows, rows < OUTPUTS, 0)

    if MODE == "affine":
        group_biases = tl.load(biases + groups, is_inside, 0).to(tl.float32)
        values = codes.to(tl.float32) * group_scales[:, :, None] + group_biases[:, :, None]
    elif BITS == 4:
        values = _from_e2m1(codes) * group_scales[:, :, None]
    else:
        values = _from_e4m3(codes) * group_scales[:, :, None]
    return tl.reshape(values, (rows.shape[0], COLUMNS))


@triton.jit
def _unpack(
    words, scales, biases, row_scales, dense,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, MODE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes one tile of `dense`, (OUTPUTS, INPUTS)."""
    column_tile = tl.program_id(0)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = dequantize_tile(
        words, scales, biases, row_scales, rows, column_tile, OUTPUTS, INPUTS, BITS, GROUP, MODE, COLUMNS
    )
    is_inside = (rows < OUTPUTS) & (columns < INPUTS)
    tl.store(dense + rows * INPUTS + columns, values.to(dense.dtype.element_ty), is_inside)


def unpack(
    words: Tensor,
    scales: Tensor,
    biases: Tensor | None,
    row_scales: Tensor | None,
    bits: int,
    mode: str,
    dtype: torch.dtype,
) -> Tensor:
    """Returns (out_features, in_features), computed in float32 and rounded once. The arguments are `FrozenMatrix`'s."""
    out_features = len(words)
    in_features = words.shape[1] * WORD_BITS // bits
    dense = torch.empty((out_features, in_features), dtype=dtype, device=words.device)
    column_tiles = -(-in_features // _COLUMNS)
    row_tiles = -(-out_features // _ROWS)
    _unpack[column_tiles, row_tiles](
        words,
        scales,
        biases,
        row_scales,
        dense,
        OUTPUTS=out_features,
        INPUTS=in_features,
        BITS=bits,
        GROUP=in_features // scales.shape[1],
        MODE=mode,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=_WARPS,
    )
    return dense
