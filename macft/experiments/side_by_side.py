"""Several runs beside each other, from what their folders hold. No model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from macft.errors import MacftError
from macft.models.source import check_format
from macft.ownership.records import run_record
from macft.recipe import KEYS
from macft.tasks.measures import LOWER_IS_BETTER, Measure, Measures
from macft.training.run_folder import read_metrics, validation_metrics

PAGE = "compare.html"
_SAME_RESULT = ("output", "push", "tensorboard", "train.save_every", "machine.")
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
    if not (record := run_record(path)):
        raise MacftError(f"{path} is not a run folder. Only runs can be set beside each other.")
    check_format(record, path)
    return StoredRun(path, record, read_metrics(path))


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
    name = runs[0].best_by if len({run.best_by for run in runs}) == 1 else "loss"
    ranked = [run for run in runs if run.status == "finished" and f"valid_{name}" in run.metrics]
    sign = 1 if name in LOWER_IS_BETTER else -1
    best = min(
        ranked, key=lambda run: (sign * run.metrics[f"valid_{name}"], run.metrics.get("valid_loss", 0)), default=None
    )
    return {
        "runs": entries,
        "best": str(best.path) if best else None,
        "best_by": name,
        "warnings": _warnings(runs, ranked, best, name),
    }


def _warnings(runs: Sequence[StoredRun], ranked: list[StoredRun], best: StoredRun | None, name: str) -> list[str]:
    found = [
        f"{run.path.name} {'has diverged' if run.status == 'diverged' else 'is unfinished'}."
        for run in runs
        if run.status != "finished"
    ]
    if len({run.record["fingerprints"]["data.train"] for run in runs}) > 1:
        found.append("These runs were not all trained on the same tokens.")
    if len({run.record["fingerprints"]["data.valid"] for run in runs}) > 1:
        return [*found, "These runs were not all validated on the same tokens, so their measures are not of one test."]
    if name == "score" and len({str(run.settings["train.score"]) for run in runs}) > 1:
        return [*found, "These runs have different scorers, so their scores are not of one test."]
    if best and (own := best.measures.get(name)):
        others = {run.path.name: run.measures.get(name) for run in ranked if run is not best}
        close = [label for label, other in others.items() if other and own.change_from(other) == "within noise"]
        found += [
            f"On {own.rows:,} rows, the lead of {best.path.name} over {', '.join(close)} is within noise."
        ] * bool(close)
    return found
