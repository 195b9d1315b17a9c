"""A Triton kernel that unpacks an affine-quantized matrix in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS, _WARPS = 64, 128, 4


@triton.jit
def _unpack(  # type: ignore[no-untyped-def]
    words, scales, biases, dense, outputs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    PER_WORD: tl.constexpr = 32 // BITS
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    word_columns = tl.program_id(0) * (COLUMNS // PER_WORD) + tl.arange(0, COLUMNS // PER_WORD)[None, :]

    has_word = (rows < outputs) & (word_columns < INPUTS // PER_WORD)
    packed = tl.load(words + rows * (INPUTS // PER_WORD) + word_columns, has_word, 0)
    groups = rows * (INPUTS // GROUP) + word_columns // (GROUP // PER_WORD)
    step = tl.load(scales + groups, has_word, 0).to(tl.float32)
    edge = tl.load(biases + groups, has_word, 0).to(tl.float32)
    codes = (packed[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    values = tl.reshape(codes.to(tl.float32) * step[:, :, None] + edge[:, :, None], (ROWS, COLUMNS))
    if dense.dtype.element_ty == tl.bfloat16:
        # To nearest even, as a card's own cast does. Triton's interpreter would cut the bits off.
        raw = values.to(tl.int32, bitcast=True)
        values = ((raw + 0x7FFF + ((raw >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(dense + rows * INPUTS + columns, values.to(dense.dtype.element_ty), (rows < outputs) & (columns < INPUTS))


def unpack(words: Tensor, scales: Tensor, biases: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """`codes * scales + biases`, summed in float32 and rounded once."""
    outputs, inputs = len(words), words.shape[1] * 32 // bits
    dense = torch.empty((outputs, inputs), dtype=dtype, device=words.device)
    _unpack[-(-inputs // _COLUMNS), -(-outputs // _ROWS)](
        words,
        scales,
        biases,
        dense,
        outputs,
        inputs,
        bits,
        inputs // scales.shape[1],
        _ROWS,
        _COLUMNS,
        num_warps=_WARPS,
    )
    return dense
