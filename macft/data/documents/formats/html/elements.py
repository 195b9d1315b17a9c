"""Tells the kinds of HTML element apart, and writes the text within a block."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
LISTS = ("ul", "ol", "menu")
BLOCKS = {
    *HEADINGS, *LISTS, "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details",
    "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main",
    "p", "pre", "section", "summary", "table", "td", "th", "tr",
}  # fmt: skip
# The marks on both sides of inline elements. Without its mark, struck-out text would pass for true.
_MARKS = {"code": "`", "del": "~~", "s": "~~", "strike": "~~"}
_INVISIBLE = dict.fromkeys(map(ord, "\xad\u200b\ufeff"))


def opening_mark(element: "Element") -> str:
    """Returns what Markdown writes before an inline element's text."""
    if element.tag == "br":
        return "\n"
    if element.tag == "sup" and re.match(r"[-−+]?\d", element.text or ""):  # Or else 10³ would read as 103.
        return "^"
    return closing_mark(element)


def closing_mark(element: "Element") -> str:
    if element.text or len(element):
        return _MARKS.get(element.tag, "")
    return ""


def one_line(text: str) -> str:
    return " ".join(text.translate(_INVISIBLE).split())


def text_in_one_line(root: "Element") -> str:
    """Returns the text of a heading or a cell, with a space between any blocks that it holds."""
    from lxml import etree

    parts = []
    for event, element in etree.iterwalk(root, events=("start", "end")):
        if element.tag in BLOCKS:
            parts.append(" ")
        if event == "start":
            parts += [opening_mark(element), element.text or ""]
        elif element is not root:
            parts += [closing_mark(element), element.tail or ""]
    return one_line("".join(parts))


def attribute_number(text: str | None, default: int) -> int:
    if text and re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    return default
