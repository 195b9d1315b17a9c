"""Reads a run's metrics.jsonl, which has a line for each training step and a line for each evaluation."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path

from macft.json_types import JsonObject
from macft.runs.layout import METRICS

SOURCES = "sources"
"""The key under which an evaluation's line has each source's metrics, by the source's name, if the data is a mix."""

_MAX_NAME_IN_A_TAG = 100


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
    """Returns a line's finite numbers as trackers name them: `train/loss`, `valid/loss` and `valid_a.jsonl/loss`."""
    scalars = {}
    for key, value in line.items():
        if key == "step" or not isinstance(value, int | float) or not math.isfinite(value):
            continue
        if key.startswith("valid_"):
            scalars[f"valid/{key.removeprefix('valid_')}"] = value
        else:
            scalars[f"train/{key}"] = value
    for source, tag in _source_tags(list(line.get(SOURCES, {}))).items():
        scalars |= {f"{tag}/{name}": value for name, value in line[SOURCES][source].items()}
    return scalars


def _source_tags(names: list[str]) -> dict[str, str]:
    """Returns each source's section in a tracker. MLflow makes a folder of it, and so takes few characters."""
    tags: dict[str, str] = {}
    for number, name in enumerate(names, 1):
        tag = "valid_" + re.sub(r"[^\w.-]+", "_", name)[-_MAX_NAME_IN_A_TAG:]
        if tag in tags.values():
            tag += f"_{number}"
        tags[name] = tag
    return tags


def initial_metrics(run: Path) -> dict[str, float]:
    """Returns the validation metrics from before the first step."""
    for line in read_metrics(run):
        if line["step"] == 0:
            return validation_metrics(line)
    return {}
