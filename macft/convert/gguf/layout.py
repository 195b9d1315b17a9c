"""How llama.cpp lays a model's tensors out: their names, and the order of their rows and columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np

from macft.adapters.adapter import Adapter
from macft.convert.gguf.families import gguf_family
from macft.errors import MacftError
from macft.models.spec import ModelSpec

_EXPERT_NAMES = (r"(?:.*\.)?experts\.(gate|up|down)_proj", r"ffn_\1_exps")


class GgufLayout:
    """Converts one model's tensors from transformers' layout to llama.cpp's. Each `name` is transformers'.

    Making one refuses a model that llama.cpp would compute otherwise than transformers does.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.family = gguf_family(spec)
        assert self.family.model_arch
        self._library_names = gguf.get_tensor_name_map(self.family.model_arch, spec.num_hidden_layers)
        self._name_patterns = (*self.family.tensor_names(spec.config), _EXPERT_NAMES)

    def gguf_names(self, name: str) -> list[str]:
        """Returns the file's names for a tensor. If there are two, each gets half of its rows."""
        blocks_prefix = self.spec.layers_prefix
        block_index, _, name_in_block = name.removeprefix(blocks_prefix).partition(".")
        if block_index.isdigit():
            for pattern, replacement in self._name_patterns:
                match = re.match(pattern, name_in_block)
                if match:
                    renamed = match.expand(replacement) + name_in_block[match.end() :]
                    return [f"blk.{block_index}.{part}" for part in renamed.split()]

        text_model_name = re.sub(r"^model\.(language|text)_model\.", "model.", name)
        gguf_name = self._library_names.get_name(text_model_name, (".weight", ".bias"))
        if not gguf_name:
            raise MacftError(f"GGUF has no place for the tensor {name}.")
        return [gguf_name]

    def convert_small_tensor(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns a float32 norm, gate or convolution kernel with the values and the shape that llama.cpp takes."""
        if self.family.norms_plus_one and re.search(self.family.norms_plus_one, name):
            return values + 1
        if name.endswith("A_log"):
            values = -np.exp(values)
        if re.search(r"\.(mamba|mixer)\.(A_log|D)$", name):
            return values[:, None]
        if re.search(r"\.(mamba|mixer)\.norm\.weight$", name):
            groups = self.family.header_settings(self.spec.config)["ssm.group_count"]
            assert isinstance(groups, int)
            return values.reshape(groups, -1)
        if "conv" in name and values.ndim == 3:
            return values[:, 0]  # (channels, 1, kernel_size) becomes (channels, kernel_size).
        return values

    def reorder_rows(self, name: str, values: np.ndarray) -> np.ndarray:
        """Puts a tensor's rows in llama.cpp's order. `values` may also be its encoded rows, or a LoRA's B."""
        config = self.spec.config
        if self.family.interleaved_rope and re.search(r"\.[qk]_proj\.", name):
            # Features i and i + head_dim / 2 of each head become features 2i and 2i + 1.
            head_dim = attention_head_dim(self.spec)
            halves = values.reshape(len(values) // head_dim, 2, head_dim // 2, -1)
            return halves.swapaxes(1, 2).reshape(values.shape)
        if re.search(r"linear_attn\.(in_proj_qkv|conv1d)", name):
            # The rows of the queries and the keys come first, and keep their order.
            values_start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return np.concatenate([values[:values_start], self._interleave_value_heads(values[values_start:], 1)])
        if re.search(r"linear_attn\.(in_proj_[zab]|A_log|dt_bias)", name):
            return self._interleave_value_heads(values, 1)
        return values

    def reorder_columns(self, name: str, values: np.ndarray) -> np.ndarray:
        """Puts a tensor's columns in llama.cpp's order. `values` may also be its encoded rows, or a LoRA's A."""
        if "linear_attn.out_proj" in name:
            return self._interleave_value_heads(values, len(values))
        return values

    def _interleave_value_heads(self, values: np.ndarray, outer_size: int) -> np.ndarray:
        """Reorders the value heads of a linear attention layer, within each of `outer_size` equal parts of `values`.

        transformers keeps the value heads of one key head together. In llama.cpp, the key heads take turns.
        """
        config = self.spec.config
        key_heads = config.linear_num_key_heads
        value_heads_per_key_head = config.linear_num_value_heads // key_heads
        heads = values.reshape(outer_size, key_heads, value_heads_per_key_head, -1)
        return heads.swapaxes(1, 2).reshape(values.shape)


def attention_head_dim(spec: ModelSpec) -> int:
    """Returns the head size of the first block that has attention."""
    return next(block.attention.head_dim for block in spec.blocks if block.attention)


@dataclass(frozen=True)
class AdaptedMatrix:
    """A weight matrix that LoRA applies to. The gate and up projections of experts are two matrices of one module."""

    name: str
    module: str
    """The adapter's name for the module."""
    output_rows: slice
    """The matrix's share of the rows of the module's B."""


def adapted_matrices(spec: ModelSpec, adapter: Adapter) -> Iterator[AdaptedMatrix]:
    """Yields each matrix of the model's blocks that the adapter has LoRA for."""
    interleaved = spec.family.interleaved_experts
    for block in spec.blocks:
        for path in block.matrices:
            module_path, output_rows = block.adapted_as(path, interleaved=interleaved)
            module = f"{block.prefix}.{module_path}"
            if module in adapter.scales:
                yield AdaptedMatrix(f"{block.prefix}.{path}.weight", module, output_rows)
