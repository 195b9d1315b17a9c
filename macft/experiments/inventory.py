"""Lists the runs in a folder, for `macft runs`."""

from pathlib import Path
from typing import TypedDict

from macft.errors import MacftError
from macft.experiments.side_by_side import StoredRun, read_run
from macft.files import tree_size
from macft.notices import notice
from macft.runs.finding import run_folders
from macft.runs.folder import is_locked


class ListedRun(TypedDict):
    """One run, as its folder describes it."""

    output: str
    status: str
    """One of `running`, `unfinished`, `finished` and `diverged`."""
    task: str
    model: str
    started_on: str
    step: int
    steps: int
    measure: str | None
    """The name of the task's main validation metric, if the run has been evaluated."""
    value: float | None
    bytes: int


def list_runs(folder: Path) -> list[ListedRun]:
    """Describes each run in a folder, the oldest first. One that cannot be read gets a notice."""
    if not folder.is_dir():
        raise MacftError(f"There is no folder {folder}. Name the one that holds your runs.")
    runs = []
    for path in run_folders(folder):
        try:
            runs.append(_describe(read_run(path)))
        except MacftError as error:
            notice(str(error))
    return sorted(runs, key=lambda run: run["started_on"])


def _describe(run: StoredRun) -> ListedRun:
    metrics = run.metrics
    # The user's own scorer says more than the task's metric does.
    candidates = ("score", run.task.main_metric, "loss")
    measure = next((name for name in candidates if f"valid_{name}" in metrics), None)
    return ListedRun(
        output=str(run.path),
        status="running" if is_locked(run.path) else run.status,
        task=run.settings["task"],
        model=run.settings["model"],
        started_on=run.record.get("started_on", ""),
        step=max((line["step"] for line in run.lines), default=0),
        steps=run.settings["train.steps"],
        measure=measure,
        value=metrics.get(f"valid_{measure}"),
        bytes=tree_size(run.path),
    )
