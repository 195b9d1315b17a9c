"""Reads numbers as people and spreadsheets write them: `4.5`, `4,5`, `1.250,00 €`, `45%`."""

import math
import re
import unicodedata
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from macft.data.reading.rows import BadRow, is_missing

# float32 must hold a number, and the head's weights that give it.
_LARGEST = 1e30
_MAX_CHARACTERS = 100
_WORDS_FOR_NOTHING = {"n/a", "na", "n.a.", "nan", "null", "none", "<na>", "-", "–", "—", "?"}
_BOOLEANS = {"false": 0.0, "true": 1.0}
_CURRENCY_SIGN = re.compile(r"[$€£¥₹₩₽]")
_SPACE_BETWEEN_THOUSANDS = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"(?P<sign>[-+]?) ?(?P<digits>[\d.,]*\d[.,]?)(?P<exponent>e[-+]?\d{1,3})? *(?P<percent>%?)")
# The last group has three digits. In India, those before it have two.
_THOUSANDS = {mark: re.compile(rf"[1-9]\d{{0,2}}([{mark}]\d{{2,3}})*[{mark}]\d{{3}}") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}


class Number(NamedTuple):
    """A cell's number, and what its spelling shows of the file's way of writing numbers."""

    value: float
    decimal_mark: str = ""
    thousands_mark: str = ""
    unclear_mark: str = ""
    """The mark of a number such as `1,250`, which may be either. `value` takes it for a decimal mark."""
    is_percent: bool = False


@dataclass
class NumberStyle:
    """The marks that one file's numbers have used, which settle those that can be read in two ways."""

    decimal_marks: set[str] = field(default_factory=set)
    thousands_marks: set[str] = field(default_factory=set)
    has_whole_hundreds: bool = False
    """Beside a number such as `980`, `1.250` may well be the next in size."""

    def learn(self, number: Number) -> None:
        self.decimal_marks.add(number.decimal_mark)
        self.thousands_marks.add(number.thousands_mark)
        if not number.unclear_mark and 100 <= abs(number.value) < 1000:
            self.has_whole_hundreds |= number.value.is_integer()

    def settle(self, number: Number) -> float:
        """Returns the value of a number with an `unclear_mark`. It raises `BadRow` if the file does not show it."""
        mark = number.unclear_mark
        marks_decimals = mark in self.decimal_marks
        marks_thousands = mark in self.thousands_marks
        in_thousands = float(Decimal(repr(number.value)) * 1000)
        if marks_thousands and not marks_decimals:
            return in_thousands
        is_plain_point = mark == "." and "," not in self.decimal_marks and not self.has_whole_hundreds
        if not marks_thousands and (marks_decimals or is_plain_point):
            return number.value
        raise BadRow(
            f"its number may be {number.value:g} or {in_thousands:g}, since the file's other numbers do not show what "
            f"{mark!r} stands for. Save the numbers with a decimal point, and with no thousands separator"
        )


def read_number(cell: object, column: str) -> Number | None:
    """Returns a cell's number, or None if it is empty or says that it has none. Anything else raises `BadRow`."""
    if is_missing(cell) or (isinstance(cell, str) and cell.strip().lower() in _WORDS_FOR_NOTHING):
        return None
    number = parse_number(cell)
    if number is None:
        raise BadRow(f"the column {column[:60]} should hold a number, not {str(cell)[:40]!r}")
    if not abs(number.value) <= _LARGEST:
        raise BadRow(f"the number in the column {column[:60]} is beyond the limit of {_LARGEST:g}")
    return number


def parse_number(cell: object) -> Number | None:
    """Returns the number that a cell holds, or None. False and true count as 0 and 1."""
    if isinstance(cell, int | float | Decimal):
        if isinstance(cell, int) and abs(cell) > _LARGEST:  # `float` raises for one that is far larger.
            return Number(math.inf)
        return Number(float(cell))
    if not isinstance(cell, str) or len(cell) > _MAX_CHARACTERS:
        return None
    text = unicodedata.normalize("NFKC", cell).lower().replace("−", "-")
    text = _CURRENCY_SIGN.sub("", _SPACE_BETWEEN_THOUSANDS.sub("", text)).strip()
    if text in _BOOLEANS:
        return Number(_BOOLEANS[text])
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    is_percent = bool(match["percent"])
    number = _from_parts(match["sign"], match["digits"], match["exponent"] or "", is_percent=is_percent)
    return number._replace(is_percent=is_percent) if number else None


def _from_parts(sign: str, digits: str, exponent: str, *, is_percent: bool) -> Number | None:
    """Works out which of the marks among `digits` is the decimal one."""

    def value_of(whole: str, fraction: str = "") -> float:
        number = Decimal(f"{sign}{whole or 0}.{fraction or 0}{exponent}")
        return float(number / 100 if is_percent else number)

    marks = [character for character in digits if character in _OTHER_MARK]
    if not marks:
        return Number(value_of(digits))
    mark = marks[-1]
    whole, _, fraction = digits.rpartition(mark)
    if len(marks) == 1:
        if _THOUSANDS[mark].fullmatch(digits) and not exponent:
            return Number(value_of(whole, fraction), unclear_mark=mark)
        return Number(value_of(whole, fraction), decimal_mark=mark)

    if _THOUSANDS[mark].fullmatch(digits):
        return Number(value_of(digits.replace(mark, "")), thousands_mark=mark)
    other_mark = _OTHER_MARK[mark]
    if _THOUSANDS[other_mark].fullmatch(whole):
        return Number(value_of(whole.replace(other_mark, ""), fraction), mark, other_mark)
    return None
