"""One of the library's blocks, with macft's layers in it and a checkpoint's weights."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, partialmethod
from types import SimpleNamespace
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import activations, base, gated_delta, ssm
from mlx_lm.models.switch_layers import SwitchLinear

from macft.adapters.adapter import MAGNITUDE, dropout_keys
from macft.backends.mlx.arrays import upload
from macft.backends.mlx.call import Arrays, Binding, Call
from macft.backends.mlx.kernels.quantized_matmul import MATRIX_PARTS, frozen_arrays
from macft.backends.mlx.layers import encoders, recurrence
from macft.backends.mlx.layers.attention import Attend, attend_to_padded_rows
from macft.backends.mlx.layers.encoders import activation_of
from macft.backends.mlx.layers.lora import Adapted, AdaptedLinear, ExpertLinear
from macft.backends.mlx.layers.replacements import DistinctExperts, Half, HostRope, OnRows, capped_attention, rebind
from macft.backends.model_runner import LoadSpec
from macft.backends.refusals import (
    ACTIVATION,
    ATTENTION,
    CONVOLUTION,
    RECURRENCE,
    ROPE,
    not_replaced,
    refusal,
    report_unused,
)
from macft.errors import MacftError
from macft.models.blocks import FLOAT32_TENSORS
from macft.models.configs import uses_rope
from macft.models.rope import make_rope
from macft.models.weights.quantization import Weight, as_float32

Slot = tuple[Any, Any]
"""A container and a key in it."""
Replacements = list[tuple[object, object]]
"""What the library's code names, each with what macft puts in its place."""
Result = TypeVar("Result")

_ATTENTION_LAYER = re.compile(r"(self_attn|attention|attn)\.")
_QUERY_OR_KEY = re.compile(r"\.(q_proj|k_proj|qkv_proj|c_attn)$")
_LARGE_BIAS = 16  # From here on, bfloat16 holds no finer step than 1/8.


def slot_at(module: Any, path: str) -> Slot | None:
    """Where the module or array of this name is held."""
    holder, key = None, None
    for name in path.split("."):
        holder = module if key is None else holder[key]  # type: ignore[index]
        key = int(name) if isinstance(holder, list) and name.isdecimal() else name
        if not (key in holder if isinstance(holder, dict) else isinstance(key, int) and key < len(holder)):
            return None
    return holder, key


def own_slots(module: nn.Module, prefix: str) -> dict[str, Slot]:
    """Of the weights that the library's own layers need, by mlx-lm's full name."""
    return {
        f"{prefix}.{name}": slot for name, _ in tree_flatten(module.parameters()) if (slot := slot_at(module, name))
    }


def fill_plain(slots: dict[str, Slot], weights: Iterable[tuple[str, Weight]], load_spec: LoadSpec) -> None:
    architecture, missing, unused = load_spec.weights.architecture, dict(slots), []
    for name, weight in weights:
        dtype = mx.float32 if name.endswith(FLOAT32_TENSORS) else getattr(mx, load_spec.device.activation_dtype)
        for mlx_name, values in architecture.mlx_layout.to_mlx(name, as_float32(weight)):
            if mlx_name not in missing:
                unused.append(name)
                continue
            holder, key = missing.pop(mlx_name)
            values = values.reshape(holder[key].shape) if values.size == holder[key].size == 1 else values
            if (wanted := tuple(holder[key].shape)) != values.shape:
                raise MacftError(
                    f"In {load_spec.weights.name}, {name} has shape {values.shape}, but its config says {wanted}."
                )
            holder[key] = upload(values, dtype)
            mx.eval(holder[key])
    if missing:
        raise MacftError(
            f"{load_spec.weights.name} lacks the tensor {architecture.mlx_layout.own_name(next(iter(missing)))}."
        )
    report_unused(architecture, "MLX", unused)


