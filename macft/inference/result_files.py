"""Writing each row's result, with the columns that the row came with, to CSV, TSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from macft.errors import MacftError
from macft.files import json_safe, staged, write_error
from macft.ownership.outputs import FileType, OutputFile

Cells = dict[str, Any]
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_TABLE = FileType("a table", (*_DELIMITERS, ".jsonl"))
_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"-*\d+|-\d*\.\d+([eE][-+]?\d+)?")


def result_file(path: Path, overwrite: bool, inputs: Sequence[Path]) -> OutputFile:
    if path.suffix.lower() not in _TABLE.suffixes:
        raise MacftError(f"--out should end in .csv, .tsv or .jsonl, not {path.name}.")
    output = OutputFile(path, _TABLE, overwrite, inputs)
    output.check()
    return output


def write_predictions(output: OutputFile, texts: list[str], predictions: list[Cells], inputs: list[Cells]) -> None:
    def in_columns(found: Cells) -> Cells:
        chosen = {"label": found["label"]} if "label" in found else {"labels": "|".join(found["labels"])}
        return chosen | {f"score_{label}": score and round(score, 6) for label, score in found["scores"].items()}

    shaped = map(in_columns, predictions) if output.path.suffix.lower() in _DELIMITERS else predictions
    write_results(output, ({"text": text} | found for text, found in zip(texts, shaped)), inputs)


def write_results(output: OutputFile, results: Iterable[Cells], inputs: Sequence[Cells]) -> None:
    """The file appears whole."""
    with output.staged() as draft:
        for _ in _written(draft, output.path, results, inputs):
            pass


def write_as_they_come(output: OutputFile, results: Iterable[Cells], inputs: Sequence[Cells]) -> None:
    """Any earlier file gives way once the first result is there. After that, a kill leaves the rows so far."""
    results = iter(results)
    first = list(islice(results, 1))
    with output.staged() as draft:
        draft.touch()
    try:
        for file in _written(output.path, output.path, chain(first, results), inputs):
            file.flush()
    except OSError as error:
        raise write_error(output.path, error) from error


def _written(path: Path, target: Path, results: Iterable[Cells], inputs: Sequence[Cells]) -> Iterator[Any]:
    """Yields the open file after each row."""
    delimiter, columns = _DELIMITERS.get(target.suffix.lower()), dict.fromkeys(chain.from_iterable(inputs))
    with _opened(path, is_table=bool(delimiter)) as file:
        writer = csv.writer(file, delimiter=delimiter or ",", quoting=csv.QUOTE_NONNUMERIC)
        names: dict[str, str] = {}
        for number, (result, given) in enumerate(zip(results, inputs, strict=True)):
            names = names if number else _input_names(result, columns)
            if not delimiter:
                row = result | {names[column]: value for column, value in given.items()}
                file.write(json.dumps(json_safe(row), ensure_ascii=False, default=str) + "\n")
            else:
                writer.writerows([] if number else [map(_cell, [*result, *names.values()])])
                writer.writerow(map(_cell, [*result.values(), *map(given.get, columns)]))
            yield file


@contextmanager
def _opened(path: Path, is_table: bool) -> Iterator[Any]:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file
    # Excel reads UTF-8 only after a byte order mark, and the mark would garble the first name for other readers.
    if is_table and not (content := path.read_bytes()).isascii():
        with staged(path) as draft:
            draft.write_bytes("\ufeff".encode() + content)


def _input_names(own: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """macft reads names in any letter case, so those clash too."""
    used, names = {name.lower() for name in own}, {}
    taken = used | {column.lower() for column in columns}
    for column in columns:
        name = column
        while name.lower() in (used if name == column else taken):
            name = f"input_{name}"
        names[column] = name
        taken.add(name.lower())
    return names


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str):
        return json_safe(value)
    starts_a_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if starts_a_formula and not _NUMBER.fullmatch(value) else value
