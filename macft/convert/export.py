"""The steps of an export: validate the request, write a draft, verify the draft, and only then put it in place."""

from dataclasses import replace

from macft.adapters.source import Source
from macft.backends.registry import any_backend_installed
from macft.convert.calibration.examples import calibration_data
from macft.convert.formats.base import ExportFormat
from macft.convert.formats.registry import format_named
from macft.convert.hub.quantization_record import record_quantization
from macft.convert.quantizing.calibrate import calibrated, calibration_disk_bytes
from macft.convert.request import ExportOptions, ExportRequest
from macft.convert.tower import say_if_image_size_is_lost
from macft.convert.verification.verify import CheckResult, verify
from macft.errors import MacftError, require_utf8
from macft.files import require_space
from macft.notices import notice, quiet, say


def export_source(source: Source, to: str, options: ExportOptions) -> CheckResult:
    """Writes `source` in the format named `to`, and returns the result of checking what was written.

    If writing or the check fails, whatever was at `options.out` stays as it was.
    """
    export_format = format_named(to)
    export_format.check_options(options)
    request = export_format.make_request(source, options)

    if export_format.reads_images(request):
        say_if_image_size_is_lost(source)

    destination = export_format.destination(request, options)
    destination.check()
    require_utf8(options.out, "--out")
    _require_space(options, export_format.disk_bytes(request))
    request = _with_calibration(export_format, replace(request, machine=options.machine), options)
    grids = export_format.grids(request) if request.calibration else {}
    if grids:
        _require_space(options, export_format.disk_bytes(request) + calibration_disk_bytes(request, grids))

    with destination.staged() as draft_folder:
        with calibrated(request, grids, draft_folder) as calibrated_request:
            export_format.write(calibrated_request, draft_folder)
            say("Written. Loading it again to check it.")
            check = verify(export_format, calibrated_request, draft_folder)
        if request.calibration:
            record_quantization(draft_folder, request, check)
        return check


def _require_space(options: ExportOptions, size: int) -> None:
    require_space([(options.out, size, "the export")])


def _why_not_calibrated(request: ExportRequest) -> str:
    if request.separate_adapter:
        return "nothing is merged"
    if not request.source.has_lm_head:
        return "only a language model is calibrated"
    return "neither mlx nor torch is installed"


def _with_calibration(export_format: ExportFormat, request: ExportRequest, options: ExportOptions) -> ExportRequest:
    """Adds the examples that a quantized export is calibrated and checked on, and the share that it must keep."""
    if not request.is_calibrated or not any_backend_installed():
        if options.data is not None or options.min_kept is not None:
            notice(f"--data and --min-kept have no effect, since {_why_not_calibrated(request)}.")
        return request
    with quiet(True):  # Writing gives the same notices, but only after minutes of calibration.
        export_format.check_model(request)
    calibration = calibration_data(request.source, options.machine, options.data, options.data_settings)
    has_images = any(examples and examples.used_images() for examples in (calibration.training, calibration.check))
    if has_images and not request.has_tower:
        raise MacftError("This model was tuned on text alone, so its export has no vision tower. Name rows of text.")
    request = replace(request, calibration=calibration)
    if options.min_kept is None:
        return request
    return replace(request, min_kept=options.min_kept)
