"""Trains SmolVLM on questions about 24 pictures for three epochs, beside TRL on torch and mlx-vlm on MLX.

python -m benchmarks.image_speed DATA_FOLDER [--backends torch mlx] [--peer-steps 2] [--runs FOLDER]

Each trainer has a fresh process with one thread, and is timed by its CPU time, from its start to the end of its last
step. macft starts with an empty cache, so it encodes every image. A peer does the same work in every step, so it runs
only the first few, and the rest are taken to be as fast as the fastest of those.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import nlvr, turns
from benchmarks.markdown import table_header, table_row
from benchmarks.peers.job import ImageRow, Job, Step, TrainerResult
from benchmarks.text_jobs import work_folder
from benchmarks.workloads import write_initial_adapter
from macft.recipe_files import load_recipe, plain_settings
from macft.training.setup import set_up

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = 512
"""The `data.image_size` at which SmolVLM does not split an image."""

_IMAGES = 24
_PEERS = {"torch": ("TRL", "trl", "trl_images"), "mlx": ("mlx-vlm", "mlx_vlm", "mlx_vlm")}
"""By backend: the peer's name, its package, and its trainer in `peers/`."""
_LOSS_TOLERANCE = 1e-3
_MIB = 1 << 20


def write_job(data: Path, folder: Path, backend: str, questions_per_image: int) -> Job:
    """Writes the rows and the initial adapter into `folder`, and returns the job, in macft's order of steps."""
    folder.mkdir(exist_ok=True)
    questions = nlvr.read_questions(data, _IMAGES, questions_per_image)
    rows_file = folder / "rows.jsonl"
    rows_file.write_text("".join(json.dumps(question.as_row()) + "\n" for question in questions), "utf-8")
    settings = {
        "model": MODEL,
        "output": folder / "run",
        "data": {"train": rows_file, "valid": "none", "image_size": ONE_TILE},
        "train": {"epochs": 3, "batch_size": 8, "learning_rate": 1e-4, "schedule": "constant", "warmup": 0},
        "train.max_grad_norm": 0,
        "machine": {"backend": backend, "device": "cpu", "dtype": "float32"},
    }
    recipe = load_recipe(settings)
    setup = set_up(recipe)
    if not (folder / "adapter").exists():
        write_initial_adapter(setup, folder / "adapter")

    step_numbers = list(range(1, setup.steps + 1))
    steps = []
    for number in step_numbers:
        rows = [_peer_row(questions[index]) for index in setup.order.step(number)]
        steps.append(Step(rows=list(rows), tokens=0, operations=0))
    return Job(
        mlx_names={module: setup.model.spec.mlx_layout.mlx_module(module) for module in setup.initial_adapter.scales},
        mlx_rope={},
        mixes_rows=False,
        recipe=plain_settings(recipe),
        model=str(setup.model.weights().folder),
        adapter=str(folder / "adapter"),
        task=setup.dataset.task.name,
        label_count=0,
        step_numbers=step_numbers,
        steps=steps,
    )


def _peer_row(question: nlvr.Question) -> ImageRow:
    """Spells a question in SmolVLM's chat format. The peers get no tokens from macft, so equal losses test those."""
    return ImageRow(
        tokens=[],
        trained=[],
        label=None,
        image=str(question.image),
        prompt=f"<|im_start|>User:<image>{question.text}<end_of_utterance>\nAssistant:",
        completion=f" {question.answer}<end_of_utterance>",
    )


def train(trainer: str, job: Job, folder: Path) -> TrainerResult:
    """Runs one trainer, unless an earlier call has left its result in `folder`."""
    result_file = folder / f"{trainer}.json"
    if not result_file.exists():
        job_file = folder / f"{trainer}-job.json"
        job_file.write_text(json.dumps(job))
        variables = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        if job["recipe"]["machine.backend"] == "mlx" and sys.platform == "linux":
            variables["LD_PRELOAD"] = "libopenblas.so.0"
        command = [*turns.command(trainer), job_file, result_file, "--cpu-time"]
        with tempfile.TemporaryDirectory() as cache:
            subprocess.run(command, env=variables | {"MACFT_CACHE": cache}, stdout=subprocess.DEVNULL, check=True)
    result: TrainerResult = json.loads(result_file.read_text())
    return result


def total_seconds(result: TrainerResult, steps: int) -> float:
    """Returns the time of all the steps, with any that were not run as fast as the fastest that was."""
    ends = result["ends"]
    return ends[-1] + (steps - len(ends)) * float(np.diff(ends).min())


def compare(job: Job, folder: Path, peer_steps: int) -> tuple[list[str], float]:
    """Returns the table's cells for one job, and the largest relative difference between the trainers' losses."""
    _, _, peer = _PEERS[job["recipe"]["machine.backend"]]
    steps = len(job["steps"])
    sampled_job = job.copy()
    sampled_job["steps"] = job["steps"][:peer_steps]
    theirs = train(peer, sampled_job, folder)
    ours = train("macft", job, folder)

    our_losses = np.array(ours["losses"][: len(theirs["losses"])])
    gap = float(np.abs(our_losses / theirs["losses"] - 1).max())
    our_seconds = total_seconds(ours, steps)
    their_seconds = total_seconds(theirs, steps)
    cells = [
        f"{our_seconds:.0f}",
        f"{their_seconds:.0f}",
        f"{their_seconds / our_seconds:.1f}",
        f"{ours['peak_bytes'] // _MIB:,}",
        f"{theirs['peak_bytes'] // _MIB:,}",
        f"{ours['losses'][0]:.5f}, {theirs['losses'][0]:.5f}",
        f"{gap:.0e}",
    ]
    return cells, gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the public data sets that docs/benchmarks.md lists")
    parser.add_argument("--backends", nargs="+", choices=_PEERS, default=list(_PEERS))
    parser.add_argument("--questions", nargs="+", type=int, choices=range(1, 5), default=[1, 4], help="for each image")
    parser.add_argument("--peer-steps", type=int, default=2, help="at least 2")
    parser.add_argument("--runs", type=Path, help="where to keep each result, which a later call then takes as it is")
    arguments = parser.parse_args()

    times = ("macft, CPU s", "Peer, CPU s", "Speed-up")
    print(table_header("Peer", "Questions", *times, "macft, MiB", "Peer, MiB", "First losses", "Largest loss gap"))
    gaps = []
    with work_folder(arguments.runs) as scratch:
        for backend in arguments.backends:
            name, package, _ = _PEERS[backend]
            if not find_spec(package):
                print(table_row(name, "not installed"))
                continue
            for count in arguments.questions:
                folder = scratch / f"{backend}-{count}"
                cells, gap = compare(write_job(arguments.data, folder, backend, count), folder, arguments.peer_steps)
                print(table_row(name, count, *cells), flush=True)
                gaps.append(gap)
    if any(gap > _LOSS_TOLERANCE for gap in gaps):
        sys.exit("The trainers' losses differ, so they did not do the same work.")


if __name__ == "__main__":
    main()
