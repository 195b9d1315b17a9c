"""Counts what a step would ask of Metal, on MLX's CPU device with a Mac's routing, beside mlx-lm.

python -m benchmarks.metal DATA_FOLDER
"""

import argparse
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import AdamW
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from benchmarks.alpaca import alpaca_path
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER, write_random_model
from benchmarks.workloads import FLOPS_PER_PARAMETER, attention_pairs, flops_per_attention_pair
from macft.backends.decoding.sampling import Sampling
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.optimizer import OptimizerStep
from macft.backends.process_group import SingleProcess
from macft.data.batching.batches import Arrangement, Batcher
from macft.data.batching.layouts import RowGroups
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator
from macft.models.base import open_model
from macft.recipe_files import load_recipe
from macft.runtime.engine import Engine, LocalBatch
from macft.tasks.task import StepBatch
from macft.training.setup import Setup, set_up

# The difference between two depths of one model gives the operations in a block.
_FEW_LAYERS = 2
_MANY_LAYERS = 4
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_MICRO_BATCHES = 500
# The last step is the one that is counted. Those before it build state that later steps reuse.
_TRAINING_STEPS = 2
_DECODING_STEPS = 3
# These primitives of MLX's graph launch no kernel.
_VIEWS = {
    "Reshape",
    "Transpose",
    "Slice",
    "Split",
    "Broadcast",
    "Flatten",
    "Unflatten",
    "Squeeze",
    "ExpandDims",
    "StopGradient",
    "CustomTransforms",
    "Depends",
    "AsStrided",
}
_METHODS_THAT_READ_VALUES = ("item", "tolist", "__float__", "__int__", "__bool__")


class AsMetal(Device):
    """A CPU that says it is a Mac's GPU, so that macft takes the paths that it takes on Metal."""

    @property
    def kind(self) -> str:
        return "gpu"


DEVICE = AsMetal("mlx", "cpu", "bfloat16", 10 << 30, "the CPU, routed as Metal")


@dataclass
class Counts:
    """What some code asked of the device."""

    waits: int = 0
    """The calls of `eval`, and the readings of a value, that had to wait for an array."""
    operations: int = 0
    """The primitives in the evaluated graphs, other than views."""


class LibraryCounts(NamedTuple):
    """The counts for one training step, and for one decoded token."""

    training: Counts
    decoding: Counts


class Shapes(NamedTuple):
    """How many distinct shapes a run's micro-batches have, and what the padding to those shapes costs."""

    block_shapes: int
    lm_head_shapes: int
    padding_share: float
    """The share of the arithmetic that goes to padding."""


@contextmanager
def counting() -> Iterator[Counts]:
    """Counts the waits and operations within the block, by wrapping each of MLX's ways to evaluate an array."""
    counts = Counts()
    evaluated: dict[int, mx.array] = {}  # It holds the arrays, so that their ids are not reused.

    def counted(function: Callable[..., object], waits: bool) -> Callable[..., object]:
        def counted_function(*arguments: object) -> object:
            arrays = [array for _, array in tree_flatten(arguments) if isinstance(array, mx.array)]
            counts.operations += _pending_operations(arrays)
            if waits:
                if any(id(array) not in evaluated for array in arrays):
                    counts.waits += 1
                evaluated.update({id(array): array for array in arrays})
            return function(*arguments)

        return counted_function

    with ExitStack() as stack:
        stack.enter_context(patch.object(mx, "eval", counted(mx.eval, waits=True)))
        stack.enter_context(patch.object(mx, "async_eval", counted(mx.async_eval, waits=False)))
        for name in _METHODS_THAT_READ_VALUES:
            method = getattr(mx.array, name)
            stack.enter_context(patch.object(mx.array, name, counted(method, waits=True)))
        yield counts


def _pending_operations(arrays: list[mx.array]) -> int:
    """Counts the operations that evaluating these arrays would run."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    primitives = re.findall(r'label ="(\w+)', graph.getvalue())
    return sum(primitive not in _VIEWS for primitive in primitives)


def with_macft(setup: Setup) -> LibraryCounts:
    """Counts a step on the run's first batch, and a decoded token, in macft without compiling."""
    runtime = replace(setup.plan(DEVICE).runtime, compile=False)
    indices = setup.order.step(1)
    load_spec = LoadSpec(setup.model.weights(), setup.initial_adapter, DEVICE, has_lm_head=True)
    with closing(Engine(load_spec, runtime, lambda _: None, SingleProcess())) as engine:
        batch = LocalBatch(StepBatch(setup.dataset.task, setup.dataset.train, indices), indices)
        for number in range(1, _TRAINING_STEPS + 1):
            update = OptimizerStep(learning_rate=1e-4, weight_decay=0, gradient_factor=1, number=number)
            with counting() as training:
                engine.model_runner.configure(runtime)
                engine.compute_gradient(batch)
                engine.gradient_norm()
                engine.optimizer_step(update)

        generator = Generator(engine)
        generator.add(Completion([5, 6, 7], stop_tokens=(), sampling=Sampling(max_tokens=9)))
        for _ in range(_DECODING_STEPS):
            with counting() as decoding:
                generator.step()
    return LibraryCounts(training, decoding)


