"""A Triton kernel that unpacks an affine-quantized matrix, and adds a LoRA update to it in the same pass."""

import torch
import triton
import triton.language as tl

_ROWS, _COLUMNS, _WARPS = 64, 128, 4


@triton.jit
def _unpack(  # type: ignore[no-untyped-def]
    words, scales, biases, a, b, dense, scale, outputs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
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

    if RANK > 0:
        ranks = tl.arange(0, PADDED_RANK)
        left = tl.load(b + rows * RANK + ranks[None, :], (rows < outputs) & (ranks[None, :] < RANK), 0) * scale
        right = tl.load(a + ranks[:, None] * INPUTS + columns, (ranks[:, None] < RANK) & (columns < INPUTS), 0)
        kind = dense.dtype.element_ty
        values += tl.dot(left.to(kind), right.to(kind), input_precision="ieee")
    tl.store(dense + rows * INPUTS + columns, values.to(dense.dtype.element_ty), (rows < outputs) & (columns < INPUTS))


def unpack(
    words: torch.Tensor,
    scales: torch.Tensor,
    biases: torch.Tensor,
    bits: int,
    dtype: torch.dtype,
    a: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
    scale: float = 0.0,
) -> torch.Tensor:
    """`codes * scales + biases + scale * b @ a`, summed in float32 and rounded once."""
    outputs, inputs = len(words), words.shape[1] * 32 // bits
    rank = 0 if a is None else len(a)
    dense = torch.empty((outputs, inputs), dtype=dtype, device=words.device)
    _unpack[-(-inputs // _COLUMNS), -(-outputs // _ROWS)](
        words, scales, biases, a, b, dense, scale, outputs,
        inputs, bits, inputs // scales.shape[1], rank, max(16, 1 << (rank - 1).bit_length()), _ROWS, _COLUMNS,
        num_warps=_WARPS,
    )  # fmt: skip
    return dense
