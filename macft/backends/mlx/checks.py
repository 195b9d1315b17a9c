"""The self-check's cases, through the code that training runs. On a CPU too, attention is routed as on a Mac."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import A, B
from macft.backends.decoding.caches import Decoding
from macft.backends.devices import Device, FastPath
from macft.backends.mlx import losses
from macft.backends.mlx.arrays import ARRAY_OPS, to_host, upload
from macft.backends.mlx.call import Binding, Call
from macft.backends.mlx.device import on_device
from macft.backends.mlx.kernels.quantized_matmul import frozen_arrays
from macft.backends.mlx.layers import recurrence
from macft.backends.mlx.layers.attention import Attend, upload_layout
from macft.backends.mlx.layers.lora import AdaptedLinear
from macft.backends.self_check.cases import Arrays, Attention, Draw, Loss, Product, decoded
from macft.data.batching.layouts import as_row_groups
from macft.data.batching.objectives import LogitScaling
from macft.models import blocks
from macft.models.families.family import Family


def forget_compiled() -> None:
    """Nothing is left to forget: compiled functions go with their model."""


def product(device: Device, case: Product, fast: bool) -> Arrays:
    call = Call(_as_metal(device, without=None if fast else FastPath.QUANTIZED_MATMUL))
    layer = AdaptedLinear("", call)

    def linear(x: mx.array, a: mx.array, b: mx.array) -> mx.array:
        call.binding = Binding(trained={f".{A}": a, f".{B}": b}, scales={"": case.scale})
        return layer(x)

    with on_device(device):
        arrays, layer.packing = frozen_arrays("weight", case.weight, device)
        dict.update(layer, arrays)
        y, grads = mx.vjp(
            linear, [_upload(device, case.x), upload(case.a), upload(case.b)], [_upload(device, case.grad)]
        )
        return [to_host(values) for values in (*y, *grads)]


def attention(device: Device, case: Attention, varlen: bool) -> Arrays:
    with on_device(device):
        context = upload_layout(as_row_groups(case.packed, len(case.q), case.causal))
        attend = _attend(device, case, context, forward_only=False)
        q, k, v, grad = (_upload(device, values) for values in (case.q, case.k, case.v, case.grad))
        output, grads = mx.vjp(attend, [q, k, v], [grad])
        if device.activation_dtype != "float32":  # With no gradient, half precision goes to other kernels.
            output = [_attend(device, case, context, forward_only=True)(q, k, v)]
        return [to_host(values) for values in (*output, *grads)]


def decoding(device: Device, case: Attention) -> np.ndarray:
    def attend(decoding: Decoding, places: np.ndarray) -> np.ndarray:
        given = (_upload(device, values[places]) for values in (case.q, case.k, case.v))
        return to_host(_attend(device, case, {"decoding": decoding, "masks": {}}, forward_only=True)(*given))

    with on_device(device):
        return decoded(len(case.q), ARRAY_OPS, attend)


def gated_delta(device: Device, draw: Draw) -> tuple[Arrays, Arrays]:
    """Metal's fused call, and the chunks in float32 on the CPU."""
    (num_key_value_heads, heads), size, length = recurrence.FUSED_HEADS[1], recurrence.FUSED_HEAD_SIZE, 21
    given = [draw.normal(1, length, num_key_value_heads, size, spread=size**-0.5) for _ in "qk"]
    given += [draw.normal(1, length, heads, size), draw.normal(1, length, heads), draw.normal(1, length, heads)]
    grad = draw.normal(1, length, heads, size)

    def results(device: Device, routed_as: Device) -> Arrays:
        def update(*arrays: Any) -> mx.array:
            return recurrence.gated_delta_update(routed_as, *arrays, *[mx.full(heads, -1.0)] * 2)[0]

        with on_device(device):
            y, grads = mx.vjp(update, [_upload(device, values) for values in given], [_upload(device, grad)])
            return [to_host(values[0]) for values in (*y, *grads)]

    plain = Device("mlx", "cpu", "float32", device.budget, "the CPU", failed=frozenset(FastPath))
    return results(device, _as_metal(device)), results(plain, plain)


def loss(device: Device, case: Loss) -> Arrays:
    with on_device(device):
        scaling = LogitScaling(1.0, case.cap)
        head, hidden = {"weight": _upload(device, case.head, device.dtype)}, _upload(device, case.hidden)
        found, grads, _ = losses.chunk_log_probabilities(
            losses.HeadForm(scaling), True, head, hidden, upload(case.targets)
        )
        return [to_host(found[:, None]), to_host(grads)]


def _attend(device: Device, case: Attention, context: dict[str, Any], *, forward_only: bool) -> Callable[..., mx.array]:
    shape: Any = SimpleNamespace(attention_cap=case.cap, family=Family(is_encoder=not case.causal))
    settings = blocks.Attention(case.q.shape[1], case.k.shape[1], case.head_dim, case.window)
    attend = Attend(
        shape, settings, Call(_as_metal(device), binding=Binding(context=context, forward_only=forward_only))
    )
    return lambda q, k, v: attend(q[:, :, None], k[:, :, None], v[:, :, None], None, case.scale, None)[:, :, 0]


def _as_metal(device: Device, without: FastPath | None = None) -> Device:
    return replace(device, name="gpu", failed=device.failed | ({without} if without else set()))


def _upload(device: Device, values: np.ndarray, dtype: str | None = None) -> mx.array:
    return upload(values, getattr(mx, dtype or device.activation_dtype))
