"""TEMPORARY."""

# ruff: noqa
# mypy: ignore-errors

from typing import Any
from macft.inference.evaluation import compare as _c

CUT_SHORT = _c.TRUNCATION_MARK
answers: Any = _c.compare_completions
with_the_start: Any = _c.compare_with_untuned
worst_mistakes: Any = _c.worst_mistakes
spread_over = _c.evenly_spaced
has_chats = _c.has_chats
