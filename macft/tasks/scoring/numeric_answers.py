r"""Parses the number that an answer ends on, exactly and with its unit, for the `number` scorer.

A score is also a reward, so a wrong answer must never match. A number that is only part of an expression, such as the
2 in `\sqrt{2}` or in `x + 2`, therefore counts as no number at all.
"""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

# These bound the work that one answer can cause. Only the end of a longer text is read.
_MAX_TEXT_LENGTH = 2000
_MAX_NUMBER_LENGTH = 200
_MAX_EXPONENT = 1000
# This much text before a number is searched for an operator or a name that it belongs to.
_LOOKBEHIND_LENGTH = 24

# Words that multiply the number before them, as in "3 million" and "2 thirds".
_MULTIPLIERS: dict[str, Fraction | int] = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
    "億": 10**8,
    "thirds": Fraction(1, 3),
    "fourths": Fraction(1, 4),
    "fifths": Fraction(1, 5),
    "sixths": Fraction(1, 6),
    "sevenths": Fraction(1, 7),
    "eighths": Fraction(1, 8),
    "ninths": Fraction(1, 9),
    "tenths": Fraction(1, 10),
}
_NEXT_WORD = re.compile(r" ?([a-z]+|[千万亿億])")

# Each unit's name, and a pattern for its spellings. Two numbers in different units are different answers.
_UNIT_SPELLINGS = {
    "%": r"%|percent|per cent",
    "$": r"[$]|usd|dollars?",
    "€": r"€|eur|euros?",
    "£": r"£|gbp",
    "¥": r"¥|yen",
    "₹": r"₹|rupees?",
    "¢": r"¢|cents?",
    "mm": r"mm|millimet(?:er|re)s?",
    "cm": r"cm|centimet(?:er|re)s?",
    "m": r"m|met(?:er|re)s?",
    "km": r"km|kilomet(?:er|re)s?",
    "inch": r"inch|inches",
    "ft": r"ft|foot|feet",
    "yd": r"yd|yards?",
    "mi": r"mi|miles?",
    "mph": r"mph",
    "mg": r"mg|milligrams?",
    "g": r"g|grams?",
    "kg": r"kg|kilos?|kilograms?",
    "oz": r"oz|ounces?",
    "lb": r"lb|lbs",
    "ml": r"ml|millilit(?:er|re)s?",
    "l": r"l|lit(?:er|re)s?",
    "gal": r"gal|gallons?",
    "kb": r"kb",
    "mb": r"mb",
    "gb": r"gb",
    "tb": r"tb",
    "ms": r"ms|milliseconds?",
    "s": r"s|secs?|seconds?",
    "min": r"min|mins|minutes?",
    "h": r"h|hrs?|hours?",
    "day": r"day|days",
    "week": r"week|weeks",
    "month": r"month|months",
    "year": r"year|years",
    "°c": r"°c|celsius",
    "°f": r"°f|fahrenheit",
    "am": r"am|a\.m\.",
    "pm": r"pm|p\.m\.",
    "bc": r"bc|bce",
}
# A unit may have a power, and may be divided by another, as in "m^2" and "km/h".
_UNIT_PATTERNS = {
    name: re.compile(rf"\s*(?:{spellings})(?![a-z])(?P<power>\^\d)?(?:/(?P<divisor>[a-z]+))?")
    for name, spellings in _UNIT_SPELLINGS.items()
}

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
# Patterns and their replacements, which are applied in this order to bring a text to plain notation.
_REWRITE_RULES = (
    # Other ways to write a minus sign, a fraction bar, a decimal point, a thousands separator and a power.
    (r"[−‒﹣]|(?<!\w)–(?=\d)|\b(?:minus|negative) (?=\d)", "-"),
    (r"⁄", "/"),
    (r"٫", "."),
    (r"\{,\}|,\\!|٬", ","),
    (r"(?<=\d)\*\*(?=[-\d(])", "^"),
    # Dollar signs around a formula, which are no currency.
    (r"(?<!\\)\$([^$\s](?:[^$]*[^$\s\\])?)\$(?!\d)", r" \1 "),
    # LaTeX for degrees, text, escaped signs and multiplication.
    (r"\^\s*\{?\\circ\}?", "°"),
    (r"\\(?:text\w*|math\w+|mbox|operatorname)\s*\{([^{}]*)\}", r" \1"),
    (r"\\([%$])", r"\1"),
    (r"\\(?:times|cdot)\b", "×"),
    # LaTeX, HTML and Markdown that only change the layout.
    (r"\\(?:left|right|approx|q?quad|displaystyle)\b|\\[,;:! ()\[\]]|</?[a-z_]+>|\*\*|__|\$\$", " "),
    # \frac12 and \frac{1}{2} become 1/2, and ^{2} becomes ^2.
    (r"\\[dt]?frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
    (r"\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*(-?[\d.,]+)\s*\}", r" \1/\2"),
    (r"\^\s*[{(]\s*([-+]?\d+)\s*[})]", r"^\1"),
    # The spaces that those rules left: in runs, after a sign that stood before \frac, and after a degree sign.
    (r"[ \t]+", " "),
    (r"(?<![\w)] )(?<![\w)])- (?=\d[\d.,]*/-?\d)", "-"),
    (r"° (?=[cf]\b)", "°"),
)
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITE_RULES]

