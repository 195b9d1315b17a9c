"""What is to be exported, with every choice made."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from macft.adapters.source import AdapterMetadata, Source
from macft.adapters.writing import write_companions
from macft.errors import MacftError
from macft.models.blocks import FLOAT32_TENSORS
from macft.models.embeddings import token_tables
from macft.models.hub import hub_id
from macft.models.weights.quantization import GROUP_SIZE, Weight, as_float32
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS

_VALUES_AT_ONCE = 1 << 24
_TABLE_BITS = 8  # The embeddings and the output head suffer most from rounding.


@dataclass(frozen=True)
class Request:
    source: Source
    quantize: int | None
    dtype: str
    merge_into: str
    """`dequantized` or `original`."""
    file_name: str | None = None
    """Where `--out` names one file, and not a folder."""

    @cached_property
    def base(self) -> Weights:
        return self.source.model.weights(self.source.bits if self.merge_into == "dequantized" else None)

    def cast(self, name: str, weight: Weight) -> np.ndarray:
        """In the export's float type."""
        if name.endswith(FLOAT32_TENSORS):
            return as_float32(weight)
        if isinstance(weight, np.ndarray) and weight.dtype == FLOATS[self.dtype]:
            return weight
        result = np.empty(weight.shape, FLOATS[self.dtype])
        height = max(
            1, _VALUES_AT_ONCE // max(1, math.prod(weight.shape[1:]))
        )  # A 70B model's head is 4 GiB in float32.
        for rows in (slice(start, start + height) for start in range(0, len(result), height)) if result.ndim else [...]:
            with np.errstate(over="ignore"):
                result[rows] = as_float32(weight[rows])
            if not np.isfinite(result[rows]).all():
                raise MacftError(f"{name} does not fit in {self.dtype}. Choose another --dtype.")
        return result

    def mlx_bits(self, name: str, inputs: int) -> int | None:
        """What an mlx export packs this weight at."""
        architecture, module = self.base.architecture, name.removesuffix(".weight")
        if not self.quantize or inputs % GROUP_SIZE:
            return None
        if self.is_table(name):
            return _TABLE_BITS
        is_latent = architecture.mlx_layout.is_latent and module.endswith(
            "kv_b_proj"
        )  # Half of it is transposed there.
        return self.quantize if self.is_matrix(name) and not is_latent else None

    def is_table(self, name: str) -> bool:
        """Whether it has a row for each token."""
        return name.removesuffix(".weight") in (*token_tables(self.base), self.base.architecture.lm_head)

    def is_matrix(self, name: str) -> bool:
        """Whether it is a block's linear layer, or its experts."""
        return name.removesuffix(".weight") in self._matrices

    @property
    def keeps_codes(self) -> bool:
        """Whether a 4-bit GGUF file can hold the base as the source has it."""
        return self.quantize == 4 and (self.source.bits or 16) <= 4

    @property
    def unmerged(self) -> "Request":
        return replace(self, source=replace(self.source, adapter=self.source.adapter.without_lora()))

    @cached_property
    def _matrices(self) -> set[str]:
        return {f"{block.prefix}.{path}" for block in self.base.architecture.blocks for path in block.matrices}

    @property
    def merged_metadata(self) -> AdapterMetadata:
        metadata = self.source.metadata
        return replace(
            metadata, quantize=None, base=None, base_model=metadata.base_model or hub_id(self.source.model.name)
        )

    def write_companions(self, folder: Path) -> None:
        write_companions(folder, replace(self.source, metadata=self.merged_metadata))
