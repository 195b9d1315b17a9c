"""The layers that macft puts into transformers' vision towers: linear layers with LoRA, and unmasked attention."""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from macft.backends.torch.kernels import matmul
from macft.backends.torch.kernels.autograd import AutogradContext
from macft.backends.torch.layers.attention import without_cudnn
from macft.backends.tower import QUERIES_IN_A_SLICE

FUSED_ATTENTION = "macft_tower_fused"
PLAIN_ATTENTION = "macft_tower_plain"

_MIN_PATCHES_FOR_ONEDNN = 512
_SCORES_AT_ONCE = 1 << 20  # They then stay in the processor's cache.


class _FrozenProduct(torch.autograd.Function):
    """Multiplies by a frozen matrix through `matmul.multiply`, which autograd cannot follow."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return matmul.multiply(x, weight)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return matmul.multiply(grad, weight.T), None


class TowerLinear(nn.Module):
    """Takes the place of `nn.Linear`. Its matrix is frozen, and it may have a LoRA or DoRA update."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        """(out_features, in_features)"""
        self.bias = bias
        self.set_update(None, None, 0.0, None)

    def set_update(self, lora_a: Tensor | None, lora_b: Tensor | None, scale: float, magnitude: Tensor | None) -> None:
        self.lora_a = lora_a
        self.lora_b = lora_b
        self.scale = scale
        self.magnitude = magnitude
        self.dora_norms = None
        """(out_features,): the row norms of the matrix with its update. They have no gradient, as in the paper."""
        if magnitude is not None and lora_a is not None and lora_b is not None:
            updated = torch.addmm(self.weight.float(), lora_b.detach(), lora_a.detach(), alpha=scale)
            self.dora_norms = updated.norm(dim=1)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = _FrozenProduct.apply(rows, self.weight)
        if self.lora_a is not None and self.lora_b is not None:
            # The update is a matmul of its own: added to a half-precision weight, rounding would erase or inflate it.
            y = y.addmm_(rows @ self.lora_a.to(x.dtype).T * self.scale, self.lora_b.to(x.dtype).T)
        if self.magnitude is not None and self.dora_norms is not None:
            y = torch.addcmul(y, y, (self.magnitude / self.dora_norms - 1).to(y.dtype))
        if self.bias is not None:
            y = y.add_(self.bias)
        return y.view(*x.shape[:-1], -1)


class PatchProjection(TowerLinear):
    """Takes the place of the convolution that embeds patches, as the matmul that it amounts to.

    cuDNN would take float32 for TF32, and is very slow for Qwen's three-dimensional kernel in half precision.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.flatten(1), bias)
        self.patch_size = weight.shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        """Maps (tiles, channels, height, width) to (tiles, features, rows, columns).

        Qwen gives it one patch in each item, (patches, channels, frames, size, size), and gets (patches, features).
        """
        if x.ndim == 5:
            return super().forward(x.flatten(1))
        size = self.patch_size
        patches = x.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3)
        return super().forward(patches).permute(0, 3, 1, 2)


# transformers calls the next two with q of (1, heads, patches, head_dim), and k and v with the key-value heads.
# They return (1, patches, heads, head_dim), and no weights.


def _fused_attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: object
) -> tuple[Tensor, None]:
    assert attention_mask is None, "a tile has no padding"
    is_long_on_a_cpu = q.is_cpu and q.dtype == torch.float32 and q.shape[2] >= _MIN_PATCHES_FOR_ONEDNN
    if is_long_on_a_cpu and matmul.mkl_is_slow() and not torch.is_grad_enabled():
        return _attend_through_onednn(q[0], k[0], v[0], scaling)[None], None
    with without_cudnn():
        output = functional.scaled_dot_product_attention(q, k, v, scale=scaling, enable_gqa=q.shape[1] != k.shape[1])
    return output.transpose(1, 2), None


def _plain_attention(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: object
) -> tuple[Tensor, None]:
    """Builds the scores in float32, for a slice of the queries at a time. The backward pass builds them again."""
    assert attention_mask is None, "a tile has no padding"
    k, v = (values.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for values in (k, v))
    q_slices = (q.float() * scaling).split(QUERIES_IN_A_SLICE, dim=2)
    outputs = [checkpoint(_attend, q_slice, k, v, use_reentrant=False) for q_slice in q_slices]
    return torch.cat(outputs, dim=2).to(q.dtype).transpose(1, 2), None


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.softmax(q @ k.mT, dim=-1) @ v


def _attend_through_onednn(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Maps (heads, patches, head_dim) to (patches, heads, head_dim). torch's own kernel multiplies through MKL."""
    num_heads, num_patches, head_dim = q.shape
    heads_per_key = num_heads // len(k)
    q = (q * scale).contiguous()
    k = k.contiguous()
    v = v.mT.contiguous()
    output = q.new_empty((num_patches, num_heads, head_dim))
    queries_at_once = max(QUERIES_IN_A_SLICE, _SCORES_AT_ONCE // num_patches)
    for head, start in product(range(num_heads), range(0, num_patches, queries_at_once)):
        queries = slice(start, start + queries_at_once)
        scores = matmul.multiply(q[head, queries], k[head // heads_per_key])
        output[queries, head] = matmul.multiply(torch.softmax(scores, 1, out=scores), v[head // heads_per_key])
    return output


AttentionInterface.register(FUSED_ATTENTION, _fused_attention)
AttentionInterface.register(PLAIN_ATTENTION, _plain_attention)
