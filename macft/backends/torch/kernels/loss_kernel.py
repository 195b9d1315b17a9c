"""A Triton kernel that turns a chunk's logits into log-probabilities and, in place, into their gradient.

It reads each logit twice and writes it once, where torch's operations would make several float32 copies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from macft.data.batching.objectives import LogitScaling

_COLUMNS = 4096  # Each program takes one position, and this many of its logits at a time.
_WARPS = 8


@triton.jit
def _load_logits(logits, bias, columns, scale, VOCAB: tl.constexpr, CAP: tl.constexpr):
    """Returns float32 logits, with the bias, the scale and the soft cap."""
    values = tl.load(logits + columns, columns < VOCAB, 0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < VOCAB, 0).to(tl.float32)
    values *= scale
    if CAP is not None:
        values = CAP * (2 / (1 + tl.exp(-2 * values / CAP)) - 1)  # tanh
    return values


@triton.jit
def _cross_entropy(
    logits, bias, targets, log_probs, logsumexp, scale,
    VOCAB: tl.constexpr, CAP: tl.constexpr, WITH_GRADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    position = tl.program_id(0)
    logits += position.to(tl.int64) * VOCAB
    target = tl.load(targets + position)
    target_logit = _load_logits(logits, bias, target, scale, VOCAB, CAP)

    # The target is kept apart from the others: where it is nearly certain, p - 1 would lose its gradient.
    max_logit = target_logit
    others_sum = tl.zeros((), tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_other = (columns < VOCAB) & (columns != target)
        values = tl.where(is_other, _load_logits(logits, bias, columns, scale, VOCAB, CAP), -float("inf"))
        new_max = tl.maximum(max_logit, tl.max(values, 0))
        others_sum = others_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(values - new_max), 0)
        max_logit = new_max
    total = others_sum + tl.exp(target_logit - max_logit)
    tl.store(log_probs + position, target_logit - max_logit - tl.log(total))
    tl.store(logsumexp + position, max_logit + tl.log(total))

    if WITH_GRADS:
        tl.debug_barrier()  # Every thread must have read the target's logit before one of them overwrites it.
        for start in range(0, VOCAB, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            values = _load_logits(logits, bias, columns, scale, VOCAB, CAP)
            grads = tl.where(columns == target, -others_sum, tl.exp(values - max_logit)) * (1 / total)
            if CAP is not None:
                grads *= 1 - (values / CAP) * (values / CAP)
            tl.store(logits + columns, grads.to(logits.dtype.element_ty), columns < VOCAB)


def cross_entropy_(
    logits: Tensor, bias: Tensor | None, targets: Tensor, scaling: LogitScaling, with_grads: bool
) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities of `targets` and each position's logsumexp, both (positions,) in float32.

    `logits`, (positions, vocab_size), are the head's raw product. If `with_grads`, they are overwritten with the
    cross-entropy's gradient w.r.t. the scaled logits.
    """
    assert logits.is_contiguous() and targets.is_contiguous()
    num_positions, vocab_size = logits.shape
    log_probs = logits.new_empty(num_positions, dtype=torch.float32)
    logsumexp = torch.empty_like(log_probs)
    _cross_entropy[(num_positions,)](
        logits,
        bias,
        targets,
        log_probs,
        logsumexp,
        float(scaling.logit_scale),
        VOCAB=vocab_size,
        CAP=float(scaling.logit_cap) if scaling.logit_cap else None,
        WITH_GRADS=with_grads,
        COLUMNS=_COLUMNS,
        num_warps=_WARPS,
    )
    return log_probs, logsumexp
