"""The speed benchmark's results as a table and a chart.

python -m benchmarks.speed_report CHART RESULTS.json ...
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

NAMES = {
    "macft": "macft",
    "macft_on_mkl": "macft on MKL",
    "mlx_lm": "mlx-lm",
    "trl": "TRL + PEFT",
    "unsloth": "Unsloth",
}
COLOURS = {"macft": "#2563eb", "macft_on_mkl": "#93c5fd", "mlx_lm": "#9ca3af", "trl": "#9ca3af", "unsloth": "#4b5563"}


def loss_gap(results: dict[str, Any]) -> float:
    return max(
        (_gap(found, trainers) for trainers in results["workloads"].values() for found in trainers.values()), default=0
    )


def table(results: dict[str, Any]) -> str:
    header = [
        "Workload",
        "Trainer",
        "Tokens/s (quartiles)",
        "macft's lead",
        "Peak GiB",
        "First step, s",
        "Of matrix rate",
        "Loss gap",
    ]
    rows = [header, ["---"] * len(header)]
    for workload, trainers in results["workloads"].items():
        for name, found in trainers.items():
            if "error" in found:
                rows.append([workload, NAMES[name], f"failed: {found['error']}", *[""] * 5])
                continue
            speed = found.get("tokens_per_second")
            cells = [f"{speed:,.0f} ({found['quartiles'][0]:,.0f}–{found['quartiles'][1]:,.0f})" if speed else ""]
            cells.append(_lead(speed, trainers) if speed and not name.startswith("macft") else "")
            cells += [f"{found['peak_bytes'] / 2**30:.2f}", f"{found['seconds_to_first_step']:.0f}"]
            cells += [
                f"{found['share_of_matrix_rate']:.0%}" if speed else "",
                f"{_gap(found, trainers):.0e}" if name != "macft" else "",
            ]
            rows.append([workload, NAMES[name], *cells])
    heading = f"{results['device']}; matrix rate {results['matrix_rate'] / 1e9:,.0f} GFLOP/s"
    return "\n".join([heading, "", *(f"| {' | '.join(row)} |" for row in rows)])


def chart(runs: list[dict[str, Any]], path: Path) -> None:
    figure = Figure((4.2 * len(runs), 3.6), layout="constrained")
    for axes, results in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs):
        place, ticks, seen = 0.0, {}, set()
        for workload, trainers in results["workloads"].items():
            timed = {
                name: found["tokens_per_second"] for name, found in trainers.items() if "tokens_per_second" in found
            }
            ticks[place + (len(timed) - 1) / 2] = workload.replace("-", " ").replace(" unshared", ",\nno system prompt")
            for name, speed in timed.items():
                bars = axes.barh(place, speed, 0.9, color=COLOURS[name], label=None if name in seen else NAMES[name])
                axes.bar_label(bars, [f"{speed:,.0f}"], padding=2, fontsize=8)
                place += 1
                seen.add(name)
            place += 0.7
        axes.set_yticks(list(ticks), list(ticks.values()), fontsize=9)
        axes.set_title(results["device"], fontsize=9)
        axes.set_xlabel("real tokens a second", fontsize=9)
        axes.tick_params(length=0, labelbottom=False)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        if seen:
            axes.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.4, -0.08), ncols=3)
    figure.savefig(path, dpi=110)


def _lead(peers_speed: float, trainers: dict[str, Any]) -> str:
    ours, on_mkl = (trainers.get(name, {}).get("tokens_per_second") for name in ("macft", "macft_on_mkl"))
    return (f"{ours / peers_speed:.2f}" if ours else "") + (f" ({on_mkl / peers_speed:.2f} on MKL)" if on_mkl else "")


def _gap(found: dict[str, Any], trainers: dict[str, Any]) -> float:
    """The largest relative difference from macft's loss, over the steps."""
    if "losses" not in found or "losses" not in trainers.get("macft", {}):
        return 0.0
    return float(np.abs(np.array(found["losses"]) / trainers["macft"]["losses"] - 1).max())


if __name__ == "__main__":
    loaded = [json.loads(Path(name).read_text()) for name in sys.argv[2:]]
    print("\n\n".join(map(table, loaded)))
    chart(loaded, Path(sys.argv[1]))
