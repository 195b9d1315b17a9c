"""Measures macft beside each installed peer, in fresh processes that take turns.

python -m benchmarks.speed DATA_FOLDER [--lean] [machine.backend=mlx ...]
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import speed_report, turns
from benchmarks.peers import on_mkl
from benchmarks.peers.job import Job, TrainerResult
from benchmarks.speed_report import SpeedResults, TrainerSummary
from benchmarks.workloads import FULL_ROW_LENGTHS, WORKLOADS, write_job
from macft.backends.choice import choose_device
from macft.backends.devices import Device
from macft.recipe import Settings
from macft.recipe_files import parse_overrides, source_settings

PACKAGES = (
    "macft",
    "mlx",
    "mlx-lm",
    "torch",
    "triton",
    "transformers",
    "peft",
    "trl",
    "bitsandbytes",
    "unsloth",
    "xformers",
)
# The relative difference between two trainers' losses, above which they did not do the same work.
_FLOAT32_LOSS_TOLERANCE = 0.001
# This one is for 16 bits and for 4. bitsandbytes' 4 bits are another model than MLX's.
_ROUNDED_LOSS_TOLERANCE = 0.05


def available_trainers(device: Device, workload: str) -> list[str]:
    """Returns the installed trainers that can run a workload on this device, with macft first."""
    trainers = ["macft"]
    if device.backend == "mlx":
        if workload not in ("classification", "preferences"):  # mlx-lm has no classifier and no DPO.
            trainers.append("mlx_lm")
        return trainers
    if on_mkl.differs_from_peers(device):
        trainers.append("macft_on_mkl")
    if find_spec("trl"):
        trainers.append("trl")
    if device.kind == "cuda" and find_spec("unsloth"):
        trainers.append("unsloth")
    return trainers


def summarize(runs: list[TrainerResult], job: Job, warmup: int, matrix_rate: float) -> TrainerSummary:
    """Combines one trainer's rounds on one job. If any failed, the summary is the first error."""
    for run in runs:
        if "error" in run:
            return TrainerSummary(error=run["error"])

    seconds_to_first_step = [run["ends"][0] - run["started"] for run in runs]
    summary = TrainerSummary(
        peak_bytes=max(run["peak_bytes"] for run in runs),
        losses=runs[0]["losses"],
        seconds_to_first_step=float(np.median(seconds_to_first_step)),
    )
    # A step lasts from the end of the step before it.
    seconds = np.array([np.diff(run["ends"])[warmup - 1 :] for run in runs])  # (rounds, timed steps)
    if not seconds.size:
        return summary

    timed_steps = job["steps"][warmup:]
    tokens = np.array([step["tokens"] for step in timed_steps])
    operations = np.array([step["operations"] for step in timed_steps])
    low, median, high = np.percentile(tokens / seconds, [25, 50, 75])
    summary["tokens_per_second"] = median
    summary["quartiles"] = [low, high]
    summary["timed_steps"] = seconds.size
    summary["mean_tokens_per_second"] = tokens.sum() * len(runs) / seconds.sum()
    summary["share_of_matrix_rate"] = float(np.median(operations / seconds)) / matrix_rate
    return summary


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the public data sets that docs/benchmarks.md lists")
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="none", choices=["none", "4"])
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=["short-chats", "shared-prompt", "full-rows", "classification"],
        choices=WORKLOADS,
    )
    parser.add_argument("--only", nargs="+", metavar="TRAINER")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--epoch", action="store_true", help="run a whole epoch, and not only some of its steps")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those, at least 1")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--alternate", action="store_true", help="take turns step by step; needs memory for all")
    parser.add_argument("--lean", action="store_true", help="each trainer's settings for the least memory")
    parser.add_argument(
        "--at-once", type=int, default=1, help="processes at a time; above 1, only memory is meaningful"
    )
    parser.add_argument("--out", type=Path, default=Path("speed.json"), help="the chart goes beside it")
    arguments = parser.parse_intermixed_args()
    if arguments.epoch and FULL_ROW_LENGTHS.keys() & arguments.workloads:
        parser.error("Full rows are cut from one text for as many steps as are asked, and have no epoch.")
    return arguments


