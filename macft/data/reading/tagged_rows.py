"""Recognises and reads rows whose words have tags, or whose text has spans."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching, plain_name
from macft.data.reading.rows import (
    PARSE_ERRORS,
    QUOTED,
    Row,
    SkipRow,
    as_text,
    columns_of,
    is_filled,
    is_missing,
)
from macft.data.reading.spans import holds_spans, read_spans
from macft.data.reading.tag_schemes import Span, is_bio_tag
from macft.errors import MacftError, listing
from macft.recipe import Data

# Lists are taken for word tags if in more than this fraction of the rows they have one item for each word.
_MIN_ALIGNED_FRACTION = 0.9
_PRINTED_ITEM = re.compile(rf"({QUOTED})|([^\s,]+)")
_LABEL_STUDIO_TEXTS = "data"
_PRODIGY_COLUMN = "_input_hash"  # Its rows have an `answer`, which says whether their spans were accepted.
_TAGS_FOR_NO_TAG = ("", "-100")


class TaggedWords(NamedTuple):
    words: list[str]
    tags: list[str]


class TextWithSpans(NamedTuple):
    text: str
    spans: list[Span]


@dataclass(frozen=True)
class TaggedColumns:
    """The columns that a tagger is trained on."""

    text: str
    """The column of the words, or of the text."""
    tags: str
    has_spans: bool

    @property
    def description(self) -> str:
        if self.has_spans:
            return f"texts in {self.text}, with spans in {self.tags}"
        return f"words in {self.text}, tagged by {self.tags}"

    def read(self, row: Row) -> TaggedWords | TextWithSpans:
        if self.has_spans:
            return self._read_spans(row)
        return self._read_words(row)

    def _read_spans(self, row: Row) -> TextWithSpans:
        cell = row.cell(self.text)
        if isinstance(cell, dict):
            cell = cell.get("text")
        text = as_text(cell, "text")
        if is_missing(text):
            raise SkipRow("the text is empty")
        if _PRODIGY_COLUMN in row.fields and row.cell("answer") not in (None, "accept"):
            raise SkipRow("its spans were not accepted in Prodigy")
        return TextWithSpans(text, read_spans(row.cell(self.tags), text))

    def _read_words(self, row: Row) -> TaggedWords:
        cell = row.cell(self.text)
        words = read_words(cell)
        if all(map(is_missing, words)):
            raise SkipRow("the text is empty")
        tags = _read_tags(row.cell(self.tags))
        if not tags:
            raise SkipRow("it has no tags")
        if isinstance(cell, str) and len(words) != len(tags) == len(cell):
            words = list(cell)  # A tag for each character, as is usual in Chinese.
        if len(words) != len(tags):
            raise SkipRow("it does not have one tag for each word")
        if any(tag in _TAGS_FOR_NO_TAG for tag in tags):
            raise SkipRow("a word has no tag")
        return TaggedWords(words, tags)


def read_words(cell: object) -> list[str]:
    """Returns the words of a list, which may be printed as text, or those between a text's spaces."""
    items = _as_list(cell)
    if items is None:
        return as_text(cell, "text").split()
    return [as_text(item, "word") for item in items]


def find_tag_column(sample: Sequence[Row], settings: Data, *, is_certain: bool = False) -> str | None:
    """Returns the column that shows the rows to be tagged, if any does.

    With `is_certain`, a column counts only if it has BIO tags or spans, and not if it merely has a label for each word.
    """
    columns = columns_of(sample)
    if settings.completion_column != "auto" or not isinstance(settings.label_column, str):
        return None
    if settings.label_column != "auto":
        candidates = matching(columns, [plain_name(settings.label_column)])
    elif matching(columns, (*names.MESSAGES, *names.COMPLETION, *names.PAIR)) and _PRODIGY_COLUMN not in columns:
        return None
    elif matching(columns, names.TEXT) and matching(columns, names.LABEL):
        # Beside a label for the whole text, such as an intent, entities are trained on only if the recipe says so.
        candidates = matching(columns, names.LABEL)
    else:
        candidates = _in_order_of(names.TAGS, columns)
    for column in candidates:
        rows = [row for row in sample if is_filled(row.fields.get(column))]
        if _has_bio_tags_or_spans(rows, column) or (not is_certain and _has_a_tag_for_each_word(rows, column)):
            return column
    return None


def refuse_word_tags(sample: Sequence[Row], settings: Data) -> None:
    """Refuses tagged rows for a task that judges whole texts, which would take the tags for a list of labels."""
    column = find_tag_column(sample, settings, is_certain=True)
    if column:
        raise MacftError(f"The column {column} has a tag for each word or span, as for named entities. Set task=tag.")


