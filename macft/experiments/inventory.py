"""Lists the runs in a folder, for `macft runs`."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from macft.errors import MacftError
from macft.experiments.side_by_side import StoredRun, read_run
from macft.files import tree_size
from macft.notices import notice
from macft.ownership.records import run_record
from macft.runs.folder import is_locked

# A project's folder holds runs/, which holds a sweep, which holds a run.
_MAX_DEPTH = 3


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


def run_folders(folder: Path, depth: int = _MAX_DEPTH) -> list[Path]:
    """Returns the folder if it is a run, and otherwise the runs below it. Hidden folders and links are left out."""
    if run_record(folder):
        return [folder]
    runs = []
    if depth > 0:
        for child in sorted(folder.glob("[!.]*/")):
            if not child.is_symlink():
                with suppress(PermissionError):  # Such as a disk's lost+found, or another user's folder.
                    runs += run_folders(child, depth - 1)
    return runs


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
