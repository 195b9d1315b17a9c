"""Multiplying by a frozen matrix. A quantized one is dequantized for the forward pass, and again for the backward.

Throughout, `x` is (tokens, in_features), and its output's gradient `grad_y` is (tokens, out_features).
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from macft.backends.devices import DEQUANTIZED_AT_ONCE
from macft.backends.torch.kernels.autograd import AutogradContext
from macft.backends.torch.kernels.matmul import multiply
from macft.models.weights.quantization import CODE_VALUES, SCALE_VALUES

_WORD_BITS = 32
_CPU_VALUES_AT_ONCE = 1 << 20  # So that the temporaries stay in the processor's cache.
_NUM_TENSOR_FIELDS = 4  # Of a `FrozenMatrix`. They come first.


class FrozenMatrix(NamedTuple):
    """A matrix, or a stack of experts' matrices, in the form that `Quantized` has. It is dense if it has no scales."""

    weight: Tensor
    """(out_features, in_features) or, if it is quantized, (out_features, words)."""
    scales: Tensor | None
    """(out_features, groups)"""
    biases: Tensor | None
    """(out_features, groups), in the affine format only."""
    row_scales: Tensor | None
    """(out_features, 1), in some other formats."""
    bits: int
    mode: str
    dtype: torch.dtype
    """What it is dequantized to."""
    uses_kernel: bool
    """Whether Triton dequantizes it."""

    @property
    def in_features(self) -> int:
        """The width of a quantized matrix once it is unpacked."""
        return self.weight.shape[-1] * _WORD_BITS // self.bits

    def select(self, index: int | slice) -> "FrozenMatrix":
        """Indexes the first axis, for some of a matrix's rows or for one expert of a stack."""
        tensors = (self.weight, self.scales, self.biases, self.row_scales)
        selected = [None if tensor is None else tensor[index] for tensor in tensors]
        return FrozenMatrix._make((*selected, *self[_NUM_TENSOR_FIELDS:]))

    def dense(self) -> Tensor:
        """Returns (out_features, in_features)."""
        if self.scales is None:
            return self.weight
        if self.uses_kernel:
            return _kernel()(self.weight, self.scales, self.biases, self.row_scales, self.bits, self.mode, self.dtype)
        return dequantize(self)


