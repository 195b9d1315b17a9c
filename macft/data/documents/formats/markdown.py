"""Reads Markdown and plain text. Both stay as they were typed, and only their blocks are looked for."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from macft.data.documents.document import ITEM, PARAGRAPH, Block, Content, check_length
from macft.data.documents.formats.decoding import decode_file

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

# YAML lies between dashes, and TOML between plus signs.
_FRONT_MATTER = re.compile(r"\A\s*+(---|\+\+\+)[ \t]*\n((?:.*\n){0,1000}?)(?:\1|\.\.\.)[ \t]*$", re.MULTILINE)
# A line of front matter is empty, indented, a comment, an item, a TOML table or a key. A sentence is none of those.
_METADATA_LINE = re.compile(r"$|[\s#\[\]-]|[\"']?[\w.-]+(?: [\w.-]+){0,2}[\"']? *[:=]")
_METADATA_KEY = re.compile(r"^[\w.-]+ *[:=]", re.MULTILINE)
_TITLE = re.compile(r"^title *[:=] *[\"']?([^\s>|\"'].*)", re.MULTILINE | re.IGNORECASE)
# Some editors store a picture in the text itself.
_EMBEDDED_DATA = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{200,}")
_AFTER_EMPTY_LINE = re.compile(r"\n(?:[ \t\f]*+\n)++")
_CODE = ("fence", "code_block")


def read_markdown(path: Path, encoding: str) -> Content:
    """Reads a Markdown file. Of its front matter only the title is kept, as a heading if the text opens with none."""
    whole_text, is_windows_1252 = decode_file(path, encoding)
    front_matter_end, title = _front_matter(whole_text)
    text, first_line = _trimmed(whole_text, front_matter_end)
    text = _EMBEDDED_DATA.sub("", text)
    check_length(len(text))
    blocks = list(_markdown_blocks(text))
    opens_with_title = bool(blocks) and (blocks[0].level == 1 or blocks[0].heading == title)
    if text and title and not opens_with_title:
        heading = f"# {title}\n\n"
        text = heading + text
        blocks = [Block(0, 1, title), *(block._replace(start=block.start + len(heading)) for block in blocks)]
        first_line -= heading.count("\n")
    return Content(text, blocks, first_line, is_windows_1252=is_windows_1252)


def read_plain_text(path: Path, encoding: str) -> Content:
    """Reads a text file, in which empty lines part the paragraphs."""
    whole_text, is_windows_1252 = decode_file(path, encoding)
    text, first_line = _trimmed(whole_text, 0)
    check_length(len(text))
    starts = [0, *(match.end() for match in _AFTER_EMPTY_LINE.finditer(text))]
    return Content(text, [Block(start, PARAGRAPH) for start in starts], first_line, is_windows_1252=is_windows_1252)


def _trimmed(text: str, start: int) -> tuple[str, int]:
    """Returns the text from `start` on without the empty lines around it, and the number of its first line."""
    first_visible = len(text) - len(text[start:].lstrip())
    line_start = max(start, text.rfind("\n", 0, first_visible) + 1)
    return text[line_start:].rstrip(), text.count("\n", 0, line_start) + 1


def _front_matter(text: str) -> tuple[int, str]:
    """Returns where the front matter ends, or 0, and its title. Prose between two rules is no front matter."""
    match = _FRONT_MATTER.match(text)
    if not match or not _METADATA_KEY.search(match[2]) or not all(map(_METADATA_LINE.match, match[2].split("\n"))):
        return 0, ""
    title = _TITLE.search(match[2])
    if not title:
        return match.end(), ""
    return match.end(), title[1].rstrip().removesuffix('"').removesuffix("'")


@cache
def _parser() -> "MarkdownIt":
    """Returns a CommonMark parser that finds blocks and tables, and does not look into their text."""
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").enable("table").disable(["inline", "text_join"])


def _markdown_blocks(text: str) -> Iterator[Block]:
    line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    tokens = _parser().parse(text)
    previous_line = -1
    for index, token in enumerate(tokens):
        if token.map is None:
            continue
        first_line, end_line = token.map
        if first_line > previous_line:  # Of the blocks that begin on one line, the outermost counts.
            previous_line = first_line
            start = line_starts[first_line]
            if token.level > 0:
                yield Block(start, ITEM)
            elif token.type == "heading_open":
                yield Block(start, int(token.tag[1]), " ".join(tokens[index + 1].content.split()))
            else:
                yield Block(start, PARAGRAPH)
        if token.type in _CODE:
            # A fence stays with the line of code beside it.
            yield from (Block(line_starts[line], ITEM) for line in range(first_line + 2, end_line - 1))
