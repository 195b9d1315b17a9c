"""The state that macft's layers read while a micro-batch runs.

transformers' code calls those layers, and passes on nothing of macft's. So each holds the model's `ForwardContext`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from macft.backends.decoding.mixed_lora import MixedLora
from macft.backends.decoding.shared_matmul import SharedMatmul
from macft.backends.torch.padded_rows import PaddedRows


class TokenwiseLayer(Protocol):
    """A layer that treats each token by itself."""

    skips_unread_tokens: bool
    """Whether it may run on `last_layer_positions` alone: it is in the last block, and feeds no other token."""


class CastUpdate(NamedTuple):
    """A linear layer's trained tensors, in the dtype and the form in which decoding multiplies by them."""

    lora_a: Tensor
    """(in_features, rank)"""
    lora_b: Tensor
    """(rank, out_features)"""
    dora: Tensor | None
    """(out_features,): the share of each output that DoRA adds to it."""


@dataclass
class ForwardContext:
    """What all of a model's layers share. The model updates it for each micro-batch and each block."""

    dropout: float
    need_experts: Callable[[Iterable[int]], None] = lambda _: None
    """Has these experts read from disk, where a streamed block's experts are read only on demand."""
    dropout_keys: Tensor | None = None
    """(tokens,): a hash of each token's prefix, from which its dropout mask is drawn."""
    last_layer_positions: Tensor | None = None
    """The flat indices that the last block must compute, or None if it computes them all."""
    is_decoding: bool = False
    """Whether the pass continues KV caches, with its tokens in the flat list."""
    cast_updates: dict[object, CastUpdate] | None = None
    """By layer, what decoding has cast since the weights last changed. None if there is no room to keep it."""
    padded_rows: PaddedRows | None = None
    """Is set while the code that runs sees padded rows, and not the flat list of tokens."""
    layers_called: set[int] = field(default_factory=set)
    """The `id` of each layer that has run on those rows."""
    batched_decoding: SharedMatmul = field(default_factory=lambda: SharedMatmul(torch.cat))
    """Batches the matmuls of sequences that each decode in a pass of their own."""
    mixed_lora: MixedLora | None = None
    """Is set for a pass whose tokens have different adapters."""

    def tokenwise(self, layer: TokenwiseLayer, compute: Callable[..., Tensor], x: Tensor, *more: Tensor) -> Tensor:
        """Runs `compute(dropout_keys, x, *more)` on each distinct token once, whatever form the tokens are in.

        `x` and the result are (..., features). `compute` is given (tokens, features), and returns (tokens, features).
        """
        output_shape = (*x.shape[:-1], -1)
        if self.batched_decoding.is_running:
            flat_inputs = [values.reshape(-1, values.shape[-1]) for values in (x, *more)]
            return self.batched_decoding.matmul(layer, partial(compute, None), *flat_inputs).view(output_shape)

        compute_tokens = compute
        if self.last_layer_positions is not None and layer.skips_unread_tokens:
            compute_tokens = partial(_only_at_positions, self.last_layer_positions, compute)
        padded_rows = self.padded_rows
        if padded_rows is None:
            return compute_tokens(self.dropout_keys, x.flatten(0, -2), *more).view(output_shape)

        # A layer's second use in a block is for something other than tokens, such as DeBERTa's relative positions.
        if id(layer) in self.layers_called or not padded_rows.matches(x):
            return compute(None, x.reshape(-1, x.shape[-1]), *more).view(output_shape)
        self.layers_called.add(id(layer))
        y = compute_tokens(self.dropout_keys, *map(padded_rows.unpad, (x, *more)))
        return padded_rows.pad(y).view(output_shape)


def _only_at_positions(
    positions: Tensor, compute: Callable[..., Tensor], dropout_keys: Tensor | None, *inputs: Tensor
) -> Tensor:
    """Runs `compute` at these `positions` of inputs that are (tokens, features). The other tokens get zeros."""
    if dropout_keys is not None:
        dropout_keys = dropout_keys[positions]
    y = compute(dropout_keys, *(values.index_select(0, positions) for values in inputs))
    num_tokens = len(inputs[0])
    return y.new_zeros((num_tokens, y.shape[1])).index_copy_(0, positions, y)
