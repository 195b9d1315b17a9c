"""Building transformers' model with no weights."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel

from macft.backends.devices import FastPath
from macft.backends.load_spec import LoadSpec
from macft.backends.refusals import library_errors, refusal
from macft.backends.torch.kernels.packages import use_checked_kernels
from macft.backends.torch.layers import attention

_STANDS_FOR_INFINITY = 1e38  # JSON has no infinity, so a config holds a larger number than this in its place.


def build_model(load_spec: LoadSpec) -> tuple[PreTrainedModel, PreTrainedModel | None]:
    """Returns the text model, with its parameters on the meta device.

    For a family that is not verified, it also returns the language model around it, whose logits will be checked.
    """
    model_spec = load_spec.weights.spec
    family = model_spec.family
    if load_spec.weights.is_mlx and not family.verified:
        raise refusal(model_spec, "torch", "its weights are mlx-lm's, which may have changed their values")

    config = copy.deepcopy(model_spec.config)
    time_step_limit = getattr(config, "time_step_limit", None)
    if time_step_limit:
        lowest, highest = time_step_limit
        if highest > _STANDS_FOR_INFINITY:  # float16 can hold infinity, but not that number.
            highest = math.inf
        config.time_step_limit = (lowest, highest)

    can_fuse = not model_spec.attention_cap and load_spec.device.uses(FastPath.FUSED_ATTENTION)
    attn_implementation = None if can_fuse and not family.runs_on_distinct_tokens else "eager"
    auto_class = AutoModel if family.verified else AutoModelForCausalLM
    with library_errors(model_spec, "torch", "building it"):
        with torch.device("meta"):
            model = auto_class.from_config(config, dtype=torch.float32, attn_implementation=attn_implementation)
        compute_buffers(model)
        backbone = model if family.verified else model.base_model
    move_buffers(model, load_spec.device.name)

    if family.runs_on_distinct_tokens:
        config._attn_implementation = attention.IMPLEMENTATION_NAME
    if family.is_encoder and hasattr(backbone, "pooler"):
        backbone.pooler = None
    use_checked_kernels(backbone, model_spec, load_spec.device)
    model.eval().requires_grad_(False)
    if family.verified:
        return backbone, None
    return backbone, model


def compute_buffers(model: PreTrainedModel) -> None:
    """Has the initializer compute the buffers that no checkpoint holds, such as rope's, as `from_pretrained` does."""
    _map_non_persistent_buffers(model, lambda buffer: torch.empty_like(buffer, device="cpu"))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model.initialize_weights()


def move_buffers(model: nn.Module, device_name: str) -> None:
    """Puts what `compute_buffers` made on the device."""
    _map_non_persistent_buffers(model, lambda buffer: buffer.to(device_name))


def _map_non_persistent_buffers(model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            buffer = module._buffers.get(name)
            if buffer is not None:
                module._buffers[name] = change(buffer)