def dequantize(matrix: FrozenMatrix) -> Tensor:
    """Unpacks a quantized matrix with torch's own operations, to (out_features, in_features)."""
    assert matrix.scales is not None
    out_features, num_groups = matrix.scales.shape
    in_features = matrix.in_features
    dense = matrix.weight.new_empty((out_features, num_groups, in_features // num_groups), dtype=matrix.dtype)
    rows_at_once = max(1, _CPU_VALUES_AT_ONCE // in_features) if dense.is_cpu else out_features
    for start in range(0, out_features, rows_at_once):
        rows = slice(start, start + rows_at_once)
        _dequantize_into(dense[rows], matrix.select(rows))
    return dense.view(out_features, in_features)


def _dequantize_into(out: Tensor, matrix: FrozenMatrix) -> None:
    """Fills `out`, (out_features, groups, group_size)."""
    scales = matrix.scales
    assert scales is not None
    codes = _unpack_codes(matrix.weight.view(torch.uint8), matrix.bits).view_as(out)
    if matrix.biases is not None:
        out.copy_(codes)
        torch.addcmul(matrix.biases[..., None].to(out.dtype), out, scales[..., None].to(out.dtype), out=out)
        return

    # In the floating-point formats, each code, and perhaps each scale, is an index into a table.
    code_values, scale_values = _lookup_tables(matrix.mode, out.device)
    if scale_values is not None:
        scales = scale_values[scales.int()]
    if matrix.row_scales is not None:
        scales = scales * matrix.row_scales
    torch.mul(code_values[codes.int()], scales[..., None], out=out)


def _unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """Spreads the codes in `packed`, (rows, bytes), to a byte each. They are packed from the low bits up."""
    if bits == 8:
        return packed
    if bits == 4:  # Each byte is widened to two, and its high half is moved into the second.
        pairs = packed.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    # Eight codes fill `bits` whole bytes, which are padded to one int64.
    eight_codes = functional.pad(packed.reshape(-1, bits), (0, 8 - bits)).view(torch.int64)
    shifts = torch.arange(0, 8 * bits, bits, device=packed.device)
    return (eight_codes >> shifts).to(torch.uint8).bitwise_and_(2**bits - 1)


@cache
def _lookup_tables(mode: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Returns the value of each code and, if the format's scales are coded too, of each scale."""
    code_values = torch.tensor(CODE_VALUES[mode], device=device)
    if mode not in SCALE_VALUES:
        return code_values, None
    return code_values, torch.tensor(SCALE_VALUES[mode], device=device)


def _kernel() -> Callable[..., Tensor]:
    """Returns the Triton kernel. It is imported on first use, since Triton may be missing."""
    from macft.backends.torch.kernels.unpack_kernel import unpack

    return unpack


def _kernel_matmul(
    x: Tensor,
    backward: bool,
    words: Tensor,
    scales: Tensor,
    biases: Tensor | None,
    row_scales: Tensor | None,
    bits: int,
    mode: str,
    dtype: torch.dtype,
) -> Tensor:
    dense = _kernel()(words, scales, biases, row_scales, bits, mode, dtype)
    return multiply(x, dense.T if backward else dense)


# Opaque to the compiler, which would otherwise keep the dequantized matrix from the forward pass for the backward one.
_opaque_kernel_matmul = torch.library.custom_op("macft::kernel_matmul", _kernel_matmul, mutates_args=())


@_opaque_kernel_matmul.register_fake
def _kernel_matmul_shape(
    x: Tensor,
    backward: bool,
    words: Tensor,
    scales: Tensor,
    biases: Tensor | None,
    row_scales: Tensor | None,
    bits: int,
    *_rest: object,
) -> Tensor:
    in_features = words.shape[1] * _WORD_BITS // bits
    width = in_features if backward else len(words)
    # `len(x)` would fix the number of tokens, and each new one would be compiled anew.
    return x.new_empty((x.shape[0], width))


def frozen_matmul(x: Tensor, matrix: FrozenMatrix, backward: bool) -> Tensor:
    """Returns `x @ W.T`. If `backward`, `x` is the output's gradient, and it returns `x @ W`."""
    if matrix.uses_kernel and torch.compiler.is_compiling():
        return _opaque_kernel_matmul(
            x,
            backward,
            matrix.weight,
            matrix.scales,
            matrix.biases,
            matrix.row_scales,
            matrix.bits,
            matrix.mode,
            matrix.dtype,
        )
    if x.is_cpu and matrix.scales is not None and len(matrix.weight) * matrix.in_features > 2 * DEQUANTIZED_AT_ONCE:
        return _sliced_matmul(x, matrix, backward)
    dense = matrix.dense()
    return multiply(x, dense.T if backward else dense)


def _sliced_matmul(x: Tensor, matrix: FrozenMatrix, backward: bool) -> Tensor:
    """Dequantizes a few rows at a time. A 70B model's largest matrix would take 0.9 GiB as a whole."""
    out_features = len(matrix.weight)
    rows_at_once = max(1, DEQUANTIZED_AT_ONCE // matrix.in_features)
    row_slices = [slice(start, start + rows_at_once) for start in range(0, out_features, rows_at_once)]
    if backward:
        total = x.new_zeros((len(x), matrix.in_features), dtype=torch.float32)
        for rows in row_slices:
            total += multiply(x[:, rows].contiguous(), matrix.select(rows).dense().T)
        return total.to(x.dtype)

    y = x.new_empty((len(x), out_features))
    for rows in row_slices:
        y[:, rows] = multiply(x, matrix.select(rows).dense())
    return y


class FrozenMatmul(torch.autograd.Function):
    """Computes `x @ W.T`. It takes a `FrozenMatrix` field by field, so that the compiler sees its tensors."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, *fields: Any) -> Tensor:
        ctx.save_for_backward(*fields[:_NUM_TENSOR_FIELDS])
        ctx.other_fields = fields[_NUM_TENSOR_FIELDS:]
        return frozen_matmul(x, FrozenMatrix(*fields), backward=False)

    @staticmethod
    def backward(ctx: AutogradContext, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        matrix = FrozenMatrix(*ctx.saved_tensors, *ctx.other_fields)
        field_grads = [None] * len(matrix)
        return frozen_matmul(grad_y, matrix, backward=True), *field_grads


class StreamedMatmul(torch.autograd.Function):
    """Computes `x @ W.T` for a streamed matrix, which lies in another buffer by the time of the backward pass."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, get_matrix: Callable[[], FrozenMatrix]) -> Tensor:
        ctx.get_matrix = get_matrix
        return frozen_matmul(x, get_matrix(), backward=False)

    @staticmethod
    def backward(ctx: AutogradContext, grad_y: Tensor) -> tuple[Tensor, None]:
        return frozen_matmul(grad_y, ctx.get_matrix(), backward=True), None


class LoraMatmul(torch.autograd.Function):
    """Computes `x @ W.T + scale * x @ A.T @ B.T`. Both ways, the LoRA term is added in place to the frozen matmul's.

    `lora_a` is (rank, in_features), and `lora_b` is (out_features, rank).
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        lora_a: Tensor,
        lora_b: Tensor,
        scale: float,
        get_matrix: Callable[[], FrozenMatrix],
    ) -> Tensor:
        low_rank = (x @ lora_a.T).mul_(scale)  # In the same order as without a gradient, so that both round alike.
        ctx.save_for_backward(x, lora_a, lora_b, low_rank)
        ctx.scale = scale
        ctx.get_matrix = get_matrix
        return frozen_matmul(x, get_matrix(), backward=False).addmm_(low_rank, lora_b.T)

    @staticmethod
    def backward(ctx: AutogradContext, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, lora_a, lora_b, low_rank = ctx.saved_tensors
        grad_low_rank = multiply(grad_y, lora_b.T).mul_(ctx.scale)
        grad_b = multiply(low_rank.T, grad_y.T).T
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = frozen_matmul(grad_y, ctx.get_matrix(), backward=True).addmm_(grad_low_rank, lora_a)
        grad_a = multiply(grad_low_rank.T, x.T)
        return grad_x, grad_a, grad_b, None, None


class ExpertMatmul(torch.autograd.Function):
    """Multiplies rows that are sorted by expert, `counts` of each. Only experts with rows are dequantized, in turn."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, get_matrices: Callable[[], FrozenMatrix], counts: list[int]) -> Tensor:
        ctx.get_matrices = get_matrices
        ctx.counts = counts
        return _matmul_by_expert(x, get_matrices(), counts, backward=False)

    @staticmethod
    def backward(ctx: AutogradContext, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return _matmul_by_expert(grad_y, ctx.get_matrices(), ctx.counts, backward=True), None, None


def _matmul_by_expert(x: Tensor, matrices: FrozenMatrix, counts: list[int], backward: bool) -> Tensor:
    outputs = []
    for expert, rows in enumerate(x.contiguous().split(counts)):
        if len(rows):
            outputs.append(frozen_matmul(rows, matrices.select(expert), backward))
    return torch.cat(outputs)
