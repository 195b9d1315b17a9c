"""Several runs beside each other, from what their folders hold. No model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from macft.adapters.source import VALID_ROWS, check_format
from macft.errors import MacftError
from macft.ownership.records import current_run, run_record
from macft.recipe import KEYS
from macft.recipe_files import without_scorers_folders
from macft.runs.folder import read_metrics, validation_metrics
from macft.tasks.measures import LOWER_IS_BETTER, Measure, Measures
from macft.tasks.questions import load_rows
from macft.tasks.registry import stored_task
from macft.tasks.task import Task

PAGE = "compare.html"
_SAME_RESULT = ("output", "push", "tensorboard", "train.save_every", "machine.")
_COLUMN_KEYS = ("data.label_column", "data.completion_column")
_SCALED_BY_BETA = ("loss", "reward_margin")
_MACHINE_KEYS_SHOWN = ("machine.backend", "machine.dtype")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    record: dict[str, Any]
    lines: list[dict[str, Any]]
    """Of metrics.jsonl."""

    @property
    def settings(self) -> dict[str, Any]:
        return {key: self.record["settings"].get(key, field.default) for key, field in KEYS.items()}

    @property
    def task(self) -> type[Task]:
        return stored_task(self.settings["task"])

    @property
    def status(self) -> str:
        result = self.record.get("result")
        return "unfinished" if not result else "diverged" if result.get("diverged") else "finished"

    @property
    def metrics(self) -> dict[str, float]:
        """Of its adapter or, until it has one, of its last evaluation."""
        if "result" in self.record:
            return dict(self.record["result"]["metrics"])
        return next(filter(None, map(validation_metrics, reversed(self.lines))), {})

    @property
    def measures(self) -> Measures:
        return {name: Measure(**fields) for name, fields in self.record.get("measures", {}).items()}

    @property
    def best_by(self) -> str:
        return "loss" if self.settings["train.best_by"] == "auto" else str(self.settings["train.best_by"])


def runs_among(paths: Sequence[str | Path]) -> list[str]:
    """A sweep's folder stands for its runs. Its page, which `SWEEP/*` names too, is left out."""
    found = []
    for given in paths:
        path = Path(given).expanduser()
        if (path / PAGE).is_file() and not run_record(path):
            found += [str(inner) for inner in sorted(path.iterdir()) if run_record(inner)] or [str(given)]
        elif path.name != PAGE or len(paths) == 1:
            found.append(str(given))
    return found


def read_run(path: Path) -> StoredRun:
    if not (record := run_record(current_run(path))):
        raise MacftError(f"{path} is not a run folder. Only runs can be set beside each other.")
    check_format(record, path)
    return StoredRun(path, record, read_metrics(current_run(path)))


def side_by_side(runs: Sequence[StoredRun]) -> dict[str, Any]:
    keys = [key for key in KEYS if not key.startswith(_SAME_RESULT) or key in _MACHINE_KEYS_SHOWN]
    settings = [run.settings for run in runs]
    differing = [key for key in keys if any(own[key] != settings[0][key] for own in settings)]
    entries = [
        {
            "output": str(run.path),
            "status": run.status,
            "settings": {key: own[key] for key in differing},
            "metrics": run.metrics,
            "intervals": {f"valid_{name}": measure.interval for name, measure in run.measures.items()},
        }
        for run, own in zip(runs, settings)
    ]
    name = _measure_to_rank_by(runs)
    finished = [run for run in runs if run.status == "finished"]
    obstacle = _why_not_comparable(finished, name)
    ranked = [] if obstacle else [run for run in finished if f"valid_{name}" in run.metrics]
    sign = 1 if name in LOWER_IS_BETTER else -1
    loss_breaks_ties = not _differ_in_beta(runs)
    best = min(
        ranked,
        key=lambda run: (
            sign * run.metrics[f"valid_{name}"],
            run.metrics.get("valid_loss", 0) if loss_breaks_ties else 0,
        ),
        default=None,
    )
    return {
        "runs": entries,
        "best": str(best.path) if best else None,
        "best_by": name,
        "warnings": _warnings(runs, ranked, best, name)
        + ([f"{obstacle}, so none is named the best."] if obstacle else []),
    }


def _measure_to_rank_by(runs: Sequence[StoredRun]) -> str:
    name = runs[0].best_by if len({run.best_by for run in runs}) == 1 else "loss"
    # Beta scales a margin, and leaves its sign alone.
    return "reward_accuracy" if name in _SCALED_BY_BETA and _differ_in_beta(runs) else name


def _why_not_comparable(runs: Sequence[StoredRun], name: str) -> str | None:
    def differ(key: str) -> bool:
        return len({str(without_scorers_folders(run.settings)[key]) for run in runs}) > 1

    fingerprints = [run.record["fingerprints"] for run in runs]
    if len({(own["data.valid"], own.get("data.labels")) for own in fingerprints}) > 1:
        # A mean over rows does not depend on how a model cuts them into tokens, as a language model's loss does.
        is_by_row = name in ("score", "reward") or all(own.get("data.labels") for own in fingerprints)
        if not is_by_row or any(map(differ, _COLUMN_KEYS)) or not _have_same_held_out_rows(runs):
            return "These runs were not all validated on the same tokens"
    if differ("task"):
        return "These runs have different tasks"
    if name in ("score", "reward") and differ("train.score" if name == "score" else "reward"):
        return "These runs have different scorers"
    # Such a task measures how far a model has moved from its own start.
    is_relative = any(run.task.has_reference for run in runs) and name != "score"
    if is_relative and len({(own.get("model"), own.get("lora.init")) for own in fingerprints}) > 1:
        return "These runs began from different models, each of which is its run's reference"
    return None


def _have_same_held_out_rows(runs: Sequence[StoredRun]) -> bool:
    files = [current_run(run.path) / VALID_ROWS for run in runs]
    if not all(file.is_file() for file in files):
        return False
    first, *others = ([row.fields for row in load_rows(file).values()] for file in files)
    return all(rows == first for rows in others)


def _differ_in_beta(runs: Sequence[StoredRun]) -> bool:
    have_margins = all("reward_margin" in run.task.measure_names for run in runs)
    return have_margins and len({run.settings["train.beta"] for run in runs}) > 1


def _warnings(runs: Sequence[StoredRun], ranked: list[StoredRun], best: StoredRun | None, name: str) -> list[str]:
    found = [
        f"{run.path.name} {'has diverged' if run.status == 'diverged' else 'is unfinished'}."
        for run in runs
        if run.status != "finished"
    ]
    if len({run.record["fingerprints"]["data.train"] for run in runs}) > 1:
        found.append("These runs were not all trained on the same tokens.")
    if best and (own := best.measures.get(name)):
        others = {run.path.name: run.measures.get(name) for run in ranked if run is not best}
        paired = {
            label: other for label, other in others.items() if other and len(other.replicates) == len(own.replicates)
        }
        close = [label for label, other in paired.items() if own.change_from(other) == "within noise"]
        found += [
            f"On {own.rows:,} rows, the lead of {best.path.name} over {', '.join(close)} is within noise."
        ] * bool(close)
    return found
