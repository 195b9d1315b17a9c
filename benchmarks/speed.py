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
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import speed_report, turns
from benchmarks.peers import on_mkl
from benchmarks.workloads import WORKLOADS, write_job
from macft.backends.choice import choose_device
from macft.backends.devices import Device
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


def trainers(device: Device, workload: str) -> list[str]:
    """mlx-lm has no classifier and no DPO."""
    if device.backend == "mlx":
        return ["macft"] if workload in ("classification", "preferences") else ["macft", "mlx_lm"]
    peers = ["trl", "unsloth"] if device.kind == "cuda" else ["trl"]
    return ["macft", *["macft_on_mkl"] * on_mkl.differs_from_peers(device), *filter(find_spec, peers)]


def summary(runs: list[dict[str, Any]], job: dict[str, Any], warmup: int, matrix_rate: float) -> dict[str, Any]:
    if failed := [run for run in runs if "error" in run]:
        return failed[0]
    found = {"peak_bytes": max(run["peak_bytes"] for run in runs), "losses": runs[0]["losses"]}
    found["seconds_to_first_step"] = float(np.median([run["ends"][0] - run["started"] for run in runs]))
    seconds = np.array([np.diff(run["ends"])[warmup - 1 :] for run in runs])
    if seconds.size:
        tokens, operations = (
            np.array([step[key] for step in job["steps"][warmup:]]) for key in ("tokens", "operations")
        )
        low, median, high = np.percentile(tokens / seconds, [25, 50, 75])
        found |= {"tokens_per_second": median, "quartiles": [low, high], "timed_steps": seconds.size}
        found["mean_tokens_per_second"] = tokens.sum() * len(runs) / seconds.sum()
        found["share_of_matrix_rate"] = float(np.median(operations / seconds)) / matrix_rate
    return found


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds alpaca_style, openai_tool_calls, movie_sentiment and banking77")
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
    parser.add_argument("--warmup", type=int, default=1, help="steps before those, at least 1")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--alternate", action="store_true", help="take turns step by step; needs memory for all")
    parser.add_argument("--lean", action="store_true", help="each trainer's settings for the least memory")
    parser.add_argument(
        "--at-once", type=int, default=1, help="processes at a time; above 1, only memory is meaningful"
    )
    parser.add_argument("--out", type=Path, default=Path("speed.json"), help="the chart goes beside it")
    return parser.parse_intermixed_args()


def main() -> None:
    given = arguments()
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # As the macft command sets it, for all.
    device = choose_device(source_settings(parse_overrides(given.settings))[0])
    common = {"model": given.model, "quantize": given.quantize, "train.steps": given.warmup + given.steps}
    common |= parse_overrides(given.settings) | {
        "machine.backend": device.backend,
        "machine.device": device.name,
        "machine.dtype": device.dtype,
    }
    rate = float(
        subprocess.check_output(
            [sys.executable, "-m", "benchmarks.peers.matrix_rate", device.backend, device.name, device.dtype]
        )
    )
    results: dict[str, Any] = {
        "command": " ".join(sys.argv[1:]),
        "device": f"{device.backend} on {device.description}, {device.dtype}",
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "versions": {found.name: found.version for name in PACKAGES for found in metadata.distributions(name=name)},
        "matrix_rate": rate,
        "workloads": {},
    }
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(given.at_once) as pool:
        jobs, started = {}, []
        for name in given.workloads:
            jobs[name] = write_job(name, given.data, Path(scratch) / name, common, 2 if device.kind == "cuda" else 1)
            (path := Path(scratch) / name / "job.json").write_text(json.dumps(jobs[name]))
            chosen = [trainer for trainer in trainers(device, name) if trainer in (given.only or [trainer])]
            together = [chosen] if given.alternate else [[trainer] for trainer in chosen]
            started += [(name, pool.submit(turns.run, own, path, given.lean)) for own in together * given.rounds]
        runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for name, future in started:
            for trainer, found in future.result().items():
                runs.setdefault((name, trainer), []).append(found)
                results["workloads"].setdefault(name, {})[trainer] = summary(
                    runs[name, trainer], jobs[name], given.warmup, rate
                )
            given.out.write_text(json.dumps(results, indent=1))
    print(speed_report.table(results))
    speed_report.chart([results], given.out.with_suffix(".png"))
    # Lean peers average means over micro-batches, and bitsandbytes' 4 bits are another model than MLX's.
    if not given.lean and (worst := speed_report.loss_gap(results)) > (
        0.001 if (device.dtype, given.quantize) == ("float32", "none") else 0.05
    ):
        sys.exit(f"The trainers' losses differ by {worst:.2%}, so they did not do the same work.")


if __name__ == "__main__":
    main()
