"""The check of an export. It is read back and compared with its source, and then loaded in its own library."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from macft.backends.backend import Backend
from macft.backends.devices import Device
from macft.backends.registry import BACKENDS
from macft.convert.formats.base import ExportFormat, Library
from macft.convert.request import ExportRequest
from macft.convert.tower import is_for_images
from macft.convert.verification.contents import CheckFailed
from macft.convert.verification.image_input import sample_image_input
from macft.convert.verification.measuring import Model
from macft.convert.verification.outputs import checking_device, image_outputs, model_outputs, sample_inputs
from macft.convert.verification.tuning_kept import NOT_MEASURED, TuningKept, check_tuning_kept
from macft.data.examples import Tokens
from macft.errors import first_line, is_importable
from macft.notices import notice

# The largest relative gap in the outputs, by float type or by bits. Weights that are rounded as they should be can
# still be too coarse for a model, so an export past these gaps is refused.
_TOLERANCES: dict[str | int, float] = {
    "float32": 1e-3,
    "float16": 0.03,
    "bfloat16": 0.15,
    8: 0.2,
    6: 0.4,
    5: 0.6,
    4: 0.8,
    3: 1.2,
    2: 1.5,
}
# The library runs the very same weights, but mlx-lm rounds Gemma 3's embedding scale to bfloat16.
_LIBRARY_TOLERANCE = 0.01
# A library loads the whole model at once, which for a larger one would need more memory than training did.
_MAX_PARAMETERS_FOR_LIBRARY = 600_000_000
_WARN_BELOW_TUNING_SURVIVED = 0.8
# Outputs narrower than this are taken for a classifier's logits.
_MIN_VOCABULARY = 200


class CheckResult(TuningKept):
    """What the check of an export found. It is `check` in the output of `macft export --json`."""

    passed: bool
    """Always true, since a check that fails raises `CheckFailed`."""
    max_gap: float | None
    """The largest difference between an output of the export and the source's."""
    relative_gap: float | None
    """The root mean square of those differences, over that of the source's outputs."""
    tolerance: float
    """The largest `relative_gap` that passes at the export's precision."""
    inputs: int
    """How many sequences both models were run on."""
    merged_into: str | None
    """For a quantized run, the base that its adapter was merged into: `dequantized` or `original`."""
    library: str | None
    """The library in which the export was loaded too, if it was."""
    library_gap: float | None
    """The relative gap between the export's outputs in that library and in macft."""
    image_gap: float | None
    """For a model that is for images, the relative gap between its outputs and the source's after a picture."""
    image_library: str | None
    """The library in which it was shown that picture too, if it was."""
    image_library_gap: float | None
    """The relative gap between its outputs after the picture in that library and in macft."""
    not_checked: list[str]
    """What could not be checked, and why."""


