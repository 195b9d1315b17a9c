"""What every trainer's process shares: reading its job, and timing its steps in the same way.

A trainer's arguments are JOB.json RESULT.json [--lean] [--pause] [--cpu-time].
"""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

from benchmarks.peers.job import Job, TrainerResult


def peak_resident_bytes(usage: resource.struct_rusage) -> int:
    """Returns a process's peak resident size, which macOS counts in bytes and Linux in KiB."""
    if sys.platform == "darwin":
        return usage.ru_maxrss
    return usage.ru_maxrss * 1024


class Clock:
    """Holds the job that the command line names, and records each step's end and loss."""

    def __init__(self) -> None:
        self.job: Job = json.loads(Path(sys.argv[1]).read_text())
        self.recipe = self.job["recipe"]
        self.is_lean = "--lean" in sys.argv
        """Whether the trainer should use its settings for the least memory."""
        self.losses: list[float] = []
        self._ends: list[float] = []
        self._paused_seconds = 0.0

    def step_ended(self) -> None:
        """Records the time. With --pause, the process then stops until the other trainers have had their turns."""
        if "--cpu-time" in sys.argv:
            self._ends.append(time.process_time())
            return
        ended = time.time()
        self._ends.append(ended - self._paused_seconds)
        if "--pause" in sys.argv:
            os.kill(os.getpid(), signal.SIGSTOP)
            self._paused_seconds += time.time() - ended

    def report(self, peak_bytes: int | None) -> None:
        """Writes the result file. With no figure from an allocator, the peak is the process's resident size."""
        if not peak_bytes:
            peak_bytes = peak_resident_bytes(resource.getrusage(resource.RUSAGE_SELF))
        result = TrainerResult(ends=self._ends, losses=self.losses, peak_bytes=peak_bytes)
        Path(sys.argv[2]).write_text(json.dumps(result))
