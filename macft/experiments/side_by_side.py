"""Compares several runs by what their folders hold. No model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from macft.adapters.metadata import check_format
from macft.adapters.run_results import HELD_OUT_ROWS
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.ownership.records import current_run, run_record
from macft.recipe import DESTINATION_KEYS, KEYS
from macft.recipe_files import without_scorers_folders
from macft.report.metric_tables import ComparedRun, RunComparison
from macft.runs import migrations
from macft.runs.metrics_log import read_metrics, validation_metrics
from macft.tasks.datasets.stored_rows import load_rows
from macft.tasks.metrics.confidence_intervals import LOWER_IS_BETTER, Measure, Measures
from macft.tasks.registry import stored_task
from macft.tasks.task import Task
from macft.training.forgetting import has_forgotten

COMPARISON_PAGE = "compare.html"
# The default lengths of the completions that `compare` shows for one run, and of those that it scores for several.
SHOWN_MAX_TOKENS = 64
SCORED_MAX_TOKENS = 256

# Settings with these prefixes do not change what a run learns, so differences in them are not shown.
_KEYS_WITHOUT_EFFECT = (*DESTINATION_KEYS, "train.save_every", "machine.")
# These two change the rounding.
_MACHINE_KEYS_SHOWN = ("machine.backend", "machine.dtype")
TARGET_COLUMN_KEYS = ("data.label_column", "data.completion_column")
_METRICS_SCALED_BY_BETA = ("loss", "reward_margin")
_SCORER_KEY_BY_METRIC = {"score": "train.score", "reward": "reward"}


@dataclass(frozen=True)
class StoredRun:
    """A run as its folder describes it, whether it has finished or not."""

    path: Path
    record: JsonObject
    """The content of run.json."""
    lines: list[JsonObject]
    """The lines of metrics.jsonl."""

    @cached_property
    def settings(self) -> JsonObject:
        return migrations.settings_to_compare(self.record)

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.record["fingerprints"]

    @property
    def task(self) -> type[Task]:
        return stored_task(self.settings["task"])

    @property
    def status(self) -> str:
        """One of `finished`, `unfinished` and `diverged`."""
        result = self.record.get("result")
        if not result:
            return "unfinished"
        if result.get("diverged"):
            return "diverged"
        return "finished"

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of its final weights or, until it has those, of its last evaluation."""
        if "result" in self.record:
            return dict(self.record["result"]["metrics"])
        for line in reversed(self.lines):
            metrics = validation_metrics(line)
            if metrics:
                return metrics
        return {}

    @property
    def measures(self) -> Measures:
        """The final validation metrics, with their uncertainty."""
        return {name: Measure(**fields) for name, fields in self.record.get("measures", {}).items()}


def runs_among(paths: Sequence[str | Path]) -> list[str]:
    """Replaces a sweep's folder with its runs, and leaves out a sweep's page, which `SWEEP/*` names too."""
    run_paths = []
    for argument in paths:
        path = Path(argument).expanduser()
        if path.name == COMPARISON_PAGE and len(paths) > 1:
            continue
        is_sweep = (path / COMPARISON_PAGE).is_file() and not run_record(path)
        sweep_runs = []
        if is_sweep:
            sweep_runs = [str(child) for child in sorted(path.iterdir()) if run_record(child)]
        if sweep_runs:
            run_paths.extend(sweep_runs)
        else:
            run_paths.append(str(argument))
    return run_paths


def read_run(path: Path) -> StoredRun:
    """Reads a run folder's run.json and metrics.jsonl."""
    folder = current_run(path)
    record = run_record(folder)
    if not record:
        raise MacftError(f"{path} is not a run folder. Only runs can be compared with each other.")
    check_format(record, path)
    return StoredRun(path, record, read_metrics(folder))


def side_by_side(runs: Sequence[StoredRun]) -> RunComparison:
    """Lists the runs with the settings in which they differ, and names the best if they can be ranked fairly."""
    metric = _metric_to_rank_by(runs)
    finished = [run for run in runs if run.status == "finished"]
    candidates = [run for run in finished if f"valid_{metric}" in run.metrics]
    warnings = status_warnings(runs)
    if _differ_in_fingerprints(runs, "data.train"):
        warnings.append("These runs were not all trained on the same tokens.")
    obstacle = _why_not_comparable(finished, metric)
    best_path = None
    if obstacle:
        warnings.append(f"{obstacle}, so none is named the best.")
    elif candidates:
        best = _best_run(candidates, metric, loss_breaks_ties=not _differ_in_beta(runs))
        best_path = str(best.path)
        warnings += _close_lead_warnings(best, candidates, metric)
    return RunComparison(runs=compared_runs(runs), best=best_path, best_by=metric, warnings=warnings)


def compared_runs(runs: Sequence[StoredRun]) -> list[ComparedRun]:
    """Describes each run by the settings in which they differ, and by its validation metrics."""
    differing_keys = _differing_keys(runs)
    entries = []
    for run in runs:
        entry = ComparedRun(
            output=str(run.path),
            status=run.status,
            settings={key: run.settings[key] for key in differing_keys},
            metrics=run.metrics,
            intervals={f"valid_{name}": measure.interval for name, measure in run.measures.items()},
        )
        entries.append(entry)
    return entries


def _differing_keys(runs: Sequence[StoredRun]) -> list[str]:
    keys = []
    for key in KEYS:
        if key.startswith(_KEYS_WITHOUT_EFFECT) and key not in _MACHINE_KEYS_SHOWN:
            continue
        if any(run.settings[key] != runs[0].settings[key] for run in runs):
            keys.append(key)
    return keys


