"""Things that the user should know. They go to the `macft` logger, and so to standard error by default."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 30
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _StandardError(logging.Handler):
    # Looks the stream up each time: progress bars and notebooks replace it.
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("macft")
logger.addHandler(_StandardError())
logger.setLevel(logging.INFO)
logger.propagate = False


def say(message: str) -> None:
    """Reports progress."""
    logger.info(printable(message))


def notice(message: str) -> None:
    """Reports something that macft decided, changed or left out."""
    logger.warning(printable(message))


def tracked(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    """Shows how many have come: as a bar in a terminal, and as a line now and then in a log."""
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            yield from bar.track(items, total, description=title)
        return
    shown_at = time.monotonic()
    for number, item in enumerate(items, 1):
        if number == total or time.monotonic() - shown_at > SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            say(f"{title}: {number:,}/{total:,}")
        yield item


def printable(text: str) -> str:
    """Users' text must not drive the terminal, so its control characters are spelled out."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


@contextmanager
def said_once() -> Iterator[None]:
    """Within the block, a message is not repeated."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(seen)
        seen.add(record.msg)
        return len(seen) > before

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@contextmanager
def quiet(wanted: bool) -> Iterator[None]:
    before, logger.disabled = logger.disabled, logger.disabled or wanted
    try:
        yield
    finally:
        logger.disabled = before
