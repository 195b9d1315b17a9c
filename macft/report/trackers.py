"""Sends a run's settings and metrics to Weights & Biases and MLflow.

A tracker is called from a thread of its own, so a slow server does not hold up a step. One that fails is dropped with a
notice. It has missed nothing for good, since a resumed run first sends it what it lacks of metrics.jsonl.
"""

import math
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from queue import SimpleQueue
from typing import ClassVar

from macft.errors import first_line, require_extra
from macft.json_types import JsonObject
from macft.notices import notice
from macft.recipe import Recipe, Settings
from macft.runs.folder import RunFolder
from macft.runs.metrics_log import read_metrics, scalars_by_tag

SECONDS_TO_FINISH = 30
"""How long a run that has ended waits for a tracker."""
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_MLFLOW_ID_TAG = "macft.run_id"
_MLFLOW_PARAMS_AT_ONCE = 100
_MLFLOW_METRICS_AT_ONCE = 1000


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run as it starts."""

    id: str
    """It stays the same when the run is resumed or extended."""
    name: str
    settings: Settings


@dataclass
class Ending:
    """How a run ended. Until it is filled in, it stands for one that was stopped."""

    has_finished: bool = False
    verdict: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    """Those of the weights that were kept, which need not be the last step's."""

    @property
    def scalars(self) -> dict[str, float]:
        return {f"final/{name}": value for name, value in self.metrics.items() if value is not None}


class Tracker(ABC):
    """One service's client. Only the constructor runs on the trainer's thread."""

    key: ClassVar[str]
    """Its key in a recipe, which is also the name of its extra and of its module."""
    title: ClassVar[str]

    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._library = import_module(self.key)

    @abstractmethod
    def start(self, run: TrackedRun) -> None:
        """Creates the run on the service, or reopens it."""

    @abstractmethod
    def log(self, lines: Sequence[JsonObject]) -> None:
        """Sends lines of metrics.jsonl, apart from those that the service has from before a resume."""

    @abstractmethod
    def finish(self, ending: Ending) -> None: ...


class WandbTracker(Tracker):
    key = "wandb"
    title = "Weights & Biases"

    def start(self, run: TrackedRun) -> None:
        wandb = self._library
        is_online = wandb.setup().settings.mode in ("online", "shared")
        # Left to itself, the client would ask for a key in the middle of the progress bar.
        if is_online and not wandb.login(prompt=False):
            raise PermissionError("You are not logged in. Run `wandb login`, or set WANDB_MODE=offline")
        entity, _, project = self._destination.rpartition("/")
        # The console can show rows of the data, and the working folder's code is not macft's to send.
        settings = wandb.Settings(console="off", disable_git=True, save_code=False, finish_timeout=SECONDS_TO_FINISH)
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=run.id,
            name=run.name,
            config=run.settings,
            allow_val_change=True,
            resume="allow" if is_online else None,
            reinit="create_new",  # The caller may have a run of their own open.
            settings=settings,
        )
        self._first_new_step = self._run.step

    def log(self, lines: Sequence[JsonObject]) -> None:
        for line in lines:
            if line["step"] >= self._first_new_step:
                self._run.log(scalars_by_tag(line), step=line["step"])

    def finish(self, ending: Ending) -> None:
        if ending.verdict:
            self._run.summary.update({"verdict": ending.verdict, **ending.scalars})
        self._run.finish(exit_code=0 if ending.has_finished else 1)


