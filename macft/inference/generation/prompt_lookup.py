"""Prompt-lookup speculative decoding: drafts a row's next tokens from its own text, for one pass to verify."""

from collections.abc import Sequence

import numpy as np

_MAX_DRAFT_TOKENS = 4  # Each one makes the pass dearer, and a later one is less likely to be accepted.
_SHORTEST_WITH_A_MATCH = 4


def draft(tokens: Sequence[int], max_tokens: int) -> list[int]:
    """Returns the tokens that followed an earlier occurrence of the last three tokens, or failing that the last two.

    Of several occurrences, the latest is taken.
    """
    history = np.asarray(tokens)
    if len(history) < _SHORTEST_WITH_A_MATCH or max_tokens < 1:
        return []
    # These are the positions just after each match, where a draft would start.
    is_bigram_match = (history[:-2] == history[-2]) & (history[1:-1] == history[-1])
    after_bigrams = np.flatnonzero(is_bigram_match) + 2
    is_trigram_match = (after_bigrams > 2) & (history[after_bigrams - 3] == history[-3])
    after_trigrams = after_bigrams[is_trigram_match]

    starts = after_trigrams if len(after_trigrams) else after_bigrams
    if not len(starts):
        return []
    start = starts[-1]
    return history[start : start + min(max_tokens, _MAX_DRAFT_TOKENS)].tolist()