# The ways to write a decimal number. Each comment gives examples.
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?"  # 1,234.5 and 1,23,456
_GROUPED_WITH_DOTS = r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})"  # 1.234,5 and 1.234.567
_SPACED = r"[1-9]\d{0,2}(?:[ '’_]\d{3})+(?:[.,]\d+)?"  # 1 234 and 1'234.5
_DECIMAL_COMMA = r"(?<!\d,)\d+,\d+(?![\d.,]*[.,]\d)"  # 2,5
_PLAIN = r"\d+(?:\.\d+)?|(?<![\w.])\.\d+"  # 2.5 and .5
_DECIMAL = rf"(?:{_GROUPED_WITH_DOTS}|{_GROUPED}|{_SPACED}|{_DECIMAL_COMMA}|{_PLAIN})(?!\d)"
_NUMBER = re.compile(
    rf"""
    (?!{_GROUPED_WITH_DOTS})(?P<parts>\d+(?::\d+)+|\d+(?P<mark>[-./])\d+(?:(?P=mark)\d+)+)  # A time, ratio or date.
    |(?P<sign>(?<![\w)])[-+])?(?:(?P<currency>[$€£¥₹])\ ?)?(?P<sign_after_currency>(?<=[$€£¥₹])-)?
    (?:(?P<integer_part>\d+)\ (?=\d+/\d))?  # The 1 of the mixed number 1 1/2.
    (?P<digits>{_DECIMAL})
    (?:
        \ ?/\ ?(?P<denominator>-?{_DECIMAL})
        |(?:e|\ ?[×x*·]\ ?10\^)(?P<exponent>[-+]?\d+)
        |\^(?P<power>[-+]?\d+)(?![.,]\d)
    )?
    """,
    re.VERBOSE,
)

# These three are matched against the text just before or after a number, to see whether it stands alone.
_ENDS_IN_A_NAME = re.compile(r"(?:[a-z]|[a-z]{2}\^|(?<![a-z])m\^)$")  # As before the 2 of CO2 and of cm^2.
_OPERAND = r"(?:[\d)}π]|(?<![a-z])[b-z])"
_ENDS_IN_AN_OPERATOR = re.compile(
    rf"(?:[×·÷/^_√∛±≤≥≠}}]|(?<![-=])[<>]=?|!=|\\[a-z]+|\b(?:sqrt|log|ln|sin|cos|tan|exp)|{_OPERAND} ?[+*]|{_OPERAND} -"
    rf"|(?<![a-z])[a-z]-|\d ?x|[(\[] ?-?[\d./]+ ?,) ?[({{\[]*$"
)
_STARTS_WITH_AN_OPERATOR = re.compile(r"[)}]* ?(?:[+×·÷^√π]|\\[a-z]|pi\b|[-*/] ?[a-z]\b|/ ?[(\\])|[a-z]\b|\(|,\d")

_WORD_OR_EQUALS_SIGN = re.compile(r"[^\W\d_]{2}|=")
_GSM8K_FINAL_LINE = re.compile(r"(?:.*\s)?#### *([^#]*\d.*)")


@dataclass(frozen=True)
class NumericAnswer:
    """An exact number with its unit, if it has one."""

    value: Fraction | tuple[int, ...]
    """A time, a ratio or a date is held as its parts."""
    unit: str = ""

    def matches(self, other: "NumericAnswer") -> bool:
        """Tells whether two answers are equal. Either may leave its unit out, and 50% also equals 0.5."""
        if self.unit and other.unit:
            return self == other
        return self.value == other.value or self._without_percent == other._without_percent

    @property
    def _without_percent(self) -> Fraction | tuple[int, ...]:
        if self.unit == "%" and isinstance(self.value, Fraction):
            return self.value / 100
        return self.value


def parse_answer(text: str) -> NumericAnswer | None:
    """Returns the number that a generated answer marks as final, or else its last number."""
    final_answer = _marked_final_answer(text)
    if final_answer is None:
        return _last_number(text, must_be_alone=False)
    return _last_number(final_answer, must_be_alone=True)


