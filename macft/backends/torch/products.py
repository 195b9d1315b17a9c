"""Multiplying by a frozen matrix. A quantized one is unpacked for the product, forward and again backward."""

from collections.abc import Callable
from typing import Any

import torch

from macft.backends.torch.matmul import multiply
from macft.errors import first_line
from macft.notices import notice

Tensor = torch.Tensor
_CPU_VALUES_AT_ONCE = 1 << 20


def dequantize(words: Tensor, scales: Tensor, biases: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    outputs, inputs = len(words), words.shape[1] * 32 // bits
    dense = torch.empty((*scales.shape, inputs // scales.shape[1]), dtype=dtype, device=words.device)
    height = max(1, _CPU_VALUES_AT_ONCE // inputs) if words.is_cpu else outputs
    for rows in (slice(start, start + height) for start in range(0, outputs, height)):
        codes = words[rows].view(torch.uint8)
        if bits == 4:
            pairs = codes.to(torch.int16)
            codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
        part = dense[rows].copy_(codes.view_as(dense[rows]))
        torch.addcmul(biases[rows, :, None].to(dtype), part, scales[rows, :, None].to(dtype), out=part)
    return dense.view(outputs, inputs)


def kernel_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton needs a C compiler and a recent enough card, and neither can be known without trying."""
    words = torch.arange(128, dtype=torch.int32, device=device).view(16, 8) * 16_654_321
    waves = torch.arange(1024, dtype=torch.float32, device=device).sin()
    scales, a, b = waves[:16, None].to(dtype), waves.view(16, 64), waves[:256].view(16, 16)
    try:
        found = _kernel()(words, scales, scales, 4, dtype, a, b, 2.0)
        expected = dequantize(words, scales, scales, 4, torch.float32) + 2 * b @ a
        torch.testing.assert_close(found.float(), expected, atol=0.2, rtol=0.02)
    except Exception as error:  # noqa: BLE001 (Triton's compiler has no common error class)
        notice(f"Triton does not work here ({first_line(error)}), so weights are unpacked by slower torch operations.")
        return False
    return True


def _kernel() -> Callable[..., Tensor]:
    from macft.backends.torch.unpack_kernel import unpack

    return unpack


def _kernel_product(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    biases: Tensor,
    bits: int,
    a: Tensor | None,
    b: Tensor | None,
    scale: float,
    backward: bool,
) -> Tensor:
    dense = _kernel()(words, scales, biases, bits, x.dtype, a, b, scale)
    return x @ (dense if backward else dense.T)


# Opaque to the compiler, which would otherwise keep the unpacked matrix from the forward pass for the backward one.
_opaque_product = torch.library.custom_op("macft::kernel_product", _kernel_product, mutates_args=())


@_opaque_product.register_fake
def _(x: Tensor, words: Tensor, scales: Tensor, biases: Tensor, bits: int, *rest: Any) -> Tensor:
    # `len(x)` would fix the size, and each new one would be compiled anew.
    return x.new_empty((x.shape[0], words.shape[1] * 32 // bits if rest[-1] else len(words)))


class FrozenProduct(torch.autograd.Function):
    """`x @ W.T`, where W is dense if `scales` is None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, biases: Tensor | None, bits: int) -> Tensor:
        ctx.save_for_backward(weight, scales, biases)
        ctx.bits = bits
        return multiply(
            x, weight if scales is None or biases is None else dequantize(weight, scales, biases, bits, x.dtype)
        )

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, scales, biases = ctx.saved_tensors
        dense = weight if scales is None else dequantize(weight, scales, biases, ctx.bits, dy.dtype)
        return multiply(dy, dense.T), None, None, None, None


class KernelProduct(torch.autograd.Function):
    """`x @ (W + scale * B @ A).T`. Adding the update while unpacking saves two passes over the activations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, words: Tensor, scales: Tensor, biases: Tensor, bits: int, a: Any, b: Any, scale: float
    ) -> Tensor:
        ctx.save_for_backward(None if a is None else x, words, scales, biases, a, b)
        ctx.bits, ctx.scale = bits, scale
        product = _opaque_product if torch.compiler.is_compiling() else _kernel_product
        return product(x, words, scales, biases, bits, a, b, scale, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, words, scales, biases, a, b = ctx.saved_tensors
        product = _opaque_product if torch.compiler.is_compiling() else _kernel_product
        dx = product(dy, words, scales, biases, ctx.bits, a, b, ctx.scale, True) if ctx.needs_input_grad[0] else None
        if a is None:
            return dx, *[None] * 7
        da = ((dy @ b.to(dy.dtype)).T @ x).float() * ctx.scale
        db = (dy.T @ (x @ a.to(dy.dtype).T)).float() * ctx.scale
        return dx, None, None, None, None, da, db, None
