"""Compares several runs by scoring each on the same data, and tests each against the best."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from macft.adapters.source import open_source
from macft.data.documents import DocumentFiles
from macft.data.reading.sources import choose_split, find_splits, local_files
from macft.errors import MacftError
from macft.experiments.side_by_side import (
    TARGET_COLUMN_KEYS,
    StoredRun,
    compared_runs,
    metric_across_betas,
    status_warnings,
    why_metric_differs,
)
from macft.inference.evaluation.evaluate import stored_reward
from macft.inference.evaluation.shared_rows import SharedMeasures, measure_on_shared_rows
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject
from macft.recipe import Machine
from macft.report.metric_tables import PairedTest, RunComparison
from macft.tasks.metrics.confidence_intervals import Measure
from macft.tasks.scoring.scorers import Scorer


def compare_on_data(
    runs: Sequence[StoredRun],
    data: object,
    scorer: Scorer | None,
    max_tokens: int,
    machine: Machine,
    data_settings: JsonObject,
    base: str | None = None,
) -> RunComparison:
    """Ranks the runs by their task's main metric on `data` or, with a scorer, by the score of their completions."""
    if isinstance(data, Iterator):  # Each run reads the rows again.
        data = list(data)
    sessions = []
    for run in runs:
        source = open_source(str(run.path), base, may_be_untrained=True)
        sessions.append((str(run.path), InferenceSession(source, machine, data_settings)))
    if scorer is None:
        scorer = _common_reward([session for _, session in sessions])
    if scorer is None:
        _refuse_different_tasks(runs, all(session.source.has_lm_head for _, session in sessions))
    shared = measure_on_shared_rows(sessions, data, scorer, max_tokens)

    entries = compared_runs(runs)
    for entry, measures in zip(entries, shared.by_model):
        entry["metrics"] = {name: measure.value for name, measure in measures.items()}
        entry["intervals"] = {name: measure.interval for name, measure in measures.items()}
    metric = "score" if scorer else metric_across_betas(runs, runs[0].task.main_metric)
    warnings = status_warnings(runs) + _trained_on_warnings(runs, data)
    comparison = RunComparison(runs=entries, best=None, best_by=metric, warnings=warnings, rows=shared.rows, tests=[])

    obstacle = _why_not_comparable(runs, metric, shared, data_settings)
    if obstacle:
        warnings.append(f"{obstacle}, so none is named the best.")
        return comparison
    measures_to_rank = [measures[metric] for measures in shared.by_model]
    best_index = max(range(len(runs)), key=lambda index: measures_to_rank[index].gain_over(measures_to_rank[0]))
    comparison["best"] = str(runs[best_index].path)
    for index, run in enumerate(runs):
        if index != best_index:
            comparison["tests"].append(_paired_test(run, measures_to_rank[index], measures_to_rank[best_index]))
    return comparison


def _common_reward(sessions: Sequence[InferenceSession]) -> Scorer | None:
    """Returns the built-in reward that the runs trained on, if any did. They must not have different ones."""
    rewards = [stored_reward(session) for session in sessions]
    by_name = {reward.name: reward for reward in rewards if reward}
    if len(by_name) > 1:
        raise MacftError("These runs have different rewards. Name the one to compare them by, with --score.")
    return next(iter(by_name.values()), None)


def _refuse_different_tasks(runs: Sequence[StoredRun], all_generate: bool) -> None:
    tasks = list(dict.fromkeys(run.task for run in runs))
    if len(tasks) == 1:
        return
    message = f"These runs have different tasks ({', '.join(task.name for task in tasks)}), whose metrics differ."
    if all_generate:
        message += " Add --score to compare their answers."
    raise MacftError(message)


def _why_not_comparable(
    runs: Sequence[StoredRun], metric: str, shared: SharedMeasures, data_settings: JsonObject
) -> str | None:
    for key in TARGET_COLUMN_KEYS:
        columns = {str(run.settings[key]) for run in runs} - {"auto"}
        if len(columns) > 1 and key.removeprefix("data.") not in data_settings:
            return f"These runs differ in {key}"
    if any(metric not in measures for measures in shared.by_model):
        return f"The {metric} of some of these runs is not defined on these rows"
    if metric == "score":
        return None
    if metric == "loss" and not shared.have_same_targets:
        return "These runs tokenize the rows differently, and only --score can compare such runs"
    return why_metric_differs(runs, metric)


def _trained_on_warnings(runs: Sequence[StoredRun], data: object) -> list[str]:
    scored_files = _local_split(data, "test", "valid", "train")
    warnings = []
    for run in runs:
        if scored_files & _local_split(run.settings["data.train"], "train"):
            warnings.append(f"{run.path.name} was trained on this file, so its metrics show what it has memorised.")
    return warnings


def _local_split(data: object, *preferred: str) -> set[Path]:
    """Returns the files of the data's preferred split, or none if they are not on this machine."""
    try:
        parts = choose_split(find_splits(data), *preferred) if local_files(data) else []
    except MacftError:  # A run's own data may have changed in any way since.
        return set()
    files = [part for part in parts if isinstance(part, Path)]
    files += [path for part in parts if isinstance(part, DocumentFiles) for path in part.files]
    return {path.resolve() for path in files}


def _paired_test(run: StoredRun, measure: Measure, best: Measure) -> PairedTest:
    difference = measure.difference_from(best)
    return PairedTest(
        output=str(run.path),
        difference=difference.value,
        interval=difference.interval,
        p_value=difference.p_value,
        change=measure.change_from(best),
    )