def _metric_to_rank_by(runs: Sequence[StoredRun]) -> str:
    """Returns the runs' `train.best_by` if they agree on it, and otherwise the loss."""
    choices = {migrations.best_by(run.record) for run in runs}
    metric = choices.pop() if len(choices) == 1 else "loss"
    return metric_across_betas(runs, metric)


def metric_across_betas(runs: Sequence[StoredRun], metric: str) -> str:
    """Returns the metric or, if the runs' `train.beta` scales it differently, one that it does not scale."""
    if metric in _METRICS_SCALED_BY_BETA and _differ_in_beta(runs):
        # Beta scales a margin, and leaves its sign alone.
        return "reward_accuracy"
    return metric


def _best_run(runs: Sequence[StoredRun], metric: str, *, loss_breaks_ties: bool) -> StoredRun:
    def badness(run: StoredRun) -> tuple[float, float]:
        value = run.metrics[f"valid_{metric}"]
        if metric not in LOWER_IS_BETTER:
            value = -value
        if loss_breaks_ties:
            return value, run.metrics.get("valid_loss", 0)
        return value, 0

    return min(runs, key=badness)


def _why_not_comparable(runs: Sequence[StoredRun], metric: str) -> str | None:
    """Returns the reason why ranking these runs by this metric would mislead, if there is one."""
    if not _have_same_validation(runs, metric):
        return "These runs were not all validated on the same tokens"
    if _differ_in(runs, "task"):
        return "These runs have different tasks"
    if metric in _SCORER_KEY_BY_METRIC and _differ_in(runs, _SCORER_KEY_BY_METRIC[metric]):
        return "These runs have different scorers"
    return why_metric_differs(runs, metric)


def why_metric_differs(runs: Sequence[StoredRun], metric: str) -> str | None:
    """Returns the reason why this metric means another thing for each run even on the same rows, if there is one."""
    # A task with a reference model measures how far the model has moved from its own start.
    is_relative_to_start = metric != "score" and any(run.task.has_reference for run in runs)
    if is_relative_to_start and _differ_in_fingerprints(runs, "model", "lora.init"):
        return "These runs began from different models, each of which is its run's reference"
    is_relative_to_teacher = metric != "score" and any(run.task.has_teacher for run in runs)
    if is_relative_to_teacher and _differ_in_fingerprints(runs, "teacher"):
        return "These runs have different teachers, and each is measured against its own"
    if is_relative_to_teacher and _differ_in(runs, "train.max_new_tokens"):
        return "These runs' teachers cut their answers off at different lengths"
    return None


def _have_same_validation(runs: Sequence[StoredRun], metric: str) -> bool:
    if not _differ_in_fingerprints(runs, "data.valid", "data.labels"):
        return True
    # A mean over rows does not depend on how a model tokenizes them, as a language model's loss does.
    are_classifiers = all(run.fingerprints.get("data.labels") for run in runs)
    is_mean_over_rows = are_classifiers or metric in _SCORER_KEY_BY_METRIC
    if not is_mean_over_rows:
        return False
    if any(_differ_in(runs, key) for key in TARGET_COLUMN_KEYS):
        return False
    return _have_same_validation_rows(runs)


def _have_same_validation_rows(runs: Sequence[StoredRun]) -> bool:
    files = [current_run(run.path) / HELD_OUT_ROWS for run in runs]
    if not all(file.is_file() for file in files):
        return False
    rows_by_run = []
    for file in files:
        rows_by_run.append([row.fields for row in load_rows(file).values()])
    return all(rows == rows_by_run[0] for rows in rows_by_run[1:])


def _differ_in(runs: Sequence[StoredRun], key: str) -> bool:
    values = {str(without_scorers_folders(run.settings)[key]) for run in runs}
    return len(values) > 1


def _differ_in_fingerprints(runs: Sequence[StoredRun], *names: str) -> bool:
    for name in names:
        values = {run.fingerprints.get(name) for run in runs}
        if len(values) > 1:
            return True
    return False


def _differ_in_beta(runs: Sequence[StoredRun]) -> bool:
    all_have_margins = all("reward_margin" in run.task.metric_names for run in runs)
    betas = {run.settings["train.beta"] for run in runs}
    return all_have_margins and len(betas) > 1


def status_warnings(runs: Sequence[StoredRun]) -> list[str]:
    """Warns of each run that has diverged, is unfinished, or forgot."""
    warnings = []
    for run in runs:
        if run.status == "diverged":
            warnings.append(f"{run.path.name} has diverged.")
        elif run.status == "unfinished":
            warnings.append(f"{run.path.name} is unfinished.")
        elif has_forgotten(run.record["result"]):
            warnings.append(f"{run.path.name} forgot some of how the model answered general questions.")
    return warnings


def _close_lead_warnings(best: StoredRun, candidates: Sequence[StoredRun], metric: str) -> list[str]:
    """Warns if a paired test cannot tell the best run from some of the others."""
    best_measure = best.measures.get(metric)
    if best_measure is None:
        return []
    close_runs = []
    for run in candidates:
        measure = run.measures.get(metric)
        if run is best or measure is None:
            continue
        can_be_paired = len(measure.replicates) == len(best_measure.replicates)
        if can_be_paired and best_measure.change_from(measure) == "within noise":
            close_runs.append(run.path.name)
    if not close_runs:
        return []
    names = ", ".join(dict.fromkeys(close_runs))
    return [f"On {best_measure.rows:,} rows, the lead of {best.path.name} over {names} is within noise."]
