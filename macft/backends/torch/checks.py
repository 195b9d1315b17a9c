"""The self-check's cases, through the code that training runs."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from macft.backends.decoding.caches import Decoding
from macft.backends.devices import Device, FastPath
from macft.backends.self_check.cases import Arrays, Attention, Loss, Product, decoded
from macft.backends.torch import losses
from macft.backends.torch.arrays import from_host
from macft.backends.torch.device import own_state
from macft.backends.torch.layers.attention import AttentionSettings, upload_layout
from macft.backends.torch.layers.decoding import ARRAY_OPS, AfterCaches
from macft.backends.torch.layers.lora import AdaptedLinear
from macft.backends.torch.layers.rows import Call
from macft.backends.torch.library import frozen_tensors
from macft.data.batching.layouts import as_row_groups, as_varlen
from macft.data.batching.objectives import LogitScaling


def on_device(device: Device) -> AbstractContextManager[None]:
    return own_state(torch.device(device.name))


def forget_compiled() -> None:
    """Having seen the small block's sizes, the compiler would treat the real block's as variable."""
    torch.compiler.reset()


def product(device: Device, case: Product, fast: bool) -> Arrays:
    with on_device(device), torch.enable_grad():
        linear = AdaptedLinear(Call(0.0), getattr(torch, device.dtype))
        for name, tensor in frozen_tensors("weight", case.weight, device).items():
            setattr(linear, name, tensor.to(device.name))
        linear.pack_as(case.weight.bits, case.weight.mode, fast)
        a, b = (nn.Parameter(_upload(device, values, "float32")) for values in (case.a, case.b))
        linear.a, linear.b, linear.scale = a, b, case.scale
        x = _upload(device, case.x).requires_grad_()
        y = linear(x)
        return _to_host(y, *torch.autograd.grad(y, [x, a, b], _upload(device, case.grad)))


def attention(device: Device, case: Attention, varlen: bool) -> Arrays:
    layout = as_varlen(case.packed, len(case.q), 2) if varlen else as_row_groups(case.packed, len(case.q), case.causal)
    with on_device(device), torch.enable_grad():
        q, k, v = given = [_upload(device, values).requires_grad_() for values in (case.q, case.k, case.v)]
        output = upload_layout(layout, torch.device(device.name)).attend(q, k, v, _settings(device, case), case.scale)
        return _to_host(output, *torch.autograd.grad(output, given, _upload(device, case.grad)))


def decoding(device: Device, case: Attention) -> np.ndarray:
    def attend(decoding: Decoding, places: np.ndarray) -> np.ndarray:
        q, k, v = (_upload(device, values[places]) for values in (case.q, case.k, case.v))
        after = AfterCaches(decoding, from_host(places).to(device.name))
        return _to_host(after.attend(q, k, v, _settings(device, case), case.scale))[0]

    with on_device(device):
        return decoded(len(case.q), ARRAY_OPS, attend)


def loss(device: Device, case: Loss) -> Arrays:
    with on_device(device):
        scaling = LogitScaling(1.0, case.cap)
        head = _upload(device, case.head, device.dtype), None
        hidden, targets = _upload(device, case.hidden), from_host(case.targets).to(device.name)
        found, grads, _ = losses.target_log_probabilities(scaling, head, hidden, targets, 16, with_grads=True)
        assert grads is not None
        return _to_host(found[:, None], grads)


def _settings(device: Device, case: Attention) -> AttentionSettings:
    return AttentionSettings(case.window, case.cap, case.causal, device.uses(FastPath.FUSED_ATTENTION))


def _upload(device: Device, values: np.ndarray, dtype: str | None = None) -> Tensor:
    return from_host(values).to(device.name, getattr(torch, dtype or device.activation_dtype), copy=True)


def _to_host(*tensors: Tensor) -> Arrays:
    return [tensor.detach().float().cpu().numpy() for tensor in tensors]
