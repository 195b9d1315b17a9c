"""The rows of the embedding and the output head that are trained for new tokens."""

from typing import Any

import numpy as np

from macft.data.batching.objectives import Array, LogitScaling, Upload


def matches(held: np.ndarray, tokens: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Where a table that holds these tokens has the trained ones, and which of them each is."""
    ids = np.array(tokens)
    held_places = np.flatnonzero(np.isin(held, ids))
    order = np.argsort(ids)
    return held_places.astype(np.int64), order[np.searchsorted(ids, held[held_places], sorter=order)].astype(np.int64)


def within(tokens: tuple[int, ...], held: range) -> tuple[np.ndarray, np.ndarray]:
    """Which of the trained tokens lie in this slice of the vocabulary, and where in it."""
    ids = np.array(tokens, np.int64)
    places = np.flatnonzero((ids >= held.start) & (ids < held.stop))
    return places, ids[places] - held.start


def head_row_grads(
    xp: Any, upload: Upload, scaling: LogitScaling, hidden: Array, products: Array, is_target: np.ndarray,
    log_probs: Array, logsumexp: Array, pulls: Array,
) -> Array:  # fmt: skip
    """From each loss position's products with the rows, its softmax's log-sum, and the loss's pull on its target."""
    logits, cap = products * scaling.logit_scale, scaling.logit_cap
    logits = xp.tanh(logits / cap) * cap if cap else logits
    errors = xp.where(upload(is_target), -xp.expm1(log_probs)[:, None], -xp.exp(logits - logsumexp[:, None]))
    errors = errors * (1 - xp.square(logits / cap)) if cap else errors
    return (errors * (pulls * scaling.logit_scale)[:, None]).T @ hidden
