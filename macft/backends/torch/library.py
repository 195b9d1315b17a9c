"""transformers' model with no weights, and putting a checkpoint's into it."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM

from macft.adapters.adapter import dropout_keys
from macft.backends.devices import Device, FastPath
from macft.backends.model_runner import LoadSpec
from macft.backends.refusals import library_errors, refusal, report_unused
from macft.backends.torch.arrays import from_host, upload_together
from macft.backends.torch.layers import attention
from macft.backends.torch.layers.lora import MATRIX_PARTS, PARTS, Adapted, AdaptedExperts, AdaptedLinear, ExpertLinear
from macft.backends.torch.layers.rows import Call
from macft.errors import MacftError
from macft.models.blocks import FLOAT32_TENSORS, Block
from macft.models.weights.quantization import Quantized, Weight, as_float32


def build(load_spec: LoadSpec) -> tuple[Any, Any]:
    """The text model and, for a family that is not verified, the language model around it."""
    architecture = load_spec.weights.architecture
    family, config = architecture.family, copy.deepcopy(architecture.config)
    if load_spec.weights.is_mlx and not family.verified:
        raise refusal(architecture, "torch", "its weights are mlx-lm's, which may have changed their values")
    if limit := getattr(config, "time_step_limit", None):  # float16 holds infinity, but not what stands for it in JSON.
        config.time_step_limit = limit[0], math.inf if limit[1] > 1e38 else limit[1]
    is_plain = architecture.attention_cap or not load_spec.device.uses(FastPath.FUSED_ATTENTION)
    with library_errors(architecture, "torch", "building it"):
        with torch.device("meta"):
            whole = (AutoModel if family.verified else AutoModelForCausalLM).from_config(
                config, dtype=torch.float32, attn_implementation="eager" if is_plain or family.flat else None
            )
        # As in from_pretrained: buffers that no checkpoint holds, such as rope's, are computed by the initializer.
        for module in whole.modules():
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = torch.empty_like(buffer, device="cpu")
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            whole.initialize_weights()
        backbone = whole if family.verified else whole.base_model
    for module in whole.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = buffer.to(load_spec.device.name)
    if family.flat:
        config._attn_implementation = attention.NAME
    if family.is_encoder and hasattr(backbone, "pooler"):
        backbone.pooler = None
    whole.eval().requires_grad_(False)
    return backbone, None if family.verified else whole


def adapt(module: nn.Module, block: Block, load_spec: LoadSpec, call: Call) -> None:
    """Puts macft's linear layers and experts into a block."""
    architecture, dtype = load_spec.weights.architecture, getattr(torch, load_spec.device.dtype)
    modules: dict[str, Any] = dict(module.named_modules())
    is_last = block is architecture.blocks[-1]
    for path in block.linears:
        kind = type(modules.get(path)).__name__
        if kind not in ("Linear", "Conv1D"):
            raise refusal(architecture, "torch", f"{path} is not a linear layer in transformers")
        shape = modules[path].weight.shape
        load_spec.weights.require_shape(f"{block.prefix}.{path}.weight", shape if kind == "Linear" else shape[::-1])
        module.set_submodule(path, linear := AdaptedLinear(call, dtype))
        linear.is_final = is_last and path in block.per_position
        if load_spec.dropout and (name := f"{block.prefix}.{path}") in load_spec.adapter.scales:
            linear.feature_keys = from_host(dropout_keys(name, block.linears[path][1])).to(load_spec.device.name)
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in block.experts):
        original: Any = modules.get(parent)
        if not hasattr(original, "has_gate") or getattr(original, "has_post_expert_norm", False):
            raise refusal(architecture, "torch", "its experts do not follow transformers' interface for them")
        module.set_submodule(parent, experts := AdaptedExperts(original, call))
        experts.is_final = is_last
        shape = original.down_proj.mT.shape if original.is_transposed else original.down_proj.shape
        for name in ("down_proj", "up_proj", "gate_proj")[: 2 + original.has_gate]:
            wanted = shape if name == "down_proj" else (shape[0], shape[2], shape[1])
            load_spec.weights.require_shape(f"{block.prefix}.{parent}.{name}.weight", wanted)
            experts.add_module(name, ExpertLinear(call, dtype))


def fill(
    module: nn.Module, prefix: str, weights: Iterable[tuple[str, Weight]], wanted: set[str], load_spec: LoadSpec
) -> None:
    """Gives the module these weights. `wanted` are the names of those that the library's own layers need."""
    modules, unused = dict(module.named_modules()), []
    on_host: dict[str, Tensor] = {}
    for name, weight in weights:
        path, _, part = name.rpartition(".")
        if isinstance(layer := modules.get(path), Adapted) and part in PARTS:
            on_host |= {
                f"{path}.{key}": tensor for key, tensor in frozen_tensors(part, weight, load_spec.device).items()
            }
            if isinstance(weight, Quantized):
                layer.pack_as(weight.bits, weight.mode, load_spec.device.uses(FastPath.TRITON))
        elif name in wanted:
            load_spec.weights.require_shape(f"{prefix}.{name}", getattr(modules[path], part).shape)
            dtype = "float32" if part in FLOAT32_TENSORS else load_spec.device.activation_dtype
            on_host[name] = from_host(as_float32(weight)).to(getattr(torch, dtype))
        else:
            unused.append(f"{prefix}.{name}")
    if missing := sorted(wanted - on_host.keys()):
        raise MacftError(f"{load_spec.weights.name} lacks the tensor {prefix}.{missing[0]}.")
    report_unused(load_spec.weights.architecture, "torch", unused)
    for name, tensor in upload_together(on_host, torch.device(load_spec.device.name)).items():
        path, _, part = name.rpartition(".")
        is_parameter = isinstance(getattr(modules[path], part), nn.Parameter)
        setattr(modules[path], part, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def lend(module: nn.Module, device: Device, matrices: dict[str, Weight], view: Callable[[np.ndarray], Tensor]) -> None:
    for path, weight in matrices.items():
        layer: Any = module.get_submodule(path)
        layer.is_streamed = True
        for name, values in weight.tensors("").items() if isinstance(weight, Quantized) else [(".weight", weight)]:
            setattr(layer, name[1:], view(values))
        if isinstance(weight, Quantized):
            layer.pack_as(weight.bits, weight.mode, device.uses(FastPath.TRITON))


def take_back(module: nn.Module) -> None:
    for layer in module.modules():
        for name in MATRIX_PARTS if isinstance(layer, Adapted) else ():
            setattr(layer, name, None)


def frozen_tensors(part: str, weight: Weight, device: Device) -> dict[str, Tensor]:
    dtype = getattr(torch, device.dtype)
    if not isinstance(weight, Quantized):
        return {part: from_host(weight).to(dtype if part == "weight" else getattr(torch, device.activation_dtype))}
    tensors = {name[1:]: from_host(values) for name, values in weight.tensors("").items()}
    if weight.mode == "affine" and dtype != torch.float32:  # As on Metal. Under float32 they stay narrow.
        tensors |= {name: tensors[name].to(dtype) for name in ("scales", "biases")}
    return tensors
