"""Choosing each row's next token. `backends/decoding/sampling.py` has the method."""

import torch
from torch import Tensor
from torch.nn import functional

from macft.backends.decoding.sampling import NOT_FINITE, Draws
from macft.backends.torch.arrays import upload


def sample(logits: Tensor, draws: Draws | None) -> Tensor:
    top, tokens = logits.max(1)
    if draws:
        temperatures, noise = (upload(values, logits.device) for values in (draws.temperatures, draws.noise))
        scores, side = (logits - top[:, None]).div_(temperatures.where(temperatures > 0, 1)), noise.shape[2]
        if draws.filters:
            scores = _filtered(scores, *(upload(values, logits.device) for values in draws.filters))
        square = functional.pad(scores, (0, side * side - scores.shape[1]), value=-torch.inf).view(-1, side, side)
        lines = (square.exp().sum(2).log() + noise[:, 0]).argmax(1)
        places = (square[torch.arange(len(lines), device=logits.device), lines] + noise[:, 1]).argmax(1)
        tokens = torch.where(temperatures[:, 0] > 0, lines * side + places, tokens)
    return tokens.where(logits.sum(1).isfinite(), NOT_FINITE)


def _filtered(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """As in transformers, top-p is a share of what top-k leaves."""
    ranked = scores.sort(1, descending=True).values
    shares = ranked.masked_fill(torch.arange(ranked.shape[1], device=ranked.device) >= top_k, -torch.inf).softmax(1)
    last = (shares.cumsum(1) < top_p).sum(1, keepdim=True).minimum(top_k - 1)
    return scores.masked_fill_(scores < ranked.gather(1, last), -torch.inf)
