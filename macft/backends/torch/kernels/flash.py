"""FlashAttention over flat sequences of variable length, as one operation that the compiler leaves alone.

Shared keys and values are gathered inside it, in the forward and again in the backward pass, so only the distinct ones
are saved. The arguments are:

q: (tokens, heads, head_dim). A sequence's queries are the last of its keys.
k, v: (tokens, key_value_heads, head_dim).
key_tokens: (key slots,), the token in each slot of all sequences' keys. Unused slots point one past the last token.
cu_seqlens_q, cu_seqlens_k: (sequences + 1,), FlashAttention's cumulative lengths.
sizes: a host tensor of the longest sequence's length, and of whether any token is shared. As plain numbers, each new
    value would recompile the block.
window: the sliding window, or 0 for none.
"""

from typing import Any

import torch
from torch import Tensor

from macft.backends.torch.kernels.autograd import AutogradContext

_ATEN = torch.ops.aten
_NO_DROPOUT = 0.0
_NUM_TENSOR_INPUTS = 7


@torch.library.custom_op("macft::attend", mutates_args=())
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_tokens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    sizes: Tensor,
    scale: float,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output, shaped as `q`, and each softmax's logsumexp, (heads, tokens)."""
    max_length = int(sizes[0])
    output, logsumexp, *_ = _ATEN._flash_attention_forward(
        q,
        *_gather_shared(k, v, key_tokens, sizes),
        cu_seqlens_q,
        cu_seqlens_k,
        max_length,
        max_length,
        _NO_DROPOUT,
        causal,
        False,  # No debug mask.
        **_options(scale, window, causal),
    )
    return output.contiguous(), logsumexp


@torch.library.custom_op("macft::attend_backward", mutates_args=())
def _attend_backward(
    grad_output: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_tokens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    sizes: Tensor,
    scale: float,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients w.r.t. q, k and v."""
    max_length = int(sizes[0])
    random_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # It is not read, as there is no dropout.
    grad_q, grad_k, grad_v = _ATEN._flash_attention_backward(
        grad_output,
        q,
        *_gather_shared(k, v, key_tokens, sizes),
        output,
        logsumexp,
        cu_seqlens_q,
        cu_seqlens_k,
        max_length,
        max_length,
        _NO_DROPOUT,
        causal,
        random_state,
        random_state[0],
        **_options(scale, window, causal),
    )
    if _has_shared_tokens(sizes):
        grad_k = _sum_by_token(grad_k, key_tokens, k)
        grad_v = _sum_by_token(grad_v, key_tokens, k)
    return grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous()


def _has_shared_tokens(sizes: Tensor) -> bool:
    return bool(sizes[1])


def _gather_shared(k: Tensor, v: Tensor, key_tokens: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and values of every sequence in full, each (key slots, key_value_heads, head_dim)."""
    if not _has_shared_tokens(sizes):
        return k, v
    indices = key_tokens.clamp(max=len(k) - 1)
    return k.index_select(0, indices), v.index_select(0, indices)


def _sum_by_token(slot_grads: Tensor, key_tokens: Tensor, like: Tensor) -> Tensor:
    """Adds up each token's slots in float32, and returns a tensor with the shape and dtype of `like`."""
    # The kernel leaves unused slots unwritten, and those land in an extra row.
    total = like.new_zeros((len(like) + 1, *like.shape[1:]), dtype=torch.float32)
    total.index_add_(0, key_tokens, slot_grads.float())
    return total[:-1].to(like.dtype)


def _options(scale: float, window: int, causal: bool) -> dict[str, float]:
    """Returns the kernel's keyword arguments."""
    options = {"scale": scale}
    if window:
        options["window_size_left"] = window - 1
        options["window_size_right"] = 0 if causal else window - 1
    return options


@attend.register_fake
def _attend_shapes(q: Tensor, *_rest: object) -> tuple[Tensor, Tensor]:
    logsumexp_shape = (q.shape[1], q.shape[0])
    return q.new_empty(q.shape), q.new_empty(logsumexp_shape, dtype=torch.float32)


@_attend_backward.register_fake
def _attend_backward_shapes(
    grad_output: Tensor, output: Tensor, logsumexp: Tensor, q: Tensor, k: Tensor, *_rest: object
) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


def _setup_context(ctx: AutogradContext, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_NUM_TENSOR_INPUTS])
    ctx.settings = inputs[_NUM_TENSOR_INPUTS:]


def _backward(ctx: AutogradContext, grad_output: Tensor, _grad_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    grad_q, grad_k, grad_v = _attend_backward(grad_output, *ctx.saved_tensors, *ctx.settings)
    # The four index tensors and the three settings have no gradient.
    return grad_q, grad_k, grad_v, None, None, None, None, None, None, None


attend.register_autograd(_backward, setup_context=_setup_context)