def _common_settings(arguments: argparse.Namespace, device: Device) -> Settings:
    """Returns the recipe's settings that all workloads share. They name the device, since the peers must use it too."""
    length: Settings = {"train.steps": arguments.warmup + arguments.steps}
    if arguments.epoch:
        length = {"train.epochs": 1}
    return {
        "model": arguments.model,
        "quantize": arguments.quantize,
        **length,
        **parse_overrides(arguments.settings),
        "machine.backend": device.backend,
        "machine.device": device.name,
        "machine.dtype": device.dtype,
    }


def _measure_matrix_rate(device: Device) -> float:
    command = [sys.executable, "-m", "benchmarks.peers.matrix_rate", device.backend, device.name, device.dtype]
    return float(subprocess.check_output(command))


def _installed_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        for distribution in metadata.distributions(name=package):
            versions[distribution.name] = distribution.version
    return versions


def _trainer_groups(arguments: argparse.Namespace, device: Device, workload: str) -> list[list[str]]:
    """Returns the groups to run in each round. The trainers of a group take turns step by step."""
    trainers = available_trainers(device, workload)
    if arguments.only:
        trainers = [trainer for trainer in trainers if trainer in arguments.only]
    if arguments.alternate:
        return [trainers]
    return [[trainer] for trainer in trainers]


def measure(arguments: argparse.Namespace, device: Device) -> SpeedResults:
    """Runs every round of every workload. It rewrites the results file after each, so an interruption loses little."""
    common_settings = _common_settings(arguments, device)
    full_rows_per_step = 2 if device.kind == "cuda" else 1
    matrix_rate = _measure_matrix_rate(device)
    results = SpeedResults(
        command=" ".join(sys.argv[1:]),
        device=f"{device.backend} on {device.description}, {device.dtype}",
        system=f"{platform.platform()}, {os.cpu_count()} cores",
        versions=_installed_versions(),
        matrix_rate=matrix_rate,
        workloads={},
    )

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.at_once) as pool:
        jobs = {}
        futures = []
        for workload in arguments.workloads:
            folder = Path(scratch) / workload
            jobs[workload] = write_job(workload, arguments.data, folder, common_settings, full_rows_per_step)
            job_path = folder / "job.json"
            job_path.write_text(json.dumps(jobs[workload]))
            for trainers in _trainer_groups(arguments, device, workload) * arguments.rounds:
                future = pool.submit(turns.run, trainers, job_path, arguments.lean)
                futures.append((workload, future))

        runs: dict[tuple[str, str], list[TrainerResult]] = defaultdict(list)
        for workload, future in futures:
            for trainer, run in future.result().items():
                runs[workload, trainer].append(run)
                summaries = results["workloads"].setdefault(workload, {})
                summaries[trainer] = summarize(runs[workload, trainer], jobs[workload], arguments.warmup, matrix_rate)
            arguments.out.write_text(json.dumps(results, indent=1))
    return results


def _check_losses_agree(results: SpeedResults, device: Device, quantize: str) -> None:
    tolerance = _ROUNDED_LOSS_TOLERANCE
    if device.dtype == "float32" and quantize == "none":
        tolerance = _FLOAT32_LOSS_TOLERANCE
    gap = speed_report.largest_loss_gap(results)
    if gap > tolerance:
        sys.exit(f"The trainers' losses differ by {gap:.2%}, so they did not do the same work.")


def main() -> None:
    arguments = _parse_arguments()
    # The macft command sets this for itself, so every trainer gets it.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    machine, _ = source_settings(parse_overrides(arguments.settings))
    device = choose_device(machine)

    results = measure(arguments, device)
    print(speed_report.table(results))
    speed_report.write_chart([results], arguments.out.with_suffix(".png"))
    if not arguments.lean:  # Lean peers average the means of their micro-batches, which is another loss.
        _check_losses_agree(results, device, arguments.quantize)


if __name__ == "__main__":
    main()
