"""Tells the user what they should know. Messages go to the `macft` logger, and so to standard error by default."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 30
_MAX_FILES_NAMED = 20
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _StderrHandler(logging.Handler):
    """Prints to `sys.stderr`, which it looks up each time, since progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("macft")
logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def say(message: str) -> None:
    """Reports progress."""
    logger.info(printable(message))


def notice(message: str) -> None:
    """Reports something that macft decided, changed or left out."""
    logger.warning(printable(message))


def report_of_file(level: int, name: str, message: str, summary: str) -> None:
    """Reports on one file. Within `summed_up`, files with the same `summary` get that, with their names for its {}."""
    logger.log(level, printable(message), extra={"file_name": name, "summary": summary})


def file_names(names: Iterable[str]) -> str:
    """Joins files' names for a message. It cuts none short, since the end of a path says the most."""
    all_names = list(names)
    shown = ", ".join(all_names[:_MAX_FILES_NAMED])
    if len(all_names) > _MAX_FILES_NAMED:
        return f"{shown} and {len(all_names) - _MAX_FILES_NAMED:,} more"
    return shown


def tracked(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    """Yields the items and show progress: as a bar in a terminal, and as a line now and then in a log."""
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
    """Escapes the control characters in a text, so that a user's data cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def said_once() -> Iterator[None]:
    """Drops any message that has already been shown within the block."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.msg in seen:
            return False
        seen.add(record.msg)
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@contextmanager
def summed_up() -> Iterator[None]:
    """Holds back the block's reports on single files, and gives one message for all those that say the same."""
    records_by_summary: dict[str, dict[str, logging.LogRecord]] = {}

    def hold_back(record: logging.LogRecord) -> bool:
        details = vars(record)
        if "summary" not in details:
            return True
        records_by_summary.setdefault(details["summary"], {})[details["file_name"]] = record
        return False

    logger.addFilter(hold_back)
    try:
        yield
    finally:
        logger.removeFilter(hold_back)
        for summary, records in records_by_summary.items():
            first = next(iter(records.values()))
            if len(records) == 1:
                logger.handle(first)
            else:
                logger.log(first.levelno, printable(summary.format(file_names(records))))


@contextmanager
def quiet(enabled: bool) -> Iterator[None]:
    """Drops all messages within the block, if `enabled`."""
    was_disabled = logger.disabled
    logger.disabled = was_disabled or enabled
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def messages_only_on_success() -> Iterator[None]:
    """Holds back the block's messages to the user, and shows each of them once if it ends without an error."""
    records_by_text: dict[str, logging.LogRecord] = {}

    def hold_back(record: logging.LogRecord) -> bool:
        records_by_text.setdefault(record.getMessage(), record)
        return False

    logger.addFilter(hold_back)
    try:
        yield
    finally:
        logger.removeFilter(hold_back)
    for record in records_by_text.values():
        logger.handle(record)
