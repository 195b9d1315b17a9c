"""Times a single answer from macft and from its peer, which take turns in one process. `generation.py` prints it."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from macft.adapters.source import open_source
from macft.backends.decoding.sampling import Sampling
from macft.inference.generation.completions import TextCompletion
from macft.inference.generation.generator import stream_text
from macft.inference.session import InferenceSession
from macft.recipe import Machine

Answer = Callable[[], list[int]]
"""Generates the answer, and returns its tokens."""

_NARROW_LAYERS = 24
_NARROW_PROMPT = list(range(100, 116))
_NARROW_TOKENS = 128


class Comparison(NamedTuple):
    """The median speeds in tokens a second, with the prompt's time counted, and the ratio in each round."""

    macft: float
    peer: float
    ratios: list[float]
    is_same_answer: bool | None
    """None for sampled answers, since the libraries draw different random numbers."""


def compare(ours: Answer, theirs: Answer, rounds: int) -> Comparison:
    """Times the two in turn, after one answer from each that is not timed."""
    is_same_answer = ours() == theirs()
    our_speeds = []
    their_speeds = []
    for _ in range(rounds):
        our_speeds.append(_speed(ours))
        their_speeds.append(_speed(theirs))
    ratios = [our_speed / their_speed for our_speed, their_speed in zip(our_speeds, their_speeds)]
    return Comparison(statistics.median(our_speeds), statistics.median(their_speeds), ratios, is_same_answer)


def _speed(answer: Answer) -> float:
    started = time.perf_counter()
    num_tokens = len(answer())
    return num_tokens / (time.perf_counter() - started)


def sampled_from_narrow_layers(fuses_fast_calls: bool, rounds: int) -> Comparison:
    """Compares on a simulated Mac, which this process then stays. Both stream text, and neither stops early.

    With `fuses_fast_calls`, each call of `mx.fast` is one kernel as on Metal, and so the answers mean nothing.
    """
    from benchmarks.kernel_counts import fast_calls_as_kernels
    from benchmarks.narrow_model import write_narrow_model
    from tests.installs.metal import Metal

    Metal().install(setattr)
    import mlx_lm
    from mlx_lm.sample_utils import make_sampler

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        narrow = write_narrow_model(folder, _NARROW_LAYERS, packed=False)
        session = InferenceSession(open_source(str(narrow.adapter)), Machine(backend="mlx", dtype="float16"), {})
        engine = session.engine
        model, tokenizer = mlx_lm.load(str(narrow.base), adapter_path=str(narrow.adapter))
        tokenizer.eos_token_ids.clear()
        if fuses_fast_calls:
            stack.enter_context(fast_calls_as_kernels())

        def ours() -> list[int]:
            sampling = Sampling(_NARROW_TOKENS, temperature=1)
            completion = TextCompletion(_NARROW_PROMPT, (), sampling, session.source.model.tokenizer)
            list(stream_text(engine, completion))
            return completion.generated

        def theirs() -> list[int]:
            sampler = make_sampler(temp=1)
            responses = mlx_lm.stream_generate(model, tokenizer, _NARROW_PROMPT, _NARROW_TOKENS, sampler=sampler)
            return [response.token for response in responses]

        return compare(ours, theirs, rounds)._replace(is_same_answer=None)


def without_repeats(ours: Answer, theirs: Answer, on_mkl: bool, rounds: int) -> Comparison:
    """Compares as if the answer repeated nothing, so that prompt lookup drafts no token."""
    with ExitStack() as stack:
        stack.enter_context(patch("macft.inference.generation.generator.draft", lambda *_: []))
        if on_mkl:
            stack.enter_context(patch("macft.backends.torch.kernels.matmul.mkl_is_slow", lambda: False))
        return compare(ours, theirs, rounds)
