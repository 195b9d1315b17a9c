"""The layers that the towers are built from, as functions of weights that are looked up by transformers' names."""

from dataclasses import dataclass, field

import mlx.core as mx

from macft.adapters.adapter import MAGNITUDE, A, B
from macft.backends.mlx.arrays import Arrays
from macft.backends.mlx.kernels.sdpa import sdpa
from macft.backends.tower import QUERIES_IN_A_SLICE


@dataclass(frozen=True)
class Layers:
    """Applies a tower's layers to `x`, which is (patches, features) unless a method says otherwise."""

    weights: Arrays
    fuses_attention: bool
    trained: Arrays = field(default_factory=dict)
    """LoRA's and DoRA's tensors, in float32."""
    lora_scales: dict[str, float] = field(default_factory=dict)
    dora_norms: Arrays = field(default_factory=dict)
    """By module, the row norms of its matrix with its update. They have no gradient, as in the paper."""
    forward_only: bool = True

    def linear(self, name: str, x: mx.array) -> mx.array:
        """Applies a linear layer, or a convolution to patches that have been flattened."""
        weight = self.weights[f"{name}.weight"].flatten(1)
        bias = self.weights.get(f"{name}.bias")
        if name in self.lora_scales:
            y = self._with_update(name, x, x @ weight.T)
            return y if bias is None else y + bias
        if bias is None:
            return x @ weight.T
        return mx.addmm(bias, x, weight.T)

    def _with_update(self, name: str, x: mx.array, frozen_output: mx.array) -> mx.array:
        # The update is a matmul of its own: added to a half-precision weight, rounding would erase or inflate it.
        low_rank = x @ self.trained[f"{name}.{A}"].astype(x.dtype).T * self.lora_scales[name]
        y = frozen_output + low_rank @ self.trained[f"{name}.{B}"].astype(x.dtype).T
        if name not in self.dora_norms:
            return y
        return y + y * (self.trained[f"{name}.{MAGNITUDE}"] / self.dora_norms[name] - 1).astype(y.dtype)

    def layer_norm(self, name: str, x: mx.array, eps: float) -> mx.array:
        return mx.fast.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], eps)

    def rms_norm(self, name: str, x: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, self.weights[f"{name}.weight"], eps)

    def attention(self, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
        """Has every patch attend to every other, and returns (patches, heads * head_dim).

        q: (patches, heads, head_dim).
        k, v: (patches, key_value_heads, head_dim).
        """
        q, k, v = (values.swapaxes(0, 1) for values in (q, k, v))
        if self.fuses_attention:
            output = sdpa(q[None], k[None], v[None], scale, None, forward_only=self.forward_only)[0]
        else:
            output = self._plain_attention(q, k, v, scale)
        return output.swapaxes(0, 1).flatten(1)

    def _plain_attention(self, q: mx.array, k: mx.array, v: mx.array, scale: float) -> mx.array:
        """Takes and returns (heads, patches, head_dim). The scores are float32, so that large ones stay distinct."""
        num_heads, num_patches, _ = q.shape
        dtype = q.dtype
        q = q.astype(mx.float32) * scale
        k, v = (mx.contiguous(mx.repeat(values, num_heads // len(values), 0).astype(mx.float32)) for values in (k, v))
        if not self.forward_only:
            return _attend(q, k, v).astype(dtype)
        outputs = []
        for start in range(0, num_patches, QUERIES_IN_A_SLICE):
            outputs.append(_attend(q[:, start : start + QUERIES_IN_A_SLICE], k, v))
            mx.eval(outputs[-1])  # In one graph, all the slices' scores would be held at once.
        return mx.concatenate(outputs, axis=1).astype(dtype)


def _attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return mx.softmax(q @ k.swapaxes(1, 2), axis=-1) @ v


def rotate(x: mx.array, angles: mx.array) -> mx.array:
    """Applies rope in float32. It pairs the two halves of the last axis, to each of which `angles` broadcasts."""
    first, second = mx.split(x.astype(mx.float32), 2, axis=-1)
    cos = mx.cos(angles)
    sin = mx.sin(angles)
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
