"""Putting macft's layers, and a checkpoint's weights, into one of transformers' blocks."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from macft.adapters.adapter import dropout_feature_keys
from macft.backends.devices import Device, FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.refusals import refusal, report_unused
from macft.backends.torch.arrays import from_host, upload_together
from macft.backends.torch.forward_context import ForwardContext
from macft.backends.torch.layers.experts import LoraExpertLinear, LoraExperts
from macft.backends.torch.layers.lora import BUFFER_NAMES, MATRIX_PARTS, LoraLayer, LoraLinear
from macft.errors import MacftError
from macft.models.blocks import FLOAT32_TENSORS, Block
from macft.models.weights.quantization import Quantized, Weight, as_float32

BlockOutput = Tensor | tuple
"""What a block returns: the hidden states, or a tuple that begins with them."""
BlockForward = Callable[..., BlockOutput]
"""A block's `forward` as a plain function, which takes the module first."""


def hidden_states_of(output: BlockOutput) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def replace_layers(module: nn.Module, block_spec: Block, load_spec: LoadSpec, context: ForwardContext) -> None:
    """Puts macft's linear layers and experts, still without weights, in the place of the block's own."""
    originals = dict(module.named_modules())
    for path in block_spec.linears:
        module.set_submodule(path, _make_linear(originals.get(path), path, block_spec, load_spec, context))
    experts_paths = dict.fromkeys(path.rpartition(".")[0] for path in block_spec.experts)
    for path in experts_paths:
        module.set_submodule(path, _make_experts(originals.get(path), path, block_spec, load_spec, context))


def _make_linear(
    original: Any, path: str, block_spec: Block, load_spec: LoadSpec, context: ForwardContext
) -> LoraLinear:
    model_spec = load_spec.weights.spec
    name = f"{block_spec.prefix}.{path}"
    class_name = type(original).__name__
    if class_name not in ("Linear", "Conv1D"):
        raise refusal(model_spec, "torch", f"{path} is not a linear layer in transformers")
    shape = original.weight.shape
    if class_name == "Conv1D":  # GPT-2's linear layer holds its matrix transposed.
        shape = shape[::-1]
    load_spec.weights.require_shape(f"{name}.weight", shape)

    linear = LoraLinear(context, getattr(torch, load_spec.device.dtype))
    linear.location = (model_spec.blocks.index(block_spec), path)
    linear.skips_unread_tokens = block_spec is model_spec.blocks[-1] and path in block_spec.per_position
    if load_spec.dropout and name in load_spec.adapter.scales:
        _, in_features = block_spec.linears[path]
        linear.feature_keys = from_host(dropout_feature_keys(name, in_features)).to(load_spec.device.name)
    return linear


def _make_experts(
    original: Any, path: str, block_spec: Block, load_spec: LoadSpec, context: ForwardContext
) -> LoraExperts:
    model_spec = load_spec.weights.spec
    if not hasattr(original, "has_gate") or getattr(original, "has_post_expert_norm", False):
        raise refusal(model_spec, "torch", "its experts do not follow transformers' interface for them")
    experts = LoraExperts(original, context)
    experts.skips_unread_tokens = block_spec is model_spec.blocks[-1]

    down_proj = original.down_proj.mT if original.is_transposed else original.down_proj
    num_experts, hidden_size, intermediate_size = down_proj.shape
    shapes = {
        "down_proj": (num_experts, hidden_size, intermediate_size),
        "up_proj": (num_experts, intermediate_size, hidden_size),
    }
    if original.has_gate:
        shapes["gate_proj"] = shapes["up_proj"]
    is_grouped = load_spec.device.uses(FastPath.GROUPED_EXPERTS)
    for name, shape in shapes.items():
        load_spec.weights.require_shape(f"{block_spec.prefix}.{path}.{name}.weight", shape)
        experts.add_module(name, LoraExpertLinear(context, getattr(torch, load_spec.device.dtype), is_grouped))
    return experts


