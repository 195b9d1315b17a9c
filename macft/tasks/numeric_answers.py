"""The number that an answer ends on, read whole and exactly.

A score is also a reward, so a wrong answer must never match. What is only part of an expression, such as the 2 in
`\\sqrt{2}` or `x + 2`, is therefore no number at all.
"""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_LONGEST_TEXT = 2000  # Only its end is read.
_LONGEST_NUMBER = 200
_LARGEST_EXPONENT = 1000

_SCALES: dict[str, Fraction | int] = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7},
    **{"million": 10**6, "billion": 10**9, "trillion": 10**12, "千": 10**3, "万": 10**4, "亿": 10**8, "億": 10**8},
    **{f"{name}s": Fraction(1, n) for n, name in enumerate(["third", "fourth", "fifth", "sixth", "seventh"], 3)},
    **{f"{name}s": Fraction(1, n) for n, name in enumerate(["eighth", "ninth", "tenth"], 8)},
}
# Each unit's spellings. Two numbers in different units are different answers.
_UNIT_NAMES = (
    "%|percent|per cent; $|usd|dollars?; €|eur|euros?; £|gbp; ¥|yen; ₹|rupees?; ¢|cents?; "
    "mm|millimet(?:er|re)s?; cm|centimet(?:er|re)s?; m|met(?:er|re)s?; km|kilomet(?:er|re)s?; "
    "inch|inches; ft|foot|feet; yd|yards?; mi|miles?; mph; mg|milligrams?; g|grams?; kg|kilos?|kilograms?; "
    "oz|ounces?; lb|lbs; ml|millilit(?:er|re)s?; l|lit(?:er|re)s?; gal|gallons?; kb; mb; gb; tb; "
    "ms|milliseconds?; s|secs?|seconds?; min|mins|minutes?; h|hrs?|hours?; day|days; week|weeks; month|months; "
    "year|years; °c|celsius; °f|fahrenheit; am|a\\.m\\.; pm|p\\.m\\.; bc|bce"
)
_UNITS = {
    names.partition("|")[0]: re.compile(rf"\s*(?:{names.replace('$', '[$]')})(?![a-z])(\^\d)?(?:/([a-z]+))?")
    for names in _UNIT_NAMES.split("; ")
}

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[−‒﹣]|(?<!\w)–(?=\d)|\b(?:minus|negative) (?=\d)", "-"),
        (r"⁄", "/"),
        (r"٫", "."),
        (r"\{,\}|,\\!|٬", ","),
        (r"(?<=\d)\*\*(?=[-\d(])", "^"),
        (r"(?<!\\)\$([^$\s](?:[^$]*[^$\s\\])?)\$(?!\d)", r" \1 "),  # Around a formula, and so no currency.
        (r"\^\s*\{?\\circ\}?", "°"),
        (r"\\(?:text\w*|math\w+|mbox|operatorname)\s*\{([^{}]*)\}", r" \1"),
        (r"\\([%$])", r"\1"),
        (r"\\(?:times|cdot)\b", "×"),
        (r"\\(?:left|right|approx|q?quad|displaystyle)\b|\\[,;:! ()\[\]]|</?[a-z_]+>|\*\*|__|\$\$", " "),
        (r"\\[dt]?frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
        (r"\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*(-?[\d.,]+)\s*\}", r" \1/\2"),
        (r"\^\s*[{(]\s*([-+]?\d+)\s*[})]", r"^\1"),
        (r"[ \t]+", " "),
        (r"(?<![\w)] )(?<![\w)])- (?=\d[\d.,]*/-?\d)", "-"),  # A sign that stood before \frac.
        (r"° (?=[cf]\b)", "°"),
    )
]

_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|[1-9]\d?(?:,\d\d)+,\d{3}(?:\.\d+)?"
_GROUPED_WITH_DOTS = r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})"
_SPACED = r"[1-9]\d{0,2}(?:[ '’_]\d{3})+(?:[.,]\d+)?"
_DECIMAL_COMMA = r"(?<!\d,)\d+,\d+(?![\d.,]*[.,]\d)"
_DECIMAL = rf"(?:{_GROUPED_WITH_DOTS}|{_GROUPED}|{_SPACED}|{_DECIMAL_COMMA}|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?!\d)"
_NUMBER = re.compile(
    rf"""
    (?!{_GROUPED_WITH_DOTS})(?P<parts>\d+(?::\d+)+|\d+(?P<mark>[-./])\d+(?:(?P=mark)\d+)+)  # A time, ratio or date.
    |(?P<sign>(?<![\w)])[-+])?(?:(?P<currency>[$€£¥₹])\ ?)?(?P<late_sign>(?<=[$€£¥₹])-)?
    (?:(?P<whole>\d+)\ (?=\d+/\d))?
    (?P<digits>{_DECIMAL})
    (?:
        \ ?/\ ?(?P<denominator>-?{_DECIMAL})
        |(?:e|\ ?[×x*·]\ ?10\^)(?P<exponent>[-+]?\d+)
        |\^(?P<power>[-+]?\d+)(?![.,]\d)
    )?
    """,
    re.VERBOSE,
)
_IN_A_NAME = re.compile(r"(?:[a-z]|[a-z]{2}\^|(?<![a-z])m\^)$")  # As in CO2, and cm^2.
_OPERAND = r"(?:[\d)}π]|(?<![a-z])[b-z])"
_AFTER_AN_OPERATOR = re.compile(
    rf"(?:[×·÷/^_√∛±≤≥≠}}]|(?<![-=])[<>]=?|!=|\\[a-z]+|\b(?:sqrt|log|ln|sin|cos|tan|exp)|{_OPERAND} ?[+*]|{_OPERAND} -"
    rf"|(?<![a-z])[a-z]-|\d ?x|[(\[] ?-?[\d./]+ ?,) ?[({{\[]*$"
)
_BEFORE_AN_OPERATOR = re.compile(r"[)}]* ?(?:[+×·÷^√π]|\\[a-z]|pi\b|[-*/] ?[a-z]\b|/ ?[(\\])|[a-z]\b|\(|,\d")


