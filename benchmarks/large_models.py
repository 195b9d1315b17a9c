"""Measures how well streaming hides its reads, what pipeline parallelism gains, and whether a plan's time is right.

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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest.mock import patch

import numpy as np
import psutil

import macft
from benchmarks.markdown import table_header, table_row
from benchmarks.memory import data_settings, ensure_model
from benchmarks.random_model import TOKENIZER
from benchmarks.workloads import write_job
from macft.backends.choice import choose_device
from macft.backends.devices import Device
from macft.json_types import JsonObject
from macft.models.weights import tensor_files
from macft.planning.memory import weight_bytes
from macft.planning.pipeline_stages import partition_layers
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import Stage
from macft.recipe import Recipe, Settings
from macft.recipe_files import load_recipe, parse_overrides
from macft.runs.metrics_log import read_metrics
from macft.runtime.engine import Engine
from macft.training.recipe_plan import plan_recipe

T = TypeVar("T")

# The disk is slowed until a step's reads take this share of the time of a step with resident weights.
_SHARE_OF_A_STEP = 0.8
_SMALL_READ_BYTES = 1 << 16
_DEFAULT_WORKLOADS = ["short-chats", "shared-prompt", "full-rows", "classification", "preferences"]
_TWO_RANK_LAUNCHERS = {
    "torch": ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python"],
    "mlx": ["mlx.launch", "--backend", "ring", "--hosts", "127.0.0.1", "-n", "2", "--"],
}
# This script trains the recipe in a JSON file. It gives each rank one core, before any library starts its threads.
_PINNED_RANK = """
import json, os, sys

rank = int(os.environ.get("RANK") or os.environ.get("MLX_RANK", 0))
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[rank]])

import macft

macft.train(json.load(open(sys.argv[1])))
"""


@dataclass(frozen=True)
class Options:
    """What the command line gives to each of the three benchmarks."""

    data: Path
    names: list[str]
    """The configs' folder for `reads` and `ranks`, and the workloads for `time`."""
    overrides: Settings
    models: Path
    steps: int
    scratch: Path


class SlowDisk:
    """Takes over macft's reads of tensors. It counts them, keeps them out of the page cache, and limits their rate."""

    def __init__(self) -> None:
        self.bytes_per_second = np.inf
        self.bytes_read = 0
        self._fill_from = tensor_files.fill_from
        tensor_files.fill_from = self._fill_slowly

    def _fill_slowly(self, file: io.RawIOBase, buffer: memoryview) -> bool:
        due = time.perf_counter() + buffer.nbytes / self.bytes_per_second
        is_filled = self._fill_from(file, buffer)
        self.bytes_read += buffer.nbytes
        if buffer.nbytes > _SMALL_READ_BYTES:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(max(0, due - time.perf_counter()))
        return is_filled


class TimedStep(NamedTuple):
    """What is recorded at the end of a step."""

    seconds: float
    bytes_read: int
    """The disk's running total."""


def time_steps(recipe: Settings, disk: SlowDisk | None = None) -> list[TimedStep]:
    """Trains a recipe, and stops it after its last step, before it saves."""
    steps = []

    def record(metrics: JsonObject) -> None:
        bytes_read = disk.bytes_read if disk else 0
        steps.append(TimedStep(metrics["seconds"], bytes_read))
        if metrics["step"] == int(recipe["train.steps"]):
            raise StopIteration

    with suppress(StopIteration):
        macft.train(recipe, callback=record, overwrite=True)
    return steps


def _median_after_warmup(steps: list[TimedStep]) -> float:
    return float(np.median([step.seconds for step in steps[1:]]))


def _random_model_recipe(options: Options, model_name: str, data_kind: str) -> Settings:
    """Returns a recipe for one of the memory benchmark's models and kinds of data."""
    configs = Path(options.names[0])
    model = ensure_model(model_name, configs, options.models)
    return {
        "model": str(model),
        "output": str(options.scratch / "run"),
        "data.valid": "none",
        "train.steps": options.steps,
        **data_settings(data_kind, options.data, options.scratch, model, options.steps),
    }


def measure_streaming(options: Options) -> None:
    """Prints the speed of steps that stream their weights from a slow disk, beside steps with resident weights."""
    recipe = _random_model_recipe(options, "packed-llama-3.1-8b-8-layers", "1x128")
    recipe["machine.recompute"] = False
    recipe |= options.overrides
    disk = SlowDisk()

    first, second = time_steps(recipe | {"machine.stream": True, "train.steps": 2}, disk)
    bytes_per_step = second.bytes_read - first.bytes_read
    resident = _median_after_warmup(time_steps(recipe | {"machine.stream": False}))
    disk.bytes_per_second = bytes_per_step / (_SHARE_OF_A_STEP * resident)
    streamed = _median_after_warmup(time_steps(recipe | {"machine.stream": True}, disk))
    print(
        f"A step reads {bytes_per_step / 1e6:,.0f} MB, at {disk.bytes_per_second / 1e6:.0f} MB/s. "
        f"Resident {resident:.1f} s, streamed {streamed:.1f} s: {resident / streamed:.0%} of the speed."
    )


