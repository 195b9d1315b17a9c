"""Makes Ctrl-C and SIGTERM end a command in the same way: half-written files are removed, and no traceback is shown."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_INTERRUPTED_STATUS = 130  # What shells report for SIGINT.
_RETRY_SECONDS = 0.01


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Within the block, either signal raises KeyboardInterrupt, which ends the process after the cleanup has run."""
    received_signals: list[int] = []
    previous_hook = sys.unraisablehook

    def raise_interrupt(number: int, _: object) -> None:
        received_signals.append(number)
        raise KeyboardInterrupt

    def retry_dropped_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that is raised in a destructor or a callback.
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main, args=received_signals[-1:]).start()
        else:
            previous_hook(unraisable)

    previous_handlers = {}
    # Only the main thread may set a handler. A signal that the parent process has disabled stays so.
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                previous_handlers[number] = signal.signal(number, raise_interrupt)
    sys.unraisablehook = retry_dropped_interrupt
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        # A library that is interrupted while it loads may report that as an error of its own.
        if not received_signals and not isinstance(error, KeyboardInterrupt):
            raise
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(_INTERRUPTED_STATUS) from None
    finally:
        sys.unraisablehook = previous_hook
        for number, handler in previous_handlers.items():
            if signal.getsignal(number) is raise_interrupt:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
