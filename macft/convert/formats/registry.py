"""The list of export formats, and the ways of picking one."""

from collections.abc import Sequence
from pathlib import Path

from macft.adapters.source import Source
from macft.convert.formats.base import ExportFormat
from macft.convert.formats.gguf_adapter import GgufAdapterFormat
from macft.convert.formats.gguf_model import GgufFormat
from macft.convert.formats.hf import HfFormat
from macft.convert.formats.mlx_adapter import MlxAdapterFormat
from macft.convert.formats.mlx_model import MlxFormat
from macft.convert.formats.peft import PeftFormat
from macft.errors import MacftError, listing, suggestion

# `format_of_files` takes the first that matches, so a format comes before any whose files it could be taken for.
_ALL_FORMATS = (GgufAdapterFormat(), GgufFormat(), PeftFormat(), MlxAdapterFormat(), MlxFormat(), HfFormat())

FORMATS: dict[str, ExportFormat] = {export_format.name: export_format for export_format in _ALL_FORMATS}


def format_named(name: str) -> ExportFormat:
    """Returns the format that `--to` names."""
    name = name.lower()
    if name not in FORMATS:
        raise MacftError(
            f"Unknown export format {name!r}.{suggestion(name, FORMATS)} The formats are {listing(sorted(FORMATS))}."
        )
    return FORMATS[name]


def format_of_files(files: Sequence[Path]) -> ExportFormat | None:
    """Returns the format that these files are in, or None if they hold no model and no adapter."""
    for export_format in FORMATS.values():
        if export_format.recognizes(files):
            return export_format
    return None


def suggested_format(source: Source) -> ExportFormat:
    """Returns the format to offer after a run: a merged model where one can be written, and else the adapter."""
    for model_format in (HfFormat(), MlxFormat()):
        if model_format.can_hold(source):
            return model_format
    return PeftFormat()
