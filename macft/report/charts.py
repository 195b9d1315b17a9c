"""Draws charts without pyplot, so that a notebook's own figures and settings are left alone."""

import io
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from macft.files import GIB
from macft.inference.evaluation.compare import WordDrift
from macft.json_types import JsonObject
from macft.ownership.outputs import FileType, OutputFile
from macft.ownership.records import PLOT_MAKER, is_own_plot
from macft.runs.metrics_log import SOURCES

_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#ca8a04", "#db2777", "#4b5563")
_DASH_STYLES = ("-", "--", ":")
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}
# The validation metrics that are drawn, apart from the loss.
_CHARTED_METRICS = ("score", "reward", "accuracy", "micro_f1", "macro_f1", "reward_accuracy", "agreement")
_PLANNED = "planned"
_MAX_POINTS = 1000
_MAX_POINTS_WITH_MARKERS = 15
_MAX_BARS = 25
_MAX_BAR_LABEL_LENGTH = 30
_MAX_LEGEND_LABEL_LENGTH = 60


class _Series(NamedTuple):
    """The points of one line in a chart."""

    steps: np.ndarray
    values: np.ndarray

    @property
    def is_empty(self) -> bool:
        return len(self.steps) == 0


def training_charts(lines: list[JsonObject], planned_bytes: int) -> dict[str, str]:
    """Draws the charts of one run from its metrics.jsonl, and returns their SVG by title."""
    charts: dict[str, dict[str, _Series]] = {}
    charts["Loss"] = {"training": _series(lines, "loss"), "validation": _series(lines, "valid_loss")}

    reward = _series(lines, "reward")
    if not reward.is_empty:
        charts["Reward"] = {"training": reward, "validation": _series(lines, "valid_reward")}
        charts["Completion length (tokens)"] = {"mean": _series(lines, "answer_tokens")}

    scores = {}
    for name in _CHARTED_METRICS:
        series = _series(lines, f"valid_{name}")
        if name != "reward" and not series.is_empty:
            scores[name.replace("_", " ")] = series
    if scores:
        charts["Validation scores"] = scores

    source_metric = "loss" if reward.is_empty else "reward"
    by_source = _series_by_source(lines, source_metric)
    if len(by_source) > 1:
        charts[f"Validation {source_metric} by source"] = by_source

    charts["Learning rate"] = {"learning rate": _series(lines, "learning_rate")}
    charts["Gradient norm"] = {"gradient norm": _series(lines, "grad_norm")}

    steps, peak_bytes = _series(lines, "peak_memory_bytes")
    speeds = _series(lines, "tokens").values / _series(lines, "seconds").values
    charts["Tokens per second"] = {"speed": _Series(steps, speeds)}
    if len(steps):
        first_and_last_step = steps[[0, -1]]
        charts["Memory (GiB)"] = {
            "measured peak": _Series(steps, peak_bytes / GIB),
            _PLANNED: _Series(first_and_last_step, np.full(2, planned_bytes / GIB)),
        }
    return {title: _line_chart(series_by_label) for title, series_by_label in charts.items()}


def comparison_charts(lines_by_run: dict[str, list[JsonObject]]) -> dict[str, str]:
    """Draws charts with a line for each run, and returns their SVG by title."""
    key_by_title = {"Training loss": "loss"}
    for name in ("loss", *_CHARTED_METRICS):
        key_by_title[f"Validation {name}"] = f"valid_{name}"

    charts = {}
    for title, key in key_by_title.items():
        series_by_run = {run: _series(lines, key) for run, lines in lines_by_run.items()}
        if not all(series.is_empty for series in series_by_run.values()):
            charts[title] = _line_chart(series_by_run, legend_below=True)
    return charts


def plot_file(path: Path, overwrite: bool, inputs: list[Path]) -> OutputFile:
    """Returns the place for the plot of `macft compare`."""
    image = FileType("a PNG or SVG image", (".png", ".svg"), b"\x89PNG")
    return OutputFile(path, image, overwrite, inputs, "--plot", is_own_plot)


