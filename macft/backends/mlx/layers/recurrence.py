"""Gated delta and state-space layers, computed in chunks of tokens.

mlx-lm's own functions go token by token, or hold a state for each token, which is too slow or too large for training.
"""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm

from macft.backends.devices import Device, FastPath
from macft.backends.mlx.arrays import split

CHUNK_SIZE = 64
FUSED_HEAD_DIM = 128
FUSED_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))
"""The counts of key and value heads that Metal has kernels for. For others, the fused call loops over the tokens."""
_SIMD_WIDTH = 32


def gated_delta_update(
    device: Device,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    a: mx.array,
    b: mx.array,
    A_log: mx.array,
    dt_bias: mx.array,
    state: mx.array | None = None,
    mask: mx.array | None = None,
    **options: object,
) -> tuple[mx.array, mx.array]:
    """Replaces mlx-lm's function of this name, and returns the output and the new state.

    q, k, v, state: as in `chunked_scan`.
    a, b: (rows, length, value_heads), the inputs of the decay gate and of the write gate.
    A_log, dt_bias: (value_heads,).
    """
    is_decoding = q.shape[1] == 1 and state is not None
    is_unusual = mask is not None or a.ndim != 3 or options.get("lower_bound") is not None
    if is_decoding or is_unusual:
        options["use_kernel"] = state is not None  # That kernel has no backward pass, and training has no state.
        return gated_delta.gated_delta_update(q, k, v, a, b, A_log, dt_bias, state, mask, **options)

    max_beta = 2 if options.get("allow_neg_eigval") else 1
    beta = mx.sigmoid(b.astype(mx.float32)) * max_beta
    log_decay = -mx.exp(A_log.astype(mx.float32)) * nn.softplus(a.astype(mx.float32) + dt_bias)
    has_kernel = (k.shape[2], v.shape[2]) in FUSED_HEADS and k.shape[3] == v.shape[3] == FUSED_HEAD_DIM
    if has_kernel and device.uses(FastPath.FUSED_GATED_DELTA):
        y, state = mx.fast.gated_delta_update(q, k, v, mx.exp(log_decay), beta, state)
        return y.astype(v.dtype), state
    return chunked_scan(q, k, v, log_decay, beta, state)