def with_mlx_lm(setup: Setup) -> LibraryCounts:
    """Counts a step on 8 rows of 64 tokens, and a decoded token, in mlx-lm without compiling."""
    model, _ = load_model(Path(setup.model.name))
    optimizer = AdamW(1e-4, bias_correction=True)
    model.set_dtype(mx.bfloat16)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0})
    tokens = mx.full((8, 65), 5)
    loss_spans = mx.array([[40, 64]] * 8)
    cache = make_prompt_cache(model)

    for _ in range(_TRAINING_STEPS):
        with counting() as training:
            (loss, _), grads = nn.value_and_grad(model, default_loss)(model, tokens, loss_spans)
            optimizer.update(model, grads)
            mx.eval(model.parameters(), optimizer.state, loss)
    for _ in range(_DECODING_STEPS):
        with counting() as decoding:
            model(tokens[:1, :1], cache=cache).argmax().item()
    return LibraryCounts(training, decoding)


def count_shapes(setup: Setup) -> Shapes:
    """Counts the shapes and the padding in a run's first micro-batches."""
    spec = setup.model.spec
    runtime = setup.plan(DEVICE).runtime
    batcher = DEVICE.batcher(spec, 1)
    flops_per_token = FLOPS_PER_PARAMETER * sum(block.parameters for block in spec.blocks)
    flops_per_loss_position = FLOPS_PER_PARAMETER * spec.vocab_size * spec.hidden_size
    flops_per_pair = flops_per_attention_pair(spec)

    block_shapes: set[tuple[object, ...]] = set()
    lm_head_shapes = set()
    required_flops = 0.0
    padded_flops = 0.0
    for batch in _first_micro_batches(setup, batcher, runtime.micro_batch_tokens):
        group_shapes = _attention_shapes(batch)
        block_shapes.add((batch.size, group_shapes))
        last_layer_positions = batcher.last_layer_positions(batch)
        if last_layer_positions is not None:
            block_shapes.add((batch.size, group_shapes, len(last_layer_positions)))
        padded_positions = len(batch.loss_positions)
        for start in range(0, padded_positions, runtime.loss_chunk):
            lm_head_shapes.add(min(runtime.loss_chunk, padded_positions - start))

        required_flops += flops_per_token * batch.prefix_tree.token_count
        required_flops += flops_per_loss_position * batch.loss_position_count
        required_flops += flops_per_pair * sum(attention_pairs(batch.prefix_tree))

        padded_pairs = sum(rows * queries * (keys - queries / 2) for rows, queries, keys in group_shapes)
        padded_flops += flops_per_token * batch.size
        padded_flops += flops_per_loss_position * padded_positions
        padded_flops += flops_per_pair * padded_pairs
    return Shapes(len(block_shapes), len(lm_head_shapes), padding_share=1 - required_flops / padded_flops)


def _first_micro_batches(setup: Setup, batcher: Batcher, max_tokens: int) -> Iterator[Arrangement]:
    examples = setup.dataset.train
    micro_batches = []
    for number in range(1, _MICRO_BATCHES + 1):  # A step has at least one.
        micro_batches += batcher.split(examples, setup.order.step(number), max_tokens)
    for indices in micro_batches[:_MICRO_BATCHES]:
        yield batcher.arrange(examples, indices)


def _attention_shapes(batch: Arrangement) -> tuple[tuple[int, ...], ...]:
    """Returns (rows, queries, keys) for each group of padded rows."""
    if not isinstance(batch.layout, RowGroups):
        return ()
    return tuple((*group.queries.shape, group.keys.shape[1]) for group in batch.layout.groups)


def _set_up_chats(model: str | Path, data: Path) -> Setup:
    return set_up(
        load_recipe({"model": model, "data.train": alpaca_path(data), "data.valid": "none", "output": "unused"})
    )


def _write_small_model(layers: int, folder: Path) -> Path:
    """Writes a narrow SmolLM2 with random weights, and returns its folder."""
    config_path = open_model(TOKENIZER).weights().folder / "config.json"
    config = json.loads(config_path.read_text()) | _SMALL | {"num_hidden_layers": layers}
    return write_random_model(config, folder / str(layers))


def _operations_per_block(shallow: Counts, deep: Counts) -> int:
    return (deep.operations - shallow.operations) // (_MANY_LAYERS - _FEW_LAYERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data

    with tempfile.TemporaryDirectory() as folder:
        shallow_setup = _set_up_chats(_write_small_model(_FEW_LAYERS, Path(folder)), data)
        deep_setup = _set_up_chats(_write_small_model(_MANY_LAYERS, Path(folder)), data)
        print(table_header("Library", "Waits in a step, by layers", "Operations in a block, training", "Decoding"))
        for library, count in (("macft", with_macft), ("mlx_lm", with_mlx_lm)):
            shallow = count(shallow_setup)
            deep = count(deep_setup)
            waits = f"{shallow.training.waits} and {deep.training.waits}"
            training_operations = _operations_per_block(shallow.training, deep.training)
            decoding_operations = _operations_per_block(shallow.decoding, deep.decoding)
            print(table_row(library, waits, training_operations, decoding_operations))

    shapes = count_shapes(_set_up_chats(TOKENIZER, data))
    print(
        f"{shapes.block_shapes} shapes of a block and {shapes.lm_head_shapes} of the head, "
        f"with {shapes.padding_share:.1%} of the arithmetic on padding."
    )


if __name__ == "__main__":
    main()
