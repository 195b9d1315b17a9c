"""The steps of an export: validate the request, write a draft, verify the draft, and only then put it in place."""

from macft.adapters.source import Source
from macft.convert.formats.registry import format_named
from macft.convert.request import ExportOptions
from macft.convert.verification.verify import CheckResult, verify
from macft.errors import require_utf8
from macft.files import require_space
from macft.notices import say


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

    with destination.staged() as draft_folder:
        export_format.write(request, draft_folder)
        say("Written. Loading it again to check it.")
        return verify(export_format, request, draft_folder)
