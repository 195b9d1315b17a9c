"""Choosing each row's next token on MLX. `backends/decoding/sampling.py` explains the method."""

import mlx.core as mx

from macft.backends.decoding.logit_edits import BITS, LogitEdits
from macft.backends.decoding.sampling import NOT_FINITE, SamplingInputs
from macft.backends.mlx.arrays import upload


def sample(logits: mx.array, sampling_inputs: SamplingInputs | None) -> mx.array:
    """Maps `logits`, (rows, vocab_size), to a token for each row, or `NOT_FINITE`.

    With no `sampling_inputs`, it is greedy.
    """
    is_finite = mx.isfinite(logits.sum(1))
    if sampling_inputs and sampling_inputs.edits:
        logits = _edited(logits, sampling_inputs.edits)
    tokens = logits.argmax(1)
    if sampling_inputs and sampling_inputs.temperatures.any():
        temperatures = upload(sampling_inputs.temperatures)
        is_sampled = temperatures > 0
        scores = (logits - logits.max(1, keepdims=True)) / mx.where(is_sampled, temperatures, 1)
        if sampling_inputs.filters:
            top_k, top_p = sampling_inputs.filters
            scores = _top_k_top_p(scores, upload(top_k), upload(top_p))
        if sampling_inputs.min_scores is not None:
            scores = mx.where(scores < upload(sampling_inputs.min_scores), -mx.inf, scores)
        noise = upload(sampling_inputs.draw_noise())
        tokens = mx.where(is_sampled[:, 0], _gumbel_max(scores, noise), tokens)
    return mx.where(is_finite, tokens.astype(mx.int32), NOT_FINITE)


def _edited(logits: mx.array, edits: LogitEdits) -> mx.array:
    if edits.penalties:
        rows, tokens, divisors, offsets = map(upload, edits.penalties)
        values = logits[rows, tokens]
        logits = mx.array(logits)  # The caller's stay as they are, for their log-probabilities.
        logits[rows, tokens] = mx.where(values > 0, values / divisors, values * divisors) + offsets
    packed_masks = edits.packed_masks()
    if packed_masks is None:
        return logits
    bits = (upload(packed_masks)[:, :, None] & upload(BITS)).flatten(1)
    return mx.where(bits[:, : logits.shape[1]], logits, -mx.inf)


def _gumbel_max(scores: mx.array, noise: mx.array) -> mx.array:
    """Lays each row of `scores` out as a square, and draws a line of it and then a column.

    scores: (rows, vocab_size).
    noise: (rows, 2, side of the square).
    """
    side = noise.shape[2]
    padding = side * side - scores.shape[1]
    square = mx.pad(scores, [(0, 0), (0, padding)], constant_values=-mx.inf).reshape(-1, side, side)

    line_scores = square.exp().sum(2).log()
    lines = (line_scores + noise[:, 0]).argmax(1)
    column_scores = square[mx.arange(len(lines)), lines]
    columns = (column_scores + noise[:, 1]).argmax(1)
    return lines * side + columns


def _top_k_top_p(scores: mx.array, top_k: mx.array, top_p: mx.array) -> mx.array:
    """Sets the scores of the excluded tokens to -inf. As in transformers, top-p applies to what top-k leaves.

    scores: (rows, vocab_size).
    top_k, top_p: (rows, 1).
    """
    descending = -mx.sort(-scores, axis=1)
    is_in_top_k = mx.arange(descending.shape[1]) < top_k
    probabilities = mx.softmax(mx.where(is_in_top_k, descending, -mx.inf), axis=1)
    last_in_top_p = (probabilities.cumsum(1) < top_p).sum(1, keepdims=True)
    threshold = mx.take_along_axis(descending, mx.minimum(last_in_top_p, top_k - 1), axis=1)
    return mx.where(scores < threshold, -mx.inf, scores)
