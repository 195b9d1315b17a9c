"""Attention, convolutions and recurrences for rows that continue their caches."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from macft.backends.decoding.caches import ArrayOps, Cache, Decoding, Slots, keys_in_view
from macft.backends.torch.layers.attention import AttentionSettings, attend_rows

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
ARRAY_OPS = ArrayOps(lambda shape, like: like.new_zeros(shape), torch.cat, lambda _: None)


@dataclass(frozen=True)
class AfterCaches:
    decoding: Decoding
    positions: Tensor
    layer: int = 0
    masks: dict[int | None, Tensor] = field(default_factory=dict)
    """By window, for all layers."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        outputs = [
            self._in_slots(cache, q[span], k[span], v[span], settings, scale, sinks)
            if isinstance(cache, Slots)
            else self._in_row(cache, q[span], k[span], v[span], settings, scale, sinks)
            for cache, span in self.decoding.parts()
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _in_row(
        self, cache: Cache, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float,
        sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        q, k, v = (values.transpose(0, 1)[None] for values in (q, k, v))
        if self.layer in cache.keys_and_values:
            k, v = (torch.cat(pair, dim=2) for pair in zip(cache.keys_and_values[self.layer], (k, v)))
        cache.keys_and_values[self.layer] = [k, v]
        return attend_rows(q, k, v, None, settings, scale, sinks)[0].transpose(0, 1)

    def _in_slots(
        self, slots: Slots, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float,
        sinks: Tensor | None,
    ) -> Tensor:  # fmt: skip
        count, window = len(q), settings.window
        if len(slots.lengths) == 1:
            start, (keys, values) = slots.lengths[0], slots.keys_and_values[self.layer]
            keys[0, :, start : start + count], values[0, :, start : start + count] = (
                k.transpose(0, 1),
                v.transpose(0, 1),
            )
            seen = slice(keys_in_view(slots.lengths, window).start, start + count)
            found = attend_rows(
                q.transpose(0, 1)[None], keys[:1, :, seen], values[:1, :, seen], None, settings, scale, sinks
            )
            return found[0].transpose(0, 1)
        positions, seen = self.positions[:count], keys_in_view(slots.lengths, window)
        for buffer, new in zip(slots.keys_and_values[self.layer], (k, v)):
            buffer[:count].scatter_(2, positions.view(-1, 1, 1, 1).expand_as(new[:, :, None]), new[:, :, None])
        if window not in self.masks:
            behind = positions[:, None] - torch.arange(seen.start, seen.stop, device=q.device)
            self.masks[window] = (behind >= 0) & (behind < (window or seen.stop))
        keys, values = (buffer[:count, :, seen] for buffer in slots.keys_and_values[self.layer])
        # The heads that share keys pass for several queries, so that the keys are not repeated for them.
        queries = q.unflatten(1, (k.shape[1] if sinks is None else q.shape[1], -1))
        masked = replace(settings, window=None, causal=False)
        return attend_rows(queries, keys, values, self.masks[window], masked, scale, sinks).flatten(1, 2)


class Mixers:
    """Lends macft's states to the library's convolutions and recurrences, in a cache of the library's kind."""

    def __init__(self, config: Any) -> None:
        self._lent = DynamicCache(config=config)

    def mix(self, decoding: Decoding, layer: int, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        argument = next(name for name in CACHE_ARGUMENTS if name in inspect.signature(forward).parameters)
        lent, outputs = self._lent, []
        for cache, span in decoding.parts():
            try:
                for update, state in zip(
                    (lent.update_conv_state, lent.update_recurrent_state), cache.states.get(layer, ())
                ):
                    update(state, layer)
                rows = x[0, span, None] if isinstance(cache, Slots) else x[:, span]
                outputs.append(forward(rows, **{argument: lent}).flatten(0, 1))
                held = torch.utils._pytree.tree_leaves(
                    [lent.layers[layer].conv_states, lent.layers[layer].recurrent_states]
                )
                cache.states[layer] = [state for state in held if state is not None]
            finally:
                lent.layers[layer] = type(lent.layers[layer])()
        return torch.cat(outputs)[None]
