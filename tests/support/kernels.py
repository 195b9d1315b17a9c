"""What the GPU's kernels compute, in plain torch. The two FlashAttention functions have torch's own signatures."""

from itertools import pairwise

import torch

from macft.backends.torch.kernels.quantized_matmul import FrozenMatrix, dequantize

_ALIGNS_AT_THE_END = True
_SCORE_DTYPE = torch.float32  # FlashAttention sums its scores in this, and rounds only their softmax.


def unpack(words, scales, biases, row_scales, bits, mode, dtype):
    return dequantize(FrozenMatrix(words, scales, biases, row_scales, bits, mode, torch.float32, False)).to(dtype)


def cross_entropy_(logits, bias, targets, scaling, with_grads):
    with torch.enable_grad():
        scaled = ((logits.float() + (0 if bias is None else bias)) * scaling.logit_scale).requires_grad_()
        capped = torch.tanh(scaled / scaling.logit_cap) * scaling.logit_cap if scaling.logit_cap else scaled
        losses = torch.nn.functional.cross_entropy(capped, targets.long(), reduction="none")
        (grads,) = torch.autograd.grad(losses.sum(), scaled)
    if with_grads:
        logits.copy_(grads)
    return -losses.detach(), capped.detach().logsumexp(1)


def _flash_attention_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, longest, _, dropout, causal, debug, **options):
    output = torch.full_like(q, torch.nan)
    for queries, keys in _sequences(cu_seqlens_q, cu_seqlens_k, longest):
        weights = _weights(q[queries], k[keys], causal, **options)
        output[queries] = torch.einsum("hqk,khd->qhd", weights, _for_each_head(v[keys], q))
    return output, q.new_zeros(q.shape[1], len(q), dtype=torch.float32)


def _flash_attention_backward(
    grad, q, k, v, output, log_sums, cu_seqlens_q, cu_seqlens_k, longest, _, dropout, causal, state, unused, **options
):
    """Slots outside every sequence are left unwritten."""
    dq, dk, dv = (torch.full_like(values, torch.nan) for values in (q, k, v))
    for queries, keys in _sequences(cu_seqlens_q, cu_seqlens_k, longest):
        weights = _weights(q[queries], k[keys], causal, **options)
        d_output = grad[queries]
        d_weights = torch.einsum("qhd,khd->hqk", d_output, _for_each_head(v[keys], q))
        softmax_correction = (d_output * output[queries]).sum(2).T[..., None]
        d_scores = weights * (d_weights - softmax_correction) * options["scale"]
        dq[queries] = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(k[keys], q))
        dk[keys] = _sum_over_query_heads(torch.einsum("hqk,qhd->khd", d_scores, q[queries]), k)
        dv[keys] = _sum_over_query_heads(torch.einsum("hqk,qhd->khd", weights, d_output), k)
    return dq, dk, dv


def _sequences(cu_seqlens_q, cu_seqlens_k, longest):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 and cu_seqlens_k.diff().max() <= longest
    pairs = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return [(slice(*queries), slice(*keys)) for queries, keys in pairs]


def _weights(q, k, causal, scale, window_size_left=None, window_size_right=None):
    """Returns the attention weights: (heads, queries, keys)."""
    first_query_position = len(k) - len(q) if _ALIGNS_AT_THE_END else 0
    query_positions = first_query_position + torch.arange(len(q))
    distance_back = query_positions[:, None] - torch.arange(len(k))
    left = len(k) if window_size_left is None else window_size_left
    right = len(k) if window_size_right is None else window_size_right
    is_masked = (distance_back > left) | (-distance_back > right)
    if causal:
        is_masked |= distance_back < 0
    scores = torch.einsum("qhd,khd->hqk", q.to(_SCORE_DTYPE), _for_each_head(k, q).to(_SCORE_DTYPE)) * scale
    return scores.masked_fill(is_masked, -torch.inf).softmax(2).to(q.dtype)


def _for_each_head(values, q):
    """Repeats each key or value head for the query heads that share it."""
    return values.repeat_interleave(q.shape[1] // values.shape[1], dim=1)


def _sum_over_query_heads(grads, k):
    """The backward pass of `_for_each_head`."""
    return grads.unflatten(1, (k.shape[1], -1)).sum(2)
