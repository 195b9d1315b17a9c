"""Shows the speed benchmark's results as a table and a chart.

python -m benchmarks.speed_report CHART RESULTS.json ...
"""

import json
import sys
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.markdown import table_header, table_row

NAMES = {
    "macft": "macft",
    "macft_on_mkl": "macft on MKL",
    "mlx_lm": "mlx-lm",
    "trl": "TRL + PEFT",
    "unsloth": "Unsloth",
}
COLOURS = {
    "macft": "#2563eb",
    "macft_on_mkl": "#93c5fd",
    "mlx_lm": "#9ca3af",
    "trl": "#9ca3af",
    "unsloth": "#4b5563",
}
_MEASURED_COLUMNS = (
    "Tokens/s (quartiles)",
    "macft's lead",
    "Lead in total time",
    "Peak GiB",
    "First step, s",
    "Of matrix rate",
    "Loss gap",
)
_GAP_BETWEEN_WORKLOADS = 0.7  # In bars.


class TrainerSummary(TypedDict, total=False):
    """One trainer's figures on one workload. A failure has only `error`, and a run with no timed step has no speeds."""

    error: str
    peak_bytes: int
    losses: list[float]
    seconds_to_first_step: float
    tokens_per_second: float
    """The median over the timed steps of all rounds."""
    quartiles: list[float]
    timed_steps: int
    mean_tokens_per_second: float
    share_of_matrix_rate: float


class SpeedResults(TypedDict):
    """The file that `benchmarks.speed` writes."""

    command: str
    device: str
    system: str
    versions: dict[str, str]
    matrix_rate: float
    """The device's floating-point operations a second, on large matrices."""
    workloads: dict[str, dict[str, TrainerSummary]]
    """By workload, and then by trainer."""


def largest_loss_gap(results: SpeedResults) -> float:
    """Returns the largest relative difference between any trainer's loss and macft's."""
    gaps = []
    for summaries in results["workloads"].values():
        gaps += [_loss_gap(trainer, summaries) for trainer in summaries]
    return max(gaps, default=0)


def _loss_gap(trainer: str, summaries: dict[str, TrainerSummary]) -> float:
    """Returns the largest relative difference from macft's loss over the steps, or 0 if either has no losses."""
    losses = summaries[trainer].get("losses")
    macft_losses = summaries.get("macft", {}).get("losses")
    if losses is None or macft_losses is None:
        return 0.0
    ratios = np.array(losses) / macft_losses
    return float(np.abs(ratios - 1).max())


def table(results: SpeedResults) -> str:
    """Returns a line on the device, and a Markdown table with a row for each workload and trainer."""
    heading = f"{results['device']}; matrix rate {results['matrix_rate'] / 1e9:,.0f} GFLOP/s"
    lines = [heading, "", table_header("Workload", "Trainer", *_MEASURED_COLUMNS)]
    for workload, summaries in results["workloads"].items():
        for trainer in summaries:
            lines.append(table_row(workload, NAMES[trainer], *_measured_cells(trainer, summaries)))
    return "\n".join(lines)


def _measured_cells(trainer: str, summaries: dict[str, TrainerSummary]) -> list[str]:
    summary = summaries[trainer]
    if "error" in summary:
        blanks = [""] * (len(_MEASURED_COLUMNS) - 1)
        return [f"failed: {summary['error']}", *blanks]

    speed = ""
    lead = ""
    lead_in_total = ""
    share_of_matrix_rate = ""
    tokens_per_second = summary.get("tokens_per_second")
    if tokens_per_second:
        low, high = summary["quartiles"]
        speed = f"{tokens_per_second:,.0f} ({low:,.0f}–{high:,.0f})"
        share_of_matrix_rate = f"{summary['share_of_matrix_rate']:.0%}"
        if not trainer.startswith("macft"):
            lead = _lead(trainer, _speeds(summaries))
            lead_in_total = _lead(trainer, _speeds(summaries, "mean_tokens_per_second"))
    peak = f"{summary['peak_bytes'] / 2**30:.2f}"
    first_step = f"{summary['seconds_to_first_step']:.0f}"
    loss_gap = ""
    if trainer != "macft":
        loss_gap = f"{_loss_gap(trainer, summaries):.0e}"
    return [speed, lead, lead_in_total, peak, first_step, share_of_matrix_rate, loss_gap]


def _lead(peer: str, speeds: dict[str, float]) -> str:
    """Returns macft's speed over a peer's, and the same on MKL if that was measured."""
    peer_speed = speeds[peer]
    text = ""
    if speeds.get("macft"):
        text += f"{speeds['macft'] / peer_speed:.2f}"
    if speeds.get("macft_on_mkl"):
        text += f" ({speeds['macft_on_mkl'] / peer_speed:.2f} on MKL)"
    return text


def _speeds(
    summaries: dict[str, TrainerSummary],
    measure: Literal["tokens_per_second", "mean_tokens_per_second"] = "tokens_per_second",
) -> dict[str, float]:
    """Returns the tokens a second of each trainer that was timed."""
    speeds = {}
    for trainer, summary in summaries.items():
        if measure in summary:
            speeds[trainer] = summary[measure]
    return speeds


def write_chart(results_by_device: list[SpeedResults], path: Path) -> None:
    """Writes a bar chart of the speeds, with a panel for each device."""
    panels = len(results_by_device)
    figure = Figure((4.2 * panels, 3.6), layout="constrained")
    (row_of_axes,) = figure.subplots(1, panels, squeeze=False)
    for axes, results in zip(row_of_axes, results_by_device):
        _draw_panel(axes, results)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Axes, results: SpeedResults) -> None:
    position = 0.0
    tick_labels = {}
    in_legend = set()
    for workload, summaries in results["workloads"].items():
        speeds = _speeds(summaries)
        middle = position + (len(speeds) - 1) / 2
        tick_labels[middle] = workload.replace("-", " ").replace(" unshared", ",\nno system prompt")
        for trainer, speed in speeds.items():
            label = None if trainer in in_legend else NAMES[trainer]
            in_legend.add(trainer)
            bars = axes.barh(position, speed, 0.9, color=COLOURS[trainer], label=label)
            axes.bar_label(bars, [f"{speed:,.0f}"], padding=2, fontsize=8)
            position += 1
        position += _GAP_BETWEEN_WORKLOADS

    axes.set_yticks(list(tick_labels), list(tick_labels.values()), fontsize=9)
    axes.set_title(results["device"], fontsize=9)
    axes.set_xlabel("real tokens a second", fontsize=9)
    axes.tick_params(length=0, labelbottom=False)
    axes.margins(x=0.2)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    if in_legend:
        axes.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.4, -0.08), ncols=3)


def main() -> None:
    chart_path, *result_paths = map(Path, sys.argv[1:])
    results_by_device = [json.loads(path.read_text()) for path in result_paths]
    print("\n\n".join(table(results) for results in results_by_device))
    write_chart(results_by_device, chart_path)


if __name__ == "__main__":
    main()
