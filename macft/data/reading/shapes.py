"""Recognises what a data set's rows are, from its columns and a sample of its rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

from macft.data.chat.from_rows import read_chat, read_preference_pair, read_prompt_and_answer
from macft.data.reading import columns as names
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column, is_id_column, matching, plain_name, unknown_columns_error
from macft.data.reading.image_columns import image_column_of, refuse_possible_prompts, with_image_as_prompt
from macft.data.reading.labels import as_flag, as_number
from macft.data.reading.retrieval import has_retrieval_columns
from macft.data.reading.rows import Row, SkipRow, as_text, columns_of, is_filled, is_missing
from macft.data.reading.scores import ScoredColumns, chosen_columns, holds_fractions, numeric_columns, scored_columns
from macft.data.reading.tagged_rows import find_tag_column
from macft.data.reading.text_pairs import TextColumns, pair_columns
from macft.errors import MacftError, listing
from macft.recipe import Data

SAMPLE_ROWS = 1000
_SAMPLE_CHARACTERS = 1 << 22
# Past the first rows, the sample takes this many rows for each new column or set of columns, of which it follows
# only so many.
_ROWS_PER_NOVELTY = 50
_MAX_NOVELTIES = 200
# A column may hold labels if its distinct values number less than this fraction of its rows.
_MAX_DISTINCT_LABEL_FRACTION = 0.7
# Whole numbers in a column such as `score` are classes up to a scale from 0 to 10, or if each has this many rows.
_MAX_SCORES_AS_CLASSES = 11
_MIN_ROWS_PER_CLASS = 20


class RowKind(Enum):
    """What rows hold, which decides the task when the recipe does not."""

    CHATS_OR_TEXTS = "chats or plain text"
    LABELLED = "labelled texts"
    SCORED = "texts with numbers"
    TAGGED = "tagged words"
    PAIRS = "preference pairs"
    RETRIEVAL = "queries with passages"


@dataclass(frozen=True)
class RowShape:
    """One way to read a row, with a description of it for the user."""

    description: str
    read: Callable[[Row], Any]
    """Returns a `Conversation` or a plain text. For a preference pair, it returns two."""


@dataclass(frozen=True)
class LabelledColumns:
    """The columns that a classifier is trained on."""

    texts: TextColumns
    labels: str | list[str]
    """One column of labels, or several of 0 and 1."""

    @property
    def description(self) -> str:
        if isinstance(self.labels, str):
            return f"{self.texts.description}, labelled by {self.labels}"
        return f"{self.texts.description}, labelled by the 0/1 columns {listing(self.labels)}"


def sample_of(rows: Iterable[Row]) -> tuple[list[Row], bool]:
    """Returns a sample that shows every column, and whether it holds all of the rows.

    It has the first rows, the first of each file with other columns, and the first that fill a column that was empty.
    """
    sample: list[Row] = []
    early_columns: set[str] = set()
    late_column_uses: Counter[str] = Counter()
    column_sets: set[frozenset[str]] = set()
    file = None
    file_sampled_until = 0
    characters = 0
    row_count = 0
    for row in rows:
        row_count += 1
        if row.file != file:
            file = row.file
            column_set = frozenset(row.fields)
            is_new = column_set not in column_sets and len(column_sets) < _MAX_NOVELTIES
            column_sets.add(column_set)
            file_sampled_until = row_count + _ROWS_PER_NOVELTY if is_new else 0

        is_sampled = row_count < file_sampled_until
        if row_count <= SAMPLE_ROWS and characters <= _SAMPLE_CHARACTERS:
            characters += len(str(row.fields))
            early_columns.update(_columns_with_content(row))
            is_sampled = True
        elif not early_columns.issuperset(row.fields):
            for column in _columns_with_content(row):
                is_followed = column in late_column_uses or len(late_column_uses) < _MAX_NOVELTIES
                if column not in early_columns and is_followed:
                    late_column_uses[column] += 1
                    is_sampled |= late_column_uses[column] <= _ROWS_PER_NOVELTY
        if is_sampled:
            sample.append(row)
    return sample, len(sample) == row_count


def guess_kind(sample: Sequence[Row], settings: Data) -> RowKind:
    """Tells what the rows hold, and refuse where two kinds are plausible."""
    file_by_kind = {kind: file for file, kind in ByFile(sample, settings, _kind_of_rows).shapes.items()}
    if len(file_by_kind) == 1:
        return next(iter(file_by_kind))
    try:
        # Files of different kinds are one data set with cells missing, as far as any reader can tell.
        return _kind_of_rows(sample, settings)
    except MacftError:
        contents = " and ".join(f"{file} has {kind.value}" for kind, file in file_by_kind.items())
        raise MacftError(
            f"{contents}. All the sources of a run serve one task, so train on them in separate runs, or set task."
        ) from None


def text_column(sample: Sequence[Row], settings: Data) -> str | None:
    """Finds the column to classify or embed."""
    columns = columns_of(sample)
    column = find_column(columns, names.TEXT, "text_column", settings.text_column)
    return column or find_column(columns, (*names.QUESTION, "input", "word", "words"), "text_column")


def input_columns(sample: Sequence[Row], settings: Data) -> TextColumns:
    """Finds the column of the texts to judge, or the two of text pairs, or refuses."""
    pair = pair_columns(sample, settings)
    if pair:
        return pair
    text = text_column(sample, settings)
    if text is not None:
        return TextColumns(text)
    image_column = image_column_of(sample)
    if image_column is None:
        raise unknown_columns_error(columns_of(sample), sample[0].file)
    labels = [*names.LABEL, *names.SCORE, *chosen_columns(columns_of(sample), settings.label_column)]
    refuse_possible_prompts(sample, labels, "text_column")
    return TextColumns(image_column)


def labelled_columns(sample: Sequence[Row], settings: Data) -> LabelledColumns:
    """Finds a classifier's columns, or refuse."""
    texts = input_columns(sample, settings)
    labels = _label_columns(sample, settings.label_column)
    if labels is None or labels in texts:
        raise unknown_columns_error(columns_of(sample), sample[0].file)
    return LabelledColumns(texts, labels)


