"""Time each optional speed path against the same job without it. A path that gains under a tenth is not worth its code.

python -m benchmarks.speed_paths DATA_FOLDER [PATH ...] [machine.backend=torch ...]
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import macft
from benchmarks.random_model import TOKENIZER
from benchmarks.workloads import write_long_text
from macft.notices import quiet
from macft.recipe_files import parse_overrides

Settings = dict[str, Any]


class Finished(Exception):
    """Ends a run after its last step, since saving and the report are not timed."""


def step_seconds(recipe: Settings, steps: int, warmup: int) -> float:
    seconds = []

    def record(metrics: dict[str, Any]) -> None:
        seconds.append(metrics["seconds"])
        if len(seconds) == steps:
            raise Finished

    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        common = {"model": TOKENIZER, "data.valid": "none", "train.steps": steps, "output": folder}
        macft.train(common | recipe, callback=record)
    return sum(seconds[warmup:])


def chats(data: Path) -> list[dict[str, str]]:
    return json.loads((data / "alpaca_style" / "instruction-data.json").read_text())


def short_chats(data: Path, settings: Settings) -> float:
    return step_seconds({"data.train": chats(data), "train.batch_size": 8} | settings, steps=6, warmup=1)


def full_rows(data: Path, settings: Settings) -> float:
    with tempfile.TemporaryDirectory() as folder:
        text = write_long_text(data, Path(folder), TOKENIZER, rows=3)
        recipe = {"data.train": text, "data.max_length": 2048, "train.batch_size": 1}
        return step_seconds(recipe | settings, steps=3, warmup=1)


def three_epochs(data: Path, settings: Settings) -> float:
    """32 chats, with 8 of the 30 layers adapted."""
    recipe = {"data.train": chats(data)[:32], "train.batch_size": 8, "lora.layers": 8}
    return step_seconds(recipe | settings, steps=12, warmup=0)


def prompts(data: Path, count: int) -> list[str]:
    return [f"{row['instruction']}\n\n{row['input']}".strip() for row in chats(data)[:count]]


def single_completions(data: Path, settings: Settings) -> float:
    model = macft.load(TOKENIZER, machine=settings_as_arguments(settings))
    model.generate("Hello", max_tokens=4)
    started = time.perf_counter()
    for prompt in prompts(data, 12):
        model.generate(prompt, max_tokens=64)
    return time.perf_counter() - started


def settings_as_arguments(settings: Settings) -> Settings:
    return {key.removeprefix("machine."): value for key, value in settings.items()}


def hybrid_batch(data: Path, settings: Settings) -> float:
    import os

    model = macft.load(os.environ["HYBRID"], machine=settings_as_arguments(settings))
    model.generate("Hello", max_tokens=4)
    started = time.perf_counter()
    model.generate_all(prompts(data, 16), max_tokens=16)
    return time.perf_counter() - started


@dataclass(frozen=True)
class SpeedPath:
    workload: Callable[[Path, Settings], float]
    patched: str
    """The name that is replaced to turn the path off."""
    replacement: object


def unchanged(plan: object) -> object:
    return plan


PATHS = {
    "tiled-attention": SpeedPath(
        full_rows, "macft.backends.torch.layers.attention.strips_are_faster", lambda *_: False
    ),
    "elementwise": SpeedPath(short_chats, "macft.backends.torch.kernels.elementwise.fuse", lambda *_: None),
    "elementwise-full": SpeedPath(full_rows, "macft.backends.torch.kernels.elementwise.fuse", lambda *_: None),
    "heap-reuse": SpeedPath(short_chats, "macft.planning.spare_room.with_reused_heap", unchanged),
    "heap-reuse-full": SpeedPath(full_rows, "macft.planning.spare_room.with_reused_heap", unchanged),
    "kept-outputs": SpeedPath(three_epochs, "macft.planning.spare_room.with_kept_outputs", unchanged),
    "prompt-lookup": SpeedPath(single_completions, "macft.inference.generation.draft", lambda *_: []),
    "shared-matmul": SpeedPath(
        hybrid_batch,
        "macft.backends.decoding.shared_matmul.SharedProducts.run",
        lambda _, passes: [one() for one in passes],
    ),
}


def measure(name: str, enabled: bool, data: Path, settings: Settings) -> float:
    path = PATHS[name]
    switch = nullcontext() if enabled else patch(path.patched, path.replacement)
    with switch, quiet(True):
        return path.workload(data, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", help=f"machine.key=value, or some of: {', '.join(PATHS)}")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_intermixed_args()
    names = [word for word in arguments.words if "=" not in word] or list(PATHS)
    settings = parse_overrides([word for word in arguments.words if "=" in word])

    print("| Path | Workload | With it, s | Without, s | Gain |\n| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            seconds: dict[bool, list[float]] = {True: [], False: []}
            for enabled in (True, False) * arguments.rounds:
                seconds[enabled].append(pool.submit(measure, name, enabled, arguments.data, settings).result())
            with_it = statistics.median(seconds[True])
            without = statistics.median(seconds[False])
            workload = PATHS[name].workload.__name__.replace("_", " ")
            print(
                f"| {name} | {workload} | {with_it:.1f} | {without:.1f} | {without / with_it:.2f} |",
                seconds,
                flush=True,
            )


if __name__ == "__main__":
    main()
