"""One of mlx-lm's blocks, with macft's layers in it and a checkpoint's weights."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import SwitchLinear

from macft.adapters.adapter import MAGNITUDE, dropout_feature_keys
from macft.backends.load_spec import LoadSpec
from macft.backends.mlx.arrays import Arrays, upload
from macft.backends.mlx.forward_context import BlockContext, ForwardContext
from macft.backends.mlx.kernels.quantized_matmul import MATRIX_PARTS, frozen_arrays
from macft.backends.mlx.layers.experts import DistinctTokenExperts, LoraExpertLinear
from macft.backends.mlx.layers.lora import LinearHalf, LoraLayer, LoraLinear
from macft.backends.mlx.layers.mixer import PaddedRowsMixer
from macft.backends.mlx.module_tree import ItemRef, array_refs, find_item, load_parameters, parameter_refs
from macft.backends.mlx.patching import patch_block
from macft.backends.refusals import CONVOLUTION, not_replaced, refusal
from macft.models.weights.quantization import Weight

_QUERY_OR_KEY = re.compile(r"\.(q_proj|k_proj|qkv_proj|c_attn)$")
_LARGE_BIAS = 16  # From here on, bfloat16 holds no finer step than 1/8.


class MlxBlock:
    """Adapts `module`, which is block `index` of mlx-lm's model, in place. `load_weights` then fills it."""

    def __init__(self, module: nn.Module, index: int, load_spec: LoadSpec, context: ForwardContext) -> None:
        self.module = module
        self._index = index
        self._load_spec = load_spec
        self._context = context
        self._spec = load_spec.weights.spec
        self._block_spec = self._spec.blocks[index]
        self._mlx_prefix = self._spec.mlx_layout.mlx_module(self._block_spec.prefix)

        self.layers = {path: self._replace_linear(path) for path in self._block_spec.matrices}
        """macft's linear layers, by their paths in transformers."""
        for path in self._block_spec.per_position:
            self.layers[path].is_per_position = True
        self._delete_unused_layers()
        # macft's layers have no arrays yet, so these are the parameters of the layers that remain mlx-lm's.
        self._library_parameters = parameter_refs(module, self._mlx_prefix)
        self._required_replacements = patch_block(module, self._spec, index, context)

        is_flat = self._spec.family.runs_on_distinct_tokens
        is_last = self._block_spec is self._spec.blocks[-1]
        if is_flat:
            self._wrap_mixers()
        # In any other block, the experts already get only distinct tokens, and may skip none of them.
        if is_last or not is_flat:
            self._wrap_experts()

    # Weights

    def load_weights(self) -> None:
        """Reads the block's tensors. Its matrices are left out if they are streamed, or another rank's."""
        load_parameters(self._library_parameters, self._load_linear_layers(), self._load_spec)
        self._upcast_large_biases()
        if not self._load_spec.dropout:
            return
        for path, shape in self._block_spec.matrices.items():
            name = f"{self._block_spec.prefix}.{path}"
            if name in self._load_spec.adapter.scales:
                self.layers[path].set_arrays({"feature_keys": upload(dropout_feature_keys(name, shape[-1]))})

    def attach_streamed(self, matrices: dict[str, Weight], view: Callable[[np.ndarray], mx.array]) -> None:
        """Gives the linear layers the matrices that the stream has read."""
        for path, weight in matrices.items():
            layer = self.layers[path]
            arrays, layer.quantization = frozen_arrays("weight", weight, self._load_spec.device, view)
            layer.set_arrays(arrays)

    def detach_streamed(self) -> None:
        """Leaves empty arrays in the matrices' places, which `using_arrays` needs. Any matmul with them fails."""
        for layer in self.layers.values():
            layer.set_arrays({name: mx.zeros(0) for name in MATRIX_PARTS if name in layer})

    def dora_norms(self, trained: Arrays, lora_scales: dict[str, float]) -> Arrays:
        """Computes DoRA's row norms for each layer that has a magnitude, by path."""
        norms = {}
        for path, scale in lora_scales.items():
            if f"{path}.{MAGNITUDE}" in trained:
                norms[path] = self.layers[path].dora_norms(trained, scale)
        return norms

    # Running

    @contextmanager
    def using_fully_trained(self, trained: Arrays, names: list[str]) -> Iterator[None]:
        """Puts these trained tensors into mlx-lm's own layers, such as the norms, for full fine-tuning.

        macft's linear layers take theirs from the forward context.
        """
        layout = self._spec.mlx_layout
        originals = []
        for name in names:
            if name.rpartition(".")[0] in self.layers:
                continue
            full_name = f"{self._block_spec.prefix}.{name}"
            parameter = self._library_parameters[layout.mlx_name(full_name)]
            frozen = parameter.get()
            originals.append((parameter, frozen))
            parameter.set(layout.in_mlx_form(full_name, trained[name]).reshape(frozen.shape).astype(frozen.dtype))
        try:
            yield
        finally:
            for parameter, frozen in originals:
                parameter.set(frozen)

    def check_replacements_ran(self, finished: BlockContext) -> None:
        """Refuses the model if mlx-lm's code bypassed one of macft's layers or functions in this call."""
        bypassed = sorted(self._required_replacements - finished.called_replacements)
        # In batched decoding, only one of the sequences' contexts records a layer's output.
        if not self._context.batched_decoding.is_running:
            bypassed += [f"its layer {path}" for path in self.layers if path not in finished.outputs]
        if bypassed:
            raise not_replaced(self._spec, "MLX", "mlx-lm", bypassed[0])

    # Sharing one compiled function among blocks

    @cached_property
    def signature(self) -> Hashable:
        """Everything about the block but its arrays' values. Blocks that agree in it can share a compiled function."""
        return self._block_spec.attention, _signature(self.module)

    @property
    def arrays(self) -> list[mx.array]:
        """Every array in the block, in an order that is the same for blocks with the same `signature`."""
        return [container[key] for container, key in self._array_refs]

    @contextmanager
    def using_arrays(self, arrays: list[mx.array] | None) -> Iterator[None]:
        """Swaps in the `arrays` of another block with the same `signature`. Given none, it does nothing."""
        if not arrays:
            yield
            return
        originals = self.arrays
        try:
            self._set_arrays(arrays)
            yield
        finally:
            self._set_arrays(originals)

    @cached_property
    def _array_refs(self) -> list[ItemRef]:
        return list(array_refs(self.module))

    def _set_arrays(self, arrays: list[mx.array]) -> None:
        for item, array in zip(self._array_refs, arrays, strict=True):
            item.set(array)

    # Putting macft's layers in

    def _replace_linear(self, path: str) -> LoraLayer:
        layout = self._spec.mlx_layout
        if layout.halves and path == layout.halves[0]:
            return self._replace_halves(path, layout.halves[1:])

        name = f"{self._block_spec.prefix}.{path}"
        is_experts = path in self._block_spec.experts
        library_class = SwitchLinear if is_experts else nn.Linear
        item = find_item(self.module, layout.mlx_module(name).removeprefix(f"{self._mlx_prefix}."))
        if not item or type(item.get()) is not library_class:
            raise refusal(self._spec, "MLX", f"{path} is not a linear layer in mlx-lm")
        self._load_spec.weights.require_shape(f"{name}.weight", item.get().weight.shape)

        layer_class = LoraExpertLinear if is_experts else LoraLinear
        adapted_as = self._block_spec.adapted_as(path, interleaved=self._spec.family.interleaved_experts)
        layer = layer_class(path, self._context, adapted_as)
        item.set(layer)
        return layer

    def _replace_halves(self, path: str, half_paths: tuple[str, ...]) -> LoraLayer:
        """Puts one fused layer behind the two that mlx-lm has for transformers' `path`."""
        fused = LoraLinear(path, self._context)
        _, in_features = self._block_spec.linears[path]
        num_heads = 0
        key_dim = 0
        if self._spec.mlx_layout.is_latent:
            num_heads = self._spec.config.num_attention_heads
            key_dim = self._spec.config.qk_nope_head_dim

        for index, half_path in enumerate(half_paths):
            item = find_item(self.module, half_path)
            if not item:
                raise refusal(self._spec, "MLX", f"mlx-lm has no {half_path}")
            item.set(LinearHalf(fused, in_features, index, num_heads, key_dim))
            item.container["fused_linear"] = fused  # So that its arrays are among the block's.
        return fused

    def _delete_unused_layers(self) -> None:
        """Removes the layers that mlx-lm builds but never calls, so that their weights are not asked for."""
        names = [name for name, _ in self.module.named_modules() if self._spec.is_unused(name, self._index)]
        items = [find_item(self.module, name) for name in names]
        for item in items:
            if item:
                item.delete()

    def _wrap_mixers(self) -> None:
        """Has each convolution or recurrence run on padded rows, since it needs a sequence's tokens in order."""
        mixers = {name: child for name, child in self.module.children().items() if _holds_convolution(child)}
        if self._block_spec.has_convolution_or_recurrence and not mixers:
            raise not_replaced(self._spec, "MLX", "mlx-lm", CONVOLUTION)
        for name, mixer in mixers.items():
            self.module[name] = PaddedRowsMixer(mixer, self._context)

    def _wrap_experts(self) -> None:
        for name, submodule in self.module.named_modules():
            if any(isinstance(child, LoraExpertLinear) for child in submodule.values()):
                item = find_item(self.module, name)
                if item:
                    item.set(DistinctTokenExperts(submodule, self._context))

    def _load_linear_layers(self) -> Iterator[tuple[str, Weight]]:
        """Reads the block's tensors one at a time, fills macft's linear layers, and yields the rest by full name."""
        with_matrices = self._load_spec.holds_matrices(self._index)
        for name, weight in self._load_spec.weights.block(self._index, matrices=with_matrices):
            path, _, part = name.rpartition(".")
            if path not in self.layers or part not in ("weight", "bias"):
                yield f"{self._block_spec.prefix}.{name}", weight
                continue
            layer = self.layers[path]
            arrays, quantization = frozen_arrays(part, weight, self._load_spec.device)
            mx.eval(arrays)
            layer.set_arrays(arrays)
            if quantization:
                layer.quantization = quantization

    def _upcast_large_biases(self) -> None:
        """Holds large query and key biases in float32, which keeps the queries and keys so through rope and attention.

        Qwen2's reach hundreds. In half precision, adding them would round away what depends on the token.
        """
        if not self._spec.family.runs_on_distinct_tokens or self._load_spec.device.activation_dtype == "float32":
            return
        layers = [layer for path, layer in self.layers.items() if _QUERY_OR_KEY.search(path) and "bias" in layer]
        if any(mx.abs(layer["bias"]).max() > _LARGE_BIAS for layer in layers):
            for layer in layers:
                layer.set_arrays({"bias": layer["bias"].astype(mx.float32)})


def _holds_convolution(module: object) -> bool:
    return isinstance(module, nn.Module) and any(isinstance(child, nn.Conv1d) for child in module.values())


def _signature(value: object) -> Hashable:
    """Describes a module's tree by its classes, its settings, and its arrays' shapes and dtypes."""
    if isinstance(value, mx.array):
        return tuple(value.shape), str(value.dtype)
    if isinstance(value, dict):
        attributes = dict(getattr(value, "__dict__", {}))
        attributes.pop("layer_idx", None)
        members = value | attributes
        return type(value).__name__, tuple((key, _signature(member)) for key, member in members.items())
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, slice):
        return repr(value)

    # Functions, sets and the model's `ModelArgs` cannot be compared or hashed, and are alike in all blocks.
    is_model_args = dataclasses.is_dataclass(value) and not isinstance(value, Hashable)
    if is_model_args or callable(value) or isinstance(value, set):
        return None
    return value
