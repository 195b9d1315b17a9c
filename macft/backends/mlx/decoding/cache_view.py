"""Where a decoding step writes its keys in the slotted KV cache, and which keys it reads."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from macft.backends.decoding.kv_cache import keys_in_view
from macft.backends.mlx.arrays import upload

_SIZES_PER_DOUBLING = 4
_MIN_ROUNDING = 64


class CacheView(NamedTuple):
    """One step's indices, which all layers with the same sliding window share."""

    start: int
    stop: int
    """The keys from `start` to `stop` are read."""
    slots: mx.array
    """(tokens, 1): the slot of each new token."""
    positions: mx.array
    """(tokens, 1): its position in that slot."""
    visible: mx.array | None
    """(rows, 1, queries, stop - start), or None if every query sees all those keys."""


def cache_view(lengths: Sequence[int], drafted: int, window: int | None, capacity: int | None = None) -> CacheView:
    """Lays out a step in which each slot gains one token, and a single slot perhaps `drafted` more.

    Given the slots' `capacity`, the view is rounded outward and always has a mask, so that few shapes are compiled.
    """
    in_view = keys_in_view(lengths, window)
    start = in_view.start
    stop = in_view.stop + drafted
    if capacity:
        power_of_two = 1 << (stop.bit_length() - 1)
        rounding = max(_MIN_ROUNDING, power_of_two // _SIZES_PER_DOUBLING)
        start -= start % rounding
        stop = min(capacity, stop + -stop % rounding)

    positions = np.array(lengths, np.int32)[:, None] + np.arange(1 + drafted, dtype=np.int32)  # (rows, queries)
    slots = np.arange(len(lengths), dtype=np.int32).repeat(1 + drafted)
    distance = positions[:, None, :, None] - np.arange(start, stop)
    is_visible = (distance >= 0) & (distance < (window or stop))
    visible = None
    if capacity or not is_visible.all():
        visible = upload(is_visible)
    return CacheView(start, stop, upload(slots[:, None]), upload(positions.reshape(-1, 1)), visible)
