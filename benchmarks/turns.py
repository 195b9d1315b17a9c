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

from benchmarks.peers import on_mkl
from benchmarks.peers.job import TrainerResult

_LOG_CHARACTERS_PRINTED = 3000
_ERROR_CHARACTERS_IN_TABLE = 200

Turns = Generator[TrainerResult | None]
"""Each `next` lets a trainer take one step. It gives None while the trainer is paused, and its result at the end."""


def run(trainers: list[str], job: Path, lean: bool) -> dict[str, TrainerResult]:
    """Trains the job in a JSON file with each trainer, and returns their results in the order in which they ended."""
    flags = []
    if lean:
        flags.append("--lean")
    if len(trainers) > 1:
        flags.append("--pause")

    results = {}
    with ExitStack() as stack:
        waiting: deque[tuple[str, Turns]] = deque()
        for trainer in trainers:
            turns = stack.enter_context(closing(_take_turns(trainer, job, flags)))
            waiting.append((trainer, turns))
        while waiting:
            trainer, turns = waiting.popleft()
            result = next(turns)
            if result is None:
                waiting.append((trainer, turns))
            else:
                results[trainer] = result
    return results


def command(trainer: str) -> list[str]:
    """Returns the command that starts a trainer, without its arguments."""
    module = f"benchmarks.peers.run_{trainer.removesuffix('_on_mkl')}"
    if trainer.endswith("_on_mkl"):
        return [sys.executable, "-m", on_mkl.__name__, module]
    return [sys.executable, "-m", module]


def _take_turns(trainer: str, job: Path, flags: list[str]) -> Turns:
    """Starts a trainer's process at the first `next`, and resumes it at each later one."""
    result_path = job.with_name(f"{trainer}.json")
    log_path = job.with_name(f"{trainer}.log")
    arguments = [*command(trainer), str(job), str(result_path), *flags]
    started = time.time()
    with log_path.open("w") as log_file:
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=log_file)
    try:
        while True:
            _, status = os.waitpid(process.pid, os.WUNTRACED)
            if not os.WIFSTOPPED(status):
                break
            yield None
            process.send_signal(signal.SIGCONT)
        process.returncode = os.waitstatus_to_exitcode(status)
    finally:
        process.kill()
        process.wait()

    if process.returncode:
        log = log_path.read_text()
        print(f"{trainer} failed on {job.parent.name}:\n{log[-_LOG_CHARACTERS_PRINTED:]}", file=sys.stderr)
        yield TrainerResult(error=_failure_cause(log, process.returncode))
    else:
        result: TrainerResult = json.loads(result_path.read_text())
        result["started"] = started
        yield result


def _failure_cause(log: str, exit_status: int) -> str:
    if exit_status == -signal.SIGKILL:  # It had no time to write why.
        return "killed, most likely for lack of memory"
    lines = log.strip().splitlines()
    if not lines:
        return f"exit status {exit_status}"
    return lines[-1][:_ERROR_CHARACTERS_IN_TABLE]
