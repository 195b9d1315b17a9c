"""Turns HTML into Markdown: a page's headings, paragraphs, lists, tables and code, without its menus and scripts."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from macft.data.documents.document import ITEM, PARAGRAPH, Content, ContentBuilder, UnreadableDocument, check_length
from macft.data.documents.formats.decoding import decode_file

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_LISTS = ("ul", "ol", "menu")
_BLOCKS = {
    *_HEADINGS, *_LISTS, "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details",
    "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main",
    "p", "pre", "section", "summary", "table", "td", "th", "tr",
}  # fmt: skip
# The marks on both sides of inline elements. Without its mark, struck-out text would pass for true.
_MARKS = {"code": "`", "del": "~~", "s": "~~", "strike": "~~"}

_NEVER_TEXT = {
    "annotation", "audio", "canvas", "dialog", "iframe", "nav", "noscript", "script", "select", "style", "svg",
    "template", "title", "video",
}  # fmt: skip
_ROLES_AROUND_CONTENT = {"banner", "contentinfo", "navigation", "search"}
_NOT_DISPLAYED = re.compile(r"display\s*:\s*none", re.IGNORECASE)
# A heading's link to itself, or a footnote's link back.
_SYMBOL_LINK = re.compile(r"[¶#§↑↩🔗\s\u200b\ue000-\uf8ff]*")
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
_SPACES = re.compile(r"\s+")
_INVISIBLE = dict.fromkeys(map(ord, "\xad\u200b\ufeff"))
_MAX_SPAN = 50
_MAX_INDENT = 40


def read_html(path: Path, encoding: str) -> Content:
    text, is_windows_1252 = decode_file(path, encoding, may_declare_encoding=True)
    return replace(html_content(text), is_windows_1252=is_windows_1252)


def html_content(html: str) -> Content:
    """Converts a page, or only its `main` element if it has one. Its title serves where that has no `h1`."""
    from lxml import etree

    html = _END_OF_PAGE.sub("", html)  # A browser shows what follows these, and lxml would drop it.
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    page = etree.fromstring(html.encode(), parser) if html.strip() else None
    if page is None:
        return Content("", [])
    if parser.error_log.filter_from_fatals():  # The parser has stopped, and dropped the rest.
        raise UnreadableDocument("nested too deeply")

    title = _one_line(page.findtext("head/title") or "")
    for element in [element for element in page.iter() if _is_beside_content(element)]:
        element.clear(keep_tail=True)
        element.tag = "span"
    main_elements = page.xpath("//*[self::main or @role='main'][normalize-space()]")
    root = main_elements[0] if len(main_elements) == 1 else page

    writer = _MarkdownWriter()
    if title and not root.xpath(".//h1[normalize-space()]") and root.xpath("normalize-space()"):
        writer.builder.add_heading(title, 1)
    writer.write(root)
    return Content(writer.builder.text, writer.builder.blocks)


def _is_beside_content(element: "Element") -> bool:
    """Tells whether an element is a part of the site around a page, or is never shown."""
    tag = element.tag
    role = element.get("role")
    if tag in _NEVER_TEXT or role in _ROLES_AROUND_CONTENT:
        return True
    if tag in ("header", "footer"):  # An article's own are a part of it.
        is_in_article = next(element.iterancestors("article", "main", "section", "blockquote"), None) is not None
        return not is_in_article and element.find(".//h1") is None
    if tag == "button":  # One that unfolds a section is its heading, as a question in an FAQ is.
        return element.get("aria-expanded") is None and element.getparent().tag not in _HEADINGS
    if tag == "a" and "#" in element.get("href", "") and not len(element):
        return bool(_SYMBOL_LINK.fullmatch(element.text or ""))
    is_hidden = element.get("hidden") in ("", "hidden", "true") or _NOT_DISPLAYED.search(element.get("style", ""))
    return bool(is_hidden) and tag not in ("html", "body") and role not in ("tabpanel", "region")


@dataclass
class _OpenList:
    next_number: int | None
    """None for a list with bullets."""
    indent: str
    """The indent of its items' markers."""
    marker: str = ""
    """The marker of the current item."""