def regression_columns(sample: Sequence[Row], settings: Data) -> ScoredColumns:
    """Finds the columns of texts with numbers, or refuses."""
    return scored_columns(sample, input_columns(sample, settings), settings)


def supervised_shapes(sample: Sequence[Row], settings: Data) -> Callable[[Row], RowShape]:
    """Returns a function that finds a row's shape from the columns that it fills, since one file may mix several."""
    settings = with_image_as_prompt(sample, settings)
    all_columns = columns_of(sample)
    default_shape = _supervised_shape(all_columns, settings)
    if default_shape is None:
        raise unknown_columns_error(all_columns, sample[0].file)
    recipe_chooses = {settings.text_column, settings.prompt_column, settings.answer_column} != {"auto"}

    @lru_cache(256)
    def shape_of_columns(columns: tuple[str, ...]) -> RowShape:
        # A row whose answer is missing must not pass for plain text.
        is_partial = not _has_answers(columns) and matching(columns, names.PROMPT + names.COMPLETION)
        if recipe_chooses or (is_partial and not matching(columns, names.MESSAGES)):
            return default_shape
        return _supervised_shape(columns, settings) or default_shape

    return lambda row: shape_of_columns(_filled_columns(row))


def pair_shape(sample: Sequence[Row], settings: Data) -> RowShape:
    """Returns the way to read the rows as preference pairs, or refuse."""
    columns = columns_of(sample)
    if not _has_pairs(columns):
        raise MacftError(f"Preference pairs need the columns chosen and rejected. These rows have {listing(columns)}.")
    prompt = find_column(columns, names.PROMPT, "prompt_column", settings.prompt_column)
    prompt = prompt or find_column(columns, (*names.MESSAGES, "input"), "prompt_column")
    description = "preference pairs"
    if prompt:
        description += f" with the prompt in {prompt}"
    elif image_column_of(sample):
        refuse_possible_prompts(sample, names.PAIR, "prompt_column")
    reads_transcripts = settings.chat_template != "raw"
    return RowShape(description, lambda row: read_preference_pair(row, prompt, reads_transcripts))


