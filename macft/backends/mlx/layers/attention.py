"""Attention over the flat list of distinct tokens, in the place of the function that mlx-lm's models call.

The window is transformers', since mlx-lm ignores it for many families.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from macft.backends.decoding.caches import Cache, Slots, keys_in_view
from macft.backends.devices import TILE_HEIGHT, FastPath
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.call import Call, spread
from macft.backends.mlx.kernels.sdpa import Mask, sdpa
from macft.backends.refusals import ATTENTION
from macft.data.batching.layouts import RowGroups, tiles
from macft.models.architecture import Architecture
from macft.models.blocks import Attention

_WEIGHTS = "attention weights"


def upload_layout(layout: RowGroups) -> dict[str, Any]:
    parts = [(block.queries, block.keys, block.real_keys) for block in layout.groups]
    groups = [[upload(array) for array in arrays if array is not None] for arrays in parts]
    return {"groups": groups, "back": upload(layout.back)}


@dataclass(frozen=True, eq=False)
class Attend:
    architecture: Architecture
    attention: Attention
    call: Call

    def __call__(
        self, q: mx.array, k: mx.array, v: mx.array, cache: Any, scale: float, mask: Any, sinks: mx.array | None = None
    ) -> mx.array:
        """Each is [tokens, heads, 1, head size]."""
        binding = self.call.binding
        binding.called.add(ATTENTION)
        output_dtype = getattr(mx, self.call.device.activation_dtype)
        dtype = k.dtype  # float32 where the projections have large biases.
        if "decoding" in binding.context:
            outputs = [
                (self._in_slots if isinstance(held, Slots) else self._in_row)(
                    held, scale, sinks, *(values[span].astype(dtype) for values in (q, k, v))
                )
                for held, span in binding.context["decoding"].parts()
            ]
            return mx.concatenate(outputs).astype(output_dtype)

        outputs, (q, k, v) = [], (values.squeeze(2).astype(dtype) for values in (q, k, v))
        for queries, keys, *real_keys in binding.context["groups"]:
            # A token is a key in many rows, but a query only in one that counts.
            rows = (values.swapaxes(1, 2) for values in (q[queries], spread(k, keys), spread(v, keys)))
            output = self._rows(scale, sinks, *rows, *real_keys).astype(output_dtype)
            outputs.append(output.swapaxes(1, 2).flatten(0, 1))
        return mx.concatenate(outputs)[binding.context["back"]][:, :, None]

    def _in_row(self, cache: Cache, scale: float, sinks: mx.array | None, *new: mx.array) -> mx.array:
        layer, (q, k, v) = self.call.binding.layer, (values.swapaxes(0, 2) for values in new)
        if layer in cache.keys_and_values:
            k, v = (mx.concatenate(list(pair), axis=2) for pair in zip(cache.keys_and_values[layer], (k, v)))
        cache.keys_and_values[layer] = [k, v]
        return self._rows(scale, sinks, q, k, v).swapaxes(0, 2)

    def _in_slots(self, slots: Slots, scale: float, sinks: mx.array | None, q: mx.array, *new: mx.array) -> mx.array:
        binding, count, window = self.call.binding, len(q), self.attention.window
        seen, masks = keys_in_view(slots.lengths, window), binding.context["masks"]
        if len(slots.lengths) == 1:
            start, buffers = slots.lengths[0], slots.keys_and_values[binding.layer]
            for buffer, values in zip(buffers, new):
                buffer[:1, :, start : start + count] = values.swapaxes(0, 2)
            k, v = (buffer[:1, :, seen.start : start + count] for buffer in buffers)
            return self._rows(scale, sinks, q.swapaxes(0, 2), k, v).swapaxes(0, 2)
        if window not in masks:
            positions = mx.array(slots.lengths)
            behind = positions[:, None, None, None] - mx.arange(seen.start, seen.stop)
            masks[window] = mx.arange(count), positions, (behind >= 0) & (behind < (window or seen.stop))
        rows, positions, visible = masks[window]
        for buffer, values in zip(slots.keys_and_values[binding.layer], new):
            buffer[rows, :, positions] = values.squeeze(2)
        k, v = (buffer[:count, :, seen] for buffer in slots.keys_and_values[binding.layer])
        if self.call.device.holds_scores(self.architecture, self.attention, 1, 1):
            return self._plain(scale, sinks, q, k, v, visible)
        is_level = len(set(slots.lengths)) == 1  # Then every key in view is visible.
        return self._fused(scale, q, k, v, None if is_level else visible)

    def _rows(
        self, scale: float, sinks: mx.array | None, q: mx.array, k: mx.array, v: mx.array, real: mx.array | None = None
    ) -> mx.array:
        """[rows, heads, length, head size]. The queries are the last of the keys."""
        device, window, queries, keys = self.call.device, self.attention.window, q.shape[2], k.shape[2]
        if real is not None:
            visible = real[:, None, None, :]
            if window and keys > window:  # Padding may see padding, so that a window never leaves it with nothing.
                is_near = mx.abs(mx.arange(keys)[:, None] - mx.arange(keys)) < window
                visible = (visible | ~visible.swapaxes(2, 3)) & is_near
            if not device.uses(FastPath.FUSED_ATTENTION):
                return self._plain(scale, None, q, k, v, visible)
            return self._fused(scale, q, k, v, visible)
        if not device.holds_scores(self.architecture, self.attention, queries, keys):
            return self._fused(scale, q, k, v, "causal")
        if queries == 1 and keys <= (window or keys):
            return self._plain(scale, sinks, q, k, v, None)
        k, v = k.astype(mx.float32), v.astype(mx.float32)  # Once, and not in each tile.
        strips, outputs = tiles(queries, keys, window, TILE_HEIGHT), []
        parts = mx.split(q, [rows.start for rows, _ in strips[1:]], axis=2) if len(strips) > 1 else [q]
        for part, (_, seen) in zip(parts, strips):
            width = seen.stop - seen.start
            behind = mx.arange(width - part.shape[2], width)[:, None] - mx.arange(width)
            visible = (behind >= 0) & (behind < (window or width))
            outputs.append(self._plain(scale, sinks, part, k[:, :, seen], v[:, :, seen], visible))
        return mx.concatenate(outputs, axis=2)

    def _fused(self, scale: float, q: mx.array, k: mx.array, v: mx.array, mask: Mask) -> mx.array:
        return sdpa(q, k, v, scale, mask, forward_only=self.call.binding.forward_only)

    def _plain(
        self, scale: float, sinks: mx.array | None, q: mx.array, k: mx.array, v: mx.array, visible: mx.array | None
    ) -> mx.array:
        """In float32, since half precision cannot tell large scores apart."""
        q, k, v = (values.astype(mx.float32) for values in (q, k, v))
        cap, (rows, heads, queries, size), (_, num_key_value_heads, keys, _) = (
            self.architecture.attention_cap,
            q.shape,
            k.shape,
        )

        def score(q: mx.array, k: mx.array) -> mx.array:
            # The heads that share keys are stacked, which makes one large product of several small ones.
            scores = (q * scale).reshape(rows, num_key_value_heads, -1, size) @ k.swapaxes(2, 3)
            scores = mx.tanh(scores / cap) * cap if cap else scores
            scores = scores.reshape(rows, heads, queries, keys)
            return scores if visible is None else scores + mx.where(visible, 0, -mx.inf)

        def mix(weights: mx.array, v: mx.array) -> mx.array:
            return (weights.reshape(rows, num_key_value_heads, -1, keys) @ v).reshape(q.shape)

        binding = self.call.binding
        if self.call.keeps_attention and sinks is None and "decoding" not in binding.context:
            known = binding.known.get(binding.next_key(_WEIGHTS))
            weights = binding.once(_WEIGHTS, lambda q, k: _softmax(score(q, k), known), q, k)
            return binding.once("attention", mix, weights, v)
        output = mix(_softmax(scores := score(q, k)), v)
        if sinks is None:
            return output
        return output * mx.sigmoid(mx.logsumexp(scores, axis=-1, keepdims=True) - sinks[:, None, None])


def attend_to_padded_rows(
    call: Call, q: mx.array, k: mx.array, v: mx.array, cache: object, scale: float, mask: Mask,
    sinks: mx.array | None = None,
) -> mx.array:  # fmt: skip
    """As mlx-lm's own function, for a family whose blocks see padded rows. Only the precision differs."""
    call.binding.called.add(ATTENTION)
    return sdpa(q, k, v, scale, mask, forward_only=call.binding.forward_only, sinks=sinks)


def _softmax(scores: mx.array, known: mx.array | None = None) -> mx.array:
    """Its gradient needs only its result, so where that is `known`, the scores are never computed."""
    if known is None:
        return mx.softmax(scores, axis=-1, precise=True)
    softmax = mx.custom_function(lambda _: known)
    softmax.vjp(lambda _, grad, __: (weighted := known * grad) - known * weighted.sum(-1, keepdims=True))
    return softmax(scores)
