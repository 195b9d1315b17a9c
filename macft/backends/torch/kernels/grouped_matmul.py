"""One projection of all of a layer's experts, with its LoRA update, in a fixed number of launches each way."""

from collections.abc import Callable

import torch
from torch import Tensor

from macft.backends.torch.kernels.autograd import AutogradContext
from macft.backends.torch.kernels.quantized_matmul import FrozenMatrix


class GroupedMatmul(torch.autograd.Function):
    """Computes `x @ W.T + scale * x @ A.T @ B.T`, where each row has its own expert's W, A and B.

    x: (rows, in_features), sorted by expert.
    trained_weight: (experts, out_features, in_features) in full fine-tuning. If it is None, W is `get_matrices()`.
    lora_a, lora_b: (experts, rank, in_features) and (experts, out_features, rank) in float32, or None. The kernel casts
        each tile as it loads it, so no cast copy is kept for the backward pass.
    offsets: (experts + 1,), where each expert's rows begin.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        trained_weight: Tensor | None,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        scale: float,
        offsets: Tensor,
        get_matrices: Callable[[], FrozenMatrix],
    ) -> Tensor:
        # Triton may be missing, so the kernels are imported on first use.
        from macft.backends.torch.kernels.grouped_kernel import grouped_matmul

        x = x.contiguous()
        matrices = get_matrices() if trained_weight is None else _dense(trained_weight)
        y = grouped_matmul(x, matrices, offsets, backward=False)
        low_rank = None
        if lora_a is not None and lora_b is not None:
            # The update is a product of its own: added to a half-precision weight, rounding would distort it.
            low_rank = grouped_matmul(x, _dense(lora_a), offsets, backward=False, factor=scale)
            grouped_matmul(low_rank, _dense(lora_b), offsets, backward=False, add_to=y)

        is_trained = trained_weight is not None or low_rank is not None
        ctx.save_for_backward(x if is_trained else None, trained_weight, lora_a, lora_b, low_rank, offsets)
        ctx.scale = scale
        ctx.get_matrices = get_matrices
        return y

    @staticmethod
    def backward(ctx: AutogradContext, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        from macft.backends.torch.kernels.grouped_kernel import grouped_matmul, grouped_weight_grad

        x, trained_weight, lora_a, lora_b, low_rank, offsets = ctx.saved_tensors
        grad_y = grad_y.contiguous()
        grad_x = None
        if ctx.needs_input_grad[0]:
            matrices = ctx.get_matrices() if trained_weight is None else _dense(trained_weight)
            grad_x = grouped_matmul(grad_y, matrices, offsets, backward=True)
        grad_weight = None
        if trained_weight is not None:
            grad_weight = grouped_weight_grad(grad_y, x, offsets, trained_weight.dtype)
        if low_rank is None:
            return grad_x, grad_weight, None, None, None, None, None

        grad_low_rank = grouped_matmul(grad_y, _dense(lora_b), offsets, backward=True, factor=ctx.scale)
        if grad_x is not None:
            grouped_matmul(grad_low_rank, _dense(lora_a), offsets, backward=True, add_to=grad_x)
        grad_a = grouped_weight_grad(grad_low_rank, x, offsets, lora_a.dtype)
        grad_b = grouped_weight_grad(grad_y, low_rank, offsets, lora_b.dtype)
        return grad_x, grad_weight, grad_a, grad_b, None, None, None


def _dense(weight: Tensor) -> FrozenMatrix:
    """Describes a stack of matrices that is not quantized."""
    return FrozenMatrix(weight, None, None, None, bits=0, mode="affine", dtype=weight.dtype, uses_kernel=False)