def verify(export_format: ExportFormat, request: ExportRequest, folder: Path) -> CheckResult:
    """Checks the export in `folder`, and raises `CheckFailed` if it differs from its source."""
    source = request.source
    sequences = sample_inputs(source)

    # 1. Compare every tensor and setting with the source's.
    exported_weights, exported_adapter = export_format.read_back(request, folder)
    check = _result_without_outputs(export_format, request)

    # 2. Run both models in macft, and compare their outputs.
    device = checking_device(request.base, export_format.library.backend, request.machine)
    if not device:
        check["not_checked"].append("Its outputs: running it needs mlx or torch installed. Each tensor was checked")
        if request.is_calibrated:
            check["not_checked"].append(
                "The share of the tuning kept: with no backend to calibrate them, the weights were rounded to the "
                "nearest value"
            )
        return check
    # Calibration at the run's own bits aims at the weights that training had. The originals would take more memory too.
    is_as_trained = request.calibration and request.bits == source.bits
    source_weights = source.model.weights(source.bits) if is_as_trained else request.base
    outputs_of = partial(model_outputs, sequences=sequences, device=device, has_lm_head=source.has_lm_head)
    source_outputs = outputs_of(source_weights, source.adapter, load_checks=True)
    exported_outputs = outputs_of(exported_weights, exported_adapter)
    gap = _relative_gap(exported_outputs, source_outputs)
    if not gap <= check["tolerance"]:  # Written so that NaN fails.
        raise CheckFailed(f"its outputs are {gap:.1%} off, and {check['tolerance']:.1%} is allowed")
    check["inputs"] = len(sequences)
    check["max_gap"] = float(np.abs(exported_outputs - source_outputs).max())
    check["relative_gap"] = gap

    exported = Model(exported_weights, exported_adapter)
    if export_format.reads_images(request) and is_for_images(source):
        _check_with_image(
            export_format, request, folder, Model(source_weights, source.adapter), exported, device, check
        )

    # 3. Measure how much of the tuning survived rounding.
    is_rounded = request.bits or request.dtype != "float32"
    if request.calibration:
        offered_bits = export_format.quantizations.values()
        check.update(check_tuning_kept(request, exported, device, offered_bits, check["not_checked"]))
    elif source.adapter.changes_blocks and is_rounded:
        check["tuning_survived"] = _tuning_survived(request, sequences, device, exported_outputs, source_outputs)
        check["kept_by"] = "logits"

    # 4. Run the same files in the library that they are for.
    library_name = export_format.library.name
    try:
        library_outputs = _outputs_in_library(export_format, request, folder, sequences)
    except _LibraryCheckSkipped as reason:
        check["not_checked"].append(f"Loading in {library_name}: {reason}")
        return check
    library_gap = _relative_gap(library_outputs, exported_outputs)
    if not library_gap <= _LIBRARY_TOLERANCE:
        raise CheckFailed(f"in {library_name}, its outputs are {library_gap:.1%} off")
    check["library"] = library_name
    check["library_gap"] = library_gap
    return check


def _check_with_image(
    export_format: ExportFormat,
    request: ExportRequest,
    folder: Path,
    source: Model,
    exported: Model,
    device: Device,
    check: CheckResult,
) -> None:
    """Shows one picture to the source and to the export, in macft and then in the export's library."""
    tokens = sample_image_input(request.source)
    exported_outputs = image_outputs(*exported, tokens, device)
    gap = _relative_gap(exported_outputs, image_outputs(*source, tokens, device))
    if not gap <= check["tolerance"]:
        raise CheckFailed(f"after an image, its outputs are {gap:.1%} off, and {check['tolerance']:.1%} is allowed")
    check["image_gap"] = gap

    library_name = export_format.image_library.name
    try:
        library_outputs = _image_outputs_in_library(export_format, request, folder, tokens)
    except _LibraryCheckSkipped as reason:
        if export_format.image_library != export_format.library:  # Else the check on text gives the same reason.
            check["not_checked"].append(f"Loading in {library_name}: {reason}")
        return
    library_gap = _relative_gap(library_outputs[-len(exported_outputs) :], exported_outputs)
    if not library_gap <= _LIBRARY_TOLERANCE:
        raise CheckFailed(f"in {library_name}, its outputs after an image are {library_gap:.1%} off")
    check["image_library"] = library_name
    check["image_library_gap"] = library_gap


def _result_without_outputs(export_format: ExportFormat, request: ExportRequest) -> CheckResult:
    """Returns the result for an export whose tensors are right, and which has not been run yet."""
    merges_quantized_run = request.source.bits and export_format.merges_lora(request)
    return CheckResult(
        passed=True,
        max_gap=None,
        relative_gap=None,
        tolerance=_TOLERANCES[export_format.precision(request)],
        inputs=0,
        **NOT_MEASURED,
        merged_into=request.merge_into if merges_quantized_run else None,
        library=None,
        library_gap=None,
        image_gap=None,
        image_library=None,
        image_library_gap=None,
        not_checked=[],
    )


