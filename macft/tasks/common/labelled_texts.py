"""Reads labelled texts for `classify` and `multilabel`, and works out which labels the head has."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, sparse_labels
from macft.data.reading import labels as label_parsing
from macft.data.reading.by_file import ByFile
from macft.data.reading.labels import Label
from macft.data.reading.readers import TABLES, kind_of
from macft.data.reading.rows import ErrorValue, Row, SkipRow
from macft.data.reading.shapes import labelled_columns
from macft.data.reading.text_pairs import TextInput, character_count
from macft.errors import MacftError, counted, listing
from macft.notices import notice
from macft.tasks.common.row_reader import OpenedRows, RareLabel, RowReader
from macft.tasks.common.text_inputs import InputEncoder, InputReader

MAX_LABELS = 10_000

# Above this many labels, a column in which most values differ is probably not the labels.
_MANY_LABELS = 20
# Labels that occur once are pointed out only while they are at most this share of all uses.
_MAX_SHARE_OF_RARE_LABELS = 0.25
_MAX_RARE_LABELS_SHOWN = 5


@dataclass(frozen=True)
class LabelledData:
    """Tokenized splits whose `Examples.labels` have one column for each name in `labels`."""

    splits: list[Examples]
    labels: list[str]
    is_multilabel: bool
    has_pairs: bool | None


@dataclass(frozen=True)
class _RawSplit:
    """One split's tokenized texts, with their labels as the rows wrote them."""

    examples: Examples
    labels: list[Label]
    """One entry for each example."""
    flag_columns: list[str]
    """The names of the 0/1 columns, if that is how the labels are given."""


@dataclass(frozen=True)
class _LabelFormat:
    """How one cell holds several labels."""

    separator: str | None = None
    """What joins several names in one text, as in `sea|sky`."""
    vector_width: int | None = None
    """The length of lists such as `[0, 1, 1]`, which mark labels by position."""

    def names_in(self, label: Label) -> tuple[str, ...]:
        """Returns the names that a cell holds. For a 0/1 list, they are the positions that are set."""
        if label is None:
            return ()
        if isinstance(label, str):
            if self.separator:
                return label_parsing.split_joined(label, self.separator)
            return (label,)
        if self.vector_width:
            return tuple(str(position) for position, flag in enumerate(label) if label_parsing.as_flag(flag))
        return label


@dataclass(frozen=True)
class _LabelIndex:
    """Leads from a label as a row wrote it to outputs of the head."""

    head_labels: list[str]
    names_by_label: dict[Label, tuple[str, ...]]
    output_by_name: dict[str, int]


def read_labelled_splits(
    reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None, *, is_multilabel: bool | None
) -> LabelledData:
    """Tokenizes every split, and gives them one list of labels. With None for `is_multilabel`, the labels decide.

    `existing_labels` are those of a head that the model already has. Their order is kept if the data matches them.
    """
    inputs = InputReader(reader)
    splits = [_read_split(reader, source, inputs) for source in sources]
    if not splits[0].labels:
        raise reader.no_usable_rows_error("training")
    flag_columns = splits[0].flag_columns
    infers_labels = reader.settings.labels == "auto"

    bracketed_lists = label_parsing.bracketed_lists(_all_labels(splits), is_multilabel)
    if bracketed_lists:
        splits = [_with_labels_replaced(split, bracketed_lists) for split in splits]
    labels = _all_labels(splits)

    label_format = _LabelFormat()
    if not flag_columns:
        if infers_labels:
            label_parsing.refuse_numbers(labels, is_multilabel)
        separator = label_parsing.find_separator(labels, is_multilabel)
        label_format = _LabelFormat(separator, label_parsing.vector_width(labels))
    if is_multilabel is None:
        has_lists = any(isinstance(label, tuple) for label in labels)
        is_multilabel = has_lists or label_format.separator is not None
    if is_multilabel and None in labels:
        unlabelled_rows = counted(labels.count(None), "row")
        notice(f"In {unlabelled_rows} the labels are missing, which is taken to mean that none applies.")

    index = _build_label_index(reader, labels, label_format, flag_columns, existing_labels)
    min_labels = 1 if is_multilabel else 2
    if len(index.head_labels) < min_labels:
        names = listing(index.head_labels) or "none"
        raise MacftError(f"A classifier needs at least two labels, and this data has {names}.")
    examples = [_attach_labels(reader, split, index, is_multilabel) for split in splits]
    if infers_labels and not flag_columns and not label_format.vector_width:
        _warn_of_rare_labels(reader, index.head_labels, examples)
    return LabelledData(examples, index.head_labels, is_multilabel, inputs.has_pairs)


