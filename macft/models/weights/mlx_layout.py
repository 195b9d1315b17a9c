"""Translating between mlx-lm's weights and transformers'. The names differ, and for some tensors the axes or values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

import numpy as np

from macft.models.configs import setting
from macft.models.families.family import Family, Pairs, SplitLinear, renamed
from macft.models.vision.facts import Vision
from macft.models.vision.shapes import CHANNELS
from macft.models.weights.packed_formats import StoredWeight, swap_last_axes
from macft.models.weights.quantization import Weight, as_float32, joined

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_CONVOLUTION = re.compile(r"conv[_\w]*\.weight$")
_PATCH_CONVOLUTIONS = (".patch_embedding.weight", ".patch_embed.proj.weight")
_MLX_VLM_TOWERS = {
    "idefics3": "vision_model",
    "qwen": "vision_tower",
    "gemma3": "vision_tower.vision_model",
    "gemma4": "vision_tower",
}


class _Array(Protocol):
    """What NumPy's arrays and MLX's have in common, as far as it is used here."""

    @property
    def ndim(self) -> int: ...

    def swapaxes(self, first: int, second: int, /) -> Self: ...

    def __add__(self, other: int, /) -> Self: ...


ArrayT = TypeVar("ArrayT", bound=_Array)


@dataclass(frozen=True)
class MlxLayout:
    """How mlx-lm names and arranges the weights of one model."""

    family: Family
    root: str
    """transformers' name for the text model without its head."""
    config: PreTrainedConfig
    """The text model's config."""
    is_multimodal: bool
    vision: Vision | None
    """If the model has a vision tower that macft runs, that is named and arranged as mlx-vlm has it."""

    @cached_property
    def mlx_root(self) -> str:
        """mlx-lm's name for the text model without its head."""
        if self.family.mlx.root:
            return self.family.mlx.root
        return "language_model.model" if self.is_multimodal else self.root

    @cached_property
    def halves(self) -> SplitLinear | None:
        """The linear layer that mlx-lm holds as two, if there is one."""
        if not self.is_latent and setting(self.config, "num_local_experts"):
            return None  # Granite's shared MLP is split only where it has no experts beside it.
        return self.family.mlx.split_linear

    @property
    def is_latent(self) -> bool:
        """Whether the `halves` are latent attention's: each head's keys, transposed, and its values."""
        return bool(setting(self.config, "kv_lora_rank"))

    @cached_property
    def _renames(self) -> Pairs:
        pairs = list(self.family.mlx.names)
        if not any(".experts." in name for name, _ in pairs):
            pairs.append((".experts.", ".switch_mlp."))
        if self.halves and not self.is_latent:
            pairs.append((".shared_mlp.output_linear.", ".mlp.down_proj."))
        pairs.append((f"^{self.root}.", f"^{self.mlx_root}."))
        # Last, so that it is undone first: the head may lie within the root, as idefics3's does.
        if self.mlx_root.startswith("language_model"):
            pairs.append(("^lm_head.", "^language_model.lm_head."))
        if self.vision:
            pairs.append((f"^{self.vision.tower}.", f"^{_MLX_VLM_TOWERS[self.vision.kind]}."))
        if self.vision and self.vision.projector:
            pairs.append((f"^{self.vision.projector}.", f"^{self.vision.projector.removeprefix('model.')}."))
        return tuple(pairs)

    def mlx_name(self, name: str) -> str:
        """Returns mlx-lm's name for a tensor."""
        return renamed(name, self._renames)

    def transformers_name(self, mlx_name: str) -> str:
        """Returns transformers' name for one of mlx-lm's tensors."""
        return renamed(mlx_name, self._renames, backward=True)

    def mlx_module(self, module: str) -> str:
        """Returns mlx-lm's name for a module."""
        return self.mlx_name(f"{module}.").removesuffix(".")

    def is_shifted(self, name: str) -> bool:
        """Tells whether this is a norm's weight to which mlx-lm adds one."""
        pattern = self.family.mlx.shifted_norms
        return bool(pattern and re.search(pattern, name))

    def to_mlx(self, name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensors, by their names, that mlx-lm has for one of transformers'."""
        halves = self.halves
        if halves and name.endswith(f".{halves.fused}.weight"):
            first, second = self._split(values)
            yield self.mlx_name(name.replace(halves.fused, halves.first)), first
            yield self.mlx_name(name.replace(halves.fused, halves.second)), second
            return
        if self.is_shifted(name):
            values = as_float32(values)
        if self._embeds_patches(name):
            values = np.moveaxis(values, 1, -1)
        yield self.mlx_name(name), self.in_mlx_form(name, values)

    def in_mlx_form(self, name: str, values: ArrayT) -> ArrayT:
        """Returns a tensor that is not split, with mlx-lm's axes and values. It may be NumPy's array or MLX's."""
        if values.ndim == 3 and _CONVOLUTION.search(name):
            return values.swapaxes(1, 2)
        if self.is_shifted(name):
            return values + 1
        return values

    def from_mlx(self, mlx_weights: dict[str, StoredWeight]) -> dict[str, StoredWeight]:
        """Returns the weights of an mlx-lm checkpoint as transformers has them."""
        weights = {self.transformers_name(name): weight for name, weight in mlx_weights.items()}
        halves = self.halves
        for name, weight in list(weights.items()):
            if halves and name.endswith(f".{halves.first}.weight"):
                first = weights.pop(name)
                second = weights.pop(name.replace(halves.first, halves.second))
                weights[name.replace(halves.first, halves.fused)] = self._fused(first, second)
            elif len(weight.shape) == 3 and _CONVOLUTION.search(name):
                weights[name] = swap_last_axes(weight)
            elif self.is_shifted(name):
                weights[name] = weight.changed(weight.shape, lambda values: as_float32(values) - 1)
            elif self._embeds_patches(name) and weight.shape[-1] == CHANNELS:
                weights[name] = _with_channels_second(weight)
        return weights

    def _embeds_patches(self, name: str) -> bool:
        """Tells whether this is the kernel of a tower's convolution, whose channels come last in MLX."""
        return bool(self.vision and self.vision.holds(name) and name.endswith(_PATCH_CONVOLUTIONS))

    def _split(self, values: np.ndarray) -> list[np.ndarray]:
        if not self.is_latent:
            return np.split(values, 2)
        by_head = values.reshape(self.config.num_attention_heads, -1, values.shape[1])
        for_keys, for_values = np.split(by_head, [self.config.qk_nope_head_dim], axis=1)
        return [for_keys.swapaxes(1, 2), for_values]

    def _fused(self, first: StoredWeight, second: StoredWeight) -> StoredWeight:
        if self.is_latent:
            return _fused_latent(first, second)
        return _concatenated(first, second)


def _with_channels_second(kernel: StoredWeight) -> StoredWeight:
    outputs, *extent, channels = kernel.shape
    return kernel.changed((outputs, channels, *extent), lambda values: np.moveaxis(np.asarray(values), -1, 1))


def _concatenated(first: StoredWeight, second: StoredWeight) -> StoredWeight:
    """Joins two matrices of (outputs, inputs) into one of (2 * outputs, inputs)."""

    def read(_rows: np.ndarray | None) -> Weight:
        return joined([first.read(None), second.read(None)], np.concatenate)

    outputs, inputs = first.shape
    packed_bytes = 2 * first.packed_bytes if first.packed_bytes else None
    return replace(first, shape=(2 * outputs, inputs), read=read, packed_bytes=packed_bytes, in_file=None)


def _fused_latent(for_keys: StoredWeight, for_values: StoredWeight) -> StoredWeight:
    """Joins (heads, rank, key_dim) and (heads, value_dim, rank) into (heads * (key_dim + value_dim), rank)."""
    num_heads, rank, key_dim = for_keys.shape
    value_dim = for_values.shape[1]

    def read(_rows: np.ndarray | None) -> Weight:
        # The keys were packed along their other axis, so they cannot stay packed.
        keys = as_float32(for_keys.read(None)).swapaxes(1, 2)
        values = as_float32(for_values.read(None))
        return np.concatenate([keys, values], axis=1).reshape(-1, rank)

    return StoredWeight((num_heads * (key_dim + value_dim), rank), read)
