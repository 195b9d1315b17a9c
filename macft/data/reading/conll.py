"""Reads CoNLL files: a word on each line with its tags beside it, and an empty line after each sentence."""

import io
import re
from collections.abc import Iterator

from macft.data.reading.conll_layout import DOCUMENT_START, SAMPLE_CHARACTERS, Cells, Layout, find_layout, split_line
from macft.data.reading.rows import MAX_ROW_CHARACTERS, Row, too_long_error
from macft.data.reading.tag_schemes import is_bio_tag
from macft.data.reading.text_files import read_lines
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.recipe import Data

# In CoNLL-U, 1-2 is a contraction of the two words that follow it, and 1.1 a word that the text leaves out.
_NUMBER_OF_NO_WORD = re.compile(r"\d+[-.]\d+")
# These stand in a column that has nothing to say of a word.
_PLACEHOLDERS = {"_", "-", ""}


def conll_rows(stream: io.TextIOWrapper, name: str, settings: Data) -> Iterator[Row]:
    """Yields a row for each sentence, with the lists `tokens` and `tags`, and a list for each other column.

    The other columns have their names from a header or from CoNLL-U, or else their numbers from 1.
    """
    layout = find_layout(stream.read(SAMPLE_CHARACTERS))
    stream.seek(0)
    if layout is None:
        return
    for line, sentence in _sentences(stream, name, layout):
        yield Row(name, line, _fields(sentence, layout, settings))


def _sentences(stream: io.TextIOWrapper, name: str, layout: Layout) -> Iterator[tuple[int, list[Cells]]]:
    """Yields the number of each sentence's first line, and the cells of its words."""
    sentence: list[Cells] = []
    start = 0
    size = 0
    for number, line in enumerate(read_lines(stream, name), 1):
        cells = split_line(line, layout.has_tabs)
        is_break = not cells or cells[0] == DOCUMENT_START
        # A line with a new number ends one sentence, and is also the first word of the next.
        if sentence and (is_break or _has_another_number(cells, sentence[0], layout)):
            yield start, sentence
            sentence = []
            size = 0
        if is_break:
            continue
        if not sentence:
            # Within a sentence, a line that begins with # is a word.
            if layout.is_comment(cells) or cells == layout.header:
                continue
            start = number
        if layout.counts_words and _NUMBER_OF_NO_WORD.fullmatch(cells[0]):
            continue

        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise too_long_error(f"{name}, line {start}")
        place = f"{name}, line {number}"
        sentence.append(_fitted(cells, line, layout, place))
    if sentence:
        yield start, sentence


def _has_another_number(cells: Cells, first_word: Cells, layout: Layout) -> bool:
    """Tells whether a line's number begins a new sentence. That may stand beside a sentence's first word only."""
    column = layout.sentence
    if column is None or column >= len(cells):
        return False
    return cells[column] not in ("", first_word[column])


def _fitted(cells: Cells, line: str, layout: Layout, place: str) -> Cells:
    """Brings a line to the file's number of columns. Cells that it lacks are empty."""
    extra = len(cells) - layout.width
    if extra == 0:
        return cells
    ends_in_tag = is_bio_tag(cells[-1])
    if extra == -1 and line.startswith(" ") and ends_in_tag:  # The word is a space.
        return [" ", *cells]
    if extra < 0:
        return cells + [""] * -extra

    filled = list(filter(None, cells))
    if len(filled) == layout.width:  # Several tabs align the columns.
        return filled
    # A word such as New York has been split at its space, unless the extra cells are tags.
    word_parts = cells[: extra + 1]
    may_have_spaces_in_word = "\t" not in line and layout.word == 0 and ends_in_tag
    if may_have_spaces_in_word and not any(map(is_bio_tag, word_parts[1:])):
        return [" ".join(word_parts), *cells[extra + 1 :]]
    raise MacftError(
        f"{place}: this line has {len(cells)} columns, and the file's other lines have {layout.width}. "
        "A CoNLL file has one word on each line, followed by its tags."
    )


def _fields(sentence: list[Cells], layout: Layout, settings: Data) -> JsonObject:
    """Returns a sentence's columns as lists, without those that only number its words or hold their places."""
    fields: JsonObject = {}
    for index, values in enumerate(zip(*sentence)):
        is_needed = index in (layout.word, layout.tag)
        has_content = index > layout.word and not _PLACEHOLDERS.issuperset(values)
        if is_needed or has_content:
            fields[_field_name(index, layout, settings)] = list(values)
    return fields


def _field_name(index: int, layout: Layout, settings: Data) -> str:
    """Names a column. That of the tags keeps its number if the recipe has chosen it by that."""
    name = layout.names[index]
    if index == layout.word:
        return "tokens"
    if index == layout.tag and name.isdecimal() and settings.label_column != name:
        return "tags"
    return name