def ssm_update(
    x: mx.array,
    A_log: mx.array,
    B: mx.array,
    C: mx.array,
    D: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: mx.array | None = None,
    time_step_limit: tuple[float, float] = (0.001, 100.0),
    mask: mx.array | None = None,
    lengths: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """Replaces mlx-lm's function of this name, which is Mamba-2's scan, and returns the output and the new state.

    x: (rows, length, heads, head_dim).
    B, C: (rows, length, groups, state_size).
    dt: (rows, length, heads).
    A_log, D, dt_bias: (heads,).
    state: (rows, heads, head_dim, state_size).
    """
    if x.shape[1] == 1 or mask is not None or lengths is not None:
        # mlx-lm's Metal kernel deals the state out to 32 threads, and silently drops what is left over.
        fits_kernel = B.shape[-1] % _SIMD_WIDTH == 0
        library_update = ssm.ssm_update if fits_kernel else ssm.ssm_attn
        return library_update(x, A_log, B, C, D, dt, dt_bias, state, time_step_limit, mask, lengths)

    time_steps = mx.clip(nn.softplus(dt.astype(mx.float32) + dt_bias), *time_step_limit)
    log_decay = -mx.exp(A_log.astype(mx.float32)) * time_steps
    y, state = chunked_scan(C, B, x * time_steps[..., None], log_decay, None, state)
    return (y + x * D[:, None]).astype(x.dtype), state


class _Chunks(NamedTuple):
    """The terms that do not depend on the state. Each is (chunks, rows, key_heads, heads that share them, ...)."""

    q: mx.array
    """(..., tokens, key_dim)"""
    k_transposed: mx.array
    """(..., key_dim, tokens)"""
    v: mx.array
    """(..., tokens, value_dim)"""
    scores: mx.array
    """(..., tokens, tokens): each query against the earlier keys of its chunk, times the decay between them."""
    decay_from_start: mx.array
    """(..., tokens, 1)"""
    decay_to_end: mx.array
    """(..., tokens, 1)"""
    total_decay: mx.array
    """(..., 1, 1)"""
    k: mx.array | None = None
    """(..., tokens, key_dim), for the delta rule."""
    delta_solver: mx.array | None = None
    """(..., tokens, tokens), for the delta rule: it turns the values into what is written, given earlier writes."""


def chunked_scan(
    q: mx.array, k: mx.array, v: mx.array, log_decay: mx.array, beta: mx.array | None, state: mx.array | None
) -> tuple[mx.array, mx.array]:
    """Runs a linear recurrence, and returns its output, shaped as `v`, and its last state.

    For each token, the state becomes `S = decay * S + outer(u, k)`, and the output is `S @ q`. Without `beta`, `u` is
    `v`. Under the delta rule it is `beta * (v - decay * S @ k)`.

    q, k: (rows, length, key_heads, key_dim).
    v: (rows, length, value_heads, value_dim).
    log_decay, beta: (rows, length, value_heads).
    state: (rows, value_heads, value_dim, key_dim).
    """
    num_rows, length, num_value_heads, _ = v.shape
    num_key_heads = k.shape[2]
    next_power_of_two = 1 << (length - 1).bit_length()
    chunk_size = min(CHUNK_SIZE, next_power_of_two)
    num_chunks = -(-length // chunk_size)
    all_chunks = _prepare_chunks(q, k, v, log_decay, beta, num_chunks, chunk_size)

    # In the loop, the state is (1, rows, key_heads, heads that share them, key_dim, value_dim).
    if state is not None:
        state = mx.unflatten(state, 1, (num_key_heads, -1)).swapaxes(3, 4)[None]
    outputs = []
    for chunk in _split_chunks(all_chunks, num_chunks):
        output, state = _scan_chunk(chunk, state)
        outputs.append(output)
    assert state is not None

    y = mx.concatenate(outputs).transpose(1, 0, 4, 2, 3, 5)
    y = y.reshape(num_rows, num_chunks * chunk_size, num_value_heads, -1)[:, :length]
    return y.astype(v.dtype), state[0].swapaxes(3, 4).flatten(1, 2)


def _prepare_chunks(
    q: mx.array, k: mx.array, v: mx.array, log_decay: mx.array, beta: mx.array | None, num_chunks: int, chunk_size: int
) -> _Chunks:
    """Computes for all chunks at once what does not depend on the state. The shapes are as in `chunked_scan`."""
    num_rows, length, num_key_heads, _ = k.shape
    padding = num_chunks * chunk_size - length

    def in_chunks(x: mx.array) -> mx.array:
        # Padding with zeros leaves the state alone.
        x = mx.pad(x.astype(mx.float32), [(0, 0), (0, padding), (0, 0), (0, 0)])
        x = x.reshape(num_rows, num_chunks, chunk_size, num_key_heads, -1, x.shape[3])
        return x.transpose(1, 0, 3, 4, 2, 5)

    q, k, v, log_decay = map(in_chunks, (q, k, v, log_decay[..., None]))
    k_transposed = k.swapaxes(4, 5)
    # Each span of tokens is summed by itself: the difference of two long sums would lose its precision.
    log_decay_between = mx.tri(chunk_size) @ (log_decay * mx.tri(chunk_size, k=-1))
    decay_between = mx.exp(log_decay_between) * mx.tri(chunk_size)
    decay_from_start = mx.exp(mx.cumsum(log_decay, axis=4))
    chunks = _Chunks(
        q=q,
        k_transposed=k_transposed,
        v=v,
        scores=(q @ k_transposed) * decay_between,
        decay_from_start=decay_from_start,
        decay_to_end=decay_between[..., -1, :, None],
        total_decay=decay_from_start[..., -1:, :],
    )
    if beta is None:
        return chunks

    beta = in_chunks(beta[..., None])
    key_overlaps = mx.tril((k @ k_transposed) * decay_between * beta, -1)
    return chunks._replace(k=k, delta_solver=_inverse_of_unit_lower(key_overlaps) * beta.swapaxes(4, 5))


def _split_chunks(chunks: _Chunks, num_chunks: int) -> list[_Chunks]:
    if num_chunks == 1:
        return [chunks]
    pieces_by_field = [split(array, [1] * num_chunks) for array in chunks if array is not None]
    return [_Chunks(*fields) for fields in zip(*pieces_by_field)]


def _scan_chunk(chunk: _Chunks, state: mx.array | None) -> tuple[mx.array, mx.array]:
    """Returns one chunk's output, (..., tokens, value_dim), and the state after it. None is a state of zeros."""
    written = chunk.v
    if chunk.delta_solver is not None:
        if state is not None:
            written = written - chunk.decay_from_start * (chunk.k @ state)
        written = chunk.delta_solver @ written

    output = chunk.scores @ written
    new_state = chunk.k_transposed @ (written * chunk.decay_to_end)
    if state is not None:
        output = output + chunk.decay_from_start * (chunk.q @ state)
        new_state = new_state + state * chunk.total_decay
    return output, new_state


@mx.custom_function
def _inverse_of_unit_lower(lower: mx.array) -> mx.array:
    """Inverts `I + lower`, for a strictly lower triangular (..., size, size) whose size is a power of two.

    It joins the inverses of diagonal blocks in pairs. A power series would overflow on repeated keys.
    """
    size = lower.shape[-1]
    indices = mx.arange(size)
    inverse = mx.eye(size)
    for level in range(size.bit_length() - 1):
        block_size = 1 << level
        block_numbers = indices // block_size
        joins_a_pair = (block_numbers[:, None] == block_numbers + 1) & (block_numbers % 2 == 0)
        correction = lower * joins_a_pair
        if block_size > 1:
            correction = inverse @ correction @ inverse
        inverse = inverse - correction
    return inverse


@_inverse_of_unit_lower.vjp
def _inverse_of_unit_lower_vjp(_lower: mx.array, grad: mx.array, inverse: mx.array) -> mx.array:
    return -inverse.swapaxes(-1, -2) @ grad @ inverse.swapaxes(-1, -2)
