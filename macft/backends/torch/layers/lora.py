"""Frozen linear layers, dense or quantized, with an optional LoRA or DoRA update."""

import torch
from torch import Tensor, nn

from macft.adapters.adapter import dropout_threshold
from macft.backends.decoding.mixed_lora import MixedLora
from macft.backends.devices import DEQUANTIZED_AT_ONCE
from macft.backends.torch.forward_context import CastUpdate, ForwardContext
from macft.backends.torch.kernels.matmul import multiply
from macft.backends.torch.kernels.quantized_matmul import (
    FrozenMatmul,
    FrozenMatrix,
    LoraMatmul,
    StreamedMatmul,
    frozen_matmul,
)

MATRIX_PARTS = ("weight", "scales", "biases", "row_scales")
BUFFER_NAMES = (*MATRIX_PARTS, "bias", "feature_keys")


class LoraLayer(nn.Module):
    """Holds a frozen matrix as buffers, which loading fills, and the trained tensors that an adapter attaches."""

    # These four are as in `FrozenMatrix`. `biases` are the quantization's offsets, and `bias` is the layer's own.
    weight: Tensor
    scales: Tensor | None
    biases: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None
    """(out_features,)"""
    feature_keys: Tensor | None
    """(in_features,): a hash for each input feature. Its product with a token's dropout key decides dropout."""

    def __init__(self, context: ForwardContext, dtype: torch.dtype) -> None:
        super().__init__()
        for name in BUFFER_NAMES:
            self.register_buffer(name, None)
        self.context = context
        self.weight_dtype = dtype
        self.bits = 0
        self.mode = "affine"
        self.uses_kernel = False
        self.is_streamed = False

        self.lora_a: nn.Parameter | None = None
        """(rank, in_features)"""
        self.lora_b: nn.Parameter | None = None
        """(out_features, rank)"""
        self.scale = 0.0
        self.lora_outputs = slice(None)
        """This layer's share of B's rows, where two layers have one pair of LoRA tensors."""
        self.magnitude: nn.Parameter | None = None
        """(out_features,), for DoRA."""
        self.dora_norms: Tensor | None = None
        """(out_features,): the row norms of the matrix with its update. They have no gradient, as in the paper."""

    def set_quantization(self, bits: int, mode: str, has_kernel: bool) -> None:
        """Says how the matrix is packed, and whether Triton is there to unpack it."""
        self.bits = bits
        self.mode = mode
        self.uses_kernel = has_kernel

    @property
    def frozen(self) -> FrozenMatrix:
        tensors = [self._buffers[name] for name in MATRIX_PARTS]  # A module's attributes are slow to find.
        return FrozenMatrix._make((*tensors, self.bits, self.mode, self.weight_dtype, self.uses_kernel))

    def row_norms(self, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
        """Returns the norm of each row of the matrix with this update, (out_features,). It takes a slice at a time."""
        rows_at_once = max(1, DEQUANTIZED_AT_ONCE // lora_a.shape[1])
        norms = []
        for start in range(0, len(lora_b), rows_at_once):
            rows = slice(start, start + rows_at_once)
            weight = self.frozen.select(rows).dense().float()
            norms.append(torch.addmm(weight, lora_b[rows], lora_a, alpha=scale).norm(dim=1))
        return torch.cat(norms)


class LoraLinear(LoraLayer):
    """Takes the place of `nn.Linear`."""

    skips_unread_tokens = False
    location: tuple[int, str]
    """Its block's index, and its path within that."""

    def forward(self, x: Tensor) -> Tensor:
        """Maps (..., in_features) to (..., out_features), and computes each distinct token once."""
        if self.context.mixed_lora:
            return self._project_mixed(x, self.context.mixed_lora)
        if self.context.is_decoding:
            return self._project_decoding(x)
        return self.context.tokenwise(self, self._project, x)

    def _project_mixed(self, x: Tensor, mixed_lora: MixedLora) -> Tensor:
        """Projects each token with its own adapter."""
        tokens = x.flatten(0, -2)
        y = mixed_lora.add_updates(*self.location, tokens, self._frozen_matmul(tokens), self.row_norms)
        if self.bias is not None:
            y = y + self.bias
        return y.view(*x.shape[:-1], -1)

    def _project_decoding(self, x: Tensor) -> Tensor:
        """Projects with few calls, since for a token each call costs about as much as its arithmetic."""
        tokens = x.flatten(0, -2)
        buffers = self._buffers
        weight = buffers["weight"]
        if weight is not None and buffers["scales"] is None and weight.dtype == x.dtype:
            y = multiply(tokens, weight)
        else:
            y = self._frozen_matmul(tokens)
        if self.lora_a is not None:
            update = self._cast_update(x.dtype)
            y.addmm_(tokens @ update.lora_a, update.lora_b, alpha=self.scale)
            if update.dora is not None:
                y = torch.addcmul(y, y, update.dora)
        if buffers["bias"] is not None:
            y = y + buffers["bias"]
        return y.view(*x.shape[:-1], -1)

    def _cast_update(self, dtype: torch.dtype) -> CastUpdate:
        kept = self.context.cast_updates
        if kept and self in kept:
            return kept[self]
        assert self.lora_a is not None and self.lora_b is not None
        dora = None
        if self.magnitude is not None and self.dora_norms is not None:
            dora = (self.magnitude / self.dora_norms - 1).to(dtype)
        update = CastUpdate(self.lora_a.detach().to(dtype).T, self.lora_b.detach().to(dtype).T, dora)
        if kept is not None:
            kept[self] = update
        return update

    def _project(self, dropout_keys: Tensor | None, x: Tensor) -> Tensor:
        """Maps `x`, (tokens, in_features), to (tokens, out_features). `dropout_keys` is (tokens,)."""
        lora_a = self.lora_a
        lora_b = self.lora_b
        is_plain_lora = dropout_keys is None and self.magnitude is None
        if lora_a is None or lora_b is None:
            y = self._frozen_matmul(x)
        elif is_plain_lora and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            y = LoraMatmul.apply(x, lora_a.to(x.dtype), lora_b.to(x.dtype), self.scale, lambda: self.frozen)
        else:
            y = self._project_with_update(dropout_keys, x, lora_a, lora_b)
        if self.bias is not None:
            y = y + self.bias
        return y

    def _project_with_update(self, dropout_keys: Tensor | None, x: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        """Adds LoRA's update with plain torch operations, which support dropout, DoRA and `torch.compile`."""
        y = self._frozen_matmul(x)
        has_dropout = False
        keep_probability = 1.0
        if dropout_keys is not None and self.feature_keys is not None:
            has_dropout = True
            keep_probability = 1 - self.context.dropout
            x = x * (dropout_keys[:, None] * self.feature_keys >= dropout_threshold(self.context.dropout))

        # The update is a matmul of its own: added to a half-precision weight, rounding would erase or inflate it.
        low_rank = x @ lora_a.to(x.dtype).T * (self.scale / keep_probability)
        b_transposed = lora_b.to(x.dtype).T
        addmm = torch.addmm if torch.compiler.is_compiling() else Tensor.addmm_
        y = addmm(y, low_rank, b_transposed)
        if self.magnitude is None or self.dora_norms is None:
            return y

        # DoRA rescales each output feature. As in PEFT, dropout applies to all that it adds.
        rescaled = y
        if has_dropout:
            rescaled = torch.addmm(self._frozen_matmul(x) / keep_probability, low_rank, b_transposed)
        return torch.addcmul(y, rescaled, (self.magnitude / self.dora_norms - 1).to(y.dtype))

    def _frozen_matmul(self, x: Tensor) -> Tensor:
        """Maps (tokens, in_features) to (tokens, out_features), with no update and no bias."""
        if self.weight.requires_grad:  # In full fine-tuning.
            return x @ self.weight.to(x.dtype).T
        if not x.requires_grad:  # In decoding, autograd's wrapper would cost as much as a small matmul.
            return frozen_matmul(x, self.frozen, backward=False)
        if self.is_streamed:
            return StreamedMatmul.apply(x, lambda: self.frozen)
        return FrozenMatmul.apply(x, *self.frozen)
