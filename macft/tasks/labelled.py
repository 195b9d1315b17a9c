"""Labelled texts to examples, and the choice of the head's labels. Shared by `classify` and `multilabel`."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, Tokens, sparse_marks
from macft.data.reading import labels as written
from macft.data.reading.by_file import ByFile
from macft.data.reading.labels import Label
from macft.data.reading.readers import TABLES, kind_of
from macft.data.reading.rows import ErrorValue, Row, SkipRow, as_text, is_missing
from macft.data.reading.shapes import labelled_columns
from macft.errors import MacftError, listing
from macft.notices import notice
from macft.tasks.reading import Reading, counted

MAX_LABELS = 10_000


@dataclass(frozen=True)
class LabelledTexts:
    examples: Examples
    labels: list[Label]
    """As they were written, one for each example."""
    flag_columns: list[str] | None


def read_labelled(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> LabelledTexts:
    builder, columns_for = ExampleBuilder(), ByFile(sample, reading.settings, labelled_columns)
    # A 0/1 column that one file lacks is still a label, which its rows do not have.
    has_flags = not all(isinstance(own.labels, str) for own in columns_for.shapes.values())
    shared = labelled_columns(sample, reading.settings) if has_flags else None
    flags = shared.labels if shared and isinstance(shared.labels, list) else None

    def read(row: Row) -> tuple[tuple[str, Label], int]:
        columns = shared or columns_for(row)
        text = as_text(row.cell(columns.text), "text")
        if is_missing(text):
            raise SkipRow("the text is empty")
        if any(isinstance(row.cell(column), ErrorValue) for column in flags or [str(columns.labels)]):
            raise SkipRow("a label is a spreadsheet's error value")
        reading.shapes[columns.description] += 1
        if isinstance(columns.labels, str):
            return (text, written.read_label(row.cell(columns.labels))), len(text)
        return (text, written.read_flags({column: row.cell(column) for column in columns.labels})), len(text)

    labels: list[Label] = []
    seen: dict[Label, Label] = {}
    for group in reading.in_groups(rows, read):
        for (number, (_, label)), tokens in zip(group, pooled_texts(reading, [text for _, (text, _) in group])):
            builder.add(number, tokens)
            labels.append(seen.setdefault(label, label))
    return LabelledTexts(builder.build(), labels, flags and [column.strip() for column in flags])


def pooled_texts(reading: Reading, texts: Sequence[str], pad: int | None = None) -> list[Tokens]:
    """Tokens as transformers would make them, marked at the position that its classifiers read."""
    tokenizer, is_encoder = reading.model.tokenizer, reading.model.architecture.family.is_encoder
    (before, after), pad = tokenizer.frame, tokenizer.pad if pad is None else pad
    room = reading.max_length - len(before) - len(after)
    if room < 1:
        raise MacftError(f"data.max_length={reading.max_length} leaves no room beside this model's special tokens.")
    results = []
    for ids in tokenizer.encode(texts):
        if len(ids) > room:
            reading.cut.append(len(before) + len(ids) + len(after))
        ids = before + ids[:room] + after or [pad]
        while not is_encoder and len(ids) > 1 and ids[-1] == pad:
            ids.pop()
        marks = bytearray(len(ids))
        marks[0 if is_encoder else -1] = 1
        results.append(Tokens(ids, marks))
    return results


def resolve_labels(
    reading: Reading, splits: list[LabelledTexts], task: str, existing: list[str] | None
) -> tuple[str, list[str], list[Examples]]:
    """The task, the label names in the head's order, and each split with its labels."""
    if lists := written.bracketed_lists((label for split in splits for label in split.labels), task):
        splits = [replace(split, labels=[lists.get(label, label) for label in split.labels]) for split in splits]
    everything = [label for split in splits for label in split.labels]
    separator = width = None
    if not splits[0].flag_columns:
        if reading.settings.labels == "auto":
            written.refuse_numbers(everything, task)
        separator, width = written.find_separator(everything, task), written.vector_width(everything)
    if task == "auto":
        task = "multilabel" if separator or any(isinstance(label, tuple) for label in everything) else "classify"

    if task == "multilabel" and (missing := everything.count(None)):
        notice(f"In {counted(missing, 'row')} the labels are missing, which is taken to mean that none applies.")

    def as_names(label: Label) -> tuple[str, ...]:
        if isinstance(label, str):
            return written.split_joined(label, separator) if separator else (label,)
        return tuple(str(i) for i, item in enumerate(label or ()) if written.as_flag(item)) if width else label or ()

    names_of = {label: as_names(label) for label in set(everything)}
    uses = Counter(name for label in everything for name in names_of[label])
    names = _head_labels(reading, uses, splits[0].flag_columns, width, existing)
    places = {str(index): index for index in range(width)} if width else written.match_names(list(uses), names)
    if len(names) < (2 if task == "classify" else 1):
        raise MacftError(f"A classifier needs at least two labels, and this data has {listing(names) or 'none'}.")
    parts = [_with_labels(reading, split, task, names, names_of, places) for split in splits]
    if reading.settings.labels == "auto" and not splits[0].flag_columns and not width:
        _point_out_single_uses(reading, names, parts)
    return task, names, parts


