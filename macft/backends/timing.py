"""Timing the forward and backward pass of a random Llama on a device."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from macft.adapters.adapter import new_adapter
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.small_model import mean_next_token_loss, random_llama_weights
from macft.data.batching.batches import Arrangement
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.models.embeddings import Embeddings
from macft.models.spec import ModelSpec
from macft.recipe import Lora

UNLIMITED_BUDGET = 1 << 40
"""A measurement is not held to `machine.memory`, which is for the user's model."""
_MAX_REPEATS = 5
# Drawing every weight would take longer than the timing. The length is odd, so that no two rows of a matrix are equal.
_RANDOM_POOL_SIZE = (1 << 16) - 3


class TimedBatch(NamedTuple):
    """The shape of a micro-batch whose rows all have one length."""

    rows: int
    shared_tokens: int
    """The prefix that all rows have in common."""
    unique_tokens: int
    """The rest of each row."""
    loss_tokens: int
    """How many of each row's last tokens have a loss."""


class Timing(NamedTuple):
    arrangement: Arrangement
    seconds: float


class BatchTimer:
    """A loaded random model that times micro-batches. Close it after use."""

    def __init__(self, spec: ModelSpec, device: Device, bits: int | None, runtime: RuntimeConfig) -> None:
        self._rng = np.random.default_rng(0)
        pool = self._rng.standard_normal(_RANDOM_POOL_SIZE, np.float32)

        def normal(*shape: int, std: float = 1.0) -> np.ndarray:
            return np.resize(pool * np.float32(std), shape)

        self.weights = random_llama_weights(spec, normal, bits)
        self._batcher = device.batcher(spec, 1)
        adapter = new_adapter(spec, Lora(), 0)
        self._model_runner = load_model_runner(LoadSpec(self.weights, adapter, device, has_lm_head=True))
        self._model_runner.configure(runtime)

    def close(self) -> None:
        self._model_runner.close()

    def time(self, shape: TimedBatch, time_limit: float) -> Timing:
        """Returns the median time of a forward and backward pass, repeated for up to `time_limit` seconds."""
        examples = self._random_examples(shape)
        arrangement = self._batcher.arrange(examples, range(shape.rows))
        objective = mean_next_token_loss(examples, arrangement)
        batch = self._batcher.fill(arrangement, Embeddings(self.weights), objective)
        # This model's last block stands for a real model's other blocks, which compute every position.
        batch = replace(batch, last_layer_positions=None)

        def run_once() -> float:
            started = time.perf_counter()
            self._model_runner.forward_backward(batch, 1.0)
            self._model_runner.loss_totals()
            return time.perf_counter() - started

        run_once()  # The first pass compiles, and allocates memory.
        seconds = [run_once()]
        while len(seconds) < _MAX_REPEATS and sum(seconds) < time_limit:
            seconds.append(run_once())
        return Timing(arrangement, float(np.median(seconds)))

    def _random_examples(self, shape: TimedBatch) -> Examples:
        length = shape.shared_tokens + shape.unique_tokens + 1
        token_ids = self._rng.integers(self.weights.spec.vocab_size, size=(shape.rows, length))
        token_ids[:, : shape.shared_tokens] = token_ids[0, : shape.shared_tokens]
        loss_mask = [0] * (length - shape.loss_tokens) + [1] * shape.loss_tokens
        builder = ExampleBuilder()
        for number, row in enumerate(token_ids.tolist()):
            builder.add(number, Tokens(row, bytearray(loss_mask)))
        return builder.build()
