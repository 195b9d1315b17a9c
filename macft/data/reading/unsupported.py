"""Rows for jobs that macft does not do. Read as its own kinds of row, they would train the wrong thing."""

import re
from collections.abc import Sequence

from macft.data.reading import columns as names
from macft.data.reading.columns import matching, plain_name
from macft.data.reading.labels import read_label
from macft.data.reading.rows import Row, is_filled
from macft.data.reading.shapes import columns_of
from macft.errors import MacftError
from macft.recipe import Data

_MEDIA = re.compile(r"(?:.*_)?(image|img|picture|photo|audio|video)(?:s|_?\d+|_(?:path|file|url|name)s?)?")
_MEDIA_FILE = re.compile(r"(?i)^(?:data:|https?://)|\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic|wav|mp3|flac|mp4)\b")
_NUMBERED_TEXTS = [
    (f"{name}{first}", f"{name}{second}")
    for name in ("sentence", "text", "question")
    for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
]
_TEXT_PAIRS = [
    *_NUMBERED_TEXTS,
    *(("text", "text_pair"), ("text", "text2"), ("text", "hypothesis"), ("premise", "hypothesis")),
    *(("question", "sentence"), ("question", "passage"), ("query", "passage"), ("query", "document")),
]
_WORD_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_TAG_COLUMNS = ("ner_tags", "pos_tags", "chunk_tags", "upos", "ner", "entities", "spans")


def refuse_unsupported(sample: Sequence[Row], settings: Data, *, is_inferred: bool, may_be_labelled: bool) -> None:
    """Before the rows are matched with any of macft's shapes. A column that the user has chosen is taken alone."""
    if settings.text_column == "auto":
        refuse_media(sample)
    columns = columns_of(sample)
    if not may_be_labelled or settings.completion_column != "auto":
        return
    if is_inferred and matching(columns, (*names.MESSAGES, *names.COMPLETION, *names.PAIR)):
        return
    if settings.text_column == "auto":
        refuse_text_pairs(sample)
    chosen = [plain_name(settings.label_column)] if isinstance(settings.label_column, str) else []
    label_columns = matching(columns, names.LABEL if chosen == ["auto"] else chosen)
    tag_columns = matching(columns, _TAG_COLUMNS) if chosen == ["auto"] and not label_columns else []
    for column in [*label_columns, *tag_columns]:
        rows = [row for row in sample if is_filled(row.fields.get(column))]
        if _holds_word_tags(rows, column, may_guess=is_inferred):
            raise MacftError(
                f"The column {column} has a tag for each word or span, as for named entities, and macft has no task "
                "for that. Its classifiers label whole texts."
            )


def refuse_media(rows: Sequence[Row]) -> None:
    for row in rows:
        if column := _media_column(row):
            raise MacftError(
                f"{row.place}: the column {column} holds images, sound or video, and macft reads only text. If "
                "nothing depends on them, remove that column."
            )


def refuse_text_pairs(rows: Sequence[Row]) -> None:
    columns = {plain_name(column) for row in rows for column, value in row.fields.items() if is_filled(value)}
    for first, second in _TEXT_PAIRS:
        if first in columns and second in columns:
            raise MacftError(
                f"These rows are text pairs, in {first} and {second}, and macft has no task for pairs. Join the two "
                f"texts in one column. To use one of them alone, set data.text_column={first}."
            )


def _holds_word_tags(rows: Sequence[Row], column: str, *, may_guess: bool) -> bool:
    tagged = repeats = 0
    for row in rows:
        value = row.fields[column]
        if isinstance(value, list) and any(map(_is_span, value)):
            return True
        tags = _tags(value)
        if len(tags) > 1 and all(map(_WORD_TAG.fullmatch, tags)) and "O" in tags and len(set(tags)) > 1:
            return True
        word_counts = {len(_tags(text)) for name, text in row.fields.items() if name != column}
        tagged += len(tags) in word_counts
        repeats += len(set(tags)) < len(tags)
    # A list of labels has each once. Lists that mark labels with 0 and 1 all have one length.
    lengths = {len(_tags(row.fields[column])) for row in rows}
    are_marks = len(lengths) == 1 and all(set(_tags(row.fields[column])) <= {"0", "1"} for row in rows)
    return may_guess and repeats > 0 and tagged > 0.9 * len(rows) and not are_marks


def _tags(value: object) -> list[str]:
    """The items of a list, or the words of a text."""
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return value.split()
    if isinstance(value, list):
        return list(map(str, value))
    items = read_label(value) if isinstance(value, str) else None
    return list(items) if isinstance(items, tuple) else []


def _is_span(item: object) -> bool:
    if isinstance(item, dict):
        return any(str(key).startswith("start") for key in item)
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], int)


def _media_column(row: Row) -> str | None:
    for column, value in row.fields.items():
        if _MEDIA.fullmatch(plain_name(column)) and is_filled(value):
            item = value[0] if isinstance(value, list) else value
            if _MEDIA_FILE.search(item) if isinstance(item, str) else not isinstance(item, int | float):
                return column
    return None
