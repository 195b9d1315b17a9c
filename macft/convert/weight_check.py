"""Comparing each exported tensor with what rounding the source's should give.

Outputs cannot do this: at 4 bits, rounding moves them further than leaving out the whole adapter does.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B
from macft.convert.request import Request
from macft.models.blocks import FLOAT32_TENSORS
from macft.models.weights.quantization import Weight, as_float32
from macft.models.weights.store import Weights

_ROWS_AT_ONCE = 4096
# Of the rounding's own error. It leaves room for a few values at a tie, should a sum be taken in another order.
_SHARE_OF_ROUNDING = 0.02
_FLOAT32_ERROR, _PRODUCT_ERROR = 1e-7, 1e-5


def wrong_tensor(
    request: Request, written: Weights, rounded: Callable[[Request, str, np.ndarray], np.ndarray]
) -> str | None:
    """The first tensor of a merged model that is missing, or is not as it should be."""
    for name, exact in exact_tensors(request):
        found = written.weight(name) if name in written else None
        keeps_float32 = name.endswith(FLOAT32_TENSORS)
        if found is None or tuple(found.shape) != tuple(exact.shape):
            return name
        height = _ROWS_AT_ONCE if len(exact.shape) < 3 else 1 + _ROWS_AT_ONCE // exact.shape[1]
        slices = (slice(start, start + height) for start in range(0, exact.shape[0], height))
        pairs = ((as_float32(found[rows]), as_float32(exact[rows])) for rows in slices)
        parts = (
            (given, values if keeps_float32 else rounded(request, name, values), values) for given, values in pairs
        )
        if not is_rounding_of(parts):
            return name
    return None


def is_rounding_of(parts: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> bool:
    """Each part of a tensor: as it was found, as it should be, and before rounding."""
    squares = np.zeros(3)
    for found, rounded, values in parts:
        squares += [np.vdot(part, part) for part in (found - rounded, rounded - values, values)]
    gap, rounding, size = np.sqrt(squares)
    return bool(gap <= _SHARE_OF_ROUNDING * rounding + _FLOAT32_ERROR * size)


def wrong_update(source: Adapter, found: Adapter) -> str | None:
    """The first layer that an exported adapter changes otherwise than its source does."""
    for module in sorted(source.scales.keys() | found.scales.keys()):
        expected, given = (_probed(adapter, module) for adapter in (source, found))
        if not np.linalg.norm(given - expected) <= _PRODUCT_ERROR * np.linalg.norm(expected):
            return module
    exact = source.head | {name: own for name, own in source.tensors.items() if name.endswith(MAGNITUDE)}
    return next((name for name, own in exact.items() if not np.array_equal(own, found.tensors.get(name, []))), None)


def exact_tensors(request: Request) -> Iterator[tuple[str, Weight]]:
    base, adapter = request.base, request.source.adapter
    architecture, heads = base.architecture, (f"{base.architecture.lm_head}.weight", "lm_head.bias")
    for name in dict.fromkeys([*base.outside_blocks(), *(head for head in heads if head in base and not adapter.head)]):
        yield name, base.weight(name)
    for index, block in enumerate(architecture.blocks):
        for name, weight in base.block(index):
            path, outputs = block.adapted_as(
                name.removesuffix(".weight"), interleaved=architecture.family.interleaved_experts
            )
            if (module := f"{block.prefix}.{path}") in adapter.scales:
                weight = as_float32(weight) + adapter.update(module, outputs)
                if f"{module}.{MAGNITUDE}" in adapter.tensors:
                    lengths = np.sqrt(np.square(weight).sum(axis=1))
                    weight = weight * (adapter.tensors[f"{module}.{MAGNITUDE}"] / lengths)[:, None]
            yield f"{block.prefix}.{name}", adapter.tensors.get(f"{block.prefix}.{name}", weight)
    yield from adapter.head.items()


def _probed(adapter: Adapter, module: str) -> np.ndarray:
    """The update's effect on a few fixed inputs, which costs far less than the update itself."""
    if module not in adapter.scales:
        return np.zeros(1)
    a, b = (adapter.tensors[f"{module}.{part}"] for part in (A, B))
    return adapter.scales[module] * (b @ (a @ np.random.default_rng(0).standard_normal((a.shape[-1], 4))))
