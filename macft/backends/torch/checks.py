"""Running the self-check's cases through the code that training runs.

This module implements `self_check.operations.Operations`.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from macft.adapters.adapter import Tensors
from macft.backends.decoding.kv_cache import DecodeBatch
from macft.backends.devices import Device, FastPath
from macft.backends.self_check.cases import (
    Arrays,
    AttentionCase,
    LossCase,
    MatmulCase,
    OptimizerCase,
    RandomInputs,
    decode_in_parts,
)
from macft.backends.self_check.expert_cases import ExpertsCase, experts_cases
from macft.backends.torch import losses
from macft.backends.torch.arrays import ARRAY_OPS, from_host, to_host
from macft.backends.torch.blocks import frozen_tensors
from macft.backends.torch.device import on_device
from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.layers.attention import AttentionSettings, upload_layout, without_cudnn
from macft.backends.torch.layers.decoding import DecodingLayout
from macft.backends.torch.layers.experts import LoraExpertLinear, Routing
from macft.backends.torch.layers.lora import LoraLinear
from macft.backends.torch.optimizer import TorchAdamW
from macft.data.batching.layouts import Layout, as_row_groups, as_varlen
from macft.data.batching.objectives import LogitScaling
from macft.models.weights.quantization import Quantized

_LOSS_CHUNK = 16
_SIZES_PER_DOUBLING = 2


def forget_compiled() -> None:
    """Resets the compiler, which having seen the small block's sizes would treat the real block's as dynamic."""
    torch.compiler.reset()


def quantized_matmul(device: Device, case: MatmulCase, fast: bool) -> Arrays:
    """Returns a quantized LoRA layer's output, and its gradients w.r.t. the input, A and B."""
    with on_device(torch.device(device.name)), torch.enable_grad():
        linear = LoraLinear(ForwardContext(dropout=0.0), getattr(torch, device.dtype))
        for name, tensor in frozen_tensors("weight", case.weight, device).items():
            setattr(linear, name, tensor.to(device.name))
        linear.set_quantization(case.weight.bits, case.weight.mode, has_kernel=fast)
        linear.lora_a = nn.Parameter(_upload(device, case.a, "float32"))
        linear.lora_b = nn.Parameter(_upload(device, case.b, "float32"))
        linear.scale = case.scale

        x = _upload(device, case.x).requires_grad_()
        y = linear(x)
        grads = torch.autograd.grad(y, [x, linear.lora_a, linear.lora_b], _upload(device, case.grad))
        return [to_host(tensor) for tensor in (y, *grads)]


def grouped_experts(device: Device, inputs: RandomInputs) -> tuple[Arrays, Arrays]:
    """Returns the grouped product's results for every case, and NumPy's."""
    actual = []
    expected = []
    for case in experts_cases(inputs):
        actual += experts(device, case)
        expected += case.expected()
    return actual, expected


def experts(device: Device, case: ExpertsCase) -> Arrays:
    """Returns the output of a projection of experts, and its gradients w.r.t. the input and the trained tensors."""

    def joined(name: str, join: Callable[[list[np.ndarray]], np.ndarray], dtype: str | None = None) -> Tensor:
        return _upload(device, join([getattr(expert, name) for expert in case.experts]), dtype)

    with on_device(torch.device(device.name)), torch.enable_grad():
        is_grouped = device.uses(FastPath.GROUPED_EXPERTS)
        projection = LoraExpertLinear(ForwardContext(dropout=0.0), getattr(torch, device.dtype), is_grouped)
        weight = case.weight
        for name, tensor in frozen_tensors("weight", weight, device).items():
            setattr(projection, name, tensor.to(device.name))
        if isinstance(weight, Quantized):
            projection.set_quantization(weight.bits, weight.mode, has_kernel=False)
        if case.form == "trained":
            trained = [projection.weight.requires_grad_()]
        else:
            projection.lora_a = nn.Parameter(joined("a", np.stack, "float32"))
            projection.lora_b = nn.Parameter(joined("b", np.stack, "float32"))
            projection.scale = case.experts[0].scale
            trained = [projection.lora_a, projection.lora_b]

        row_counts = [len(expert.x) for expert in case.experts]
        expert_of_each_row = np.repeat(np.arange(len(row_counts)), row_counts)
        routing = Routing(from_host(expert_of_each_row).to(device.name), len(row_counts))
        x = joined("x", np.concatenate).requires_grad_()
        y = projection(x, routing)
        grads = torch.autograd.grad(y, [x, *trained], joined("grad", np.concatenate))
        return [to_host(tensor) for tensor in (y, *grads)]


def attention(device: Device, case: AttentionCase, varlen: bool) -> Arrays:
    """Returns attention's output, and its gradients w.r.t. q, k and v."""
    host_layout: Layout
    if varlen:
        host_layout = as_varlen(case.prefix_tree, len(case.q), _SIZES_PER_DOUBLING)
    else:
        host_layout = as_row_groups(case.prefix_tree, len(case.q), case.causal)
    with on_device(torch.device(device.name)), torch.enable_grad():
        layout = upload_layout(host_layout, torch.device(device.name))
        q, k, v = (_upload(device, values).requires_grad_() for values in (case.q, case.k, case.v))
        output = layout.attend(q, k, v, _settings(device, case), case.scale)
        grads = torch.autograd.grad(output, [q, k, v], _upload(device, case.grad))
        return [to_host(tensor) for tensor in (output, *grads)]


def decoding(device: Device, case: AttentionCase) -> np.ndarray:
    """Returns attention's output when the case's tokens are decoded in parts through KV caches."""

    def decode_step(decoding: DecodeBatch, positions: np.ndarray) -> np.ndarray:
        q, k, v = (_upload(device, values[positions]) for values in (case.q, case.k, case.v))
        layout = DecodingLayout(decoding, from_host(positions).to(device.name))
        return to_host(layout.attend(q, k, v, _settings(device, case), case.scale))

    with on_device(torch.device(device.name)), without_cudnn():
        return decode_in_parts(len(case.q), ARRAY_OPS, decode_step)


def loss(device: Device, case: LossCase) -> Arrays:
    """Returns the targets' log-probabilities, (positions, 1), and their gradients w.r.t. the hidden states."""
    with on_device(torch.device(device.name)):
        scaling = LogitScaling(1.0, case.cap)
        head = losses.HeadTensors(_upload(device, case.head, device.dtype))
        hidden = _upload(device, case.hidden)
        targets = from_host(case.targets).to(device.name)
        score_targets = losses.fused_score_targets if device.uses(FastPath.TRITON_LOSS) else losses.score_targets
        scores = score_targets(scaling, head, hidden, targets, _LOSS_CHUNK, with_grads=True)
        assert scores.hidden_grads is not None
        return [to_host(scores.log_probs[:, None]), to_host(scores.hidden_grads)]


def adamw(device: Device, case: OptimizerCase) -> tuple[Tensors, float]:
    """Returns the weights after the case's steps, and the last gradient's norm."""
    with on_device(torch.device(device.name)):
        return case.run(TorchAdamW(case.layout, case.weights, device))


def _settings(device: Device, case: AttentionCase) -> AttentionSettings:
    return AttentionSettings(case.window, case.cap, case.causal, device.uses(FastPath.FUSED_ATTENTION))


def _upload(device: Device, values: np.ndarray, dtype: str | None = None) -> Tensor:
    return from_host(values).to(device.name, getattr(torch, dtype or device.activation_dtype), copy=True)
