"""Reads the lines of a PDF's pages with PDFium. `pdf_layout` makes headings and paragraphs of them."""

import ctypes
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from macft.data.documents.document import Content, UnreadableDocument, check_length
from macft.data.documents.formats.decoding import open_binary
from macft.data.documents.formats.pdf_layout import LEADER, Line, Page, content_of_pages

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument, PdfPage, PdfTextPage

MAX_PAGES = 20_000

# A page with a picture and no more text than this, such as a page number or a scanner's name, is a scan.
_MAX_CHARACTERS_OF_A_SCAN = 30
_MIN_PICTURE_SHARE_OF_A_SCAN = 0.5
_MAX_UNKNOWN_SHARE = 0.3

# PDFium puts U+FFFE or U+0002 in the place of a hyphen at a line's end, and of that line break.
_LINE = re.compile(r"[^\s\ufffe\x02][^\r\n\ufffe\x02]*[\ufffe\x02]?")
_LINE_END_HYPHEN = re.compile(r"[\ufffe\x02\xad]$")
# Word writes a bullet as a private character of its symbol font.
_PRIVATE_BULLET = re.compile(r"^[\uf000-\uf8ff\x7f](?= )")
_DOTS = re.compile(r"(?:\. ?){6,}")
_UNKNOWN = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd\uffff]")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}


def read_pdf(path: Path, encoding: str) -> Content:
    """Reads the text that a PDF holds as text. It does no OCR."""
    import pypdfium2

    with open_binary(path) as file:
        try:
            pdf = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise UnreadableDocument("locked with a password") from error
            raise
        with closing(pdf):
            pages = list(_read_pages(pdf))
            bookmarks = {bookmark.get_title(): bookmark.level for bookmark in pdf.get_toc()}

    character_count = sum(len(line.text) for page in pages for line in page.lines)
    if sum(page.unknown_characters for page in pages) > _MAX_UNKNOWN_SHARE * character_count:
        raise UnreadableDocument("in fonts that do not say which letters they show. Such a PDF needs OCR first")
    if all(page.is_scan or not page.lines for page in pages):
        raise UnreadableDocument("no text. A scan needs OCR first")
    return replace(content_of_pages(pages, bookmarks), scanned_pages=sum(page.is_scan for page in pages))


def _read_pages(pdf: "PdfDocument") -> Iterator[Page]:
    if len(pdf) > MAX_PAGES:
        raise UnreadableDocument(f"over the limit of {MAX_PAGES:,} pages")
    character_count = 0
    for index in range(len(pdf)):
        with closing(pdf[index]) as page, closing(page.get_textpage()) as text_page:
            character_count += text_page.count_chars()
            check_length(character_count)
            text = text_page.get_text_range(errors="replace")
            _, bottom, _, top = page.get_bbox()
            yield Page(
                lines=list(_lines(text_page, text, index)),
                bottom=bottom,
                top=top,
                is_scan=len(text.strip()) <= _MAX_CHARACTERS_OF_A_SCAN and _is_mostly_pictures(page),
                unknown_characters=len(_UNKNOWN.findall(text.replace("\x02", ""))),
            )


def _is_mostly_pictures(page: "PdfPage") -> bool:
    from pypdfium2 import raw

    area = 0.0
    for picture in page.get_objects(filter=[raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_FORM], max_depth=1):
        left, bottom, right, top = picture.get_bounds()
        area += (right - left) * (top - bottom)
    return area >= _MIN_PICTURE_SHARE_OF_A_SCAN * math.prod(page.get_size())


def _lines(text_page: "PdfTextPage", text: str, page_index: int) -> Iterator[Line]:
    """Yields a page's lines in PDFium's order, each measured at its first and its last character."""
    from pypdfium2 import raw

    position = 0
    utf16_position = 0  # PDFium counts a text in UTF-16.
    for match in _LINE.finditer(text):
        typed = match[0].rstrip()
        start = utf16_position + _utf16_length(text[position : match.start()])
        position = match.start() + len(typed)
        utf16_position = start + _utf16_length(typed)
        cleaned = _cleaned(typed)
        if not cleaned:
            continue
        first = raw.FPDFText_GetCharIndexFromTextIndex(text_page, start)
        last = raw.FPDFText_GetCharIndexFromTextIndex(text_page, utf16_position - 1)
        left, baseline = _origin(text_page, first)
        right, _ = _origin(text_page, last)
        # A drop capital or a footnote's mark changes the size at one end only.
        sizes = sorted(_font_size(text_page, index) for index in (first, (first + last) // 2, last))
        yield Line(cleaned, page_index, left, right, baseline, size=round(sizes[1], 1))


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _cleaned(text: str) -> str:
    text = _LINE_END_HYPHEN.sub("-", text)
    text = _PRIVATE_BULLET.sub("•", text)
    text = _DOTS.sub(f" {LEADER} ", text)
    text = _UNKNOWN.sub("", text).replace("\xad", "").translate(_LIGATURES)
    return " ".join(text.split())


def _origin(text_page: "PdfTextPage", index: int) -> tuple[float, float]:
    from pypdfium2 import raw

    x = ctypes.c_double()
    y = ctypes.c_double()
    raw.FPDFText_GetCharOrigin(text_page, index, x, y)
    return x.value, y.value


def _font_size(text_page: "PdfTextPage", index: int) -> float:
    """Returns the size as it is shown. Many PDFs set every font at size 1, and scale it with the text matrix."""
    from pypdfium2 import raw

    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page, index, matrix)
    return float(raw.FPDFText_GetFontSize(text_page, index) * math.hypot(matrix.c, matrix.d))
