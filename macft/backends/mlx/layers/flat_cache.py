"""The object that mlx-lm's blocks take for a KV cache while they run on the flat list of distinct tokens."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

KeysAndValues = tuple[mx.array, mx.array]

POSITIONS = "positions"
SHARED_KV = "shared_kv"
TOKEN_TYPE_IDS = "token_type_ids"


class FlatCache(dict):
    """Stores no history. Each token is a row of length 1, and mlx-lm reads its position as the cache's offset.

    It is a dict, so that its arrays are among a block's flattened inputs. `POSITIONS` is (tokens,). Gemma 3n hands one
    block's keys and values to later blocks through the cache, and for that family it also has `SHARED_KV`. For pairs
    of texts in a model such as BERT it has `TOKEN_TYPE_IDS`, (tokens,).
    """

    @property
    def offset(self) -> mx.array:
        return self[POSITIONS]

    def make_mask(self, *_args: object, **_kwargs: object) -> None:
        """Gives no mask, since macft's attention makes its own."""
        return None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        if SHARED_KV in self:
            self[SHARED_KV] = (keys, values)
        return keys, values

    def keys_and_values(self) -> KeysAndValues:
        return self[SHARED_KV]


def caches_that_share_kv(args: Sequence[object], kwargs: Mapping[str, object]) -> list[FlatCache]:
    """Picks from a block's arguments the caches through which it may pass on keys and values."""
    arguments = (*args, *kwargs.values())
    return [argument for argument in arguments if isinstance(argument, FlatCache) and SHARED_KV in argument]
