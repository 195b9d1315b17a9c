"""Decoding with the small model, in each of the ways that generation does."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from macft.adapters.adapter import Adapter
from macft.backends.choice import load_model_runner
from macft.backends.decoding.kv_cache import DecodeBatch, KVCache, SlottedKVCache
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.self_check.cases import Arrays, RandomInputs
from macft.backends.self_check.small_model import random_llama_weights, small_adapter, small_spec
from macft.data.batching.batches import MicroBatch
from macft.data.batching.continuations import Continuation, continuation_batch
from macft.models.embeddings import Embeddings

_PROMPT_LENGTHS = (9, 5)
_CAPACITY = 64
_DRAFTED = 2


def decoded_hidden_states(device: Device) -> Arrays:
    """Returns the final hidden states of steps of two rows, of two adapters' rows, of one row, and of a draft.

    The tokens are random, and not those that the model chooses, so that rounding cannot lead two devices apart.
    """
    inputs = RandomInputs(device.dtype)
    spec = small_spec()
    weights = random_llama_weights(spec, inputs.normal, bits=4)
    embeddings = Embeddings(weights)
    slots = SlottedKVCache()

    def random_batch(starts: list[int], counts: list[int]) -> MicroBatch:
        rows = []
        for start, count in zip(starts, counts):
            rows.append(Continuation(inputs.rng.integers(0, spec.vocab_size, count).tolist(), start))
        batch = continuation_batch(embeddings, rows, [0])
        return replace(batch, loss_positions=np.arange(sum(counts), dtype=np.int32))

    def next_pass(drafted: int, adapters: Sequence[Adapter]) -> tuple[MicroBatch, DecodeBatch]:
        batch = random_batch(slots.lengths, [1 + drafted] * len(slots.lengths))
        return batch, DecodeBatch([], slots, drafted, adapters)

    load_spec = LoadSpec(weights, small_adapter(inputs), device, has_lm_head=True)
    mixed = [small_adapter(inputs), load_spec.adapter]
    with closing(load_model_runner(load_spec)) as model_runner:
        lengths = list(_PROMPT_LENGTHS)
        caches = [KVCache() for _ in lengths]
        model_runner.hidden_states(random_batch([0, 0], lengths), DecodeBatch(list(zip(caches, lengths))))

        hidden_states = []
        for sources, drafted, adapters in ((caches, 0, []), ([0, 1], 0, mixed), ([0], 0, []), ([0], _DRAFTED, [])):
            model_runner.reorder_cache(slots, sources, (len(caches), _CAPACITY))
            # Sampling has the next step built ahead. It is used, unless a draft comes instead.
            slots.lengths = lengths[: len(sources)]
            model_runner.next_tokens(*next_pass(0, adapters), None)
            slots.lengths = [length + 1 for length in slots.lengths]
            hidden_states.append(model_runner.hidden_states(*next_pass(drafted, adapters)))
            lengths = [length + 1 for length in slots.lengths]
        return hidden_states