def _read_split(reader: RowReader, source: OpenedRows, inputs: InputReader) -> _RawSplit:
    columns_for = ByFile(source.sample, reader.settings, labelled_columns)
    # A 0/1 column that one file lacks is still a label, which that file's rows do not have. So where any file has
    # such columns, all the files share one set of columns.
    shared_columns = None
    flag_columns = []
    if any(isinstance(columns.labels, list) for columns in columns_for.shapes.values()):
        shared_columns = labelled_columns(source.sample, reader.settings)
        if isinstance(shared_columns.labels, list):
            flag_columns = [column.strip() for column in shared_columns.labels]

    def parse_row(row: Row) -> tuple[tuple[TextInput, Label], int]:
        columns = shared_columns or columns_for(row)
        text = inputs.read(columns.texts, row)
        if isinstance(columns.labels, str):
            label = label_parsing.read_label(_label_cell(row, columns.labels))
        else:
            flags = {column: _label_cell(row, column) for column in columns.labels}
            label = label_parsing.read_flags(flags)
        reader.shapes[columns.description] += 1
        return (text, label), character_count(text)

    encoder = InputEncoder(reader)
    builder = ExampleBuilder()
    labels: list[Label] = []
    # Equal labels share one object, which saves a string for each row.
    interned_labels: dict[Label, Label] = {}
    for group in reader.in_groups(source.rows, parse_row):
        texts = [text for _, (text, _) in group]
        sequences = encoder.encode(texts)
        for (row_number, (_, label)), tokens in zip(group, sequences):
            builder.add(row_number, tokens)
            labels.append(interned_labels.setdefault(label, label))
    return _RawSplit(builder.build(), labels, flag_columns)


def _label_cell(row: Row, column: str) -> object:
    cell = row.cell(column)
    if isinstance(cell, ErrorValue):
        raise SkipRow("a label is a spreadsheet's error value")
    return cell


def _all_labels(splits: list[_RawSplit]) -> list[Label]:
    return list(chain.from_iterable(split.labels for split in splits))


def _with_labels_replaced(split: _RawSplit, replacements: dict[Label, Label]) -> _RawSplit:
    labels = [replacements.get(label, label) for label in split.labels]
    return replace(split, labels=labels)


def _build_label_index(
    reader: RowReader,
    labels: list[Label],
    label_format: _LabelFormat,
    flag_columns: list[str],
    existing_labels: list[str] | None,
) -> _LabelIndex:
    """Chooses the head's labels, from `data.labels` or else from the data, and matches the data's names to them."""
    names_by_label = {label: label_format.names_in(label) for label in set(labels)}
    name_counts = Counter(chain.from_iterable(names_by_label[label] for label in labels))
    vector_width = label_format.vector_width

    if reader.settings.labels == "auto":
        head_labels = _infer_head_labels(name_counts, flag_columns, vector_width, existing_labels)
    else:
        head_labels = reader.settings.labels
        _check_listed_labels(head_labels, vector_width)

    if vector_width:
        output_by_name = {str(position): position for position in range(vector_width)}
    else:
        output_by_name = label_parsing.match_names(list(name_counts), head_labels)
    return _LabelIndex(head_labels, names_by_label, output_by_name)


def _check_listed_labels(names: list[str], vector_width: int | None) -> None:
    """Refuses a `data.labels` that repeats a name, or that does not fit the data's 0/1 lists."""
    if len(set(names)) < len(names):
        repeated_name, _ = Counter(names).most_common(1)[0]
        raise MacftError(f"data.labels has {repeated_name} twice.")
    if vector_width and vector_width != len(names):
        raise MacftError(
            f"The 0/1 lists have {vector_width} entries, but there are {len(names)} labels: {listing(names)}."
        )


