"""Refuses rows for tasks that macft does not have. Read as its own kinds of row, they would train the wrong thing."""

import re
from collections.abc import Sequence

from macft.data.reading import columns as names
from macft.data.reading.columns import matching, plain_name
from macft.data.reading.labels import read_label
from macft.data.reading.rows import Row, columns_of, is_filled
from macft.errors import MacftError
from macft.recipe import Data

_MEDIA_COLUMN = re.compile(r"(?:.*_)?(audio|video)(?:s|_?\d+|_(?:path|file|url|name)s?)?")
_MEDIA_FILE = re.compile(r"(?i)^(?:data:|https?://)|\.(?:png|jpe?g|gif|wav|mp3|flac|mp4)\b")
_BIO_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_TAG_COLUMNS = ("ner_tags", "pos_tags", "chunk_tags", "upos", "ner", "entities", "spans")
# Lists are taken for word tags if in more than this fraction of the rows they have one item for each word.
_MIN_ALIGNED_FRACTION = 0.9


def refuse_unsupported(sample: Sequence[Row], settings: Data, *, is_inferred: bool, may_be_labelled: bool) -> None:
    """Refuses sound, video and word tags, before the rows are matched with any of macft's shapes.

    `is_inferred` says that the recipe names no task, and `may_be_labelled` that the task may be a classifier.
    A text column that the user has chosen is taken alone, whatever is beside it.
    """
    if settings.text_column == "auto":
        refuse_media(sample)
    columns = columns_of(sample)
    if not may_be_labelled or settings.completion_column != "auto":
        return
    if is_inferred and matching(columns, (*names.MESSAGES, *names.COMPLETION, *names.PAIR)):
        return
    for column in _possible_tag_columns(columns, settings.label_column):
        rows = [row for row in sample if is_filled(row.fields.get(column))]
        if _has_bio_tags_or_spans(rows, column) or (is_inferred and _has_a_tag_for_each_word(rows, column)):
            raise MacftError(
                f"The column {column} has a tag for each word or span, as for named entities, and macft has no task "
                "for that. Its classifiers label whole texts."
            )


def refuse_media(rows: Sequence[Row]) -> None:
    """Refuses rows that hold sound or video."""
    for row in rows:
        for column, value in row.fields.items():
            if _MEDIA_COLUMN.fullmatch(plain_name(column)) and _is_media(value):
                raise MacftError(
                    f"{row.place}: the column {column} holds sound or video, which macft does not read. If "
                    "nothing depends on it, remove that column."
                )


def _possible_tag_columns(columns: list[str], label_column: str | list[str]) -> list[str]:
    if not isinstance(label_column, str):
        return []
    if plain_name(label_column) != "auto":
        return matching(columns, [plain_name(label_column)])
    return matching(columns, names.LABEL) or matching(columns, _TAG_COLUMNS)


def _has_bio_tags_or_spans(rows: Sequence[Row], column: str) -> bool:
    for row in rows:
        value = row.fields[column]
        if isinstance(value, list) and any(map(_is_span, value)):
            return True
        tags = set(_items_or_words(value))
        if len(tags) > 1 and "O" in tags and all(map(_BIO_TAG.fullmatch, tags)):
            return True
    return False


def _has_a_tag_for_each_word(rows: Sequence[Row], column: str) -> bool:
    """Guesses whether a column's lists are word tags, in any scheme, from their lengths."""
    tag_lists = [_items_or_words(row.fields[column]) for row in rows]
    # A list of labels has each once.
    if all(len(set(tags)) == len(tags) for tags in tag_lists):
        return False
    # Lists that mark labels with 0 and 1 all have one length.
    lengths = set(map(len, tag_lists))
    if len(lengths) == 1 and all(set(tags) <= {"0", "1"} for tags in tag_lists):
        return False

    aligned_rows = 0
    for row, tags in zip(rows, tag_lists):
        word_counts = {len(_items_or_words(value)) for name, value in row.fields.items() if name != column}
        if len(tags) in word_counts:
            aligned_rows += 1
    return aligned_rows > _MIN_ALIGNED_FRACTION * len(rows)


def _items_or_words(value: object) -> list[str]:
    """Returns the items of a list, which may be printed as text, or the words of any other text."""
    if isinstance(value, list):
        return list(map(str, value))
    if not isinstance(value, str):
        return []
    if not value.lstrip().startswith("["):
        return value.split()
    items = read_label(value)
    return list(items) if isinstance(items, tuple) else []


def _is_span(item: object) -> bool:
    """Tells whether an item is an object with a start, or is spaCy's (start, end, label)."""
    if isinstance(item, dict):
        return any(str(key).startswith("start") for key in item)
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], int)


def _is_media(value: object) -> bool:
    """Tells whether a cell holds media or names a media file, as against a caption or a count."""
    if not is_filled(value):
        return False
    if isinstance(value, list):
        value = value[0]
    if isinstance(value, str):
        return bool(_MEDIA_FILE.search(value))
    return not isinstance(value, int | float)
