"""Times each optional speed path against the same job without it. One that gains under a tenth is not worth its code.

python -m benchmarks.speed_paths DATA_FOLDER [PATH ...] [machine.backend=torch ...]
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import macft
from benchmarks.alpaca import read_alpaca
from benchmarks.markdown import table_header
from benchmarks.random_model import TOKENIZER, write_random_model
from benchmarks.workloads import write_long_text
from macft.json_types import JsonObject
from macft.notices import quiet
from macft.recipe import nested
from macft.recipe_files import parse_overrides

# A family whose KV cache is the library's own, so that each row needs a pass of its own.
_OLMO2 = {
    "model_type": "olmo2",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_hidden_layers": 8,
    "vocab_size": 49152,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


class Finished(Exception):
    """Ends a run after its last step, since saving and the report are not timed."""


def training_seconds(recipe: JsonObject, steps: int, warmup: int) -> float:
    """Trains for `steps`, and returns the total time of those after the first `warmup`."""
    seconds = []

    def record(metrics: JsonObject) -> None:
        seconds.append(metrics["seconds"])
        if len(seconds) == steps:
            raise Finished

    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        common = {"model": TOKENIZER, "data.valid": "none", "train.steps": steps, "output": folder}
        macft.train(common | recipe, callback=record)
    return sum(seconds[warmup:])


def generation_seconds(model: str | Path, settings: JsonObject, batches: list[list[str]], max_tokens: int) -> float:
    """Returns the time to complete the batches of prompts, after a short completion that warms up."""
    with macft.load(model, **nested(settings)) as loaded:
        loaded.generate("Hello", max_tokens=4)
        started = time.perf_counter()
        for batch in batches:
            loaded.generate_all(batch, max_tokens=max_tokens)
        return time.perf_counter() - started


def read_prompts(data: Path, count: int) -> list[str]:
    return [f"{row['instruction']}\n\n{row['input']}".strip() for row in read_alpaca(data)[:count]]


def full_rows(data: Path, settings: JsonObject) -> float:
    """Two steps of 2,048 tokens"""
    with tempfile.TemporaryDirectory() as folder:
        text = write_long_text(data, Path(folder), TOKENIZER, rows=3)
        recipe = {"data.train": text, "data.max_length": 2048, "train.batch_size": 1}
        return training_seconds(recipe | settings, steps=3, warmup=1)


def three_epochs(data: Path, settings: JsonObject) -> float:
    """Three epochs of 32 chats, with 8 of 30 layers adapted"""
    recipe = {"data.train": read_alpaca(data)[:32], "train.batch_size": 8, "lora.layers": 8}
    return training_seconds(recipe | settings, steps=12, warmup=0)


def single_completions(data: Path, settings: JsonObject) -> float:
    """12 completions of up to 64 tokens, one at a time"""
    batches = [[prompt] for prompt in read_prompts(data, 12)]
    return generation_seconds(TOKENIZER, settings, batches, max_tokens=64)


def olmo2_batch(data: Path, settings: JsonObject) -> float:
    """16 completions of 16 tokens at once, from a random OLMo 2 of 200M parameters"""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model"
        write_random_model(_OLMO2, model, TOKENIZER)
        return generation_seconds(model, settings, [read_prompts(data, 16)], max_tokens=16)


@dataclass(frozen=True)
class SpeedPath:
    """An optional fast path, with a job that uses it and a way to turn it off."""

    workload: Callable[[Path, JsonObject], float]
    """Returns its seconds. Its docstring describes it in the table."""
    patched: str
    """The function that is replaced to turn the path off."""
    replacement: Callable[..., object]


PATHS = {
    "tiled-attention": SpeedPath(full_rows, "macft.backends.torch.layers.attention.tiling_is_faster", lambda *_: False),
    "heap-reuse": SpeedPath(full_rows, "macft.planning.headroom.with_reused_heap", lambda plan: plan),
    "kept-outputs": SpeedPath(three_epochs, "macft.planning.headroom.with_frozen_layer_cache", lambda plan: plan),
    "prompt-lookup": SpeedPath(single_completions, "macft.inference.generation.generator.draft", lambda *_: []),
    "shared-matmul": SpeedPath(
        olmo2_batch,
        "macft.backends.decoding.shared_matmul.SharedMatmul.run",
        lambda _, passes: [run() for run in passes],
    ),
}


def measure(name: str, enabled: bool, data: Path, settings: JsonObject) -> float:
    """Returns the seconds of a path's workload, with the path on or off."""
    path = PATHS[name]
    switch = nullcontext() if enabled else patch(path.patched, path.replacement)
    with switch, quiet(True):
        return path.workload(data, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", help=f"machine.key=value, or some of: {', '.join(PATHS)}")
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts")
    arguments = parser.parse_intermixed_args()
    names = [word for word in arguments.words if "=" not in word] or list(PATHS)
    settings = parse_overrides([word for word in arguments.words if "=" in word])

    print(table_header("Path", "Workload", "With it, s", "Without, s", "Gain"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for name in names:
            seconds: dict[bool, list[float]] = {True: [], False: []}
            for enabled in (True, False) * arguments.rounds:
                seconds[enabled].append(fresh_process.submit(measure, name, enabled, arguments.data, settings).result())
            with_it = min(seconds[True])
            without = min(seconds[False])
            workload = PATHS[name].workload.__doc__
            print(f"| {name} | {workload} | {with_it:.1f} | {without:.1f} | {without / with_it:.2f} |", flush=True)


if __name__ == "__main__":
    main()
