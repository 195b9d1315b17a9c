"""The generation jobs that share a generator, and the choice of which models can."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from macft.backends.decoding.mixed_lora import can_mix
from macft.inference.generation.generator import Generator
from macft.inference.generation.sequences import Request
from macft.inference.session import InferenceSession
from macft.planning.kv_cache import KvCacheBudget, kv_cache_budget
from macft.runtime.engine import Engine
from macft.serving.errors import ApiError
from macft.serving.jobs import GenerationJob, errors_fail_jobs

# One request may fill a usual batch. With room for a second, the next request need not preempt any of its rows.
_BATCHES_AT_ONCE = 2
# Mixing adapters takes a stacked copy of them. If that needs more of the spare memory than this, they take turns.
_MAX_SHARE_FOR_STACK = 0.25


class GenerationQueue:
    """Runs jobs in one continuous batch, whichever of its models they ask for."""

    def __init__(self, engine: Engine, free_bytes: int) -> None:
        """`free_bytes` is for its KV cache."""
        self._engine = engine
        self._free_bytes = free_bytes
        self._jobs: dict[GenerationJob, InferenceSession] = {}
        self._on_device: set[InferenceSession] = set()
        """Those whose adapters have been loaded."""
        self.generator = self._new_generator()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: GenerationJob, session: InferenceSession) -> None:
        """Checks a new job, and queues its completions."""
        job.begin(session)
        _check_prompts_fit(job, self.generator.cache_budget)
        self._enqueue(job, session)

    def step(self) -> None:
        """Runs one forward pass, and publishes what it has added to each job."""
        jobs = {}
        for job, session in self._jobs.items():
            if job.is_abandoned:
                job.cancel()
                continue
            with errors_fail_jobs([job], status=500):
                self._load_adapter(session)
                jobs[job] = session
        self._jobs = {}  # Each job that is still unfinished after the step comes back.

        advanced_completions = None
        with errors_fail_jobs(self._jobs_in_failed_pass(jobs), status=500):
            advanced_completions = set(self.generator.step())
        if advanced_completions is None:  # The step failed, and may have left the generator's caches in any state.
            self.generator = self._new_generator()
            for job, session in jobs.items():
                if not all(completion.finish_reason for completion in job.completions):
                    self._enqueue(job, session)
            return

        for job, session in jobs.items():
            with errors_fail_jobs([job], status=500):
                has_advanced = not advanced_completions.isdisjoint(job.completions)
                is_done = has_advanced and job.advance()
                if not is_done:
                    self._jobs[job] = session

    def _enqueue(self, job: GenerationJob, session: InferenceSession) -> None:
        request = Request(job.client, session.source.adapter)
        for completion in job.completions:
            self.generator.add(completion, request)
        self._jobs[job] = session

    def _jobs_in_failed_pass(self, jobs: Collection[GenerationJob]) -> Iterator[GenerationJob]:
        """Yields the jobs that had rows in the pass that has just failed. If none had, any may be the cause."""
        failed = set(self.generator.failed_completions)
        in_pass = [job for job in jobs if not failed.isdisjoint(job.completions)]
        yield from in_pass or jobs

    def _load_adapter(self, session: InferenceSession) -> None:
        """Puts an adapter on the device ahead of its first pass, where a failure would end the others' jobs too."""
        if session not in self._on_device:
            self._engine.use_adapter(session.source.adapter)
            self._on_device.add(session)

    def _new_generator(self) -> Generator:
        budget = kv_cache_budget(self._engine.spec, self._engine.device, self._free_bytes)
        return Generator(self._engine, replace(budget, max_rows=_BATCHES_AT_ONCE * budget.max_rows))


def generation_queues(engine: Engine, sessions: Sequence[InferenceSession]) -> dict[InferenceSession, GenerationQueue]:
    """Gives one queue to all models whose rows can share a pass, and each other model a queue of its own.

    The queues have equal parts of the spare memory.
    """
    mixable = [session for session in sessions if can_mix(engine.spec, session.source.adapter)]
    stack_values = sum(tensor.size for session in mixable for tensor in session.source.adapter.tensors.values())
    stack_bytes = stack_values * engine.device.activation_bytes

    groups = [[session] for session in sessions]
    free_bytes = engine.free_bytes
    if len(mixable) > 1 and stack_bytes <= _MAX_SHARE_FOR_STACK * free_bytes:
        groups = [mixable, *([session] for session in sessions if session not in mixable)]
        free_bytes -= stack_bytes

    queues: dict[InferenceSession, GenerationQueue] = {}
    for group in groups:
        queues |= dict.fromkeys(group, GenerationQueue(engine, free_bytes // len(groups)))
    return queues


def _check_prompts_fit(job: GenerationJob, cache_budget: KvCacheBudget) -> None:
    """Refuses a prompt whose KV cache would not fit even alone, unless by the estimate no prompt at all would."""
    longest_prompt = max(completion.prompt_length for completion in job.completions)
    has_any_memory = cache_budget.size_alone(1) < cache_budget.free_bytes
    if has_any_memory and cache_budget.size_alone(longest_prompt) > cache_budget.free_bytes:
        message = f"The input's {longest_prompt:,} tokens need more memory than this server has."
        raise ApiError(400, message, "context_length_exceeded")
