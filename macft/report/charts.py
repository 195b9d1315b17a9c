"""Charts, drawn without pyplot, so that a notebook's own figures and settings are left alone."""

import io
import warnings
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from macft.files import GIB
from macft.ownership.outputs import FileType, OutputFile
from macft.ownership.records import PLOT_MAKER, is_own_plot

_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#ca8a04", "#db2777", "#4b5563")
_SCORES = ("score", "reward", "accuracy", "micro_f1", "macro_f1", "reward_accuracy")
_MOST_POINTS, _MOST_BARS = 1000, 25
_STYLE: Any = {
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

Series = tuple[np.ndarray, np.ndarray]


def training_charts(records: list[dict[str, Any]], planned_bytes: int) -> dict[str, str]:
    """SVG by title."""

    series = partial(_series, records)
    steps, peaks = series("peak_memory_bytes")
    scores = [name for name in _SCORES if name != "reward" and len(series(f"valid_{name}")[0])]
    is_rewarded = len(series("reward")[0]) > 0
    lines: dict[str, dict[str, Series]] = {
        "Loss": {"training": series("loss"), "validation": series("valid_loss")},
        "Reward": {"training": series("reward"), "validation": series("valid_reward")} if is_rewarded else {},
        "Completion length (tokens)": {"mean": series("answer_tokens")} if is_rewarded else {},
        "Validation scores": {name.replace("_", " "): series(f"valid_{name}") for name in scores},
        "Learning rate": {"learning rate": series("learning_rate")},
        "Gradient norm": {"gradient norm": series("grad_norm")},
        "Tokens per second": {"speed": (steps, series("tokens")[1] / series("seconds")[1])},
        "Memory (GiB)": {
            "measured peak": (steps, peaks / GIB),
            "planned": (steps[[0, -1]], np.full(2, planned_bytes / GIB)),
        }
        if len(steps)
        else {},
    }
    return {title: _line_chart(named) for title, named in lines.items() if named}


def charts_of_runs(runs: dict[str, list[dict[str, Any]]]) -> dict[str, str]:
    """SVG by title, with a line for each run."""
    keys = {"Training loss": "loss"} | {f"Validation {name}": f"valid_{name}" for name in ("loss", *_SCORES)}
    lines = {title: {name: _series(own, key) for name, own in runs.items()} for title, key in keys.items()}
    return {
        title: _line_chart(named, has_key_below=True)
        for title, named in lines.items()
        if any(len(s) for s, _ in named.values())
    }


def plot_file(path: Path, overwrite: bool, inputs: list[Path]) -> OutputFile:
    image = FileType("a PNG or SVG image", (".png", ".svg"), b"\x89PNG")
    return OutputFile(path, image, overwrite, inputs, "--plot", is_own_plot)


def save_drift_chart(rows: list[dict[str, Any]], output: OutputFile) -> None:
    shown = rows[:_MOST_BARS][::-1]
    with rc_context(_STYLE), warnings.catch_warnings(action="ignore"), output.staged() as draft:  # Of missing glyphs.
        figure = Figure((6, 1 + 0.25 * len(shown)), layout="constrained")
        axes = figure.subplots()
        axes.barh(range(len(shown)), [row["distance"] for row in shown], color=_COLOURS[0])
        axes.set_yticks(range(len(shown)), [row["word"][:30] for row in shown])
        axes.set(xlabel="cosine distance between the base's and the tuned embedding", title="Words that moved most")
        kind, key = ("svg", "Creator") if output.path.suffix.lower() == ".svg" else ("png", "Software")
        figure.savefig(draft, format=kind, dpi=150, metadata={key: PLOT_MAKER})


def _series(records: list[dict[str, Any]], key: str) -> Series:
    points = np.array([(r["step"], r[key]) for r in records if r.get(key) is not None], float).reshape(-1, 2)
    return points[:, 0], points[:, 1]


def _line_chart(lines: dict[str, Series], *, has_key_below: bool = False) -> str:
    with rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Of missing glyphs.
        figure = Figure((4.6, 2.6 + 0.18 * len(lines) * has_key_below), layout="constrained")
        axes, drawn = figure.subplots(), {}
        for (name, (steps, values)), (dashes, colour) in zip(lines.items(), cycle(product(("-", "--", ":"), _COLOURS))):
            if len(steps) > _MOST_POINTS:
                steps, values = _thinned(steps), _thinned(values)
            if len(steps):
                style = "--" if name == "planned" else "o" * (len(steps) < 16) + dashes
                (drawn[name],) = axes.plot(steps, values, style, color=colour, linewidth=1.2, markersize=3.5)
        lowest = min(0, *(values.min(initial=0) for _, values in lines.values()))
        axes.set(xlabel="step", ylim=(lowest, max(0, axes.get_ylim()[1]) * 1.05))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if has_key_below:
            figure.legend(drawn.values(), [f" {name[-60:]}" for name in drawn], loc="outside lower left")
        elif len(lines) > 1:
            axes.legend(drawn.values(), drawn)
        drawing = io.StringIO()
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]


def _thinned(values: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, _MOST_POINTS)])
