"""The checks that a model must pass when it is loaded, unless macft's tests cover its family with these libraries."""

import numpy as np

from macft.backends.decoding.kv_cache import DecodeBatch, KVCache
from macft.backends.image_check import find_image_problem
from macft.backends.load_spec import LoadSpec
from macft.backends.model_runner import ModelRunner
from macft.backends.refusals import library_errors, refusal
from macft.backends.registry import backend_of
from macft.backends.versions import library_versions, newest_tested, untested_versions
from macft.cache import recall, remember
from macft.data.batching.batches import Batcher, MicroBatch
from macft.data.batching.continuations import Continuation, continuation_batch
from macft.data.examples import ExampleBuilder, Tokens
from macft.errors import first_line, listing
from macft.models.embeddings import Embeddings
from macft.notices import notice, say

_CACHE_TOPIC = "checked-models"
_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
# In half precision, rounding may route a few tokens to other experts, so only this share of tokens must agree.
_SHARE_THAT_MUST_AGREE_IN_HALF_PRECISION = 0.6
_ROW_LENGTHS = (21, 9, 14)
_SHARED_TOKENS = 5
_DECODED_TOKENS = 5
_FIRST_ORDINARY_TOKEN = 3  # Lower ids are often padding and other special tokens.


def needs_check(load_spec: LoadSpec) -> bool:
    """Tells whether the model must be checked. One that has passed with this backend and these libraries need not."""
    # Weights with no files are the self-check's, or a GGUF export's, which is compared with its source anyway.
    if not load_spec.weights.paths:
        return False
    if load_spec.weights.spec.family.verified and not _untested_libraries(load_spec):
        return False
    return not recall(_CACHE_TOPIC, _cache_key(load_spec))


def check_on_loading(load_spec: LoadSpec, model_runner: ModelRunner) -> None:
    """Refuses the model if it fails a trial pass. `model_runner` must compute all of its blocks.

    A model that fails only with images still serves for text, and refuses the first image that it is given.
    """
    model_spec = load_spec.weights.spec
    device = load_spec.device
    # For a verified family, the only reason to check is a library's version.
    untested = _untested_libraries(load_spec) if model_spec.family.verified else {}
    untested_names = listing(f"{name} {version}" for name, version in untested.items())
    if untested:
        say(f"Checking the model, since macft was not tested with {untested_names}. This is done once.")

    trial = _Trial(load_spec, model_runner)
    with library_errors(model_spec, device.backend, "a trial pass"):
        if device.activation_dtype == "float16" and trial.overflows():
            return  # The first real pass will overflow too, and have the model loaded and checked in another dtype.
        problem = trial.find_problem()
    way_out = ""
    if untested:
        requirements = " ".join(newest_tested(name) for name in untested)
        way_out = f". macft was not tested with {untested_names}. Try: pip install {requirements}"
    if problem:
        raise refusal(model_spec, device.backend, problem + way_out)

    image_problem = _image_problem(load_spec, model_runner, trial) if model_spec.vision else None
    if image_problem:
        model_runner.image_refusal = refusal(model_spec, f"{device.backend} with images", image_problem + way_out)
        return
    remember(_CACHE_TOPIC, _cache_key(load_spec), {"passed": True})


def say_if_unverified(load_spec: LoadSpec) -> None:
    model_spec = load_spec.weights.spec
    if not model_spec.family.verified:
        notice(
            f"The model family {model_spec.model_type} is checked, and not verified: this model passed macft's "
            "checks on loading, but its family is not compared with transformers and PEFT in macft's tests."
        )


def _image_problem(load_spec: LoadSpec, model_runner: ModelRunner, trial: "_Trial") -> str | None:
    try:
        return find_image_problem(load_spec, model_runner, trial.differ)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:  # The library takes other arguments.
        return f"a trial pass failed ({first_line(error)})"


def _untested_libraries(load_spec: LoadSpec) -> dict[str, str]:
    return untested_versions(backend_of(load_spec.device).model_libraries)