def _kind_of_rows(sample: Sequence[Row], settings: Data) -> RowKind:
    columns = columns_of(sample)
    if find_tag_column(sample, settings):
        return RowKind.TAGGED
    if settings.label_column != "auto":
        return _labelled_or_scored(sample, settings)
    if settings.completion_column != "auto":
        return RowKind.CHATS_OR_TEXTS
    if _has_pairs(columns):
        return RowKind.PAIRS
    if settings.prompt_column == "auto" and has_retrieval_columns(sample):
        return RowKind.RETRIEVAL
    has_chosen_texts = {settings.text_column, settings.pair_column} != {"auto"}
    if not has_chosen_texts and (matching(columns, names.MESSAGES) or _has_answers(columns)):
        _refuse_labelled_answers(sample, columns)
        return RowKind.CHATS_OR_TEXTS
    if matching(columns, names.LABEL) or len(_flag_columns(sample)) > 1 or _score_columns(sample):
        return _labelled_or_scored(sample, settings)

    pair = pair_columns(sample, settings)
    if pair:
        raise MacftError(
            f"These rows have {pair.description}, and no column with a usual name for a label or a score. Name it "
            "with data.label_column. If the two texts of each row belong together, set task=embed or task=rerank."
        )
    image_column = image_column_of(sample)
    if image_column and matching(columns, (*names.COMPLETION, *names.CAPTION)):
        return RowKind.CHATS_OR_TEXTS
    text = find_column(columns, names.TEXT, "text_column", settings.text_column) or image_column
    if text is None:
        raise unknown_columns_error(columns, sample[0].file)
    _refuse_possible_labels(sample, columns, text)
    return RowKind.CHATS_OR_TEXTS


def _labelled_or_scored(sample: Sequence[Row], settings: Data) -> RowKind:
    """Tells classes from scores. Whole numbers are classes, and so is whatever `data.labels` lists."""
    if settings.labels != "auto":
        return RowKind.LABELLED
    labels = chosen_columns(columns_of(sample), settings.label_column) or _label_columns(sample, "auto") or []
    label_columns = [labels] if isinstance(labels, str) else labels
    if any(holds_fractions(sample, column) for column in label_columns):
        return RowKind.SCORED
    is_unchosen_score = settings.label_column == "auto" and label_columns == _score_columns(sample)
    if is_unchosen_score and _is_mostly_distinct(sample, label_columns[0]):
        raise MacftError(
            f"The column {label_columns[0]} holds whole numbers, with too many different ones to be classes. Set "
            "task=regress to learn them as numbers, or task=sft to train on the text alone."
        )
    return RowKind.LABELLED


def _refuse_possible_labels(sample: Sequence[Row], columns: list[str], text: str) -> None:
    """Refuses plain text beside a column that may have been meant as its labels."""
    for column in columns:
        if column != text and not sample[0].is_image_column(column) and _looks_like_labels(sample, column):
            numeric = numeric_columns(sample, columns)
            regression = f" task=regress to learn the numbers in {listing(numeric)}," if numeric else ""
            raise MacftError(
                f"The column {column} may hold labels. Set data.label_column={column} to classify,{regression} or "
                f"task=sft to train on {text} alone. The columns are {listing(columns, 30)}."
            )


def _score_columns(sample: Sequence[Row]) -> list[str]:
    """Returns the columns that hold numbers, and have a usual name for a score."""
    return numeric_columns(sample, matching(columns_of(sample), names.SCORE))


def _is_mostly_distinct(sample: Sequence[Row], column: str) -> bool:
    values = _present_values(sample, column)
    return len(set(map(str, values))) > max(_MAX_SCORES_AS_CLASSES, len(values) / _MIN_ROWS_PER_CLASS)


def _refuse_labelled_answers(sample: Sequence[Row], columns: list[str]) -> None:
    """Refuses answers that have a label too, since they may be meant for any of three tasks."""
    label_columns = matching(columns, ("label", "labels"))
    if not label_columns:
        return
    column = label_columns[0]
    labels = [row.fields[column] for row in sample if row.fields.get(column)]
    if all(as_flag(label) is not None for label in labels):
        raise MacftError(
            f"These rows mark each answer as good or bad, in {column}. Set task=kto to learn from both kinds: SFT "
            "would learn the bad answers too. To classify, set data.text_column and data.label_column."
        )
    raise MacftError(
        f"These rows hold answers and also a {column} column. Set task=sft to train the answers, or "
        "data.text_column and data.label_column to classify."
    )


