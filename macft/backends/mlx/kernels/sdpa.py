"""MLX's `scaled_dot_product_attention`, in a precision that is right for any scores.

Only Metal's forward kernels hold the scores in float32. Its backward pass, and the plain operations that MLX uses where
it has no kernel, round them to the inputs' dtype. A score of 100 is then off by up to 0.25 in bfloat16, and Qwen2's
reach thousands. So half precision goes only to the forward kernels, and any other call is upcast.
"""

from typing import TypeAlias

import mlx.core as mx

from macft.backends.devices import METAL_HEAD_DIMS

Mask: TypeAlias = mx.array | str | None
"""An array, `"causal"` or nothing."""

# For a few queries, as in decoding, Metal has another kernel with limits of its own.
_VECTOR_MAX_QUERIES = 8
_VECTOR_MAX_QUERIES_PER_KEY_HEAD = 32
_VECTOR_HEAD_DIMS = (64, 96, 128, 256)
_HEAD_DIM_FUSED_ON_REQUEST = 256
_HEAD_DIM_WITHOUT_FLOAT32 = 192


def sdpa(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: Mask,
    *,
    forward_only: bool,
    sinks: mx.array | None = None,
) -> mx.array:
    """Attends. `forward_only` promises that no gradient is taken.

    q, and the result: (rows, heads, queries, head_dim).
    k, v: (rows, key_value_heads, keys, head_dim).
    sinks: (heads,).
    """
    num_queries, head_dim = q.shape[2:]
    if forward_only and _has_forward_kernel(q, k, v):
        # At this head_dim MLX would rather build the whole score matrix, which the plan does not allow for.
        must_ask = head_dim == _HEAD_DIM_FUSED_ON_REQUEST and num_queries > _VECTOR_MAX_QUERIES
        options = {"force_fused": True} if must_ask else {}
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks, **options)

    if head_dim == _HEAD_DIM_WITHOUT_FLOAT32 and not isinstance(mask, mx.array):
        # That kernel needs more threadgroup memory than Apple's GPUs have. An array mask keeps MLX from choosing it.
        mask = _as_array(mask, num_queries, k.shape[2])
    upcast = [values.astype(mx.float32) for values in (q, k, v)]
    return mx.fast.scaled_dot_product_attention(*upcast, scale=scale, mask=mask, sinks=sinks).astype(v.dtype)


def _has_forward_kernel(q: mx.array, k: mx.array, v: mx.array) -> bool:
    """Says whether Metal has a fused forward kernel for these shapes."""
    _, num_heads, num_queries, head_dim = q.shape
    if not _is_on_metal() or v.shape[3] != head_dim:
        return False
    if num_queries > _VECTOR_MAX_QUERIES:
        return head_dim in METAL_HEAD_DIMS
    queries_per_key_head = num_queries * num_heads // k.shape[1]
    return head_dim in _VECTOR_HEAD_DIMS and queries_per_key_head <= _VECTOR_MAX_QUERIES_PER_KEY_HEAD


def _is_on_metal() -> bool:
    return mx.default_device() == mx.gpu


def _as_array(mask: str | None, num_queries: int, num_keys: int) -> mx.array:
    """Writes out a causal mask, or the absence of one, as (queries, keys)."""
    if mask is None:
        return mx.ones((num_queries, num_keys), mx.bool_)
    return mx.arange(num_keys - num_queries, num_keys)[:, None] >= mx.arange(num_keys)
