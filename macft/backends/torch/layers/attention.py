"""Attention over the flat list of distinct tokens, given to transformers through its attention interface.

The model passes each block an `AttentionLayout` and its `AttentionSettings` as keyword arguments, which transformers
hands on to the attention function.

Throughout, `sinks` are gpt-oss's attention sinks, (heads,): for each head, a logit that joins its softmax.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from macft.backends.torch.arrays import from_host, upload
from macft.backends.torch.kernels import flash
from macft.backends.torch.kernels.tiled_attention import TiledAttention, tiling_is_faster
from macft.backends.torch.padded_rows import gather
from macft.data.batching.layouts import Layout, RowGroups

IMPLEMENTATION_NAME = "macft_flat"

# Not cuDNN's, which torch prefers on an H100: it plans anew for each shape, so for each micro-batch and token.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
_MIN_KEYS_FOR_HALF = 512  # With fewer, a CPU's backward pass takes up to ten times as long as in float32.
_LONG_ROW = 256
_MIN_CORE_UTILIZATION = 0.8
_SINK_FEATURES = 8  # A sink needs one more feature, and the kernels need a multiple of 8.


@dataclass(frozen=True)
class AttentionSettings:
    """Says how one layer attends."""

    window: int | None
    """The sliding window."""
    cap: float | None
    """The soft cap on the scores."""
    causal: bool
    fused: bool = True
    """Whether torch's fused kernels passed the self-check."""
    sees_whole_images: bool = False
    """Whether an image's tokens see the rest of it, where the layout has a lookahead for them."""


class AttentionLayout(Protocol):
    """Knows which of a micro-batch's flat tokens form each sequence."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Attends within each sequence.

        q, and the result: (tokens, heads, head_dim).
        k, v: (tokens, key_value_heads, head_dim).
        """


@dataclass(frozen=True)
class RowGroupLayout:
    """Gathers the tokens into a few groups of right-padded rows, for `scaled_dot_product_attention`.

    The three index tensors are None if the flat list already is the only row.
    """

    query_shapes: list[tuple[int, ...]]
    """For each group, (rows, queries)."""
    key_shapes: list[tuple[int, ...]]
    """For each group, (rows, keys)."""
    key_mask: list[Tensor | None]
    """For each group, which keys are not padding. Only an encoder needs that."""
    lookahead: list[Tensor | None]
    """For each group, as in `RowGroup`."""
    query_tokens: Tensor | None = None
    """The token in each query slot of all groups."""
    key_tokens: Tensor | None = None
    """The token in each key slot of all groups."""
    token_slots: Tensor | None = None
    """(tokens,): each token's query slot."""

    @torch.compiler.disable  # The groups' number and shapes vary too much to compile.
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        q_by_group = _split_into_groups(q, self.query_tokens, self.query_shapes)
        k_by_group = _split_into_groups(k, self.key_tokens, self.key_shapes)
        v_by_group = _split_into_groups(v, self.key_tokens, self.key_shapes)
        outputs = []
        groups = zip(q_by_group, k_by_group, v_by_group, self.key_mask, self.lookahead)
        for group_q, group_k, group_v, key_mask, lookahead in groups:
            rows = attend_rows(group_q, group_k, group_v, key_mask, settings, scale, sinks, lookahead)
            outputs.append(rows.transpose(1, 2).flatten(0, 1))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if self.token_slots is None:
            return output
        return output.index_select(0, self.token_slots)


@dataclass(frozen=True)
class VarlenLayout:
    """Describes the sequences to FlashAttention, with no padding. `kernels/flash.py` explains the fields."""

    key_tokens: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    sizes: Tensor

    @property
    def index_tensors(self) -> list[Tensor]:
        """Those of the fields that are on the device."""
        return [self.key_tokens, self.cu_seqlens_q, self.cu_seqlens_k]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        window = settings.window or 0
        output, _ = flash.attend(q, k, v, *self.index_tensors, self.sizes, scale, window, settings.causal)
        return output


