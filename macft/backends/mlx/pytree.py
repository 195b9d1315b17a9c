"""Separating a block's arguments or results into their arrays and the structure around them.

`mx.compile` and `mx.vjp` take only arrays. The structure is hashable, so it can be part of a compiled function's key.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

Structure = tuple[Any, Any]
"""A node of a tree: the type of an array or container with its children's structures, or None with a constant."""


class FlatTree(NamedTuple):
    """A tree's arrays in order, and all that is needed to build it again."""

    arrays: list[mx.array]
    structure: Structure


def flatten(tree: object) -> FlatTree:
    """Takes apart nested dicts, lists and tuples."""
    arrays: list[mx.array] = []
    structure = _describe(tree, arrays)
    return FlatTree(arrays, structure)


def unflatten(arrays: Sequence[mx.array], structure: Structure) -> Any:
    """Builds the tree again. Its arrays are shallow copies, since the library's code may change them in place."""
    return _build(structure, iter(arrays))


# These two are not closures: one that calls itself is a cycle, and would hold its arrays until a garbage collection.
def _describe(node: object, arrays: list[mx.array]) -> Structure:
    if isinstance(node, mx.array):
        arrays.append(node)
        return mx.array, None
    if isinstance(node, dict):
        return type(node), tuple((key, _describe(child, arrays)) for key, child in node.items())
    if isinstance(node, list | tuple):
        return type(node), tuple(_describe(child, arrays) for child in node)
    return None, node


def _build(structure: Structure, arrays: Iterator[mx.array]) -> object:
    node_type, children = structure
    if node_type is None:
        return children
    if node_type is mx.array:
        return copy.copy(next(arrays))
    if issubclass(node_type, dict):
        return node_type((key, _build(child, arrays)) for key, child in children)
    return node_type(_build(child, arrays) for child in children)