def parse_expected(text: str) -> NumericAnswer | None:
    """Does the same for an expected answer. One with several numbers and no words is a list or a range: no number."""
    if _marked_final_answer(text) is None and not _WORD_OR_EQUALS_SIGN.search(_normalised(text)):
        return _last_number(text, must_be_alone=True)
    return parse_answer(text)


def _marked_final_answer(text: str) -> str | None:
    r"""Returns what stands in the last `\boxed{}`, or after GSM8K's `####` on the last line."""
    _, box_opening, after_opening = text.rpartition(r"\boxed{")
    if box_opening:
        return _box_content(after_opening)
    _, _, last_line = text.rstrip().rpartition("\n")
    marked = _GSM8K_FINAL_LINE.fullmatch(last_line[-_MAX_TEXT_LENGTH:])
    return marked[1] if marked else None


def _box_content(after_opening: str) -> str:
    """Returns the text up to the box's closing brace, and of an equation only the right side."""
    depth = 1
    for brace in re.finditer(r"[{}]", after_opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            _, _, right_side = after_opening[: brace.start()].rpartition("=")
            return right_side
    return ""  # The answer was cut off inside the box.


def _normalised(text: str) -> str:
    """Returns the text in lower case, with ASCII digits, and without LaTeX or Markdown that changes no number."""
    text = text[-_MAX_TEXT_LENGTH:]
    # NFKC turns ² into 2 and ½ into 1⁄2, so they are first parted from any digits before them.
    text = _SUPERSCRIPTS.sub(r"^\g<0>", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).lower()
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _last_number(text: str, *, must_be_alone: bool) -> NumericAnswer | None:
    """Returns the text's last number, unless it is part of an expression. `must_be_alone` allows no other number."""
    text = _normalised(text)
    numbers = [number for number in _NUMBER.finditer(text) if not _ENDS_IN_A_NAME.search(_text_before(number))]
    if not numbers or (must_be_alone and len(numbers) > 1):
        return None
    number = numbers[-1]
    if len(number[0]) > _MAX_NUMBER_LENGTH or _ENDS_IN_AN_OPERATOR.search(_text_before(number)):
        return None

    multiplier, text_after = _split_off_multipliers(text[number.end() :])
    unit = _leading_unit(text_after)
    if not unit and _STARTS_WITH_AN_OPERATOR.match(text_after):
        return None

    if number["parts"]:
        parts = re.findall(r"\d+", number["parts"])
        return NumericAnswer(tuple(map(int, parts)), unit)
    value = _value_of(number)
    if value is None:
        return None
    return NumericAnswer(value * multiplier, number["currency"] or unit)


def _text_before(number: re.Match[str]) -> str:
    start = max(0, number.start() - _LOOKBEHIND_LENGTH)
    return number.string[start : number.start()]


def _split_off_multipliers(text: str) -> tuple[Fraction | int, str]:
    """Returns the product of the words such as "hundred thousand" that a text begins with, and the rest of it."""
    product: Fraction | int = 1
    while True:
        word = _NEXT_WORD.match(text)
        if not word or word[1] not in _MULTIPLIERS:
            return product, text
        product *= _MULTIPLIERS[word[1]]
        text = text[word.end() :]


def _leading_unit(text: str) -> str:
    """Returns the unit that a text begins with, such as "m^2" or "km/h", or "" if there is none."""
    for name, pattern in _UNIT_PATTERNS.items():
        match = pattern.match(text)
        if not match:
            continue
        unit = name
        if match["power"]:
            unit += match["power"]
        if match["divisor"]:
            divisor = _leading_unit(match["divisor"]) or match["divisor"]
            unit += f"/{divisor}"
        return unit
    return ""


def _value_of(number: re.Match[str]) -> Fraction | None:
    """Evaluates a match of `_NUMBER`. It returns None if that divides by zero or is far too large."""
    base = _parse_decimal(number["digits"])
    denominator = _parse_decimal(number["denominator"] or "1")
    exponent = int(number["exponent"] or 0)
    power = int(number["power"] or 1)
    integer_part = int(number["integer_part"] or 0)
    if max(abs(exponent), abs(power)) > _MAX_EXPONENT:
        return None
    if denominator == 0 or (base == 0 and power < 0):
        return None
    value = integer_part + base**power * Fraction(10) ** exponent / denominator
    is_negative = "-" in (number["sign"], number["sign_after_currency"])
    return -value if is_negative else value


def _parse_decimal(digits: str) -> Fraction:
    """Parses a match of `_DECIMAL`. A comma before three digits separates thousands, and any other is a decimal one."""
    if re.fullmatch(rf"-?(?:{_GROUPED})", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(rf"-?(?:{_GROUPED_WITH_DOTS})", digits):
        digits = digits.replace(".", "")
    digits = re.sub(r"[ '’_]", "", digits)
    return Fraction(digits.replace(",", "."))
