"""Finds where a row's spans lie in its text. Not every tool counts characters as Python does."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from macft.data.reading.rows import SkipRow
from macft.data.reading.tag_schemes import Span

# JavaScript counts an emoji as two UTF-16 code units.
_PAST_ONE_CODE_UNIT = re.compile("[\U00010000-\U0010ffff]")
# A table that was written on Windows has had two characters for each line break.
_LINE_BREAK = re.compile(r"(?<!\r)\n")

Quote = str | None
"""The text that a span says it covers, if it says so."""


def located(spans: list[Span], quotes: Sequence[Quote], text: str) -> list[Span]:
    """Returns the spans in code points, without white space at their ends. A row whose spans do not fit is skipped."""
    if not all(_fits(span, quote, text) for span, quote in zip(spans, quotes)):
        spans = _in_code_points(spans, quotes, text)
    return [_trimmed(span, text) for span in spans]


def cuts_a_word(text: str, offset: int) -> bool:
    """Tells whether an offset lies inside a word, in a script where that shows."""
    if not 0 < offset < len(text):
        return False
    return _is_cased_or_digit(text[offset - 1]) and _is_cased_or_digit(text[offset])


def without_overlaps(spans: list[Span]) -> list[Span]:
    """Of spans that overlap, keeps the longer, since a word has only one tag. They are returned in the text's order."""
    is_taken = bytearray(max((span.end for span in spans), default=0))
    kept = []
    for span in sorted(spans, key=_length, reverse=True):
        if is_taken.find(1, span.start, span.end) < 0:
            is_taken[span.start : span.end] = b"\1" * _length(span)
            kept.append(span)
    return sorted(kept)


def _length(span: Span) -> int:
    return span.end - span.start


def _in_code_points(spans: list[Span], quotes: Sequence[Quote], text: str) -> list[Span]:
    """Converts the offsets, if the spans' own texts or the edges of the words show how they were counted."""
    readings = [_recounted(spans, text, pattern) for pattern in (_PAST_ONE_CODE_UNIT, _LINE_BREAK)]
    for reading in readings:
        if all(_fits_exactly(span, quote, text) for span, quote in zip(reading, quotes)):
            return reading

    # Spans that a model proposed and a person completed may have been counted in different ways.
    with_inclusive_ends = [span._replace(end=span.end + 1) for span in spans]
    candidates = zip(spans, *readings, with_inclusive_ends)
    return [_first_with_text(each, quote, text) for each, quote in zip(candidates, quotes)]


def _recounted(spans: list[Span], text: str, counted_twice: re.Pattern[str]) -> list[Span]:
    """Converts offsets in which each character that matches the pattern counts as two."""
    positions = []
    for earlier_matches, match in enumerate(counted_twice.finditer(text)):
        positions.append(match.start() + earlier_matches)

    recounted = []
    for span in spans:
        start = span.start - bisect_left(positions, span.start)
        end = span.end - bisect_left(positions, span.end)
        recounted.append(Span(start, end, span.label))
    return recounted


def _first_with_text(candidates: Sequence[Span], quote: Quote, text: str) -> Span:
    """Returns the first reading of a span that covers its own text. With no such text, it stays as it is written."""
    for span in candidates:
        if quote is None or _fits(span, quote, text):
            return span
    raise SkipRow("a span's own text is not what lies between its start and its end")


def _fits(span: Span, quote: Quote, text: str) -> bool:
    """Tells whether a span covers its own text or, if it has none, whole words."""
    if quote is not None:
        return _words(text[span.start : span.end]) == _words(quote)
    if span.end > len(text):
        return False
    return not cuts_a_word(text, span.start) and not cuts_a_word(text, span.end)


def _fits_exactly(span: Span, quote: Quote, text: str) -> bool:
    """Also requires that there is no white space at its ends, since offsets are converted only on good evidence."""
    covered = text[span.start : span.end]
    return covered == covered.strip() and _fits(span, quote, text)


def _words(text: str) -> list[str]:
    """Splits at white space. In a span's own text, Label Studio writes a line break as a backslash and an n."""
    return text.replace("\\n", " ").split()


def _is_cased_or_digit(character: str) -> bool:
    return character.islower() or character.isupper() or character.isdecimal()


def _trimmed(span: Span, text: str) -> Span:
    """Returns a span without the white space at its ends."""
    if not 0 <= span.start < span.end <= len(text):
        raise SkipRow("a span is empty, or lies outside the text")
    covered = text[span.start : span.end]
    start = span.end - len(covered.lstrip())
    end = start + len(covered.strip())
    return Span(start, end, span.label)
