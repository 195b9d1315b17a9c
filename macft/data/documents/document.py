"""Defines a document: its text, and where its headings and paragraphs begin."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from macft.data.reading.rows import MAX_ROW_CHARACTERS

# The levels of the places at which a text may be cut, from the best to the worst. Headings have the levels 1 to 6.
LAST_HEADING = 6
PARAGRAPH = 7
ITEM = 8
"""The level of a list's item, a table's row or a line of code."""
SENTENCE = 9
LINE = 10
WORD = 11
TOKEN = 12
INSIDE_CHARACTER = 13


class UnreadableDocument(Exception):
    """The file gives no text. The message says why, and fits one file or several: "locked with a password"."""


def check_length(character_count: int) -> None:
    """Gives up on a document whose text is past the limit of a row."""
    if character_count > MAX_ROW_CHARACTERS:
        raise UnreadableDocument(f"over the limit of {MAX_ROW_CHARACTERS:,} characters")


class Block(NamedTuple):
    """A heading, a paragraph or an item."""

    start: int
    """The position of its first character in the text."""
    level: int
    heading: str = ""


@dataclass(frozen=True)
class Content:
    """What a format's reader makes of a file."""

    text: str
    """The text, as Markdown."""
    blocks: list[Block]
    first_line: int | None = None
    """The line of the file on which the text starts, in a format whose lines the text keeps."""
    page_starts: list[int] = field(default_factory=list)
    """For a PDF, the position in the text at which each page starts."""
    scanned_pages: int = 0
    """How many pages are pictures with no text."""
    is_windows_1252: bool = False
    """Whether that encoding was guessed."""


@dataclass(frozen=True)
class Document:
    """One file's content, with where it came from."""

    path: Path
    name: str
    """Its path within the folder that the user named, with forward slashes."""
    content: Content

    @property
    def text(self) -> str:
        return self.content.text

    @property
    def title(self) -> str:
        """The heading that it opens with, or else the file's name."""
        blocks = self.content.blocks
        if blocks and blocks[0].heading:
            return blocks[0].heading
        return Path(self.path.name.removesuffix(".gz")).stem


class ContentBuilder:
    """Writes blocks one after another, as Markdown."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.length = 0
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add_heading(self, text: str, level: int) -> None:
        self._begin(level, text)
        self._write(f"{'#' * level} {text}")

    def add(self, text: str, level: int = PARAGRAPH) -> None:
        """Adds a paragraph after an empty line, or an item on the next line."""
        self._begin(level)
        self._write(text)

    def _write(self, text: str) -> None:
        self._parts.append(text)
        self.length += len(text)
        check_length(self.length)

    def _begin(self, level: int, heading: str = "") -> None:
        if self.blocks:
            self._write("\n" if level == ITEM else "\n\n")
        self.blocks.append(Block(self.length, level, heading))
