"""Choosing each row's next token on torch. `backends/decoding/sampling.py` explains the method."""

import torch
from torch import Tensor
from torch.nn import functional

from macft.backends.decoding.logit_edits import BITS, LogitEdits
from macft.backends.decoding.sampling import NOT_FINITE, SamplingInputs
from macft.backends.torch.arrays import upload


def sample(logits: Tensor, sampling_inputs: SamplingInputs | None) -> Tensor:
    """Maps `logits`, (rows, vocab_size), to a token for each row, or `NOT_FINITE`.

    With no `sampling_inputs`, it is greedy.
    """
    is_finite = logits.sum(1).isfinite()
    if sampling_inputs and sampling_inputs.edits:
        logits = _edited(logits, sampling_inputs.edits)
    max_logits, tokens = logits.max(1)
    if sampling_inputs and sampling_inputs.temperatures.any():
        device = logits.device
        temperatures = upload(sampling_inputs.temperatures, device)
        is_sampled = temperatures > 0
        scores = (logits - max_logits[:, None]).div_(temperatures.where(is_sampled, 1))
        if sampling_inputs.filters:
            top_k, top_p = sampling_inputs.filters
            _top_k_top_p_(scores, upload(top_k, device), upload(top_p, device))
        if sampling_inputs.min_scores is not None:
            scores.masked_fill_(scores < upload(sampling_inputs.min_scores, device), -torch.inf)
        noise = upload(sampling_inputs.draw_noise(), device)
        tokens = torch.where(is_sampled[:, 0], _gumbel_max(scores, noise), tokens)
    return tokens.where(is_finite, NOT_FINITE)


def _edited(logits: Tensor, edits: LogitEdits) -> Tensor:
    device = logits.device
    if edits.penalties:
        rows, tokens, divisors, offsets = (upload(array, device) for array in edits.penalties)
        values = logits[rows, tokens]
        logits = logits.index_put(
            (rows, tokens), torch.where(values > 0, values / divisors, values * divisors) + offsets
        )
    packed_masks = edits.packed_masks()
    if packed_masks is None:
        return logits
    bits = (upload(packed_masks, device)[:, :, None] & upload(BITS, device)).flatten(1)
    return logits.where(bits[:, : logits.shape[1]].bool(), -torch.inf)


def _gumbel_max(scores: Tensor, noise: Tensor) -> Tensor:
    """Lays each row of `scores` out as a square, and draws a line of it and then a column.

    scores: (rows, vocab_size).
    noise: (rows, 2, side of the square).
    """
    side = noise.shape[2]
    padding = side * side - scores.shape[1]
    square = functional.pad(scores, (0, padding), value=-torch.inf).view(-1, side, side)

    line_scores = square.exp().sum(2).log()
    lines = (line_scores + noise[:, 0]).argmax(1)
    column_scores = square[torch.arange(len(lines), device=scores.device), lines]
    columns = (column_scores + noise[:, 1]).argmax(1)
    return lines * side + columns


def _top_k_top_p_(scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Sets the excluded tokens' scores to -inf, in place. As in transformers, top-p applies to what top-k leaves.

    scores: (rows, vocab_size).
    top_k, top_p: (rows, 1).
    """
    descending = scores.sort(1, descending=True).values
    ranks = torch.arange(descending.shape[1], device=descending.device)
    probabilities = descending.masked_fill(ranks >= top_k, -torch.inf).softmax(1)
    last_in_top_p = (probabilities.cumsum(1) < top_p).sum(1, keepdim=True)
    threshold = descending.gather(1, last_in_top_p.minimum(top_k - 1))
    scores.masked_fill_(scores < threshold, -torch.inf)
