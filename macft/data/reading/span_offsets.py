"""Finds where a row's spans lie in its text. Not every tool counts characters as Python does."""

import re
from bisect import bisect_left
from typing import NamedTuple, Self

from macft.data.reading.rows import SkipRow
from macft.data.reading.tag_schemes import Span

# JavaScript counts an emoji as two UTF-16 code units.
_PAST_ONE_CODE_UNIT = re.compile("[\U00010000-\U0010ffff]")
# A table that was written on Windows has had two characters for each line break.
_LINE_BREAK = re.compile(r"(?<!\r)\n")


class WrittenSpan(NamedTuple):
    """A span whose offsets are yet to be checked."""

    start: int
    """In whatever units the tool has counted, as is the `end`."""
    end: int
    label: str
    quote: str | None
    """The text that it says it covers, if it says so."""

    def fits(self, text: str) -> bool:
        """Tells whether it covers its own text or, if it has none, whole words."""
        if self.quote is not None:
            return _words(self.covered(text)) == _words(self.quote)
        if self.end > len(text):
            return False
        return not cuts_a_word(text, self.start) and not cuts_a_word(text, self.end)

    def fits_exactly(self, text: str) -> bool:
        """Also requires that it has no white space at its ends, since offsets are converted only on good evidence."""
        covered = self.covered(text)
        return covered == covered.strip() and self.fits(text)

    def covered(self, text: str) -> str:
        """Returns what lies between its start and its end."""
        return text[self.start : self.end]

    def recounted(self, counted_twice: list[int]) -> Self:
        """Converts offsets in which some characters count as two. Their ascending positions are counted so too."""
        return self._replace(
            start=self.start - bisect_left(counted_twice, self.start),
            end=self.end - bisect_left(counted_twice, self.end),
        )


def located(spans: list[WrittenSpan], text: str) -> list[Span]:
    """Returns the spans in code points, without white space at their ends. A row whose spans do not fit is skipped."""
    if not all(span.fits(text) for span in spans):
        spans = _in_code_points(spans, text)
    return [_trimmed(span, text) for span in spans]


def cuts_a_word(text: str, offset: int) -> bool:
    """Tells whether an offset lies inside a word.

    Only letters that have a case count, and digits. Other scripts may have no spaces, or join a preposition to a name.
    """
    if not 0 < offset < len(text):
        return False
    neighbours = text[offset - 1 : offset + 1]
    return all(map(_is_cased_or_digit, neighbours))


def without_overlaps(spans: list[Span]) -> list[Span]:
    """Of spans that overlap, keeps the longer, since a word has only one tag. They are returned in the text's order."""
    last_end = max((span.end for span in spans), default=0)
    # It has a byte for each character, so that the time is linear however the spans are nested.
    is_taken = bytearray(last_end)
    kept = []
    for span in sorted(spans, key=_length, reverse=True):
        if is_taken.find(1, span.start, span.end) < 0:
            is_taken[span.start : span.end] = b"\1" * _length(span)
            kept.append(span)
    return sorted(kept)


def _length(span: Span) -> int:
    """Returns how many characters a span has."""
    return span.end - span.start


def _in_code_points(spans: list[WrittenSpan], text: str) -> list[WrittenSpan]:
    """Converts the offsets, if the spans' own texts or the edges of the words show how they were counted."""
    # One tool has counted all the spans of most rows.
    readings = []
    for pattern in (_PAST_ONE_CODE_UNIT, _LINE_BREAK):
        counted_twice = _positions_if_counted_twice(pattern, text)
        reading = [span.recounted(counted_twice) for span in spans]
        if all(span.fits_exactly(text) for span in reading):
            return reading
        readings.append(reading)

    # Spans that a model proposed and a person completed may have been counted in different ways.
    chosen = []
    for span, *recounted in zip(spans, *readings):
        with_inclusive_end = span._replace(end=span.end + 1)
        chosen.append(_first_with_its_text([span, *recounted, with_inclusive_end], text))
    return chosen


def _positions_if_counted_twice(pattern: re.Pattern[str], text: str) -> list[int]:
    """Returns where each character that matches lies, for a tool that counts each of those as two."""
    matches = pattern.finditer(text)
    return [match.start() + earlier_matches for earlier_matches, match in enumerate(matches)]


def _first_with_its_text(readings: list[WrittenSpan], text: str) -> WrittenSpan:
    """Returns the first reading of a span that covers its own text. With no such text, it stays as it is written."""
    for span in readings:
        if span.quote is None or span.fits(text):
            return span
    raise SkipRow("a span's own text is not what lies between its start and its end")


def _words(text: str) -> list[str]:
    """Splits at white space. In a span's own text, Label Studio writes a line break as a backslash and an n."""
    return text.replace("\\n", " ").split()


def _is_cased_or_digit(character: str) -> bool:
    """Tells whether a character is a digit, or a letter of a script such as Latin, Greek or Cyrillic."""
    return character.islower() or character.isupper() or character.isdecimal()


def _trimmed(span: WrittenSpan, text: str) -> Span:
    """Returns a span without the white space at its ends."""
    if not 0 <= span.start < span.end <= len(text):
        raise SkipRow("a span is empty, or lies outside the text")
    covered = span.covered(text)
    start = span.end - len(covered.lstrip())
    end = start + len(covered.strip())
    return Span(start, end, span.label)
