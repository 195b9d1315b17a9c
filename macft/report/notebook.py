"""Lays out the results of the Python API as HTML, which a notebook shows in the place of a dict."""

from typing import cast

from macft.files import readable
from macft.json_types import JsonObject
from macft.report.metric_tables import (
    RunComparison,
    TextTable,
    before_and_after_table,
    paired_tests_table,
    ranking_basis,
    runs_table,
)
from macft.report.rendering import render_page
from macft.report.source_tables import by_source_table

_MAX_TEXT_LENGTH = 300
_MAX_ITEMS_SHOWN = 12


def result_html(result: JsonObject) -> str:
    """Returns a run's verdict and metrics, the table of several runs, or else a table of the result's values."""
    verdict = result.get("verdict")
    second_table = None
    if result.get("measures"):
        table = before_and_after_table(result["measures"])
        second_table = by_source_table(result.get("sources", []))
    elif result.get("runs") and "base" not in result:
        comparison = cast(RunComparison, result)
        table = runs_table(comparison)
        if comparison["best"]:
            verdict = f"The best by {ranking_basis(comparison)} is {comparison['best']}."
        if comparison.get("tests"):
            second_table = paired_tests_table(comparison)
    else:
        table = TextTable([], _value_rows(result))
    warnings = result.get("warnings", [])
    return render_page("notebook.html", verdict=verdict, warnings=warnings, table=table, second_table=second_table)


def _value_rows(values: JsonObject, prefix: str = "") -> list[list[str]]:
    """Returns a row for each plain value, and for those of each small dict. Larger parts are left to `dict(result)`."""
    rows = []
    for key, value in values.items():
        name = f"{prefix}{key}"
        if name in ("verdict", "warnings") or value is None:
            continue
        if isinstance(value, dict):
            if not prefix and len(value) <= _MAX_ITEMS_SHOWN:
                rows += _value_rows(value, f"{name}.")
        elif isinstance(value, list):
            if 0 < len(value) <= _MAX_ITEMS_SHOWN and not isinstance(value[0], dict | list):
                rows.append([name, ", ".join(_cell(name, item) for item in value)])
        else:
            rows.append([name, _cell(name, value)])
    return rows


def _cell(name: str, value: object) -> str:
    if name.endswith("bytes") and isinstance(value, int | float):
        return readable(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)[:_MAX_TEXT_LENGTH]
