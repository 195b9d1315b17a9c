"""A micro-batch's distinct tokens, in one flat list.

In a causal model, two positions are the same token when their whole prefixes are equal. Sorting the sequences
brings each next to the one with which it shares the most, so each adds only the tokens after that shared prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEAST_SHARE = 0.02
"""If sharing would save less of a micro-batch's tokens, none are shared."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One sequence as the model sees it."""

    tokens: np.ndarray
    loss_positions: np.ndarray
    """The positions whose outputs are needed."""
    is_long: bool = False
    """Whether it is past longrope's threshold. Long and short sequences are rotated differently, and share nothing."""

    @property
    def sort_key(self) -> tuple[bool, bytes]:
        return self.is_long, self.tokens.tobytes()

    def shared_with(self, other: "TokenSequence") -> int:
        count = min(len(self.tokens), len(other.tokens)) if self.is_long == other.is_long else 0
        differences = np.flatnonzero(self.tokens[:count] != other.tokens[:count])
        return int(differences[0]) if len(differences) else count


@dataclass(frozen=True)
class Packed:
    sequences: Sequence[TokenSequence]
    places: list[np.ndarray]
    """For each sequence, where in the flat list each of its positions lies."""
    order: list[int]
    """The sequences, in the order in which their own tokens were laid down."""
    shared: list[int]
    """In that order, how many leading tokens each sequence takes from the one before."""
    count: int

    def flatten(self, values: Sequence[np.ndarray], size: int) -> np.ndarray:
        """One value for each distinct token, from one for each position of each sequence, padded with zeros."""
        flat = np.zeros(size, values[0].dtype)
        flat[: self.count] = np.concatenate([values[index][start:] for index, start in zip(self.order, self.shared)])
        return flat

    @property
    def loss_positions(self) -> np.ndarray:
        return np.concatenate(
            [places[sequence.loss_positions] for places, sequence in zip(self.places, self.sequences)]
        )


def pack(sequences: Sequence[TokenSequence], share: bool, least_share: float = LEAST_SHARE) -> Packed:
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].sort_key)
    shared = [0, *(sequences[b].shared_with(sequences[a]) for a, b in zip(order, order[1:]))]  # noqa: RUF007
    if not share or sum(shared) < least_share * sum(len(sequence.tokens) for sequence in sequences):
        shared = [0] * len(sequences)
    places = [np.empty(0, np.int32)] * len(sequences)
    previous, count = places[0], 0
    for index, start in zip(order, shared):
        own = len(sequences[index].tokens) - start
        previous = places[index] = np.concatenate([previous[:start], np.arange(count, count + own, dtype=np.int32)])
        count += own
    return Packed(sequences, places, order, shared, count)


@dataclass(frozen=True)
class Rounding:
    """How far a device pads to meet fewer shapes. Each pair is the last two arguments of `round_up`."""

    tokens: tuple[int, int]
    loss_positions: tuple[int, int]
    width: tuple[int, int]
    """Of a padded row."""
    rows: tuple[int, int] = 8, 1


FINE = Rounding((64, 8), (64, 4), (32, 4), (1 << 20, 1))
"""For a CPU, where a new shape costs nothing, and all arithmetic counts."""
USUAL = Rounding((16, 16), (16, 8), (8, 16))
COARSE = Rounding((8, 32), (8, 16), (8, 32))
"""For Metal, which compiles each shape."""


def round_up(count: int, sizes_per_doubling: int, least_step: int = 1) -> int:
    """The next of a small set of sizes. Every new shape costs a trace, and device buffers of its own."""
    step = max(least_step, (1 << max(count - 1, 1).bit_length() - 1) // sizes_per_doubling)
    return -(-count // step) * step
