"""Moving between the flat list of distinct tokens and padded rows, in which a shared token stands several times."""

from dataclasses import dataclass

import torch
from torch import Tensor

from macft.backends.torch.kernels.autograd import AutogradContext


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, values: Tensor, indices: Tensor) -> Tensor:
        ctx.flat_indices = indices.flatten()
        ctx.shape = values.shape
        return values.index_select(0, ctx.flat_indices).unflatten(0, indices.shape)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        flat_grad = grad.reshape(-1, *ctx.shape[1:]).float()
        total.index_add_(0, ctx.flat_indices.long(), flat_grad)
        return total.to(grad.dtype), None


def gather(values: Tensor, indices: Tensor) -> Tensor:
    """Returns `values[indices]`. The backward pass sums a repeated index's gradients in float32."""
    return _Gather.apply(values, indices)


@dataclass(frozen=True)
class PaddedRows:
    """Maps a micro-batch's distinct tokens to the slots of its right-padded rows, and back."""

    slot_tokens: Tensor
    """(rows, length): the token in each slot."""
    token_slots: Tensor
    """(tokens,): a slot that holds each token."""
    is_real: Tensor | None
    """(rows, length): False for padding. Only an encoder needs it."""

    def matches(self, x: Tensor) -> bool:
        """Says whether `x` is (rows, length, features), or (rows * length, features)."""
        return x.shape[:-1] in (self.slot_tokens.shape, (self.slot_tokens.numel(),))

    def pad(self, x: Tensor) -> Tensor:
        """Maps (tokens, ...) to (rows, length, ...)."""
        return gather(x, self.slot_tokens)

    def unpad(self, x: Tensor) -> Tensor:
        """Maps (rows, length, features) to (tokens, features)."""
        return x.reshape(-1, x.shape[-1]).index_select(0, self.token_slots)
