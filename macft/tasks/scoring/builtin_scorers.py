"""The built-in scorers, each of which compares a generated answer with the row's expected answer."""

import json
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Generic, TypeVar

from macft.tasks.scoring.numeric_answers import NumericAnswer, parse_answer, parse_expected

Value = TypeVar("Value")

_CODE_FENCE = re.compile(r"\s*```\w*\s(.*)```\s*", re.DOTALL)
# These scripts put no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
_UNSPACED_SCRIPTS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_HANGUL = "\uac00-\ud7af"
# In an unspaced script, each character counts as a word.
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\s{_UNSPACED_SCRIPTS}]+")
# Korean has spaces, but joins particles to its words.
_NO_WORD_BOUNDARIES = re.compile(f"[{_UNSPACED_SCRIPTS}{_HANGUL}]")
_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:[.,/:]\d+)*)")


@dataclass(frozen=True)
class BuiltinScorer(Generic[Value]):
    """Parses a generated answer and the expected one into values, and compares those."""

    parse: Callable[[str], Value | None]
    """Returns the value in a text, or None if it has none."""
    compare: Callable[[Value, Value], float]
    """Takes the generated answer's value and the expected one, in that order."""
    unscorable_reason: str
    """Completes "the expected answer ..." where that has no value."""
    parse_expected: Callable[[str], Value | None] | None = None
    """Takes the place of `parse` for the expected answer, where that is read more strictly."""

    def can_score(self, expected: str) -> bool:
        return self._expected_value(expected) is not None

    def score(self, answer: str, expected: str) -> float:
        """Returns a score from 0 to 1. It is 0 if either text has no value."""
        answer_value = self.parse(unicodedata.normalize("NFC", answer))
        expected_value = self._expected_value(expected)
        if answer_value is None or expected_value is None:
            return 0.0
        return float(self.compare(answer_value, expected_value))

    def _expected_value(self, expected: str) -> Value | None:
        parse = self.parse_expected or self.parse
        return parse(unicodedata.normalize("NFC", expected))


def _stripped(text: str) -> str | None:
    return text.strip() or None


def _case_folded(text: str) -> str | None:
    return text.strip().casefold() or None


def _parse_json(text: str) -> list[object] | None:
    """Parses JSON, with or without a code fence. The value is wrapped in a list, so that null differs from no JSON."""

    def parse_number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # Wrapped, since to Python `true` equals 1.

    fenced = _CODE_FENCE.fullmatch(text)
    if fenced:
        text = fenced[1]
    try:
        return [json.loads(text, parse_int=parse_number, parse_float=parse_number)]
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _contains(answer: str, expected: str) -> bool:
    """Looks for `expected` as whole words and whole numbers: "know" does not contain "no", nor does "2.5" contain 5."""
    positions_inside_numbers: set[int] = set()
    for number in _NUMBER.finditer(answer):
        positions_inside_numbers.update(range(number.start() + 1, number.end()))

    def is_boundary(position: int) -> bool:
        if position in positions_inside_numbers:
            return False
        if position in (0, len(answer)):
            return True
        if answer[position - 1 : position + 2] in ("n't", "n’t"):  # "can't" does not contain "can".
            return False
        is_inside_word = _is_word_character(answer[position - 1]) and _is_word_character(answer[position])
        return not is_inside_word

    # The lookahead finds overlapping occurrences too.
    for occurrence in re.finditer(f"(?={re.escape(expected)})", answer):
        start = occurrence.start()
        if is_boundary(start) and is_boundary(start + len(expected)):
            return True
    return False


def _is_word_character(character: str) -> bool:
    is_letter_mark_or_digit = unicodedata.category(character)[0] in "LMN"
    return is_letter_mark_or_digit and not _NO_WORD_BOUNDARIES.match(character)


def _count_words(text: str) -> Counter[str] | None:
    """Counts a text's words in any letter case. Punctuation is left out, unless it is part of a number."""
    pieces = _NUMBER.split(text.casefold())
    # The numbers are at the odd indices, and the text between them at the even ones.
    pieces[::2] = map(_punctuation_to_spaces, pieces[::2])
    words = _WORD.findall("".join(pieces))
    if not words:
        return None
    return Counter(words)


def _punctuation_to_spaces(text: str) -> str:
    return "".join(" " if unicodedata.category(character)[0] == "P" else character for character in text)


def _word_f1(answer: Counter[str], expected: Counter[str]) -> float:
    shared_words = (answer & expected).total()
    return 2 * shared_words / (answer.total() + expected.total())


# A new scorer's name also goes in `SCORERS` in macft/recipe.py, which cannot import this package.
BUILTIN_SCORERS: dict[str, BuiltinScorer] = {
    "exact": BuiltinScorer(_stripped, operator.eq, "is empty"),
    "contains": BuiltinScorer(_case_folded, _contains, "is empty"),
    "number": BuiltinScorer(parse_answer, NumericAnswer.matches, "has no number that can be parsed", parse_expected),
    "json": BuiltinScorer(_parse_json, operator.eq, "is not JSON"),
    "f1": BuiltinScorer(_count_words, _word_f1, "has no word"),
}
