"""Runs the benchmarks of docs/benchmarks.md one after another, and prints their tables under that page's headings.

python -m benchmarks DATA_FOLDER CONFIGS_FOLDER [--only HEADING ...]
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MLX = "machine.backend=mlx"
TORCH = "machine.backend=torch"


def sections(data: str, configs: str, scratch: str) -> dict[str, list[str]]:
    """Returns each heading's benchmarks, as typed after `python -m benchmarks.`. The paths are already quoted."""
    speed = f"speed {data} --out {scratch}/speed.json --rounds 1"
    memory = f"memory {data} {configs} --models {scratch}/models --at-once 2"
    return {
        "Speed": [
            f"{speed} --alternate --steps 6 {MLX} --workloads short-chats",
            f"{speed} --alternate --steps 2 {MLX} --workloads shared-prompt",
            f"{speed} --alternate --steps 1 {MLX} --workloads full-rows",
            f"{speed} --alternate --steps 6 {TORCH} --workloads short-chats classification",
            f"{speed} --alternate --steps 2 {TORCH} --workloads shared-prompt shared-passages full-rows preferences",
        ],
        "From command to exit": [f"whole_run {data} {MLX}", f"whole_run {data} --rounds 1 {TORCH}"],
        "A CPU that is not idle": [f"busy_cpu {data} {TORCH}"],
        "Generation": [
            *(f"generation {data} --singles 12 --rounds 1 {backend}" for backend in (MLX, TORCH)),
            *(f"structured_output {data} --tokens 32 {backend}" for backend in (MLX, TORCH)),
        ],
        "The server": [f"server {TORCH}"],
        "Rewards": [f"rewards {data} --steps 2"],
        "What a step asks of Metal": [f"metal {data}", "decoding_counts"],
        "What a layer of experts asks of CUDA": ["experts"],
        "Speed paths": [f"speed_paths {data} {TORCH}"],
        "Memory": [
            f"{speed} --lean --steps 0 --at-once 2 {MLX}",
            f"{speed} --lean --steps 0 --at-once 2 {TORCH} --only macft trl",
            f"{memory} {MLX}",
            f"{memory} {TORCH}",
        ],
    }


def environment(words: list[str]) -> dict[str, str]:
    """Preloads OpenBLAS for MLX on Linux, whose own BLAS is very slow. It would slow torch down."""
    variables = dict(os.environ)
    if MLX in words and sys.platform == "linux":
        variables["LD_PRELOAD"] = "libopenblas.so.0"
    if "--at-once" in words:  # Two processes with two threads each would wait for each other's threads.
        variables["OMP_NUM_THREADS"] = "1"
        variables["OPENBLAS_NUM_THREADS"] = "1"
    return variables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the public data sets that docs/benchmarks.md lists")
    parser.add_argument("configs", type=Path, help="holds a folder with a config.json for each large model")
    parser.add_argument("--only", nargs="+", metavar="HEADING")
    arguments = parser.parse_args()

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = [shlex.quote(str(path)) for path in (arguments.data, arguments.configs, scratch)]
        for heading, commands in sections(*paths).items():
            if arguments.only and heading not in arguments.only:
                continue
            print(f"## {heading}\n", flush=True)
            for command in commands:
                name, *words = shlex.split(command)
                started = time.perf_counter()
                process = subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *words], env=environment(words))
                if process.returncode:
                    failed.append(name)
                print(f"\n({name} took {time.perf_counter() - started:.0f} s)\n", flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
