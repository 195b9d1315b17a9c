"""The page that sets several runs side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from macft.checksums import checksum
from macft.files import encoded
from macft.ownership.outputs import FileType, OutputFile
from macft.report.charts import charts_of_runs
from macft.report.rendering import rendered
from macft.report.tables import runs_table

_RECORD = b"<!-- Written by macft compare, which replaces this file only while it is unchanged: "
_LARGEST_PAGE = 1 << 28


def page_file(path: Path, overwrite: bool, inputs: Sequence[Path], flag: str = "--out") -> OutputFile:
    return OutputFile(path, FileType("an HTML page", (".html", ".htm")), overwrite, inputs, flag, _is_own_page)


def write_runs_page(output: OutputFile, result: dict[str, Any], lines: list[list[dict[str, Any]]]) -> None:
    """`lines` are each run's, from its metrics.jsonl."""
    header, rows = runs_table(result)
    best = result["best"] and next(row[0] for row, run in zip(rows, result["runs"]) if run["output"] == result["best"])
    charts = charts_of_runs({row[0]: own for row, own in zip(rows, lines)})
    given = {"header": header, "rows": rows, "best": best, "best_by": result["best_by"], "warnings": result["warnings"]}
    page = encoded(rendered("runs.html", name=f"{len(rows)} runs", charts=charts, **given))
    with output.staged() as draft:
        draft.write_bytes(_recorded(page))


def _recorded(page: bytes) -> bytes:
    return page + _RECORD + checksum(page).encode() + b" -->\n"


def _is_own_page(path: Path) -> bool:
    content = path.read_bytes() if not path.is_symlink() and path.stat().st_size < _LARGEST_PAGE else b""
    return content == _recorded(content.rpartition(_RECORD)[0])
