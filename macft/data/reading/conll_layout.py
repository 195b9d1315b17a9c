"""Recognises a CoNLL file from its first lines, and finds out what its columns hold."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from macft.data.reading import columns as names
from macft.data.reading.columns import matching, plain_name
from macft.data.reading.tag_schemes import is_bio_tag
from macft.data.reading.word_tables import SENTENCE_NUMBERS

SAMPLE_CHARACTERS = 1 << 16
DOCUMENT_START = "-DOCSTART-"

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARED_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_WORD_NAMES = (*names.WORDS, "text")
# These are noun phrases, or the noun chunks of CoNLL-2003's German files.
_NOUN_PHRASE_TAGS = {"B-NP", "I-NP", "B-NC", "I-NC"}
# A few lines may be damaged in a file that is still recognised.
_MIN_REGULAR_FRACTION = 0.9
_MIN_WORDS_IN_A_SENTENCE = 3  # On average.

Cells = list[str]
"""The cells of one line."""
_Column = tuple[str, ...]
"""A column's cell in each line of the sample."""


@dataclass(frozen=True)
class Layout:
    """What the columns of one file hold."""

    has_tabs: bool
    """Whether tabs part the columns, so that a cell may have spaces in it."""
    width: int
    """The number of cells that most lines have."""
    word: int
    """The column of the words. It is 1 if a number or a tag stands before each."""
    tag: int | None
    """The column to train on, unless the recipe chooses another."""
    sentence: int | None
    """The column of the sentences' numbers, in a file that has those."""
    counts_words: bool
    """Whether the first column counts each sentence's words, as in CoNLL-U."""
    names: Sequence[str]
    """The columns' names, from a header or from CoNLL-U, or else their numbers from 1."""
    header: Cells | None
    """It may come again before any sentence, as where files have been joined."""
    known_tags: frozenset[str]
    """The tags that the sample has."""

    def is_comment(self, cells: Cells) -> bool:
        """Tells a comment before a sentence from its first word, which may begin with # as a hashtag does."""
        if not cells[0].startswith("#"):
            return False
        if self.word or len(cells) != self.width:
            return True
        if self.tag is None:
            return False
        tag = cells[self.tag]
        return tag not in self.known_tags and not is_bio_tag(tag)


def is_conll(sample: str) -> bool:
    """Tells from the start of a file whether it has a word and its tags on each line, whatever its suffix."""
    layout = find_layout(sample)
    if layout is None or layout.tag is None:
        return False
    sentences = _sampled_sentences(_whole_lines(sample), layout.has_tabs)
    rows = [cells for sentence in sentences for cells in sentence if cells != layout.header]
    tags = []
    for cells in rows:
        if len(cells) == layout.width and " " not in cells[layout.word]:
            tags.append(cells[layout.tag])
    if not tags or len(tags) < _MIN_REGULAR_FRACTION * len(rows):
        return False
    if _are_bio_tags(tags) or layout.names is _CONLLU_COLUMNS:
        return "O" in tags or len(sentences) > 1

    # Tags with no prefix say less, so the lines must also be grouped as the words of sentences are.
    has_sentences = 1 < len(sentences) <= len(rows) / _MIN_WORDS_IN_A_SENTENCE
    return has_sentences and _are_plain_tags(tags, layout)


def find_layout(sample: str) -> Layout | None:
    """Returns the layout of the file that starts so, or None if it has no word.

    Lines with an unusual number of cells have no say here. They are mended or refused when the file is read.
    """
    lines = _whole_lines(sample)
    has_tabs = _has_tabs(lines)
    rows = _rows_of_usual_width(_sampled_sentences(lines, has_tabs))
    if not rows:
        return None
    header = None
    if len(rows) > 1 and _is_header(rows[0]):
        header = rows.pop(0)

    columns = list(zip(*rows))
    column_names = header or _column_names(lines[0], columns)
    word = _word_column(columns, column_names)
    tag = _tag_column(columns, column_names, word)
    sentence = _sentence_column(columns, column_names)
    known_tags: _Column = ()
    if tag is not None:
        known_tags = columns[tag]
    return Layout(
        has_tabs=has_tabs,
        width=len(columns),
        word=word,
        tag=tag,
        sentence=sentence,
        counts_words=word > 0 and sentence is None and "1" in columns[0],
        names=column_names,
        header=header,
        known_tags=frozenset(known_tags),
    )


def split_line(line: str, has_tabs: bool) -> Cells:
    """Returns a line's cells. Only a space or a tab separates, since another blank character may be a word."""
    if line.isspace():
        return []
    line = line.rstrip(" \t\n")
    if not has_tabs or "\t" not in line:
        return re.findall(r"[^ \t]+", line)
    cells = [cell.strip(" ") for cell in line.split("\t")]
    if line.startswith(" \t"):  # Where each character has a line, so has each space.
        cells[0] = " "
    return cells


# The sample.


