"""What every trainer's process shares: reading its job, and timing its steps in the same way."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.job: dict[str, Any] = json.loads(Path(sys.argv[1]).read_text())
        self.recipe: dict[str, Any] = self.job["recipe"]
        self.is_lean = "--lean" in sys.argv
        self.losses: list[float] = []
        self._ends: list[float] = []
        self._paused_seconds = 0.0

    def step_ended(self) -> None:
        ended = time.time()
        self._ends.append(ended - self._paused_seconds)
        if "--pause" in sys.argv:  # For the other trainers' turns.
            os.kill(os.getpid(), signal.SIGSTOP)
            self._paused_seconds += time.time() - ended

    def report(self, peak_bytes: int | None) -> None:
        """With no figure from an allocator, the peak is the process's resident size."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        Path(sys.argv[2]).write_text(
            json.dumps({"ends": self._ends, "losses": self.losses, "peak_bytes": peak_bytes or resident})
        )
