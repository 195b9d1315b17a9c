"""The loop of the one thread that uses the model. Jobs that can share a pass share a queue, and queues take turns."""

import queue
import time
from contextlib import suppress

from macft.backends import host_memory
from macft.inference.fair_share import FairShare
from macft.inference.session import InferenceSession
from macft.notices import quiet
from macft.runtime.engine import Engine
from macft.serving.errors import ApiError
from macft.serving.generation_queue import GenerationQueue, generation_queues
from macft.serving.jobs import GenerationJob, errors_fail_jobs
from macft.serving.texts_job import TextsJob
from macft.serving.texts_queue import TextsQueue

AnyJob = GenerationJob | TextsJob
_JobQueue = GenerationQueue | TextsQueue

# Switching adapters costs a part of a decoding step, so a queue takes a few quick steps when others are waiting.
_MAX_STEPS_PER_TURN = 4
_SECONDS_PER_TURN = 0.2
# An idle worker wakes this often, so that its caller can see whether the HTTP thread is still alive.
_IDLE_WAIT_SECONDS = 0.2
_SECONDS_BETWEEN_MEMORY_RELEASES = 2


class Worker:
    """Runs the jobs that the HTTP thread submits. Only `check_model_id` and `submit` may be called from that thread."""

    def __init__(self, engine: Engine, sessions: dict[str, InferenceSession], *, has_lm_head: bool) -> None:
        """`sessions` are by model id, and all use `engine`. `has_lm_head` says if that has loaded the output head."""
        self.sessions = sessions
        self._engine = engine
        self._submitted: queue.SimpleQueue[AnyJob] = queue.SimpleQueue()
        self._memory_released_at = time.monotonic()

        distinct_sessions = list(dict.fromkeys(sessions.values()))
        generating = [session for session in distinct_sessions if has_lm_head and session.source.has_lm_head]
        self._generation_queues = generation_queues(engine, generating)
        self._texts_queues = {
            (session, is_embedding): TextsQueue(session, is_embedding=is_embedding)
            for session in distinct_sessions
            for is_embedding in (False, True)
        }
        self._seconds: FairShare[_JobQueue] = FairShare()

    def check_model_id(self, model_id: str) -> None:
        """Refuses an unknown id. An id is only ever looked up here, so a request cannot name a path."""
        if model_id not in self.sessions:
            raise ApiError(
                404, f"Unknown model. The models are {', '.join(self.sessions)}.", "model_not_found", "model"
            )

    def submit(self, job: AnyJob) -> None:
        """Queues a job for the next turn."""
        self.check_model_id(job.model_id)
        self._submitted.put(job)

    def take_a_turn(self) -> None:
        """Begins the jobs that have arrived, and runs the queue that has had least time. If idle, it waits a bit."""
        self._release_memory_if_due()
        is_idle = not self._busy_queues()
        if is_idle:
            self._restore_settings()
        for job in self._take_submitted(wait=is_idle):
            if not job.is_abandoned:
                self._begin(job)

        busy_queues = self._busy_queues()
        self._seconds.set_waiting(busy_queues)
        if busy_queues:
            self._run(self._seconds.least_served(), _MAX_STEPS_PER_TURN if len(busy_queues) > 1 else 1)

    def _busy_queues(self) -> list[_JobQueue]:
        all_queues: list[_JobQueue] = [*dict.fromkeys(self._generation_queues.values()), *self._texts_queues.values()]
        return [job_queue for job_queue in all_queues if job_queue]

    def _run(self, job_queue: _JobQueue, max_steps: int) -> None:
        started = time.perf_counter()
        for _ in range(max_steps):
            job_queue.step()
            has_new_jobs = not self._submitted.empty()
            if not job_queue or has_new_jobs or time.perf_counter() - started > _SECONDS_PER_TURN:
                break
        self._seconds.charge(job_queue, time.perf_counter() - started)

    def _release_memory_if_due(self) -> None:
        # KV caches of ever different sizes leave buffers in the framework's pool, and fragment the heap.
        if time.monotonic() - self._memory_released_at > _SECONDS_BETWEEN_MEMORY_RELEASES:
            self._engine.release_memory()
            host_memory.trim()
            self._memory_released_at = time.monotonic()

    def _restore_settings(self) -> None:
        """Undoes the smaller batches that one request forced by running out of memory, so that later ones are fast."""
        for generation_queue in self._generation_queues.values():
            generation_queue.generator.restore_batch_size()
        self._engine.restore_initial_runtime()

    def _take_submitted(self, *, wait: bool) -> list[AnyJob]:
        jobs = []
        with suppress(queue.Empty):
            jobs.append(self._submitted.get(block=wait, timeout=_IDLE_WAIT_SECONDS))
            for _ in range(self._submitted.qsize()):
                jobs.append(self._submitted.get_nowait())
        return jobs

    def _begin(self, job: AnyJob) -> None:
        """Checks a new job, and adds it to its queue."""
        session = self.sessions[job.model_id]
        with errors_fail_jobs([job], status=400), quiet(True):
            if isinstance(job, TextsJob):
                self._texts_queues[session, job.is_embedding].add(job)
            elif session in self._generation_queues:
                self._generation_queues[session].add(job, session)
            else:
                message = f"The model {job.model_id} cannot generate text. Use it to classify or embed."
                raise ApiError(400, message, param="model")
