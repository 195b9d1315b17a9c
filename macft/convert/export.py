"""The steps of an export: validate the request, write a draft, verify the draft, and only then put it in place."""

from dataclasses import replace

from macft.adapters.source import Source
from macft.backends.registry import any_backend_installed
from macft.convert.calibration.examples import calibration_data
from macft.convert.formats.registry import format_named
from macft.convert.hub.quantization_record import record_quantization
from macft.convert.request import ExportOptions, ExportRequest
from macft.convert.verification.verify import CheckResult, verify
from macft.errors import require_utf8
from macft.files import require_space
from macft.notices import notice, say


def export_source(source: Source, to: str, options: ExportOptions) -> CheckResult:
    """Writes `source` in the format named `to`, and returns the result of checking what was written.

    If writing or the check fails, whatever was at `options.out` stays as it was.
    """
    export_format = format_named(to)
    export_format.check_options(options)
    request = export_format.make_request(source, options)

    destination = export_format.destination(request, options)
    destination.check()
    require_utf8(options.out, "--out")
    require_space([(options.out, export_format.disk_bytes(request), "the export")])
    request = _with_calibration(replace(request, machine=options.machine), options)

    with destination.staged() as draft_folder:
        export_format.write(request, draft_folder)
        say("Written. Loading it again to check it.")
        check = verify(export_format, request, draft_folder)
        if request.calibration:
            record_quantization(draft_folder, request, check)
        return check


def _with_calibration(request: ExportRequest, options: ExportOptions) -> ExportRequest:
    """Adds the examples that a quantized export is calibrated and checked on, and the share that it must keep."""
    if not request.is_calibrated or not any_backend_installed():
        if options.data is not None or options.min_kept is not None:
            reason = "nothing is merged" if request.separate_adapter else "neither mlx nor torch is installed"
            notice(f"--data and --min-kept have no effect, since {reason}.")
        return request
    calibration = calibration_data(request.source, options.machine, options.data, options.data_settings)
    request = replace(request, calibration=calibration)
    if options.min_kept is None:
        return request
    return replace(request, min_kept=options.min_kept)
