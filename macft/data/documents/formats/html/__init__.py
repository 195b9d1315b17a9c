"""Turns HTML into Markdown: a page's headings, paragraphs, lists, tables and code, without its menus and scripts."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from macft.data.documents.document import Content, UnreadableDocument
from macft.data.documents.formats.decoding import decode_file
from macft.data.documents.formats.html.blocks import MarkdownWriter
from macft.data.documents.formats.html.elements import HEADINGS, one_line

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_NEVER_TEXT = {
    "annotation", "audio", "canvas", "dialog", "iframe", "nav", "noscript", "script", "select", "style", "svg",
    "template", "title", "video",
}  # fmt: skip
_ROLES_AROUND_CONTENT = {"banner", "contentinfo", "navigation", "search"}
_NOT_DISPLAYED = re.compile(r"display\s*:\s*none", re.IGNORECASE)
# A heading's link to itself, or a footnote's link back.
_SYMBOL_LINK = re.compile(r"[¶#§↑↩🔗\s\u200b\ue000-\uf8ff]*")
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)


def read_html(path: Path, encoding: str) -> Content:
    text, is_windows_1252 = decode_file(path, encoding, may_declare_encoding=True)
    return replace(html_content(text), is_windows_1252=is_windows_1252)


def html_content(html: str) -> Content:
    """Converts a page, or only its `main` element if it has one. Its title serves where that has no `h1`."""
    from lxml import etree

    html = _END_OF_PAGE.sub("", html)  # A browser shows what follows these, and lxml would drop it.
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    page = etree.fromstring(html.encode() or b" ", parser)
    if page is None:
        return Content("", [])
    if parser.error_log.filter_from_fatals():  # The parser has stopped, and dropped the rest.
        raise UnreadableDocument("nested too deeply")

    title = one_line(page.findtext("head/title") or "")
    for element in [element for element in page.iter() if _is_beside_content(element)]:
        element.clear(keep_tail=True)
        element.tag = "span"
    main_elements = page.xpath("//*[self::main or @role='main'][normalize-space()]")
    root = page
    if len(main_elements) == 1:
        root = main_elements[0]

    writer = MarkdownWriter()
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
        return element.get("aria-expanded") is None and element.getparent().tag not in HEADINGS
    if tag == "a" and "#" in element.get("href", "") and not len(element):
        return bool(_SYMBOL_LINK.fullmatch(element.text or ""))
    is_hidden = element.get("hidden") in ("", "hidden", "true") or _NOT_DISPLAYED.search(element.get("style", ""))
    return bool(is_hidden) and tag not in ("html", "body") and role not in ("tabpanel", "region")