def _infer_head_labels(
    name_counts: Counter[str], flag_columns: list[str], vector_width: int | None, existing_labels: list[str] | None
) -> list[str]:
    """Returns the data's label names in a fixed order, or `existing_labels` if the two match one to one."""
    if len(name_counts) > MAX_LABELS:
        raise MacftError(
            f"There are {len(name_counts):,} different labels, over the limit of {MAX_LABELS:,}. "
            "Check data.label_column."
        )
    if vector_width:
        names = [str(position) for position in range(vector_width)]
    elif flag_columns:
        names = sorted(flag_columns)
    else:
        names = label_parsing.distinct_names(name_counts)

    if existing_labels and len(names) == len(existing_labels):
        matched_outputs = set(label_parsing.match_names(names, existing_labels).values())
        if len(matched_outputs) == len(existing_labels):
            return existing_labels

    use_count = name_counts.total()
    if len(names) > _MANY_LABELS and len(names) > use_count / 2:
        notice(f"There are {len(names):,} different labels in {use_count:,} uses. Check data.label_column.")
    return names


def _attach_labels(reader: RowReader, split: _RawSplit, index: _LabelIndex, is_multilabel: bool) -> Examples:
    """Returns the split's examples with `labels` filled in. For a single-label task, rows with none are skipped."""

    def row_error(row_number: int, problem: str) -> MacftError:
        file, line = reader.place(row_number)
        return MacftError(f"{file}, line {line}: {problem}")

    # The labels are gathered in the compressed sparse row format.
    outputs = array("i")
    offsets = array("i", [0])
    for row_number, label in zip(split.examples.rows.tolist(), split.labels):
        names = index.names_by_label[label]
        for name in names:
            if name not in index.output_by_name:
                raise row_error(row_number, f"the label {name[:60]!r} is not one of {listing(index.head_labels)}.")
        if not is_multilabel:
            if len(set(names)) > 1:
                raise row_error(row_number, "it has several labels. Set task=multilabel.")
            if not names:
                reader.skip(row_number, "it has no label")
        row_outputs = {index.output_by_name[name] for name in names}
        outputs.extend(sorted(row_outputs))
        offsets.append(len(outputs))

    compressed_rows = (np.ones(len(outputs)), np.array(outputs), np.array(offsets))
    shape = (len(split.labels), len(index.head_labels))
    examples = replace(split.examples, labels=sparse_labels(compressed_rows, shape))
    if is_multilabel:
        return examples
    has_label = np.diff(offsets) > 0
    return examples.take(has_label)


def _warn_of_rare_labels(reader: RowReader, head_labels: list[str], splits: list[Examples]) -> None:
    """Points out labels that occur once. Beside common labels, such a one is often a typo or a second header row."""
    reader.rare_labels = _find_rare_labels(reader, head_labels, splits)
    if not reader.rare_labels:
        return

    shown = []
    for rare in reader.rare_labels[:_MAX_RARE_LABELS_SHOWN]:
        shown.append(f"{rare['label'][:60]!r} ({Path(rare['file']).name}, line {rare['line']})")
    message = f"These labels occur only once: {', '.join(shown)}"
    if len(reader.rare_labels) > len(shown):
        message += f" and {len(reader.rare_labels) - len(shown):,} more"
    message += "."

    first_rare = reader.rare_labels[0]
    is_in_first_row = (first_rare["file"], first_rare["line"]) == reader.place(0)
    if is_in_first_row and kind_of(Path(first_rare["file"])) in TABLES:
        message += " If that row belongs to the header, set data.header=2."
    notice(message)


def _find_rare_labels(reader: RowReader, head_labels: list[str], splits: list[Examples]) -> list[RareLabel]:
    """Returns the labels that occur once in all splits together, or none if that is usual in this data."""
    label_matrices = [split.labels for split in splits if split.labels is not None]
    use_counts = np.sum([matrix.sum(axis=0) for matrix in label_matrices], axis=0)
    occurs_once = use_counts == 1
    rare_count = np.count_nonzero(occurs_once)
    if rare_count == 0 or rare_count > _MAX_SHARE_OF_RARE_LABELS * use_counts.sum():
        return []

    rare_labels = []
    for split, matrix in zip(splits, label_matrices):
        example_indices, label_indices = matrix.nonzero()
        is_rare = occurs_once[label_indices]
        for example, label in zip(example_indices[is_rare].tolist(), label_indices[is_rare].tolist()):
            file, line = reader.place(int(split.rows[example]))
            rare_labels.append(RareLabel(label=head_labels[label], file=file, line=line))
    return rare_labels
