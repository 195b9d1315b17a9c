"""The interface of an export format: how it validates a request, is written, is read back, and appears on the Hub.

To add a format, subclass `AdapterFormat` or `ModelFormat` in a file of its own, and list it in `registry.py`.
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
from macft.backends.registry import any_backend_installed
from macft.convert.formats.usage import UsageContext
from macft.convert.quantizing.grid import Grid
from macft.convert.request import ExportOptions, ExportRequest
from macft.convert.tower import is_for_images
from macft.convert.verification import contents
from macft.errors import MacftError, listing
from macft.models.weights.quantization import Weight, as_float32
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import FLOATS
from macft.notices import notice, say
from macft.ownership.outputs import OutputFolder

# A tuned model below this size is exported in float32, which keeps all of its tuning and costs little disk.
_FLOAT32_BELOW_PARAMETERS = 500_000_000
# Each group of 64 quantized weights also has a 16-bit scale and a 16-bit bias.
_SCALE_BITS_PER_WEIGHT = 0.5


@dataclass(frozen=True)
class Library:
    """The library that an export is for. The check loads the export in it where it can."""

    name: str
    hub_name: str
    """The `library_name` that a model card gives for it."""
    backend: str | None = None
    """The backend in whose framework it runs, `torch` or `mlx`. It is None if the check cannot run it."""

    @property
    def package(self) -> str:
        """The name by which Python imports it."""
        return self.name.replace("-", "_")


class Destination(Protocol):
    """The place that an export goes to: a folder, or a single file and those that belong beside it."""

    def check(self) -> None:
        """Refuses a place where the export would replace something that it may not."""

    def staged(self) -> AbstractContextManager[Path]:
        """Yields an empty draft folder. Its files are put in place if the block ends without an error."""


class ExportFormat(ABC):
    """One value of `macft export --to`. The methods stand in the order in which an export and a push call them."""

    name: ClassVar[str]
    library: ClassVar[Library]
    is_adapter: ClassVar[bool]
    quantizations: ClassVar[Mapping[str, int | None]] = {"none": None}
    """The values that `--quantize` takes, and the bits that each stands for."""
    separate_adapter_bits: ClassVar[int | None] = None
    """The bits at which it can write the base with the adapter beside it, for `--separate-adapter`."""
    upload_globs: ClassVar[tuple[str, ...]]
    """The files that a push may upload, apart from the tokenizer and macft.json."""
    written_files: ClassVar[str]
    """A regular expression for the weights and configs that `write` makes.

    A push that replaces an earlier one deletes such files from the Hub's repository, unless it uploads them again.
    """

    @property
    def image_library(self) -> Library:
        """The library in which the export is shown images."""
        return self.library

    # Validating the request

    def check_options(self, options: ExportOptions) -> None:
        """Refuses a value that this format does not know, and options that do not go together."""
        if options.quantize not in self.quantizations:
            raise MacftError(
                f"--quantize cannot be {options.quantize} for {self.name}. It takes {listing(self.quantizations)}."
            )
        if options.dtype not in ("auto", *FLOATS):
            raise MacftError(f"--dtype cannot be {options.dtype}. It takes {listing(FLOATS)}.")
        if options.merge_into not in ("auto", "dequantized", "original"):
            raise MacftError(f"--merge-into cannot be {options.merge_into}. It takes dequantized or original.")

        bits = self.quantizations[options.quantize]
        if options.separate_adapter and (not bits or bits != self.separate_adapter_bits):
            raise MacftError("--separate-adapter applies only to --to gguf --quantize 4.")
        if not bits and (options.data is not None or options.min_kept is not None):
            raise MacftError("--data and --min-kept apply only to a quantized export: mlx or gguf, with --quantize.")
        if options.min_kept is not None and not 0 <= options.min_kept <= 1:
            raise MacftError(f"--min-kept cannot be {options.min_kept:g}. It is a share from 0 to 1, such as 0.5.")

    @abstractmethod
    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        """Resolves each `auto` among the options, and refuses a kind of source that this format cannot hold."""

    def destination(self, request: ExportRequest, options: ExportOptions) -> Destination:
        """Returns the place that the export goes to."""
        return OutputFolder(options.out, options.overwrite, [*request.protected_paths, Path.cwd()])

    def disk_bytes(self, request: ExportRequest) -> int:
        """Estimates the free disk space that writing needs. It is 0 for an export too small to matter."""
        return 0

    # Calibrating, for a format that quantizes

    def check_model(self, request: ExportRequest) -> None:
        """Refuses a model that `write` would refuse, so that it is not calibrated in vain."""
        return None

    def grids(self, request: ExportRequest) -> dict[str, Grid]:
        """Returns the grid of each matrix that calibration is to round, by its weight's name."""
        return {}

    # Writing

    @abstractmethod
    def write(self, request: ExportRequest, folder: Path) -> None:
        """Writes the export into an empty folder. It refuses a model that the library would run wrongly."""

    # Checking what was written

    @abstractmethod
    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        """Returns the model in `folder`. Raises `CheckFailed` if a tensor or a setting differs from the source's."""

    def merges_lora(self, request: ExportRequest) -> bool:
        """Tells whether the export adds LoRA's updates into the base's weights."""
        return False

    def precision(self, request: ExportRequest) -> str | int:
        """Returns the float type or the bits that decide how far the export's outputs may be from the source's."""
        return request.bits or request.dtype

    def why_library_check_is_skipped(self, request: ExportRequest) -> str | None:
        """Returns the reason, if the library cannot reproduce this export's outputs although the export is right."""
        return None

    def reads_images(self, request: ExportRequest) -> bool:
        """Tells whether the export can be shown images in `image_library`."""
        return request.has_tower

    def why_image_check_is_skipped(self, request: ExportRequest) -> str | None:
        """Does what `why_library_check_is_skipped` does, for `image_library` and an input with an image."""
        return self.why_library_check_is_skipped(request)

    # On the Hub

    @abstractmethod
    def recognizes(self, files: Sequence[Path]) -> bool:
        """Tells whether these files are in this format, given that no format before it in the registry claims them."""

    def with_required_files(self, files: Sequence[Path]) -> list[Path]:
        """Returns `files` and any others that must be uploaded with them."""
        return list(files)

    def replaces_earlier_push(self, files: Sequence[Path]) -> bool:
        """Tells whether these files take the place of an earlier push's model. If not, they are added beside it."""
        return True

    @abstractmethod
    def usage_snippet(self, context: UsageContext) -> str:
        """Returns a Markdown code block for the model card, which loads the upload and runs it."""


