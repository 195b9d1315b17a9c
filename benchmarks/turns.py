"""Runs trainers in fresh processes. Several take turns step by step, so that a machine's drift falls on all alike."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.peers import on_mkl

Found = dict[str, Any]


def run(trainers: list[str], job: Path, lean: bool) -> dict[str, Found]:
    flags, results = ["--lean"] * lean + ["--pause"] * (len(trainers) > 1), {}
    with ExitStack() as stack:
        waiting = deque((name, stack.enter_context(closing(_steps(name, job, flags)))) for name in trainers)
        while waiting:
            name, steps = waiting.popleft()
            if found := next(steps):
                results[name] = found
            else:
                waiting.append((name, steps))
    return results


def command(trainer: str) -> list[str]:
    name = trainer.removesuffix("_on_mkl")
    return [sys.executable, "-m", *[on_mkl.__name__] * (name != trainer), f"benchmarks.peers.run_{name}"]


def _steps(trainer: str, job: Path, flags: list[str]) -> Generator[Found | None]:
    """None each time that it pauses, and then its result."""
    result, log, started = job.with_name(f"{trainer}.json"), job.with_name(f"{trainer}.log"), time.time()
    with log.open("w") as errors:
        process = subprocess.Popen([*command(trainer), job, result, *flags], stdout=subprocess.DEVNULL, stderr=errors)
    try:
        while os.WIFSTOPPED(status := os.waitpid(process.pid, os.WUNTRACED)[1]):
            yield None
            process.send_signal(signal.SIGCONT)
        process.returncode = os.waitstatus_to_exitcode(status)
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        print(f"{trainer} failed on {job.parent.name}:\n{log.read_text()[-3000:]}", file=sys.stderr)
        yield {"error": (log.read_text().strip().splitlines() or [f"exit status {process.returncode}"])[-1][:200]}
    else:
        yield json.loads(result.read_text()) | {"started": started}
