"""The interface of an export format: what it can hold, how it is written, and how it is read back for the check.

To add one, subclass `AdapterFormat` or `ModelFormat` in a file of its own and list it in `export.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source, open_source
from macft.convert.request import Request
from macft.convert.stops import stop_tokens
from macft.convert.weight_check import wrong_tensor, wrong_update
from macft.errors import MacftError
from macft.models.identity import is_same_model
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS
from macft.notices import notice, say
from macft.ownership.outputs import OutputFolder

CHECKED_TOKENS = 64
"""The length of each input on which an export is compared with its source."""
SAMPLE_TEXTS = [
    "What is the capital of France? Answer in one word.",
    "def add(a, b):\n    return a + b  # 12 + 30 = 42",
    "Das Café öffnet um neun. 你好，世界。",
]
_FLOAT32_BELOW_PARAMETERS = 500_000_000


class CheckFailed(MacftError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The export failed its check, and was not kept: {reason}.")


def refuse_wrong(tensor: str | None) -> None:
    if tensor:
        raise CheckFailed(f"{tensor} is not what the source's values round to")


@dataclass(frozen=True)
class Library:
    """The library that an export is for, and in which the check loads it."""

    name: str
    backend: str | None = None
    """The backend that can call it. None if macft cannot."""

    @property
    def package(self) -> str:
        return self.name.replace("-", "_")


class Destination(Protocol):
    def check(self) -> None:
        """Refuses a place where the export would replace what it may not."""

    def staged(self) -> AbstractContextManager[Path]:
        """Yields an empty folder. Its files are put in place if the block ends without an error."""


class ExportFormat(ABC):
    name: ClassVar[str]
    """As in `--to`."""
    library: ClassVar[Library]
    is_adapter: ClassVar[bool]
    quantizations: ClassVar[Mapping[str, int]] = {}
    """The values that `--quantize` takes, with their bits. 0 is no quantization."""

    @abstractmethod
    def request(self, source: Source, bits: int | None, dtype: str, merge_into: str) -> Request:
        """Resolves each `auto`. Refuses a source that this format cannot hold."""

    def destination(self, request: Request, out: Path, overwrite: bool, inputs: Sequence[Path]) -> Destination:
        return OutputFolder(out, overwrite, [*inputs, Path.cwd()])

    def disk_bytes(self, request: Request) -> int:
        """What writing needs, where that is much."""
        return 0

    @abstractmethod
    def write(self, request: Request, folder: Path) -> None: ...

    @abstractmethod
    def read_back(self, request: Request, folder: Path) -> tuple[Weights, Adapter]:
        """The model that was written. Raises `CheckFailed` if a tensor or a setting is not the source's."""

    def merges_lora(self, request: Request) -> bool:
        return False

    def rounding(self, request: Request) -> str | int:
        """The float type or the bits that decide how far its outputs may be from the source's."""
        return request.quantize or request.dtype

    def why_library_cannot_load(self, request: Request) -> str | None:
        """Where the export is right, and the check must still go without its library."""
        return None


class AdapterFormat(ExportFormat):
    is_adapter = True

    def request(self, source: Source, bits: int | None, dtype: str, merge_into: str) -> Request:
        if source.adapter.whole or not (source.adapter.scales or source.model.tables):
            kind = "fully tuned" if source.is_tuned else "plain"
            raise MacftError(
                f"This is a {kind} model, with no adapter to write as {self.name}. Whole models go to hf, mlx or gguf."
            )
        if source.bits and not source.model.architecture.stored_bits:
            notice(
                f"This adapter was trained on {source.bits}-bit weights. Its outputs differ a little on the originals."
            )
        return Request(source, None, "float32", "original")

    def read_back(self, request: Request, folder: Path) -> tuple[Weights, Adapter]:
        source = request.source
        reopened = open_source(str(folder), source.model.name, compares_base=False)
        _check_same_tokenizer_and_config(source, reopened)
        refuse_wrong(wrong_update(source.adapter, reopened.adapter))
        return reopened.model.weights(), reopened.adapter


class ModelFormat(ExportFormat):
    """A whole model, with any adapter merged into it."""

    is_adapter = False

    def request(self, source: Source, bits: int | None, dtype: str, merge_into: str) -> Request:
        if dtype == "auto":
            dtype = _default_dtype(source, bits)
        return Request(source, bits, dtype, self._base_to_merge_into(source, bits, merge_into))

    def disk_bytes(self, request: Request) -> int:
        bytes_per_weight = (request.quantize + 0.5) / 8 if request.quantize else FLOATS[request.dtype].itemsize
        return int(request.source.model.architecture.parameters * bytes_per_weight)

    def read_back(self, request: Request, folder: Path) -> tuple[Weights, Adapter]:
        source = request.source
        reopened = open_source(str(folder), compares_base=False)
        weights = self.stored_weights(request, reopened)
        _check_same_tokenizer_and_config(source, reopened)
        has_stops = source.has_lm_head and has_tokenizer(source.model.tokenizer_folder)
        if has_stops and reopened.model.tokenizer.model_stops != set(stop_tokens(source)):
            raise CheckFailed("it would stop at other tokens")
        refuse_wrong(wrong_tensor(request, weights, self.rounded))
        return weights, reopened.adapter

    def merges_lora(self, request: Request) -> bool:
        return bool(request.source.adapter.scales)

    def stored_weights(self, request: Request, reopened: Source) -> Weights:
        """Those of the export, under the source's names."""
        return reopened.model.weights()

    def rounded(self, request: Request, name: str, values: np.ndarray) -> np.ndarray:
        """What a tensor should read back as, in float32. It shares no code with the writer, whose faults must show."""
        return as_float32(values.astype(FLOATS[request.dtype], copy=False))

    def rounds_as_in_training(self, source: Source, bits: int | None) -> bool:
        """Whether it quantizes to the very grid that the source's base was quantized to."""
        return False

    def _base_to_merge_into(self, source: Source, bits: int | None, asked: str) -> str:
        if not source.bits:
            return "original"
        has_original = not source.model.architecture.stored_bits
        if asked == "original" and not has_original:
            raise MacftError("This adapter's base is stored quantized. Name the original weights with --base MODEL.")
        if asked == "auto":
            # Dequantized weights lie on that grid, and rounding to it again would take a small update away.
            asked = "original" if has_original and self.rounds_as_in_training(source, bits) else "dequantized"
        if source.adapter.scales:
            trained_on = ", which the adapter was trained on" if asked == "dequantized" else ""
            say(f"Merging into the {asked} weights{trained_on} (--merge-into).")
        return asked


def _default_dtype(source: Source, bits: int | None) -> str:
    architecture = source.model.architecture
    is_small = architecture.parameters < _FLOAT32_BELOW_PARAMETERS and source.is_tuned and not bits
    return "float32" if is_small or architecture.stored_dtype not in FLOATS else architecture.stored_dtype


def _check_same_tokenizer_and_config(source: Source, reopened: Source) -> None:
    if has_tokenizer(source.model.tokenizer_folder):
        tokens = reopened.model.tokenizer.encode(SAMPLE_TEXTS)
        if tokens != source.model.tokenizer.encode(SAMPLE_TEXTS):
            raise CheckFailed("its tokenizer gives other tokens")
    if not is_same_model(reopened.model.architecture, source.model.architecture):
        raise CheckFailed("its config describes another model")
