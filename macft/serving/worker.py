"""The one thread that uses the model. Requests for one adapter share their passes, and the adapters take turns."""

import queue
import time
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice

from macft.backends import host_memory
from macft.errors import MacftError
from macft.inference.generation import Generator
from macft.inference.model import Model
from macft.inference.runner import Runner
from macft.notices import notice, quiet
from macft.planning.cache_room import CacheRoom
from macft.runtime.engine import Engine
from macft.serving.bodies import ApiError
from macft.serving.jobs import GenerationJob, Job, TextsJob

_PASSES_IN_A_TURN = 4  # Changing the adapter costs a part of a pass.
_TEXTS_IN_A_TURN = 64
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
        self._reading: list[TextsJob] = []
        self._runtime, self._backend = engine.runtime, weakref.ref(engine.backend)
        self._most_rows = max((own.room.most_rows for own in self._generators.values()), default=0)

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
        self._read_texts()
        busy = [runner for runner, jobs in self._under_way.items() if jobs]
        for runner in busy:
            self._engine.use(runner.source.adapter)
            for _ in range(_PASSES_IN_A_TURN if len(busy) > 1 else 1):
                self._pass(runner)

    def _arrived(self) -> list[Job]:
        jobs: list[Job] = []
        if time.monotonic() - self._trimmed_at > _SECONDS_BETWEEN_TRIMS:
            # Caches of ever other sizes leave buffers in MLX's pool, which configuring empties, and holes in the heap.
            if self._engine.device.backend == "mlx":
                self._engine.backend.configure(self._engine.runtime)
            host_memory.trim()
            self._trimmed_at = time.monotonic()
        if is_idle := not self._reading and not any(self._under_way.values()):
            self._recover()
        with suppress(queue.Empty):
            jobs.append(self._arrivals.get(is_idle, _IDLE_SECONDS))
            jobs += [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
        return jobs

    def _begin(self, jobs: list[Job]) -> None:
        for job in (job for job in jobs if not job.is_abandoned):
            runner = self.runners[job.model]
            with _failing([job], 400), quiet(True):
                if isinstance(job, TextsJob):
                    job.begin(runner)
                    self._reading.append(job)
                elif runner not in self._writers:
                    raise ApiError(
                        400, f"The model {job.model} does not write. It may classify or embed.", param="model"
                    )
                elif isinstance(job, GenerationJob):
                    job.begin(runner)
                    _check_room(job, self._generators[runner].room)
                    for answer in job.answers:
                        self._generators[runner].add(answer)
                    self._under_way[runner].append(job)

    def _read_texts(self) -> None:
        """A turn's worth, so that a long request holds up no other, and ends when its client leaves."""
        together: dict[tuple[Runner, bool], list[TextsJob]] = defaultdict(list)
        jobs, self._reading = [job for job in self._reading if not job.is_abandoned], []
        for job in jobs:
            together[self.runners[job.model], job.embeds].append(job)
        for (runner, embeds), group in together.items():
            share, model = max(1, _TEXTS_IN_A_TURN // len(group)), Model(runner)
            with _failing(group, 500), quiet(True):
                self._engine.use(runner.source.adapter)
                parts = [job.texts[len(job.results) :][:share] for job in group]
                found = iter((model.embed if embeds else model.predict)(list(chain(*parts))))
                for job, part in zip(group, parts):
                    job.results += islice(found, len(part))
                    if len(job.results) < len(job.texts):
                        self._reading.append(job)
                    else:
                        job.publish(job.results, is_last=True)

    def _recover(self) -> None:
        """While idle. What one request forced, by running short of memory, is not kept for all later ones."""
        engine = self._engine
        for generator in self._generators.values():
            generator.room = replace(generator.room, most_rows=self._most_rows)
        if engine.runtime != self._runtime and engine.backend is self._backend():
            engine.runtime = self._runtime
            engine.backend.configure(self._runtime)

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


def _check_room(job: GenerationJob, room: CacheRoom) -> None:
    longest = max(answer.prompt_length for answer in job.answers)
    if room.size_alone(longest) > room.spare_bytes > room.size_alone(1):
        raise ApiError(
            400, f"The input's {longest:,} tokens need more memory than this server has.", "context_length_exceeded"
        )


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
