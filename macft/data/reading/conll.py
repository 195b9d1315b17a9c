"""Reads CoNLL files: a word on each line with its tags beside it, and an empty line after each sentence."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from macft.data.reading import columns as names
from macft.data.reading.columns import matching, plain_name
from macft.data.reading.rows import MAX_ROW_CHARACTERS, Row, too_long_error
from macft.data.reading.tag_schemes import is_bio_tag
from macft.data.reading.text_files import read_lines
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.recipe import Data

SAMPLE_CHARACTERS = 1 << 16

_DOCUMENT_START = "-DOCSTART-"
_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARED_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")
# In CoNLL-U, 1-2 is a contraction of the two words that follow it, and 1.1 a word that the text leaves out.
_NUMBER_OF_NO_WORD = re.compile(r"\d+[-.]\d+")
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
_WORD_NAMES = (*names.WORDS, "text")
_NOUN_PHRASE_TAGS = {"B-NP", "I-NP"}
# A few lines may be damaged in a file that is still recognised.
_MIN_REGULAR_FRACTION = 0.9
_MIN_WORDS_IN_A_SENTENCE = 3  # On average.

Cells = list[str]


@dataclass(frozen=True)
class _Layout:
    """What the columns of one file hold."""

    has_tabs: bool
    width: int
    word: int
    """The column of the words. It is 1 if they are numbered."""
    tag: int | None
    """The column to train on, unless the recipe chooses another."""
    names: Sequence[str]
    """The columns' names, from a header or from CoNLL-U, or else their numbers from 1."""
    header: Cells | None
    known_tags: frozenset[str]

    def is_word_with_hash(self, cells: Cells) -> bool:
        """Tells a sentence's first word from a comment, where it begins with # as a hashtag does."""
        if self.word or len(cells) != self.width:
            return False
        return self.tag is None or cells[self.tag] in self.known_tags or is_bio_tag(cells[self.tag])


def is_conll(sample: str) -> bool:
    """Tells from the start of a file whether it has a word and its tags on each line, whatever its suffix."""
    lines = _whole_lines(sample)
    layout = _find_layout(lines)
    if layout is None or layout.tag is None:
        return False
    sentences = _sampled_sentences(lines, layout.has_tabs)
    rows = [cells for sentence in sentences for cells in sentence if cells != layout.header]
    tags = [cells[layout.tag] for cells in rows if len(cells) == layout.width and " " not in cells[layout.word]]
    if not tags or len(tags) < _MIN_REGULAR_FRACTION * len(rows):
        return False
    if _are_bio_tags(tags) or layout.names is _CONLLU_COLUMNS:
        return "O" in tags or len(sentences) > 1

    # Plain tags could be the labels of a table, or the last words of short lines.
    is_table = bool(layout.header and matching(layout.header, names.TEXT))
    has_sentences = 1 < len(sentences) <= len(rows) / _MIN_WORDS_IN_A_SENTENCE
    are_codes = all(tag == tag.upper() for tag in tags) or layout.has_tabs
    are_reused = len(set(tags)) <= len(tags) / 2
    return has_sentences and are_codes and are_reused and not is_table


def conll_rows(stream: io.TextIOWrapper, name: str, settings: Data) -> Iterator[Row]:
    """Yields a row for each sentence, with the lists `tokens` and `tags`, and a list for each other column."""
    layout = _find_layout(_whole_lines(stream.read(SAMPLE_CHARACTERS)))
    stream.seek(0)
    if layout is None:
        return
    for line, sentence in _sentences(stream, name, layout):
        yield Row(name, line, _fields(sentence, layout, settings))


def _sentences(stream: io.TextIOWrapper, name: str, layout: _Layout) -> Iterator[tuple[int, list[Cells]]]:
    """Yields the number of each sentence's first line, and the cells of its words."""
    sentence: list[Cells] = []
    start = 0
    size = 0
    for number, line in enumerate(read_lines(stream, name), 1):
        cells = _cells(line, layout.has_tabs)
        if not cells or cells[0] == _DOCUMENT_START:
            if sentence:
                yield start, sentence
            sentence = []
            size = 0
            continue
        if not sentence:
            is_comment = cells[0].startswith("#") and not layout.is_word_with_hash(cells)
            if is_comment or cells == layout.header:
                continue
            start = number
        if layout.word and _NUMBER_OF_NO_WORD.fullmatch(cells[0]):
            continue

        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise too_long_error(f"{name}, line {start}")
        sentence.append(_fitted(cells, line, layout, f"{name}, line {number}"))
    if sentence:
        yield start, sentence


def _cells(line: str, has_tabs: bool) -> Cells:
    """Splits a line. Only a space or a tab separates, since another blank character may be a word."""
    if line.isspace():
        return []
    line = line.rstrip(" \t\n")
    if has_tabs and "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return re.findall(r"[^ \t]+", line)


