"""Training's progress on standard error: a bar in a terminal or a notebook, and a line now and then in a log."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from macft.files import readable
from macft.notices import SECONDS_BETWEEN_LINES, say

_BAR_WIDTH = 20


class ProgressBar:
    def __init__(self, done: int, total: int) -> None:
        self._total, self._shown_at = total, -float("inf")
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._in_notebook, self._line_is_open = Console().is_jupyter, False
        self._bar: Progress | None = None
        if sys.stderr.isatty() and not self._in_notebook:
            columns = BarColumn(_BAR_WIDTH), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2)
            self._task = self._bar.add_task("starting", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_line()
        if self._bar:
            self._bar.stop()

    def __call__(self, record: dict[str, Any]) -> None:
        step = record["step"]
        if "loss" not in record:
            self._end_line()
            scores = {key[6:]: value for key, value in record.items() if not key.endswith(("step", "seconds", "bytes"))}
            say(f"Validation at step {step}: {', '.join(f'{name} {value:.4g}' for name, value in scores.items())}")
            return
        self._recent.append(record)
        seconds = sum(entry["seconds"] for entry in self._recent)
        left = timedelta(seconds=round((self._total - step) * seconds / len(self._recent)))
        speed = sum(entry["tokens"] for entry in self._recent) / seconds
        main = "reward" if "reward" in record else "loss"
        status = (
            f"{main} {record[main]:.3f}  {speed:,.0f} tokens/s  {readable(record['peak_memory_bytes'])}  {left} left"
        )
        waited = time.monotonic() - self._shown_at
        if self._bar:
            self._bar.update(self._task, completed=step, description=status)
        elif step == self._total or waited > (1 if self._in_notebook else SECONDS_BETWEEN_LINES):
            self._shown_at = time.monotonic()
            if self._in_notebook:
                filled = "█" * (_BAR_WIDTH * step // self._total)
                print(
                    f"\r{filled:░<{_BAR_WIDTH}} {step}/{self._total}  {status}  ", end="", file=sys.stderr, flush=True
                )
                self._line_is_open = True
            else:
                say(f"Step {step}/{self._total}  {status}")

    def _end_line(self) -> None:
        if self._line_is_open:
            print(file=sys.stderr)
            self._line_is_open = False