def save_drift_chart(drift: list[WordDrift], output: OutputFile) -> None:
    """Saves a bar chart of how far each word's embedding moved. `drift` has the words that moved most first."""
    # matplotlib draws the first bar at the bottom.
    bars = list(reversed(drift[:_MAX_BARS]))
    positions = range(len(bars))
    distances = [bar["distance"] for bar in bars]
    words = [bar["word"][:_MAX_BAR_LABEL_LENGTH] for bar in bars]
    with _chart_style(), output.staged() as draft:
        figure = Figure((6, 1 + 0.25 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.barh(positions, distances, color=_COLOURS[0])
        axes.set_yticks(positions, words)
        axes.set(xlabel="cosine distance between the base's and the tuned embedding", title="Words that moved most")
        # The metadata marks the file as macft's, so that the next comparison may replace it.
        if output.path.suffix.lower() == ".svg":
            figure.savefig(draft, format="svg", dpi=150, metadata={"Creator": PLOT_MAKER})
        else:
            figure.savefig(draft, format="png", dpi=150, metadata={"Software": PLOT_MAKER})


@contextmanager
def _chart_style() -> Iterator[None]:
    # matplotlib warns of each glyph that its font lacks.
    with rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def _series(lines: list[JsonObject], key: str) -> _Series:
    lines_with_key = [line for line in lines if line.get(key) is not None]
    steps = np.array([line["step"] for line in lines_with_key], float)
    values = np.array([line[key] for line in lines_with_key], float)
    return _Series(steps, values)


def _series_by_source(lines: list[JsonObject], metric: str) -> dict[str, _Series]:
    """Returns a series for each of a mix's first sources, as many as there are colours."""
    lines_by_source: dict[str, list[JsonObject]] = {}
    for line in lines:
        for source, metrics in itertools.islice(line.get(SOURCES, {}).items(), len(_COLOURS)):
            lines_by_source.setdefault(source, []).append({"step": line["step"], **metrics})
    # Without the space, matplotlib would hide a label that begins with an underscore.
    return {f" {source}": _series(source_lines, metric) for source, source_lines in lines_by_source.items()}


def _line_chart(series_by_label: dict[str, _Series], *, legend_below: bool = False) -> str:
    """Returns an <svg> element with a line for each series that has points."""
    height_inches = 2.6
    if legend_below:
        height_inches += 0.18 * len(series_by_label)
    line_styles = itertools.cycle(itertools.product(_DASH_STYLES, _COLOURS))
    buffer = io.StringIO()

    with _chart_style():
        figure = Figure((4.6, height_inches), layout="constrained")
        axes = figure.subplots()
        plotted = {}
        for label, series in series_by_label.items():
            dashes, colour = next(line_styles)
            if series.is_empty:
                continue
            steps, values = _downsampled(series)
            if label == _PLANNED:
                style = "--"
            elif len(steps) <= _MAX_POINTS_WITH_MARKERS:
                style = "o" + dashes
            else:
                style = dashes
            plotted[label] = axes.plot(steps, values, style, color=colour, linewidth=1.2, markersize=3.5)[0]

        # The y axis always includes 0.
        bottom = min(series.values.min(initial=0) for series in series_by_label.values())
        top = 1.05 * max(0, axes.get_ylim()[1])
        axes.set(xlabel="step", ylim=(bottom, top))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if legend_below:
            # Without the space, matplotlib would hide a label that begins with an underscore.
            labels = [f" {label[-_MAX_LEGEND_LABEL_LENGTH:]}" for label in plotted]
            figure.legend(plotted.values(), labels, loc="outside lower left")
        elif len(series_by_label) > 1:
            axes.legend(plotted.values(), plotted.keys())
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=no_metadata)

    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _downsampled(series: _Series) -> _Series:
    """Averages neighbouring points of a long series, to keep the page small."""
    if len(series.steps) <= _MAX_POINTS:
        return series
    steps = [chunk.mean() for chunk in np.array_split(series.steps, _MAX_POINTS)]
    values = [chunk.mean() for chunk in np.array_split(series.values, _MAX_POINTS)]
    return _Series(np.array(steps), np.array(values))
