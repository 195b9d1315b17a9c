"""The arithmetic of the LM head and of a classifier's head. Logits exist for only one chunk of positions at a time.

The LM head's gradient is written out by hand, in place, so that it is computed while the chunk's logits are still
there. The task's own loss is a formula over the log-probabilities, and autograd differentiates that.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from macft.adapters.classifier_head import head_activation, head_layers
from macft.backends.model import LogitOps, TargetScores
from macft.backends.torch.arrays import upload
from macft.backends.torch.kernels.matmul import multiply
from macft.data.batching.objectives import Framework, LogitScaling
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class HeadTensors(NamedTuple):
    """The LM head, or a slice of it, dequantized."""

    weight: Tensor
    """(tokens in the slice, hidden_size)"""
    bias: Tensor | None = None
    """(tokens in the slice,)"""


def framework(device: torch.device) -> Framework:
    """Returns what a task's loss needs of torch."""
    return Framework(torch, partial(upload, device=device), Tensor.detach)


def logit_ops(device: torch.device) -> LogitOps:
    """Returns what soft targets and a search for the top tokens need of torch."""
    return LogitOps(
        framework(device),
        to_float32=Tensor.float,
        gather=lambda values, columns: values.gather(1, columns.long()),
        scatter_add=lambda values, columns, updates: values.scatter_add_(1, columns.long(), updates),
        top_columns=lambda values, count: values.topk(count, sorted=False).indices,
        exp=Tensor.exp_,
        evaluate=lambda _: None,
    )


def vocabulary_logits(scaling: LogitScaling, head: HeadTensors, hidden: Tensor) -> Tensor:
    """Maps `hidden`, (positions, hidden_size), to float32 logits, (positions, rows of `head`)."""
    logits = multiply(hidden, head.weight).float()
    if head.bias is not None:
        logits.add_(head.bias)
    return scale_and_cap_(scaling, logits)


def scale_and_cap_(scaling: LogitScaling, logits: Tensor) -> Tensor:
    """Applies the model's logit scale and soft cap in place, to a tensor of any shape."""
    if scaling.logit_scale != 1:
        logits.mul_(scaling.logit_scale)
    cap = scaling.logit_cap
    if cap:
        logits.div_(cap).tanh_().mul_(cap)
    return logits


