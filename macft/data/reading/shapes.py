"""Recognising what a data set's rows are, from its columns and its first rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from macft.data.chat.chat_rows import answered_prompt, preference_pair, whole_chat
from macft.data.reading import columns as names
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column, matching, plain_name, unrecognised
from macft.data.reading.labels import as_flag, as_number
from macft.data.reading.rows import Row, SkipRow, as_text, is_missing
from macft.errors import MacftError, listing
from macft.recipe import Data

SAMPLE_ROWS = 1000
_SAMPLE_CHARACTERS, _ROWS_FOR_A_LATE_COLUMN, _MOST_LATE_COLUMNS = 1 << 22, 50, 200


class RowKind(Enum):
    CHATS_OR_TEXTS = auto()
    LABELLED = auto()
    PAIRS = auto()


@dataclass(frozen=True)
class RowShape:
    description: str
    read: Callable[[Row], Any]


@dataclass(frozen=True)
class LabelledColumns:
    text: str
    labels: str | list[str]
    """One column of labels, or several of 0 and 1."""

    @property
    def description(self) -> str:
        if isinstance(self.labels, str):
            return f"texts in {self.text}, labelled by {self.labels}"
        return f"texts in {self.text}, labelled by the 0/1 columns {listing(self.labels)}"


def sample_of(rows: Iterable[Row]) -> tuple[list[Row], bool]:
    """The first rows, the first of each file with other columns, and the first that fill a column that was empty.

    Also whether that is all rows.
    """
    sample: list[Row] = []
    early: set[str] = set()
    late: Counter[str] = Counter()
    size = count = 0
    file, layouts = None, set[frozenset[str]]()
    for count, row in enumerate(rows, 1):
        if row.file != file:
            file = row.file
            is_new_layout = frozenset(row.fields) not in layouts and len(layouts) < _MOST_LATE_COLUMNS
            layouts.add(frozenset(row.fields))
            wanted_of_file = _ROWS_FOR_A_LATE_COLUMN if is_new_layout else 0
        wanted_of_file -= 1
        if count <= SAMPLE_ROWS and size <= _SAMPLE_CHARACTERS:
            size += len(str(row.fields))
            early.update(column for column, value in row.fields.items() if not is_missing(value))
            sample.append(row)
        elif not early.issuperset(row.fields):
            new = [column for column, value in row.fields.items() if column not in early and not is_missing(value)]
            late.update(column for column in new if column in late or len(late) < _MOST_LATE_COLUMNS)
            if wanted_of_file >= 0 or any(0 < late[column] <= _ROWS_FOR_A_LATE_COLUMN for column in new):
                sample.append(row)
        elif wanted_of_file >= 0:
            sample.append(row)
    return sample, len(sample) == count


def columns_of(sample: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in sample for column in row.fields))


def guess_kind(sample: Sequence[Row], settings: Data) -> RowKind:
    """Refuses where two kinds are plausible."""
    kinds = ByFile(sample, settings, _kind_of_file).shapes
    # Files of different kinds are one data set with cells missing, as far as any reader can tell.
    return next(iter(kinds.values())) if len(set(kinds.values())) == 1 else _kind_of_file(sample, settings)


def _kind_of_file(sample: Sequence[Row], settings: Data) -> RowKind:
    columns = columns_of(sample)
    if settings.label_column != "auto":
        return RowKind.LABELLED
    if settings.completion_column != "auto":
        return RowKind.CHATS_OR_TEXTS
    if len(set(map(plain_name, matching(columns, names.PAIR)))) == 2:
        return RowKind.PAIRS
    if settings.text_column == "auto" and (matching(columns, names.MESSAGES) or _has_answers(columns)):
        if label := matching(columns, ("label", "labels")):
            if all(as_flag(row.fields[label[0]]) is not None for row in sample if row.fields.get(label[0])):
                raise MacftError(
                    f"These rows mark each answer as good or bad, in {label[0]}. Set task=kto to learn from both "
                    "kinds: SFT would learn the bad answers too. To classify, set data.text_column and "
                    "data.label_column."
                )
            raise MacftError(
                f"These rows hold answers and also a {label[0]} column. Set task=sft to train the answers, or "
                "data.text_column and data.label_column to classify."
            )
        return RowKind.CHATS_OR_TEXTS
    if matching(columns, names.LABEL) or len(_flag_columns(sample)) > 1:
        return RowKind.LABELLED
    text = find_column(columns, names.TEXT, "text_column", settings.text_column)
    if text is None:
        raise unrecognised(columns, sample[0].file)
    if maybe := [column for column in columns if column != text and _looks_like_labels(sample, column)]:
        raise MacftError(
            f"The column {maybe[0]} may hold labels. Set data.label_column={maybe[0]} to classify, or task=sft to "
            f"train on {text} alone. The columns are {listing(columns, 30)}."
        )
    return RowKind.CHATS_OR_TEXTS


def text_column(sample: Sequence[Row], settings: Data) -> str | None:
    """The column to classify or embed."""
    columns = columns_of(sample)
    usual = find_column(columns, names.TEXT, "text_column", settings.text_column)
    return usual or find_column(columns, (*names.PROMPT[:4], "input", "word", "words"), "text_column")


def labelled_columns(sample: Sequence[Row], settings: Data) -> LabelledColumns:
    columns, chosen = columns_of(sample), settings.label_column
    text = text_column(sample, settings)
    labels: str | list[str] | None
    if isinstance(chosen, list) or ("," in chosen and chosen not in columns):
        listed = chosen if isinstance(chosen, list) else chosen.split(",")
        labels = [str(find_column(columns, (), "label_column", name)) for name in listed]
    else:
        flags, named = _flag_columns(sample), matching(columns, names.LABEL)
        # One of many 0/1 columns may happen to have a name such as "sentiment".
        by_flags = chosen == "auto" and len(flags) > 1 and set(named) <= set(flags) and not matching(named, ["label"])
        labels = flags if by_flags else find_column(columns, names.LABEL, "label_column", chosen)
    if text is None or labels is None or text == labels:
        raise unrecognised(columns, sample[0].file)
    return LabelledColumns(text, labels)


def supervised_shapes(sample: Sequence[Row], settings: Data) -> Callable[[Row], RowShape]:
    """Finds each row's shape from the columns that it fills, since one file may mix several."""
    everything = columns_of(sample)
    usual = _supervised_shape(everything, settings)
    if usual is None:
        raise unrecognised(everything, sample[0].file)
    is_chosen = {settings.text_column, settings.prompt_column, settings.completion_column} != {"auto"}

    @lru_cache(256)
    def shape_of(filled: tuple[str, ...]) -> RowShape:
        # A row whose answer is missing must not pass for plain text.
        is_partial = not _has_answers(filled) and matching(filled, names.PROMPT + names.COMPLETION)
        if is_chosen or (is_partial and not matching(filled, names.MESSAGES)):
            return usual
        return _supervised_shape(filled, settings) or usual

    return lambda row: shape_of(tuple([column for column, value in row.fields.items() if not is_missing(value)]))


