"""A small random model in memory, and a step of it through the backend's own interface."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np

from macft.adapters.adapter import Adapter, B, new_adapter
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device
from macft.backends.model_runner import LoadSpec, RuntimeConfig
from macft.backends.placement import in_slices, place
from macft.backends.self_check.cases import HEADS, KEY_HEADS, Arrays, Draw
from macft.data.batching.batches import Batcher, MicroBatch
from macft.data.batching.objectives import NextTokens, padded
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.architecture import Architecture, architecture_from
from macft.models.embeddings import Embeddings
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import HeldTensor
from macft.recipe import Lora

_CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
_CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "vocab_size": 128}
_LOSS_SCALE = 256.0


@cache
def small_architecture() -> Architecture:
    return architecture_from(_CONFIG)


def small_adapter(draw: Draw) -> Adapter:
    adapter = new_adapter(small_architecture(), Lora(rank=4, alpha=8), 0)
    moved = {
        name: draw.normal(*value.shape, spread=0.05) for name, value in adapter.tensors.items() if name.endswith(B)
    }
    return replace(adapter, tensors=adapter.tensors | moved)


def step_results(device: Device, runtime: RuntimeConfig, bits: int | None, values_in: str) -> Arrays:
    """The loss and the gradients of micro-batches of one shape, so that a recorded graph is replayed on new data."""
    draw = Draw(values_in)
    weights, adapter = random_weights(small_architecture(), draw.normal, bits), small_adapter(draw)
    placement = place(weights.architecture, device, runtime.stream)
    if runtime.stream:  # With the head in slices, each buffer is filled again and again.
        placement = replace(placement, head_slices=in_slices(weights.architecture.vocab_size, 48))
    with closing(
        load_model_runner(LoadSpec(weights, adapter, device, has_lm_head=True, placement=placement))
    ) as backend:
        backend.configure(runtime)
        for batch in _batches(draw, weights, device, 3):
            backend.accumulate(batch, _LOSS_SCALE)
        grads = [value.reshape(1, -1) for _, value in sorted(backend.state("gradient").items())]
        return [np.array([[backend.wait()["loss"]]]), *grads]


def _batches(draw: Draw, weights: Weights, device: Device, count: int) -> Iterator[MicroBatch]:
    batcher = Batcher(weights.architecture, 1, device.takes_varlen(weights.architecture))
    for _ in range(count):
        builder = ExampleBuilder()
        for row, length in enumerate((17, 12)):
            tokens = [1, 2, 3, row, *draw.random.integers(0, weights.architecture.vocab_size, length - 4).tolist()]
            builder.add(row, Tokens(tokens, bytearray([0] + [1] * (length - 1))))
        examples = builder.build()
        arranged = batcher.arrange(examples, [0, 1])
        targets = examples.tokens[examples.loss_mask]
        shares = np.full(len(targets), 1 / len(targets), np.float32)
        objective = NextTokens(*(padded(values, len(arranged.loss_positions)) for values in (targets, shares)))
        yield batcher.fill(arranged, Embeddings(weights), objective)


def random_weights(shape: Architecture, normal: Callable[..., np.ndarray], bits: int | None) -> Weights:
    """Of a Llama."""
    tensors = {f"{shape.embedding}.weight": normal(shape.vocab_size, shape.hidden_size)}
    tensors["lm_head.weight"] = normal(shape.vocab_size, shape.hidden_size, spread=shape.hidden_size**-0.5)
    tensors["model.norm.weight"] = np.ones(shape.hidden_size, np.float32)
    for block in shape.blocks:
        for name, size in ((f"{block.prefix}.{name}", weight.shape) for name, weight in block.weights.items()):
            tensors[name] = np.ones(size, np.float32) if len(size) == 1 else normal(*size, spread=size[1] ** -0.5)
    held = {name: HeldTensor(values.shape, partial(_rows, values)) for name, values in tensors.items()}
    weights = Weights.held("the self-check's model", shape, held)
    return weights.quantized(bits) if bits else weights


def _rows(values: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return values if rows is None else values[rows]