def _point_out_single_uses(reading: Reading, names: list[str], parts: list[Examples]) -> None:
    """Beside common labels, one that occurs once is often a slip of the keys, or a second header row."""
    marks = [part.labels for part in parts if part.labels is not None]
    uses = np.sum([labels.sum(axis=0) for labels in marks], axis=0)
    if not 0 < 4 * np.count_nonzero(uses == 1) <= np.sum(uses):
        return
    for part, labels in zip(parts, marks):
        for example, label in zip(*(places[(uses == 1)[labels.indices]].tolist() for places in labels.nonzero())):
            file, line = reading.place(int(part.rows[example]))
            reading.rare_labels.append({"label": names[label], "file": file, "line": line})
    shown = [f"{e['label'][:60]!r} ({Path(e['file']).name}, line {e['line']})" for e in reading.rare_labels[:5]]
    more = f" and {len(reading.rare_labels) - 5:,} more" * (len(reading.rare_labels) > 5)
    file, line = reading.place(0)
    is_first = reading.rare_labels[0].items() >= {("file", file), ("line", line)}
    hint = " If that row belongs to the header, set data.header=2." * (is_first and kind_of(Path(file)) in TABLES)
    notice(f"These labels occur only once: {', '.join(shown)}{more}.{hint}")


def _head_labels(
    reading: Reading, uses: Counter[str], flags: list[str] | None, width: int | None, existing: list[str] | None
) -> list[str]:
    if (given := reading.settings.labels) != "auto":
        if len(set(given)) < len(given):
            raise MacftError(f"data.labels has {Counter(given).most_common(1)[0][0]} twice.")
        if width and width != len(given):
            raise MacftError(f"The 0/1 lists have {width} places, but there are {len(given)} labels: {listing(given)}.")
        return given
    if len(uses) > MAX_LABELS:
        raise MacftError(
            f"There are {len(uses):,} different labels, over the limit of {MAX_LABELS:,}. Check data.label_column."
        )
    names = (
        [str(index) for index in range(width)] if width else sorted(flags) if flags else written.distinct_names(uses)
    )
    if existing and len(names) == len(existing) == len(set(written.match_names(names, existing).values())):
        return existing
    if len(names) > 20 and len(names) > uses.total() / 2:
        notice(f"There are {len(names):,} different labels in {uses.total():,} uses. Check data.label_column.")
    return names


def _with_labels(
    reading: Reading,
    split: LabelledTexts,
    task: str,
    names: list[str],
    names_of: dict[Label, tuple[str, ...]],
    places: dict[str, int],
) -> Examples:
    indices, offsets = array("i"), array("i", [0])
    for row, label in zip(split.examples.rows.tolist(), split.labels):
        found = names_of[label]
        unknown = [name for name in found if name not in places]
        if unknown or (task == "classify" and len(set(found)) > 1):
            problem = (
                f"the label {unknown[0][:60]!r} is not one of {listing(names)}" if unknown else "it has several labels"
            )
            file, line = reading.place(row)
            raise MacftError(f"{file}, line {line}: {problem}." + ("" if unknown else " Set task=multilabel."))
        indices.extend(sorted({places[name] for name in found}))
        offsets.append(len(indices))
        if task == "classify" and not found:
            reading.skip(row, "it has no label")
    marks = sparse_marks((np.ones(len(indices)), np.array(indices), np.array(offsets)), (len(split.labels), len(names)))
    examples = replace(split.examples, labels=marks)
    return examples.take(np.diff(offsets) > 0) if task == "classify" else examples
