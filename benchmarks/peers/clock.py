"""What every trainer's process shares: reading its job, and timing its steps in the same way."""

import json
import resource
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

    def step_ended(self) -> None:
        self._ends.append(time.time())

    def report(self, peak_bytes: int | None) -> None:
        """With no figure from an allocator, the peak is the process's resident size."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        Path(sys.argv[2]).write_text(
            json.dumps({"ends": self._ends, "losses": self.losses, "peak_bytes": peak_bytes or resident})
        )
