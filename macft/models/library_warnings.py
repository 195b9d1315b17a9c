"""Passing on transformers' warnings about a model's files as notices, since they may bear on the result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from macft.notices import notice

_IGNORED_WARNINGS = (
    "fix_mistral_regex",  # macft sees to that itself.
    "is ByteLevel; loading",  # transformers goes on to load such a tokenizer rightly.
)
_MAX_WARNING_LENGTH = 400
_already_said: set[str] = set()


class _NoticeHandler(logging.Handler):
    """Turns each new warning about `subject` into a notice of one line."""

    def __init__(self, subject: str) -> None:
        super().__init__()
        self._subject = subject

    def emit(self, record: logging.LogRecord) -> None:
        warning = " ".join(record.getMessage().split())
        if any(text in warning for text in _IGNORED_WARNINGS):
            return
        message = f"transformers warns of {self._subject}: {warning[:_MAX_WARNING_LENGTH]}"
        if message not in _already_said:
            _already_said.add(message)
            notice(message)


@contextmanager
def relayed_warnings(subject: str) -> Iterator[None]:
    """Relays transformers' warnings whatever its verbosity is. The command line sets that low, to keep chatter out."""
    from transformers.utils import logging as transformers_logging

    logger = transformers_logging.get_logger()
    earlier_level = logger.level
    earlier_handlers = logger.handlers
    logger.handlers = [_NoticeHandler(subject)]
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers = earlier_handlers
        logger.setLevel(earlier_level)
