"""A small random Llama, held in memory, and a training step of it through a `ModelRunner`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np

from macft.adapters.adapter import Adapter, B, new_adapter
from macft.backends.choice import load_model_runner
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.placement import in_slices, place
from macft.backends.runtime_config import RuntimeConfig
from macft.backends.self_check.cases import NUM_HEADS, NUM_KEY_VALUE_HEADS, Arrays, RandomInputs
from macft.data.batching.batches import Arrangement, Batcher, MicroBatch
from macft.data.batching.objectives import NextTokens
from macft.data.batching.padding import padded
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.models.embeddings import Embeddings
from macft.models.spec import ModelSpec, spec_from_config
from macft.models.weights.store import Weights
from macft.models.weights.tensor_files import ComputedTensor
from macft.recipe import Lora

_CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "num_attention_heads": NUM_HEADS,
    "num_key_value_heads": NUM_KEY_VALUE_HEADS,
    "vocab_size": 128,
}
_LOSS_SCALE = 256.0
# All have one shape, so that a CUDA graph is recorded and then replayed on new data.
_MICRO_BATCHES = 3
_ROW_LENGTHS = (17, 12)
_SHARED_PREFIX = (1, 2, 3)
_ROWS_PER_HEAD_SLICE = 48


@cache
def small_spec() -> ModelSpec:
    return spec_from_config(_CONFIG)


def small_adapter(inputs: RandomInputs) -> Adapter:
    """Returns an adapter whose B matrices are not zero, so that every tensor has a gradient."""
    adapter = new_adapter(small_spec(), Lora(rank=4, alpha=8), 0)
    tensors = dict(adapter.tensors)
    for name, tensor in adapter.tensors.items():
        if name.endswith(B):
            tensors[name] = inputs.normal(*tensor.shape, std=0.05)
    return replace(adapter, tensors=tensors)


def loss_and_gradients(device: Device, runtime: RuntimeConfig, bits: int | None, exact_in: str) -> Arrays:
    """Runs a few micro-batches. The model's values are ones that the dtype `exact_in` holds exactly."""
    inputs = RandomInputs(exact_in)
    weights = random_llama_weights(small_spec(), inputs.normal, bits)
    adapter = small_adapter(inputs)
    placement = place(weights.spec, device, runtime.stream)
    if runtime.stream:  # With the lm_head in slices, each buffer is filled again and again.
        placement = replace(placement, head_slices=in_slices(weights.spec.vocab_size, _ROWS_PER_HEAD_SLICE))

    load_spec = LoadSpec(weights, adapter, device, has_lm_head=True, placement=placement)
    with closing(load_model_runner(load_spec)) as model_runner:
        model_runner.configure(runtime)
        for _ in range(_MICRO_BATCHES):
            model_runner.forward_backward(_random_micro_batch(inputs, weights, device), _LOSS_SCALE)
        grads = model_runner.state_dict("gradient")
        loss = model_runner.loss_totals()["loss"]
    return [np.array([[loss]]), *(grads[name].reshape(1, -1) for name in sorted(grads))]


def _random_micro_batch(inputs: RandomInputs, weights: Weights, device: Device) -> MicroBatch:
    spec = weights.spec
    builder = ExampleBuilder()
    for row, length in enumerate(_ROW_LENGTHS):
        token_ids = [*_SHARED_PREFIX, row]
        token_ids += inputs.rng.integers(0, spec.vocab_size, length - len(token_ids)).tolist()
        loss_mask = [0] + [1] * (length - 1)
        builder.add(row, Tokens(token_ids, bytearray(loss_mask)))
    examples = builder.build()
    batcher = Batcher(spec, 1, device.takes_varlen(spec))
    arrangement = batcher.arrange(examples, range(len(_ROW_LENGTHS)))
    return batcher.fill(arrangement, Embeddings(weights), mean_next_token_loss(examples, arrangement))


def mean_next_token_loss(examples: Examples, arrangement: Arrangement) -> NextTokens:
    """Returns the mean cross-entropy, for a micro-batch that holds all of the examples in their order."""
    targets = examples.tokens[examples.loss_mask]
    loss_weights = np.full(len(targets), 1 / len(targets), np.float32)
    size = len(arrangement.loss_positions)
    return NextTokens(padded(targets, size), padded(loss_weights, size))


def random_llama_weights(spec: ModelSpec, normal: Callable[..., np.ndarray], bits: int | None) -> Weights:
    """Makes a Llama's weights in memory, from `normal(*shape, std=...)`."""
    vocab_size = spec.vocab_size
    hidden_size = spec.hidden_size
    tensors = {
        f"{spec.embed_tokens}.weight": normal(vocab_size, hidden_size),
        "lm_head.weight": normal(vocab_size, hidden_size, std=hidden_size**-0.5),
        "model.norm.weight": np.ones(hidden_size, np.float32),
    }
    for block in spec.blocks:
        for name, weight in block.weights.items():
            is_norm = len(weight.shape) == 1
            if is_norm:
                tensor = np.ones(weight.shape, np.float32)
            else:
                tensor = normal(*weight.shape, std=weight.shape[1] ** -0.5)
            tensors[f"{block.prefix}.{name}"] = tensor

    in_memory = {name: ComputedTensor(tensor.shape, partial(_select_rows, tensor)) for name, tensor in tensors.items()}
    weights = Weights.from_tensors("the self-check's model", spec, in_memory)
    return weights.quantized(bits) if bits else weights


def _select_rows(tensor: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return tensor if rows is None else tensor[rows]
