"""The checks that a model of a family that is not verified takes when it is loaded."""

import numpy as np

from macft.backends.caches import Cache, Decoding
from macft.backends.protocol import Backend, Job
from macft.backends.refusals import library_errors, refusal
from macft.backends.versions import library_versions
from macft.cache import recall, remember
from macft.data.batching.batches import Batcher, Continuation, MicroBatch, continuing
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.embeddings import Embeddings
from macft.notices import notice

_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
_LENGTHS, _SHARED, _DECODED = (21, 9, 14), 5, 5


def check_on_loading(job: Job, backend: Backend) -> None:
    """Passes are kept for as long as the model, the device and the libraries stay the same."""
    architecture, device = job.weights.architecture, job.device
    if architecture.family.verified:
        return
    key = [job.weights.checksum, architecture.stored, device.backend, library_versions()]
    if not recall("checked-models", key):
        with library_errors(architecture, device.backend, "a trial pass"):
            reason = _fault(job, backend)
        if reason:
            raise refusal(architecture, device.backend, reason)
        remember("checked-models", key, {"passed": True})
    notice(
        f"The model family {architecture.model_type} is checked, and not verified: this model passed macft's checks "
        "on loading, but its family is not compared with transformers and PEFT in macft's tests."
    )


def _fault(job: Job, backend: Backend) -> str | None:
    architecture, embeddings = job.weights.architecture, Embeddings(job.weights)
    batcher, drawn = Batcher(architecture, 0), np.random.default_rng(0).integers(3, architecture.vocab_size, (3, 32))
    rows = [[*drawn[0, :_SHARED].tolist(), *own[_SHARED:length].tolist()] for own, length in zip(drawn, _LENGTHS)]

    def batch_of(rows: list[list[int]]) -> MicroBatch:
        builder = ExampleBuilder()
        for number, row in enumerate(rows):
            builder.add(number, Tokens(row, bytearray([1] * len(row))))
        return batcher.fill(batcher.arrange(builder.build(), range(len(rows))), embeddings, None)

    def differ(found: np.ndarray, expected: np.ndarray) -> bool:
        gaps = np.linalg.norm(found[: len(expected)] - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # In half precision, rounding may send a few tokens to other experts.
        return not np.quantile(gaps, 1 if job.device.dtype == "float32" else 0.6) <= _TOLERANCES[job.device.dtype]

    if reason := backend.fault(batch_of(rows)):
        return reason
    alone = [backend.hidden(batch_of([row]))[: len(row)] for row in rows]
    if differ(backend.hidden(batch_of([rows[0][:_SHARED]])), alone[0][:_SHARED]):
        return "a token's result depends on the tokens after it"
    if differ(backend.hidden(batch_of(rows)), np.concatenate(alone)):
        return "a row's result depends on its padding or on the rows beside it"
    caches, found = [Cache() for _ in rows], list[np.ndarray]()
    for left in range(_DECODED - 1, -1, -1):  # Each row's prompt, and then a token at a time.
        starts = [len(row) - left - 1 if found else 0 for row in rows]
        pieces = [Continuation(row[start : len(row) - left], start) for row, start in zip(rows, starts)]
        decoding = Decoding([(cache, len(piece.tokens)) for cache, piece in zip(caches, pieces)])
        found.append(backend.hidden(continuing(embeddings, pieces, range(len(rows))), decoding))
    if differ(np.concatenate(np.stack(found, 1)), np.concatenate([own[-_DECODED:] for own in alone])):
        return "decoding with a cache gives other results than a full pass"
    return None
