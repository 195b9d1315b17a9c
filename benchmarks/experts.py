"""Counts the launches for a layer of experts, forward and backward, grouped and one expert at a time.

python -m benchmarks.experts

The counts need no GPU. With one, it also times both ways on layers as large as two real models'.
"""

import time
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.launch_counts import counting_launches
from benchmarks.markdown import table_header, table_row
from macft.backends.devices import Device
from macft.backends.self_check.cases import RandomInputs
from macft.backends.torch.blocks import frozen_tensors
from macft.backends.torch.device import probe
from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.layers.experts import LoraExpertLinear, LoraExperts

_RANK = 16
_COUNTED_TOKENS = 1024  # Enough for every expert to get some.
_TIMED_TOKENS = (16, 512, 4096)
_TIMED_REPEATS = 5


class Layer(NamedTuple):
    """The shape of a layer of gated experts."""

    num_experts: int
    top_k: int = 2
    hidden_size: int = 64
    intermediate_size: int = 64
    mode: str | None = "affine"
    """How it is quantized, or None if it is dense."""
    has_lora: bool = True


_TIMED_LAYERS = {"Qwen3-30B-A3B": Layer(128, 8, 2048, 768), "gpt-oss-20b": Layer(32, 4, 2880, 2880, "mxfp4")}


def random_experts(layer: Layer, device: Device, is_grouped: bool) -> LoraExperts:
    context = ForwardContext(dropout=0.0)
    original = SimpleNamespace(down_proj=range(layer.num_experts), has_gate=True, _apply_gate=_swiglu)
    experts = LoraExperts(original, context)
    up_shape = (layer.intermediate_size, layer.hidden_size)
    for name, shape in {"gate_proj": up_shape, "up_proj": up_shape, "down_proj": up_shape[::-1]}.items():
        projection = LoraExpertLinear(context, getattr(torch, device.dtype), is_grouped)
        _fill(projection, layer, shape, device)
        experts.add_module(name, projection)
    return experts


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


def _fill(projection: LoraExpertLinear, layer: Layer, shape: tuple[int, int], device: Device) -> None:
    inputs = RandomInputs(device.dtype)
    if layer.mode:
        bits = 8 if layer.mode.endswith("fp8") else 4
        matrix = inputs.quantized(*shape, bits, layer.mode)
        projection.set_quantization(bits, layer.mode, has_kernel=True)
    else:
        matrix = inputs.normal(*shape, std=0.02)
    for name, tensor in frozen_tensors("weight", matrix, device).items():
        setattr(projection, name, tensor.to(device.name).repeat(layer.num_experts, 1, 1))
    if layer.has_lora:
        out_features, in_features = shape
        projection.lora_a = nn.Parameter(torch.zeros(layer.num_experts, _RANK, in_features, device=device.name))
        projection.lora_b = nn.Parameter(torch.zeros(layer.num_experts, out_features, _RANK, device=device.name))
        projection.scale = 2.0


def random_routing(layer: Layer, tokens: int, device: Device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns hidden states, and each token's experts and their weights."""
    generator = torch.Generator().manual_seed(0)
    weights, indices = torch.rand(tokens, layer.num_experts, generator=generator).topk(layer.top_k)
    hidden = torch.randn(tokens, layer.hidden_size, generator=generator)
    dtype = getattr(torch, device.dtype)
    hidden, weights = (tensor.to(device.name, dtype).requires_grad_() for tensor in (hidden, weights))
    return hidden, indices.to(device.name), weights


def forward_and_backward(experts: LoraExperts, hidden: Tensor, indices: Tensor, weights: Tensor) -> None:
    experts(hidden, indices, weights).backward(hidden.detach())


def count_launches(layer: Layer, is_grouped: bool, device_name: str = "cpu") -> int:
    device = Device("torch", device_name, "float32", budget=0, description=device_name)
    experts = random_experts(layer, device, is_grouped)
    routing = random_routing(layer, _COUNTED_TOKENS, device)
    with counting_launches() as launches:
        forward_and_backward(experts, *routing)
    return launches.total()


def _milliseconds(layer: Layer, tokens: int, device: Device, is_grouped: bool) -> str:
    experts = random_experts(layer, device, is_grouped)
    step = partial(forward_and_backward, experts, *random_routing(layer, tokens, device))
    seconds = []
    for _ in range(1 + _TIMED_REPEATS):
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return f"{1000 * np.median(seconds[1:]):.1f}"  # The first one compiles.


def main() -> None:
    print(table_header("Experts, at 4 bits", "LoRA on them", "Launches, grouped", "One expert at a time"))
    for has_lora in (False, True):
        for num_experts in (4, 32, 128):
            layer = Layer(num_experts, has_lora=has_lora)
            counts = [f"{count_launches(layer, is_grouped):,}" for is_grouped in (True, False)]
            print(table_row(num_experts, "Yes" if has_lora else "No", *counts))

    device = probe("cuda")
    if not isinstance(device, Device):
        print(f"\nTimes are not measured, since {device}.")
        return
    print(f"\n{device.description}, {device.dtype}, with LoRA on the experts\n")
    print(table_header("A layer of", "Tokens", "ms, grouped", "One expert at a time"))
    with torch.cuda.device(device.name):
        for name, layer in _TIMED_LAYERS.items():
            for tokens in _TIMED_TOKENS:
                times = [_milliseconds(layer, tokens, device, is_grouped) for is_grouped in (True, False)]
                print(table_row(name, f"{tokens:,}", *times))


if __name__ == "__main__":
    main()
