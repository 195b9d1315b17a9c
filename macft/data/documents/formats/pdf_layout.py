"""Rebuilds a PDF's headings and paragraphs from its lines, which are all that it stores.

Page numbers and running heads are dropped, a paragraph goes on across a page break, and hyphenated words are rejoined.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from macft.data.documents.document import ITEM, LAST_HEADING, PARAGRAPH, Content, ContentBuilder

LEADER = "…"
"""What stands for a row of dots, as in a table of contents."""

# Running heads lie within this share of the page's height from its top or its bottom.
_MARGIN = 0.09
_MIN_PAGES_OF_A_RUNNING_HEAD = 3
_MIN_SHARE_OF_NUMBERED_PAGES = 1 / 3
_HEADING_SIZE_RATIO = 1.15
_MAX_HEADING_CHARACTERS = 200
# How far apart the lines of a paragraph are, in units of the font size. The most is double spacing.
_USUAL_LEADING = 1.2
_MAX_LEADING = 2.4
_PARAGRAPH_GAP_RATIO = 1.2
# A line that is shorter than this share of a full one was ended on purpose.
_SHORT_LINE = 0.7

_BARE_PAGE_NUMBER = re.compile(r"\W*(?:[^\W\d]{1,8}\.? ?)?(\d{1,5})(?: ?(?:/|[^\W\d]{1,4}) ?\d{1,5})?\W*")
_NUMBER = re.compile(r"\b\d{1,5}\b")
_BULLET = re.compile(r"[•◦▪■●○‣] ?")
_ITEM_MARKER = re.compile(rf"{_BULLET.pattern}|[-–*] |\(?(\d{{1,2}}|[a-z])[.)] ")
_SENTENCE_END = re.compile(r"[.!?:。！？][\"'”’)\]]?$")
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_SCRIPT_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_SECTION_NUMBER = re.compile(r"^[\d.]+ ")


class Line(NamedTuple):
    """A line of text. Its coordinates are in points, from the page's lower left corner."""

    text: str
    page: int
    left: float
    right: float
    baseline: float
    size: float


class Page(NamedTuple):
    lines: list[Line]
    bottom: float
    top: float
    is_scan: bool
    unknown_characters: int
    """How many of its characters stand for no letter."""


@dataclass(frozen=True)
class _Typography:
    """What a document's ordinary text is like."""

    size: float
    leading: float
    """The distance between two lines of a paragraph, in units of the font size."""
    width: float
    """The width of a full line."""


def content_of_pages(pages: list[Page], bookmarks: Mapping[str, int]) -> Content:
    """Joins the pages' lines into blocks. `bookmarks` has the titles in the PDF's outline, with their depths from 0."""
    typography = _typography([line for page in pages for line in page.lines])
    furniture = _page_furniture(pages, typography)
    lines = [line for page in pages for line in page.lines if line not in furniture]
    paragraphs = list(_paragraphs(lines, typography))
    heading_levels = _heading_levels(paragraphs, typography, bookmarks)
    vocabulary = _vocabulary(lines)

    builder = ContentBuilder()
    page_starts: list[int] = []
    follows_item = False
    for paragraph, heading_level in zip(paragraphs, heading_levels):
        pieces = list(_joined_lines(paragraph, typography, vocabulary))
        is_item = not heading_level and bool(_ITEM_MARKER.match(pieces[0]))
        if _BULLET.match(pieces[0]):
            pieces[0] = _BULLET.sub("- ", pieces[0], count=1)
        text = "".join(pieces)
        if heading_level:
            builder.add_heading(text.replace("\n", " "), heading_level)
        elif is_item and follows_item:
            builder.add(text, ITEM)
        else:
            builder.add(text, PARAGRAPH)
        follows_item = is_item

        position = builder.blocks[-1].start
        for line, piece in zip(paragraph, pieces):
            page_starts += [position] * (line.page + 1 - len(page_starts))
            position += len(piece)
    return Content(builder.text, builder.blocks, page_starts=page_starts)


