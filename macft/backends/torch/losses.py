"""The heads and their losses. Logits over the vocabulary exist for one chunk of positions at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from macft.adapters.adapter import head_activation
from macft.backends.torch.arrays import upload
from macft.backends.torch.kernels.matmul import multiply
from macft.data.batching.objectives import Framework, LogitScaling
from macft.models.architecture import Architecture

HeadTensors = tuple[Tensor, Tensor | None]
"""The matrix and the bias."""
Scores = tuple[Tensor, Tensor | None, Tensor]
"""The targets' log-probabilities, if asked their gradients by the hidden states, and each softmax's log-sum."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": torch.relu, "silu": functional.silu}
_ACTIVATIONS |= {"gelu": functional.gelu, "gelu_tanh": partial(functional.gelu, approximate="tanh")}


def vocabulary_logits(scaling: LogitScaling, head: HeadTensors, hidden: Tensor) -> Tensor:
    logits = multiply(hidden, head[0]).float()
    return finished_logits(scaling, logits if head[1] is None else logits.add_(head[1]))


def finished_logits(scaling: LogitScaling, logits: Tensor) -> Tensor:
    """In place."""
    scale, cap = scaling.logit_scale, scaling.logit_cap
    logits = logits if scale == 1 else logits.mul_(scale)
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def target_log_probabilities(
    scaling: LogitScaling, head: HeadTensors, hidden: Tensor, targets: Tensor, chunk: int, with_grads: bool
) -> Scores:
    own = []
    results, cap, grads = [], scaling.logit_cap, torch.empty_like(hidden) if with_grads else None
    for rows in (slice(start, start + chunk) for start in range(0, len(hidden), chunk)):
        wanted = targets[rows, None].long()
        logits = vocabulary_logits(scaling, head, hidden[rows])
        through_cap = (logits / cap).square_().neg_().add_(1) if cap and grads is not None else None
        own.append(logits.gather(1, wanted).squeeze(1))
        logits = logits.log_softmax(-1)
        results.append(logits.gather(1, wanted).squeeze(1))
        if grads is not None:
            errors = logits.exp_().scatter_(1, wanted, results[-1].expm1()[:, None])
            errors = errors if through_cap is None else errors.mul_(through_cap)
            grads[rows] = multiply(errors.to(hidden.dtype), head[0].T) * -scaling.logit_scale
            del errors
        del logits, through_cap
    found = torch.cat(results)
    return found, grads, torch.cat(own) - found


class Sums:
    """A softmax over the slices of the vocabulary so far, for each position.

    The target is kept apart: where it is nearly certain, its gradient would be lost in a difference.
    """

    def __init__(self, hidden: Tensor, with_grads: bool) -> None:
        self._top = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        # The sum of `exp(logit - top)` over the other tokens, and the target's logit.
        self._others, self._own = torch.zeros_like(self._top), torch.zeros_like(self._top)
        # The other tokens' rows of the head, weighted in the same way, and the target's.
        self._rows = (torch.zeros_like(hidden, dtype=torch.float32), torch.zeros_like(hidden)) if with_grads else None

    def add(self, scaling: LogitScaling, head: HeadTensors, hidden: Tensor, places: Tensor, rows: slice) -> None:
        """One more slice, for these positions. `places` are their targets' within it."""
        logits, cap = vocabulary_logits(scaling, head, hidden[rows]), scaling.logit_cap
        nearest = places.clamp(0, logits.shape[1] - 1)[:, None]
        is_inside = nearest == places[:, None]
        self._own[rows] += torch.where(is_inside, logits.gather(1, nearest), 0)
        through_cap = (logits / cap).square_().neg_().add_(1) if cap and self._rows else None
        top = torch.maximum(self._top[rows], logits.amax(1, keepdim=True))
        shares, decay = logits.sub_(top).exp_(), (self._top[rows] - top).exp_()
        shares.scatter_(1, nearest, torch.where(is_inside, 0, shares.gather(1, nearest)))
        self._top[rows], self._others[rows] = top, self._others[rows] * decay + shares.sum(1, keepdim=True)
        if self._rows:
            pull, own = self._rows
            shares = shares if through_cap is None else shares.mul_(through_cap)
            pull[rows].mul_(decay).add_(multiply(shares.to(hidden.dtype), head[0].T))
            own[rows] = torch.where(is_inside, head[0][nearest[:, 0]], own[rows])

    def results(self, scaling: LogitScaling) -> Scores:
        found = functional.logsigmoid(self._own - self._top - self._others.log())[:, 0]
        if not self._rows:
            return found, None, self._own[:, 0] - found
        (pull, own), cap = self._rows, scaling.logit_cap
        weight = self._others * (1 - (self._own / cap).square()) if cap else self._others
        total = self._others + (self._own - self._top).exp()
        return found, pull.neg_().addcmul_(weight, own).mul_(scaling.logit_scale / total), self._own[:, 0] - found


def class_logits(architecture: Architecture, tensors: dict[str, Tensor], hidden: Tensor) -> Tensor:
    def parts(module: str) -> tuple[Tensor, Tensor | None]:
        return tensors[f"{module}.weight"], tensors.get(f"{module}.bias")

    x, head = hidden.float(), architecture.family.head
    if head.dense:
        x = _ACTIVATIONS[head_activation(architecture)](functional.linear(x, *parts(head.dense)))
    if head.norm:
        x = functional.layer_norm(x, x.shape[1:], *parts(head.norm), architecture.config.norm_eps)
    return functional.linear(x, *parts(head.output))


def framework(device: torch.device) -> Framework:
    return Framework(torch, partial(upload, device=device), Tensor.detach)
