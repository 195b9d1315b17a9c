"""Cuts a document into passages that fit a token limit, at the best places that it has.

The whole text is tokenized once, and the cuts fall between its tokens. So no text is lost, and no passage is too long.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from macft.data.documents.document import INSIDE_CHARACTER, LINE, SENTENCE, TOKEN, WORD, Block, Content, Document
from macft.models.tokenization.spans import encode_as_plain_text
from macft.models.tokenization.tokenizer import Tokenizer

# A passage may be shorter than this share of the limit only if that keeps the next section or paragraph whole.
_MIN_FILL = 0.25

_CLOSERS = r"[\"'”’»)\]*_」』）]{0,3}"
# A full stop after an initial, a short title or a list's number ends no sentence, nor does one before lower case.
_SENTENCE_END = re.compile(
    rf"(?:(?<!\b\w)(?<!\b[A-Z][a-z])(?<!^\d\d)\.|[!?…।؟]){_CLOSERS}\s+(?=[^\sa-zà-ÿа-я])|[。！？]{_CLOSERS}\s*",
    re.MULTILINE,
)
_LINE_END = re.compile(r"\n+")
_SPACES = [ord(space) for space in " \t\n"]


@dataclass(frozen=True)
class Passage:
    """A part of a document. A document's passages, joined, are its text."""

    text: str
    start: int
    end: int
    """With `start`, its characters in the document's text."""
    headings: tuple[str, ...]
    """The headings under which it starts, outermost first."""
    line: int | None
    """The line on which it starts, in a Markdown or text file."""
    page: int | None
    """The page on which it starts, in a PDF."""
    token_count: int


class TokenizedDocument(NamedTuple):
    """A document's tokens, without any special ones."""

    ids: np.ndarray
    """int32 (tokens,)."""
    starts: np.ndarray
    """(tokens,): where each starts in the text."""
    levels: np.ndarray
    """uint8 (tokens,): the level of a cut before each. Lower is better."""


def split_into_passages(document: Document, tokenizer: Tokenizer, max_tokens: int) -> list[Passage]:
    """Cuts a document at its headings where it is too long, then at its paragraphs, and then at its sentences."""
    content = document.content
    tokens = tokenize_document(document, tokenizer)
    cuts = choose_cuts(tokens.levels, max_tokens)
    starts = [0, *tokens.starts[cuts[1:-1]].tolist()]
    ends = [*starts[1:], len(content.text)]
    token_counts = np.diff(cuts).tolist()

    passages = []
    lines_before = 0
    for start, end, headings, token_count in zip(starts, ends, _headings_at(content, starts), token_counts):
        text = content.text[start:end]
        line = None
        if content.first_line is not None:
            line = max(1, content.first_line + lines_before)
        page = bisect_right(content.page_starts, start) or None
        passages.append(Passage(text, start, end, headings, line, page, token_count))
        lines_before += text.count("\n")
    return passages


def tokenize_document(document: Document, tokenizer: Tokenizer) -> TokenizedDocument:
    """Tokenizes a document, and rates the place before each token for a cut."""
    text = document.text
    ids, spans = encode_as_plain_text(tokenizer, text)
    starts, ends = np.maximum.accumulate(spans).T
    # The spare level at the end takes the positions that lie after the last token.
    levels = np.full(len(ids) + 1, TOKEN, np.uint8)

    def tokens_at(positions: list[int] | np.ndarray) -> np.ndarray:
        return np.searchsorted(ends, positions, side="right")

    characters = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    levels[tokens_at(np.flatnonzero(np.isin(characters, _SPACES)) + 1)] = WORD
    levels[tokens_at([match.end() for match in _LINE_END.finditer(text)])] = LINE
    levels[tokens_at([match.end() for match in _SENTENCE_END.finditer(text)])] = SENTENCE
    blocks = document.content.blocks
    levels[tokens_at([block.start for block in blocks[1:]])] = list(_block_levels(blocks))
    levels[np.flatnonzero(starts[1:] < ends[:-1]) + 1] = INSIDE_CHARACTER
    return TokenizedDocument(ids, starts, levels[:-1])


def choose_cuts(levels: np.ndarray, max_tokens: int) -> list[int]:
    """Returns the token at which each passage starts, and then the number of tokens. `levels` is (tokens,)."""
    cuts = [0]
    while len(levels) - cuts[-1] > max_tokens:
        start = cuts[-1]
        cuts.append(start + _passage_length(levels[start:], max_tokens))
    return [*cuts, len(levels)]


def _passage_length(levels: np.ndarray, max_tokens: int) -> int:
    """Returns the length of the first passage, of a text that is too long for one."""
    within_reach = levels[1 : max_tokens + 1]
    length = max_tokens
    for level in np.unique(within_reach):
        length = int(np.flatnonzero(within_reach <= level)[-1]) + 1
        following = levels[length + 1 : length + max_tokens + 1]
        next_fits = len(following) < max_tokens or following.min() <= level
        if next_fits or length >= _MIN_FILL * max_tokens:
            break
    return length


def _block_levels(blocks: list[Block]) -> Iterator[int]:
    """Yields the level of each block but the first. A heading stays with what follows it."""
    for previous, block in pairwise(blocks):
        yield WORD if previous.heading else block.level


def _headings_at(content: Content, positions: list[int]) -> Iterator[tuple[str, ...]]:
    """Yields the headings that are in force at each of these ascending positions, with those that begin there."""
    blocks = content.blocks
    open_headings: list[Block] = []
    index = 0
    for position in positions:
        # A passage may begin with the space before its first block.
        while index < len(blocks) and (blocks[index].start <= position + 1 or _is_subheading(blocks, index)):
            block = blocks[index]
            if block.heading:
                open_headings = [heading for heading in open_headings if heading.level < block.level]
                open_headings.append(block)
            index += 1
        yield tuple(block.heading for block in open_headings)


def _is_subheading(blocks: list[Block], index: int) -> bool:
    """Tells whether a block is a heading that comes straight after another."""
    return index > 0 and bool(blocks[index].heading and blocks[index - 1].heading)
