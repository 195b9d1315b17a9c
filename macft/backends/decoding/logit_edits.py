"""What changes a row's logits before a token is chosen: penalties, `logit_bias`, and a grammar's mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from macft.backends.decoding.sampling import Sampling

Mask = Callable[[], np.ndarray]
"""Returns uint8 with a bit for each token, the lowest bit first. It is set if the token may come next."""
BITS = 1 << np.arange(8, dtype=np.uint8)
"""The bit of each of the eight tokens that share a byte of a mask."""


class RowState(NamedTuple):
    """What one row's edits depend on."""

    sampling: "Sampling"
    tokens: Sequence[int]
    """The prompt, and then the generated tokens."""
    prompt_length: int
    mask: Mask | None


class Penalties(NamedTuple):
    """Changes to single logits. Each array is (changes,), and no logit occurs twice.

    logit = (logit / divisor if logit > 0 else logit * divisor) + offset
    """

    rows: np.ndarray
    tokens: np.ndarray
    divisors: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class LogitEdits:
    """The edits to the logits of all rows in a pass."""

    penalties: Penalties | None
    masks: Sequence[Mask | None]
    vocab_size: int

    @staticmethod
    def of(rows: Sequence[RowState], vocab_size: int) -> "LogitEdits | None":
        """Returns None if no row has any."""
        by_row = [_penalties(number, row, vocab_size) for number, row in enumerate(rows) if row.sampling.has_penalties]
        masks = [row.mask for row in rows]
        if not by_row and not any(masks):
            return None
        penalties = Penalties(*map(np.concatenate, zip(*by_row))) if by_row else None
        if penalties and not len(penalties.rows):
            penalties = None
        return LogitEdits(penalties, masks, vocab_size)

    def packed_masks(self) -> np.ndarray | None:
        """Returns uint8 (rows, bytes), in which a row with no grammar allows every token.

        A backend calls this once its forward pass is under way, so that a GPU does not wait for it.
        """
        if not any(self.masks):
            return None
        width = -(-self.vocab_size // len(BITS))
        packed = np.full((len(self.masks), width), 0xFF, np.uint8)
        for row, mask in enumerate(self.masks):
            if mask:
                packed[row] = mask()[:width]
        return packed


def _penalties(number: int, row: RowState, vocab_size: int) -> Penalties:
    """The repetition penalty counts the prompt, as in transformers. OpenAI's two count only what was generated."""
    sampling = row.sampling
    history = np.array(row.tokens, np.int64)
    generated, counts = np.unique(history[row.prompt_length :], return_counts=True)
    # An image's placeholder may lie outside the vocabulary.
    repeated = history[history < vocab_size] if sampling.repetition_penalty != 1 else history[:0]
    biased = np.array([token for token, _ in sampling.logit_bias], np.int64)
    tokens = np.unique(np.concatenate([generated, repeated, biased]))

    divisors = np.ones(len(tokens), np.float32)
    divisors[np.searchsorted(tokens, repeated)] = sampling.repetition_penalty
    offsets = np.zeros(len(tokens), np.float32)
    offsets[np.searchsorted(tokens, generated)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    offsets[np.searchsorted(tokens, biased)] += [bias for _, bias in sampling.logit_bias]
    return Penalties(np.full(len(tokens), number, np.int32), tokens.astype(np.int32), divisors, offsets)
