"""Writes HTML's headings, paragraphs, lists and code as the blocks of Markdown."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from macft.data.documents.document import ITEM, PARAGRAPH, ContentBuilder
from macft.data.documents.formats.html.elements import (
    BLOCKS,
    HEADINGS,
    LISTS,
    attribute_number,
    closing_mark,
    one_line,
    opening_mark,
    text_in_one_line,
)
from macft.data.documents.formats.html.tables import is_for_layout, table_lines

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_SPACES = re.compile(r"\s+")
_MAX_INDENT = 40


@dataclass
class _OpenList:
    next_number: int | None
    """None for a list with bullets."""
    indent: str
    """The indent of its items' markers."""
    marker: str = ""
    """The marker of the current item."""


class MarkdownWriter:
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
        if element.tag in HEADINGS:
            self._end_block()
            text = text_in_one_line(element)
            if text:
                self.builder.add_heading(text, int(element.tag[1]))
        elif element.tag == "pre":
            self._end_block()
            self._add_lines(_code_lines(element))
        elif element.tag == "table" and not is_for_layout(element):
            self._end_block()
            for caption in element.iter("caption"):
                self._add_text(text_in_one_line(caption))
                self._end_block()
            self._add_lines(table_lines(element))
        else:
            return False
        self._follows_item = False
        return True

    def _open(self, element: "Element") -> None:
        if element.tag in BLOCKS:
            self._end_block()
        self._inline.append(opening_mark(element))
        if element.tag in LISTS:
            first_number = None
            if element.tag == "ol":
                first_number = attribute_number(element.get("start"), 1)
            self._lists.append(_OpenList(first_number, self._indent))
        elif element.tag == "li" and self._lists:
            current = self._lists[-1]
            current.marker = "- "
            if current.next_number is not None:
                current.marker = f"{current.next_number}. "
                current.next_number += 1
            self._is_marker_due = True

    def _close(self, element: "Element") -> None:
        self._inline.append(closing_mark(element))
        if element.tag in BLOCKS:
            self._end_block()
        if element.tag in LISTS:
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
        lines = [line for line in map(one_line, "".join(self._inline).split("\n")) if line]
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
