"""Gated delta and state-space layers in chunks. mlx-lm's own go token by token, or hold a state for each token."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm

from macft.backends.devices import Device, FastPath

CHUNK = 64
_SIMD_WIDTH = 32
FUSED_HEAD_SIZE = 128
FUSED_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))
"""The key and value heads that Metal has kernels for. For any others, the fused call is a loop over the tokens."""


def gated_delta_update(
    device: Device, q: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array, A_log: mx.array,
    dt_bias: mx.array, state: mx.array | None = None, mask: mx.array | None = None, **options: Any,
) -> tuple[mx.array, mx.array]:  # fmt: skip
    """As mlx-lm's function of this name."""
    is_decoding = q.shape[1] == 1 and state is not None
    if is_decoding or mask is not None or a.ndim != 3 or options.get("lower_bound") is not None:
        options["use_kernel"] = state is not None  # That kernel has no backward pass, and training has no state.
        return gated_delta.gated_delta_update(q, k, v, a, b, A_log, dt_bias, state, mask, **options)
    beta = mx.sigmoid(b.astype(mx.float32)) * (2 if options.get("allow_neg_eigval") else 1)
    log_decay = -mx.exp(A_log.astype(mx.float32)) * nn.softplus(a.astype(mx.float32) + dt_bias)
    has_kernel = (k.shape[2], v.shape[2]) in FUSED_HEADS and k.shape[3] == v.shape[3] == FUSED_HEAD_SIZE
    if has_kernel and device.uses(FastPath.FUSED_GATED_DELTA):
        y, state = mx.fast.gated_delta_update(q, k, v, mx.exp(log_decay), beta, state)
        return y.astype(v.dtype), state
    return chunked_scan(q, k, v, log_decay, beta, state)


def ssm_update(
    x: mx.array, A_log: mx.array, B: mx.array, C: mx.array, D: mx.array, dt: mx.array, dt_bias: mx.array,
    state: mx.array | None = None, time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: mx.array | None = None, lengths: mx.array | None = None,
) -> tuple[mx.array, mx.array]:  # fmt: skip
    """As mlx-lm's function of this name."""
    if x.shape[1] == 1 or mask is not None or lengths is not None:
        # mlx-lm's Metal kernel deals the state out to 32 threads, and silently drops what is left over.
        update = ssm.ssm_attn if B.shape[-1] % _SIMD_WIDTH else ssm.ssm_update
        return update(x, A_log, B, C, D, dt, dt_bias, state, time_step_limit, mask, lengths)
    steps = mx.clip(nn.softplus(dt.astype(mx.float32) + dt_bias), *time_step_limit)
    y, state = chunked_scan(C, B, x * steps[..., None], -mx.exp(A_log.astype(mx.float32)) * steps, None, state)
    return (y + x * D[:, None]).astype(x.dtype), state


def chunked_scan(
    q: mx.array, k: mx.array, v: mx.array, log_decay: mx.array, beta: mx.array | None, state: mx.array | None
) -> tuple[mx.array, mx.array]:
    """For each token, S = decay * S, then S += outer(u, k), and the output is S @ q.

    u is v, or under the delta rule beta * (v - S @ k). q, k and v are [rows, length, heads, size], and the state is
    [rows, value heads, value size, key size].
    """
    (rows, length, heads, _), dtype, num_key_value_heads = v.shape, v.dtype, k.shape[2]
    size = min(CHUNK, 1 << (length - 1).bit_length())
    count = -(-length // size)

    def chunks(x: mx.array) -> mx.array:
        """[chunks, rows, key heads, heads that share them, tokens, features]. Padding leaves the state alone."""
        x = mx.pad(x.astype(mx.float32), [(0, 0), (0, count * size - length), (0, 0), (0, 0)])
        return x.reshape(rows, count, size, num_key_value_heads, -1, x.shape[3]).transpose(1, 0, 3, 4, 2, 5)

    q, k, v, log_decay = map(chunks, (q, k, v, log_decay[..., None]))
    # Each span is summed by itself: the difference of two long sums would lose its precision.
    spans = mx.tri(size) @ (log_decay * mx.tri(size, k=-1))
    ratios, from_start, keys = mx.exp(spans) * mx.tri(size), mx.exp(mx.cumsum(log_decay, axis=4)), k.swapaxes(4, 5)
    parts = [q, keys, v, (q @ keys) * ratios, from_start, ratios[..., -1, :, None], from_start[..., -1:, :]]
    if beta is not None:
        beta = chunks(beta[..., None])
        parts += [k, _inverse_of_unit_lower(mx.tril((k @ keys) * ratios * beta, -1)) * beta.swapaxes(4, 5)]

    held = None if state is None else mx.unflatten(state, 1, (num_key_value_heads, -1)).swapaxes(3, 4)[None]
    outputs = []
    for queries, keys, update, within, from_start, to_end, whole, *delta in zip(
        *(mx.split(part, count) if count > 1 else [part] for part in parts)
    ):
        if delta:
            update = delta[1] @ (update if held is None else update - from_start * (delta[0] @ held))
        outputs.append(within @ update if held is None else within @ update + from_start * (queries @ held))
        held = keys @ (update * to_end) if held is None else keys @ (update * to_end) + held * whole
    assert held is not None
    y = mx.concatenate(outputs).transpose(1, 0, 4, 2, 3, 5).reshape(rows, count * size, heads, -1)[:, :length]
    return y.astype(dtype), held[0].swapaxes(3, 4).flatten(1, 2)


@mx.custom_function
def _inverse_of_unit_lower(lower: mx.array) -> mx.array:
    """Of `I + lower`, by joining diagonal blocks in pairs. A power series would overflow on repeated keys."""
    size = lower.shape[-1]
    places, inverse = mx.arange(size), mx.eye(size)
    for width in (1 << level for level in range(size.bit_length() - 1)):
        halves = places // width
        joining = lower * ((halves[:, None] == halves + 1) & (halves % 2 == 0))
        inverse = inverse - (joining if width == 1 else inverse @ joining @ inverse)
    return inverse


@_inverse_of_unit_lower.vjp
def _(_lower: mx.array, grad: mx.array, inverse: mx.array) -> mx.array:
    return -inverse.swapaxes(-1, -2) @ grad @ inverse.swapaxes(-1, -2)
