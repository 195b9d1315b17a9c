"""Recognises and reads rows whose words have tags, or whose text has spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, matching, plain_name
from macft.data.reading.rows import Row, SkipRow, as_text, columns_of, is_filled, is_missing
from macft.data.reading.spans import holds_spans, read_spans
from macft.data.reading.tag_schemes import Span, mark_entities
from macft.data.reading.word_lists import as_list, items_of_any_cell, read_tags, read_words
from macft.data.reading.word_tables import is_one_word
from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.recipe import Data

LISTS_OF_WORDS = ("tokens", "words")
"""The names of a column that can only hold words, whatever its cells look like."""

# Lists are taken for word tags if in more than this fraction of the rows they have one item for each word.
_MIN_ALIGNED_FRACTION = 0.9
_TEXT_NAMES = (*names.TEXT, *names.QUESTION, "input")
_ENTITY_TAG_NAMES = ("ner_tags", "ner_tag", "ner", "ner_labels")
_ANSWER_NAMES = (*names.MESSAGES, *names.COMPLETION, *names.PAIR)
_LABEL_STUDIO_TEXTS = "data"
# These are the values of Prodigy's column `answer`.
_PRODIGY_REFUSALS = ("reject", "ignore")
_PRODIGY_ANSWERS = ("accept", *_PRODIGY_REFUSALS)
# transformers writes -100 for a word that has no tag, and `datasets` writes -1.
_TAGS_FOR_NO_TAG = {"", "-100", "-1"}


class TaggedWords(NamedTuple):
    """A row that has a tag for each word."""

    words: list[str]
    tags: list[str]
    """As the row writes them, which may be as numbers."""


class TextWithSpans(NamedTuple):
    """A row whose spans count its text's characters."""

    text: str
    spans: list[Span]
    """In the order of the text. They may overlap."""


@dataclass(frozen=True)
class TaggedColumns:
    """The columns that a tagger is trained on."""

    text: str
    """The column of the words, or of the text."""
    tags: str
    """The column of the tags, or of the spans."""
    has_spans: bool

    @property
    def description(self) -> str:
        """Says which columns these are, for the summary of the data."""
        if self.has_spans:
            return f"texts in {self.text}, with spans in {self.tags}"
        return f"words in {self.text}, tagged by {self.tags}"

    def read(self, row: Row) -> TaggedWords | TextWithSpans:
        """Reads one row. It raises `SkipRow` for one that does not say what each of its words is."""
        if self.has_spans:
            return self._read_spans(row)
        return self._read_words(row)

    def _read_spans(self, row: Row) -> TextWithSpans:
        """Reads a text and its spans. A row with none has no entity, unless its tool shows that nobody has said so."""
        text_cell = row.cell(self.text)
        spans_cell = row.cell(self.tags)
        # Label Studio's full export has the text among a task's fields.
        if isinstance(text_cell, dict):
            # A task with no entity has an annotation all the same. This one has yet to be read by anyone.
            if not as_list(spans_cell):
                raise SkipRow("it has not been annotated in Label Studio")
            text_cell = _label_studio_text(text_cell)
        text = as_text(text_cell, "text")
        if is_missing(text):
            raise SkipRow("the text is empty")
        if _has_prodigy_answer(row) and row.cell("answer") in _PRODIGY_REFUSALS:
            raise SkipRow("its spans were not accepted in Prodigy")
        return TextWithSpans(text, read_spans(spans_cell, text))

    def _read_words(self, row: Row) -> TaggedWords:
        """Reads the words, or the characters, and a tag for each."""
        cell = row.cell(self.text)
        words = read_words(cell)
        if all(map(is_missing, words)):
            raise SkipRow("the text is empty")
        tags = read_tags(row.cell(self.tags))
        if not tags:
            raise SkipRow("it has no tags")
        is_text = isinstance(cell, str) and len(words) != len(tags) and as_list(cell) is None
        if is_text and len(tags) == len(cell):
            words = list(cell)  # A tag for each character, as is usual in Chinese.
        if len(words) != len(tags):
            raise SkipRow("it does not have one tag for each word")
        if not _TAGS_FOR_NO_TAG.isdisjoint(tags):
            raise SkipRow("a word has no tag")
        return TaggedWords(words, tags)