class AdapterFormat(ExportFormat):
    """A format that holds only the adapter, and needs the base model beside it."""

    is_adapter = True

    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        has_adapter = source.adapter.scales or source.model.embedding_changes
        if source.adapter.fully_trained or not has_adapter:
            kind = "fully tuned" if source.is_tuned else "plain"
            raise MacftError(
                f"This is a {kind} model, so it has no adapter to write as {self.name}. Export it to hf, mlx or gguf."
            )
        if source.bits and not source.model.spec.stored_bits:
            notice(
                f"This adapter was trained on {source.bits}-bit weights. Its outputs differ a little on the originals."
            )
        return ExportRequest(source, bits=None, dtype="float32", merge_into="original")

    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        source = request.source
        reopened = open_source(str(folder), source.model.name, verify_base=False)
        contents.check_tokenizer_and_config(source, reopened)
        contents.check_adapter(source.adapter, reopened.adapter)
        return reopened.model.weights(), reopened.adapter


class ModelFormat(ExportFormat):
    """A format that holds a complete model, with any adapter merged into it."""

    is_adapter = False

    def make_request(self, source: Source, options: ExportOptions) -> ExportRequest:
        bits = self.quantizations[options.quantize]
        dtype = options.dtype
        if dtype == "auto":
            dtype = _default_dtype(source, bits)
        merge_into = self._choose_base(source, bits, options.merge_into)
        return ExportRequest(source, bits, dtype, merge_into, has_tower=self.holds_tower(source))

    def holds_tower(self, source: Source) -> bool:
        """Tells whether the source's vision tower goes into the export."""
        return is_for_images(source)

    def quantizes_as_in_training(self, source: Source, bits: int | None) -> bool:
        """Tells whether the export is quantized to the very grid that the base was quantized to in training."""
        return False

    def _choose_base(self, source: Source, bits: int | None, merge_into: str) -> str:
        """Resolves `--merge-into` to `original` or `dequantized`."""
        if not source.bits:
            return "original"
        has_original = not source.model.spec.stored_bits
        if merge_into == "original" and not has_original:
            raise MacftError("This adapter's base is stored quantized. Name the original weights with --base MODEL.")
        # Without a backend, the merged weights can only be rounded to the nearest value.
        is_rounded_plainly = bool(bits and source.adapter.scales) and not any_backend_installed()
        if is_rounded_plainly and not has_original:
            raise MacftError(
                "This adapter's base is stored quantized, so plain rounding would erase most of the tuning. "
                "Install mlx or torch, which calibrate the rounding. Or name the original weights with --base MODEL, "
                "or leave out --quantize."
            )
        if merge_into == "auto":
            # Dequantized weights already lie on that grid, so rounding to it again would erase a small update.
            would_erase_update = is_rounded_plainly or self.quantizes_as_in_training(source, bits)
            merge_into = "original" if has_original and would_erase_update else "dequantized"
        if source.adapter.scales:
            remark = ", which the adapter was trained on" if merge_into == "dequantized" else ""
            say(f"Merging into the {merge_into} weights{remark} (--merge-into).")
        return merge_into

    def disk_bytes(self, request: ExportRequest) -> int:
        parameters = request.source.model.spec.parameters
        tower_bytes = request.tower_parameters * FLOATS[request.dtype].itemsize
        if request.bits:
            return int(parameters * (request.bits + _SCALE_BITS_PER_WEIGHT) / 8) + tower_bytes
        return parameters * FLOATS[request.dtype].itemsize + tower_bytes

    def read_back(self, request: ExportRequest, folder: Path) -> tuple[Weights, Adapter]:
        reopened = open_source(str(folder), verify_base=False)
        weights = self.exported_weights(request, reopened)
        contents.check_tokenizer_and_config(request.source, reopened)
        contents.check_stop_tokens(request.source, reopened)
        contents.check_merged_tensors(request, weights, self.rounded)
        contents.check_tower(request, weights)
        return weights, reopened.adapter

    def exported_weights(self, request: ExportRequest, reopened: Source) -> Weights:
        """Returns the weights of the reopened export, under the names that they have in the source."""
        return reopened.model.weights()

    def rounded(self, request: ExportRequest, name: str, weight: Weight) -> np.ndarray:
        """Returns what some rows of a merged tensor should read back as, in float32.

        It shares no code with the writer, so that the writer's faults show.
        """
        return as_float32(as_float32(weight).astype(FLOATS[request.dtype], copy=False))

    def merges_lora(self, request: ExportRequest) -> bool:
        return bool(request.source.adapter.scales)


def _default_dtype(source: Source, bits: int | None) -> str:
    """Returns float32 for a small tuned model that is not to be quantized, and otherwise the base's float type."""
    spec = source.model.spec
    is_small = spec.parameters < _FLOAT32_BELOW_PARAMETERS
    if is_small and source.is_tuned and not bits:
        return "float32"
    if spec.stored_dtype in FLOATS:
        return spec.stored_dtype
    return "float32"


def has_config_and_weights(files: Sequence[Path], config_name: str) -> bool:
    """Tells whether the files include the named config and at least one safetensors file."""
    has_config = any(file.name == config_name for file in files)
    return has_config and any(file.suffix == ".safetensors" for file in files)
