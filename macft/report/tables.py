"""Tables that the terminal and the pages both show."""

from pathlib import Path
from typing import Any

Table = tuple[list[str], list[list[str]]]


def with_interval(value: float, interval: list[float] | None) -> str:
    return f"{value:.4g}" + (f" ({interval[0]:.3g} to {interval[1]:.3g})" if interval else "")


def measures_table(measures: dict[str, dict[str, Any]]) -> Table:
    rows = [
        [
            name,
            *(with_interval(own[side], own[f"{side}_interval"]) for side in ("before", "after")),
            f"{own['rows']:,}",
            own["change"],
        ]
        for name, own in measures.items()
    ]
    return ["Validation", "Before (95%)", "After (95%)", "Rows", "Change"], rows


def runs_table(result: dict[str, Any]) -> Table:
    runs = result["runs"]
    names = [Path(run["output"]).name for run in runs]
    names = names if len(set(names)) == len(names) else [run["output"] for run in runs]
    keys = list(dict.fromkeys(key for run in runs for key in run["metrics"] if key.startswith("valid_")))
    rows = [
        [
            name + ("" if run["status"] == "finished" else f" ({run['status']})"),
            *(
                ", ".join(map(str, value)) if isinstance(value, list) else str(value)
                for value in run["settings"].values()
            ),
            *(
                with_interval(run["metrics"][key], run["intervals"].get(key)) if key in run["metrics"] else ""
                for key in keys
            ),
        ]
        for name, run in zip(names, runs)
    ]
    return ["Run", *runs[0]["settings"], *(f"{key} (95%)" for key in keys)], rows
