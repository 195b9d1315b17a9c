"""Frozen linear layers and experts, dense or quantized, with an optional LoRA update."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from macft.adapters.adapter import dropout_threshold
from macft.backends.torch.kernels.matmul import multiply
from macft.backends.torch.kernels.quantized_matmul import (
    KERNEL_BITS,
    BorrowedProduct,
    ExpertProduct,
    Frozen,
    FrozenProduct,
    LoraProduct,
    product,
)
from macft.backends.torch.layers.rows import Call, spread

MATRIX_PARTS = ("weight", "scales", "biases", "row_scales")
PARTS = (*MATRIX_PARTS, "bias", "feature_keys")


class Adapted(nn.Module):
    weight: Tensor
    scales: Tensor | None
    biases: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None
    feature_keys: Tensor | None

    def __init__(self, call: Call, dtype: torch.dtype) -> None:
        super().__init__()
        for name in PARTS:
            self.register_buffer(name, None)
        self.call, self.weight_dtype = call, dtype
        self.bits, self.mode, self.uses_kernel = 0, "affine", False
        self.is_streamed = False
        self.a: nn.Parameter | None = None
        self.b: nn.Parameter | None = None
        self.magnitude: nn.Parameter | None = None
        self.norms: Tensor | None = None
        """For DoRA, of the rows of the matrix with its update. They have no gradient, as in the paper."""
        self.scale, self.outputs = 0.0, slice(None)

    def pack_as(self, bits: int, mode: str, has_kernel: bool) -> None:
        self.bits, self.mode, self.uses_kernel = bits, mode, has_kernel and mode == "affine" and bits in KERNEL_BITS

    @property
    def frozen(self) -> Frozen:
        tensors: Any = [self._buffers[name] for name in MATRIX_PARTS]  # A module's attributes are slow to find.
        return Frozen._make((*tensors, self.bits, self.mode, self.weight_dtype, self.uses_kernel))


class AdaptedLinear(Adapted):
    is_final = False
    """Whether its result for a token matters only if that token's last hidden state does."""

    def forward(self, x: Tensor) -> Tensor:
        held: Any = self._buffers
        # For a few tokens, the calls around a product would cost half as much as it does.
        if (
            self.call.is_decoding
            and held["scales"] is None
            and self.magnitude is None
            and held["weight"].dtype == x.dtype
        ):
            y, a, b = multiply(x, held["weight"]), self.a, self.b
            if a is not None and b is not None:
                y += functional.linear(functional.linear(x, a.to(x.dtype)).mul_(self.scale), b.to(x.dtype))
            return y if held["bias"] is None else y + held["bias"]
        return self.call.tokenwise(self, self._project, x)

    def _project(self, keys: Tensor | None, x: Tensor) -> Tensor:
        a, b = self.a, self.b
        is_plain = keys is None and self.magnitude is None
        if (
            a is not None
            and b is not None
            and is_plain
            and torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
        ):
            y = LoraProduct.apply(x, a.to(x.dtype), b.to(x.dtype), self.scale, lambda: self.frozen)
            return y if self.bias is None else y + self.bias
        y = self._product(x)
        # A product of its own: added to a half-precision weight, a small update would be rounded away, or far up.
        if a is not None and b is not None:
            kept, drops = 1.0, keys is not None and self.feature_keys is not None
            if keys is not None and self.feature_keys is not None:
                x, kept = (
                    x * (keys[:, None] * self.feature_keys >= dropout_threshold(self.call.dropout)),
                    1 - self.call.dropout,
                )
            add = torch.addmm if torch.compiler.is_compiling() else Tensor.addmm_
            low, b_t = x @ a.to(x.dtype).T * (self.scale / kept), b.to(x.dtype).T
            y = add(y, low, b_t)
            if self.magnitude is not None and self.norms is not None:
                # As in PEFT, dropout applies to all that DoRA adds.
                scaled = torch.addmm(self._product(x) / kept, low, b_t) if drops else y
                y = torch.addcmul(y, scaled, (self.magnitude / self.norms - 1).to(y.dtype))
        return y if self.bias is None else y + self.bias

    def _product(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad:
            return x @ self.weight.to(x.dtype).T
        if not x.requires_grad:  # In decoding, autograd's wrapper would cost as much as a small product.
            return product(x, self.frozen, False)
        return (
            BorrowedProduct.apply(x, lambda: self.frozen) if self.is_streamed else FrozenProduct.apply(x, *self.frozen)
        )


class ExpertLinear(Adapted):
    def forward(self, x: Tensor, experts: Tensor, counts: list[int]) -> Tensor:
        """The rows are in order of their experts."""

        def frozen() -> Frozen:
            if self.is_streamed:
                self.call.need_experts([expert for expert, count in enumerate(counts) if count])
            return self.frozen

        if self.weight.requires_grad:
            y = torch.cat(
                [rows @ weight.to(x.dtype).T for rows, weight in zip(x.split(counts), self.weight) if len(rows)]
            )
        else:
            y = ExpertProduct.apply(x, frozen, counts)
        if self.a is not None and self.b is not None:
            triples = zip(x.split(counts), self.a.to(x.dtype), self.b[:, self.outputs].to(x.dtype))
            y = y + torch.cat([(rows @ a.T * self.scale) @ b.T for rows, a, b in triples if len(rows)])
        return y if self.bias is None else y + self.bias[experts]


class AdaptedExperts(nn.Module):
    """In the place of a library module that follows transformers' interface for experts, whose activation it keeps."""

    gate_proj: ExpertLinear
    up_proj: ExpertLinear
    down_proj: ExpertLinear
    is_final = False

    def __init__(self, original: Any, call: Call) -> None:
        super().__init__()
        self.call, self.count = call, len(original.down_proj)
        self.has_gate, self.is_interleaved = original.has_gate, not getattr(original, "is_concatenated", True)
        self.activation = original._apply_gate if original.has_gate else original.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.call.tokenwise(self, self._mix, hidden_states, top_k_index, top_k_weights)

    def _mix(self, _: Tensor | None, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        routing = experts, torch.bincount(experts, minlength=self.count).tolist()
        taken = spread(x, order // chosen.shape[1])
        inner = self.up_proj(taken, *routing)
        if self.has_gate:
            inner = torch.stack([self.gate_proj(taken, *routing), inner], 2 if self.is_interleaved else 1).flatten(1)
        y = self.down_proj(self.activation(inner), *routing).index_select(0, order.argsort())
        return (y.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)
