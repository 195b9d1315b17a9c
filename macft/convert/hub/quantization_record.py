"""What a quantized export's macft.json says of its check, for the model card. The run's metrics are not its own."""

from collections.abc import Sequence
from pathlib import Path

from macft.convert.request import ExportRequest
from macft.convert.verification.tuning_kept import TuningKept
from macft.files import read_json, write_json
from macft.json_types import JsonObject
from macft.ownership.records import METADATA

_KEY = "quantization"


def record_quantization(folder: Path, request: ExportRequest, check: TuningKept) -> None:
    """Adds the export's bits and the figures of its check to the macft.json in `folder`."""
    figures = {name: value for name, value in check.items() if name in TuningKept.__annotations__ and value is not None}
    record = read_json(folder / METADATA)
    record[_KEY] = {"bits": request.bits, **figures}
    write_json(folder / METADATA, record)


def recorded_quantization(files: Sequence[Path]) -> JsonObject | None:
    """Returns what `record_quantization` wrote, if these files have it."""
    for file in files:
        if file.name == METADATA:
            return read_json(file).get(_KEY)
    return None
