"""FlashAttention over flat tokens of variable length, as one operation that the compiler leaves alone.

Shared keys and values are spread inside it, forward and again backward, so only the distinct ones are kept.
`sizes` is a host tensor of the longest sequence and whether anything is shared: as numbers, each new value would
recompile the layer.
"""

from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten


def _spread(k: Tensor, v: Tensor, keys: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    if not sizes[1]:
        return k, v
    places = keys.clamp(max=len(k) - 1)
    return k.index_select(0, places), v.index_select(0, places)


def _options(scale: float, window: int, causal: bool) -> dict[str, Any]:
    return {"scale": scale} | (
        {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1} if window else {}
    )


@torch.library.custom_op("macft::attend", mutates_args=())
def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, query_starts: Tensor, key_starts: Tensor, sizes: Tensor,
    scale: float, window: int, causal: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """q, k and v are [tokens, heads, head size]. A sequence's queries are the last of its keys."""
    longest = int(sizes[0])
    output, log_sums, *_ = _ATEN._flash_attention_forward(
        q, *_spread(k, v, keys, sizes), query_starts, key_starts, longest, longest, 0.0, causal, False,
        **_options(scale, window, causal),
    )  # fmt: skip
    return output.contiguous(), log_sums


@torch.library.custom_op("macft::attend_backward", mutates_args=())
def _attend_backward(
    d_output: Tensor, output: Tensor, log_sums: Tensor,
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, query_starts: Tensor, key_starts: Tensor, sizes: Tensor,
    scale: float, window: int, causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    longest = int(sizes[0])
    random_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # Not read: attention has no dropout here.
    dq, *spread = _ATEN._flash_attention_backward(
        d_output, q, *_spread(k, v, keys, sizes), output, log_sums, query_starts, key_starts, longest, longest, 0.0,
        causal, random_state, random_state[0], **_options(scale, window, causal),
    )  # fmt: skip
    if sizes[1]:
        # Added in float32. The kernel leaves unused slots unwritten, and those land in the extra row.
        shape = (len(k) + 1, *k.shape[1:])
        spread = [
            k.new_zeros(shape, dtype=torch.float32).index_add_(0, keys, d.float())[:-1].to(k.dtype) for d in spread
        ]
    return dq.contiguous(), spread[0].contiguous(), spread[1].contiguous()


@attend.register_fake
def _(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_attend_backward.register_fake
def _(d_output: Tensor, output: Tensor, log_sums: Tensor, q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]


def _backward(ctx: Any, d_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(d_output, *ctx.saved_tensors, *ctx.settings), *[None] * 7


attend.register_autograd(_backward, setup_context=_remember)