def upload_layout(layout: Layout, device: torch.device) -> RowGroupLayout | VarlenLayout:
    """Puts the indices that attention needs on the device."""
    if isinstance(layout, RowGroups):
        return _upload_row_groups(layout, device)
    has_shared_tokens = layout.keys is not None
    key_tokens = layout.keys
    if key_tokens is None:
        key_tokens = np.zeros(2, np.int32)  # It is not read. The compiler would take a length of 0 or 1 as fixed.
    return VarlenLayout(
        key_tokens=upload(key_tokens, device),
        cu_seqlens_q=upload(layout.cu_seqlens_q, device),
        cu_seqlens_k=upload(layout.cu_seqlens_k, device),
        sizes=from_host(np.array([layout.max_seqlen, has_shared_tokens])),
    )


def _upload_row_groups(layout: RowGroups, device: torch.device) -> RowGroupLayout:
    groups = layout.groups
    query_shapes = [group.queries.shape for group in groups]
    key_shapes = [group.keys.shape for group in groups]
    key_mask = [None if group.key_mask is None else upload(group.key_mask, device) for group in groups]
    lookahead = [None if group.lookahead is None else upload(group.lookahead, device) for group in groups]

    # One row that fills the flat list needs no gather. Its padding lies to the right of every real token.
    if query_shapes == key_shapes == [(1, len(layout.token_slots))]:
        return RowGroupLayout(query_shapes, key_shapes, key_mask, lookahead)
    return RowGroupLayout(
        query_shapes,
        key_shapes,
        key_mask,
        lookahead,
        query_tokens=upload(np.concatenate([group.queries.ravel() for group in groups]), device),
        key_tokens=upload(np.concatenate([group.keys.ravel() for group in groups]), device),
        token_slots=upload(layout.token_slots, device),
    )


def _split_into_groups(values: Tensor, slot_tokens: Tensor | None, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Maps (tokens, heads, head_dim) to (rows, heads, length, head_dim) for each group's (rows, length)."""
    if slot_tokens is not None:
        values = gather(values, slot_tokens)
    pieces = [values]
    if len(shapes) > 1:
        pieces = values.split([math.prod(shape) for shape in shapes])
    return [piece.unflatten(0, (num_rows, -1)).transpose(1, 2) for piece, (num_rows, _) in zip(pieces, shapes)]


def without_cudnn() -> AbstractContextManager[object]:
    """Keeps `scaled_dot_product_attention` from choosing cuDNN's kernel, within the `with`."""
    return sdpa_kernel(_SDPA_KERNELS)


def attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    settings: AttentionSettings,
    scale: float,
    sinks: Tensor | None,
    lookahead: Tensor | None = None,
) -> Tensor:
    """Attends within padded rows, whose queries are the last of their keys.

    q, and the result: (rows, heads, queries, head_dim).
    k, v: (rows, key_value_heads, keys, head_dim).
    key_mask: (rows, keys), False for padding.
    lookahead: (rows, queries), how many keys after its own each query sees, in a layer that `sees_whole_images`.
    """
    if not settings.sees_whole_images:
        lookahead = None
    num_queries = q.shape[2]
    num_keys = k.shape[2]
    value_dim = v.shape[3]
    is_unfused = bool(settings.cap) or not settings.fused
    if q.dtype != torch.float32 and _needs_float32(q, num_keys, is_unfused):
        return attend_rows(q.float(), k.float(), v.float(), key_mask, settings, scale, sinks, lookahead).to(q.dtype)

    window = None
    if settings.window and num_keys > settings.window:
        window = settings.window
    can_tile = settings.causal and not is_unfused and key_mask is None and sinks is None and lookahead is None
    if can_tile and tiling_is_faster(q, num_keys, window):
        return TiledAttention.apply(q, k, v, scale, window)

    # The kernel's own causal mask starts at the top left, so it serves only as many queries as keys.
    sees_every_key = num_queries == 1 and sinks is None
    kernel_can_mask = not is_unfused and (num_queries == num_keys or sees_every_key)
    mask = None
    if lookahead is not None:
        mask = _lookahead_mask(lookahead, num_keys, window)
    elif window or (settings.causal and not kernel_can_mask):
        mask = _position_mask(num_queries, num_keys, window, settings.causal, q.device)
    if key_mask is not None:
        is_real = key_mask[:, None, None, :]
        # Padding may see padding, so that a window never leaves it with nothing.
        mask = is_real if mask is None else mask & (is_real | ~is_real.mT)
    if sinks is not None:
        q, k, v = _prepend_sink_token(q, k, v, sinks / scale)
        if mask is not None:
            mask = functional.pad(mask, (1, 0, 1, 0), value=True)

    # On a GPU, grouped heads rule out the memory-efficient kernel.
    if q.shape[1] != k.shape[1] and (is_unfused or not q.is_cpu or _leaves_cores_idle(q, k)):
        group_size = q.shape[1] // k.shape[1]
        k = k.repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)

    if is_unfused and mask is not None:
        output = _unfused_attention(q, k, v, mask, scale, settings.cap)
    else:
        output = _fused_attention(q, k, v, mask, scale, is_causal=mask is None and not sees_every_key)
    if sinks is not None:
        output = output[:, :, 1:, :value_dim]
    return output


