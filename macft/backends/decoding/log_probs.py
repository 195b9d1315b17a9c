"""The log-probabilities of a generated token and of its likeliest rivals, as the server reports them."""

from typing import NamedTuple

import numpy as np


class TokenLogProbs(NamedTuple):
    """They are the model's own, from before any temperature, penalty or schema."""

    token: int
    log_prob: float
    top: list[tuple[int, float]]
    """Tokens with their log-probabilities, the likeliest first."""

    @staticmethod
    def from_logits(logits: np.ndarray, token: int, count: int) -> "TokenLogProbs":
        """logits: (vocab_size,)."""
        shifted = logits - logits.max()
        log_probs = shifted - np.log(np.exp(shifted).sum())
        count = min(count, len(logits) - 1)
        top_tokens = np.argpartition(-log_probs, count)[:count]
        top_tokens = top_tokens[np.lexsort((top_tokens, -log_probs[top_tokens]))]
        top = list(zip(top_tokens.tolist(), log_probs[top_tokens].tolist()))
        return TokenLogProbs(token, float(log_probs[token]), top)