@dataclass(frozen=True)
class NumericAnswer:
    value: Fraction | tuple[int, ...]
    """A time, a ratio or a date is its parts."""
    unit: str = ""

    def matches(self, other: "NumericAnswer") -> bool:
        """A unit may be left out. A percentage also equals its share of 1."""
        if self.unit and other.unit:
            return self == other
        return self.value == other.value or self._share == other._share

    @property
    def _share(self) -> Fraction | tuple[int, ...]:
        return self.value / 100 if self.unit == "%" and isinstance(self.value, Fraction) else self.value


def read_answer(text: str) -> NumericAnswer | None:
    """The last number of a model's answer, or of the part that it marks as final."""
    marked = _marked_as_final(text)
    return _last_number(text, must_be_alone=False) if marked is None else _last_number(marked, must_be_alone=True)


def read_expected(text: str) -> NumericAnswer | None:
    """The same for a row's own answer. One with several numbers and no words is a list or a range, and so none."""
    if _marked_as_final(text) is None and not re.search(r"[^\W\d_]{2}|=", _respelled(text)):
        return _last_number(text, must_be_alone=True)
    return read_answer(text)


def _marked_as_final(text: str) -> str | None:
    r"""What stands in the last `\boxed{}`, or after GSM8K's `####` on the last line."""
    _, is_boxed, rest = text.rpartition(r"\boxed{")
    if not is_boxed:
        final = re.fullmatch(r"(?:.*\s)?#### *([^#]*\d.*)", text.rstrip().rpartition("\n")[2][-_LONGEST_TEXT:])
        return final[1] if final else None
    depth = 1
    for brace in re.finditer(r"[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].rpartition("=")[2]
    return ""  # It was cut off.


def _respelled(text: str) -> str:
    """In lower case, with ASCII digits, and with no LaTeX or Markdown that does not change a number."""
    text = _SUPERSCRIPTS.sub(lambda raised: "^" + raised[0], text[-_LONGEST_TEXT:])
    text = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", text)).lower()
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _last_number(text: str, *, must_be_alone: bool) -> NumericAnswer | None:
    text = _respelled(text)
    numbers = [found for found in _NUMBER.finditer(text) if not _IN_A_NAME.search(_before(found))]
    if not numbers or (must_be_alone and len(numbers) > 1) or len(numbers[-1][0]) > _LONGEST_NUMBER:
        return None
    number = numbers[-1]
    if _AFTER_AN_OPERATOR.search(_before(number)):
        return None
    after = text[number.end() :]
    scale: Fraction | int = 1
    while (word := re.match(r" ?([a-z]+|[千万亿億])", after)) and word[1] in _SCALES:
        scale *= _SCALES[word[1]]
        after = after[word.end() :]
    unit = _unit(after)
    if not unit and _BEFORE_AN_OPERATOR.match(after):
        return None
    if number["parts"]:
        return NumericAnswer(tuple(map(int, re.findall(r"\d+", number["parts"]))), unit)
    value = _value(number)
    return None if value is None else NumericAnswer(value * scale, number["currency"] or unit)


def _before(number: re.Match[str]) -> str:
    return number.string[max(0, number.start() - 24) : number.start()]


def _unit(text: str) -> str:
    """The one that the text begins with, with any power and any unit that it is divided by."""
    for name, pattern in _UNITS.items():
        if found := pattern.match(text):
            return name + (found[1] or "") + (f"/{_unit(found[2]) or found[2]}" if found[2] else "")
    return ""


def _value(number: re.Match[str]) -> Fraction | None:
    value = _decimal(number["digits"])
    exponent, power = int(number["exponent"] or 0), int(number["power"] or 1)
    divisor = _decimal(number["denominator"] or "1")
    if max(abs(exponent), abs(power)) > _LARGEST_EXPONENT or not divisor or (not value and power < 0):
        return None
    value = int(number["whole"] or 0) + value**power * Fraction(10) ** exponent / divisor
    return -value if "-" in (number["sign"], number["late_sign"]) else value


def _decimal(digits: str) -> Fraction:
    """A comma before three digits parts thousands. Any other is a decimal comma."""
    if re.fullmatch(rf"-?(?:{_GROUPED})", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(rf"-?(?:{_GROUPED_WITH_DOTS})", digits):
        digits = digits.replace(".", "")
    return Fraction(re.sub(r"[ '’_]", "", digits).replace(",", "."))