class MlxBlock:
    def __init__(self, module: nn.Module, index: int, load_spec: LoadSpec, call: Call) -> None:
        self.module, self._index, self._load_spec, self._call = module, index, load_spec, call
        self._architecture = architecture = load_spec.weights.architecture
        self._block = architecture.blocks[index]
        self._prefix = architecture.mlx_layout.mlx_module(self._block.prefix)
        self.layers = {path: self._adapted(path) for path in self._block.matrices}
        for path in self._block.per_position:
            self.layers[path].is_per_position = True
        for holder, key in self._unread_layers():
            del holder[key]
        self._plain = own_slots(module, self._prefix)
        self._must_call: set[str] = set()
        self._replace_functions()
        self._wrap_mixers()

    def fill(self) -> None:
        """With its matrices, unless they are streamed or another rank's."""

        def plain() -> Iterator[tuple[str, Weight]]:
            for name, weight in self._load_spec.weights.block(
                self._index, matrices=self._load_spec.holds_matrices(self._index)
            ):
                path, _, part = name.rpartition(".")
                if path in self.layers and part in ("weight", "bias"):
                    self._fill_layer(path, part, weight)
                else:
                    yield f"{self._block.prefix}.{name}", weight

        fill_plain(self._plain, plain(), self._load_spec)
        self._upcast_large_biases()
        for path, shape in self._block.matrices.items():
            if self._load_spec.dropout and (name := f"{self._block.prefix}.{path}") in self._load_spec.adapter.scales:
                dict.update(self.layers[path], feature_keys=upload(dropout_keys(name, shape[-1])))

    def check_calls(self, binding: Binding) -> None:
        """After a pass through the block: refuses the model if the library went round any replacement."""
        missed = sorted(self._must_call - binding.called)
        if not self._call.shared.is_running:  # There, only one of the rows' bindings gets a layer's output.
            missed += [f"its layer {path}" for path in self.layers if path not in binding.outputs]
        if missed:
            raise not_replaced(self._architecture, "mlx", missed[0])

    def lend(self, matrices: dict[str, Weight], view: Callable[[np.ndarray], mx.array]) -> None:
        for path, weight in matrices.items():
            arrays, self.layers[path].packing = frozen_arrays("weight", weight, self._load_spec.device, view)
            dict.update(self.layers[path], arrays)

    def take_back(self) -> None:
        """Empty arrays keep the places, for `holding`. Any product with them fails."""
        for layer in self.layers.values():
            dict.update(layer, {name: mx.zeros(0) for name in MATRIX_PARTS if name in layer})

    def measure(self, trained: Arrays, scales: dict[str, float]) -> Arrays:
        """DoRA's norms, by layer."""
        return {
            path: self.layers[path].row_norms(trained, scale)
            for path, scale in scales.items()
            if f"{path}.{MAGNITUDE}" in trained
        }

    @contextmanager
    def with_whole_tensors(self, trained: Arrays, names: list[str]) -> Iterator[None]:
        """For full tuning. The linear layers and experts take theirs from the binding."""
        layout, held = self._architecture.mlx_layout, []
        for name in (name for name in names if name.rpartition(".")[0] not in self.layers):
            holder, key = self._plain[layout.mlx_name(whole_name := f"{self._block.prefix}.{name}")]
            held.append((holder, key, frozen := holder[key]))
            holder[key] = layout.in_mlx_form(whole_name, trained[name]).reshape(frozen.shape).astype(frozen.dtype)
        try:
            yield
        finally:
            for holder, key, frozen in held:
                holder[key] = frozen

    @cached_property
    def slots(self) -> list[Slot]:
        """Of every array in the block."""
        return list(_array_slots(self.module))

    @property
    def arrays(self) -> list[mx.array]:
        return [holder[key] for holder, key in self.slots]

    @contextmanager
    def holding(self, arrays: list[mx.array] | None) -> Iterator[None]:
        """With the arrays of another block of its kind."""
        own = self.arrays if arrays else []
        try:
            for (holder, key), array in zip(self.slots, arrays, strict=True) if arrays else ():
                holder[key] = array
            yield
        finally:
            for (holder, key), array in zip(self.slots, own):
                holder[key] = array

    @cached_property
    def kind(self) -> Hashable:
        """Everything about the block that is not an array's values."""
        return self._block.attention, _described(self.module)

    def _adapted(self, path: str) -> Adapted:
        architecture, layout, name = self._architecture, self._architecture.mlx_layout, f"{self._block.prefix}.{path}"
        if layout.halves and path == layout.halves[0]:
            return self._in_halves(path, layout.halves[1:])
        slot, is_stack = self._slot(name), path in self._block.experts
        if not slot or type(slot[0][slot[1]]) is not (SwitchLinear if is_stack else nn.Linear):
            raise refusal(architecture, "MLX", f"{path} is not a linear layer in mlx-lm")
        self._load_spec.weights.require_shape(f"{name}.weight", slot[0][slot[1]].weight.shape)
        adapted_as = self._block.adapted_as(path, interleaved=architecture.family.interleaved_experts)
        slot[0][slot[1]] = layer = (ExpertLinear if is_stack else AdaptedLinear)(path, self._call, adapted_as)
        return layer

    def _in_halves(self, path: str, halves: tuple[str, ...]) -> Adapted:
        config, layer = self._architecture.config, AdaptedLinear(path, self._call)
        layer.inputs = self._block.linears[path][1]
        latent = (
            (config.num_attention_heads, config.qk_nope_head_dim) if self._architecture.mlx_layout.is_latent else None
        )
        for index, half in enumerate(halves):
            if not (slot := slot_at(self.module, half)):
                raise refusal(self._architecture, "MLX", f"mlx-lm has no {half}")
            slot[0][slot[1]] = Half(layer, index, latent)
            slot[0]["whole"] = layer
        return layer

    def _slot(self, module: str) -> Slot | None:
        return slot_at(self.module, self._architecture.mlx_layout.mlx_module(module).removeprefix(f"{self._prefix}."))

    def _unread_layers(self) -> list[Slot]:
        names = (name for name, _ in self.module.named_modules() if self._architecture.is_unused(name, self._index))
        return [slot for name in names if (slot := slot_at(self.module, name))]

    def _fill_layer(self, path: str, part: str, weight: Weight) -> None:
        layer = self.layers[path]
        arrays, packing = frozen_arrays(part, weight, self._load_spec.device)
        layer.packing = packing or layer.packing
        mx.eval(arrays)
        dict.update(layer, arrays)

    def _upcast_large_biases(self) -> None:
        """Qwen2's query and key biases reach hundreds. In half precision, adding them would round a token's share away.

        With float32 biases, such a block's queries and keys stay float32 through rope and attention.
        """
        if not self._architecture.family.flat or self._load_spec.device.activation_dtype == "float32":
            return
        layers = [layer for path, layer in self.layers.items() if _QUERY_OR_KEY.search(path) and "bias" in layer]
        if any(mx.abs(layer["bias"]).max() > _LARGE_BIAS for layer in layers):
            for layer in layers:
                dict.update(layer, bias=layer["bias"].astype(mx.float32))

    def _replace_functions(self) -> None:
        architecture, family = self._architecture, self._architecture.family
        replacements = [*self._attention_replacements(), *self._recurrence_replacements()]
        replaces_activation = family.mlx_activation not in (None, architecture.activation)
        if replaces_activation:
            self._must_call.add(ACTIVATION)
        for name, module in self.module.named_modules():
            rebind(module, replacements)
            if name == "mlp" and replaces_activation:
                rebind(module, self._activation_replacements())
            for ending, eps in family.mlx_norm_eps:
                if name.endswith(ending):
                    self._replace_epsilon(module, name, eps)
        self._replace_ropes()

    def _attention_replacements(self) -> Replacements:
        architecture, block = self._architecture, self._block
        attend: Callable[..., mx.array] = partial(attend_to_padded_rows, self._call)
        if architecture.family.flat and block.attention:
            attend = Attend(architecture, block.attention, self._call)
            self._must_call.add(ATTENTION)
            if architecture.attention_cap or architecture.model_type == "gemma2":
                kind = type(self.module.self_attn)
                own = type(kind.__name__, (kind,), {"__call__": partialmethod(capped_attention, attend=attend)})
                object.__setattr__(self.module.self_attn, "__class__", own)
        elif not architecture.family.is_encoder and any(map(_ATTENTION_LAYER.match, block.linears)):
            self._must_call.add(ATTENTION)
        return [(base.scaled_dot_product_attention, attend), (encoders.scaled_dot_product_attention, attend)]

    def _recurrence_replacements(self) -> Replacements:
        if self._block.recurrence and self._architecture.family.verified:
            self._must_call.add(RECURRENCE)
        gated_delta_update = partial(recurrence.gated_delta_update, self._load_spec.device)
        return [
            (ssm.ssm_update, self._noted(RECURRENCE, recurrence.ssm_update)),
            (gated_delta.gated_delta_update, self._noted(RECURRENCE, gated_delta_update)),
        ]

    def _activation_replacements(self) -> Replacements:
        activation = self._noted(ACTIVATION, activation_of(self._architecture))
        return [
            (activations.swiglu, lambda gate, x: activation(gate) * x),
            (nn, SimpleNamespace(gelu=activation, gelu_approx=activation)),
        ]

    def _noted(self, part: str, function: Callable[..., Result]) -> Callable[..., Result]:
        call = self._call  # Not `self`, whose module would then hold it in a cycle.

        def noted(*args: object, **kwargs: object) -> Result:
            call.binding.called.add(part)
            return function(*args, **kwargs)

        return noted

    def _replace_epsilon(self, norm: nn.Module, name: str, eps: float) -> None:
        if not hasattr(norm, "eps"):
            raise not_replaced(self._architecture, "mlx", f"the epsilon of {name}")
        norm.eps = eps

    def _replace_ropes(self) -> None:
        architecture, family = self._architecture, self._architecture.family
        holders = [module for module in self.module.modules() if "rope" in module]
        is_switched_off = any(getattr(module, "use_rope", True) is False for module in self.module.modules())
        has_rope = architecture.rope(self._index) and uses_rope(architecture.config) and not is_switched_off
        # mlx-lm was given a config without its rope scaling, so a rope that stays in place would be wrong.
        if family.verified and has_rope and not holders:
            raise not_replaced(architecture, "mlx", ROPE)
        for module in holders:
            self._replace_rope(module)

    def _replace_rope(self, module: nn.Module) -> None:
        architecture, kind = self._architecture, type(module.rope).__name__
        rope = architecture.rope(self._index) if not architecture.family.mlx_keeps_rope and kind != "NoPE" else None
        if architecture.family.mlx_keeps_rope and kind == "YarnRoPE":  # It ignores some of yarn's settings.
            parameters = architecture.rope_parameters(self._index) | {"partial_rotary_factor": 1.0}
            rope = make_rope(parameters, module.rope.dims, architecture.context)
        if rope:
            is_interleaved = getattr(architecture.config, "rope_interleave", getattr(module.rope, "traditional", False))
            module.rope = HostRope(rope, is_interleaved, self._call)

    def _wrap_mixers(self) -> None:
        if self._architecture.family.flat:
            mixers = {name: child for name, child in self.module.children().items() if _holds_convolution(child)}
            if self._block.mixes_rows and not mixers:
                raise not_replaced(self._architecture, "mlx", CONVOLUTION)
            for name, mixer in mixers.items():
                self.module[name] = OnRows(mixer, self._call)
            if self._block is not self._architecture.blocks[-1]:
                return
        for name, module in self.module.named_modules():
            if any(isinstance(part, ExpertLinear) for part in module.values()) and (slot := slot_at(self.module, name)):
                slot[0][slot[1]] = DistinctExperts(module, self._call)


def _holds_convolution(module: object) -> bool:
    return isinstance(module, nn.Module) and any(isinstance(part, nn.Conv1d) for part in module.values())


def _array_slots(holder: Any) -> Iterator[Slot]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, mx.array):
            yield holder, key
        elif isinstance(value, dict | list):
            yield from _array_slots(value)


def _described(value: Any) -> Hashable:
    if isinstance(value, mx.array):
        return tuple(value.shape), str(value.dtype)
    if isinstance(value, dict):
        items = value | {key: item for key, item in getattr(value, "__dict__", {}).items() if key != "layer_idx"}
        return type(value).__name__, tuple((key, _described(item)) for key, item in items.items())
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    is_shared = (
        callable(value)
        or (dataclasses.is_dataclass(value) and not isinstance(value, Hashable))
        or isinstance(value, set)
    )
    return None if is_shared else repr(value) if isinstance(value, slice) else value
