"""The tables of metrics that the terminal and the HTML pages both show."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

from macft.errors import counted
from macft.json_types import JsonObject
from macft.recipe_sources import described_entry

if TYPE_CHECKING:
    from macft.training.assessment import MetricChange


class TextTable(NamedTuple):
    """A table whose cells are ready to print."""

    header: list[str]
    rows: list[list[str]]


class ComparedRun(TypedDict):
    """One run in a comparison."""

    output: str
    status: str
    """One of `finished`, `unfinished` and `diverged`."""
    settings: JsonObject
    """Its values for the recipe keys in which the runs differ."""
    metrics: dict[str, float]
    intervals: dict[str, list[float] | None]
    """The 95% confidence interval of each validation metric, or of each metric on the data that was named."""


class PairedTest(TypedDict):
    """One run's test against the best, on the same rows."""

    output: str
    difference: float
    """Its metric minus the best run's."""
    interval: list[float] | None
    p_value: float
    change: str
    """Either `worse` or `within noise`."""


class RunComparison(TypedDict):
    """The result of `macft sweep`, and of `macft compare` for several runs."""

    runs: list[ComparedRun]
    best: str | None
    """The output of the best run, if the runs can be ranked."""
    best_by: str
    warnings: list[str]
    rows: NotRequired[int]
    """How many rows all the runs were scored on, if data was named."""
    tests: NotRequired[list[PairedTest]]
    """For each run but the best, if data was named."""
    page: NotRequired[str]
    """The HTML page, if one was written."""


def with_interval(value: float, interval: list[float] | None) -> str:
    """Formats a value with its confidence interval, as in `0.85 (0.79 to 0.9)`."""
    if not interval:
        return f"{value:.4g}"
    low, high = interval
    return f"{value:.4g} ({low:.3g} to {high:.3g})"


def before_and_after_table(changes: Mapping[str, "MetricChange"]) -> TextTable:
    """Lays out a run's validation metrics, before training and after."""
    rows = []
    for name, metric in changes.items():
        before = with_interval(metric["before"], metric["before_interval"])
        after = with_interval(metric["after"], metric["after_interval"])
        rows.append([name, before, after, f"{metric['rows']:,}", metric["change"]])
    return TextTable(["Validation", "Before (95%)", "After (95%)", "Rows", "Change"], rows)


def runs_table(comparison: RunComparison) -> TextTable:
    """Lays out a row for each run: its name, the settings that differ, and its metrics."""
    runs = comparison["runs"]
    metric_names: list[str] = []
    for run in runs:
        for name in run["metrics"]:
            is_held_out = name.startswith("valid_") or "rows" in comparison
            if is_held_out and name not in metric_names:
                metric_names.append(name)

    rows = []
    for label, run in zip(_run_labels(runs), runs):
        setting_cells = [_setting_cell(value) for value in run["settings"].values()]
        metric_cells = [_metric_cell(run, name) for name in metric_names]
        rows.append([label, *setting_cells, *metric_cells])
    metric_titles = [f"{name} (95%)" for name in metric_names]
    return TextTable(["Run", *runs[0]["settings"], *metric_titles], rows)


def ranking_basis(comparison: RunComparison) -> str:
    """Returns the words that complete "the best by ..."."""
    if "rows" in comparison:
        return f"{comparison['best_by']} on {counted(comparison['rows'], 'row')}"
    return f"validation {comparison['best_by']}"


def paired_tests_table(comparison: RunComparison) -> TextTable:
    """Lays out a row for each run that was tested against the best."""
    runs = comparison["runs"]
    label_by_output = {run["output"]: label for run, label in zip(runs, _run_labels(runs))}
    rows = []
    for test in comparison.get("tests", []):
        difference = with_interval(test["difference"], test["interval"])
        rows.append([label_by_output[test["output"]], difference, f"{test['p_value']:.2g}", test["change"]])
    return TextTable(["Against the best", f"Difference in {comparison['best_by']} (95%)", "p", "Paired test"], rows)


def _run_labels(runs: list[ComparedRun]) -> list[str]:
    """Labels each run by its folder's name, or by its whole path if two have the same name."""
    folder_names = {Path(run["output"]).name for run in runs}
    names_are_unique = len(folder_names) == len(runs)
    labels = []
    for run in runs:
        label = Path(run["output"]).name if names_are_unique else run["output"]
        if run["status"] != "finished":
            label += f" ({run['status']})"
        labels.append(label)
    return labels


def _setting_cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(described_entry, value))
    return str(value)


def _metric_cell(run: ComparedRun, name: str) -> str:
    if name not in run["metrics"]:
        return ""
    return with_interval(run["metrics"][name], run["intervals"].get(name))
