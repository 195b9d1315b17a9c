"""The built-in scorers, each of which compares an answer with the row's own."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from operator import eq
from typing import Generic, TypeVar

from macft.tasks.numeric_answers import NumericAnswer, read_answer, read_expected

Value = TypeVar("Value")
_FENCED = re.compile(r"\s*```\w*\s(.*)```\s*", re.DOTALL)
# Scripts that put no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_NO_WORD_BOUNDARIES = re.compile(f"[{_UNSPACED}\uac00-\ud7af]")  # Korean joins particles to its words.
_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:[.,/:]\d+)*)")


@dataclass(frozen=True)
class Comparison(Generic[Value]):
    read: Callable[[str], Value | None]
    """What is compared, or None if the text lacks it."""
    compare: Callable[[Value, Value], float]
    """Takes the answer's, and then the row's own."""
    lack: str
    """What is wrong with a row's own answer that cannot be read."""
    read_expected: Callable[[str], Value | None] | None = None
    """Where a row's own answer is read more strictly."""

    def can_score(self, expected: str) -> bool:
        return self._expected(expected) is not None

    def score(self, answer: str, expected: str) -> float:
        given, wanted = self.read(unicodedata.normalize("NFC", answer)), self._expected(expected)
        return 0.0 if given is None or wanted is None else float(self.compare(given, wanted))

    def _expected(self, text: str) -> Value | None:
        return (self.read_expected or self.read)(unicodedata.normalize("NFC", text))


def _as_json(text: str) -> list[object] | None:
    """In a list, so that null is not taken for no JSON. Numbers are marked, since to Python true equals 1."""

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    fenced = _FENCED.fullmatch(text)
    try:
        return [json.loads(fenced[1] if fenced else text, parse_int=number, parse_float=number)]
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _contains(answer: str, expected: str) -> bool:
    """As whole words and whole numbers: "know" does not contain "no", nor "2.5" or "-5" the number 5."""
    numbers = [number.span() for number in _NUMBER.finditer(answer)]
    inside_numbers = {place for start, end in numbers for place in range(start + 1, end)}

    def is_boundary(place: int) -> bool:
        if place in inside_numbers:
            return False
        if not 0 < place < len(answer):
            return True
        if answer[place - 1 : place + 2] in ("n't", "n’t"):
            return False
        return not (_is_in_a_word(answer[place - 1]) and _is_in_a_word(answer[place]))

    starts = (found.start() for found in re.finditer(f"(?={re.escape(expected)})", answer))
    return any(is_boundary(start) and is_boundary(start + len(expected)) for start in starts)


def _is_in_a_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _NO_WORD_BOUNDARIES.match(character)


def _words(text: str) -> Counter[str] | None:
    """Punctuation is left out, unless it is part of a number."""
    pieces = _NUMBER.split(text.casefold())
    pieces[::2] = ["".join(" " if unicodedata.category(c)[0] == "P" else c for c in piece) for piece in pieces[::2]]
    return Counter(_WORD.findall("".join(pieces))) or None


def _f1(answer: Counter[str], expected: Counter[str]) -> float:
    return 2 * (answer & expected).total() / (answer.total() + expected.total())


COMPARISONS: dict[str, Comparison] = {
    "exact": Comparison(lambda text: text.strip() or None, eq, "is empty"),
    "contains": Comparison(lambda text: text.strip().casefold() or None, _contains, "is empty"),
    "number": Comparison(read_answer, NumericAnswer.matches, "has no number that can be read whole", read_expected),
    "json": Comparison(_as_json, eq, "is not JSON"),
    "f1": Comparison(_words, _f1, "has no word"),
}