def _needs_float32(q: Tensor, num_keys: int, is_unfused: bool) -> bool:
    """Says whether attention in half precision would be inexact or slow here."""
    # Half precision cannot tell large scores apart. Only CUDA's and the CPU's fused kernels hold them in float32.
    rounds_scores = is_unfused or q.is_mps
    is_slow = q.is_cpu and q.requires_grad and num_keys < _MIN_KEYS_FOR_HALF
    return rounds_scores or is_slow


def _position_mask(num_queries: int, num_keys: int, window: int | None, causal: bool, device: torch.device) -> Tensor:
    """Returns (queries, keys), True where causality and the window let a query see a key."""
    first_query = num_keys - num_queries
    keys_ahead = 0
    if window and not causal:
        keys_ahead = window - 1
    mask = torch.ones((num_queries, num_keys), dtype=torch.bool, device=device).tril_(first_query + keys_ahead)
    if window:
        mask.triu_(first_query - window + 1)
    return mask


def _lookahead_mask(lookahead: Tensor, num_keys: int, window: int | None) -> Tensor:
    """Maps (rows, queries) to (rows, 1, queries, keys). The window hides only what lies behind a query."""
    key_positions = torch.arange(num_keys, device=lookahead.device)
    query_positions = key_positions[-lookahead.shape[1] :]
    mask = key_positions <= (query_positions + lookahead)[:, None, :, None]
    if window:
        mask &= key_positions > query_positions[:, None] - window
    return mask


def _unfused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    """Builds the score matrix. q, k and v are (rows, heads, length, head_dim)."""
    scores = (q * scale) @ k.mT
    if cap:
        scores = torch.tanh(scores / cap) * cap
    return scores.masked_fill_(~mask, -torch.inf).softmax(-1) @ v


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """Calls torch's kernel. The shapes are as in `attend_rows`."""
    # The model rules cuDNN out for its whole forward pass, but a recomputed block runs outside of that.
    kernel_choice = without_cudnn() if torch.backends.cuda.cudnn_sdp_enabled() else nullcontext()
    with kernel_choice:
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


def _leaves_cores_idle(q: Tensor, k: Tensor) -> bool:
    """Says whether a CPU's backward pass has too few tasks. It makes one for each row and key head."""
    if not q.requires_grad or q.shape[2] < _LONG_ROW:
        return False
    num_tasks = k.shape[0] * k.shape[1]
    num_threads = torch.get_num_threads()
    num_rounds = -(-num_tasks // num_threads)
    return num_tasks < _MIN_CORE_UTILIZATION * num_rounds * num_threads


def _prepend_sink_token(q: Tensor, k: Tensor, v: Tensor, sink_scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turns the sinks into a first token with no value, so that the fused kernels serve.

    Each query gets its head's score from `sink_scores`, (heads,), as an extra feature, which only that token's key has.
    """
    extra_feature = q.shape[3]
    q, k, v = (functional.pad(values, (0, _SINK_FEATURES, 1, 0)) for values in (q, k, v))
    q[..., extra_feature] = sink_scores[:, None]
    k[:, :, 0, extra_feature] = 1
    return q, k, v


def _flat_attention(
    _module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_args: object,
    attention_layout: AttentionLayout,
    attention_settings: AttentionSettings,
    scaling: float,
    s_aux: Tensor | None = None,
    **_kwargs: object,
) -> tuple[Tensor, None]:
    """Is what transformers calls. It passes (1, heads, tokens, head_dim), and takes (1, tokens, heads, head_dim)."""
    q, k, v = (values.squeeze(0).transpose(0, 1) for values in (q, k, v))
    output = attention_layout.attend(q, k, v, attention_settings, scaling, s_aux)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION_NAME, _flat_attention)
