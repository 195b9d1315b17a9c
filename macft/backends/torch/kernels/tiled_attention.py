"""Causal attention in tiles of queries, for long rows on a CPU.

torch's own kernel multiplies through MKL even where that is slow, and computes the scores that a sliding window hides.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from macft.backends.torch.kernels import matmul
from macft.backends.torch.kernels.autograd import AutogradContext
from macft.backends.torch.kernels.matmul import multiply
from macft.data.batching.layouts import tiles

_MIN_QUERIES = 512
_QUERIES_IN_A_TILE = 384  # Over all the heads that share keys. A tile's scores then stay in the processor's cache.

_TileIndex = tuple[int, int, slice]
"""A row, a key head, and a span of positions."""


def tiling_is_faster(q: Tensor, num_keys: int, window: int | None) -> bool:
    """Says whether `TiledAttention` beats torch's kernel for `q`, (rows, heads, queries, head_dim)."""
    if not (q.is_cpu and q.dtype == torch.float32 and q.shape[2] >= _MIN_QUERIES):
        return False
    window_hides_half = bool(window and num_keys >= 2 * window)
    return matmul.mkl_is_slow() or window_hides_half


class TiledAttention(torch.autograd.Function):
    """Saves only its inputs, and computes each tile's softmax again in the backward pass.

    q, and the result: (rows, heads, queries, head_dim). The queries are the last of the keys.
    k, v: (rows, key_value_heads, keys, head_dim).
    """

    @staticmethod
    def forward(ctx: AutogradContext, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        ctx.window = window
        q = _group_heads(q, k.shape[1]).mul(scale)
        k = k.contiguous()
        v = v.contiguous()
        output = q.new_empty((*q.shape[:-1], v.shape[3]))
        for queries, keys, weights in _tile_weights(q, k, window):
            output[queries].flatten(0, 1).copy_(multiply(weights, v[keys].T))
        return _ungroup_heads(output)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        q = _group_heads(q, k.shape[1]).mul(ctx.scale)
        grad_output = _group_heads(grad_output, k.shape[1])
        k = k.contiguous()
        v = v.contiguous()
        grad_q = torch.empty_like(q)
        # Transposed in memory, as the matmuls below produce them.
        grad_k = k.new_zeros(k.mT.shape).mT
        grad_v = v.new_zeros(v.mT.shape).mT
        for queries, keys, weights in _tile_weights(q, k, ctx.window):
            tile_grad = grad_output[queries].flatten(0, 1)
            grad_scores = multiply(tile_grad, v[keys])
            torch.ops.aten._softmax_backward_data.out(grad_scores, weights, 1, q.dtype, grad_input=grad_scores)
            grad_q[queries].flatten(0, 1).copy_(multiply(grad_scores, k[keys].T))
            grad_k[keys].T.add_(multiply(q[queries].flatten(0, 1).T, grad_scores.T))
            grad_v[keys].T.add_(multiply(tile_grad.T, weights.T))
        return _ungroup_heads(grad_q.mul_(ctx.scale)), grad_k, grad_v, None, None


def _tile_weights(q: Tensor, k: Tensor, window: int | None) -> Iterator[tuple[_TileIndex, _TileIndex, Tensor]]:
    """Yields for each tile of each key head: where its queries lie, where its keys do, and its attention weights.

    `q` is scaled, and shaped as `_group_heads` returns it. The weights are (tile's queries * group_size, tile's keys).
    """
    num_rows, num_key_value_heads, num_queries, group_size, _ = q.shape
    tile_height = max(1, _QUERIES_IN_A_TILE // group_size)
    for query_span, key_span in tiles(num_queries, k.shape[2], window, tile_height):
        height = query_span.stop - query_span.start
        width = key_span.stop - key_span.start
        # Only the square at each end of a tile's keys can be masked: the future on the right, the past on the left.
        future_mask = q.new_full((height, height), -torch.inf).triu_(1)[:, None]
        past_mask = None
        if window:
            past_mask = q.new_full((height, height), -torch.inf).tril_(width - height - window)[:, None]

        for row, head in product(range(num_rows), range(num_key_value_heads)):
            scores = multiply(q[row, head, query_span].flatten(0, 1), k[row, head, key_span])
            scores.view(height, group_size, width)[..., -height:].add_(future_mask)
            if past_mask is not None:
                scores.view(height, group_size, width)[..., :height].add_(past_mask)
            yield (row, head, query_span), (row, head, key_span), torch.softmax(scores, 1, out=scores)


def _group_heads(q: Tensor, num_key_value_heads: int) -> Tensor:
    """Returns (rows, key_value_heads, queries, heads that share them, head_dim), in which a tile is one matrix."""
    return q.unflatten(1, (num_key_value_heads, -1)).transpose(2, 3).contiguous()


def _ungroup_heads(grouped: Tensor) -> Tensor:
    """Undoes `_group_heads`."""
    return grouped.transpose(2, 3).flatten(1, 2)
