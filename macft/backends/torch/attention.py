"""Attention over the flat list of distinct tokens, given to transformers through its attention interface."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from macft.backends.torch import flash
from macft.backends.torch.arrays import from_host, upload
from macft.backends.torch.rows import spread
from macft.data.batching.layouts import Layout, RowGroups

NAME = "macft_flat"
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
    groups: list[tuple[Tensor, Tensor, Tensor | None]]
    back: Tensor

    @torch.compiler.disable  # The groups' number and shapes vary too much to compile.
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        outputs = []
        for queries, keys, real_keys in self.groups:
            rows = attend_rows(
                _as_rows(q, queries), _as_rows(k, keys), _as_rows(v, keys), real_keys, settings, scale, sinks
            )
            outputs.append(rows.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.back)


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
        groups = [
            (
                upload(b.queries, device),
                upload(b.keys, device),
                None if b.real_keys is None else upload(b.real_keys, device),
            )
            for b in layout.groups
        ]
        return InRowGroups(groups, upload(layout.back, device))
    keys = np.zeros(2, np.int32) if layout.keys is None else layout.keys
    sizes = from_host(np.array([layout.longest, layout.keys is not None]))
    return InSequences(
        upload(keys, device), upload(layout.query_starts, device), upload(layout.key_starts, device), sizes
    )


def lean_kernels() -> AbstractContextManager[Any]:
    return sdpa_kernel(_KERNELS)


def _as_rows(values: Tensor, places: Tensor) -> Tensor:
    return spread(values, places).transpose(1, 2)


def attend_rows(
    q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor | None, settings: AttentionSettings, scale: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """[rows, heads, length, head size]. The queries are the last of the keys."""
    queries, keys, size = q.shape[2], k.shape[2], v.shape[3]
    window = settings.window if settings.window and keys > settings.window else None
    is_plain, mask = bool(settings.cap) or not settings.fused, None
    if window or (settings.causal and (is_plain or queries != keys)):
        mask = torch.ones((queries, keys), dtype=torch.bool, device=q.device)
        mask = mask.tril_(keys - queries + (window - 1 if window and not settings.causal else 0))
        mask = mask.triu_(keys - queries - window + 1) if window else mask
    if real_keys is not None:  # Padding may see padding, so that a window never leaves it with nothing.
        real = real_keys[:, None, None, :]
        mask = real if mask is None else mask & (real | ~real.mT)
    if sinks is not None:
        q, k, v = _with_sink_token(q, k, v, sinks / scale)
        mask = None if mask is None else functional.pad(mask, (1, 0, 1, 0), value=True)
    if q.shape[1] != k.shape[1] and (is_plain or not q.is_cpu):  # On a GPU, grouped heads rule out the lean kernel.
        k, v = (values.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for values in (k, v))
    if is_plain and mask is not None:
        scores = (q * scale) @ k.mT
        scores = torch.tanh(scores / settings.cap) * settings.cap if settings.cap else scores
        output = scores.masked_fill_(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
    else:
        with lean_kernels():  # Again, for a block that is recomputed.
            output = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
    return output if sinks is None else output[:, :, 1:, :size]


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