class _MarkdownWriter:
    """Walks through elements in their order, without recursion, and writes each block as it ends."""

    def __init__(self) -> None:
        self.builder = ContentBuilder()
        self._inline: list[str] = []
        self._lists: list[_OpenList] = []
        self._is_marker_due = False
        self._follows_item = False

    def write(self, root: "Element") -> None:
        from lxml import etree

        walk = etree.iterwalk(root, events=("start", "end"))
        for event, element in walk:
            if event == "end":
                self._close(element)
                if element is not root:
                    self._add_text(element.tail)
            elif self._write_whole(element):
                walk.skip_subtree()
            else:
                self._open(element)
                self._add_text(element.text)
        self._end_block()

    def _write_whole(self, element: "Element") -> bool:
        """Writes a heading, a block of code or a table of data, and tells whether the element is one."""
        if element.tag in _HEADINGS:
            self._end_block()
            text = _text_in_one_line(element)
            if text:
                self.builder.add_heading(text, int(element.tag[1]))
        elif element.tag == "pre":
            self._end_block()
            self._add_lines(_code_lines(element))
        elif element.tag == "table" and not _is_for_layout(element):
            self._end_block()
            for caption in element.iter("caption"):
                self._add_text(_text_in_one_line(caption))
                self._end_block()
            self._add_lines(_table_lines(element))
        else:
            return False
        self._follows_item = False
        return True

    def _open(self, element: "Element") -> None:
        if element.tag in _BLOCKS:
            self._end_block()
        self._inline.append(_opening_mark(element))
        if element.tag in _LISTS:
            first_number = _number(element.get("start"), 1) if element.tag == "ol" else None
            self._lists.append(_OpenList(first_number, self._indent))
        elif element.tag == "li" and self._lists:
            current = self._lists[-1]
            current.marker = "- "
            if current.next_number is not None:
                current.marker = f"{current.next_number}. "
                current.next_number += 1
            self._is_marker_due = True

    def _close(self, element: "Element") -> None:
        self._inline.append(_closing_mark(element))
        if element.tag in _BLOCKS:
            self._end_block()
        if element.tag in _LISTS:
            self._lists.pop()
            self._follows_item &= bool(self._lists)

    @property
    def _indent(self) -> str:
        """The indent of the text within the current item."""
        if not self._lists:
            return ""
        current = self._lists[-1]
        return (current.indent + " " * len(current.marker))[:_MAX_INDENT]

    def _add_text(self, text: str | None) -> None:
        if text:
            self._inline.append(_SPACES.sub(" ", text))

    def _end_block(self) -> None:
        lines = [line for line in map(_one_line, "".join(self._inline).split("\n")) if line]
        self._inline = []
        if not lines:
            return
        opening = self._indent
        if self._is_marker_due and self._lists:
            opening = self._lists[-1].indent + self._lists[-1].marker
        level = ITEM if self._follows_item else PARAGRAPH
        self.builder.add(opening + f"\n{self._indent}".join(lines), level)
        self._is_marker_due = False
        self._follows_item = bool(self._lists)

    def _add_lines(self, lines: list[str]) -> None:
        for number, line in enumerate(lines):
            self.builder.add(line, ITEM if number else PARAGRAPH)


def _opening_mark(element: "Element") -> str:
    if element.tag == "br":
        return "\n"
    if element.tag == "sup" and re.match(r"[-−+]?\d", element.text or ""):  # Or else 10³ would read as 103.
        return "^"
    return _closing_mark(element)


def _closing_mark(element: "Element") -> str:
    if element.text or len(element):
        return _MARKS.get(element.tag, "")
    return ""


def _one_line(text: str) -> str:
    return " ".join(text.translate(_INVISIBLE).split())


def _text_in_one_line(root: "Element") -> str:
    """Returns the text of a heading or a cell, with a space between any blocks that it holds."""
    from lxml import etree

    parts = []
    for event, element in etree.iterwalk(root, events=("start", "end")):
        if element.tag in _BLOCKS:
            parts.append(" ")
        if event == "start":
            parts += [_opening_mark(element), element.text or ""]
        elif element is not root:
            parts += [_closing_mark(element), element.tail or ""]
    return _one_line("".join(parts))


def _code_lines(element: "Element") -> list[str]:
    for line_break in element.iter("br"):
        line_break.text = "\n"
    code = "".join(element.itertext()).strip("\n").rstrip()
    if not code:
        return []
    fence = "~~~~" if "```" in code else "```"
    lines = code.split("\n")
    # A fence stays with the line of code beside it.
    lines[0] = f"{fence}\n{lines[0]}"
    lines[-1] += f"\n{fence}"
    return lines


def _is_for_layout(table: "Element") -> bool:
    """Tells whether a table only arranges a page, or has text outside its cells. Either is read as plain blocks."""
    if table.get("role") == "presentation" or next(table.iterdescendants("table", "pre", "h1", "h2"), None) is not None:
        return True
    rows = [list(row.iterchildren("td", "th")) for row in table.iter("tr")]
    cells = [*table.iter("caption"), *(cell for row in rows for cell in row)]
    has_columns = any(len(row) > 1 for row in rows)
    return not has_columns or sum(map(_visible_length, cells)) != _visible_length(table)


def _visible_length(element: "Element") -> int:
    return sum(len(word) for text in element.itertext() for word in text.split())


def _table_lines(table: "Element") -> list[str]:
    """Returns a line for each row. A merged cell's text is in its first column, and in each of its rows."""
    lines: list[str] = []
    length = 0
    from_above: dict[int, list[str]] = {}
    for row in table.iter("tr"):
        cells: list[str] = []
        for cell in row.iterchildren("td", "th"):
            while from_above.get(len(cells)):
                cells.append(from_above[len(cells)].pop())
            texts = [_text_in_one_line(cell).replace("|", "\\|")] + [""] * (_span(cell, "colspan") - 1)
            for text in texts:
                from_above[len(cells)] = [text] * (_span(cell, "rowspan") - 1)
                cells.append(text)
        while from_above.get(len(cells)):
            cells.append(from_above[len(cells)].pop())
        length += len(cells) + sum(map(len, cells))
        check_length(length)  # Merged cells make a table's text longer than its HTML.
        if any(cells):
            line = f"| {' | '.join(cells)} |"
            if not lines:
                line += "\n|" + " --- |" * len(cells)
            lines.append(line)
    return lines


def _span(cell: "Element", attribute: str) -> int:
    return min(max(1, _number(cell.get(attribute), 1)), _MAX_SPAN)


def _number(text: str | None, default: int) -> int:
    if text and re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    return default
