"""Lays a micro-batch's sequences out as a prefix tree, so that each distinct token is computed once.

In a causal model, two positions have the same hidden states when their whole prefixes are equal. Sorting the
sequences brings each next to the one with which it shares the most, so each adds only the tokens after that shared
prefix. The tree's nodes form one flat list of tokens, and a token's place in that list is its flat index.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from macft.data.batching.image_inputs import SequenceImages

MIN_PREFIX_SAVING = 0.02
"""If sharing prefixes would save less than this fraction of a micro-batch's tokens, none are shared."""


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One sequence as the model sees it."""

    tokens: np.ndarray
    """(length,): the token ids."""
    loss_positions: np.ndarray
    """The positions whose outputs are needed."""
    is_long: bool = False
    """Whether it is past longrope's threshold. Long and short sequences are rotated differently, and share nothing."""
    prefix_keys: np.ndarray | None = None
    """(length,): tells apart inputs that have the same token id. See `Tokens.prefix_keys`."""
    token_type_ids: np.ndarray | None = None
    """(length,): which text of a pair each token belongs to. Only encoders have these, and they share no prefixes."""
    images: SequenceImages | None = None

    @property
    def keys(self) -> np.ndarray:
        """(length,): what identifies each position's input. By default that is its token id."""
        if self.prefix_keys is None:
            return self.tokens
        return self.prefix_keys

    @property
    def sort_key(self) -> tuple[bool, bytes]:
        return self.is_long, self.keys.tobytes()

    def shared_with(self, other: "TokenSequence") -> int:
        """Returns the length of the prefix that the two sequences have in common."""
        if self.is_long != other.is_long:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differs = self.tokens[:length] != other.tokens[:length]
        if self.prefix_keys is not None or other.prefix_keys is not None:
            differs |= self.keys[:length] != other.keys[:length]
        differences = np.flatnonzero(differs)
        if len(differences):
            return int(differences[0])
        return length


@dataclass(frozen=True)
class PrefixTree:
    """The distinct tokens of some sequences, as one flat list."""

    sequences: Sequence[TokenSequence]
    flat_indices: list[np.ndarray]
    """For each sequence, (length,): the flat index of each of its positions."""
    order: list[int]
    """The sequences' numbers, in the order in which their tokens were added to the flat list."""
    shared_lengths: list[int]
    """In that order, how many leading tokens each sequence shares with the one before."""
    token_count: int
    """The length of the flat list."""

    def flatten(self, values: Sequence[np.ndarray], size: int) -> np.ndarray:
        """Turns one (length, ...) array for each sequence into one (size, ...) by flat index, padded with zeros."""
        unshared = [values[index][start:] for index, start in zip(self.order, self.shared_lengths)]
        flat = np.zeros((size, *values[0].shape[1:]), values[0].dtype)
        flat[: self.token_count] = np.concatenate(unshared)
        return flat

    @property
    def loss_positions(self) -> np.ndarray:
        """The flat indices of every sequence's loss positions. A shared token comes once for each sequence."""
        pairs = zip(self.flat_indices, self.sequences)
        return np.concatenate([indices[sequence.loss_positions] for indices, sequence in pairs])


def build_prefix_tree(
    sequences: Sequence[TokenSequence], share: bool, min_prefix_saving: float = MIN_PREFIX_SAVING
) -> PrefixTree:
    """Lays the sequences out in one flat list. Without `share`, they are only concatenated."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].sort_key)
    shared_lengths = [0]
    for previous, index in pairwise(order):
        shared_lengths.append(sequences[index].shared_with(sequences[previous]))
    total_length = sum(len(sequence.tokens) for sequence in sequences)
    if not share or sum(shared_lengths) < min_prefix_saving * total_length:
        shared_lengths = [0] * len(sequences)

    indices = np.empty(0, np.int32)
    flat_indices = [indices] * len(sequences)
    token_count = 0
    for index, shared_length in zip(order, shared_lengths):
        new_count = len(sequences[index].tokens) - shared_length
        new_indices = np.arange(token_count, token_count + new_count, dtype=np.int32)
        indices = np.concatenate([indices[:shared_length], new_indices])
        flat_indices[index] = indices
        token_count += new_count
    return PrefixTree(sequences, flat_indices, order, shared_lengths, token_count)