class MlflowTracker(Tracker):
    """It uses a client of its own, and so leaves the caller's active run alone."""

    key = "mlflow"
    title = "MLflow"

    def start(self, run: TrackedRun) -> None:
        self._client = self._library.MlflowClient()
        experiment_id = self._experiment_id()
        self._last_step_by_tag: dict[str, int] = {}
        earlier_runs = self._client.search_runs([experiment_id], f"tags.`{_MLFLOW_ID_TAG}` = '{run.id}'")
        if earlier_runs:
            self._reopen(earlier_runs[0].info.run_id, list(earlier_runs[0].data.metrics))
        else:
            self._create(experiment_id, run)

    def _experiment_id(self) -> str:
        experiment = self._client.get_experiment_by_name(self._destination)
        if experiment is None:
            return self._client.create_experiment(self._destination)
        return experiment.experiment_id

    def _create(self, experiment_id: str, run: TrackedRun) -> None:
        created = self._client.create_run(experiment_id, tags={_MLFLOW_ID_TAG: run.id}, run_name=run.name)
        self._run_id = created.info.run_id
        params = [self._library.entities.Param(key, str(value)) for key, value in run.settings.items()]
        for start in range(0, len(params), _MLFLOW_PARAMS_AT_ONCE):
            self._client.log_batch(self._run_id, params=params[start : start + _MLFLOW_PARAMS_AT_ONCE])

    def _reopen(self, run_id: str, tags: list[str]) -> None:
        self._run_id = run_id
        self._client.update_run(run_id, status="RUNNING")
        for tag in tags:
            history = self._client.get_metric_history(run_id, tag)
            self._last_step_by_tag[tag] = max(metric.step for metric in history)

    def log(self, lines: Sequence[JsonObject]) -> None:
        metrics = []
        for line in lines:
            for tag, value in scalars_by_tag(line).items():
                if line["step"] > self._last_step_by_tag.get(tag, -math.inf):
                    metrics.append(self._metric(tag, value, line["step"]))
        for start in range(0, len(metrics), _MLFLOW_METRICS_AT_ONCE):
            self._client.log_batch(self._run_id, metrics=metrics[start : start + _MLFLOW_METRICS_AT_ONCE])

    def finish(self, ending: Ending) -> None:
        if ending.verdict:
            self._client.set_tag(self._run_id, "verdict", ending.verdict)
            metrics = [self._metric(tag, value, step=0) for tag, value in ending.scalars.items()]
            self._client.log_batch(self._run_id, metrics=metrics)
        self._client.set_terminated(self._run_id, "FINISHED" if ending.has_finished else "FAILED")

    def _metric(self, tag: str, value: float, step: int) -> object:
        milliseconds = round(time.time() * 1000)
        return self._library.entities.Metric(tag, value, milliseconds, step)


TRACKERS: tuple[type[Tracker], ...] = (WandbTracker, MlflowTracker)


class _TrackerThread:
    """Feeds one tracker from a queue."""

    def __init__(self, tracker: Tracker, run: TrackedRun) -> None:
        self._tracker = tracker
        self._queue: SimpleQueue[JsonObject | Ending] = SimpleQueue()
        self._thread = threading.Thread(target=self._feed, args=[run], name=f"macft-{tracker.key}", daemon=True)
        self._thread.start()

    def put(self, item: JsonObject | Ending) -> None:
        if self._thread.is_alive():
            self._queue.put(item)

    def wait(self) -> None:
        self._thread.join(SECONDS_TO_FINISH)
        if self._thread.is_alive():
            notice(f"{self._tracker.title} has not answered in time, and may lack some metrics. The run has them all.")

    def _feed(self, run: TrackedRun) -> None:
        with _failure_as_notice(self._tracker.title):
            self._tracker.start(run)
            while True:
                # Whatever has piled up during the last request goes into the next.
                items = [self._queue.get() for _ in range(max(1, self._queue.qsize()))]
                self._tracker.log([item for item in items if not isinstance(item, Ending)])
                if isinstance(items[-1], Ending):
                    self._tracker.finish(items[-1])
                    return


class Trackers:
    """A trainer callback that passes each line to all the recipe's trackers. Closing it tells them `ending`."""

    def __init__(self, recipe: Recipe, folder: RunFolder | None) -> None:
        """Only rank 0 has a `folder`, and the other ranks send nothing."""
        self.ending = Ending()
        self._threads: list[_TrackerThread] = []
        tracker_types = _named_in(recipe)
        if folder is None or not tracker_types:
            return
        run = TrackedRun(folder.tracking_id(), folder.output.name, dict(folder.record["settings"]))
        for tracker_type in tracker_types:
            with _failure_as_notice(tracker_type.title):
                tracker = tracker_type(getattr(recipe, tracker_type.key))
                self._threads.append(_TrackerThread(tracker, run))
        for line in read_metrics(folder.path):
            self(line)

    def __call__(self, line: JsonObject) -> None:
        for thread in self._threads:
            thread.put(line)

    def close(self) -> None:
        for thread in self._threads:
            thread.put(self.ending)
        for thread in self._threads:
            thread.wait()


def require_trackers(recipe: Recipe) -> None:
    """Refuses, before any work, a recipe that names a tracker whose client is not installed."""
    for tracker_type in _named_in(recipe):
        require_extra(tracker_type.key, tracker_type.key, f"Logging to {tracker_type.title}")


def _named_in(recipe: Recipe) -> list[type[Tracker]]:
    return [tracker_type for tracker_type in TRACKERS if getattr(recipe, tracker_type.key)]


@contextmanager
def _failure_as_notice(title: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 (a client and its server can fail in any way)
        cause = _CREDENTIALS_IN_URL.sub("", first_line(error)).rstrip(".")
        notice(f"Logging to {title} has stopped: {cause}. The run goes on, and metrics.jsonl has every value.")
