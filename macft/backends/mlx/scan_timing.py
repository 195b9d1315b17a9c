"""Timing the gated delta rule, whose fused call is not the faster way on every chip.

Before the M5, that call's backward pass goes token by token, with atomic additions.
"""

import time

import mlx.core as mx
import numpy as np

from macft.backends.devices import Device
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.device import on_device
from macft.backends.mlx.layers.recurrence import FUSED_HEAD_DIM, FUSED_HEADS, gated_delta_update
from macft.models.blocks import Recurrence

_TOKENS = 512
_REPEATS = 3


def may_be_fused(recurrence: Recurrence) -> bool:
    """Tells whether Metal has a fused call for a recurrence of these sizes."""
    has_heads = any(recurrence.heads == num_value_heads for _, num_value_heads in FUSED_HEADS)
    return has_heads and recurrence.key_size == recurrence.value_size == FUSED_HEAD_DIM


def gated_delta_seconds(device: Device) -> float:
    """Returns the time that a training step spends on one layer's recurrence, in the way that this device takes."""
    num_key_heads, num_value_heads = FUSED_HEADS[1]
    key_shape = (1, _TOKENS, num_key_heads, FUSED_HEAD_DIM)
    gate_shape = (1, _TOKENS, num_value_heads)
    value_shape = (*gate_shape, FUSED_HEAD_DIM)
    random = np.random.default_rng(0)

    def update(q: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array) -> mx.array:
        per_head = mx.full(num_value_heads, -1.0)
        output, _ = gated_delta_update(device, q, k, v, a, b, A_log=per_head, dt_bias=per_head)
        return output

    with on_device(device):
        # The tape runs a block forward, and then forward again and backward.
        forward = mx.compile(update)
        backward = mx.compile(lambda grad, *inputs: mx.vjp(update, inputs, [grad])[1])
        dtype = getattr(mx, device.activation_dtype)
        shapes = (value_shape, key_shape, key_shape, value_shape, gate_shape, gate_shape)
        values = [random.standard_normal(shape, np.float32) * FUSED_HEAD_DIM**-0.5 for shape in shapes]
        grad, *inputs = (upload(array, dtype) for array in values)

        seconds = []
        for _ in range(1 + _REPEATS):
            started = time.perf_counter()
            mx.eval(forward(*inputs), backward(grad, *inputs))
            seconds.append(time.perf_counter() - started)
    return float(np.median(seconds[1:]))  # The first pass compiles.