def measure_pipeline(options: Options) -> None:
    """Prints the speed of two pipeline stages beside one process, and each stage's share of the weights."""
    settings = _random_model_recipe(options, "170m", "8x128")
    settings["machine.micro_batch_tokens"] = 128
    settings["machine.split"] = "layers"
    settings |= options.overrides
    recipe = load_recipe(settings)
    device = choose_device(recipe.machine)

    one_rank = _seconds_per_step(settings, [], options.scratch)
    two_ranks = _seconds_per_step(settings, _TWO_RANK_LAUNCHERS[device.backend], options.scratch)
    first_share, second_share = _weight_shares(recipe, device)
    print(
        f"One rank {one_rank:.2f} s a step, two {two_ranks:.2f} s: {one_rank / two_ranks:.2f} times as fast. "
        f"They hold {first_share:.0%} and {second_share:.0%} of the weights."
    )


def _seconds_per_step(settings: Settings, launcher: list[str], folder: Path) -> float:
    """Trains in fresh processes, and returns the median step after the first. With no launcher, there is one rank."""
    run = folder / f"run-{len(launcher)}"
    script_path = folder / "rank.py"
    script_path.write_text(_PINNED_RANK)
    recipe_path = folder / "recipe.json"
    recipe_path.write_text(json.dumps(settings | {"output": str(run)}))

    command = [*launcher, sys.executable, str(script_path), str(recipe_path)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL) as process:
        if launcher:
            _lower_launcher_priority(process)
    seconds = [metrics["seconds"] for metrics in read_metrics(run)]
    return float(np.median(seconds[1:]))


def _lower_launcher_priority(launcher: psutil.Process) -> None:
    """Keeps the launcher off the ranks' cores, since mlx.launch's threads spin. Both ranks must have started first."""
    while len(launcher.children()) < 2:
        time.sleep(0.1)
    for thread in launcher.threads():
        os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))


def _weight_shares(recipe: Recipe, device: Device) -> list[float]:
    """Returns the planned bytes of weights on each of two equal ranks, over those on a single one."""
    single_plan = plan_recipe(recipe, device).training
    workload = single_plan.workload

    def planned_bytes(plan: Plan) -> int:
        return weight_bytes(workload.spec, workload.bits, device, has_lm_head=True, placement=plan.placement)

    shares = []
    for rank, layers in enumerate(partition_layers(workload, device, [1, 1])):
        stage_workload = replace(workload, stage=Stage(layers, rank, ranks=2))
        stage_plan = make_plan(stage_workload, device, recipe.machine)
        shares.append(planned_bytes(stage_plan) / planned_bytes(single_plan))
    return shares


def measure_durations(options: Options) -> None:
    """Prints the planned time of each of the speed benchmark's workloads, beside the measured one."""
    print(table_header("Workload", "Planned, s", "Measured, s", "Ratio"))
    common_settings = {"model": TOKENIZER, "train.steps": options.steps} | options.overrides
    for workload in options.names or _DEFAULT_WORKLOADS:
        job = write_job(workload, options.data, options.scratch / workload, common_settings, full_rows_per_step=1)
        planned = macft.plan(job["recipe"]).seconds
        scoring_seconds: list[float] = []  # DPO scores its reference outside the steps.
        with patch.object(Engine, "results", _timed(Engine.results, scoring_seconds)):
            steps = time_steps(job["recipe"])
        measured = sum(step.seconds for step in steps) + sum(scoring_seconds)
        print(table_row(workload, f"{planned:.1f}", f"{measured:.1f}", f"{planned / measured:.2f}"), flush=True)


def _timed(function: Callable[..., T], seconds: list[float]) -> Callable[..., T]:
    """Wraps a function, so that each call appends its duration to `seconds`."""

    def timed_function(*arguments: object) -> T:
        started = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    return timed_function


def main() -> None:
    benchmarks = {"reads": measure_streaming, "ranks": measure_pipeline, "time": measure_durations}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(benchmarks))
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--models", type=Path, default=Path("runs/random-models"), help="where the models are kept")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        options = Options(
            data=arguments.data,
            names=[word for word in arguments.words if "=" not in word],
            overrides=parse_overrides([word for word in arguments.words if "=" in word]),
            models=arguments.models,
            steps=arguments.steps,
            scratch=Path(scratch),
        )
        benchmarks[arguments.what](options)


if __name__ == "__main__":
    main()
