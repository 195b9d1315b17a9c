"""What is to be exported: first as the user asked for it, and then with every choice made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.convert.calibration.examples import CalibrationData
from macft.json_types import JsonObject
from macft.models.embeddings import embedding_modules
from macft.models.hub import hub_id
from macft.models.weights.quantization import Quantized
from macft.models.weights.store import Weights
from macft.recipe import Machine

DEFAULT_MIN_KEPT = 0.8


@dataclass(frozen=True)
class ExportOptions:
    """The options of `macft export` as the user gave them, in lower case. `dtype` and `merge_into` may be `auto`."""

    out: Path
    quantize: str
    dtype: str
    merge_into: str
    overwrite: bool
    separate_adapter: bool = False
    min_kept: float | None = None
    data: object = None
    """The rows to calibrate on, in any form that a recipe's `data.train` takes."""
    data_settings: JsonObject = field(default_factory=dict)
    """The `data.*` settings that say how to read those rows."""
    machine: Machine = field(default_factory=Machine)


@dataclass(frozen=True)
class ExportRequest:
    """A source, and how to write it. `ExportFormat.make_request` builds one from the user's options."""

    source: Source
    bits: int | None
    """The bits that the export's weights are quantized to, or None if they stay floats."""
    dtype: str
    """The float type of the weights that are not quantized."""
    merge_into: str
    """Which base the adapter of a quantized run goes into: the `dequantized` weights, or the `original` ones."""
    file_name: str | None = None
    """The name of the file to write, if `--out` names a file and not a folder."""
    separate_adapter: bool = False
    """Whether the base is written as it was trained on, with the adapter beside it and nothing merged."""
    has_tower: bool = False
    """Whether the export holds the vision tower, with any LoRA merged in, and so can be shown images."""
    machine: Machine = field(default_factory=Machine)
    """Where the model is run, for calibration and for the check."""
    calibration: CalibrationData | None = None
    """The examples to calibrate and check on. It is None unless `is_calibrated`, and where no backend is installed."""
    min_kept: float = DEFAULT_MIN_KEPT
    """The share of the tuning that a calibrated export must keep. With 0, any share passes."""
    rounded: Mapping[str, Quantized] = field(default_factory=dict)
    """The merged matrices that calibration has quantized, by name. Any other is rounded to the nearest value."""

    @property
    def is_calibrated(self) -> bool:
        """Whether a language model's merged weights are quantized, which takes examples to do well."""
        return bool(self.bits) and not self.separate_adapter and self.source.has_lm_head

    @cached_property
    def base(self) -> Weights:
        """The base model's weights, with any changes to the embedding and the head already applied.

        With `merge_into` at `dequantized`, they come quantized as in training, and the merge dequantizes them.
        """
        if self.merge_into == "dequantized":
            return self.source.model.weights(self.source.bits)
        return self.source.model.weights()

    @property
    def tower_tensors(self) -> list[str]:
        """The names of the tower's and the projector's tensors, if the export holds them."""
        return list(self.base.spec.tower_shapes.tensors) if self.has_tower else []

    @property
    def tower_parameters(self) -> int:
        return sum(math.prod(self.base.stored[name].shape) for name in self.tower_tensors)

    @property
    def keeps_four_bit_codes(self) -> bool:
        """Whether a 4-bit export can copy the quantized values of a base of 4 bits or fewer, without rounding again."""
        is_unmerged = self.separate_adapter or not self.source.adapter.changes_blocks
        return is_unmerged and self.bits == 4 and self.source.bits is not None and self.source.bits <= 4

    @property
    def protected_paths(self) -> list[Path]:
        """The folders and files that the source is made of, which the export must not replace."""
        source = self.source
        folders = (source.model.files.folder, source.folder, source.run)
        return [folder for folder in folders if folder] + source.files

    @property
    def merged_metadata(self) -> AdapterMetadata:
        """The macft.json of a merged model, which names the model that it came from and does not depend on it."""
        metadata = self.source.metadata
        base_model = metadata.base_model or hub_id(self.source.model.name)
        return replace(metadata, quantize=None, base=None, base_model=base_model)

    def without_block_changes(self) -> Self:
        """Returns the same request with the adapter's changes to the blocks left out."""
        source = replace(self.source, adapter=self.source.adapter.without_block_changes())
        return replace(self, source=source)

    def is_embedding_or_head(self, name: str) -> bool:
        """Tells whether the named tensor has a row for each token of the vocabulary."""
        module = name.removesuffix(".weight")
        return module in embedding_modules(self.base) or module == self.base.spec.lm_head

    def is_block_matrix(self, name: str) -> bool:
        """Tells whether the named tensor is the weight of a block's linear layer, or of its experts."""
        return name.removesuffix(".weight") in self._block_matrices

    @cached_property
    def _block_matrices(self) -> set[str]:
        return {f"{block.prefix}.{path}" for block in self.base.spec.blocks for path in block.matrices}