def _relative_gap(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the root mean square of the difference over that of `expected`. Both are (rows, outputs)."""
    # A classifier's few logits may all be near zero, and then they are no measure of scale.
    min_scale = 1.0 if expected.shape[1] < _MIN_VOCABULARY else 1e-12
    squared_scale = max(min_scale, np.square(expected).mean())
    squared_error = np.square(actual - expected).mean()
    return float(np.sqrt(squared_error / squared_scale))


def _tuning_survived(
    request: ExportRequest,
    sequences: list[np.ndarray],
    device: Device,
    exported_outputs: np.ndarray,
    tuned_outputs: np.ndarray,
) -> float | None:
    """Returns how far the export's outputs lie along the line from the untuned model's (0) to the tuned model's (1).

    It is None if the tuning has no effect on these sequences.
    """
    untuned = request.source.adapter.without_block_changes()
    untuned_outputs = model_outputs(request.base, untuned, sequences, device, has_lm_head=request.source.has_lm_head)

    exported_change = exported_outputs - untuned_outputs
    tuned_change = tuned_outputs - untuned_outputs
    if tuned_change.shape[1] > 1:  # Adding the same amount to every logit changes nothing.
        tuned_change = tuned_change - tuned_change.mean(axis=1, keepdims=True)
    squared_norm = float(np.square(tuned_change).sum())
    if not squared_norm:
        return None
    share = float((exported_change * tuned_change).sum()) / squared_norm
    if share < _WARN_BELOW_TUNING_SURVIVED:
        notice(f"Only {max(share, 0):.0%} of the tuning survived the rounding. Use more bits, or export the adapter.")
    return share


class _LibraryCheckSkipped(Exception):
    """The export cannot be run in its library here, through no fault of its own. The message says why."""


def _outputs_in_library(
    export_format: ExportFormat, request: ExportRequest, folder: Path, sequences: list[np.ndarray]
) -> np.ndarray:
    """Returns the outputs of the exported files in the stock library that they are for."""
    library = export_format.library
    backend = _library_backend(library, request, export_format.why_library_check_is_skipped(request))
    source = request.source
    folders = _model_and_adapter_folders(export_format, request, folder)
    with _failing_if_unloadable(library):
        outputs = backend.reference_outputs(
            *folders, source.output, source.metadata.labels, sequences, source.model.spec.vocab_size
        )
    if outputs is None:
        raise _LibraryCheckSkipped("it cannot read the base as it is stored; export the base to mlx first")
    return outputs


def _image_outputs_in_library(
    export_format: ExportFormat, request: ExportRequest, folder: Path, tokens: Tokens
) -> np.ndarray:
    """Does what `_outputs_in_library` does, for one sequence with one image."""
    library = export_format.image_library
    backend = _library_backend(library, request, export_format.why_image_check_is_skipped(request))
    source = request.source
    folders = _model_and_adapter_folders(export_format, request, folder)
    with _failing_if_unloadable(library):
        return backend.reference_image_outputs(*folders, source.metadata.labels, tokens, source.model.spec.vocab_size)


def _library_backend(library: Library, request: ExportRequest, reason_to_skip: str | None) -> Backend:
    """Returns the backend that runs the library, or raises `_LibraryCheckSkipped`."""
    if not library.backend:
        raise _LibraryCheckSkipped("macft read the file back itself, and did not run it or its tokenizer there")
    if not (BACKENDS[library.backend].is_installed() and is_importable(library.package)):
        raise _LibraryCheckSkipped(f"it needs {library.name} and {library.backend} installed")
    parameters = sum(math.prod(weight.shape) for weight in request.base.stored.values())
    if parameters > _MAX_PARAMETERS_FOR_LIBRARY:
        raise _LibraryCheckSkipped("it would load the whole model into memory")
    if reason_to_skip:
        raise _LibraryCheckSkipped(reason_to_skip)
    return BACKENDS[library.backend]


def _model_and_adapter_folders(
    export_format: ExportFormat, request: ExportRequest, folder: Path
) -> tuple[Path, Path | None]:
    if export_format.is_adapter:
        return request.source.model.weights().folder, folder
    return folder, None


@contextmanager
def _failing_if_unloadable(library: Library) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise CheckFailed(f"{library.name} cannot load it ({first_line(error)[:150]})") from error