def load_block(module: nn.Module, index: int, load_spec: LoadSpec) -> None:
    """Reads the block's tensors. Its matrices are left out if they are streamed, or another rank's."""
    # The experts' activation and the dropout keys are in the state dict, but are not the checkpoint's.
    required = {name for name in module.state_dict() if "activation." not in name and not name.endswith("feature_keys")}
    weights = load_spec.weights.block(index, matrices=load_spec.holds_matrices(index))
    load_weights(module, load_spec.weights.spec.blocks[index].prefix, weights, required, load_spec)


def load_weights(
    module: nn.Module, prefix: str, weights: Iterable[tuple[str, Weight]], required: set[str], load_spec: LoadSpec
) -> None:
    """Puts `weights` into the module, on the device. `required` names those that transformers' own layers need.

    Both go by their names within the module, whose own name is `prefix`.
    """
    device = load_spec.device
    submodules = dict(module.named_modules())
    on_host: dict[str, Tensor] = {}
    unused = []
    for name, weight in weights:
        path, _, part = name.rpartition(".")
        layer = submodules.get(path)
        if isinstance(layer, LoraLayer) and part in BUFFER_NAMES:
            for buffer_name, tensor in frozen_tensors(part, weight, device).items():
                on_host[f"{path}.{buffer_name}"] = tensor
            if isinstance(weight, Quantized):
                layer.set_quantization(weight.bits, weight.mode, device.uses(FastPath.TRITON))
        elif name in required:
            load_spec.weights.require_shape(f"{prefix}.{name}", getattr(layer, part).shape)
            dtype = "float32" if part in FLOAT32_TENSORS else device.activation_dtype
            on_host[name] = from_host(as_float32(weight)).to(getattr(torch, dtype))
        else:
            unused.append(f"{prefix}.{name}")

    missing = required - on_host.keys()
    if missing:
        raise MacftError(f"{load_spec.weights.name} lacks the tensor {prefix}.{min(missing)}.")
    report_unused(load_spec.weights.spec, "torch", unused)

    for name, tensor in upload_together(on_host, torch.device(device.name)).items():
        path, _, part = name.rpartition(".")
        if isinstance(getattr(submodules[path], part), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(submodules[path], part, tensor)


def frozen_tensors(part: str, weight: Weight, device: Device) -> dict[str, Tensor]:
    """Returns a layer's `weight` or `bias` as CPU tensors in the device's dtypes, by their names in a `LoraLayer`."""
    weight_dtype = getattr(torch, device.dtype)
    if not isinstance(weight, Quantized):
        dtype = weight_dtype if part == "weight" else getattr(torch, device.activation_dtype)
        return {part: from_host(weight).to(dtype)}

    tensors = {name.removeprefix("."): from_host(values) for name, values in weight.tensors("").items()}
    # Scales and biases are rounded to the weight dtype, as on Metal. Under float32 they keep their stored dtype.
    if weight.mode == "affine" and weight_dtype != torch.float32:
        for name in ("scales", "biases"):
            tensors[name] = tensors[name].to(weight_dtype)
    return tensors


def lora_layer(module: nn.Module, path: str) -> LoraLayer:
    """Returns macft's layer at this path in a block."""
    layer = module.get_submodule(path)
    assert isinstance(layer, LoraLayer)
    return layer


def attach_streamed(
    module: nn.Module, device: Device, matrices: dict[str, Weight], view: Callable[[np.ndarray], Tensor]
) -> None:
    """Gives a block's linear layers the matrices that the stream has read."""
    for path, weight in matrices.items():
        attach_streamed_matrix(lora_layer(module, path), device, weight, view)


def attach_streamed_matrix(
    layer: LoraLayer, device: Device, weight: Weight, view: Callable[[np.ndarray], Tensor]
) -> None:
    """Gives one layer its matrix. `view` finds a host array's copy in the buffer on the device."""
    layer.is_streamed = True
    if not isinstance(weight, Quantized):
        layer.weight = view(weight)
        return
    for name, values in weight.tensors("").items():
        setattr(layer, name.removeprefix("."), view(values))
    layer.set_quantization(weight.bits, weight.mode, device.uses(FastPath.TRITON))


def detach_streamed(module: nn.Module) -> None:
    """Takes a block's matrices away, so that nothing can read a buffer that holds another block."""
    for layer in module.modules():
        if isinstance(layer, LoraLayer):
            for name in MATRIX_PARTS:
                setattr(layer, name, None)