def _typography(lines: list[Line]) -> _Typography:
    characters_by_size: Counter[float] = Counter()
    for line in lines:
        characters_by_size[line.size] += len(line.text)
    size = characters_by_size.most_common(1)[0][0]

    # A line that ends no sentence is followed by one of its own paragraph.
    leadings = Counter({_USUAL_LEADING: 0})
    for line, next_line in pairwise(lines):
        leading = (line.baseline - next_line.baseline) / max(size, 1)
        if line.size == next_line.size == size and 1 <= leading <= _MAX_LEADING and not _ends_sentence(line):
            leadings[round(leading, 1)] += 1
    usual_leading, _ = leadings.most_common(1)[0]

    widths = sorted(line.right - line.left for line in lines if line.size == size)
    return _Typography(size, usual_leading, width=widths[len(widths) * 4 // 5])


def _ends_sentence(line: Line) -> bool:
    return bool(_SENTENCE_END.search(line.text))


# Page numbers and running heads.


def _page_furniture(pages: list[Page], typography: _Typography) -> set[Line]:
    """Returns the page numbers and the running heads. One whose text occurs nowhere else stays on its first page."""
    numbered: dict[tuple[int, int], list[Line]] = {}
    repeated: dict[tuple[int, str], list[Line]] = {}
    for page in pages:
        margin = _MARGIN * (page.top - page.bottom)
        for line in _outermost_lines(page, typography):
            is_in_margin = not page.bottom + margin < line.baseline < page.top - margin
            height = round(line.baseline)
            if is_in_margin:
                repeated.setdefault((height, line.text), []).append(line)
            if is_in_margin or _BARE_PAGE_NUMBER.fullmatch(line.text):
                for number in set(_NUMBER.findall(line.text)):  # A page's number keeps step with its index.
                    numbered.setdefault((height, int(number) - line.page), []).append(line)

    furniture = set()
    for lines in numbered.values():
        are_bare = all(_BARE_PAGE_NUMBER.fullmatch(line.text) for line in lines)
        is_common = len(lines) >= max(2, _MIN_SHARE_OF_NUMBERED_PAGES * len(pages))
        if is_common and (are_bare or len(lines) >= _MIN_PAGES_OF_A_RUNNING_HEAD):
            furniture.update(lines)
    occurrences = Counter(line.text for page in pages for line in page.lines)
    for (_, text), lines in repeated.items():
        if len(lines) >= min(_MIN_PAGES_OF_A_RUNNING_HEAD, len(pages)):
            occurs_elsewhere = occurrences[text] > len(lines) > 1
            furniture.update(lines[1:])
            if occurs_elsewhere:
                furniture.add(lines[0])
    return furniture


def _outermost_lines(page: Page, typography: _Typography) -> Iterator[Line]:
    """Yields the lines at a page's very top and very bottom, if they stand apart and are no larger than the text."""
    baselines = sorted({round(line.baseline) for line in page.lines})
    if len(baselines) < 2:
        return
    min_gap = _PARAGRAPH_GAP_RATIO * typography.leading * typography.size
    for outermost, neighbour in ((baselines[0], baselines[1]), (baselines[-1], baselines[-2])):
        if abs(outermost - neighbour) > min_gap:
            for line in page.lines:
                if round(line.baseline) == outermost and line.size < _HEADING_SIZE_RATIO * typography.size:
                    yield line


# Paragraphs and headings.


def _paragraphs(lines: list[Line], typography: _Typography) -> Iterator[list[Line]]:
    paragraph = lines[:1]
    for previous, line in pairwise(lines):
        if _starts_paragraph(previous, line, typography):
            yield paragraph
            paragraph = []
        paragraph.append(line)
    if paragraph:
        yield paragraph


def _starts_paragraph(previous: Line, line: Line, typography: _Typography) -> bool:
    size = max(previous.size, line.size)
    if size > _HEADING_SIZE_RATIO * min(previous.size, line.size) or _BULLET.match(line.text):
        return True
    is_short = _is_short(previous, typography)
    if _ITEM_MARKER.match(line.text) and (is_short or _ends_sentence(previous)):
        return True
    gap = previous.baseline - line.baseline
    if line.page != previous.page or gap < -size:  # It is the first line of a page or of a column.
        is_continued = line.text[0].islower() or not (is_short or _ends_sentence(previous))
        return not is_continued
    if gap > _PARAGRAPH_GAP_RATIO * typography.leading * size:
        return True
    is_indented = line.left > previous.left + size
    return _ends_sentence(previous) and (is_short or is_indented)


def _is_short(line: Line, typography: _Typography) -> bool:
    return line.right - line.left < _SHORT_LINE * typography.width


def _heading_levels(paragraphs: list[list[Line]], typography: _Typography, bookmarks: Mapping[str, int]) -> list[int]:
    """Returns each paragraph's level as a heading, or 0. A heading is larger than the text, or is in the outline."""
    texts = [" ".join(line.text for line in paragraph) for paragraph in paragraphs]
    sizes = [round(paragraph[0].size) for paragraph in paragraphs]
    large_sizes = {
        size
        for size, text in zip(sizes, texts)
        if size >= _HEADING_SIZE_RATIO * typography.size and len(text) <= _MAX_HEADING_CHARACTERS
    }
    level_of_size = {size: level for level, size in enumerate(sorted(large_sizes, reverse=True), 1)}
    level_of_title = {_plain_title(title): len(large_sizes) + 1 + depth for title, depth in bookmarks.items()}

    levels = []
    for size, text in zip(sizes, texts):
        level = level_of_size.get(size) or level_of_title.get(_plain_title(text), 0)
        is_heading = len(text) <= _MAX_HEADING_CHARACTERS and _WORD.search(text) and f" {LEADER} " not in text
        levels.append(min(level, LAST_HEADING) if is_heading else 0)
    return levels


def _plain_title(text: str) -> str:
    return _SECTION_NUMBER.sub("", " ".join(text.casefold().split()))


# Joining lines.


def _vocabulary(lines: list[Line]) -> set[str]:
    """Returns the words of the document, in lower case, without the halves of those that a line break parts."""
    text = "\n".join(line.text for line in lines).lower()
    words = set()
    for match in _WORD.finditer(text):
        is_half = text.startswith("-\n", match.end()) or text.endswith("-\n", 0, match.start())
        if not is_half:
            words.add(match[0])
    return words


def _joined_lines(paragraph: list[Line], typography: _Typography, vocabulary: set[str]) -> Iterator[str]:
    """Yields each line's text, with what joins it to the next."""
    for line, next_line in pairwise(paragraph):
        text = line.text
        ends_in_hyphen = text.endswith("-") and text[-2:-1].isalnum()
        if ends_in_hyphen and _keeps_hyphen(text, next_line.text, vocabulary):
            yield text
        elif ends_in_hyphen:
            yield text[:-1]
        elif _is_short(line, typography):  # As in a table, an address or code.
            yield text + "\n"
        elif _SCRIPT_WITHOUT_SPACES.match(text[-1]):
            yield text
        else:
            yield text + " "
    yield paragraph[-1].text


def _keeps_hyphen(text: str, next_text: str, vocabulary: set[str]) -> bool:
    """Tells a compound such as "well-known" from a hyphenated word, by how the document spells it elsewhere."""
    first_halves = _WORD.findall(text.rpartition(" ")[2])
    second_half = _WORD.match(next_text)
    if not second_half or not text[-2].isalpha() or not first_halves:
        return True
    first = first_halves[-1].lower()
    second = second_half[0].lower()
    if first + second in vocabulary:
        return False
    starts_a_name = next_text[0].isupper() and not text[-2].isupper()
    return starts_a_name or f"{first}-{second}" in vocabulary or {first, second} <= vocabulary
