"""Rounds sizes up to a small set, because each new shape costs a device a trace and buffers of its own."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Buckets(NamedTuple):
    """The sizes that one dimension may be padded to. The fields are the last two arguments of `round_up`."""

    sizes_per_doubling: int
    min_step: int


@dataclass(frozen=True)
class Rounding:
    """How far a device pads each dimension of a micro-batch."""

    tokens: Buckets
    loss_positions: Buckets
    width: Buckets
    """The length of a padded row."""
    rows: Buckets
    """The number of padded rows in a group."""


FINE = Rounding(tokens=Buckets(64, 8), loss_positions=Buckets(64, 4), width=Buckets(32, 4), rows=Buckets(1 << 20, 1))
"""Pads little. It suits a CPU, where a new shape costs nothing and all arithmetic counts."""
USUAL = Rounding(tokens=Buckets(16, 16), loss_positions=Buckets(16, 8), width=Buckets(8, 16), rows=Buckets(8, 1))
"""Lies between the other two. It is the default."""
COARSE = Rounding(tokens=Buckets(8, 32), loss_positions=Buckets(8, 16), width=Buckets(8, 32), rows=Buckets(8, 1))
"""Pads most. It suits Metal, which compiles each shape."""


def round_up(count: int, sizes_per_doubling: int, min_step: int = 1) -> int:
    """Rounds `count` up to one of `sizes_per_doubling` evenly spaced sizes between two powers of two."""
    step = bucket_step(count, sizes_per_doubling, min_step)
    return (count + step - 1) // step * step


def bucket_step(count: int, sizes_per_doubling: int, min_step: int) -> int:
    """Returns the distance between the sizes that `count` lies between."""
    exponent = max(count - 1, 1).bit_length() - 1
    return max(min_step, (1 << exponent) // sizes_per_doubling)


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """Pads `values` with zeros to `size` along the first axis. As loss weights, the zeros add nothing."""
    result = np.zeros((size, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result
