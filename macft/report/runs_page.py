"""Writes compare.html, the page that compares several runs."""

from collections.abc import Sequence
from pathlib import Path

from macft.checksums import checksum
from macft.files import encoded
from macft.json_types import JsonObject
from macft.ownership.outputs import FileType, OutputFile
from macft.report.charts import comparison_charts
from macft.report.metric_tables import RunComparison, paired_tests_table, ranking_basis, runs_table
from macft.report.rendering import render_page

# The page ends with its own checksum, by which macft knows that it may replace the file.
_CHECKSUM_COMMENT = b"<!-- Written by macft compare, which replaces this file only while it is unchanged: "
# A larger file is not one of these pages, and is not read to find out.
_MAX_PAGE_BYTES = 1 << 28


def page_file(path: Path, overwrite: bool, inputs: Sequence[Path], flag: str = "--out") -> OutputFile:
    """Returns the place for a comparison page. `flag` is the option by which the user can choose another."""
    html = FileType("an HTML page", (".html", ".htm"))
    return OutputFile(path, html, overwrite, inputs, flag, _is_unchanged_page)


def write_runs_page(output: OutputFile, comparison: RunComparison, lines_by_run: list[list[JsonObject]]) -> None:
    """Writes the page. `lines_by_run` has each run's metrics.jsonl, in the comparison's order."""
    table = runs_table(comparison)
    labels = [row[0] for row in table.rows]
    outputs = [run["output"] for run in comparison["runs"]]
    best_label = None
    if comparison["best"]:
        best_label = labels[outputs.index(comparison["best"])]

    page = render_page(
        "runs.html",
        name=f"{len(labels)} runs",
        header=table.header,
        rows=table.rows,
        best=best_label,
        best_by=ranking_basis(comparison),
        tests=paired_tests_table(comparison),
        warnings=comparison["warnings"],
        charts=comparison_charts(dict(zip(labels, lines_by_run))),
    )
    with output.staged() as draft:
        draft.write_bytes(_with_checksum(encoded(page)))


def _with_checksum(page: bytes) -> bytes:
    return page + _CHECKSUM_COMMENT + checksum(page).encode() + b" -->\n"


def _is_unchanged_page(path: Path) -> bool:
    if path.is_symlink() or path.stat().st_size >= _MAX_PAGE_BYTES:
        return False
    content = path.read_bytes()
    page, _, _ = content.rpartition(_CHECKSUM_COMMENT)
    return content == _with_checksum(page)
