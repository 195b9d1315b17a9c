"""Writes each row's result, followed by the columns that the row came with, to CSV, TSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from macft.data.reading.text_pairs import TextInput
from macft.data.reading.texts_with_images import TextWithImages
from macft.errors import MacftError
from macft.files import json_safe, staged, write_error
from macft.ownership.outputs import FileType, OutputFile

if TYPE_CHECKING:
    from macft.inference.classification import Prediction

Cells = Mapping[str, object]
"""One row's values, by column."""

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_RESULT_FILE = FileType("a table", (*_DELIMITERS, ".jsonl"))
_SCORE_DECIMALS = 6  # About what float32 holds.
_BYTE_ORDER_MARK = "\ufeff".encode()
_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"-*\d+|-\d*\.\d+([eE][-+]?\d+)?")


def result_file(path: Path, overwrite: bool, inputs: Sequence[Path]) -> OutputFile:
    """Returns the output for `--out`, after checking that it may be written and is none of the `inputs`."""
    if path.suffix.lower() not in _RESULT_FILE.suffixes:
        raise MacftError(f"--out should end in .csv, .tsv or .jsonl, not {path.name}.")
    output = OutputFile(path, _RESULT_FILE, overwrite, inputs)
    output.check()
    return output


def write_predictions(
    output: OutputFile, texts: list[TextInput], predictions: Sequence["Prediction"], input_rows: Sequence[Cells]
) -> None:
    """Writes each text with its prediction. In a table, each label's score gets a column."""
    cells: Iterable[Cells] = predictions
    if _delimiter(output.path):
        cells = map(_as_columns, predictions)
    results = ({**_text_columns(text), **prediction} for text, prediction in zip(texts, cells))
    write_results(output, results, input_rows)


def write_results(output: OutputFile, results: Iterable[Cells], input_rows: Sequence[Cells]) -> None:
    """Writes the file atomically: it appears only once it is complete."""
    with output.staged() as draft:
        _write(draft, _delimiter(output.path), results, input_rows, flushes=False)


def write_as_they_come(output: OutputFile, results: Iterable[Cells], input_rows: Sequence[Cells]) -> None:
    """Writes each result as soon as it is computed, so that a killed command leaves the rows so far.

    An earlier file is replaced only once the first result is there.
    """
    results = iter(results)
    first_result = list(islice(results, 1))
    with output.staged() as draft:
        draft.touch()
    try:
        _write(output.path, _delimiter(output.path), chain(first_result, results), input_rows, flushes=True)
    except OSError as error:
        raise write_error(output.path, error) from error


def _delimiter(path: Path) -> str | None:
    """Returns the delimiter of a CSV or TSV file, and None for JSON Lines."""
    return _DELIMITERS.get(path.suffix.lower())


def _text_columns(text: TextInput) -> Cells:
    if isinstance(text, str):
        return {"text": text}
    if isinstance(text, TextWithImages):
        return {"text": text.text}
    return text._asdict()


def _as_columns(prediction: "Prediction") -> Cells:
    if "entities" in prediction or "value" in prediction:
        return prediction
    if "values" in prediction:
        return {f"value_{target}": value for target, value in prediction["values"].items()}
    columns: dict[str, object] = {}
    if "label" in prediction:
        columns["label"] = prediction["label"]
    else:
        columns["labels"] = "|".join(prediction["labels"])
    columns["confidence"] = _rounded(prediction["confidence"])
    if "abstained" in prediction:
        columns["abstained"] = prediction["abstained"]
    for label, score in prediction["scores"].items():
        columns[f"score_{label}"] = _rounded(score)
    return columns


def _rounded(score: float | None) -> float | None:
    return None if score is None else round(score, _SCORE_DECIMALS)


def _write(
    path: Path, delimiter: str | None, results: Iterable[Cells], input_rows: Sequence[Cells], *, flushes: bool
) -> None:
    input_columns = list(dict.fromkeys(chain.from_iterable(input_rows)))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter or ",", quoting=csv.QUOTE_NONNUMERIC)
        for number, (result, input_row) in enumerate(zip(results, input_rows, strict=True)):
            if number == 0:
                output_names = _rename_clashes(input_columns, result)
                if delimiter:
                    writer.writerow(map(_table_cell, [*result, *output_names.values()]))
            if delimiter:
                input_cells = [input_row.get(column) for column in input_columns]
                writer.writerow(map(_table_cell, [*result.values(), *input_cells]))
            else:
                renamed = {output_names[column]: value for column, value in input_row.items()}
                file.write(json.dumps(json_safe({**result, **renamed}), ensure_ascii=False, default=str) + "\n")
            if flushes:
                file.flush()
    if delimiter:
        _mark_as_utf8(path)


def _mark_as_utf8(path: Path) -> None:
    """Adds a byte order mark to a table that is not ASCII, since Excel reads UTF-8 only after one.

    An ASCII table gets none, because the mark garbles the first column's name for some other readers.
    """
    content = path.read_bytes()
    if not content.isascii():
        with staged(path) as draft:
            draft.write_bytes(_BYTE_ORDER_MARK + content)


def _rename_clashes(input_columns: list[str], result_columns: Iterable[str]) -> dict[str, str]:
    """Returns each input column's name in the output. One that clashes with a result's gets the prefix `input_`.

    macft reads column names in any letter case, so names that differ only in case clash too.
    """
    result_names = {name.lower() for name in result_columns}
    taken = result_names | {column.lower() for column in input_columns}
    output_names = {}
    for column in input_columns:
        name = column
        if column.lower() in result_names:
            while name.lower() in taken:
                name = f"input_{name}"
        output_names[column] = name
        taken.add(name.lower())
    return output_names


def _table_cell(value: object) -> object:
    """Returns the value as a table holds it. A text that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str):
        return json_safe(value)
    starts_a_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    if starts_a_formula and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