def _label_studio_text(task: dict[str, object]) -> object:
    """Returns the text among a task's fields, which have the names of the columns that were imported."""
    candidates = _in_order_of(_TEXT_NAMES, list(task))
    if not candidates:
        candidates = [name for name, value in task.items() if isinstance(value, str)]
        if len(candidates) != 1:
            raise SkipRow(f"it is unclear which of {listing(task)} is its text. Export it as JSON-MIN")
    return task[candidates[0]]


def _has_prodigy_answer(row: Row) -> bool:
    """Tells whether a row's `answer` only says whether its spans were accepted."""
    return row.fields.get("answer") in _PRODIGY_ANSWERS


# Whether rows are tagged.


def find_tag_column(sample: Sequence[Row], settings: Data, *, is_certain: bool = False) -> str | None:
    """Returns the column that shows the rows to be tagged, if any does.

    With `is_certain`, a column counts only if it has BIO tags or spans, and not if it merely has a label for each word.
    """
    for column in _possible_tag_columns(sample, settings):
        if _has_bio_tags_or_spans(sample, column):
            return column
        if not is_certain and _has_a_tag_for_each_word(sample, column):
            return column
    return None


def refuse_word_tags(sample: Sequence[Row], settings: Data) -> None:
    """Refuses tagged rows for a task that judges whole texts, which would take the tags for a list of labels."""
    column = find_tag_column(sample, settings, is_certain=True)
    if column:
        raise MacftError(f"The column {column} has a tag for each word or span, as for named entities. Set task=tag.")


def is_one_tagged_text(lists: JsonObject) -> bool:
    """Tells a row of words and their tags from a table that has a list of cells for each column.

    Both are one object whose lists have the same length, and a JSON file may hold nothing else.
    """
    for column in matching(lists, LISTS_OF_WORDS):
        if all(map(is_one_word, lists[column])) and matching(lists, names.TAGS):
            return True
    return any(_has_bio_tags(lists[column]) for column in matching(lists, names.TAGS))


def _possible_tag_columns(sample: Sequence[Row], settings: Data) -> list[str]:
    """Returns the columns whose tags, if they have any, would be what the rows are for."""
    columns = columns_of(sample)
    if settings.completion_column != "auto" or not isinstance(settings.label_column, str):
        return []
    if settings.label_column != "auto":
        return matching(columns, [plain_name(settings.label_column)])
    # Rows with an answer are for a language model, whatever else they have.
    if matching(columns, _ANSWER_NAMES) and not any(map(_has_prodigy_answer, sample)):
        return []
    label_columns = matching(columns, names.LABEL)
    if label_columns and matching(columns, names.TEXT):
        # Beside a label for the whole text, such as an intent, entities are trained on only if the recipe says so.
        return label_columns
    return _in_order_of(names.TAGS, columns) + _other_entity_columns(sample, columns)


def _other_entity_columns(sample: Sequence[Row], columns: list[str]) -> list[str]:
    """Returns the columns beside a list of words that have BIO tags, under a name that is not usual for those."""
    if not matching(columns, LISTS_OF_WORDS):
        return []
    usual_columns = matching(columns, (*names.TAGS, *names.WORDS))
    entity_columns = []
    for column in columns:
        if column in usual_columns or "chunk" in plain_name(column):
            continue
        if any(map(_has_bio_tags, _filled_cells(sample, column))):
            entity_columns.append(column)
    return entity_columns


# Which columns to read.


def tagged_columns(sample: Sequence[Row], settings: Data) -> TaggedColumns:
    """Finds the columns of tagged rows, or refuses.

    The tags are found first, since spans need a column of text, and word tags go best with a list of words.
    """
    columns = columns_of(sample)
    if not isinstance(settings.label_column, str):
        raise MacftError("A word has one tag, so data.label_column names one column for task=tag.")
    chosen_tags = find_column(columns, (), "label_column", settings.label_column)
    tags = chosen_tags or _likeliest_tag_column(sample, columns)
    has_spans = tags is not None and _is_span_column(sample, tags)
    chosen_text = find_column(columns, (), "text_column", settings.text_column)
    text = chosen_text or _likeliest_text_column(columns, tags, has_spans)

    if has_spans and (text is None or _has_lists(sample, text)):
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
    # In integer tags the entities do not show, so only their column's name puts them before others.
    for column in matching(named, _ENTITY_TAG_NAMES):
        if _filled_cells(sample, column):
            return column
    # Phrases have BIO tags too, so they come last.
    phrases = matching(named, ["chunk_tags"])
    candidates = [column for column in named if column not in phrases]
    candidates += _other_entity_columns(sample, columns) + phrases
    for has_tags in (_has_bio_tags_or_spans, _has_a_tag_for_each_word):
        for column in candidates:
            if has_tags(sample, column):
                return column
    return next(iter(named), None)


