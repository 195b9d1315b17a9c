"""Running a convolution or recurrence, which needs each sequence in order, in a block that sees the flat list."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from macft.backends.decoding.kv_cache import KVCache, SlottedKVCache
from macft.backends.mlx.forward_context import ForwardContext
from macft.backends.mlx.padded_rows import PaddedRows

_STATES_PER_LAYER = 2  # The convolution's and the recurrence's.


class PaddedRowsMixer(nn.Module):
    """Wraps one of mlx-lm's mixers, and gives it padded rows."""

    def __init__(self, mixer: nn.Module, context: ForwardContext) -> None:
        super().__init__()
        self.mixer = mixer
        self.context = context

    def __call__(self, x: mx.array, *_args: object, **_kwargs: object) -> mx.array:
        """Maps `x`, (tokens, 1, hidden_size), to the same shape. The library's mask and cache are ignored."""
        block = self.context.block
        if "decoding" in block.batch:
            decoding = block.batch["decoding"]
            mixed_lora = self.context.mixed_lora
            parts = mixed_lora.parts(decoding) if mixed_lora else decoding.parts()
            outputs = [self._decode(cache, x[span]) for cache, span in parts]
            return mx.concatenate(outputs)

        padded_rows = PaddedRows(*block.batch["padded_rows"])
        if tuple(padded_rows.slot_tokens.shape) == (1, len(x)):  # One row that fills the flat list needs no gather.
            return self.mixer(x.swapaxes(0, 1), None, None).swapaxes(0, 1)
        with block.on_padded_rows(padded_rows):
            y = self.mixer(padded_rows.pad(x[:, 0]), None, None)
            return padded_rows.unpad(y)[:, None]

    def _decode(self, cache: KVCache, x: mx.array) -> mx.array:
        """Continues from the cache's states. `x`, (tokens, 1, hidden_size), is a token a slot, or one sequence."""
        layer_index = self.context.block.layer_index
        library_cache = ArraysCache(_STATES_PER_LAYER)
        for index, state in enumerate(cache.states.get(layer_index, ())):
            library_cache[index] = state

        rows = x if isinstance(cache, SlottedKVCache) else x.swapaxes(0, 1)
        y = self.mixer(rows, None, library_cache)
        cache.states[layer_index] = [state for state in library_cache.cache if state is not None]
        return y.reshape(len(x), 1, -1)
