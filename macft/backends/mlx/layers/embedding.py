"""The token embedding, and the rotary position embedding."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.backends.mlx.forward_context import ForwardContext, Rotations
from macft.models.rope import Rope


class BatchEmbedding(nn.Module):
    """Takes the place of `nn.Embedding`. Its `weight` is set, for each micro-batch, to only the rows that it uses."""

    def __call__(self, tokens: mx.array) -> mx.array:
        """Maps indices into those rows, of any shape, to (..., hidden_size)."""
        return self.weight[tokens]

    def as_linear(self, hidden: mx.array) -> mx.array:
        """Stands for a tied LM head. It does nothing, since macft applies the head itself."""
        return hidden


class RotaryEmbedding(nn.Module):
    """Applies RoPE with the frequencies that the host computed as transformers does."""

    def __init__(self, rope: Rope, traditional: bool, context: ForwardContext) -> None:
        super().__init__()
        self.magnitude = rope.magnitude
        self.traditional = traditional
        self.context = context
        self._frequencies_key = rope.frequencies.tobytes()
        # MLX's `freqs` are the frequencies' reciprocals. The underscore keeps them out of the module's parameters.
        self._periods = [_reciprocals(rope.frequencies)]
        if rope.long_frequencies is not None:
            self._periods.append(_reciprocals(rope.long_frequencies))

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        """Rotates `x`, (rows, heads, length, head_dim). `offset` is the first position, of all rows or of each."""
        rotary_dim = 2 * len(self._periods[0])
        mrope = self.context.block.batch.get("mrope")
        if mrope:
            return _rotate_halves(x, *mrope)

        def rotate(periods: mx.array) -> mx.array:
            return mx.fast.rope(
                x, rotary_dim, traditional=self.traditional, base=None, scale=1.0, offset=offset, freqs=periods
            )

        rotations = self.context.block.batch.get("rotations")
        if rotations is not None and isinstance(offset, mx.array) and x.shape[2:] == (1, rotary_dim):
            y = self._rotate_by_shared_angles(x, offset, rotations)
        else:
            y = rotate(self._periods[0])
        if len(self._periods) > 1:  # Longrope has other frequencies for a long sequence.
            is_long = self.context.block.batch["is_long"]
            y = mx.where(is_long[:, None, None, None], rotate(self._periods[1]), y)
        if self.magnitude != 1:
            is_rotated = mx.arange(x.shape[-1]) < rotary_dim
            y = y * mx.where(is_rotated, self.magnitude, 1).astype(x.dtype)
        return y

    def _rotate_by_shared_angles(self, x: mx.array, positions: mx.array, rotations: Rotations) -> mx.array:
        """Does what `mx.fast.rope` does for rows of one token. On a CPU, that would compute the angles in each call."""
        # A pair of features (a, b) lies along `pair_axis`, and becomes (a * cos - b * sin, b * cos + a * sin).
        pair_axis = -1 if self.traditional else -2
        key = (self._frequencies_key, self.traditional, x.dtype)
        if key not in rotations:
            angles = positions.astype(mx.float32).reshape(-1, 1, 1) * mx.reciprocal(self._periods[0])
            cos = mx.cos(angles).astype(x.dtype)
            sin = mx.sin(angles).astype(x.dtype)
            rotations[key] = (mx.stack([cos, cos], pair_axis), mx.stack([-sin, sin], pair_axis))
        cos, signed_sin = rotations[key]
        pairs = x.reshape(*x.shape[:2], *cos.shape[2:])
        swapped = pairs[..., ::-1] if self.traditional else pairs[..., ::-1, :]
        return (pairs * cos + swapped * signed_sin).reshape(x.shape)


def _rotate_halves(x: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    """Rotates the first features of `x` by angles that differ by token, which `mx.fast.rope` cannot take.

    x, and the result: (tokens, heads, 1, head_dim).
    cos, sin: (tokens, 1, 1, rotary_dim / 2).
    """
    num_pairs = cos.shape[-1]
    first, second, unrotated = mx.split(x, [num_pairs, 2 * num_pairs], axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return mx.concatenate([*(half.astype(x.dtype) for half in rotated), unrotated], axis=-1)


def _reciprocals(frequencies: np.ndarray) -> mx.array:
    with np.errstate(divide="ignore"):  # A feature that is not rotated has a frequency of zero.
        return mx.array((1 / frequencies).astype(np.float32))
