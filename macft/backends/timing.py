"""Timing micro-batches of a random Llama on a device."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from macft.adapters.adapter import new_adapter
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device
from macft.backends.model_runner import LoadSpec, RuntimeConfig
from macft.backends.self_check.small_model import random_weights
from macft.data.batching.batches import Arrangement
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.architecture import Architecture
from macft.models.embeddings import Embeddings
from macft.recipe import Lora
from macft.tasks.sft import Supervised

_MOST_REPEATS = 5


class Case(NamedTuple):
    """A micro-batch of rows that are alike."""

    rows: int
    shared: int
    """The leading tokens that all rows have in common."""
    own: int
    trained: int
    """Each row's last tokens."""


class Timer:
    def __init__(self, architecture: Architecture, device: Device, bits: int | None, runtime: RuntimeConfig) -> None:
        self._random = np.random.default_rng(0)
        pool = self._random.standard_normal(1 << 16, np.float32)[:-3]
        self.weights = random_weights(
            architecture, lambda *shape, spread=1: np.resize(pool * np.float32(spread), shape), bits
        )
        self.batcher = device.batcher(architecture, 1)
        self._backend = load_model_runner(
            LoadSpec(self.weights, new_adapter(architecture, Lora(), 0), device, has_lm_head=True)
        )
        self._backend.configure(runtime)

    def close(self) -> None:
        self._backend.close()

    def time(self, case: Case, budget: float) -> tuple[Arrangement, float]:
        """The median seconds for its gradient, of as many repeats as `budget` seconds allow."""
        drawn = self._random.integers(
            self.weights.architecture.vocab_size, size=(case.rows, case.shared + case.own + 1)
        )
        drawn[:, : case.shared] = drawn[0, : case.shared]
        builder, part = ExampleBuilder(), range(case.rows)
        for number, tokens in enumerate(drawn.tolist()):
            builder.add(number, Tokens(tokens, bytearray(len(tokens) - case.trained) + b"\1" * case.trained))
        arranged = self.batcher.arrange(examples := builder.build(), part)
        objective = Supervised().objective(examples, part, part, len(arranged.loss_positions))
        # Its last block stands for a whole model's others, which finish every token.
        batch = replace(self.batcher.fill(arranged, Embeddings(self.weights), objective), needed=None)
        taken: list[float] = []
        while len(taken) < 2 or (len(taken) <= _MOST_REPEATS and sum(taken[1:]) < budget):
            started = time.perf_counter()
            self._backend.accumulate(batch, 1.0)
            self._backend.wait()
            taken.append(time.perf_counter() - started)
        return arranged, float(np.median(taken[1:]))  # The first compiles, and claims memory.
