"""The self-check of a tower's attention on Metal, which has no mask and may have a head size that text models lack."""

from functools import cache

import mlx.core as mx
import numpy as np

from macft.backends.devices import Device
from macft.backends.mlx.arrays import to_host, upload
from macft.backends.mlx.device import on_device
from macft.backends.mlx.vision.layers import Layers
from macft.backends.self_check.cases import OPERATION_TOLERANCES, Arrays, RandomInputs, relative_error
from macft.backends.tower import fuses_attention
from macft.models.vision.shapes import TowerShapes
from macft.notices import notice

_PATCHES = 84  # It fills no whole number of the kernel's tiles.
_HEADS = 2


def may_fuse_attention(device: Device, shapes: TowerShapes) -> bool:
    """Tells whether the device has a fused kernel for this tower, and that agrees with plain attention."""
    return fuses_attention(device, shapes) and _fused_attention_passes(device, shapes.head_dim)


@cache
def _fused_attention_passes(device: Device, head_dim: int) -> bool:
    inputs = RandomInputs(device.activation_dtype)
    arrays = [inputs.normal(_PATCHES, _HEADS, head_dim) for _ in range(4)]
    expected = _attention_and_gradients(device, arrays, fuses=False)
    try:
        error = relative_error(_attention_and_gradients(device, arrays, fuses=True), expected)
    except (RuntimeError, ValueError):
        error = np.inf
    if error <= OPERATION_TOLERANCES[device.activation_dtype]:
        return True
    notice(f"Fused attention fails its self-check for this vision tower on {device.description}, so it is not used.")
    return False


def _attention_and_gradients(device: Device, arrays: Arrays, fuses: bool) -> Arrays:
    """Takes q, k, v and the output's gradient, each (patches, heads, head_dim)."""
    with on_device(device):
        q, k, v, grad = (upload(values, getattr(mx, device.activation_dtype)) for values in arrays)
        scale = q.shape[-1] ** -0.5
        output = Layers({}, fuses).attention(q, k, v, scale)
        layers = Layers({}, fuses, forward_only=False)
        _, grads = mx.vjp(lambda q, k, v: layers.attention(q, k, v, scale), [q, k, v], [grad.flatten(1)])
        return [to_host(values.flatten(1)) for values in (output, *grads)]
