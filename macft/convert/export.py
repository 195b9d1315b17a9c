"""Exporting: choose, write beside the target, check, and only then put it in place."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from macft.adapters.source import Source
from macft.convert.format import ExportFormat
from macft.convert.gguf.adapter import GgufAdapterFormat
from macft.convert.gguf.model import GgufFormat
from macft.convert.hf import HfFormat
from macft.convert.mlx_adapter import MlxAdapterFormat
from macft.convert.mlx_model import MlxFormat
from macft.convert.peft import PeftFormat
from macft.convert.request import Request
from macft.convert.verification import verify
from macft.errors import MacftError, listing, require_utf8, suggestion
from macft.files import require_space
from macft.models.weights.tensor_files import FLOATS
from macft.notices import say
from macft.ownership.outputs import OutputFolder

FORMATS: dict[str, ExportFormat] = {
    export_format.name: export_format
    for export_format in (PeftFormat(), MlxAdapterFormat(), GgufAdapterFormat(), HfFormat(), MlxFormat(), GgufFormat())
}


def export_source(
    source: Source, to: str, out: Path, *, quantize: int | str | None, dtype: str, merge_into: str, overwrite: bool
) -> dict[str, Any]:
    """Returns the check."""
    to = to.lower()
    if to not in FORMATS:
        raise MacftError(f"There is no format {to}. There are {listing(FORMATS)}.{suggestion(to, FORMATS)}")
    export_format = FORMATS[to]
    request = _request(export_format, source, str(quantize or "none").lower(), dtype.lower(), merge_into.lower())
    source_folders = [folder for folder in (source.model.files.folder, source.folder, source.run) if folder]
    destination = export_format.destination(request, out, overwrite, [*source_folders, *source.files])
    if not isinstance(destination, OutputFolder):
        request = replace(request, file_name=out.name)
    destination.check()
    require_utf8(out, "--out")
    require_space([(out, export_format.disk_bytes(request), "the export")])
    with destination.staged() as draft:
        export_format.write(request, draft)
        say("Written. Loading it again to check it.")
        return verify(export_format, request, draft)


def _request(export_format: ExportFormat, source: Source, quantize: str, dtype: str, merge_into: str) -> Request:
    offered = {**export_format.quantizations, "none": 0}
    if quantize not in offered:
        raise MacftError(f"--quantize cannot be {quantize} for {export_format.name}. It takes {listing(offered)}.")
    if dtype not in ("auto", *FLOATS) or merge_into not in ("auto", "dequantized", "original"):
        raise MacftError(f"--dtype takes {listing(FLOATS)}, and --merge-into takes dequantized or original.")
    return export_format.request(source, offered[quantize] or None, dtype, merge_into)
