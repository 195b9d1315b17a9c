"""Shows training's progress on standard error: a bar in a terminal or a notebook, and occasional lines in a log."""

import math
import sys
import time
from collections import deque
from datetime import timedelta
from itertools import islice
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from macft.files import readable
from macft.json_types import JsonObject
from macft.notices import SECONDS_BETWEEN_LINES, say
from macft.runs.metrics_log import SOURCES, is_training_step

_BAR_WIDTH = 20
_MAX_SOURCES_SHOWN = 8
_STEPS_IN_SPEED_AVERAGE = 20
_SECONDS_BETWEEN_NOTEBOOK_UPDATES = 1


class ProgressBar:
    """A trainer callback that shows each step and each evaluation. Use it in a `with` block."""

    def __init__(self, completed_steps: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._recent_steps: deque[JsonObject] = deque(maxlen=_STEPS_IN_SPEED_AVERAGE)
        self._last_shown_time = -math.inf
        self._in_notebook = Console().is_jupyter
        self._notebook_line_is_open = False
        self._terminal_bar: Progress | None = None
        if sys.stderr.isatty() and not self._in_notebook:
            self._terminal_bar = Progress(
                BarColumn(_BAR_WIDTH),
                MofNCompleteColumn(),
                TextColumn("{task.description}"),
                console=Console(stderr=True),
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self._bar_id = self._terminal_bar.add_task("starting", total=total_steps, completed=completed_steps)

    def __enter__(self) -> Self:
        if self._terminal_bar:
            self._terminal_bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_notebook_line()
        if self._terminal_bar:
            self._terminal_bar.stop()

    def __call__(self, line: JsonObject) -> None:
        if is_training_step(line):
            self._show_step(line)
        else:
            self._show_evaluation(line)

    def _show_evaluation(self, line: JsonObject) -> None:
        self._end_notebook_line()
        metrics = {key: value for key, value in line.items() if not key.endswith(("step", "seconds", "bytes", SOURCES))}
        say(f"Validation at step {line['step']}: {_in_brief(metrics)}")
        by_source = line.get(SOURCES, {})
        if len(by_source) > 1:
            for source, source_metrics in islice(by_source.items(), _MAX_SOURCES_SHOWN):
                say(f"  {source}: {_in_brief(source_metrics)}")
        if len(by_source) > _MAX_SOURCES_SHOWN:
            say(f"  … and {len(by_source) - _MAX_SOURCES_SHOWN} more, in metrics.jsonl")

    def _show_step(self, line: JsonObject) -> None:
        self._recent_steps.append(line)
        step = line["step"]
        status = self._status(line)
        if self._terminal_bar:
            self._terminal_bar.update(self._bar_id, completed=step, description=status)
            return

        interval = _SECONDS_BETWEEN_NOTEBOOK_UPDATES if self._in_notebook else SECONDS_BETWEEN_LINES
        is_due = time.monotonic() - self._last_shown_time > interval
        if not is_due and step != self._total_steps:
            return
        self._last_shown_time = time.monotonic()
        if self._in_notebook:
            filled = "█" * (_BAR_WIDTH * step // self._total_steps)
            bar = filled.ljust(_BAR_WIDTH, "░")
            print(f"\r{bar} {step}/{self._total_steps}  {status}  ", end="", file=sys.stderr, flush=True)
            self._notebook_line_is_open = True
        else:
            say(f"Step {step}/{self._total_steps}  {status}")

    def _status(self, line: JsonObject) -> str:
        """Describes a step by its loss or reward, the recent speed, the peak memory, and the time left."""
        recent_seconds = sum(recent["seconds"] for recent in self._recent_steps)
        recent_tokens = sum(recent["tokens"] for recent in self._recent_steps)
        steps_left = self._total_steps - line["step"]
        seconds_left = steps_left * recent_seconds / len(self._recent_steps)
        metric = "reward" if "reward" in line else "loss"
        parts = [
            f"{metric} {line[metric]:.3f}",
            f"{recent_tokens / recent_seconds:,.0f} tokens/s",
            readable(line["peak_memory_bytes"]),
            f"{timedelta(seconds=round(seconds_left))} left",
        ]
        return "  ".join(parts)

    def _end_notebook_line(self) -> None:
        if self._notebook_line_is_open:
            print(file=sys.stderr)
            self._notebook_line_is_open = False


def _in_brief(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name.removeprefix('valid_')} {value:.4g}" for name, value in metrics.items())
