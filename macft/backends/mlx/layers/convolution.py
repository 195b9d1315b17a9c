"""The short depthwise convolution of hybrid and state-space models, with a backward pass that is fast on Metal.

Metal has a kernel for a depthwise convolution that neither pads nor flips its filter. MLX's own gradient does both, and
so takes the general kernel, with a matmul for each channel.
"""

import mlx.core as mx
import mlx.nn as nn


def is_plain_depthwise(module: nn.Module) -> bool:
    """Tells whether this is a convolution that `depthwise_conv1d` can compute."""
    if module.__class__ is not nn.Conv1d:
        return False
    channels, _, inputs_per_group = module.weight.shape
    is_depthwise = module.groups == channels and inputs_per_group == 1
    return is_depthwise and (module.stride, module.padding, module.dilation) == (1, 0, 1)


def call_depthwise(self: nn.Conv1d, x: mx.array) -> mx.array:
    """Replaces `__call__` in such a convolution."""
    y = depthwise_conv1d(x, self.weight)
    if "bias" in self:
        y = y + self.bias
    return y


@mx.custom_function
def depthwise_conv1d(x: mx.array, weight: mx.array) -> mx.array:
    """Maps `x`, (rows, length, channels), to (rows, length - taps + 1, channels). `weight` is (channels, taps, 1)."""
    return mx.conv1d(x, weight, groups=len(weight))


@depthwise_conv1d.vjp
def _depthwise_conv1d_vjp(
    primals: tuple[mx.array, mx.array], grad: mx.array, _output: mx.array
) -> tuple[mx.array, mx.array]:
    x, weight = primals
    channels, taps, _ = weight.shape
    padded_grad = mx.pad(grad, [(0, 0), (taps - 1, taps - 1), (0, 0)])
    x_grad = mx.conv1d(padded_grad, weight[:, ::-1], groups=channels)

    # Only full fine-tuning reads this gradient. Otherwise it is never computed.
    length = grad.shape[1]
    grad = grad.astype(mx.float32)
    tap_grads = [(grad * x[:, tap : tap + length]).sum(axis=(0, 1)) for tap in range(taps)]
    weight_grad = mx.stack(tap_grads, axis=1)[:, :, None]
    return x_grad.astype(x.dtype), weight_grad.astype(weight.dtype)