def _likeliest_text_column(columns: list[str], tags: str | None, has_spans: bool) -> str | None:
    """Returns the column with the most usual name for what these tags belong to."""
    usual_names: tuple[str, ...] = (*names.WORDS, *_TEXT_NAMES)
    if has_spans:
        usual_names = (*_TEXT_NAMES, _LABEL_STUDIO_TEXTS)
    for column in _in_order_of(usual_names, columns):
        if column != tags:
            return column
    return None


def _in_order_of(usual_names: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Returns the columns that have one of these names, in the order of the names."""

    def rank(column: str) -> int:
        return usual_names.index(plain_name(column))

    return sorted(matching(columns, usual_names), key=rank)


# What a column holds.


def _filled_cells(sample: Sequence[Row], column: str) -> list[object]:
    """Returns the column's cells that hold something."""
    cells = (row.fields.get(column) for row in sample)
    return list(filter(is_filled, cells))


def _has_lists(sample: Sequence[Row], column: str) -> bool:
    """Tells whether any of the column's cells is a list, as of words."""
    return any(isinstance(row.fields.get(column), list) for row in sample)


def _is_span_column(sample: Sequence[Row], column: str) -> bool:
    """Tells whether a column has spans, or is meant for them. Objects that are no spans are then refused as such."""
    cells = [cell for cell in _filled_cells(sample, column) if cell != "[]"]
    if not cells:  # No row of the sample has an entity.
        return bool(matching([column], (*names.SPANS, "label")))
    for cell in cells:
        match cell:
            case dict() | [dict(), *_]:
                return True
    return any(map(holds_spans, cells))


def _has_bio_tags_or_spans(sample: Sequence[Row], column: str) -> bool:
    """Tells whether any row has an entity in this column. One is enough, since nothing else looks like either."""
    return any(holds_spans(cell) or _has_bio_tags(cell) for cell in _filled_cells(sample, column))


def _has_bio_tags(cell: object) -> bool:
    """Tells whether a cell's tags mark an entity among other words."""
    return mark_entities(items_of_any_cell(cell))


def _has_a_tag_for_each_word(sample: Sequence[Row], column: str) -> bool:
    """Guesses whether a column's lists are word tags, in any scheme, from their lengths."""
    rows = [row for row in sample if is_filled(row.fields.get(column))]
    tag_lists = [items_of_any_cell(row.fields[column]) for row in rows]
    if max(map(len, tag_lists), default=0) < 2:
        return False
    has_list_of_words = matching(columns_of(rows), LISTS_OF_WORDS)
    if not has_list_of_words and _may_be_labels_of_texts(tag_lists):
        return False

    # The words may be in any other column, as a list or as a text.
    aligned_rows = 0
    for row, tags in zip(rows, tag_lists):
        if len(tags) in _lengths_of_other_cells(row, column):
            aligned_rows += 1
    return aligned_rows > _MIN_ALIGNED_FRACTION * len(rows)


def _may_be_labels_of_texts(lists: list[list[str]]) -> bool:
    """A list of labels has each once. Lists that mark labels with 0 and 1 all have one length."""
    if all(len(set(items)) == len(items) for items in lists):
        return True
    lengths = set(map(len, lists))
    return len(lengths) == 1 and all(map({"0", "1"}.issuperset, lists))


def _lengths_of_other_cells(row: Row, column: str) -> set[int]:
    """Returns how many words or items each of a row's other cells has."""
    return {len(items_of_any_cell(cell)) for name, cell in row.fields.items() if name != column}
