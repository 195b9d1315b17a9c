"""What a step would ask of Metal, counted on MLX's CPU device with a Mac's routing, beside mlx-lm.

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
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import AdamW
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from benchmarks.random_model import TOKENIZER, write_random_model
from macft.backends.decoding.sampling import Sampling
from macft.backends.devices import Device
from macft.backends.load_spec import LoadSpec
from macft.backends.optimizer import OptimizerStep
from macft.backends.process_group import SingleProcess
from macft.inference.generation.completions import Completion
from macft.inference.generation.generator import Generator
from macft.models.base import open_model
from macft.recipe_files import load_recipe
from macft.runtime.engine import Engine, LocalBatch
from macft.tasks.task import StepBatch
from macft.training.setup import Setup, set_up

_LAYERS, _MICRO_BATCHES = (2, 4), 500
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_VIEWS = {"Reshape", "Transpose", "Slice", "Split", "Broadcast", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
_VIEWS |= {"StopGradient", "CustomTransforms", "Depends", "AsStrided"}


class AsMetal(Device):
    @property
    def kind(self) -> str:
        return "gpu"


DEVICE = AsMetal("mlx", "cpu", "bfloat16", 10 << 30, "the CPU, routed as Metal")


@dataclass
class Counts:
    waits: int = 0
    operations: int = 0


@contextmanager
def counting() -> Iterator[Counts]:
    """A wait is an `eval`, or the reading of a value that was not there. Views of an array are no operations."""
    counts, ready = Counts(), {}

    def counted(function: Callable[..., Any], waits: bool) -> Callable[..., Any]:
        def run(*given: Any) -> Any:
            arrays = [array for _, array in tree_flatten(given) if isinstance(array, mx.array)]
            mx.export_to_dot(graph := io.StringIO(), *arrays)
            names = re.findall(r'label ="(\w+)', graph.getvalue())
            counts.operations += sum(name not in _VIEWS for name in names)
            counts.waits += waits and any(id(array) not in ready for array in arrays)
            ready.update({id(array): array for array in arrays} if waits else {})
            return function(*given)

        return run

    waiting = [(mx, "eval"), *((mx.array, name) for name in ("item", "tolist", "__float__", "__int__", "__bool__"))]
    with ExitStack() as stack:
        for owner, name in [*waiting, (mx, "async_eval")]:
            stack.enter_context(patch.object(owner, name, counted(getattr(owner, name), (owner, name) in waiting)))
        yield counts


def with_macft(setup: Setup) -> tuple[Counts, Counts]:
    """For a step, and for a decoded token."""
    plan, dataset, step = setup.plan(DEVICE), setup.dataset, setup.order.step(1)
    runtime, job = replace(plan.runtime, compile=False), LoadSpec(setup.model.weights(), setup.start, DEVICE, True)
    with closing(Engine(job, runtime, lambda _: None, SingleProcess())) as engine:
        batch = LocalBatch(StepBatch(dataset.task, dataset.train, step), step)
        for number in (1, 2):
            with counting() as training:
                engine.model_runner.configure(runtime)
                engine.compute_gradient(batch)
                engine.gradient_norm()
                engine.optimizer_step(OptimizerStep(1e-4, 0, 1, number))
        (generator := Generator(engine)).add(Completion([5, 6, 7], (), Sampling(9)))
        for _ in range(3):
            with counting() as decoding:
                generator.step()
    return training, decoding


def with_mlx_lm(setup: Setup) -> tuple[Counts, Counts]:
    model, optimizer = load_model(Path(setup.model.name))[0], AdamW(1e-4, bias_correction=True)
    model.set_dtype(mx.bfloat16)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0})
    tokens, spans, cache = mx.full((8, 65), 5), mx.array([[40, 64]] * 8), make_prompt_cache(model)
    for _ in range(2):
        with counting() as training:
            (loss, _), grads = nn.value_and_grad(model, default_loss)(model, tokens, spans)
            optimizer.update(model, grads)
            mx.eval(model.parameters(), optimizer.state, loss)
    for _ in range(3):
        with counting() as decoding:
            model(tokens[:1, :1], cache=cache).argmax().item()
    return training, decoding


def shapes_and_padding(setup: Setup) -> tuple[int, int, float]:
    """The blocks' shapes, the head's, and the share of the arithmetic that goes to padding."""
    spec, examples, runtime = setup.model.spec, setup.dataset.train, setup.plan(DEVICE).runtime
    batcher, chunk = DEVICE.batcher(spec, 1), runtime.loss_chunk
    steps = (setup.order.step(number + 1) for number in range(_MICRO_BATCHES))
    parts = [part for step in steps for part in batcher.split(examples, step, runtime.micro_batch_tokens)]
    token = 4 * sum(block.parameters for block in spec.blocks)
    pair = 12 * sum(own.heads * own.head_dim for block in spec.blocks if (own := block.attention))
    loss_positions = 4 * spec.vocab_size * spec.hidden_size
    of_blocks, of_head, needed, done = set(), set(), 0.0, 0.0
    for batch in (batcher.arrange(examples, part) for part in parts[:_MICRO_BATCHES]):
        tree, count = batch.prefix_tree, len(batch.loss_positions)
        groups = tuple((*group.queries.shape, group.keys.shape[1]) for group in getattr(batch.layout, "groups", ()))
        in_last = batcher.last_layer_positions(batch)
        of_blocks |= {(batch.size, groups, None), (batch.size, groups, None if in_last is None else len(in_last))}
        of_head |= {min(chunk, count - start) for start in range(0, count, chunk)}
        pairs = (
            sum(len(tree.flat_indices[n]) ** 2 - shared**2 for n, shared in zip(tree.order, tree.shared_lengths)) / 2
        )
        needed += token * tree.token_count + loss_positions * batch.loss_position_count + pair * pairs
        done += (
            token * batch.size + loss_positions * count + pair * sum(rows * q * (k - q / 2) for rows, q, k in groups)
        )
    return len(of_blocks), len(of_head), 1 - needed / done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    chats = parser.parse_args().data / "alpaca_style" / "instruction-data.json"

    def setup_for(model: str | Path) -> Setup:
        return set_up(load_recipe({"model": model, "data.train": chats, "data.valid": "none", "output": "unused"}))

    config = json.loads((open_model(TOKENIZER).weights().folder / "config.json").read_text()) | _SMALL
    with tempfile.TemporaryDirectory() as folder:
        for layers in _LAYERS:
            write_random_model(config | {"num_hidden_layers": layers}, Path(folder) / str(layers), TOKENIZER, False)
        setups = [setup_for(Path(folder) / str(layers)) for layers in _LAYERS]
        print(
            "| Library | Waits in a step, by layers | Operations in a block, training | Decoding |\n"
            + "| --- " * 4
            + "|"
        )
        for contender in (with_macft, with_mlx_lm):
            few, many = map(contender, setups)
            per_block = [(b.operations - a.operations) // (_LAYERS[1] - _LAYERS[0]) for a, b in zip(few, many)]
            cells = [contender.__name__.removeprefix("with_"), f"{few[0].waits} and {many[0].waits}", *per_block]
            print(f"| {' | '.join(map(str, cells))} |")
    of_blocks, of_head, padding = shapes_and_padding(setup_for(TOKENIZER))
    print(f"{of_blocks} shapes of a block and {of_head} of the head, with {padding:.1%} of the arithmetic on padding.")


if __name__ == "__main__":
    main()