def _label_columns(sample: Sequence[Row], setting: str | list[str]) -> str | list[str] | None:
    """Finds the one column of labels, or the several of 0 and 1. `setting` is `data.label_column`."""
    columns = columns_of(sample)
    if isinstance(setting, str) and "," in setting and setting not in columns:
        setting = setting.split(",")
    if isinstance(setting, list):
        return [str(find_column(columns, (), "label_column", name)) for name in setting]
    if setting == "auto":
        flag_columns = _flag_columns(sample)
        # One of many 0/1 columns may happen to have a name such as "sentiment".
        named_are_flags = set(matching(columns, names.LABEL)) <= set(flag_columns)
        if len(flag_columns) > 1 and named_are_flags and not matching(columns, ["label"]):
            return flag_columns
    column = find_column(columns, names.LABEL, "label_column", setting)
    return column or find_column(_score_columns(sample), names.SCORE, "label_column")


def _supervised_shape(columns: Sequence[str], settings: Data) -> RowShape | None:
    if settings.prompt_column != "auto" or settings.completion_column != "auto":
        return _prompt_and_answer_shape(columns, settings)
    if settings.text_column == "auto":
        chat_columns = matching(columns, names.MESSAGES)
        if chat_columns:
            return RowShape(f"chats in {chat_columns[0]}", lambda row: read_chat(row, chat_columns[0]))
        if _has_answers(columns):
            return _prompt_and_answer_shape(columns, settings)
    text = find_column(columns, names.TEXT, "text_column", settings.text_column)
    if not text:
        return None
    return RowShape(f"plain text in {text}", lambda row: _read_plain_text(row.cell(text)))


def _prompt_and_answer_shape(columns: Sequence[str], settings: Data) -> RowShape | None:
    answer = find_column(columns, names.COMPLETION, "completion_column", settings.answer_column)
    other_columns = [column for column in columns if column != answer]
    prompt = find_column(other_columns, names.PROMPT, "prompt_column", settings.prompt_column)
    prompt = prompt or find_column(other_columns, ("input", *names.TEXT), "prompt_column")
    if prompt is None or answer is None:
        return None
    context_columns = [column for column in matching(other_columns, names.CONTEXT) if column != prompt]
    description = f"prompts in {' and '.join([prompt, *context_columns])}, answers in {answer}"
    reads_transcripts = settings.chat_template != "raw"
    return RowShape(description, lambda row: read_prompt_and_answer(row, prompt, answer, reads_transcripts))


def _has_answers(columns: Sequence[str]) -> bool:
    return bool(matching(columns, (*names.PROMPT, "input")) and matching(columns, names.COMPLETION))


def _has_pairs(columns: Sequence[str]) -> bool:
    return set(names.PAIR) <= set(map(plain_name, columns))


def _read_plain_text(value: object) -> str:
    if is_missing(value):
        raise SkipRow("the text is empty")
    return as_text(value, "text")


def _flag_columns(sample: Sequence[Row]) -> list[str]:
    """Returns the columns that hold 0 and 1."""
    flag_columns = []
    for column in columns_of(sample):
        if is_id_column(column):
            continue
        values = _present_values(sample, column)
        numbers = [number for number in map(as_number, values) if number is not None]
        # A stray "n/a" must not make it another kind of column: reading will name its line.
        if len(numbers) > len(values) / 2 and set(numbers) <= {0, 1}:
            flag_columns.append(column)
    return flag_columns


def _looks_like_labels(sample: Sequence[Row], column: str) -> bool:
    values = _present_values(sample, column)
    if is_id_column(column) or any(isinstance(value, dict) for value in values):
        return False
    distinct_count = len(set(map(str, values)))
    return 1 < distinct_count < max(3, _MAX_DISTINCT_LABEL_FRACTION * len(values))


def _present_values(sample: Sequence[Row], column: str) -> list[object]:
    return [row.fields[column] for row in sample if not is_missing(row.fields.get(column))]


def _columns_with_content(row: Row) -> list[str]:
    """An empty list does not count, since it shows nothing of what the column holds, such as images."""
    return [column for column, value in row.fields.items() if is_filled(value)]


def _filled_columns(row: Row) -> tuple[str, ...]:
    return tuple([column for column, value in row.fields.items() if not is_missing(value)])
