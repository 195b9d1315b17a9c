"""The `number` scorer. It is a reward too, so no wrong answer may match."""

import random
from fractions import Fraction

import pytest

from macft.tasks.scoring.scorers import open_scorer

number = open_scorer("number")

# In each line, every spelling is the same number, and no two lines have the same.
SAME = [
    ["3/4", r"\frac{3}{4}", r"$\dfrac34$", "0.75", "0,75", "¾", "75%", r"\boxed{\frac{6}{8}}", "3 / 4", "7.5e-1"],
    ["1/4", r"\frac{1}{4}", ".25", "¼"],
    ["-3/4", r"-\frac{3}{4}", r"\frac{-3}{4}", "−0.75"],
    ["4", "It is 4.", "4.00", "2^2", "**4**", "#### 4", "x = 4", "４"],
    ["2/9", r"\tfrac{2}{9}"],
    ["5/9"],
    ["9", "3²"],
    ["7,5", "7.5", "7 1/2", "7½", r"7\frac{1}{2}", "٧٫٥"],
    ["2,5", "2.5"],
    ["5"],
    ["7250", "7,250", "7{,}250", "7 250", r"7\,250", "7.25e3", r"7.25 \times 10^{3}", "7,25×10³", "7.250,00"],
    ["250"],
    ["42", "४२", "٤٢", "๔๒", "42 apples", "$42", r"\boxed{42} after 3 tries", r"42\text{ cm}", "42 cm²"],
    ["1500000", "1.5 million", "1,500,000", "15,00,000", "1.500.000", "150万", "1.5E+6"],
    ["1.5"],
    ["3"],
    ["1000", "10^3", "1e3"],
    ["0.001", "10^{-3}", "1e-3"],
    ["-3", "minus 3"],
    ["2"],
    ["10:30"],
    ["30"],
]


@pytest.mark.parametrize("spellings", SAME, ids=lambda spellings: spellings[0])
def test_a_number_matches_its_own_spellings_and_no_other_number(spellings):
    for expected in spellings:
        assert number.can_score(expected), expected
        assert number(spellings[0], expected, None) == number(expected, spellings[0], None) == 1, expected
        wrong = [other for line in SAME if line is not spellings for other in line if number(other, expected, None)]
        assert not wrong, expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        *(
            (part, "2")
            for part in (r"\sqrt{2}", "√2", "x + 2", "x^2", r"2\pi", "2x", "log(2)", "(1, 2)", "CO2", "x < 2")
        ),
        (r"\frac{\sqrt{3}}{2}", "2"),
        (r"\boxed{1, 2}", "2"),
        (r"\boxed{3} or 2", "2"),
        (r"2 is \boxed{2", "2"),
        ("5 km", "5 m"),
        ("5 m²", "5 m"),
        ("5 km/h", "5 km"),
        ("$5", "€5"),
        ("50%", "0.5%"),
        ("0.33", "1/3"),
        ("1/0", "0"),
        ("1e999999999", "1"),
        ("9" * 100_000, "9"),
    ],
    ids=lambda text: text[:20],
)
def test_a_part_or_another_unit_is_no_match(answer, expected):
    assert number(answer, expected, None) == 0


@pytest.mark.parametrize("expected", [r"\sqrt{2}", r"\frac{\pi}{2}", "(1, 2)", "3, 5", "x^2 + 1", "none"])
def test_a_row_whose_own_answer_cannot_be_read_whole_is_not_scored(expected):
    assert not number.can_score(expected)


def test_random_numbers_match_only_when_they_are_equal():
    draw = random.Random(0)
    forms = [
        lambda a, b: (f"{a}/{b}", Fraction(a, b)),
        lambda a, b: (rf"\frac{{{a}}}{{{b}}}", Fraction(a, b)),
        lambda a, b: (f"{a},{b}", a + Fraction(b, 10)),
        lambda a, b: (f"-{a}.{b}", -a - Fraction(b, 10)),
        lambda a, b: (f"{a}e{b}", a * 10**b),
        lambda a, b: (f"{a}^{{{b}}}", a**b),
        lambda a, b: (f"{a},00{b}", 1000 * a + b),
        lambda a, b: (chr(0x966 + b), b),
    ]
    for _ in range(3000):
        (number_text, value), (expected, right) = (
            draw.choice(forms)(draw.randint(1, 4), draw.randint(1, 4)) for _ in range(2)
        )
        answer = draw.choice(["{}", "So 12 gives {}.", "It is ${}$", r"\boxed{{{}}}", "{} apples"]).format(number_text)
        assert number(answer, expected, None) == (value == right), (answer, expected)
