"""Reads a run's metrics.jsonl, which has a line for each training step and a line for each evaluation."""

import json
import math
from contextlib import suppress
from pathlib import Path

from macft.json_types import JsonObject
from macft.runs.layout import METRICS


def read_metrics(run: Path) -> list[JsonObject]:
    """Returns the lines of the run's metrics.jsonl, or none if there is no such file."""
    path = run / METRICS
    if not path.is_file():
        return []
    lines = []
    for text in path.read_bytes().splitlines():
        # A kill may have cut the last line short.
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def is_training_step(line: JsonObject) -> bool:
    """Tells a training step's line from an evaluation's."""
    return "loss" in line


def validation_metrics(line: JsonObject) -> dict[str, float]:
    """Returns the finite metrics in an evaluation's line, without its time and memory. A step's line has none."""
    metrics = {}
    for key, value in line.items():
        is_metric = key.startswith("valid_") and not key.endswith(("seconds", "bytes"))
        if is_metric and value is not None:
            metrics[key] = value
    return metrics


def scalars_by_tag(line: JsonObject) -> dict[str, float]:
    """Returns a line's finite numbers as trackers name them: `train/loss`, and `valid/loss` for `valid_loss`."""
    scalars = {}
    for key, value in line.items():
        if key == "step" or not isinstance(value, int | float) or not math.isfinite(value):
            continue
        if key.startswith("valid_"):
            scalars[f"valid/{key.removeprefix('valid_')}"] = value
        else:
            scalars[f"train/{key}"] = value
    return scalars


def initial_metrics(run: Path) -> dict[str, float]:
    """Returns the validation metrics from before the first step."""
    for line in read_metrics(run):
        if line["step"] == 0:
            return validation_metrics(line)
    return {}
