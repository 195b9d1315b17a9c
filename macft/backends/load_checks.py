"""The checks that a model takes when it is loaded, unless macft's tests cover its family with these libraries."""

import numpy as np

from macft.backends.decoding.caches import Cache, Decoding
from macft.backends.model_runner import LoadSpec, ModelRunner
from macft.backends.refusals import library_errors, refusal
from macft.backends.versions import library_versions, newest_tested, untested_libraries
from macft.cache import recall, remember
from macft.data.batching.batches import Batcher, Continuation, MicroBatch, continuing
from macft.data.examples import ExampleBuilder, Tokens
from macft.errors import listing
from macft.models.embeddings import Embeddings
from macft.notices import notice, say

_CACHE = "checked-models"
_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
_ROW_LENGTHS = (21, 9, 14)
_SHARED_TOKENS = 5
_DECODED_TOKENS = 5


def needs_check(load_spec: LoadSpec) -> bool:
    """A pass is kept for as long as the model, the backend and the libraries stay the same."""
    if not load_spec.weights.paths:  # The self-check's model, or a GGUF export that is compared with its source anyway.
        return False
    if load_spec.weights.architecture.family.verified and not untested_libraries(load_spec.device.backend):
        return False
    return not recall(_CACHE, _cache_key(load_spec))


def check_on_loading(load_spec: LoadSpec, backend: ModelRunner) -> None:
    """Refuses the model if it fails. `backend` must compute all of its blocks."""
    architecture, device = load_spec.weights.architecture, load_spec.device
    untested = untested_libraries(device.backend) if architecture.family.verified else []
    if untested:
        say(f"Checking the model, since macft was not tested with {listing(untested)}. This is done once.")
    trial = _Trial(load_spec, backend)
    with library_errors(architecture, device.backend, "a trial pass"):
        if device.activation_dtype == "float16" and trial.overflows():
            return  # The first real pass will overflow too, and have the model loaded and checked in another dtype.
        fault = trial.find_fault()
    if fault and untested:
        requirements = " ".join(newest_tested(library.split()[0]) for library in untested)
        fault += f". macft was not tested with {listing(untested)}. Try: pip install {requirements}"
    if fault:
        raise refusal(architecture, device.backend, fault)
    remember(_CACHE, _cache_key(load_spec), {"passed": True})


def say_if_unverified(load_spec: LoadSpec) -> None:
    architecture = load_spec.weights.architecture
    if not architecture.family.verified:
        notice(
            f"The model family {architecture.model_type} is checked, and not verified: this model passed macft's "
            "checks on loading, but its family is not compared with transformers and PEFT in macft's tests."
        )


def _cache_key(load_spec: LoadSpec) -> list[object]:
    return [
        load_spec.weights.checksum,
        load_spec.weights.architecture.stored,
        load_spec.device.backend,
        library_versions(),
    ]


class _Trial:
    """A few random rows behind a shared prefix, computed in ways that must agree."""

    def __init__(self, load_spec: LoadSpec, backend: ModelRunner) -> None:
        self._architecture = load_spec.weights.architecture
        self._backend = backend
        self._dtype = load_spec.device.dtype
        self._embeddings = Embeddings(load_spec.weights)
        tokens = np.random.default_rng(0).integers(3, self._architecture.vocab_size, (len(_ROW_LENGTHS), 32))
        tokens[:, :_SHARED_TOKENS] = tokens[0, :_SHARED_TOKENS]
        self._rows = [row[:length].tolist() for row, length in zip(tokens, _ROW_LENGTHS)]

    def overflows(self) -> bool:
        return not np.isfinite(self._hidden(self._rows)).all()

    def find_fault(self) -> str | None:
        rows = self._rows
        if fault := self._backend.fault(self._batch(rows)):
            return fault
        is_causal = not self._architecture.family.is_encoder
        alone = [self._hidden([row]) for row in rows]
        if is_causal and self._differ(self._hidden([rows[0][:_SHARED_TOKENS]]), alone[0][:_SHARED_TOKENS]):
            return "a token's result depends on the tokens after it"
        if self._differ(self._hidden(rows), np.concatenate(alone)):
            return "a row's result depends on its padding or on the rows beside it"
        if is_causal and self._differ(self._decoded(), np.concatenate([row[-_DECODED_TOKENS:] for row in alone])):
            return "decoding with a cache gives other results than a full pass"
        return None

    def _batch(self, rows: list[list[int]]) -> MicroBatch:
        builder = ExampleBuilder()
        for number, row in enumerate(rows):
            builder.add(number, Tokens(row, bytearray([1] * len(row))))
        batcher = Batcher(self._architecture, 0)
        return batcher.fill(batcher.arrange(builder.build(), range(len(rows))), self._embeddings, None)

    def _hidden(self, rows: list[list[int]]) -> np.ndarray:
        """[all rows' tokens, hidden size]."""
        return self._backend.hidden(self._batch(rows))[: sum(map(len, rows))]

    def _decoded(self) -> np.ndarray:
        """The hidden states of each row's last tokens: after its prompt, and then a token at a time."""
        caches = [Cache() for _ in self._rows]
        passes: list[np.ndarray] = []
        for left in reversed(range(_DECODED_TOKENS)):
            starts = [len(row) - left - 1 if passes else 0 for row in self._rows]
            pieces = [Continuation(row[start : len(row) - left], start) for row, start in zip(self._rows, starts)]
            decoding = Decoding([(cache, len(piece.tokens)) for cache, piece in zip(caches, pieces)])
            passes.append(self._backend.hidden(continuing(self._embeddings, pieces, range(len(pieces))), decoding))
        return np.concatenate(np.stack(passes, 1))

    def _differ(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        errors = np.linalg.norm(actual[: len(expected)] - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # In half precision, rounding may send a few tokens to other experts.
        error = np.quantile(errors, 1 if self._dtype == "float32" else 0.6)
        return not error <= _TOLERANCES[self._dtype]
