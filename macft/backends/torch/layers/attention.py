"""Attention over the flat list of distinct tokens, given to transformers through its attention interface."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from macft.backends.torch.arrays import from_host, upload
from macft.backends.torch.kernels import flash
from macft.backends.torch.kernels.tiled_attention import StripAttention, strips_are_faster
from macft.backends.torch.layers.rows import spread
from macft.data.batching.layouts import Layout, RowGroups

NAME = "macft_flat"
_LONG_ROW = 256
_KEYS_THAT_REPAY_HALF = 512  # With fewer, a CPU's backward pass takes up to ten times as long as in float32.
_FEATURES_ADDED = 8  # The kernels need a multiple of it.
# Not cuDNN's, which an H100 prefers: it plans anew for each shape, and so for each micro-batch and decoded token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


@dataclass(frozen=True)
class AttentionSettings:
    """How one layer attends."""

    window: int | None
    cap: float | None
    causal: bool
    fused: bool = True


@dataclass(frozen=True)
class InRowGroups:
    shapes: list[tuple[int, int, int]]
    """Each group's rows, queries and keys."""
    real_keys: list[Tensor | None]
    queries: Tensor | None
    """The flat token in each slot of all groups. None if the tokens lie so already."""
    keys: Tensor | None
    back: Tensor | None

    @torch.compiler.disable  # The groups' number and shapes vary too much to compile.
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        groups = self._in_groups(q, self.queries, 1), self._in_groups(k, self.keys, 2), self._in_groups(v, self.keys, 2)
        outputs = [
            attend_rows(rows[0], rows[1], rows[2], real_keys, settings, scale, sinks).transpose(1, 2).flatten(0, 1)
            for real_keys, *rows in zip(self.real_keys, *groups)
        ]
        slots = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return slots if self.back is None else slots.index_select(0, self.back)

    def _in_groups(self, values: Tensor, places: Tensor | None, axis: int) -> list[Tensor]:
        slots, sizes = values if places is None else spread(values, places), [s[0] * s[axis] for s in self.shapes]
        parts = slots.split(sizes) if len(sizes) > 1 else [slots]
        return [part.unflatten(0, (shape[0], -1)).transpose(1, 2) for part, shape in zip(parts, self.shapes)]


@dataclass(frozen=True)
class InSequences:
    keys: Tensor
    query_starts: Tensor
    key_starts: Tensor
    sizes: Tensor

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        indices = self.keys, self.query_starts, self.key_starts, self.sizes
        return flash.attend(q, k, v, *indices, scale, settings.window or 0, settings.causal)[0]


Places = InRowGroups | InSequences


def upload_layout(layout: Layout, device: torch.device) -> Places:
    if isinstance(layout, RowGroups):
        groups = layout.groups
        queries, keys = (np.concatenate([getattr(own, name).ravel() for own in groups]) for name in ("queries", "keys"))
        # One row that fills the flat list needs no moving. Its padding lies to the right of every real token.
        is_in_place = len(groups) == 1 and len(groups[0].keys) == 1 and len(keys) == len(queries) == len(layout.back)
        return InRowGroups(
            [(len(own.keys), own.queries.shape[1], own.keys.shape[1]) for own in groups],
            [None if own.real_keys is None else upload(own.real_keys, device) for own in groups],
            *(None if is_in_place else upload(places, device) for places in (queries, keys, layout.back)),
        )
    keys = np.zeros(2, np.int32) if layout.keys is None else layout.keys
    sizes = from_host(np.array([layout.longest, layout.keys is not None]))
    return InSequences(
        upload(keys, device), upload(layout.query_starts, device), upload(layout.key_starts, device), sizes
    )


def lean_kernels() -> AbstractContextManager[Any]:
    return sdpa_kernel(_KERNELS)


def attend_rows(
    q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor | None, settings: AttentionSettings, scale: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """[rows, heads, length, head size]. The queries are the last of the keys."""
    queries, keys, size = q.shape[2], k.shape[2], v.shape[3]
    is_plain = bool(settings.cap) or not settings.fused
    # The fused kernels of CUDA and the CPU hold the scores in float32. Half precision cannot tell large ones apart.
    rounds_scores = is_plain or q.is_mps
    is_slow_in_half = q.is_cpu and q.requires_grad and keys < _KEYS_THAT_REPAY_HALF
    if q.dtype != torch.float32 and (rounds_scores or is_slow_in_half):
        wide = attend_rows(q.float(), k.float(), v.float(), real_keys, settings, scale, sinks)
        return wide.to(q.dtype)
    window = settings.window if settings.window and keys > settings.window else None
    mask = None
    is_usual = settings.causal and not is_plain and real_keys is None and sinks is None
    if is_usual and strips_are_faster(q, keys, window):
        return StripAttention.apply(q, k, v, scale, window)
    sees_all = queries == 1 and sinks is None
    if window or (settings.causal and (is_plain or (queries != keys and not sees_all))):
        mask = torch.ones((queries, keys), dtype=torch.bool, device=q.device)
        mask = mask.tril_(keys - queries + (window - 1 if window and not settings.causal else 0))
        mask = mask.triu_(keys - queries - window + 1) if window else mask
    if real_keys is not None:  # Padding may see padding, so that a window never leaves it with nothing.
        real = real_keys[:, None, None, :]
        mask = real if mask is None else mask & (real | ~real.mT)
    if sinks is not None:
        q, k, v = _with_sink_token(q, k, v, sinks / scale)
        mask = None if mask is None else functional.pad(mask, (1, 0, 1, 0), value=True)
    # On a GPU, grouped heads rule out the lean kernel.
    if q.shape[1] != k.shape[1] and (is_plain or not q.is_cpu or _leaves_cores_idle(q, k)):
        k, v = (values.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for values in (k, v))
    if is_plain and mask is not None:
        scores = (q * scale) @ k.mT
        scores = torch.tanh(scores / settings.cap) * settings.cap if settings.cap else scores
        output = scores.masked_fill_(~mask, -torch.inf).softmax(-1) @ v
    else:
        # Again, for a block that is recomputed.
        with lean_kernels() if torch.backends.cuda.cudnn_sdp_enabled() else nullcontext():
            output = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None and not sees_all, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
    return output if sinks is None else output[:, :, 1:, :size]


def _leaves_cores_idle(q: Tensor, k: Tensor) -> bool:
    """A CPU shares out the backward pass by rows and key heads, of which a long row has few."""
    tasks, threads = k.shape[0] * k.shape[1], torch.get_num_threads()
    return q.requires_grad and q.shape[2] >= _LONG_ROW and tasks < 0.8 * -(-tasks // threads) * threads


def _with_sink_token(q: Tensor, k: Tensor, v: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A first token with no value, which each head scores by a feature of its own. So the lean kernels serve."""
    size = q.shape[3]
    q, k, v = (functional.pad(values, (0, _FEATURES_ADDED, 1, 0)) for values in (q, k, v))
    q[..., size], k[:, :, 0, size] = scores[:, None], 1
    return q, k, v


def _flat_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **given: Any) -> tuple[Tensor, None]:
    """transformers passes one row of [1, heads, tokens, head size], and takes [1, tokens, heads, head size]."""
    flat = (values.squeeze(0).transpose(0, 1) for values in (q, k, v))
    return given["places"].attend(*flat, given["settings"], given["scaling"], given.get("s_aux"))[None], None


AttentionInterface.register(NAME, _flat_attention)
