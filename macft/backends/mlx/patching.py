"""Making one of mlx-lm's blocks call macft's attention, recurrences, convolution, activation and rope.

Only the instance is changed: a module that needs it gets a subclass of its own. mlx-lm's classes stay as they are.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial, partialmethod
from types import FunctionType, SimpleNamespace
from typing import NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, base, gated_delta, ssm

from macft.backends.mlx.forward_context import ForwardContext
from macft.backends.mlx.kernels.elementwise import with_fused_gradients
from macft.backends.mlx.layers import convolution, encoders, recurrence
from macft.backends.mlx.layers.attention import FlatAttention, gemma2_attention, padded_rows_attention
from macft.backends.mlx.layers.embedding import RotaryEmbedding
from macft.backends.rebinding import with_globals
from macft.backends.refusals import ACTIVATION, ATTENTION, RECURRENCE, ROPE, not_replaced
from macft.models.configs import uses_rope
from macft.models.rope import make_rope
from macft.models.spec import ModelSpec

Result = TypeVar("Result")

_ATTENTION_LAYER = re.compile(r"(self_attn|attention|attn)\.")


class _Replacement(NamedTuple):
    """Something that mlx-lm's code reaches through a global name, and what it is to get instead."""

    original: object
    substitute: object


def patch_block(module: nn.Module, spec: ModelSpec, index: int, context: ForwardContext) -> set[str]:
    """Patches block `index`, and returns the names of the replacements that every pass through it must call."""
    family = spec.family
    replacements = _patch_attention(module, spec, index, context) + _recurrence_replacements(context)
    replacements.append(_Replacement(activations.swiglu, partial(_swiglu, context)))
    replaces_activation = family.mlx.activation not in (None, spec.activation)

    for name, submodule in module.named_modules():
        if name == "mlp" and replaces_activation:
            _rebind(submodule, _activation_replacements(spec, context))
        _rebind(submodule, replacements)
        if convolution.is_plain_depthwise(submodule):
            _override_methods(submodule, {"__call__": convolution.call_depthwise})
        for suffix, eps in family.mlx.norm_eps:
            if name.endswith(suffix):
                if not hasattr(submodule, "eps"):
                    raise not_replaced(spec, "MLX", "mlx-lm", f"the epsilon of {name}")
                submodule.eps = eps
    _replace_ropes(module, spec, index, context)

    required = set()
    if _calls_attention(spec, index):
        required.add(ATTENTION)
    if spec.blocks[index].recurrence and family.verified:
        required.add(RECURRENCE)
    if replaces_activation:
        required.add(ACTIVATION)
    return required


def _calls_attention(spec: ModelSpec, index: int) -> bool:
    block = spec.blocks[index]
    if spec.family.runs_on_distinct_tokens and block.attention:
        return True
    return not spec.family.is_encoder and any(map(_ATTENTION_LAYER.match, block.linears))


def _patch_attention(module: nn.Module, spec: ModelSpec, index: int, context: ForwardContext) -> list[_Replacement]:
    """Returns the attention function's replacements. Gemma 2 calls none, so its attention layer is patched here."""
    attention = spec.blocks[index].attention
    attend: Callable = partial(padded_rows_attention, context)
    if spec.family.runs_on_distinct_tokens and attention:
        attend = FlatAttention(spec, attention, context)
        if spec.attention_cap or spec.model_type == "gemma2":
            _override_methods(module.self_attn, {"__call__": partialmethod(gemma2_attention, attend=attend)})
    return [
        _Replacement(base.scaled_dot_product_attention, attend),
        _Replacement(encoders.scaled_dot_product_attention, attend),
    ]


def _recurrence_replacements(context: ForwardContext) -> list[_Replacement]:
    gated_delta_update = partial(recurrence.gated_delta_update, context.device)
    return [
        _Replacement(ssm.ssm_update, _tracked(recurrence.ssm_update, RECURRENCE, context)),
        _Replacement(gated_delta.gated_delta_update, _tracked(gated_delta_update, RECURRENCE, context)),
    ]


def _activation_replacements(spec: ModelSpec, context: ForwardContext) -> list[_Replacement]:
    """Returns the replacements for an MLP that has its activation fixed in mlx-lm's code, whatever the config says."""
    activation = _tracked(encoders.activation_of(spec), ACTIVATION, context)
    return [
        _Replacement(activations.swiglu, lambda gate, x: activation(gate) * x),
        _Replacement(nn, SimpleNamespace(gelu=activation, gelu_approx=activation)),
    ]


def _swiglu(context: ForwardContext, gate: mx.array, x: mx.array) -> mx.array:
    block = context.block
    if block.is_compiled and not block.forward_only:
        return with_fused_gradients(activations.swiglu)(gate, x)
    return activations.swiglu(gate, x)


def _tracked(function: Callable[..., Result], part: str, context: ForwardContext) -> Callable[..., Result]:
    """Wraps a replacement so that each call of it is noted, under the name `part`."""

    def tracked(*args: object, **kwargs: object) -> Result:
        context.block.called_replacements.add(part)
        return function(*args, **kwargs)

    return tracked


def _replace_ropes(module: nn.Module, spec: ModelSpec, index: int, context: ForwardContext) -> None:
    parents = [submodule for submodule in module.modules() if "rope" in submodule]
    is_switched_off = any(getattr(submodule, "use_rope", True) is False for submodule in module.modules())
    has_rope = spec.rope(index) and uses_rope(spec.config) and not is_switched_off
    # mlx-lm was given a config without its rope scaling, so a rope that stays in place would be wrong.
    if spec.family.verified and has_rope and not parents:
        raise not_replaced(spec, "MLX", "mlx-lm", ROPE)

    for parent in parents:
        class_name = type(parent.rope).__name__
        rope = None
        if not spec.family.mlx.keeps_rope and class_name != "NoPE":
            rope = spec.rope(index)
        elif spec.family.mlx.keeps_rope and class_name == "YarnRoPE":  # It ignores some of YaRN's settings.
            parameters = spec.rope_parameters(index) | {"partial_rotary_factor": 1.0}
            rope = make_rope(parameters, parent.rope.dims, spec.max_position_embeddings)
        if rope:
            traditional = getattr(parent.rope, "traditional", False)
            is_interleaved = getattr(spec.config, "rope_interleave", traditional)
            parent.rope = RotaryEmbedding(rope, is_interleaved, context)


def _rebind(module: nn.Module, replacements: list[_Replacement]) -> None:
    """Has this module's methods use each substitute wherever they name its original, under whatever alias."""
    attributes: dict[str, object] = {}
    for ancestor in reversed(type(module).__mro__):
        attributes.update(vars(ancestor))

    rebound_methods = {}
    for name, method in attributes.items():
        if not isinstance(method, FunctionType) or name == "__init__":
            continue
        new_globals = {}
        for global_name in method.__code__.co_names:
            for original, substitute in replacements:
                if method.__globals__.get(global_name) is original:
                    new_globals[global_name] = substitute
        if new_globals:
            rebound_methods[name] = with_globals(method, new_globals)
    if rebound_methods:
        _override_methods(module, rebound_methods)


def _override_methods(module: nn.Module, methods: Mapping[str, object]) -> None:
    """Moves the module to a new subclass of its class, which has these methods."""
    original_class = type(module)
    subclass = type(original_class.__name__, (original_class,), dict(methods))
    object.__setattr__(module, "__class__", subclass)