def pair_shape(sample: Sequence[Row], settings: Data) -> RowShape:
    columns = columns_of(sample)
    if len(set(map(plain_name, matching(columns, names.PAIR)))) < 2:
        raise MacftError(f"Preference pairs need the columns chosen and rejected. These rows have {listing(columns)}.")
    prompt = find_column(columns, names.PROMPT, "prompt_column", settings.prompt_column)
    prompt = prompt or find_column(columns, (*names.MESSAGES, "input"), "prompt_column")

    description = "preference pairs" + (f" with the prompt in {prompt}" if prompt else "")
    return RowShape(description, lambda row: preference_pair(row, prompt, settings.chat_template != "raw"))


def _supervised_shape(columns: Sequence[str], settings: Data) -> RowShape | None:
    wants_answers = settings.prompt_column != "auto" or settings.completion_column != "auto"
    if settings.text_column == "auto" or wants_answers:
        if not wants_answers and (chat := matching(columns, names.MESSAGES)):
            return RowShape(f"chats in {chat[0]}", lambda row: whole_chat(row, chat[0]))
        if wants_answers or _has_answers(columns):
            answer = find_column(columns, names.COMPLETION, "completion_column", settings.completion_column)
            others = [column for column in columns if column != answer]
            prompt = find_column(others, names.PROMPT, "prompt_column", settings.prompt_column)
            prompt = prompt or find_column(others, ("input", *names.TEXT), "prompt_column")
            if prompt is None or answer is None:
                return None
            context = "".join(f" and {column}" for column in matching(others, names.CONTEXT) if column != prompt)
            return RowShape(
                f"prompts in {prompt}{context}, answers in {answer}",
                lambda row: answered_prompt(row, prompt, answer, settings.chat_template != "raw"),
            )
    text = find_column(columns, names.TEXT, "text_column", settings.text_column)
    return RowShape(f"plain text in {text}", lambda row: _plain_text(row.cell(text))) if text else None


def _has_answers(columns: Sequence[str]) -> bool:
    return bool(matching(columns, (*names.PROMPT, "input")) and matching(columns, names.COMPLETION))


def _plain_text(value: Any) -> str:
    if is_missing(value):
        raise SkipRow("the text is empty")
    return as_text(value, "text")


def _flag_columns(sample: Sequence[Row]) -> list[str]:
    def is_flags(column: str) -> bool:
        values = [row.fields[column] for row in sample if not is_missing(row.fields.get(column))]
        numbers = [number for value in values if (number := as_number(value)) is not None]
        # A stray "n/a" must not make it another kind of column: reading will name its line.
        return len(numbers) > len(values) / 2 and set(numbers) <= {0, 1}

    return [column for column in columns_of(sample) if not names.is_bookkeeping(column) and is_flags(column)]


def _looks_like_labels(sample: Sequence[Row], column: str) -> bool:
    values = [row.fields[column] for row in sample if not is_missing(row.fields.get(column))]
    if names.is_bookkeeping(column) or any(isinstance(value, dict) for value in values):
        return False
    return 1 < len(set(map(str, values))) < max(3, 0.7 * len(values))
