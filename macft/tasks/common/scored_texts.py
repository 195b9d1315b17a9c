"""Reads texts with their numbers for `regress`, and works out which outputs the head has."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from macft.adapters.metadata import UNNAMED_OUTPUT
from macft.data.examples import ExampleBuilder, Examples
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import plain_name
from macft.data.reading.numbers import Number, NumberStyle
from macft.data.reading.rows import BadRow, Row, RowError, SkipRow
from macft.data.reading.scores import ONLY_TARGET
from macft.data.reading.shapes import regression_columns
from macft.data.reading.text_pairs import TextInput, character_count
from macft.errors import MacftError, counted, listing
from macft.notices import notice
from macft.recipe import Data
from macft.tasks.common.labelled_texts import MAX_LABELS
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.common.text_inputs import InputEncoder, InputReader

_TOTAL = re.compile(r"(?i)\s*((grand )?totaa?l[es]?|sum(me|a)?|somm?[ae]|gesamt\w*|итого|合[计計])\s*:?\s*")


class ScoredData(NamedTuple):
    """Tokenized splits whose `Examples.values` have one column for each of the `targets`."""

    splits: list[Examples]
    targets: list[str]
    has_pairs: bool | None


@dataclass
class _Numbers:
    """One split's numbers, as they are read. Each target's array may end before the last example."""

    by_target: dict[str, array] = field(default_factory=dict)
    styles: defaultdict[str, NumberStyle] = field(default_factory=lambda: defaultdict(NumberStyle))
    """By file."""
    unclear: list[tuple[int, str, Number]] = field(default_factory=list)
    """The example, the target and the number wherever a mark can be read in two ways."""
    percent_targets: set[str] = field(default_factory=set)
    first_above_one: dict[str, int] = field(default_factory=dict)
    """By target, the first example whose number is above 1 and has no percent sign."""

    def add(self, example: int, file: str, numbers: dict[str, Number | None]) -> None:
        for target, number in numbers.items():
            values = self.by_target.setdefault(target, array("d"))
            if number is None:
                continue
            values.extend([math.nan] * (example - len(values)))
            values.append(number.value)
            self.styles[file].learn(number)
            if number.unclear_mark:
                self.unclear.append((example, target, number))
            if number.is_percent:
                self.percent_targets.add(target)
            elif abs(number.value) > 1:
                self.first_above_one.setdefault(target, example)

    def settle(self, reader: RowReader, examples: Examples) -> None:
        """Gives each unclear number the value that the other numbers of its file show it to have."""
        for target in sorted(self.percent_targets & self.first_above_one.keys()):
            file, line = reader.place(int(examples.rows[self.first_above_one[target]]))
            raise RowError(
                f"{file}, line {line}: its number has no % sign, and others in its column have one, so it may be a "
                "percentage or a plain number. Write them all in one way."
            )
        for example, target, number in self.unclear:
            file, line = reader.place(int(examples.rows[example]))
            try:
                self.by_target[target][example] = self.styles[file].settle(number)
            except BadRow as problem:
                raise RowError(f"{file}, line {line}: {problem}.") from None

    def as_matrix(self, targets: list[str], example_count: int) -> np.ndarray:
        matrix = np.full((example_count, len(targets)), np.nan)
        for column, target in enumerate(targets):
            values = self.by_target.get(target, ())
            matrix[: len(values), column] = values
        return matrix


@dataclass
class _Targets:
    """The targets that the rows of all splits have shown so far. Their names may differ in case or spacing."""

    key_by_plain_name: dict[str, str] = field(default_factory=dict)
    only_column: str = ""
    """The name of the first column that held the `ONLY_TARGET`."""

    @property
    def keys(self) -> list[str]:
        return list(self.key_by_plain_name.values())

    def matched(self, numbers: dict[str, Number | None], column: str) -> dict[str, Number | None]:
        """Returns a row's numbers under the keys that earlier rows gave them. It may raise `SkipRow` or `BadRow`."""
        if all(number is None for number in numbers.values()):
            raise SkipRow("it has no number")
        known = self.key_by_plain_name
        # Only names can show which of its numbers a row lacks.
        is_by_position = _is_by_position(numbers) or _is_by_position(known)
        if known and is_by_position and list(numbers) != list(known):
            raise BadRow(f"it has {_described(numbers)}, and the rows before it have {_described(known)}")
        matched = {known.setdefault(plain_name(key), key): number for key, number in numbers.items()}
        if len(known) > MAX_LABELS:
            raise BadRow(f"there are more targets than the limit of {MAX_LABELS:,}. Check data.label_column")
        self.only_column = self.only_column or column.strip()
        return matched


