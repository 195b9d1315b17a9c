"""Scorers: each gives an answer a number, by the row's own answer or by a function of the user's."""

import copy
import json
import numbers
import re
import runpy
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line, listing, suggestion
from macft.recipe import FUNCTION_IN_MEMORY, SCORERS

RowFunction = Callable[[str, dict[str, Any]], Any]
# A hyphen after a letter or a digit is no sign, and a comma parts thousands only before three digits.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)
_LARGEST_SCORE = float(np.finfo(np.float32).max)
_FENCED = re.compile(r"\s*```\w*\s(.*)```\s*", re.DOTALL)
# Scripts that put no spaces between words are counted by the character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(re.sub("[,$€£]", "", found[-1])) if found else None


def _as_json(text: str) -> Any:
    """In a list, so that null is not taken for no JSON. Numbers are marked, since to Python true equals 1."""

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    fenced = _FENCED.fullmatch(text)
    try:
        return [json.loads(fenced[1] if fenced else text, parse_int=number, parse_float=number)]
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _words(text: str) -> Counter[str] | None:
    unpunctuated = "".join(" " if unicodedata.category(letter)[0] == "P" else letter for letter in text.casefold())
    return Counter(_WORD.findall(unpunctuated)) or None


def _f1(answer: Counter[str], expected: Counter[str]) -> float:
    return 2 * (answer & expected).total() / (answer.total() + expected.total())


def _equal(answer: Any, expected: Any) -> bool:
    return bool(answer == expected)


# What each takes from a text, or None if that is not there, and how it compares two such.
_COMPARISONS: dict[str, tuple[Callable[[str], Any], Callable[[Any, Any], float]]] = {
    "exact": (lambda text: text.strip() or None, _equal),
    "contains": (lambda text: text.strip().casefold() or None, lambda answer, expected: expected in answer),
    "number": (_last_number, _equal),
    "json": (_as_json, _equal),
    "f1": (_words, _f1),
}
LACKS = {
    "exact": "is empty",
    "contains": "is empty",
    "number": "has no number",
    "json": "is not JSON",
    "f1": "has no word",
}


class ScorerFailed(MacftError):
    """The user's function did. Training saves before it stops."""


@dataclass(frozen=True)
class Scorer:
    name: str
    function: RowFunction | None = None
    """The user's. The others compare with the row's own answer."""

    parts: tuple["Scorer", ...] = ()
    """For a sum of several."""

    @property
    def reads_rows(self) -> bool:
        return bool(self.function) or any(part.function for part in self.parts)

    def can_score(self, expected: str | None) -> bool:
        if self.parts:
            return all(part.can_score(expected) for part in self.parts)
        if self.function:
            return True
        return expected is not None and _COMPARISONS[self.name][0](unicodedata.normalize("NFC", expected)) is not None

    def __call__(self, answer: str, expected: str | None, row: Row | None) -> float:
        if self.parts:
            return sum(part(answer, expected, row) for part in self.parts)
        if not self.function:
            take, compare = _COMPARISONS[self.name]
            given, wanted = (take(unicodedata.normalize("NFC", text)) for text in (answer, expected or ""))
            return 0.0 if given is None else float(compare(given, wanted))
        assert row
        try:
            score = self.function(answer, copy.deepcopy(row.fields))
        except Exception as error:
            problem = f"raised {type(error).__name__}: {first_line(error)}"
            raise ScorerFailed(f"{row.place}: the scorer {self.name} {problem}.") from error
        if not isinstance(score, numbers.Real | np.bool_) or not abs(float(score)) <= _LARGEST_SCORE:
            raise ScorerFailed(
                f"{row.place}: the scorer {self.name} gave {repr(score)[:60]}, which is no finite number."
            )
        return float(score)


def open_scorer(given: str | RowFunction | list[str | RowFunction]) -> Scorer:
    """This runs the file that `FILE.py:NAME` names. So it is never called with what a stored run says."""
    if isinstance(given, list):
        parts = tuple(map(open_scorer, given))
        return Scorer(" + ".join(part.name for part in parts), None, parts) if len(parts) > 1 else parts[0]
    if callable(given):
        return Scorer(getattr(given, "__name__", "function"), given)
    if (word := given.strip().lower()) in SCORERS:
        return Scorer(word)
    if given == FUNCTION_IN_MEMORY:
        raise MacftError("This run's scorer was a function given in Python. Give it again, or name it as FILE.py:NAME.")
    file, _, name = given.rpartition(":")
    if not file.lower().endswith(".py"):
        raise MacftError(
            f"There is no scorer {given[:80]}. There are {listing(SCORERS)}, and FILE.py:NAME for a function of your "
            f"own.{suggestion(given, SCORERS)}"
        )
    if not (path := Path(file).expanduser()).is_file():
        raise MacftError(f"There is no file {file}, for the scorer {name}.")
    sys.path.append(folder := str(path.resolve().parent))  # It may import the files beside it.
    try:
        defined = runpy.run_path(str(path), run_name="macft_scorer")
    except (Exception, SystemExit) as error:
        raise MacftError(f"Cannot run {file}: {type(error).__name__}: {first_line(error)}.") from error
    finally:
        sys.path.remove(folder)
    if not callable(defined.get(name)):
        raise MacftError(f"{file} has no function {name}.{suggestion(name, defined)}")
    return Scorer(f"{path.name}:{name}", defined[name])
