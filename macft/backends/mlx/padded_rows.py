"""Moving between the flat list of distinct tokens and padded rows, in which a shared token stands several times."""

from dataclasses import dataclass

import mlx.core as mx


def gather(values: mx.array, indices: mx.array, dtype: mx.Dtype) -> mx.array:
    """Returns `values[indices]` in `dtype`. The backward pass sums a repeated index's gradients in float32."""
    if values.dtype == mx.float32:
        return values[indices].astype(dtype)

    def gradient(source: mx.array, grad: mx.array, _output: mx.array) -> mx.array:
        total = mx.zeros(source.shape, mx.float32).at[indices].add(grad.astype(mx.float32))
        return total.astype(source.dtype)

    lookup = mx.custom_function(lambda source: source[indices].astype(dtype))
    lookup.vjp(gradient)
    return lookup(values)


@dataclass(frozen=True)
class PaddedRows:
    """Maps a micro-batch's distinct tokens to the slots of its right-padded rows, and back."""

    slot_tokens: mx.array
    """(rows, length): the token in each slot."""
    token_slots: mx.array
    """(tokens,): a slot that holds each token."""

    def matches(self, x: mx.array) -> bool:
        """Says whether `x` is (rows, length, features), or (rows * length, features)."""
        leading_shape = tuple(x.shape[:-1])
        return leading_shape in (tuple(self.slot_tokens.shape), (self.slot_tokens.size,))

    def pad(self, x: mx.array) -> mx.array:
        """Maps (tokens, ...) to (rows, length, ...)."""
        return gather(x, self.slot_tokens, x.dtype)

    def unpad(self, x: mx.array) -> mx.array:
        """Maps (rows, length, features) to (tokens, features)."""
        return x.reshape(self.slot_tokens.size, -1)[self.token_slots]
