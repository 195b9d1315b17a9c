"""The rules under which rows give other tokens than they did in a run that records no `reading`.

Such a run cannot resume where a rule applies, and is told which.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum

READING = 3


class Correction(StrEnum):
    WHITE_SPACE = "white space in a cell is kept"
    ERROR_VALUES = "a spreadsheet's error values are missing values"
    NULLS = "nulls that a columnar file's schema adds are left out"
    JSON_ROWS = "a row or chat in a JSON file is told from a list of rows"
    LATE_COLUMNS = "a column that first appears late counts"
    BRACKETS = "a label in brackets is one name"
    ESCAPES = "an escape in a list of labels stands for its character"
    OBJECT_ANSWERS = "an answer that is an object or a list is JSON text"
    HISTORY = "a history that is stored as text is read"
    TRANSCRIPTS = "a transcript is read as a chat"
    TURN_FLAGS = "turns that are marked as not to be trained are not"
    ARGUMENTS = "a tool call's args or input are its arguments"
    RESULTS = "tools' results are in their calls' order, and in one pair of tags"
    MARKERS = "a marker that is typed in a message stays text"
    TEMPLATED = "text that has a template or an end token gets no second one"
    LATER_SYSTEM = "a later system message reaches the prompt"
    REASONING = "reasoning is one closed block, and continues generation's prompt"
    END_OF_TURN = "an answer ends with all of its template's end of turn"
    BASE_MODEL = "a base model does not end with a chat marker that it never learned"


_applied: ContextVar[set[Correction] | None] = ContextVar("applied", default=None)


def corrected(correction: Correction) -> None:
    if (applied := _applied.get()) is not None:
        applied.add(correction)


@contextmanager
def applied_corrections() -> Iterator[set[Correction]]:
    applied: set[Correction] = set()
    token = _applied.set(applied)
    try:
        yield applied
    finally:
        _applied.reset(token)
