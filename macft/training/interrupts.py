"""Turns Ctrl-C and SIGTERM into a request to stop, which the trainer honours where it can save a checkpoint."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

from macft.backends.choice import launcher_backend
from macft.backends.process_group import LostRank

_SignalHandler = Callable[[int, FrameType | None], object] | int | None


class Interrupted(KeyboardInterrupt):
    """The user has stopped the run. It is never raised in the middle of an update to the weights."""


class Interrupts:
    """Handles SIGINT and SIGTERM within a `with` block. A second Ctrl-C stops the process at once."""

    def __init__(self) -> None:
        self.is_requested = False
        """Whether this process has received a signal."""
        self.all_ranks_should_stop = False
        """Whether any rank had received one by the last step. All ranks have the same value."""
        self._previous_handlers: dict[signal.Signals, _SignalHandler] = {}

    def __enter__(self) -> Self:
        # Only the main thread may set a handler.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # The launcher is about to end every rank, and this one has yet to say why.
        if error_type is LostRank:
            return
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        # The engine goes on checking, and must not stop what follows the block for a signal that came too late.
        self.is_requested = False

    def raise_if_requested(self) -> None:
        if self.is_requested:
            raise Interrupted

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = self.is_requested and number == signal.SIGINT
        # A launcher passes a signal on to ranks that may already have had it from the terminal.
        if is_second_ctrl_c and not launcher_backend():
            raise KeyboardInterrupt
        self.is_requested = True
