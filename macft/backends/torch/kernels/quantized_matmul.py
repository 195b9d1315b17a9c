"""Multiplying by a frozen matrix. A quantized one is unpacked for the product, forward and again backward."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from macft.backends.devices import UNPACKED_AT_ONCE
from macft.backends.torch.kernels.matmul import multiply
from macft.models.weights.quantization import CODE_VALUES, SCALE_VALUES

Tensor = torch.Tensor
KERNEL_BITS = (2, 4, 8)
_CPU_VALUES_AT_ONCE = 1 << 20


class Frozen(NamedTuple):
    """A matrix, or a stack of them, as `Quantized` has it. It is dense if it has no scales."""

    weight: Tensor
    scales: Tensor | None
    biases: Tensor | None
    row_scales: Tensor | None
    bits: int
    mode: str
    dtype: torch.dtype
    uses_kernel: bool

    def part(self, index: int | slice) -> "Frozen":
        tensors: Any = (None if tensor is None else tensor[index] for tensor in self[:4])
        return Frozen._make((*tensors, *self[4:]))

    def dense(self) -> Tensor:
        if self.scales is None:
            return self.weight
        return (
            _kernel()(self.weight, self.scales, self.biases, self.bits, self.dtype)
            if self.uses_kernel
            else dequantize(self)
        )


def dequantize(packed: Frozen) -> Tensor:
    assert packed.scales is not None
    outputs, inputs = len(packed.weight), packed.weight.shape[1] * 32 // packed.bits
    dense = packed.weight.new_empty((*packed.scales.shape, inputs // packed.scales.shape[1]), dtype=packed.dtype)
    height = max(1, _CPU_VALUES_AT_ONCE // inputs) if dense.is_cpu else outputs
    for rows in (slice(start, start + height) for start in range(0, outputs, height)):
        (words, scales, biases, row_scales, *_), part = packed.part(rows), dense[rows]
        assert scales is not None
        codes = _codes(words.view(torch.uint8), packed.bits).view_as(part)
        if biases is not None:
            torch.addcmul(
                biases[..., None].to(part.dtype), part.copy_(codes), scales[..., None].to(part.dtype), out=part
            )
            continue
        code_values, scale_values = _values(packed.mode, dense.device)
        scales = scales if scale_values is None else scale_values[scales.int()]
        torch.mul(
            code_values[codes.int()], (scales if row_scales is None else scales * row_scales)[..., None], out=part
        )
    return dense.view(outputs, inputs)


def _codes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    # Eight codes fill `bits` whole bytes.
    eights = torch.nn.functional.pad(packed.reshape(-1, bits), (0, 8 - bits)).view(torch.int64)
    return (eights >> torch.arange(0, 8 * bits, bits, device=packed.device)).to(torch.uint8).bitwise_and_(2**bits - 1)


@cache
def _values(mode: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
    scales = torch.tensor(SCALE_VALUES[mode], device=device) if mode in SCALE_VALUES else None
    return torch.tensor(CODE_VALUES[mode], device=device), scales


def _kernel() -> Callable[..., Tensor]:
    from macft.backends.torch.kernels.unpack_kernel import unpack

    return unpack


def _kernel_product(
    x: Tensor, words: Tensor, scales: Tensor, biases: Tensor, bits: int, dtype: torch.dtype, backward: bool
) -> Tensor:
    dense = _kernel()(words, scales, biases, bits, dtype)
    return multiply(x, dense.T if backward else dense)


# Opaque to the compiler, which would otherwise keep the unpacked matrix from the forward pass for the backward one.
_opaque_product = torch.library.custom_op("macft::kernel_product", _kernel_product, mutates_args=())


@_opaque_product.register_fake
def _(x: Tensor, words: Tensor, scales: Tensor, biases: Tensor, bits: int, *rest: Any) -> Tensor:
    # `len(x)` would fix the size, and each new one would be compiled anew.
    return x.new_empty((x.shape[0], words.shape[1] * 32 // bits if rest[-1] else len(words)))


def product(x: Tensor, frozen: Frozen, backward: bool) -> Tensor:
    if frozen.uses_kernel and torch.compiler.is_compiling():
        return _opaque_product(x, frozen.weight, frozen.scales, frozen.biases, frozen.bits, frozen.dtype, backward)
    if x.is_cpu and frozen.scales is not None and frozen.weight.numel() * 32 // frozen.bits > 2 * UNPACKED_AT_ONCE:
        return _in_slices(x, frozen, backward)
    dense = frozen.dense()
    return multiply(x, dense.T if backward else dense)


def _in_slices(x: Tensor, frozen: Frozen, backward: bool) -> Tensor:
    """A 70B model's largest matrix would unpack to 0.9 GiB."""
    outputs, inputs = len(frozen.weight), frozen.weight.shape[1] * 32 // frozen.bits
    height = max(1, UNPACKED_AT_ONCE // inputs)
    y = x.new_zeros((len(x), inputs), dtype=torch.float32) if backward else x.new_empty((len(x), outputs))
    for rows in (slice(start, start + height) for start in range(0, outputs, height)):
        if backward:
            y += multiply(x[:, rows].contiguous(), frozen.part(rows).dense().T)
        else:
            y[:, rows] = multiply(x, frozen.part(rows).dense())
    return y.to(x.dtype)


class FrozenProduct(torch.autograd.Function):
    """`x @ W.T`, for the fields of a `Frozen`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *fields: Any) -> Tensor:
        ctx.save_for_backward(*fields[:4])
        ctx.packing = fields[4:]
        return product(x, Frozen(*fields), False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return product(dy, Frozen(*ctx.saved_tensors, *ctx.packing), True), *[None] * 8


class BorrowedProduct(torch.autograd.Function):
    """The same for a streamed matrix, which lies in another buffer by the time of the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Callable[[], Frozen]) -> Tensor:
        ctx.frozen = frozen
        return product(x, frozen(), False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return product(dy, ctx.frozen(), True), None


class LoraProduct(torch.autograd.Function):
    """`x @ W.T + scale * x @ A.T @ B.T`. Both ways, the update is added in place to the frozen product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, scale: float, frozen: Callable[[], Frozen]) -> Tensor:
        low = (x @ a.T).mul_(scale)  # As without a gradient, so that both round alike.
        ctx.save_for_backward(x, a, b, low)
        ctx.scale, ctx.frozen = scale, frozen
        return product(x, frozen(), False).addmm_(low, b.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, low = ctx.saved_tensors
        d_low, db = multiply(dy, b.T).mul_(ctx.scale), multiply(low.T, dy.T).T
        dx = product(dy, ctx.frozen(), True).addmm_(d_low, a) if ctx.needs_input_grad[0] else None
        return dx, multiply(d_low.T, x.T), db, None, None


class ExpertProduct(torch.autograd.Function):
    """The same for rows in order of their experts. Only the experts that have rows are unpacked, one at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Callable[[], Frozen], counts: list[int]) -> Tensor:
        ctx.frozen, ctx.counts = frozen, counts
        return _by_expert(x, frozen(), counts, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _by_expert(dy, ctx.frozen(), ctx.counts, True), None, None


def _by_expert(x: Tensor, frozen: Frozen, counts: list[int], backward: bool) -> Tensor:
    parts = enumerate(x.contiguous().split(counts))
    return torch.cat([product(rows, frozen.part(expert), backward) for expert, rows in parts if len(rows)])