def _cache_key(load_spec: LoadSpec) -> list[object]:
    return [
        load_spec.weights.checksum,
        load_spec.weights.spec.config_json,
        load_spec.device.backend,
        library_versions(),
    ]


class _Trial:
    """A few random rows with a shared prefix, computed in several ways that must agree."""

    def __init__(self, load_spec: LoadSpec, model_runner: ModelRunner) -> None:
        self._spec = load_spec.weights.spec
        self._model_runner = model_runner
        self._dtype = load_spec.device.dtype
        self._embeddings = Embeddings(load_spec.weights)

        rng = np.random.default_rng(0)
        token_ids = rng.integers(_FIRST_ORDINARY_TOKEN, self._spec.vocab_size, (len(_ROW_LENGTHS), 32))
        token_ids[:, :_SHARED_TOKENS] = token_ids[0, :_SHARED_TOKENS]
        self._rows = [row[:length].tolist() for row, length in zip(token_ids, _ROW_LENGTHS)]

    def overflows(self) -> bool:
        return not np.isfinite(self._hidden_states(self._rows)).all()

    def find_problem(self) -> str | None:
        """Describes the first way in which the model breaks what macft's batching and generation count on."""
        rows = self._rows
        problem = self._model_runner.find_incompatibility(self._micro_batch(rows))
        if problem:
            return problem
        is_causal = not self._spec.family.is_encoder
        unbatched = [self._hidden_states([row]) for row in rows]

        if is_causal:
            prefix_alone = self._hidden_states([rows[0][:_SHARED_TOKENS]])
            if self.differ(prefix_alone, unbatched[0][:_SHARED_TOKENS]):
                return "a token's result depends on the tokens after it"
        if self.differ(self._hidden_states(rows), np.concatenate(unbatched)):
            return "a row's result depends on its padding or on the rows beside it"
        if is_causal:
            last_tokens = np.concatenate([hidden[-_DECODED_TOKENS:] for hidden in unbatched])
            if self.differ(self._decoded_hidden_states(), last_tokens):
                return "decoding with a cache gives other results than a full pass"
        return None

    def _micro_batch(self, rows: list[list[int]]) -> MicroBatch:
        builder = ExampleBuilder()
        for number, row in enumerate(rows):
            builder.add(number, Tokens(row, bytearray([1] * len(row))))
        batcher = Batcher(self._spec, 0)
        arrangement = batcher.arrange(builder.build(), range(len(rows)))
        return batcher.fill(arrangement, self._embeddings, None)

    def _hidden_states(self, rows: list[list[int]]) -> np.ndarray:
        """Returns the last hidden states of all rows, one after another: (tokens, hidden_size)."""
        token_count = sum(len(row) for row in rows)
        return self._model_runner.hidden_states(self._micro_batch(rows))[:token_count]

    def _decoded_hidden_states(self) -> np.ndarray:
        """Returns the hidden states of each row's last tokens, from a prefill and then one token at a time."""
        caches = [KVCache() for _ in self._rows]
        passes: list[np.ndarray] = []
        for remaining in reversed(range(_DECODED_TOKENS)):
            continuations = []
            for row in self._rows:
                stop = len(row) - remaining
                start = stop - 1 if passes else 0
                continuations.append(Continuation(row[start:stop], start))
            decoding = DecodeBatch([(cache, len(part.tokens)) for cache, part in zip(caches, continuations)])
            batch = continuation_batch(self._embeddings, continuations, range(len(continuations)))
            passes.append(self._model_runner.hidden_states(batch, decoding))
        by_row = np.stack(passes, axis=1)  # (rows, decoded tokens, hidden_size)
        return np.concatenate(by_row)

    def differ(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """Compares two arrays of shape (tokens, hidden_size). `actual` may end in padding."""
        differences = actual[: len(expected)] - expected
        errors = np.linalg.norm(differences, axis=1) / np.linalg.norm(expected, axis=1)
        share = 1.0 if self._dtype == "float32" else _SHARE_THAT_MUST_AGREE_IN_HALF_PRECISION
        error = np.quantile(errors, share)
        return not error <= _TOLERANCES[self._dtype]  # A NaN differs too.
