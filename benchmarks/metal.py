"""Counts what a training step would ask of Metal, on MLX's CPU device with a Mac's routing, beside mlx-lm.

python -m benchmarks.metal DATA_FOLDER
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import AdamW
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from benchmarks.alpaca import alpaca_path
from benchmarks.kernel_counts import Counts, counting, fast_calls_as_kernels
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER, write_random_model
from benchmarks.workloads import FLOPS_PER_PARAMETER, attention_pairs, flops_per_attention_pair
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.optimizer import OptimizerStep
from macft.backends.process_group import SingleProcess
from macft.data.batching.batches import Arrangement, Batcher
from macft.data.batching.layouts import RowGroups
from macft.models.base import open_model
from macft.recipe_files import load_recipe
from macft.runtime.engine import Engine, LocalBatch
from macft.tasks.task import StepBatch
from macft.training.setup import Setup, set_up

# The difference between two depths of one model gives the kernels in a block.
FEW_LAYERS = 2
MANY_LAYERS = 4
_SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 1}
_MICRO_BATCHES = 500
_COUNTED_STEPS = 4


class AsMetal(Device):
    """A CPU that says it is a Mac's GPU, so that macft takes the paths that it takes on Metal."""

    @property
    def kind(self) -> str:
        return "gpu"


DEVICE = AsMetal("mlx", "cpu", "bfloat16", 10 << 30, "the CPU, routed as Metal")


class Shapes(NamedTuple):
    """How many distinct shapes a run's micro-batches have, and what the padding to those shapes costs."""

    block_shapes: int
    lm_head_shapes: int
    padding_share: float
    """The share of the arithmetic that goes to padding."""


RunStep = Callable[[int, bool], None]
"""Takes the step of this number, which starts at 1. The flag says whether the optimizer runs too."""
Library = Callable[[Setup], AbstractContextManager[RunStep]]


@contextmanager
def with_macft(setup: Setup) -> Iterator[RunStep]:
    """Loads the model as on a Mac with memory to spare."""
    runtime = replace(setup.plan(DEVICE).runtime, compile=True)
    load_spec = LoadSpec(setup.model.weights(), setup.initial_adapter, DEVICE, has_lm_head=True)
    with closing(Engine(load_spec, runtime, lambda _: None, SingleProcess())) as engine:

        def run_step(number: int, with_optimizer: bool) -> None:
            engine.model_runner.configure(runtime)  # It looks MLX's `eval` up again, which `counting` replaces.
            indices = setup.order.step(number)
            engine.compute_gradient(LocalBatch(StepBatch(setup.dataset.task, setup.dataset.train, indices), indices))
            if with_optimizer:
                engine.gradient_norm()
                engine.optimizer_step(OptimizerStep(1e-4, weight_decay=0, gradient_factor=1, number=number))

        yield run_step


@contextmanager
def with_mlx_lm(setup: Setup) -> Iterator[RunStep]:
    """Compiles the whole step, as mlx-lm's trainer does. Its counts do not depend on the rows, which are short."""
    model, _ = load_model(Path(setup.model.name))
    model.set_dtype(mx.bfloat16)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0})
    optimizer = AdamW(1e-4)
    optimizer.init(model.trainable_parameters())
    tokens = mx.full((2, 4), 5)
    loss_spans = mx.array([[1, 3]] * 2)
    state = [model.state, optimizer.state]
    mx.eval(state, tokens)

    @partial(mx.compile, inputs=state, outputs=state)
    def step(tokens: mx.array, loss_spans: mx.array, with_optimizer: bool) -> tuple[mx.array, dict | None]:
        (loss, _), grads = nn.value_and_grad(model, default_loss)(model, tokens, loss_spans)
        if not with_optimizer:
            return loss, grads
        optimizer.update(model, grads)
        return loss, None

    def run_step(_number: int, with_optimizer: bool) -> None:
        mx.eval(step(tokens, loss_spans, with_optimizer), state)

    yield run_step


def count_steps(library: Library, setup: Setup, num_steps: int, with_optimizer: bool) -> Counts:
    """Counts the run's first steps together."""
    with fast_calls_as_kernels(), library(setup) as run_step:
        run_step(1, with_optimizer)  # It builds state that later steps reuse.
        with counting() as counts:
            for number in range(1, num_steps + 1):
                run_step(number, with_optimizer)
    return counts


def per_block(shallow: int, deep: int, num_steps: int) -> float:
    """Returns what one block adds to one step, from the totals at the two depths."""
    return (deep - shallow) / (MANY_LAYERS - FEW_LAYERS) / num_steps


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data

    with tempfile.TemporaryDirectory() as folder:
        models = [_write_small_model(layers, Path(folder)) for layers in (FEW_LAYERS, MANY_LAYERS)]
        setups = [_set_up_chats(model, data) for model in models]
        print(table_header("Library", "Kernels in a block", "Launches with the optimizer", "Waits in a step"))
        for name, library in (("macft", with_macft), ("mlx_lm", with_mlx_lm)):
            shallow, deep = (count_steps(library, setup, _COUNTED_STEPS, with_optimizer=False) for setup in setups)
            kernels = per_block(shallow.kernels, deep.kernels, _COUNTED_STEPS)
            shallow, deep = (count_steps(library, setup, _COUNTED_STEPS, with_optimizer=True) for setup in setups)
            launches = per_block(shallow.launches, deep.launches, _COUNTED_STEPS)
            print(table_row(name, f"{kernels:.0f}", f"{launches:.0f}", deep.waits // _COUNTED_STEPS))

    shapes = count_shapes(_set_up_chats(TOKENIZER, data))
    print(
        f"{shapes.block_shapes} shapes of a block and {shapes.lm_head_shapes} of the head, "
        f"with {shapes.padding_share:.1%} of the arithmetic on padding."
    )


if __name__ == "__main__":
    main()
