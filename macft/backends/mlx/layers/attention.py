"""Attention over the flat list of distinct tokens, in the place of the function that mlx-lm's models call.

The sliding window follows transformers, since mlx-lm ignores it for many families.
"""

from dataclasses import dataclass
from itertools import zip_longest

import mlx.core as mx
import mlx.nn as nn

from macft.backends.decoding.kv_cache import KVCache, SlottedKVCache
from macft.backends.devices import TILE_HEIGHT, FastPath
from macft.backends.mlx.arrays import split
from macft.backends.mlx.decoding.cache_view import cache_view
from macft.backends.mlx.forward_context import ForwardContext
from macft.backends.mlx.kernels.sdpa import Mask, sdpa
from macft.backends.mlx.layers.flat_cache import FlatCache
from macft.backends.mlx.row_groups import Lookahead, keys_by_group, outputs_by_token, queries_by_group
from macft.backends.refusals import ATTENTION
from macft.data.batching.layouts import tiles
from macft.models.blocks import Attention
from macft.models.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class FlatAttention:
    """One block's attention. It gathers the tokens into groups of padded rows, or in decoding reads the KV caches.

    Throughout, `sinks` are gpt-oss's attention sinks, (heads,): for each head, a logit that joins its softmax.
    """

    spec: ModelSpec
    attention: Attention
    context: ForwardContext

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        cache: object,
        scale: float,
        mask: object,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """Has the signature of mlx-lm's function, and ignores its `cache` and `mask`.

        q, and the result: (tokens, heads, 1, head_dim).
        k, v: (tokens, key_value_heads, 1, head_dim).
        """
        block = self.context.block
        block.called_replacements.add(ATTENTION)
        output_dtype = getattr(mx, self.context.device.activation_dtype)
        dtype = k.dtype  # It is float32 where the projections have large biases.
        outputs = []

        if "decoding" in block.batch:
            lookaheads = self._if_bidirectional(block.batch.get("prefill_lookaheads"))
            for (kv_cache, span), lookahead in zip_longest(block.batch["decoding"].parts(), lookaheads):
                new_q, new_k, new_v = (array[span].astype(dtype) for array in (q, k, v))
                if isinstance(kv_cache, SlottedKVCache):
                    outputs.append(self._decode(kv_cache, new_q, new_k, new_v, scale, sinks))
                else:
                    outputs.append(self._prefill(kv_cache, new_q, new_k, new_v, scale, sinks, lookahead))
            return mx.concatenate(outputs).astype(output_dtype)

        if not block.forward_only:
            dtype = mx.float32  # See `sdpa`. Cast here, the keys' gradients reach their sum without being rounded.
        row_groups = block.batch["row_groups"]
        queries = queries_by_group(row_groups, q.squeeze(2), dtype)
        keys = keys_by_group(row_groups, k.squeeze(2), dtype)
        values = keys_by_group(row_groups, v.squeeze(2), dtype)
        key_masks = row_groups.get("key_masks", [])
        lookaheads = self._if_bidirectional(row_groups.get("lookaheads"))
        for group_q, group_k, group_v, key_mask, lookahead in zip_longest(queries, keys, values, key_masks, lookaheads):
            outputs.append(self._attend_rows(group_q, group_k, group_v, scale, sinks, key_mask, lookahead))
        return outputs_by_token(row_groups, outputs, output_dtype)[:, :, None]

    def _if_bidirectional(self, lookaheads: list[Lookahead | None] | None) -> list[Lookahead | None]:
        """Returns the micro-batch's lookaheads if this block heeds them."""
        if lookaheads and self.spec.vision and self.spec.vision.is_bidirectional_in(self.attention):
            return lookaheads
        return []

    def _prefill(
        self,
        cache: KVCache,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scale: float,
        sinks: mx.array | None,
        lookahead: Lookahead | None,
    ) -> mx.array:
        """Appends one sequence's tokens to its own cache, and attends. The shapes are as in `__call__`."""
        layer_index = self.context.block.layer_index
        q, k, v = (values.swapaxes(0, 2) for values in (q, k, v))
        if layer_index in cache.keys_and_values:
            past_k, past_v = cache.keys_and_values[layer_index]
            k = mx.concatenate([past_k, k], axis=2)
            v = mx.concatenate([past_v, v], axis=2)
        cache.keys_and_values[layer_index] = [k, v]
        return self._attend_rows(q, k, v, scale, sinks, lookahead=lookahead).swapaxes(0, 2)

    def _decode(
        self, slots: SlottedKVCache, q: mx.array, k: mx.array, v: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        """Writes the new keys and values into the batched cache, and attends. The shapes are as in `__call__`."""
        block = self.context.block
        window = self.attention.window
        views = block.batch["cache_views"]
        if window not in views:
            views[window] = cache_view(slots.lengths, block.batch["decoding"].drafted, window)
        view = views[window]

        key_cache, value_cache = slots.keys_and_values[block.layer_index]
        heads = mx.array(list(range(k.shape[1])))  # Unlike `arange`, it takes no kernel.
        key_cache[view.slots, heads, view.positions] = k.squeeze(2)
        value_cache[view.slots, heads, view.positions] = v.squeeze(2)

        num_rows = len(slots.lengths)
        k = key_cache[:num_rows, :, view.start : view.stop]
        v = value_cache[:num_rows, :, view.start : view.stop]
        has_draft = len(q) > num_rows  # The tokens are then the queries of a single row.
        if has_draft:
            q = q.swapaxes(0, 2)
        if self.context.device.materializes_scores(self.spec, self.attention, 1, 1):
            output = self._unfused(q, k, v, scale, sinks, view.visible)
        else:
            output = self._fused(q, k, v, scale, view.visible)
        return output.swapaxes(0, 2) if has_draft else output

    def _attend_rows(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scale: float,
        sinks: mx.array | None,
        key_mask: mx.array | None = None,
        lookahead: Lookahead | None = None,
    ) -> mx.array:
        """Attends within padded rows, whose queries are the last of their keys.

        q, and the result: (rows, heads, queries, head_dim).
        k, v: (rows, key_value_heads, keys, head_dim).
        key_mask: (rows, keys), False for padding. Only an encoder gives it, and attention is then bidirectional.
        """
        if key_mask is not None:
            return self._bidirectional(q, k, v, scale, key_mask)
        if lookahead:
            return self._tiled(q, k, v, scale, sinks, lookahead)
        num_queries = q.shape[2]
        num_keys = k.shape[2]
        if not self.context.device.materializes_scores(self.spec, self.attention, num_queries, num_keys):
            return self._fused(q, k, v, scale, "causal")
        if num_queries == 1 and num_keys <= (self.attention.window or num_keys):
            return self._unfused(q, k, v, scale, sinks, None)
        return self._tiled(q, k, v, scale, sinks)

    def _bidirectional(self, q: mx.array, k: mx.array, v: mx.array, scale: float, key_mask: mx.array) -> mx.array:
        """Attends to both sides. The shapes are as in `_attend_rows`."""
        window = self.attention.window
        num_keys = k.shape[2]
        visible = key_mask[:, None, None, :]
        if window and num_keys > window:
            is_near = mx.abs(mx.arange(num_keys)[:, None] - mx.arange(num_keys)) < window
            # Padding may see padding, so that a window never leaves it with nothing.
            is_padding_query = ~visible.swapaxes(2, 3)
            visible = (visible | is_padding_query) & is_near
        if self.context.device.uses(FastPath.FUSED_ATTENTION):
            return self._fused(q, k, v, scale, visible)
        return self._unfused(q, k, v, scale, None, visible)

    def _tiled(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scale: float,
        sinks: mx.array | None,
        lookahead: Lookahead | None = None,
    ) -> mx.array:
        """Attends in tiles of queries that each score only the keys they can see. See `_attend_rows`."""
        window = self.attention.window
        # Upcast once, and not in each tile.
        k = k.astype(mx.float32)
        v = v.astype(mx.float32)
        spans = tiles(q.shape[2], k.shape[2], window, TILE_HEIGHT, lookahead["reach"] if lookahead else 0)
        query_tiles = split(q, [query_span.stop - query_span.start for query_span, _ in spans], axis=2)

        outputs = []
        for tile_q, (query_span, key_span) in zip(query_tiles, spans):
            num_keys = key_span.stop - key_span.start
            first_query = k.shape[2] - q.shape[2] + query_span.start - key_span.start
            distance = mx.arange(first_query, first_query + tile_q.shape[2])[:, None] - mx.arange(num_keys)
            least_distance = -lookahead["counts"][:, :, query_span] if lookahead else 0
            visible = (distance >= least_distance) & (distance < (window or num_keys))
            outputs.append(self._unfused(tile_q, k[:, :, key_span], v[:, :, key_span], scale, sinks, visible))
        return mx.concatenate(outputs, axis=2)

    def _fused(self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask) -> mx.array:
        """Calls MLX's attention kernel. The shapes are as in `_attend_rows`."""
        return sdpa(q, k, v, scale, mask, forward_only=self.context.block.forward_only)

    def _unfused(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, sinks: mx.array | None, visible: mx.array | None
    ) -> mx.array:
        """Builds the score matrix, in float32, since half precision cannot tell large scores apart.

        The shapes are as in `_attend_rows`, and `visible` broadcasts to (rows, heads, queries, keys).
        """
        q, k, v = (values.astype(mx.float32) for values in (q, k, v))
        num_rows, num_heads, num_queries, head_dim = q.shape
        _, num_key_value_heads, num_keys, _ = k.shape

        # The heads that share keys are stacked, which makes one large matmul of several small ones.
        stacked_q = (q * scale).reshape(num_rows, num_key_value_heads, -1, head_dim)
        scores = stacked_q @ k.swapaxes(2, 3)
        cap = self.spec.attention_cap
        if cap:
            scores = mx.tanh(scores / cap) * cap
        scores = scores.reshape(num_rows, num_heads, num_queries, num_keys)
        if visible is not None:
            scores = scores + mx.where(visible, 0, -mx.inf)

        weights = mx.softmax(scores, axis=-1, precise=True)
        stacked_weights = weights.reshape(num_rows, num_key_value_heads, -1, num_keys)
        output = (stacked_weights @ v).reshape(q.shape)
        if sinks is None:
            return output
        # A sink has no value, so it only scales the output down, by the softmax's share that the real keys keep.
        return output * mx.sigmoid(mx.logsumexp(scores, axis=-1, keepdims=True) - sinks[:, None, None])


def padded_rows_attention(
    context: ForwardContext,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    cache: object,
    scale: float,
    mask: Mask,
    sinks: mx.array | None = None,
) -> mx.array:
    """Does what mlx-lm's function does, in a safe precision, for a family whose whole blocks see padded rows.

    q, k, v: (rows, heads, length, head_dim).
    """
    context.block.called_replacements.add(ATTENTION)
    return sdpa(q, k, v, scale, mask, forward_only=context.block.forward_only, sinks=sinks)


def gemma2_attention(self: nn.Module, x: mx.array, _mask: object, cache: FlatCache, attend: FlatAttention) -> mx.array:
    """Replaces `__call__` in Gemma 2's attention layer, which in mlx-lm holds every score and calls no function.

    x, and the result: (tokens, 1, hidden_size).
    """
    by_head = (len(x), -1, 1, self.head_dim)
    q = self.q_proj(x).reshape(by_head)
    k = self.k_proj(x).reshape(by_head)
    v = self.v_proj(x).reshape(by_head)
    output = attend(self.rope(q, cache.offset), self.rope(k, cache.offset), v, cache, self.scale, None)
    return self.o_proj(output.reshape(len(x), 1, -1))