def score_targets(
    scaling: LogitScaling, head: HeadTensors, hidden: Tensor, targets: Tensor, chunk_size: int, with_grads: bool
) -> TargetScores[Tensor]:
    """Scores `targets`, (positions,), from `hidden`, (positions, hidden_size), with a head that is not sliced."""
    hidden_grads = torch.empty_like(hidden) if with_grads else None
    target_logits = []
    target_log_probs = []
    for start in range(0, len(hidden), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_targets = targets[chunk, None].long()
        # One variable holds the logits, then the log-probabilities, and then the gradient, so that each frees the last.
        values = vocabulary_logits(scaling, head, hidden[chunk])
        cap_slope = _cap_slope(scaling, values) if with_grads else None
        target_logits.append(values.gather(1, chunk_targets).squeeze(1))
        values = values.log_softmax(-1)
        target_log_probs.append(values.gather(1, chunk_targets).squeeze(1))
        if hidden_grads is not None:
            # d(-log p_target)/d(logit) is p, and for the target itself p - 1, which `expm1` gives exactly.
            values.exp_().scatter_(1, chunk_targets, target_log_probs[-1].expm1()[:, None])
            if cap_slope is not None:
                values.mul_(cap_slope)
            hidden_grads[chunk] = multiply(values.to(hidden.dtype), head.weight.T) * -scaling.logit_scale
        del values, cap_slope

    log_probs = torch.cat(target_log_probs)
    return TargetScores(log_probs, hidden_grads, logsumexp=torch.cat(target_logits) - log_probs)


def fused_score_targets(
    scaling: LogitScaling, head: HeadTensors, hidden: Tensor, targets: Tensor, chunk_size: int, with_grads: bool
) -> TargetScores[Tensor]:
    """Does what `score_targets` does, with one Triton kernel between each chunk's two matmuls."""
    hidden_grads = torch.empty_like(hidden) if with_grads else None
    log_probs = []
    logsumexps = []
    for start in range(0, len(hidden), chunk_size):
        chunk = slice(start, start + chunk_size)
        values = multiply(hidden[chunk], head.weight)
        chunk_log_probs, logsumexp = _cross_entropy_kernel()(values, head.bias, targets[chunk], scaling, with_grads)
        log_probs.append(chunk_log_probs)
        logsumexps.append(logsumexp)
        if hidden_grads is not None:
            torch.mul(multiply(values, head.weight.T), -scaling.logit_scale, out=hidden_grads[chunk])
        del values
    return TargetScores(torch.cat(log_probs), hidden_grads, torch.cat(logsumexps))


def _cross_entropy_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns the Triton kernel. It is imported on first use, since Triton may be missing."""
    from macft.backends.torch.kernels.loss_kernel import cross_entropy_

    return cross_entropy_


class OnlineSoftmax:
    """Each position's softmax over the slices of the vocabulary so far, for `hidden` of (positions, hidden_size).

    The target is kept apart from the other tokens: where it is nearly certain, a difference would lose its gradient.
    """

    def __init__(self, scaling: LogitScaling, hidden: Tensor, with_grads: bool) -> None:
        self._scaling = scaling
        self._hidden = hidden
        self._with_grads = with_grads
        self._max_logit = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        self._others_sum = torch.zeros_like(self._max_logit)
        """The sum of `exp(logit - max_logit)` over the other tokens."""
        self._target_logit = torch.zeros_like(self._max_logit)
        if with_grads:
            self._others_rows = torch.zeros_like(hidden, dtype=torch.float32)
            """The sum of the other tokens' rows of the head, weighted as in `_others_sum`."""
            self._target_row = torch.zeros_like(hidden)
            """The target's row of the head."""

    def add_slice(self, head: HeadTensors, chunk: slice, targets: Tensor) -> None:
        """Adds a slice of the head, for a chunk of positions. Their `targets` are counted from its first token."""
        logits = vocabulary_logits(self._scaling, head, self._hidden[chunk])
        nearest = targets.clamp(0, logits.shape[1] - 1)[:, None]
        has_target = nearest == targets[:, None]
        self._target_logit[chunk] += torch.where(has_target, logits.gather(1, nearest), 0)
        cap_slope = _cap_slope(self._scaling, logits) if self._with_grads else None

        max_logit = torch.maximum(self._max_logit[chunk], logits.amax(1, keepdim=True))
        rescale = (self._max_logit[chunk] - max_logit).exp_()
        weights = logits.sub_(max_logit).exp_()
        weights.scatter_(1, nearest, torch.where(has_target, 0, weights.gather(1, nearest)))
        self._others_sum[chunk] = self._others_sum[chunk] * rescale + weights.sum(1, keepdim=True)
        self._max_logit[chunk] = max_logit
        if not self._with_grads:
            return

        if cap_slope is not None:
            weights.mul_(cap_slope)
        self._others_rows[chunk].mul_(rescale).add_(multiply(weights.to(self._hidden.dtype), head.weight.T))
        self._target_row[chunk] = torch.where(has_target, head.weight[nearest[:, 0]], self._target_row[chunk])

    def finish(self) -> TargetScores[Tensor]:
        """Returns the scores, once every slice has been added. It works in place, so it may be called only once."""
        log_odds = self._target_logit - self._max_logit - self._others_sum.log()
        log_probs = functional.logsigmoid(log_odds)[:, 0]
        logsumexp = self._target_logit[:, 0] - log_probs
        if not self._with_grads:
            return TargetScores(log_probs, None, logsumexp)

        target_weight = self._others_sum
        cap_slope = _cap_slope(self._scaling, self._target_logit)
        if cap_slope is not None:
            target_weight = target_weight * cap_slope
        total = self._others_sum + (self._target_logit - self._max_logit).exp()
        hidden_grads = self._others_rows.neg_().addcmul_(target_weight, self._target_row)
        hidden_grads.mul_(self._scaling.logit_scale / total)
        return TargetScores(log_probs, hidden_grads, logsumexp)


def classifier_logits(spec: ModelSpec, output: ModelOutput, tensors: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
    """Maps `hidden`, (positions, hidden_size), to (positions, labels), with the head's trained `tensors`."""

    def weight_and_bias(module: str) -> tuple[Tensor, Tensor | None]:
        return tensors[f"{module}.weight"], tensors.get(f"{module}.bias")

    head = head_layers(spec, output)
    x = hidden.float()
    if head.dense:
        activation = _ACTIVATIONS[head_activation(spec, head)]
        x = activation(functional.linear(x, *weight_and_bias(head.dense)))
    if head.norm:
        x = functional.layer_norm(x, x.shape[1:], *weight_and_bias(head.norm), spec.config.norm_eps)
    return functional.linear(x, *weight_and_bias(head.output))


def _cap_slope(scaling: LogitScaling, capped_logits: Tensor) -> Tensor | None:
    """Returns the soft cap's derivative, `1 - (logit / cap) ** 2`, in the same shape. It is None if there is no cap."""
    if not scaling.logit_cap:
        return None
    return (capped_logits / scaling.logit_cap).square_().neg_().add_(1)
