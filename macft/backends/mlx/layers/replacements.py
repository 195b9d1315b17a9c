"""Modules that take the place of mlx-lm's, in the instance that macft holds."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import ArraysCache

from macft.backends.decoding.caches import Cache, Slots
from macft.backends.mlx.call import Call, Rows
from macft.backends.rebinding import with_globals
from macft.models.rope import Rope


def rebind(module: nn.Module, replacements: Sequence[tuple[object, object]]) -> None:
    """Has this one module use the second of each pair wherever its code names the first, under whatever name."""
    kind = type(module)
    methods = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    copies = {}
    for name, method in methods.items():
        if not isinstance(method, FunctionType) or name == "__init__":
            continue
        replaced = {
            used: ours
            for used in method.__code__.co_names
            for theirs, ours in replacements
            if method.__globals__.get(used) is theirs
        }
        if replaced:
            copies[name] = with_globals(method, replaced)
    if copies:
        object.__setattr__(module, "__class__", type(kind.__name__, (kind,), copies))


class FlatCache(dict[str, Any]):
    """Each distinct token is a row of its own, and this tells the library its position. It may pass on shared keys."""

    @property
    def offset(self) -> mx.array:
        return self["positions"]

    def make_mask(self, *_: Any, **__: Any) -> None:
        return None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if "shared" in self:
            self["shared"] = keys, values
        return keys, values

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self["shared"]


class TokenTable(nn.Module):
    """The rows that one micro-batch uses."""

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.weight[tokens]

    def as_linear(self, hidden: mx.array) -> mx.array:
        return hidden


class HostRope(nn.Module):
    def __init__(self, rope: Rope, traditional: bool, call: Call) -> None:
        super().__init__()
        self.magnitude, self.traditional, self.call = rope.magnitude, traditional, call
        with np.errstate(divide="ignore"):
            given = [rope.frequencies, *([] if rope.long_frequencies is None else [rope.long_frequencies])]
            self._periods = [mx.array((1 / frequencies).astype(np.float32)) for frequencies in given]

    def __call__(self, x: mx.array, offset: Any = 0) -> mx.array:
        width = 2 * len(self._periods[0])
        turned = [
            mx.fast.rope(x, width, traditional=self.traditional, base=None, scale=1.0, offset=offset, freqs=periods)
            for periods in self._periods
        ]
        y = (
            turned[0]
            if len(turned) == 1
            else mx.where(self.call.binding.context["is_long"][:, None, None, None], *turned[::-1])
        )
        return (
            y
            if self.magnitude == 1
            else y * mx.where(mx.arange(x.shape[-1]) < width, self.magnitude, 1).astype(x.dtype)
        )


class Half(nn.Module):
    """One of the two layers that mlx-lm has for one of transformers'."""

    def __init__(self, whole: Any, index: int, latent: tuple[int, int] | None) -> None:
        super().__init__()
        self.index, self.heads, self.key_width = index, *(latent or (0, 0))
        self.find_whole = lambda: whole

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        if not self.heads:
            return mx.split(self._output(x), 2, axis=-1)[self.index]
        if x.shape[1] == 1 and x.shape[2] > 1:  # [rows, 1, length, rank], to each head's keys or values.
            return self._own(self._output(x[:, 0])).swapaxes(1, 2)
        # For one token, mlx-lm moves the query into the latent space and the result out of it.
        whole = self.find_whole()
        matrices = self._own(self._output(mx.eye(whole.inputs, dtype=x.dtype))).swapaxes(0, 1)
        return x @ (matrices if self.index else matrices.swapaxes(1, 2))

    def _own(self, output: mx.array) -> mx.array:
        return mx.split(mx.unflatten(output, -1, (self.heads, -1)), [self.key_width], axis=-1)[self.index]

    def _output(self, x: mx.array) -> mx.array:
        whole = self.find_whole()
        shared = whole.call.binding.shared
        if whole.path not in shared:
            shared[whole.path] = whole(x)
        return shared[whole.path]


class OnRows(nn.Module):
    """A convolution or recurrence, in a block that otherwise sees the flat list."""

    def __init__(self, mixer: nn.Module, call: Call) -> None:
        super().__init__()
        self.mixer, self.call = mixer, call

    def __call__(self, x: mx.array, *_: Any, **__: Any) -> mx.array:
        binding = self.call.binding
        if "decoding" in binding.context:
            parts = binding.context["decoding"].parts()
            return mx.concatenate([self._continued(cache, x[span]) for cache, span in parts])
        rows = Rows(*binding.context["rows"])
        if tuple(rows.places.shape) == (1, len(x)):  # One row that fills the flat list needs no moving.
            return self.mixer(x.swapaxes(0, 1), None, None).swapaxes(0, 1)
        with binding.seeing(rows):
            return rows.distinct(self.mixer(rows.spread(x[:, 0]), None, None))[:, None]

    def _continued(self, cache: Cache, x: mx.array) -> mx.array:
        lent, layer = ArraysCache(2), self.call.binding.layer
        for index, state in enumerate(cache.states.get(layer, ())):
            lent[index] = state
        y = self.mixer(x if isinstance(cache, Slots) else x.swapaxes(0, 1), None, lent)
        cache.states[layer] = [state for state in lent.cache if state is not None]
        return y.reshape(len(x), 1, -1)


class DistinctExperts(nn.Module):
    """A mixture's experts, in the last block or one that sees padded rows."""

    def __init__(self, experts: nn.Module, call: Call) -> None:
        super().__init__()
        self.experts, self.call = experts, call

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        if self.call.shared.is_running:
            return self.call.shared_product(self, self.experts, x, indices)
        binding, rows, indices = self.call.binding, self.call.binding.rows, mx.stop_gradient(indices)
        if not rows:
            return binding.only_where_needed(self.experts, x, indices)
        if not rows.holds(x):
            return self.experts(x, indices)
        y = binding.only_where_needed(self.experts, rows.distinct(x), rows.distinct(indices))
        return rows.spread(y).reshape(*indices.shape, -1)


def capped_attention(self: Any, x: mx.array, _: Any, cache: FlatCache, attend: Any) -> mx.array:
    """Gemma 2's, which in mlx-lm holds every score and calls no attention function."""
    q, k, v = (linear(x).reshape(len(x), -1, 1, self.head_dim) for linear in (self.q_proj, self.k_proj, self.v_proj))
    output = attend(self.rope(q, cache.offset), self.rope(k, cache.offset), v, cache, self.scale, None)
    return self.o_proj(output.reshape(len(x), 1, -1))
