"""transformers' warnings about a model's files. They may bear on the result, so they are passed on as notices."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from macft.notices import notice

# macft sees to the first itself. The second is about a tokenizer that transformers went on to load rightly.
_SETTLED = ("fix_mistral_regex", "is ByteLevel; loading")
_already_said: set[str] = set()


class _Relay(logging.Handler):
    def __init__(self, subject: str) -> None:
        super().__init__()
        self._subject = subject

    def emit(self, record: logging.LogRecord) -> None:
        warning = " ".join(record.getMessage().split())
        message = f"transformers warns of {self._subject}: {warning[:400]}"
        if message not in _already_said and not any(text in warning for text in _SETTLED):
            _already_said.add(message)
            notice(message)


@contextmanager
def relayed_warnings(subject: str) -> Iterator[None]:
    """Whatever transformers' verbosity is, which the command line sets low to keep its other chatter out."""
    from transformers.utils import logging as library_logging

    logger = library_logging.get_logger()
    level, handlers = logger.level, logger.handlers
    logger.handlers = [_Relay(subject)]
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
