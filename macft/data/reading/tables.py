"""The cells of CSV, TSV and xlsx files."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import compress, islice
from pathlib import Path
from typing import Any

from macft.data.reading.columns import known_names, plain_name
from macft.data.reading.headers import ROWS_SEARCHED, Cells, familiar, first_rows, named_header, under_header
from macft.data.reading.rows import MAX_ROW_CHARACTERS, Row, check_unpacked, is_missing, too_long
from macft.data.reading.text_files import lines_of
from macft.errors import MacftError, first_line, import_extra, listing
from macft.notices import notice
from macft.recipe import Data

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, commas are text.
_SAMPLE_CHARACTERS = 1 << 15
_SPACES = re.compile(" *")
_TAB_AFTER_TEXT = re.compile(r"\S *\t")  # Any other indents a line of code.


def delimited_rows(stream: io.TextIOWrapper, name: str, settings: Data, every_row: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = [line for line in stream.read(_SAMPLE_CHARACTERS).replace("\0", "").split("\n") if line.strip()]
    first, known = sample[:ROWS_SEARCHED], known_names(settings)
    counts = [familiar(re.split(f'["{_SEPARATORS}]', line), known) for line in first]
    headers = list(compress(first[: next((i + 1 for i, count in enumerate(counts) if count > 1), None)], counts))
    separator = _even_separator(sample, name) if settings.header == 0 else _separator(sample, "".join(headers or first))
    # Many tab-separated files quote nothing, so that a quotation mark in them is part of the text.
    quoted = separator != "\t" or _quotes_are_sound(stream, name)
    is_aligned = any(f"{separator} " in separator + line for line in headers or first[:1])
    return under_header(_split(stream, name, separator, quoted, is_aligned), name, settings, every_row)


def sheet_rows(path: Path, settings: Data, every_row: bool) -> Iterator[Row]:
    openpyxl = import_extra("openpyxl", "data", "Reading xlsx")
    with zipfile.ZipFile(path) as archive:
        check_unpacked(str(path), path.stat().st_size, sum(entry.file_size for entry in archive.infolist()))
    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # About styles, which do not matter here.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        filled = [sheet for sheet in book.worksheets if next(_sheet_cells(sheet), None)]
        named = [sheet for sheet in filled if plain_name(sheet.title) == "train"]
        with_header = [s for s in filled if named_header(first_rows(_sheet_cells(s)), settings) is not None]
        sheets = named or with_header or filled
        if len(sheets) > 1:
            titles = listing(sheet.title for sheet in sheets)
            raise MacftError(f"{path} has several sheets of data: {titles}. Save the one to use as its own file.")
        for sheet in sheets:
            if len(filled) > 1:
                notice(f"{path.name}: reading the sheet {sheet.title} only.")
            yield from under_header(_sheet_cells(sheet), str(path), settings, every_row)


def _separator(lines: list[str], headers: str) -> str:
    """Prose is full of commas and semicolons, so only a separator that the header holds can be the one."""
    import clevercsv

    candidates = [mark for mark in _SEPARATORS if mark in headers] or [_NO_SEPARATOR]
    dialect = clevercsv.Detector().detect("\n".join(lines), candidates) if len(candidates) > 1 else None
    return dialect.delimiter if dialect and dialect.delimiter in candidates else candidates[0]


def _even_separator(lines: list[str], name: str) -> str:
    """With no header, the one that cuts nearly all rows into as many cells. Texts seldom hold tabs."""

    def is_even(mark: str) -> bool:
        widths = Counter(map(len, islice(csv.reader(lines, delimiter=mark), ROWS_SEARCHED)))
        return any(width > 1 and count >= 0.8 * widths.total() for width, count in widths.items())

    even = list(filter(is_even, "\t|;,"))
    if len(even) > 1 and even[0] != "\t":
        raise MacftError(f"{name} may be separated by {even[0]} or by {even[1]}. Give it a header, which shows which.")
    return even[0] if even else _NO_SEPARATOR


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    def cell(value: Any) -> Any:
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            return str(value).removesuffix(" 00:00:00")
        return "" if value is None else value

    sheet.reset_dimensions()  # A sheet's own record of its size is often wrong.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if not all(map(is_missing, values)):
            yield number, [cell(value) for value in values]


def _split(stream: io.TextIOWrapper, name: str, separator: str, quoted: bool, is_aligned: bool) -> Iterator[Cells]:
    stream.seek(0)
    held: list[str] = []

    def lines() -> Iterator[str]:
        for line in lines_of(stream, name):
            held.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            written = "".join(held)
            held.clear()
            cells = list(_as_meant(cells, written, quoted, is_aligned))
            if any(cells) or '"' in written:  # A row of one empty cell is written as "".
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{name}, line {start}") from None
        raise MacftError(
            f"{name}, line {start}: the quotation marks do not pair up ({first_line(error)}). "
            'Put the whole cell in quotation marks, and write each one inside it as "".'
        ) from None


def _as_meant(cells: list[str], written: str, quoted: bool, is_aligned: bool) -> Iterator[str]:
    """White space is kept inside quotation marks. Outside it is padding, except for an indent.

    The csv module does not say which cells were quoted, so this follows them through the line.
    """
    at = 0
    for cell in cells:
        spaces = len(_SPACES.match(written, at)[0])  # type: ignore[index]
        if quoted and written.startswith('"', at + spaces):
            meant, at = cell, at + cell.count('"') + 2
        elif (spaces > 1 or cell.startswith("\t")) and not is_aligned and cell == cell.rstrip():
            meant = " " * spaces + cell
        else:
            meant = cell.strip()
        at += spaces + len(cell) + 1
        yield meant


def _quotes_are_sound(stream: io.TextIOWrapper, name: str) -> bool:
    """Whether the file parses with quoting, and no quoted cell then swallows whole rows."""
    try:
        rows = _split(stream, name, "\t", quoted=True, is_aligned=True)
        return not any("\n" in cell and _TAB_AFTER_TEXT.search(cell) for _, cells in rows for cell in cells)
    except MacftError:
        return False
