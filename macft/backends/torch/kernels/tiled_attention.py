"""Causal attention in strips of queries, for long rows on a CPU.

torch's own kernel multiplies through MKL even where that is slow, and computes the scores that a window hides.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from macft.backends.torch.kernels import matmul
from macft.backends.torch.kernels.matmul import multiply
from macft.data.batching.layouts import tiles

_LEAST_QUERIES = 512
_STACKED_QUERIES = 384  # In a strip, whose scores then stay in the processor's cache.


def strips_are_faster(q: Tensor, keys: int, window: int | None) -> bool:
    is_long = q.is_cpu and q.dtype == torch.float32 and q.shape[2] >= _LEAST_QUERIES
    return is_long and (matmul.mkl_is_slow() or keys >= 2 * (window or keys))


class StripAttention(torch.autograd.Function):
    """[rows, heads, length, head size]. The queries are the last of the keys. Only the inputs are kept."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale, ctx.window = scale, window
        q, k, v = _stacked(q, k).mul(scale), k.contiguous(), v.contiguous()
        output = q.new_empty((*q.shape[:-1], v.shape[3]))
        for own, seen, weights in _weights(q, k, window):
            output[own].flatten(0, 1).copy_(multiply(weights, v[seen].T))
        return _unstacked(output)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        q, dy, k, v = _stacked(q, k).mul(ctx.scale), _stacked(dy, k), k.contiguous(), v.contiguous()
        dq, dk, dv = torch.empty_like(q), k.new_zeros(k.mT.shape).mT, v.new_zeros(v.mT.shape).mT
        for own, seen, weights in _weights(q, k, ctx.window):
            grad = dy[own].flatten(0, 1)
            d_scores = multiply(grad, v[seen])
            torch.ops.aten._softmax_backward_data.out(d_scores, weights, 1, q.dtype, grad_input=d_scores)
            dq[own].flatten(0, 1).copy_(multiply(d_scores, k[seen].T))
            dk[seen].T.add_(multiply(q[own].flatten(0, 1).T, d_scores.T))
            dv[seen].T.add_(multiply(grad.T, weights.T))
        return _unstacked(dq.mul_(ctx.scale)), dk, dv, None, None


def _weights(q: Tensor, k: Tensor, window: int | None) -> Iterator[tuple[Any, Any, Tensor]]:
    """For each strip of each key head: where its queries lie, where its keys do, and their softmax."""
    rows, num_key_value_heads, queries, group, _ = q.shape
    for own, seen in tiles(queries, k.shape[2], window, max(1, _STACKED_QUERIES // group)):
        height, width = own.stop - own.start, seen.stop - seen.start
        ahead = q.new_full((height, height), -torch.inf).triu_(1)[:, None]
        behind = torch.full_like(ahead[:, 0], -torch.inf).tril_(width - height - window)[:, None] if window else None
        for row, head in product(range(rows), range(num_key_value_heads)):
            scores = multiply(q[row, head, own].flatten(0, 1), k[row, head, seen])
            scores.view(height, group, width)[..., -height:].add_(ahead)
            if behind is not None:
                scores.view(height, group, width)[..., :height].add_(behind)
            yield (row, head, own), (row, head, seen), torch.softmax(scores, 1, out=scores)


def _stacked(q: Tensor, k: Tensor) -> Tensor:
    """[rows, key heads, length, heads that share them, head size], so that a strip is one matrix."""
    return q.unflatten(1, (k.shape[1], -1)).transpose(2, 3).contiguous()


def _unstacked(values: Tensor) -> Tensor:
    return values.transpose(2, 3).flatten(1, 2)
