"""Whether reads hide behind arithmetic, what a split by layers gains, and whether a plan's time is the run's.

python -m benchmarks.large_models reads DATA_FOLDER CONFIGS_FOLDER [machine.backend=mlx machine.recompute=true ...]
python -m benchmarks.large_models ranks DATA_FOLDER CONFIGS_FOLDER [machine.backend=mlx ...]
python -m benchmarks.large_models time DATA_FOLDER [WORKLOAD ...] [machine.backend=mlx ...]

The first two need Linux.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import macft
from benchmarks.memory import data_settings, ensure_model
from benchmarks.random_model import TOKENIZER
from benchmarks.workloads import write_job
from macft.backends.choice import choose_device
from macft.models.weights import tensor_files
from macft.planning.memory import weight_bytes
from macft.planning.pipeline_stages import partition_layers
from macft.planning.planner import make_plan
from macft.planning.workload import Stage
from macft.recipe_files import load_recipe, parse_overrides
from macft.runs.metrics_log import read_metrics
from macft.runtime.engine import Engine
from macft.training.setup import plan_recipe

_SHARE_OF_A_STEP = 0.8
_PINNED_RANK = """
import json, os, sys
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ.get("RANK") or os.environ.get("MLX_RANK", 0))]])
import macft
macft.train(json.load(open(sys.argv[1])))
"""


class SlowDisk:
    """Counts what is read, keeps it out of the page cache, and holds it to a rate."""

    def __init__(self) -> None:
        self.rate, self.read, self._fill = np.inf, 0, tensor_files.fill_from
        tensor_files.fill_from = self._slowed

    def _slowed(self, file: io.RawIOBase, room: memoryview) -> bool:
        due = time.perf_counter() + room.nbytes / self.rate
        is_whole, self.read = self._fill(file, room), self.read + room.nbytes
        if room.nbytes > 1 << 16:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(max(0, due - time.perf_counter()))
        return is_whole


def timed_steps(recipe: dict[str, Any], disk: SlowDisk | None = None) -> tuple[list[float], list[int]]:
    """Each step's seconds, and the bytes read by its end. The run stops there."""
    seconds, read = [], []

    def record(line: dict[str, Any]) -> None:
        seconds.append(line["seconds"]), read.append(disk.read if disk else 0)
        if line["step"] == int(recipe["train.steps"]):
            raise StopIteration

    with suppress(StopIteration):
        macft.train(recipe, callback=record, overwrite=True)
    return seconds, read


def job(given: argparse.Namespace, folder: Path, model: str, rows: str) -> dict[str, Any]:
    path = ensure_model(model, Path(given.words[0]), given.models)
    recipe = {"model": str(path), "output": str(folder / "run"), "data.valid": "none", "train.steps": given.steps}
    return recipe | data_settings(rows, given.data, folder, path, given.steps)


def reads(given: argparse.Namespace, folder: Path, changes: dict[str, Any]) -> None:
    recipe = job(given, folder, "packed-llama-3.1-8b-8-layers", "1x128") | {"machine.recompute": False} | changes
    disk = SlowDisk()
    read = np.diff(timed_steps(recipe | {"machine.stream": True, "train.steps": 2}, disk)[1])[0]
    resident = np.median(timed_steps(recipe | {"machine.stream": False})[0][1:])
    disk.rate = read / (_SHARE_OF_A_STEP * resident)
    streamed = np.median(timed_steps(recipe | {"machine.stream": True}, disk)[0][1:])
    print(
        f"A step reads {read / 1e6:,.0f} MB, at {disk.rate / 1e6:.0f} MB/s. Resident {resident:.1f} s, streamed "
        f"{streamed:.1f} s: {resident / streamed:.0%} of the speed."
    )


def ranks(given: argparse.Namespace, folder: Path, changes: dict[str, Any]) -> None:
    recipe = job(given, folder, "170m", "8x128") | {"machine.micro_batch_tokens": 128, "machine.split": "layers"}
    settings = load_recipe(recipe := recipe | changes)
    device = choose_device(settings.machine)
    launchers = {
        "torch": ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python"],
        "mlx": ["mlx.launch", "--backend", "ring", "--hosts", "127.0.0.1", "-n", "2", "--"],
    }
    (folder / "rank.py").write_text(_PINNED_RANK)
    seconds = []
    for launcher in ([], launchers[device.backend]):
        run = folder / f"run-{len(launcher)}"
        (folder / "recipe.json").write_text(json.dumps(recipe | {"output": str(run)}))
        command = [*launcher, sys.executable, str(folder / "rank.py"), str(folder / "recipe.json")]
        with psutil.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdin=subprocess.DEVNULL) as process:
            while launcher and len(process.children()) < 2:
                time.sleep(0.1)
            for thread in process.threads() if launcher else ():  # mlx.launch's threads spin.
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
        seconds.append(np.median([line["seconds"] for line in read_metrics(run)][1:]))
    whole = plan_recipe(settings, device)[0]
    stages = [Stage(layers, rank, 2) for rank, layers in enumerate(partition_layers(whole.workload, device, [1, 1]))]
    plans = [whole, *(make_plan(replace(whole.workload, stage=stage), device, settings.machine) for stage in stages)]
    held = [weight_bytes(whole.workload.spec, whole.workload.bits, device, True, plan.placement) for plan in plans]
    print(
        f"One rank {seconds[0]:.2f} s a step, two {seconds[1]:.2f} s: {seconds[0] / seconds[1]:.2f} times as fast. "
        f"They hold {held[1] / held[0]:.0%} and {held[2] / held[0]:.0%} of the weights."
    )


def durations(given: argparse.Namespace, folder: Path, changes: dict[str, Any]) -> None:
    print("| Workload | Planned, s | Measured, s | Ratio |\n| --- | --- | --- | --- |")
    for name in given.words or ("short-chats", "shared-prompt", "full-rows", "classification", "preferences"):
        common = {"model": TOKENIZER, "train.steps": given.steps} | changes
        recipe = write_job(name, given.data, folder / name, common, 1)["recipe"]
        planned, passes = macft.plan(recipe).seconds, []
        with patch.object(Engine, "results", _timed(Engine.results, passes)):  # DPO scores its reference.
            measured = sum(timed_steps(recipe)[0]) + sum(passes)
        print(f"| {name} | {planned:.1f} | {measured:.1f} | {planned / measured:.2f} |", flush=True)


def _timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def run(*given: Any) -> Any:
        started, result = time.perf_counter(), function(*given)
        seconds.append(time.perf_counter() - started)
        return result

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["reads", "ranks", "time"])
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--models", type=Path, default=Path("runs/random-models"), help="where the models are kept")
    parser.add_argument("--steps", type=int, default=4)
    given = parser.parse_intermixed_args()
    changes = parse_overrides([word for word in given.words if "=" in word])
    given.words = [word for word in given.words if "=" not in word]
    with tempfile.TemporaryDirectory() as folder:
        {"reads": reads, "ranks": ranks, "time": durations}[given.what](given, Path(folder), changes)


if __name__ == "__main__":
    main()
