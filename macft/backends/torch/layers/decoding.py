"""Attention, convolutions and recurrences for sequences that continue their caches."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, PreTrainedConfig

from macft.backends.decoding.kv_cache import DecodeBatch, KVCache, SlottedKVCache, keys_in_view
from macft.backends.torch.arrays import upload
from macft.backends.torch.layers.attention import AttentionSettings, attend_rows

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
"""The names under which transformers' models take and return a cache."""


@dataclass(frozen=True)
class DecodingLayout:
    """An `AttentionLayout` that adds the new keys and values to the KV caches, and attends to all that those hold."""

    decoding: DecodeBatch
    positions: Tensor
    """(tokens,)"""
    lookahead: np.ndarray | None = None
    """(tokens,): as in `MicroBatch`."""
    layer_index: int = 0
    masks: dict[int | None, Tensor] = field(default_factory=dict)
    """Which keys each slot sees, by sliding window. All layers share it, and the first that needs a mask makes it."""

    @property
    def only_fills_slots(self) -> bool:
        """Whether the pass writes only into the slots' preallocated keys and values."""
        return not self.decoding.rows and not self.decoding.slots.states

    def for_layer(self, layer_index: int) -> "DecodingLayout":
        return DecodingLayout(self.decoding, self.positions, self.lookahead, layer_index, self.masks)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """`q` and the result are (tokens, heads, head_dim), and `k` and `v` (tokens, key_value_heads, head_dim).

        The other methods take the same shapes, for their own tokens.
        """
        outputs = []
        for cache, span in self.decoding.parts():
            inputs = (q, k, v, settings, scale, sinks)
            if self.decoding.rows:
                inputs = (q[span], k[span], v[span], settings, scale, sinks)
            if not isinstance(cache, SlottedKVCache):
                outputs.append(self._prefill(cache, *inputs, self._lookahead_of(span)))
            elif len(cache.lengths) == 1:
                outputs.append(self._decode_one_sequence(cache, *inputs))
            else:
                outputs.append(self._decode_batch(cache, *inputs))
        if len(outputs) == 1:
            return outputs[0]
        return torch.cat(outputs)

    def _lookahead_of(self, span: slice) -> Tensor | None:
        """Returns (1, tokens) for one sequence's tokens, or None if they have no image that looks ahead."""
        if self.lookahead is None or not self.lookahead[span].any():
            return None
        return upload(self.lookahead[None, span], self.positions.device)

    def _prefill(
        self,
        cache: KVCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        settings: AttentionSettings,
        scale: float,
        sinks: Tensor | None,
        lookahead: Tensor | None,
    ) -> Tensor:
        """Appends one sequence's tokens to its own cache."""
        q, k, v = (values.transpose(0, 1)[None] for values in (q, k, v))
        if self.layer_index in cache.keys_and_values:
            k = torch.cat([cache.keys_and_values[self.layer_index][0], k], dim=2)
            v = torch.cat([cache.keys_and_values[self.layer_index][1], v], dim=2)
        cache.keys_and_values[self.layer_index] = [k, v]
        return attend_rows(q, k, v, None, settings, scale, sinks, lookahead)[0].transpose(0, 1)

    def _decode_one_sequence(
        self,
        slots: SlottedKVCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        settings: AttentionSettings,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """Writes into the only slot in use. There may be several tokens, in speculative decoding."""
        key_cache, value_cache = slots.keys_and_values[self.layer_index]
        start = slots.lengths[0]
        num_tokens, num_heads, head_dim = q.shape
        stop = start + num_tokens
        key_cache[0, :, start:stop] = k.transpose(0, 1)
        value_cache[0, :, start:stop] = v.transpose(0, 1)

        in_view = slice(keys_in_view(slots.lengths, settings.window).start, stop)
        k = key_cache[:1, :, in_view]
        v = value_cache[:1, :, in_view]
        if num_tokens == 1 and settings.fused and not settings.cap and sinks is None and not q.is_mps:
            # It sees every key in view. The heads that share keys pass for several queries, as in `_decode_batch`.
            queries = q.reshape(1, k.shape[1], -1, head_dim)
            return functional.scaled_dot_product_attention(queries, k, v, scale=scale).reshape(1, num_heads, -1)
        return attend_rows(q.transpose(0, 1)[None], k, v, None, settings, scale, sinks)[0].transpose(0, 1)

    def _decode_batch(
        self,
        slots: SlottedKVCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        settings: AttentionSettings,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """Writes one token into each slot."""
        num_sequences = len(q)
        positions = self.positions[:num_sequences]
        key_cache, value_cache = slots.keys_and_values[self.layer_index]
        _write_at(key_cache[:num_sequences], positions, k)
        _write_at(value_cache[:num_sequences], positions, v)

        window = settings.window
        in_view = keys_in_view(slots.lengths, window)
        if window not in self.masks:
            distance = positions[:, None] - torch.arange(in_view.start, in_view.stop, device=q.device)
            self.masks[window] = (distance >= 0) & (distance < (window or in_view.stop))

        # The heads that share keys pass for several queries, so that the keys are not repeated for them. That cannot
        # be done where each head has a sink of its own.
        num_heads = k.shape[1] if sinks is None else q.shape[1]
        q = q.unflatten(1, (num_heads, -1))
        k = key_cache[:num_sequences, :, in_view]
        v = value_cache[:num_sequences, :, in_view]
        by_mask_alone = replace(settings, window=None, causal=False)
        return attend_rows(q, k, v, self.masks[window], by_mask_alone, scale, sinks).flatten(1, 2)


def _write_at(cache: Tensor, positions: Tensor, values: Tensor) -> None:
    """Writes (rows, heads, head_dim) values into a (rows, heads, tokens, head_dim) cache, at (rows,) positions."""
    if cache.is_cpu and cache.dtype != torch.float32:  # A scatter would convert the whole cache to float32 and back.
        cache[torch.arange(len(values), device=cache.device), :, positions] = values
    else:
        cache.scatter_(2, positions.view(-1, 1, 1, 1).expand_as(values[:, :, None]), values[:, :, None])


class MixerDecoder:
    """Runs transformers' convolutions and recurrences on macft's states, by way of a cache of transformers' kind."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._library_cache = DynamicCache(config=config)

    def decode(
        self, parts: Iterable[tuple[KVCache, slice]], layer_index: int, forward: Callable[..., Tensor], x: Tensor
    ) -> Tensor:
        """Maps `x`, (1, tokens, hidden_size), to the same shape, and updates the states of `DecodeBatch.parts`."""
        parameters = inspect.signature(forward).parameters
        cache_argument = next(name for name in CACHE_ARGUMENTS if name in parameters)
        library_cache = self._library_cache
        state_setters = (library_cache.update_conv_state, library_cache.update_recurrent_state)

        outputs = []
        for cache, span in parts:
            # The slots are rows of one token each. Any other sequence is one row.
            rows = x[0, span, None] if isinstance(cache, SlottedKVCache) else x[:, span]
            try:
                for set_state, state in zip(state_setters, cache.states.get(layer_index, ())):
                    set_state(state, layer_index)
                outputs.append(forward(rows, **{cache_argument: library_cache}).flatten(0, 1))
                cache.states[layer_index] = self._states(layer_index)
            finally:
                empty_layer = type(library_cache.layers[layer_index])()
                library_cache.layers[layer_index] = empty_layer
        return torch.cat(outputs)[None]

    def _states(self, layer_index: int) -> list[Tensor]:
        layer = self._library_cache.layers[layer_index]
        states = tree_leaves([layer.conv_states, layer.recurrent_states])
        return [state for state in states if state is not None]
