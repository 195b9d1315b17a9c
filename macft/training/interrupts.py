"""Ctrl-C and SIGTERM ask the loop to stop where it can save."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from macft.backends.choice import launcher_backend
from macft.backends.rank_watch import LostRank


class Interrupted(KeyboardInterrupt):
    """Raised only at a point where the adapter and the optimizer are whole."""


class Interrupts:
    def __init__(self) -> None:
        self.is_requested = False
        self.is_agreed = False
        """Whether every rank knows of the request."""
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._request) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is LostRank:  # The launcher is about to end every rank, and this one has yet to say why.
            return
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def check(self) -> None:
        if self.is_requested:
            raise Interrupted

    def _request(self, number: int, frame: FrameType | None) -> None:
        # A launcher passes a signal on to ranks that may already have had it from the terminal.
        if self.is_requested and number == signal.SIGINT and not launcher_backend():
            raise KeyboardInterrupt
        self.is_requested = True
