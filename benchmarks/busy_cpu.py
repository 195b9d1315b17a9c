"""Times training on a CPU that other programs use too, beside its speed alone.

python -m benchmarks.busy_cpu DATA_FOLDER [machine.backend=mlx ...]

One run repeats one step of short chats, while the other programs come and go.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.alpaca import alpaca_prompt, read_alpaca
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER
from macft.backends import cores
from macft.recipe_files import load_recipe
from macft.training.startup import start_run
from macft.training.trainer import Trainer
from macft.training.training_run import TrainingRun

_CHATS = 4
_NICENESS = 10
# It ends with its input, so it cannot outlive a benchmark that is killed.
_BUSY_PROGRAM = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
print(flush=True)
while True:
    pass
"""
# macft leaves the threads' waiting to a user who sets this. The runtime has read its settings before, and spins.
_SPINNING = {"GOMP_SPINCOUNT": "300000"}
_SECONDS_FOR_THREADS_TO_SPIN_AGAIN = 0.5


@dataclass
class Timing:
    """The sums over some steps."""

    tokens: int = 0
    seconds: float = 0
    cpu_seconds: float = 0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    def add_steps(self, trainer: Trainer, seconds: float) -> None:
        """Takes steps until this much time has passed."""
        started = time.perf_counter()
        cpu_started = time.process_time()
        while time.perf_counter() - started < seconds:
            self.tokens += trainer.train_step()["tokens"]
        self.seconds += time.perf_counter() - started
        self.cpu_seconds += time.process_time() - cpu_started


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    """Within the block, this many programs each use all the CPU time that they get."""
    with ExitStack() as stack:
        for _ in range(count):
            program = subprocess.Popen(
                [sys.executable, "-c", _BUSY_PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(program)
            assert program.stdout
            program.stdout.readline()
        yield


def lower_priority() -> None:
    """Does what `nice` does for a whole command. It cannot be undone."""
    process = psutil.Process()
    if sys.platform == "win32":
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    elif sys.platform == "linux":  # Each thread has a priority of its own.
        for thread in process.threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, _NICENESS)
    else:
        process.nice(_NICENESS)


def time_steps(trainer: Trainer, seconds: float, *, also_spinning: bool, rounds: int = 1) -> dict[str, Timing]:
    """Times macft as it is and, in turns with that, with torch's threads always spinning."""
    timings = {"macft's": Timing()}
    if also_spinning and trainer.engine.device.backend == "torch":
        timings["always spinning"] = Timing()
    for _ in range(rounds):
        timings["macft's"].add_steps(trainer, seconds / rounds)
        if "always spinning" in timings:
            time.sleep(_SECONDS_FOR_THREADS_TO_SPIN_AGAIN)
            with mock.patch.dict(os.environ, _SPINNING):
                timings["always spinning"].add_steps(trainer, seconds / rounds)
    return timings


def print_rows(load: str, timings: dict[str, Timing], alone: Timing) -> None:
    for waiting, timing in timings.items():
        speed = timing.tokens_per_second
        share = speed / alone.tokens_per_second
        cpu_milliseconds = 1000 * timing.cpu_seconds / timing.tokens
        print(table_row(load, waiting, f"{speed:.0f}", f"{share:.0%}", f"{cpu_milliseconds:.1f}"), flush=True)


def compare(trainer: Trainer, seconds: float, spins_at_low_priority: bool) -> None:
    """Prints the table, each row as soon as it is measured."""
    num_cpus = len(cores.allowed_cpus())
    trainer.train_step()  # The first step also warms the caches.
    print(table_header("Beside", "Waiting", "Tokens/s", "Share of macft's speed alone", "CPU ms for a token"))

    timings = time_steps(trainer, seconds, also_spinning=True, rounds=3)
    alone = timings["macft's"]
    print_rows("Nothing", timings, alone)

    half = max(1, num_cpus // 2)
    with busy_programs(half):
        timings = time_steps(trainer, seconds, also_spinning=True)
    print_rows(f"Programs on {half} of {num_cpus} cores", timings, alone)

    several = num_cpus + 1
    with busy_programs(several):
        lower_priority()
        timings = time_steps(trainer, seconds, also_spinning=spins_at_low_priority)
    print_rows(f"{several} programs, with macft at `nice {_NICENESS}`", timings, alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--seconds", type=float, default=6, help="the least time for each row of the table")
    parser.add_argument("--spin-at-low-priority", action="store_true", help="time that too, which takes minutes")
    arguments = parser.parse_intermixed_args()

    chats = []
    for row in read_alpaca(arguments.data)[:_CHATS]:
        messages = [{"role": "user", "content": alpaca_prompt(row)}, {"role": "assistant", "content": row["output"]}]
        chats.append({"messages": messages})
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "model": arguments.model,
            "output": str(Path(scratch, "run")),
            "quantize": "none",
            "data": {"train": chats, "valid": "none"},
            "train": {"steps": 1, "warmup": 0, "schedule": "constant", "batch_size": _CHATS},
            "machine": {"device": "cpu"},
        }
        with start_run(load_recipe(settings, arguments.settings), overwrite=False) as run:
            assert isinstance(run, TrainingRun)
            compare(Trainer(run, []), arguments.seconds, arguments.spin_at_low_priority)


if __name__ == "__main__":
    main()
