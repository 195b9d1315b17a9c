"""Keeping a model to those kernels of flash-linear-attention, mamba-ssm and causal-conv1d that passed the self-check.

When transformers imports a model's code, it wraps each recurrence and convolution in a dispatcher, which calls such a
package's kernel on CUDA if the package is installed. There is no switch for that. So a layer that would reach a kernel
which may not be used gets a `forward` of its own, which calls transformers' reference implementation in its place.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType

from torch import nn

from macft.backends.devices import KERNEL_PACKAGES, Device, FastPath, fast_paths_for
from macft.backends.rebinding import with_globals, with_wrapped
from macft.models.spec import ModelSpec
from macft.notices import notice

_KERNEL_NAMES = {
    FastPath.FLA_GATED_DELTA: ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    FastPath.FLA_KDA: ("chunk_kda", "fused_recurrent_kda"),
    FastPath.MAMBA_SCAN: ("selective_scan_fn", "selective_state_update"),
    FastPath.MAMBA2_SCAN: ("mamba_chunk_scan_combined", "selective_state_update"),
    FastPath.CAUSAL_CONV1D: ("causal_conv1d_fn", "causal_conv1d_update"),
}
"""The kernels that each self-check covers, as their packages name them. No other kernel is ever used."""


@dataclass(frozen=True)
class Dispatcher:
    """One of transformers' functions that calls a package's kernel if it can."""

    kernel_name: str
    call: Callable
    reference: FunctionType
    has_kernel: bool
    """Whether transformers could import the kernel."""


def as_dispatcher(value: object) -> Dispatcher | None:
    """Recognises the result of transformers' `use_kernel_func_from_hub_with_fallback`."""
    function = _as_function(value)
    if function is None or "torch_function" not in function.__code__.co_freevars:
        return None
    variables = inspect.getclosurevars(function).nonlocals
    reference = variables["torch_function"]
    return Dispatcher(variables["func_name"], function, reference, variables["implementation"] is not reference)


def use_checked_kernels(model: nn.Module, spec: ModelSpec, device: Device) -> None:
    """Has the model's layers call only kernels that this device uses, and says which package would speed them up."""
    if not any(block.has_convolution_or_recurrence for block in spec.blocks):
        return
    allowed = frozenset(name for path, names in _KERNEL_NAMES.items() if device.uses(path) for name in names)
    module_types = {type(module) for module in model.modules()}
    checked_forwards = {module_type: _calling_only(module_type.forward, allowed) for module_type in module_types}
    for module in model.modules():
        checked_forward = checked_forwards[type(module)]
        if checked_forward is not type(module).forward:
            module.forward = MethodType(checked_forward, module)

    if device.kind != "cuda":
        return
    for path in fast_paths_for(spec) & KERNEL_PACKAGES.keys():
        package = KERNEL_PACKAGES[path]
        if package.speeds_up and not package.is_installed():
            notice(
                f"{package.name} is not installed, so this model's recurrent layers run transformers' slower "
                f"reference code. To install it, run: {package.install_command}"
            )


def _calling_only(function: Callable, allowed: frozenset[str], callers: tuple[Callable, ...] = ()) -> Callable:
    """Returns a copy of the function that reaches only the allowed kernels, or the function itself if it does so."""
    dispatcher = as_dispatcher(function)
    if dispatcher:
        is_forbidden = dispatcher.has_kernel and dispatcher.kernel_name not in allowed
        return dispatcher.reference if is_forbidden else function
    if not isinstance(function, FunctionType) or function in callers:
        return function
    callers = (*callers, function)

    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(wrapped, FunctionType):  # It is a decorator's.
        checked = _calling_only(wrapped, allowed, callers)
        return function if checked is wrapped else with_wrapped(function, checked)

    replacements = {}
    for name in function.__code__.co_names:
        callee = _as_function(function.__globals__.get(name))
        if callee is None or callee.__module__ != function.__module__:
            continue
        checked = _calling_only(callee, allowed, callers)
        if checked is not callee:
            replacements[name] = checked
    return with_globals(function, replacements) if replacements else function


def _as_function(value: object) -> FunctionType | None:
    """Returns the function behind a global. If the `kernels` package is installed, it wraps some in a module."""
    if isinstance(value, nn.Module):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, FunctionType) else None
