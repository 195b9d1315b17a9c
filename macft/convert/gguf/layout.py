"""Where a tensor goes in a GGUF file, and in what order its rows and columns lie there."""

import re
from collections.abc import Iterator

import gguf
import numpy as np

from macft.adapters.adapter import Adapter
from macft.convert.gguf.families import gguf_family
from macft.errors import MacftError
from macft.models.architecture import Architecture

_EXPERTS = (r"(?:.*\.)?experts\.(gate|up|down)_proj", r"ffn_\1_exps")


class GgufLayout:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self.family = architecture, gguf_family(architecture)
        assert self.family.kind
        self._known = gguf.get_tensor_name_map(self.family.kind, architecture.num_layers)
        self._patterns = (*self.family.names(architecture.config), _EXPERTS)

    def names(self, name: str) -> list[str]:
        """The file's names for a tensor. Where there are two, each has half of its rows."""
        index, _, path = name.removeprefix(self.architecture.block_prefix(0).removesuffix("0")).partition(".")
        for pattern, ours in self._patterns if index.isdigit() else ():
            if found := re.match(pattern, path):
                return [f"blk.{index}.{part}" for part in (found.expand(ours) + path[found.end() :]).split()]
        if known := self._known.get_name(name.replace("model.language_model.", "model."), (".weight", ".bias")):
            return [known]
        raise MacftError(f"GGUF has no place for the tensor {name}.")

    def small(self, name: str, values: np.ndarray) -> np.ndarray:
        """A norm, a gate or a kernel, in float32, with the values and the shape that llama.cpp takes."""
        if self.family.shifted and re.search(self.family.shifted, name):
            return values + 1
        if name.endswith("A_log"):
            values = -np.exp(values)
        if re.search(r"\.(mamba|mixer)\.(A_log|D)$", name):
            return values[:, None]
        if re.search(r"\.(mamba|mixer)\.norm\.weight$", name):
            return values.reshape(self.family.settings(self.architecture.config)["ssm.group_count"], -1)
        return values[:, 0] if "conv" in name and values.ndim == 3 else values

    def with_rows_in_order(self, name: str, values: np.ndarray) -> np.ndarray:
        """`values` may be packed, or a LoRA's B: only the rows matter."""
        config = self.architecture.config
        if self.family.pairs_neighbours and re.search(r"\.[qk]_proj\.", name):
            size = next(block.attention.head_dim for block in self.architecture.blocks if block.attention)
            return values.reshape(len(values) // size, 2, size // 2, -1).swapaxes(1, 2).reshape(values.shape)
        if re.search(r"linear_attn\.(in_proj_qkv|conv1d)", name):
            start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return np.concatenate([values[:start], self._tiled(values[start:], 1)])
        return self._tiled(values, 1) if re.search(r"linear_attn\.(in_proj_[zab]|A_log|dt_bias)", name) else values

    def with_columns_in_order(self, name: str, values: np.ndarray) -> np.ndarray:
        """`values` may be packed, or a LoRA's A."""
        return self._tiled(values, len(values)) if "linear_attn.out_proj" in name else values

    def _tiled(self, values: np.ndarray, lines: int) -> np.ndarray:
        """transformers keeps the value heads of one key head together. llama.cpp deals them out in turn."""
        keys, heads = self.architecture.config.linear_num_key_heads, self.architecture.config.linear_num_value_heads
        return values.reshape(lines, keys, heads // keys, -1).swapaxes(1, 2).reshape(values.shape)


def adapted_matrices(architecture: Architecture, adapter: Adapter) -> Iterator[tuple[str, str, slice]]:
    """Each one's name, the module whose LoRA applies to it, and its share of that module's outputs."""
    for block in architecture.blocks:
        for path in block.matrices:
            module, outputs = block.adapted_as(path, interleaved=architecture.family.interleaved_experts)
            if f"{block.prefix}.{module}" in adapter.scales:
                yield f"{block.prefix}.{path}.weight", f"{block.prefix}.{module}", outputs
