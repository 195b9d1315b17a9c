"""The jobs that ask one model for embeddings, or for labels. Their texts are run a small batch at a time."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import islice

from macft.inference.fair_share import MAX_OVERTAKING, FairShare
from macft.inference.model import Model
from macft.inference.session import InferenceSession
from macft.notices import quiet
from macft.serving.jobs import errors_fail_jobs
from macft.serving.texts_job import TextResult, TextsJob

# A request that arrives waits for the batch that is running, so that is at most this fraction of the queued tokens.
_MAX_BATCH_FRACTION = 1 / 32
_MAX_TEXTS = 64
# Once a batch completes a request, it grows to at most this many times its tokens, so as not to hold that up.
_MAX_GROWTH = 4


class TextsQueue:
    """Fills each batch as generation admits rows: fairly among clients, and then among each one's requests."""

    def __init__(self, session: InferenceSession, *, is_embedding: bool) -> None:
        self._session = session
        self._is_embedding = is_embedding
        self._deadlines: dict[TextsJob, int] = {}
        """For each job, the number of tokens that may have been computed by the time that its next text is."""
        self._clients: FairShare[Hashable] = FairShare()
        self._computed_tokens = 0

    def __len__(self) -> int:
        return len(self._deadlines)

    def add(self, job: TextsJob) -> None:
        """Checks a new job, and queues its texts."""
        job.begin(self._session)
        self._enqueue(job)

    def step(self) -> None:
        """Runs one batch, and publishes the results of the jobs that it completes."""
        self._deadlines = {job: deadline for job, deadline in self._deadlines.items() if not job.is_abandoned}
        text_counts = self._choose_batch()
        if not text_counts:
            return
        for job in text_counts:
            del self._deadlines[job]  # Each job that is still unfinished after the batch comes back.
        with errors_fail_jobs(list(text_counts), status=500), quiet(True):
            results = iter(self._run(text_counts))
            for job, count in text_counts.items():
                job.results.extend(islice(results, count))
                if len(job.results) < len(job.texts):
                    self._enqueue(job)
                else:
                    job.publish(job.results, is_last=True)

    def _enqueue(self, job: TextsJob) -> None:
        self._deadlines[job] = self._computed_tokens + MAX_OVERTAKING * job.lengths[len(job.results)]

    def _choose_batch(self) -> Counter[TextsJob]:
        """Returns how many texts of each job go into the next batch."""
        batch_tokens = self._batch_tokens()
        jobs = list(self._deadlines)
        self._clients.set_waiting(job.client for job in jobs)

        text_counts: Counter[TextsJob] = Counter()
        tokens = 0
        max_tokens = math.inf
        while jobs and text_counts.total() < _MAX_TEXTS:
            job = min(jobs, key=lambda job: (self._clients[job.client], text_counts[job], self._deadlines[job]))
            index = len(job.results) + text_counts[job]
            length = job.lengths[index]
            is_full = tokens + length > batch_tokens and tokens >= batch_tokens / 2
            if is_full or tokens + length > max_tokens:
                break
            tokens += length
            text_counts[job] += 1
            self._clients.charge(job.client, length)
            if index + 1 == len(job.texts):
                jobs.remove(job)
                max_tokens = _MAX_GROWTH * tokens
        self._computed_tokens += tokens
        return text_counts

    def _batch_tokens(self) -> float:
        """Returns the size that a batch should have. It is at least half a micro-batch, since a smaller one is slow."""
        runtime = self._session.engine.runtime
        if runtime.group_tokens:  # With streamed layers, a whole group of micro-batches shares each read from disk.
            return runtime.group_tokens
        queued_tokens = sum(job.prompt_tokens for job in self._deadlines)
        micro_batch_tokens = runtime.micro_batch_tokens
        return min(micro_batch_tokens, max(micro_batch_tokens / 2, _MAX_BATCH_FRACTION * queued_tokens))

    def _run(self, text_counts: Counter[TextsJob]) -> Iterable[TextResult]:
        self._session.engine.use_adapter(self._session.source.adapter)
        model = Model(self._session)
        texts = [text for job, count in text_counts.items() for text in job.next_texts(count)]
        if not self._is_embedding:
            return model.predict(texts)
        prompt_names = [job.prompt_name for job in text_counts.elements()]
        vectors: dict[int, TextResult] = {}
        for name in set(prompt_names):
            indices = [index for index, text_prompt_name in enumerate(prompt_names) if text_prompt_name == name]
            vectors.update(zip(indices, model.embed([texts[index] for index in indices], prompt_name=name)))
        return [vectors[index] for index in range(len(texts))]
