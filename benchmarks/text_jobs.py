"""What the benchmarks of regression, tagging, embedding and reranking share.

Each trainer runs in a fresh process on one thread. It is timed by that process's CPU time, from reading the rows to
the saved result, with validation and without imports. macft and its peer get the same base, rows, epochs, batch size,
learning rate, schedule and LoRA shape.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import macft
from benchmarks.markdown import table_header, table_row
from macft.json_types import JsonObject
from macft.recipe import Recipe, Settings
from macft.recipe_files import load_recipe

if TYPE_CHECKING:
    from peft import LoraConfig

Returned = TypeVar("Returned")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_SLOW_IMPORTS = ("torch", "transformers.modeling_utils", "scipy.stats", "sklearn.metrics")
_MIB = 1 << 20
_MEMORY_STEPS = 2


@dataclass(frozen=True)
class Trial:
    """One model's results on the test rows."""

    name: str
    metrics: dict[str, float]
    interval: list[float] | None = None
    """The 95% confidence interval of the main metric."""
    seconds: float | None = None
    """The CPU time of its training."""


@dataclass(frozen=True)
class MacftRun:
    """A finished run, and the model that it began as."""

    start: Trial
    tuned: Trial
    recipe: Recipe
    """With a value in the place of each `auto`, which is what a peer is given."""
    result: JsonObject
    """What `macft.train` returned."""


class Stopwatch:
    """Counts the CPU time of this process."""

    def __init__(self) -> None:
        for name in _SLOW_IMPORTS:
            import_module(name)
        self._started = time.process_time()

    @property
    def seconds(self) -> float:
        return time.process_time() - self._started


def parse_arguments(description: str | None, parts: Sequence[str] = ("macft", "peer", "memory")) -> argparse.Namespace:
    """Reads `DATA_FOLDER [--only PART ...] [--runs FOLDER] [key=value ...]` into `data`, `only`, `runs`, `settings`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("changes", nargs="*", help="changes to the recipe, which the peer follows")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=Path, help="where to keep the data and the runs; by default they are deleted")
    arguments = parser.parse_intermixed_args()
    arguments.settings = dict(change.split("=", 1) for change in arguments.changes)
    return arguments


@contextmanager
def work_folder(path: Path | None) -> Iterator[Path]:
    """Yields this folder, or else a temporary one."""
    if path:
        path.mkdir(parents=True, exist_ok=True)
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def in_fresh_process(function: Callable[..., Returned], *arguments: object) -> Returned:
    """Calls a module's top-level function in a new process that has one thread."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_macft(settings: Settings, test: Path, metric_names: Sequence[str]) -> MacftRun:
    """Trains a recipe, and scores `test` with the result and with the model that it began as."""
    stopwatch = Stopwatch()
    result = macft.train(settings, overwrite=True)
    seconds = stopwatch.seconds
    recipe = stored_recipe(Path(result.output))
    with macft.load(result, machine={"backend": recipe.machine.backend}) as model:
        start = model.evaluate(test, tuned=False)
        tuned = model.evaluate(test)
    return MacftRun(
        start=Trial("Before training", {name: start[name] for name in metric_names}, start["interval"]),
        tuned=Trial("macft", {name: tuned[name] for name in metric_names}, tuned["interval"], seconds),
        recipe=recipe,
        result=dict(result),
    )


def compare_with_peer(
    title: str,
    parts: Sequence[str],
    settings: Settings,
    test: Path,
    metric_names: Sequence[str],
    run_peer: Callable[[], Trial],
) -> None:
    """Trains with macft and then with its peer, if `parts` names them, and prints their results on `test`."""
    trials = []
    if "macft" in parts:
        run = in_fresh_process(run_macft, settings, test, metric_names)
        trials += [run.start, run.tuned]
    if "peer" in parts:
        trials.append(in_fresh_process(run_peer))
    if trials:
        print_trials(title, trials)


def stored_recipe(run: Path) -> Recipe:
    """Returns the recipe of a finished run, in which each `auto` has its value."""
    return load_recipe(run / "recipe.yaml")


def lora_config(recipe: Recipe, task_type: str, modules_to_save: list[str] | None = None) -> "LoraConfig":
    """Returns PEFT's settings for the recipe's adapter on all the linear layers of a BERT's blocks."""
    from peft import LoraConfig

    return LoraConfig(
        task_type=task_type,
        r=recipe.lora.rank,
        lora_alpha=int(recipe.lora.alpha),
        lora_dropout=recipe.lora.dropout,
        target_modules=r".*\.?layer\.\d+\..*(query|key|value|dense|_lin|lin1|lin2)",
        modules_to_save=modules_to_save,
    )


def training_arguments(recipe: Recipe, folder: Path) -> JsonObject:
    """Returns the recipe's settings for `TrainingArguments` or a subclass. It validates and saves once an epoch."""
    settings = recipe.train
    return {
        "output_dir": str(folder),
        "num_train_epochs": settings.epochs,
        "per_device_train_batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": settings.schedule,
        "warmup_steps": settings.warmup,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": settings.max_grad_norm,
        "optim": "adamw_torch_fused",
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "seed": recipe.seed,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }


def print_trials(title: str, trials: Sequence[Trial]) -> None:
    """Prints a row for each trial. The first metric is the main one, and times are relative to the first time."""
    names = list(trials[0].metrics)
    times = [trial.seconds for trial in trials if trial.seconds]
    print(table_header(title, *names, f"95% interval of {names[0]}", "CPU s", "Relative time"))
    for trial in trials:
        cells = [f"{trial.metrics[name]:.3f}" for name in names]
        cells.append("{:.3f} to {:.3f}".format(*trial.interval) if trial.interval else "")
        if trial.seconds:
            cells += [f"{trial.seconds:.0f}", f"{trial.seconds / times[0]:.2f}"]
        else:
            cells += ["", ""]
        print(table_row(trial.name, *cells), flush=True)


def print_memory(cases: dict[str, Settings]) -> None:
    """Prints each recipe's planned peak on MLX beside the peak of a run's first steps, with its validation."""
    print(table_header("On MLX", "Planned, MiB", "Measured, MiB", "Ratio"))
    for name, settings in cases.items():
        planned, measured = in_fresh_process(_planned_and_measured, settings)
        print(table_row(name, planned // _MIB, measured // _MIB, f"{planned / measured:.2f}"), flush=True)


def _planned_and_measured(settings: Settings) -> tuple[int, int]:
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        recipe = {"train.steps": _MEMORY_STEPS} | settings | {"machine.backend": "mlx", "output": folder}
        planned = macft.plan(recipe).peak_bytes
        macft.train(recipe, callback=lambda metrics: peaks.append(metrics.get("peak_memory_bytes", 0)))
    return planned, max(peaks)
