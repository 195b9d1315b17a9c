"""Moving between the flat list of distinct tokens and padded rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from macft.backends.decoding.shared_matmul import SharedProducts


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.shape = places.flatten(), values.shape
        return values.index_select(0, ctx.places).unflatten(0, places.shape)

    @staticmethod
    def backward(ctx: Any, spread: Tensor) -> tuple[Tensor, None]:
        total = spread.new_zeros(ctx.shape, dtype=torch.float32)
        grad = spread.reshape(-1, *ctx.shape[1:]).float()
        return total.index_add_(0, ctx.places.long(), grad).to(spread.dtype), None


def spread(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, whose backward pass adds in float32."""
    return _Spread.apply(values, places)


@dataclass(frozen=True)
class Rows:
    places: Tensor
    """[rows, length]: each slot's flat token."""
    back: Tensor
    """Each flat token's slot."""
    real: Tensor | None

    def holds(self, x: Tensor) -> bool:
        return x.shape[:-1] in (self.places.shape, (self.places.numel(),))

    def distinct(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).index_select(0, self.back)


@dataclass
class Call:
    """What the layers share while a micro-batch runs."""

    dropout: float
    need_experts: Callable[[list[int]], None] = lambda _: None
    """Has a streamed block's experts read, where they are read only as they are chosen."""
    token_keys: Tensor | None = None
    needed: Tensor | None = None
    is_decoding: bool = False
    """Whether the pass has only the next tokens of a few rows, in the flat list."""
    rows: Rows | None = None
    """Set while the code that runs sees padded rows."""
    seen: set[int] = field(default_factory=set)
    shared: SharedProducts = field(default_factory=lambda: SharedProducts(torch.cat))

    def tokenwise(self, module: Any, compute: Callable[..., Tensor], x: Tensor, *more: Tensor) -> Tensor:
        """`compute(dropout keys, x, ...)` for each distinct token once."""
        rows = self.rows
        if self.shared.is_running:
            inputs = (values.reshape(-1, values.shape[-1]) for values in (x, *more))
            return self.shared.product(module, partial(compute, None), *inputs).view(*x.shape[:-1], -1)
        of_tokens = partial(_only_at, self.needed, compute) if self.needed is not None and module.is_final else compute
        if rows is None:
            return of_tokens(self.token_keys, x.flatten(0, -2), *more).view(*x.shape[:-1], -1)
        # A layer's second use in a block is for something other than tokens, such as DeBERTa's relative positions.
        if id(module) in self.seen or not rows.holds(x):
            return compute(None, x.reshape(-1, x.shape[-1]), *more).view(*x.shape[:-1], -1)
        self.seen.add(id(module))
        y = of_tokens(self.token_keys, *map(rows.distinct, (x, *more)))
        return spread(y, rows.places).view(*x.shape[:-1], -1)


def _only_at(places: Tensor, compute: Callable[..., Tensor], keys: Tensor | None, *inputs: Tensor) -> Tensor:
    """The other tokens get zeros."""
    y = compute(None if keys is None else keys[places], *(values.index_select(0, places) for values in inputs))
    return y.new_zeros((len(inputs[0]), y.shape[1])).index_copy_(0, places, y)
