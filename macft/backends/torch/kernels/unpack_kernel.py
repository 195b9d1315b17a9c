"""A Triton kernel that unpacks an affine-quantized matrix in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each program unpacks one tile of the matrix.
_ROWS = 64
_COLUMNS = 128
_WARPS = 4
_WORD_BITS = 32


@triton.jit
def _unpack(  # type: ignore[no-untyped-def]
    words, scales, biases, dense, outputs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes one tile of `dense`, which has `outputs` rows and `INPUTS` columns, in groups of `GROUP`."""
    PER_WORD: tl.constexpr = 32 // BITS
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    word_columns = tl.program_id(0) * (COLUMNS // PER_WORD) + tl.arange(0, COLUMNS // PER_WORD)[None, :]

    has_word = (rows < outputs) & (word_columns < INPUTS // PER_WORD)
    packed = tl.load(words + rows * (INPUTS // PER_WORD) + word_columns, has_word, 0)
    groups = rows * (INPUTS // GROUP) + word_columns // (GROUP // PER_WORD)
    scale = tl.load(scales + groups, has_word, 0).to(tl.float32)
    bias = tl.load(biases + groups, has_word, 0).to(tl.float32)
    codes = (packed[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    values = tl.reshape(codes.to(tl.float32) * scale[:, :, None] + bias[:, :, None], (ROWS, COLUMNS))
    if dense.dtype.element_ty == tl.bfloat16:
        # Rounds to nearest even, as a card's own cast does. Triton's interpreter would cut the bits off.
        raw = values.to(tl.int32, bitcast=True)
        values = ((raw + 0x7FFF + ((raw >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(dense + rows * INPUTS + columns, values.to(dense.dtype.element_ty), (rows < outputs) & (columns < INPUTS))


def unpack(words: Tensor, scales: Tensor, biases: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Returns `codes * scales + biases`, (out_features, in_features), summed in float32 and rounded once.

    words: (out_features, in_features * bits / 32).
    scales, biases: (out_features, groups).
    """
    out_features = len(words)
    in_features = words.shape[1] * _WORD_BITS // bits
    group_size = in_features // scales.shape[1]
    dense = torch.empty((out_features, in_features), dtype=dtype, device=words.device)
    column_tiles = -(-in_features // _COLUMNS)
    row_tiles = -(-out_features // _ROWS)
    _unpack[column_tiles, row_tiles](
        words, scales, biases, dense, out_features, in_features, bits, group_size, _ROWS, _COLUMNS, num_warps=_WARPS
    )
    return dense
