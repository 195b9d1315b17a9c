"""Moving between the flat list of distinct tokens and attention's groups of padded rows.

All groups' slots form one list, so each direction takes one gather however many groups there are.
"""

from typing import NotRequired, TypedDict

import mlx.core as mx
import numpy as np

from macft.backends.mlx.arrays import split, upload
from macft.backends.mlx.padded_rows import gather
from macft.data.batching.layouts import RowGroups, reach_of


class SlotIndices(TypedDict):
    """Maps tokens to slots and back. A shared token has a slot in each of its rows, of which one is read."""

    query_tokens: mx.array
    """(query slots,)"""
    key_tokens: mx.array
    """(key slots,)"""
    token_slots: mx.array
    """(tokens,): the query slot that each token's output is read from."""
    is_read: mx.array
    """(query slots, 1, 1): whether a token's output is read from the slot."""
    is_real: mx.array
    """(tokens, 1, 1): False for the tokens that only pad the flat list."""


class Lookahead(TypedDict):
    """Lets the tokens of an image see the rest of it."""

    counts: mx.array
    """(rows, 1, queries, 1): how many keys after its own each query sees."""
    reach: int
    """It is at least the largest of those."""


class DeviceRowGroups(TypedDict):
    """A `RowGroups` layout on the device. It is a dict because `mx.compile` takes only trees of arrays and numbers."""

    query_shapes: list[tuple[int, ...]]
    """(rows, queries) for each group."""
    key_shapes: list[tuple[int, ...]]
    """(rows, keys) for each group."""
    key_masks: NotRequired[list[mx.array]]
    """Only for an encoder: each group's real keys, (rows, keys)."""
    lookaheads: NotRequired[list[Lookahead | None]]
    """For each group, if any has an image that attends in both directions."""
    indices: NotRequired[SlotIndices]
    """Is absent if the flat list is the rows already, as with a single row."""


def upload_row_groups(layout: RowGroups) -> DeviceRowGroups:
    groups = layout.groups
    row_groups = DeviceRowGroups(
        query_shapes=[group.queries.shape for group in groups], key_shapes=[group.keys.shape for group in groups]
    )
    key_masks = [upload(group.key_mask) for group in groups if group.key_mask is not None]
    if key_masks:
        row_groups["key_masks"] = key_masks
    lookaheads = [upload_lookahead(group.lookahead) for group in groups]
    if any(lookaheads):
        row_groups["lookaheads"] = lookaheads

    query_tokens = np.concatenate([group.queries.ravel() for group in groups])
    key_tokens = np.concatenate([group.keys.ravel() for group in groups])
    tokens = np.arange(len(layout.token_slots))
    is_real = query_tokens[layout.token_slots] == tokens
    is_read = layout.token_slots[query_tokens] == np.arange(len(query_tokens))

    # The tokens then fill the first slots in their order. No real query sees a later slot, so any token may pad it.
    is_in_order = len(query_tokens) == len(key_tokens) == len(tokens) and np.array_equal(is_real, is_read)
    if not (is_in_order and np.array_equal(layout.token_slots[is_real], tokens[is_real])):
        row_groups["indices"] = SlotIndices(
            query_tokens=upload(query_tokens),
            key_tokens=upload(key_tokens),
            token_slots=upload(layout.token_slots),
            is_read=upload(is_read[:, None, None]),
            is_real=upload(is_real[:, None, None]),
        )
    return row_groups


def upload_lookahead(counts: np.ndarray | None) -> Lookahead | None:
    """Takes (rows, queries), and returns None if no query sees a key after its own."""
    if counts is None or not counts.any():
        return None
    return Lookahead(counts=upload(counts[:, None, :, None]), reach=reach_of(counts))


def queries_by_group(row_groups: DeviceRowGroups, q: mx.array, dtype: mx.Dtype) -> list[mx.array]:
    """Maps (tokens, heads, head_dim) to each group's (rows, heads, queries, head_dim), in `dtype`."""
    indices = row_groups.get("indices")
    if indices:
        q = _permute(q, indices["query_tokens"], indices["token_slots"], indices["is_real"], dtype)
    return _by_group(q.astype(dtype), row_groups["query_shapes"])


def keys_by_group(row_groups: DeviceRowGroups, k: mx.array, dtype: mx.Dtype) -> list[mx.array]:
    """Does the same for keys or values. Each of their slots is read, so a shared token's gradients are summed."""
    indices = row_groups.get("indices")
    if indices:
        k = gather(k, indices["key_tokens"], dtype)
    return _by_group(k.astype(dtype), row_groups["key_shapes"])


def outputs_by_token(row_groups: DeviceRowGroups, outputs: list[mx.array], dtype: mx.Dtype) -> mx.array:
    """Maps each group's (rows, heads, queries, head_dim) to (tokens, heads, head_dim), in `dtype`."""
    slots = mx.concatenate([output.swapaxes(1, 2).flatten(0, 1) for output in outputs])
    indices = row_groups.get("indices")
    if not indices:
        return slots.astype(dtype)
    return _permute(slots, indices["token_slots"], indices["query_tokens"], indices["is_read"], dtype)


def _by_group(slots: mx.array, shapes: list[tuple[int, ...]]) -> list[mx.array]:
    pieces = split(slots, [rows * length for rows, length in shapes])
    return [mx.unflatten(piece, 0, shape).swapaxes(1, 2) for piece, shape in zip(pieces, shapes)]


def _permute(values: mx.array, indices: mx.array, inverse: mx.array, has_grad: mx.array, dtype: mx.Dtype) -> mx.array:
    """Returns `values[indices]` in `dtype`, where at most one copy of each value has a gradient.

    That is the copy at `inverse`, for the values where `has_grad` holds. So the backward pass is a gather too, and
    needs none of a scatter's atomic additions.
    """

    def gradient(source: mx.array, grad: mx.array, _output: mx.array) -> mx.array:
        return mx.where(has_grad, grad[inverse], 0).astype(source.dtype)

    lookup = mx.custom_function(lambda source: source[indices].astype(dtype))
    lookup.vjp(gradient)
    return lookup(values)
