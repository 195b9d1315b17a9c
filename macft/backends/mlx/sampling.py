"""Choosing each row's next token. `backends/decoding/sampling.py` has the method."""

import mlx.core as mx

from macft.backends.decoding.sampling import NOT_FINITE, Draws
from macft.backends.mlx.arrays import upload


def sample(logits: mx.array, draws: Draws | None) -> mx.array:
    tokens = logits.argmax(1)
    if draws:
        temperatures, noise = upload(draws.temperatures), upload(draws.noise)
        scores, side = (
            (logits - logits.max(1, keepdims=True)) / mx.where(temperatures > 0, temperatures, 1),
            noise.shape[2],
        )
        if draws.filters:
            scores = _filtered(scores, *map(upload, draws.filters))
        square = mx.pad(scores, [(0, 0), (0, side * side - scores.shape[1])], constant_values=-mx.inf)
        square = square.reshape(-1, side, side)
        lines = (square.exp().sum(2).log() + noise[:, 0]).argmax(1)
        places = (square[mx.arange(len(lines)), lines] + noise[:, 1]).argmax(1)
        tokens = mx.where(temperatures[:, 0] > 0, lines * side + places, tokens)
    return mx.where(mx.isfinite(logits.sum(1)), tokens.astype(mx.int32), NOT_FINITE)


def _filtered(scores: mx.array, top_k: mx.array, top_p: mx.array) -> mx.array:
    """As in transformers, top-p is a share of what top-k leaves."""
    ranked = -mx.sort(-scores, axis=1)
    shares = mx.softmax(mx.where(mx.arange(ranked.shape[1]) < top_k, ranked, -mx.inf), axis=1)
    last = mx.minimum((shares.cumsum(1) < top_p).sum(1, keepdims=True), top_k - 1)
    return mx.where(scores < mx.take_along_axis(ranked, last, axis=1), -mx.inf, scores)