def _fitted(cells: Cells, line: str, layout: _Layout, place: str) -> Cells:
    """Brings a line to the file's number of columns. Cells that it lacks are empty."""
    extra = len(cells) - layout.width
    if extra <= 0:
        is_blank_word = extra == -1 and line.startswith(" ") and is_bio_tag(cells[-1])
        return [" ", *cells] if is_blank_word else cells + [""] * -extra
    filled = [cell for cell in cells if cell]
    if len(filled) == layout.width:  # Several tabs align the columns.
        return filled
    has_spaces_in_word = "\t" not in line and not layout.word and is_bio_tag(cells[-1])
    if has_spaces_in_word and not any(map(is_bio_tag, cells[1 : extra + 1])):
        return [" ".join(cells[: extra + 1]), *cells[extra + 1 :]]
    raise MacftError(
        f"{place}: this line has {len(cells)} columns, and the file's other lines have {layout.width}. "
        "A CoNLL file has one word on each line, followed by its tags."
    )


def _fields(sentence: list[Cells], layout: _Layout, settings: Data) -> JsonObject:
    fields: JsonObject = {}
    for index, values in enumerate(zip(*sentence)):
        name = layout.names[index]
        if index == layout.word:
            name = "tokens"
        elif index == layout.tag and name.isdecimal() and settings.label_column != name:
            name = "tags"
        is_placeholder = index != layout.word and set(values) <= {"_", "-", ""}
        if index == layout.tag or (index >= layout.word and not is_placeholder):
            fields[name] = list(values)
    return fields


# Recognising the columns.


def _whole_lines(sample: str) -> list[str]:
    lines = sample.split("\n")
    if len(sample) >= SAMPLE_CHARACTERS:
        lines.pop()
    return lines


def _sampled_sentences(lines: list[str], has_tabs: bool) -> list[list[Cells]]:
    """Splits lines into sentences, and leaves out whatever might be a comment."""
    sentences: list[list[Cells]] = [[]]
    for line in lines:
        cells = _cells(line, has_tabs)
        if not cells:
            sentences.append([])
        elif not cells[0].startswith(("#", _DOCUMENT_START)):
            sentences[-1].append(cells)
    return [sentence for sentence in sentences if sentence]


def _find_layout(lines: list[str]) -> _Layout | None:
    filled_lines = [line for line in lines if line.strip() and not line.startswith("#")]
    has_tabs = 2 * sum("\t" in line.strip() for line in filled_lines) > len(filled_lines)
    rows = [cells for sentence in _sampled_sentences(lines, has_tabs) for cells in sentence]
    if not rows:
        return None
    width, _ = Counter(map(len, rows)).most_common(1)[0]
    rows = [cells for cells in rows if len(cells) == width]
    header = None
    if len(rows) > 1 and matching(rows[0], _WORD_NAMES) and matching(rows[0], names.TAGS):
        header = rows.pop(0)

    columns = list(zip(*rows))
    is_numbered = width > 2 and all(map(_WORD_NUMBER.fullmatch, columns[0]))
    word = int(is_numbered)
    column_names = header or _column_names(lines, width, is_numbered)
    named_words = matching(column_names, _WORD_NAMES)
    if named_words:
        word = column_names.index(named_words[0])
    tag = _tag_column(columns, column_names, word)
    known_tags = frozenset() if tag is None else frozenset(columns[tag])
    return _Layout(has_tabs, width, word, tag, column_names, header, known_tags)


def _column_names(lines: list[str], width: int, is_numbered: bool) -> Sequence[str]:
    declaration = _DECLARED_COLUMNS.match(lines[0])
    if declaration and len(declaration[1].split()) == width:
        return [plain_name(name) for name in declaration[1].split()]
    if is_numbered and width == len(_CONLLU_COLUMNS):
        return _CONLLU_COLUMNS
    return [str(number) for number in range(1, width + 1)]


def _tag_column(columns: list[tuple[str, ...]], column_names: Sequence[str], word: int) -> int | None:
    """Returns the first column of entities, or else one of phrases, of parts of speech, or the last."""
    others = range(word + 1, len(columns))
    with_bio_tags = [index for index in others if _are_bio_tags(columns[index])]
    if with_bio_tags:
        return min(with_bio_tags, key=lambda index: not _NOUN_PHRASE_TAGS.isdisjoint(columns[index]))
    if "upos" in column_names:
        return column_names.index("upos")
    return max(others, default=None)


def _are_bio_tags(tags: Sequence[str]) -> bool:
    return sum(map(is_bio_tag, tags)) >= _MIN_REGULAR_FRACTION * len(tags)