def read_scored_splits(
    reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None
) -> ScoredData:
    """Tokenizes every split, and gives them one list of targets. `existing_labels` are those of the model's head."""
    inputs = InputReader(reader)
    targets = _Targets()
    settings = reader.settings
    splits = []
    for source in sources:
        splits.append(_read_split(reader, source, settings, inputs, targets))
        if not targets.keys:
            raise reader.no_usable_rows_error("training")
        if settings.labels == "auto" and ONLY_TARGET not in targets.keys:
            # The validation rows may have other columns of numbers too.
            settings = settings.model_copy(update={"labels": targets.keys})

    spec = reader.model.spec
    # A reranker's logits are in no target's units, so a new head is the better start.
    has_other_head = spec.stored_labels == existing_labels and spec.full_config.problem_type != "regression"
    has_unnamed_head = existing_labels == UNNAMED_OUTPUT and not has_other_head
    keys, names = _head_outputs(targets, reader.settings.labels, has_unnamed_head)
    matrices = [numbers.as_matrix(keys, len(examples)) for examples, numbers in splits]
    partial_rows = sum(int(np.isnan(matrix).any(axis=1).sum()) for matrix in matrices)
    if partial_rows:
        notice(f"In {counted(partial_rows, 'row')} some numbers are missing. Only the others count.")
    with_values = [replace(examples, values=matrix) for (examples, _), matrix in zip(splits, matrices)]
    return ScoredData(with_values, names, inputs.has_pairs)


def _read_split(
    reader: RowReader, source: OpenedRows, settings: Data, inputs: InputReader, targets: _Targets
) -> tuple[Examples, _Numbers]:
    columns_for = ByFile(source.sample, settings, regression_columns)
    sums_by_file: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))

    def parse_row(row: Row) -> tuple[tuple[TextInput, str, dict[str, Number | None]], int]:
        columns = columns_for(row)
        text = inputs.read(columns.texts, row)
        row_numbers = targets.matched(columns.read_numbers(row), columns.targets[0])
        _skip_total(text, row_numbers, sums_by_file[row.file])
        reader.shapes[columns.description] += 1
        return (text, row.file, row_numbers), character_count(text)

    encoder = InputEncoder(reader)
    builder = ExampleBuilder()
    numbers = _Numbers()
    example_count = 0
    for group in reader.in_groups(source.rows, parse_row):
        sequences = encoder.encode([text for _, (text, _, _) in group])
        for (row_number, (_, file, row_numbers)), tokens in zip(group, sequences):
            builder.add(row_number, tokens)
            numbers.add(example_count, file, row_numbers)
            example_count += 1
    examples = builder.build()
    numbers.settle(reader, examples)
    return examples, numbers


def _skip_total(text: TextInput, numbers: dict[str, Number | None], sums: defaultdict[str, float]) -> None:
    """Raises `SkipRow` for a spreadsheet's row of totals, and adds any other row's numbers to its file's `sums`."""
    values = {target: number.value for target, number in numbers.items() if number}
    is_called_total = isinstance(text, str) and _TOTAL.fullmatch(text)
    if is_called_total and all(math.isclose(value, sums[target], rel_tol=0.01) for target, value in values.items()):
        raise SkipRow("it is the total of the rows above it")
    for target, value in values.items():
        sums[target] += value


def _head_outputs(targets: _Targets, setting: str | list[str], has_unnamed_head: bool) -> tuple[list[str], list[str]]:
    """Returns the data's targets in the order of the head's outputs, and the outputs' names.

    `setting` is `data.labels`. Its names are matched with the data's, or else given to the targets in their order.
    A single target takes the name of an unnamed regression head, which is then kept.
    """
    keys = targets.keys
    if isinstance(setting, str):
        if keys != [ONLY_TARGET]:
            return keys, keys
        return keys, UNNAMED_OUTPUT if has_unnamed_head else [targets.only_column]

    plain_names = [plain_name(name) for name in setting]
    if len(set(plain_names)) < len(setting):
        raise MacftError(f"data.labels has a name twice: {listing(setting)}.")
    known = targets.key_by_plain_name
    if known.keys() <= set(plain_names):
        return [known.get(name, name) for name in plain_names], setting
    is_misplaced = any(key in plain_names and key != name for key, name in zip(known, plain_names))
    if len(keys) != len(setting) or is_misplaced:
        raise MacftError(
            f"The model's outputs are {listing(setting)}, and the rows have {_described(known)}. "
            "Name the columns with data.label_column, in the outputs' order."
        )
    return keys, setting


def _is_by_position(by_target: dict) -> bool:
    """Tells whether these are the keys of a single number or of a list, which have no names."""
    return next(iter(by_target), None) in (ONLY_TARGET, "0")


def _described(by_target: dict) -> str:
    if _is_by_position(by_target):
        return counted(len(by_target), "number")
    return f"numbers for {listing(by_target)}"
