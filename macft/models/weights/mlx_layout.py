"""Between mlx-lm's weights and macft's: other names, and for some tensors other axes or values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from macft.models.configs import setting
from macft.models.families.family import Family, Pairs, renamed
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import Weight, as_float32, joined

_CONVOLUTION = re.compile(r"conv[_\w]*\.weight$")


@dataclass(frozen=True)
class MlxLayout:
    family: Family
    root: str
    config: Any
    """The text model's."""
    is_wrapped: bool

    @cached_property
    def mlx_root(self) -> str:
        return self.family.mlx_root or ("language_model.model" if self.is_wrapped else self.root)

    @cached_property
    def halves(self) -> tuple[str, str, str] | None:
        """Granite's shared MLP is split only where it has no experts beside it."""
        is_whole = not self.is_latent and setting(self.config, "num_local_experts")
        return None if is_whole else self.family.mlx_halves

    @property
    def is_latent(self) -> bool:
        """Whether the halves are latent attention's: each head's keys, transposed, and its values."""
        return bool(setting(self.config, "kv_lora_rank"))

    @cached_property
    def _pairs(self) -> Pairs:
        pairs = list(self.family.mlx_names)
        if not any(".experts." in ours for ours, _ in pairs):
            pairs.append((".experts.", ".switch_mlp."))
        if self.halves and not self.is_latent:
            pairs.append((".shared_mlp.output_linear.", ".mlp.down_proj."))
        if self.mlx_root.startswith("language_model."):
            pairs.append(("^lm_head.", "^language_model.lm_head."))
        return *pairs, (f"^{self.root}.", f"^{self.mlx_root}.")

    def mlx_name(self, name: str) -> str:
        return renamed(name, self._pairs)

    def own_name(self, name: str) -> str:
        return renamed(name, self._pairs, backward=True)

    def mlx_module(self, module: str) -> str:
        return self.mlx_name(f"{module}.")[:-1]

    def to_mlx(self, name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        if self.halves and name.endswith(f".{self.halves[0]}.weight"):
            for half, part in zip(self.halves[1:], self._split(values)):
                yield self.mlx_name(name.replace(self.halves[0], half)), part
        else:
            yield self.mlx_name(name), self.in_mlx_form(name, as_float32(values) if self.is_shifted(name) else values)

    def in_mlx_form(self, name: str, values: Any) -> Any:
        """For a tensor that mlx-lm holds as one. It may be MLX's own array."""
        if values.ndim == 3 and _CONVOLUTION.search(name):
            return values.swapaxes(1, 2)
        return values + 1 if self.is_shifted(name) else values

    def from_mlx(self, stored: dict[str, StoredWeight]) -> dict[str, StoredWeight]:
        weights = {self.own_name(name): weight for name, weight in stored.items()}
        for name, weight in list(weights.items()):
            shape = weight.shape
            if self.halves and name.endswith(f".{self.halves[1]}.weight"):
                first, second = weights.pop(name), weights.pop(name.replace(*self.halves[1:]))
                weights[name.replace(self.halves[1], self.halves[0])] = self._whole(first, second)
            elif len(shape) == 3 and _CONVOLUTION.search(name):
                weights[name] = weight.changed((shape[0], shape[2], shape[1]), partial(np.swapaxes, axis1=1, axis2=2))
            elif self.is_shifted(name):
                weights[name] = weight.changed(shape, lambda values: as_float32(values) - 1)
        return weights

    def is_shifted(self, name: str) -> bool:
        return bool(self.family.mlx_shifted and re.search(self.family.mlx_shifted, name))

    def _split(self, values: np.ndarray) -> list[np.ndarray]:
        if not self.is_latent:
            return np.split(values, 2)
        heads = values.reshape(self.config.num_attention_heads, -1, values.shape[1])
        keys, rest = np.split(heads, [self.config.qk_nope_head_dim], axis=1)
        return [keys.swapaxes(1, 2), rest]

    def _whole(self, first: StoredWeight, second: StoredWeight) -> StoredWeight:
        if not self.is_latent:
            return replace(
                first,
                shape=(2 * first.shape[0], first.shape[1]),
                read=lambda _: joined([first.read(None), second.read(None)], np.concatenate),
                packed_bytes=first.packed_bytes and 2 * first.packed_bytes,
                in_file=None,
            )
        heads, rank, key_width = first.shape

        def read(_: Any) -> Weight:  # The keys were packed along their other axis, so they cannot stay packed.
            parts = [as_float32(first.read(None)).swapaxes(1, 2), as_float32(second.read(None))]
            return np.concatenate(parts, axis=1).reshape(-1, rank)

        return StoredWeight((heads * (key_width + second.shape[1]), rank), read)