def tagged_columns(sample: Sequence[Row], settings: Data) -> TaggedColumns:
    """Finds the columns of tagged rows, or refuses."""
    columns = columns_of(sample)
    if not isinstance(settings.label_column, str):
        raise MacftError("A word has one tag, so data.label_column names one column for task=tag.")
    tags = find_column(columns, (), "label_column", settings.label_column) or _likeliest_tag_column(sample, columns)
    has_spans = tags is not None and _is_span_column(sample, tags)
    usual_names: tuple[str, ...] = (*names.WORDS, *names.TEXT, *names.QUESTION, "input")
    if has_spans:
        usual_names = (*names.TEXT, *names.QUESTION, "input", _LABEL_STUDIO_TEXTS)
    usual_columns = _in_order_of(usual_names, [column for column in columns if column != tags])
    text = find_column(columns, (), "text_column", settings.text_column) or next(iter(usual_columns), None)

    if has_spans and (text is None or any(isinstance(row.fields.get(text), list) for row in sample)):
        raise MacftError(
            f"The spans in {tags} need a column of text, whose characters they count. The columns are "
            f"{listing(columns, 30)}. Set data.text_column, or give each word a tag such as B-PER."
        )
    if text is None or tags is None:
        raise MacftError(
            f"Cannot tell which columns of {sample[0].file} hold the words and their tags: {listing(columns, 30)}. "
            "Set data.text_column and data.label_column."
        )
    return TaggedColumns(text, tags, has_spans)


def _likeliest_tag_column(sample: Sequence[Row], columns: list[str]) -> str | None:
    """Prefers entities to other tags. With no sign of either, as where no row has an entity, the name decides."""
    named = _in_order_of(names.TAGS, columns)
    for has_tags in (_has_bio_tags_or_spans, _has_a_tag_for_each_word):
        for column in named:
            # In integer tags the entities do not show, so only their column's name puts them before others.
            if plain_name(column) == "ner_tags":
                return column
            if has_tags([row for row in sample if is_filled(row.fields.get(column))], column):
                return column
    return next(iter(named), None)


def _in_order_of(usual_names: Sequence[str], columns: Sequence[str]) -> list[str]:
    return sorted(matching(columns, usual_names), key=lambda column: usual_names.index(plain_name(column)))


def _is_span_column(sample: Sequence[Row], column: str) -> bool:
    cells = [row.fields.get(column) for row in sample]
    if any(map(holds_spans, cells)):
        return True
    has_no_entities = not any(is_filled(cell) and cell != "[]" for cell in cells)
    return has_no_entities and bool(matching([column], (*names.SPANS, "label")))


def _has_bio_tags_or_spans(rows: Sequence[Row], column: str) -> bool:
    for row in rows:
        cell = row.fields[column]
        if holds_spans(cell):
            return True
        tags = set(_items_or_words(cell))
        if len(tags) > 1 and "O" in tags and all(map(is_bio_tag, tags)):
            return True
    return False


def _has_a_tag_for_each_word(rows: Sequence[Row], column: str) -> bool:
    """Guesses whether a column's lists are word tags, in any scheme, from their lengths."""
    tag_lists = [_items_or_words(row.fields[column]) for row in rows]
    has_list_of_words = any(matching(row.fields, ("tokens", "words")) for row in rows)
    if max(map(len, tag_lists), default=0) < 2:
        return False
    # A list of labels has each once.
    if not has_list_of_words and all(len(set(tags)) == len(tags) for tags in tag_lists):
        return False
    # Lists that mark labels with 0 and 1 all have one length.
    lengths = set(map(len, tag_lists))
    if not has_list_of_words and len(lengths) == 1 and all(set(tags) <= {"0", "1"} for tags in tag_lists):
        return False

    aligned_rows = 0
    for row, tags in zip(rows, tag_lists):
        word_counts = {len(_items_or_words(cell)) for name, cell in row.fields.items() if name != column}
        if len(tags) in word_counts:
            aligned_rows += 1
    return aligned_rows > _MIN_ALIGNED_FRACTION * len(rows)


def _items_or_words(cell: object) -> list[str]:
    items = _as_list(cell)
    if items is not None:
        return list(map(str, items))
    return _split_tags(cell) if isinstance(cell, str) else []


def _read_tags(cell: object) -> list[str]:
    items = _as_list(cell)
    if items is None:
        return _split_tags(as_text(cell, "tags"))
    return [as_text(item, "tag").strip() for item in items]


def _split_tags(text: str) -> list[str]:
    """Splits at spaces, or at commas if those part BIO tags. A comma may itself be a part of speech."""
    between_commas = [part.strip() for part in text.split(",")]
    if len(between_commas) > 1 and all(map(is_bio_tag, between_commas)):
        return between_commas
    return text.split()


def _as_list(cell: object) -> Sequence[object] | None:
    """Returns a list, or one that JSON, pandas or NumPy has printed, and None for anything else."""
    if isinstance(cell, list | tuple):
        return cell
    if not isinstance(cell, str):
        return None
    cell = cell.strip()
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(*PARSE_ERRORS):
        return list(json.loads(cell))

    # NumPy prints no commas, so Python would join its strings into one.
    items = _PRINTED_ITEM.findall(cell[1:-1])
    if not all(quoted or bare.lstrip("-").isdecimal() or is_bio_tag(bare) for quoted, bare in items):
        return None
    with suppress(*PARSE_ERRORS):
        return [bare or _unquoted(quoted) for quoted, bare in items]
    return None


def _unquoted(literal: str) -> str:
    return str(ast.literal_eval(literal)) if "\\" in literal else literal[1:-1]
