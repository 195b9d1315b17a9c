"""The one thread that uses the model. Requests for one adapter share their passes, and the adapters take turns."""

import queue
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from macft.backends import host_memory
from macft.errors import MacftError
from macft.inference.engine import Engine
from macft.inference.generation import Generator
from macft.inference.model import Model
from macft.inference.runner import Runner
from macft.notices import notice, quiet
from macft.serving.bodies import ApiError
from macft.serving.jobs import GenerationJob, Job, TextsJob

_PASSES_IN_A_TURN = 4  # Changing the adapter costs a part of a pass.
_IDLE_SECONDS, _SECONDS_BETWEEN_TRIMS = 0.2, 2


class Worker:
    def __init__(self, engine: Engine, runners: dict[str, Runner], writes: bool) -> None:
        """`writes` says whether the output head is loaded."""
        self.runners, self._engine = runners, engine
        self._trimmed_at = time.monotonic()
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._writers = {runner for runner in runners.values() if writes and runner.source.has_lm_head}
        self._generators = {runner: self._generator() for runner in self._writers}
        self._under_way: dict[Runner, list[GenerationJob]] = {runner: [] for runner in self._writers}

    def check_model(self, name: str) -> None:
        """An id is only ever looked up here, so a request cannot name a path."""
        if name not in self.runners:
            raise ApiError(
                404, f"There is no such model. There are: {', '.join(self.runners)}.", "model_not_found", "model"
            )

    def submit(self, job: Job) -> None:
        """From any thread."""
        self.check_model(job.model)
        self._arrivals.put(job)

    def take_a_turn(self) -> None:
        self._begin(self._arrived())
        busy = [runner for runner, jobs in self._under_way.items() if jobs]
        for runner in busy:
            self._engine.use(runner.source.adapter)
            for _ in range(_PASSES_IN_A_TURN if len(busy) > 1 else 1):
                self._pass(runner)

    def _arrived(self) -> list[Job]:
        jobs: list[Job] = []
        if time.monotonic() - self._trimmed_at > _SECONDS_BETWEEN_TRIMS:
            host_memory.trim()  # Caches of ever other sizes leave holes in the heap.
            self._trimmed_at = time.monotonic()
        with suppress(queue.Empty):
            jobs.append(self._arrivals.get(not any(self._under_way.values()), _IDLE_SECONDS))
            jobs += [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
        return jobs

    def _begin(self, jobs: list[Job]) -> None:
        together: dict[tuple[Runner, bool], list[TextsJob]] = defaultdict(list)
        for job in (job for job in jobs if not job.is_abandoned):
            runner = self.runners[job.model]
            with _failing([job], 400), quiet(True):
                if isinstance(job, TextsJob):
                    job.begin(runner)
                    together[runner, job.embeds].append(job)
                elif runner not in self._writers:
                    raise ApiError(
                        400, f"The model {job.model} does not write. It may classify or embed.", param="model"
                    )
                elif isinstance(job, GenerationJob):
                    job.begin(runner)
                    for answer in job.answers:
                        self._generators[runner].add(answer)
                    self._under_way[runner].append(job)
        for (runner, embeds), group in together.items():
            group, model = [job for job in group if not job.is_abandoned], Model(runner)
            with _failing(group, 500), quiet(True):
                self._engine.use(runner.source.adapter)
                texts = [text for job in group for text in job.texts]
                found = iter((model.embed if embeds else model.predict)(texts))
                for job in group:
                    job.publish(list(islice(found, len(job.texts))), is_last=True)

    def _pass(self, runner: Runner) -> None:
        for job in self._under_way[runner]:
            if job.is_abandoned:
                _cancel(job)
        jobs, self._under_way[runner] = [job for job in self._under_way[runner] if not job.is_abandoned], []
        advanced = None
        with _failing(jobs, 500):
            advanced = set(self._generators[runner].step())
        if advanced is None:
            self._generators[runner] = self._generator()
            return
        for job in jobs:
            with _failing([job], 500):
                if advanced.isdisjoint(job.answers) or not job.advance(runner):
                    self._under_way[runner].append(job)

    def _generator(self) -> Generator:
        return Generator(self._engine, 1 / len(self._writers))


def _cancel(job: Job) -> None:
    for answer in job.answers if isinstance(job, GenerationJob) else ():
        answer.finish_reason = answer.finish_reason or "cancelled"


@contextmanager
def _failing(jobs: Sequence[Job], status: int) -> Iterator[None]:
    """An error ends these jobs, and not the server. `status` is for one that the user could fix."""
    try:
        yield
        return
    except ApiError as error:
        failure = error.with_traceback(None)
    except MacftError as error:
        failure = ApiError(status, str(error))
    except Exception:  # noqa: BLE001 (it is logged, and the client is told)
        notice(f"A request met a fault in macft.\n{traceback.format_exc()}")
        failure = ApiError(500, "A fault in macft. The server's log has more.")
    for job in jobs:
        _cancel(job)
        job.publish(failure, is_last=True)
