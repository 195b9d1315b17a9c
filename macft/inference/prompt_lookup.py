"""Guessing a row's next tokens from its own text, so that one pass can confirm several."""

from collections.abc import Sequence

import numpy as np

MOST_DRAFTED = 4


def draft(tokens: Sequence[int], most: int) -> list[int]:
    """What followed the last two tokens before. Of several places, the latest that has the third last too."""
    text = np.asarray(tokens)
    if len(text) < 4 or most < 1:
        return []
    ends = np.flatnonzero((text[1:-1] == text[-1]) & (text[:-2] == text[-2])) + 2
    longer = ends[(ends > 2) & (text[ends - 3] == text[-3])]
    return next((text[own[-1] :][: min(most, MOST_DRAFTED)].tolist() for own in (longer, ends) if len(own)), [])