def _whole_lines(sample: str) -> list[str]:
    """Returns the sample's lines, without one that its end has cut."""
    lines = sample.split("\n")
    if len(sample) >= SAMPLE_CHARACTERS:
        lines.pop()
    return lines


def _has_tabs(lines: list[str]) -> bool:
    """Tells whether most lines have tabs between their cells."""
    filled_lines = [line for line in lines if line.strip() and not line.startswith("#")]
    lines_with_tabs = sum("\t" in line.strip() for line in filled_lines)
    return lines_with_tabs > len(filled_lines) / 2


def _sampled_sentences(lines: list[str], has_tabs: bool) -> list[list[Cells]]:
    """Splits lines into sentences, and leaves out whatever might be a comment."""
    sentences: list[list[Cells]] = [[]]
    for line in lines:
        cells = split_line(line, has_tabs)
        if not cells:
            sentences.append([])
            continue
        may_be_comment = cells[0].startswith("#") and not sentences[-1]
        if not may_be_comment and not cells[0].startswith(DOCUMENT_START):
            sentences[-1].append(cells)
    return list(filter(None, sentences))


def _rows_of_usual_width(sentences: list[list[Cells]]) -> list[Cells]:
    """Returns the lines that have as many cells as most do."""
    rows = [cells for sentence in sentences for cells in sentence]
    if not rows:
        return []
    width, _ = Counter(map(len, rows)).most_common(1)[0]
    return [cells for cells in rows if len(cells) == width]


# The columns.


def _is_header(cells: Cells) -> bool:
    """Tells whether a line names a column of words and one of tags."""
    return bool(matching(cells, _WORD_NAMES) and matching(cells, names.TAGS))


def _is_numbered(columns: list[_Column]) -> bool:
    """Tells whether a number stands before each word and its tags."""
    return len(columns) > 2 and all(map(_WORD_NUMBER.fullmatch, columns[0]))


def _column_names(first_line: str, columns: list[_Column]) -> Sequence[str]:
    """Names the columns of a file that has no header."""
    width = len(columns)
    declaration = _DECLARED_COLUMNS.match(first_line)
    if declaration:
        declared_names = declaration[1].split()
        if len(declared_names) == width:
            return list(map(plain_name, declared_names))
    if _is_numbered(columns) and width == len(_CONLLU_COLUMNS):
        return _CONLLU_COLUMNS
    return [str(number) for number in range(1, width + 1)]


def _word_column(columns: list[_Column], column_names: Sequence[str]) -> int:
    """Returns the column that is named for words, or else the first that holds neither numbers nor tags."""
    named = matching(column_names, _WORD_NAMES)
    if named:
        return column_names.index(named[0])
    if _is_numbered(columns) or _has_tags_before_words(columns):
        return 1
    return 0


def _has_tags_before_words(columns: list[_Column]) -> bool:
    """Tells whether each line has a tag and then its word, as in the MIT corpora of movies and restaurants."""
    if len(columns) != 2:
        return False
    first, second = columns
    return len(set(first)) > 1 and _are_bio_tags(first) and not _are_bio_tags(second)


def _tag_column(columns: list[_Column], column_names: Sequence[str], word: int) -> int | None:
    """Returns the first column of entities, or else one of phrases, of parts of speech, or the last."""
    with_bio_tags = []
    for index, column in enumerate(columns):
        if index != word and _are_bio_tags(column):
            with_bio_tags.append(index)
    for index in with_bio_tags:
        if _NOUN_PHRASE_TAGS.isdisjoint(columns[index]):
            return index
    if with_bio_tags:
        return with_bio_tags[0]
    if "upos" in column_names:
        return column_names.index("upos")
    last = len(columns) - 1
    if last > word:
        return last
    return None


def _sentence_column(columns: list[_Column], column_names: Sequence[str]) -> int | None:
    """Returns the column that is named for sentences' numbers, or a first one whose numbers mostly repeat."""
    named = matching(column_names, SENTENCE_NUMBERS)
    if named:
        return column_names.index(named[0])
    if not _is_numbered(columns):
        return None
    numbers = columns[0]
    repeats = sum(number == previous for previous, number in pairwise(numbers))
    if repeats > len(numbers) / 2:
        return 0
    return None


def _are_bio_tags(tags: Sequence[str]) -> bool:
    """Tells whether nearly all of a column's cells are O, or have a prefix or a suffix such as B."""
    return sum(map(is_bio_tag, tags)) >= _MIN_REGULAR_FRACTION * len(tags)


def _are_plain_tags(tags: list[str], layout: Layout) -> bool:
    """Tells plain tags from the labels of a table, and from the last words of short lines."""
    if layout.header and matching(layout.header, names.TEXT):
        return False
    are_codes = layout.has_tabs or all(tag == tag.upper() for tag in tags)
    are_reused = len(set(tags)) <= len(tags) / 2
    return are_codes and are_reused
