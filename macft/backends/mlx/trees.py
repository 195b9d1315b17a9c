"""A block's arguments or results, parted into their arrays and a description of all else."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import mlx.core as mx

from macft.backends.mlx.layers.replacements import FlatCache


def flatten(tree: Any) -> tuple[list[mx.array], Hashable]:
    arrays: list[mx.array] = []
    return arrays, _describe(tree, arrays)


def unflatten(arrays: Sequence[mx.array], description: Any) -> Any:
    """With new handles to the arrays, since the library's code may assign to them."""
    return _build(description, iter(arrays))


# Not closures: one that calls itself is a cycle, and would hold its arrays until the next garbage collection.
def _describe(value: Any, arrays: list[mx.array]) -> Hashable:
    if isinstance(value, mx.array):
        arrays.append(value)
        return mx.array, None
    if isinstance(value, dict):
        return type(value), tuple((key, _describe(item, arrays)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(_describe(item, arrays) for item in value)
    return None, value


def _build(described: Any, given: Iterator[mx.array]) -> Any:
    kind, content = described
    if kind is mx.array:
        return copy.copy(next(given))
    if kind is not None and issubclass(kind, dict):
        return kind((key, _build(item, given)) for key, item in content)
    return content if kind is None else kind(_build(item, given) for item in content)


def sharing_caches(args: Sequence[Any], kwargs: dict[str, Any]) -> list[FlatCache]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, FlatCache) and "shared" in value]
