"""Things that the user should know. They go to the `macft` logger, and so to standard error by default."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
    logger.info(message)


def notice(message: str) -> None:
    """Reports something that macft decided, changed or left out."""
    logger.warning(message)


@contextmanager
def quiet(wanted: bool) -> Iterator[None]:
    before, logger.disabled = logger.disabled, logger.disabled or wanted
    try:
        yield
    finally:
        logger.disabled = before
