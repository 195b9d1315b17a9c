"""Timing a layer's experts, whose grouped product is not the faster way on every card.

Before Ampere, Triton has no tensor cores, which cuBLAS uses when the experts take turns.
"""

import math
import time

import numpy as np
import torch
from torch import Tensor, nn

from macft.backends.backend import TimedExperts
from macft.backends.devices import Device, FastPath
from macft.backends.torch.device import on_device
from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.layers.experts import LoraExpertLinear, Routing
from macft.models.weights.quantization import GROUP_SIZE, WORD_BITS

# Either way, the time is proportional to the number of experts, so only as many are timed as have this many weights.
_MAX_WEIGHTS = 1 << 27
_REPEATS = 3
_WEIGHT_STD = 0.02


def experts_seconds(layer: TimedExperts, device: Device) -> float:
    """Returns the time of the layer's projections, forward and backward, in the way that this device takes."""
    with on_device(torch.device(device.name)), torch.enable_grad():
        seconds = {shape: _projection_seconds(layer, shape, device) for shape in set(layer.shapes)}
        torch.cuda.empty_cache()
    return sum(seconds[shape] for shape in layer.shapes)


def _projection_seconds(layer: TimedExperts, shape: tuple[int, ...], device: Device) -> float:
    """`shape` is (experts, out_features, in_features)."""
    num_experts, out_features, in_features = shape
    num_timed = min(num_experts, math.ceil(_MAX_WEIGHTS / (out_features * in_features)))
    num_rows = math.ceil(layer.routed_tokens * num_timed / num_experts)

    # A generator of its own leaves torch's global one as it was.
    generator = torch.Generator(device.name).manual_seed(0)
    projection = _random_projection(layer, (num_timed, out_features, in_features), device, generator)
    experts, _ = torch.randint(num_timed, (num_rows,), generator=generator, device=device.name).sort()
    x = _normal((num_rows, in_features), device.activation_dtype, generator).requires_grad_()
    grad_y = _normal((num_rows, out_features), device.activation_dtype, generator)

    seconds = []
    for _ in range(1 + _REPEATS):
        started = time.perf_counter()
        y = projection(x, Routing(experts, num_timed))
        grad_x, *_ = torch.autograd.grad(y, [x, *projection.parameters()], grad_y)
        grad_x[0, 0].item()  # It waits for the device.
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds[1:])) * num_experts / num_timed  # The first pass compiles.


def _random_projection(
    layer: TimedExperts, shape: tuple[int, int, int], device: Device, generator: torch.Generator
) -> LoraExpertLinear:
    num_experts, out_features, in_features = shape
    is_grouped = device.uses(FastPath.GROUPED_EXPERTS)
    projection = LoraExpertLinear(ForwardContext(dropout=0.0), getattr(torch, device.dtype), is_grouped)
    if layer.bits and in_features % GROUP_SIZE == 0:
        # The affine format stands for all, since they take about as long to dequantize.
        words_shape = (num_experts, out_features, in_features * layer.bits // WORD_BITS)
        groups_shape = (num_experts, out_features, in_features // GROUP_SIZE)
        projection.weight = torch.empty(words_shape, dtype=torch.int32, device=device.name).random_(generator=generator)
        projection.scales = _normal(groups_shape, device.dtype, generator)
        projection.biases = _normal(groups_shape, device.dtype, generator)
        projection.set_quantization(layer.bits, "affine", device.uses(FastPath.TRITON))
    else:
        projection.weight = _normal(shape, device.dtype, generator)
    if layer.lora_rank:
        projection.lora_a = nn.Parameter(_normal((num_experts, layer.lora_rank, in_features), "float32", generator))
        projection.lora_b = nn.Parameter(_normal((num_experts, out_features, layer.lora_rank), "float32", generator))
        projection.scale = 1.0
    return projection


def _normal(shape: tuple[int, ...], dtype: str, generator: torch.Generator) -> Tensor:
    values = torch.empty(shape, dtype=getattr(torch, dtype), device=generator.device)
    return values.normal_(std=_WEIGHT_STD, generator=generator)
