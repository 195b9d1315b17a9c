"""The loop of the one thread that uses the model. Requests for one adapter are batched, and the adapters take turns."""

import queue
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from macft.backends import host_memory
from macft.errors import MacftError
from macft.inference.generation.generator import Generator
from macft.inference.model import Model
from macft.inference.session import InferenceSession
from macft.notices import notice, quiet
from macft.planning.kv_cache import KvCacheBudget
from macft.runtime.engine import Engine
from macft.serving.errors import ApiError
from macft.serving.jobs import GenerationJob, TextResult, TextsJob

AnyJob = GenerationJob | TextsJob

# Switching adapters costs a part of a decoding step, so each adapter takes a few steps when others are waiting.
_DECODING_STEPS_PER_TURN = 4
# Texts are embedded or classified a few at a time, so that a long request holds up no other and can be abandoned.
_TEXTS_PER_TURN = 64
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

        self._generating_sessions = {
            session for session in sessions.values() if has_lm_head and session.source.has_lm_head
        }
        self._generators = {session: self._new_generator() for session in self._generating_sessions}
        self._generation_jobs: dict[InferenceSession, list[GenerationJob]] = {
            session: [] for session in self._generating_sessions
        }
        self._texts_jobs: list[TextsJob] = []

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
        """Begins the jobs that have arrived, and does a little work for every job. If idle, it waits briefly."""
        self._release_memory_if_due()
        is_idle = not self._texts_jobs and not any(self._generation_jobs.values())
        if is_idle:
            self._restore_settings()
        for job in self._take_submitted(wait=is_idle):
            if not job.is_abandoned:
                self._begin(job)

        self._process_texts()

        busy_sessions = [session for session, jobs in self._generation_jobs.items() if jobs]
        num_steps = _DECODING_STEPS_PER_TURN if len(busy_sessions) > 1 else 1
        for session in busy_sessions:
            for _ in range(num_steps):
                self._decoding_step(session)

    def _release_memory_if_due(self) -> None:
        # KV caches of ever different sizes leave buffers in the framework's pool, and fragment the heap.
        if time.monotonic() - self._memory_released_at > _SECONDS_BETWEEN_MEMORY_RELEASES:
            self._engine.release_memory()
            host_memory.trim()
            self._memory_released_at = time.monotonic()

    def _restore_settings(self) -> None:
        """Undoes the smaller batches that one request forced by running out of memory, so that later ones are fast."""
        for generator in self._generators.values():
            generator.restore_batch_size()
        self._engine.restore_initial_runtime()

    def _take_submitted(self, *, wait: bool) -> list[AnyJob]:
        jobs = []
        with suppress(queue.Empty):
            jobs.append(self._submitted.get(block=wait, timeout=_IDLE_WAIT_SECONDS))
            for _ in range(self._submitted.qsize()):
                jobs.append(self._submitted.get_nowait())
        return jobs

    def _begin(self, job: AnyJob) -> None:
        """Checks a new job, and adds it to those in progress."""
        session = self.sessions[job.model_id]
        with _errors_fail_jobs([job], status=400), quiet(True):
            if isinstance(job, TextsJob):
                job.begin(session)
                self._texts_jobs.append(job)
                return
            if session not in self._generating_sessions:
                message = f"The model {job.model_id} cannot generate text. Use it to classify or embed."
                raise ApiError(400, message, param="model")
            job.begin(session)
            generator = self._generators[session]
            _check_prompts_fit(job, generator.cache_budget)
            for completion in job.completions:
                generator.add(completion)
            self._generation_jobs[session].append(job)

    def _process_texts(self) -> None:
        """Runs one batch for each model that has texts to embed, and one for each that has texts to classify."""
        groups: dict[tuple[InferenceSession, bool], list[TextsJob]] = defaultdict(list)
        for job in self._texts_jobs:
            if not job.is_abandoned:
                groups[self.sessions[job.model_id], job.is_embedding].append(job)
        self._texts_jobs = []  # Each job that is still unfinished after its batch comes back.
        for (session, is_embedding), jobs in groups.items():
            with _errors_fail_jobs(jobs, status=500), quiet(True):
                self._process_texts_batch(session, jobs, is_embedding=is_embedding)

    def _process_texts_batch(self, session: InferenceSession, jobs: list[TextsJob], *, is_embedding: bool) -> None:
        texts_per_job = max(1, _TEXTS_PER_TURN // len(jobs))
        texts_by_job = [job.next_texts(texts_per_job) for job in jobs]
        batch = [text for texts in texts_by_job for text in texts]

        self._engine.use_adapter(session.source.adapter)
        model = Model(session)
        results: Iterable[TextResult] = model.embed(batch) if is_embedding else model.predict(batch)

        remaining_results = iter(results)
        for job, texts in zip(jobs, texts_by_job):
            job.results.extend(islice(remaining_results, len(texts)))
            if len(job.results) < len(job.texts):
                self._texts_jobs.append(job)
            else:
                job.publish(job.results, is_last=True)

    def _decoding_step(self, session: InferenceSession) -> None:
        """Takes one step of continuous batching for all of a model's generation jobs."""
        jobs = []
        for job in self._generation_jobs[session]:
            if job.is_abandoned:
                job.cancel()
            else:
                jobs.append(job)
        self._generation_jobs[session] = []  # Each job that is still unfinished after the step comes back.

        advanced_completions = None
        with _errors_fail_jobs(jobs, status=500):
            self._engine.use_adapter(session.source.adapter)
            advanced_completions = set(self._generators[session].step())
        if advanced_completions is None:  # The step failed, and may have left the generator's caches in any state.
            self._generators[session] = self._new_generator()
            return

        for job in jobs:
            with _errors_fail_jobs([job], status=500):
                has_advanced = not advanced_completions.isdisjoint(job.completions)
                is_done = has_advanced and job.advance(session)
                if not is_done:
                    self._generation_jobs[session].append(job)

    def _new_generator(self) -> Generator:
        """Returns a generator with one model's equal share of the memory for KV caches."""
        return Generator(self._engine, 1 / len(self._generating_sessions))


def _check_prompts_fit(job: GenerationJob, cache_budget: KvCacheBudget) -> None:
    """Refuses a prompt whose KV cache would not fit even alone, unless by the estimate no prompt at all would."""
    longest_prompt = max(completion.prompt_length for completion in job.completions)
    has_any_memory = cache_budget.size_alone(1) < cache_budget.free_bytes
    if has_any_memory and cache_budget.size_alone(longest_prompt) > cache_budget.free_bytes:
        message = f"The input's {longest_prompt:,} tokens need more memory than this server has."
        raise ApiError(400, message, "context_length_exceeded")


@contextmanager
def _errors_fail_jobs(jobs: Sequence[AnyJob], status: int) -> Iterator[None]:
    """Makes an error in the block end these jobs, and not the server. A `MacftError` gets the HTTP `status`."""
    try:
        yield
        return
    except ApiError as error:
        failure = error.with_traceback(None)  # Its frames would keep this thread's arrays alive.
    except MacftError as error:
        failure = ApiError(status, str(error))
    except Exception:  # noqa: BLE001
        # Anything else is a bug, which one client's request must not turn into an outage for the others. The
        # traceback goes to the log only, since it shows local paths. Ctrl-C is not caught, and ends the server.
        notice(f"A request failed with an internal error.\n{traceback.format_exc()}")
        failure = ApiError(500, "Internal error in macft. The server's log has the details.")
    for job in jobs:
        job.cancel()
        job.publish(failure, is_last=True)
