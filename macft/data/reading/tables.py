"""Reads the cells of CSV, TSV and xlsx files. `headers` makes rows of them."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from macft.data.reading.columns import known_names, plain_name
from macft.data.reading.headers import (
    HEADER_SEARCH_LINES,
    Line,
    count_known_names,
    find_header_by_names,
    first_lines,
    rows_under_header,
)
from macft.data.reading.rows import MAX_ROW_CHARACTERS, Row, check_unpacked_size, is_missing, too_long_error
from macft.data.reading.text_files import read_lines
from macft.errors import MacftError, first_line, import_extra, listing
from macft.notices import notice
from macft.recipe import Data

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_SEPARATORS = ",;\t|"
_SEPARATORS_RAREST_IN_TEXT_FIRST = "\t|;,"
_NO_SEPARATOR = "\x1f"  # In a table of one column, commas are text.
_SAMPLE_CHARACTERS = 1 << 15
_MAX_HEADER_CHARACTERS = 1000
# With no header, a separator must cut at least this fraction of the rows into the same number of cells.
_MIN_EVEN_FRACTION = 0.8
_TAB_AFTER_TEXT = re.compile(r"\S *\t")  # Any other tab indents a line of code.


def delimited_rows(stream: io.TextIOWrapper, name: str, settings: Data, every_row: bool) -> Iterator[Row]:
    """Yields the rows of a CSV or TSV file, whatever its separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample_text = stream.read(_SAMPLE_CHARACTERS).replace("\0", "")
    sample = [line for line in sample_text.split("\n") if line.strip()]
    header_lines = _lines_with_known_names(sample, known_names(settings))
    if settings.header == 0:
        separator = _separator_without_header(sample, name)
    else:
        separator = _detect_separator(sample, header_lines or sample[:HEADER_SEARCH_LINES], name)

    # Many tab-separated files quote nothing, so that a quotation mark in them is part of the text.
    is_quoted = separator != "\t" or _is_quoted_tsv(stream, name)
    # If the header has spaces before its cells, they align the columns, and are not an indent.
    is_aligned = any(line.startswith(" ") or f"{separator} " in line for line in header_lines or sample[:1])
    lines = _split_lines(stream, name, separator, is_quoted, is_aligned)
    return rows_under_header(lines, name, settings, every_row)


def is_tab_separated(stream: io.TextIOWrapper, settings: Data) -> bool:
    """Tells whether a .txt file is a table: its first line has tabs, and known names or `data.header` confirms it."""
    cells = stream.readline(_MAX_HEADER_CHARACTERS).lower().split("\t")
    stream.seek(0)
    if settings.header != "auto":
        return len(cells) > 1
    known = known_names(settings)
    return sum(cell.strip() in known for cell in cells) > 1


def sheet_rows(path: Path, settings: Data, every_row: bool) -> Iterator[Row]:
    """Yields the rows of a workbook's sheet named `train`, or else of its only sheet of data."""
    openpyxl = import_extra("openpyxl", "data", "Reading xlsx")
    with zipfile.ZipFile(path) as archive:
        unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
    check_unpacked_size(str(path), path.stat().st_size, unpacked_bytes)

    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # They are about styles, which do not matter here.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        filled = [sheet for sheet in workbook.worksheets if next(_sheet_lines(sheet), None)]
        if not filled:
            return
        named_train = [sheet for sheet in filled if plain_name(sheet.title) == "train"]
        with_header = [sheet for sheet in filled if _has_known_header(sheet, settings)]
        candidates = named_train or with_header or filled
        if len(candidates) > 1:
            titles = listing(sheet.title for sheet in candidates)
            raise MacftError(f"{path} has several sheets of data: {titles}. Save the one to use as its own file.")
        sheet = candidates[0]
        if len(filled) > 1:
            notice(f"{path.name}: reading the sheet {sheet.title} only.")
        yield from rows_under_header(_sheet_lines(sheet), str(path), settings, every_row)


def _lines_with_known_names(sample: list[str], known: set[str]) -> list[str]:
    """Returns the lines that may be the header: those with a known name, up to the first that has several."""
    lines = []
    for line in sample[:HEADER_SEARCH_LINES]:
        count = count_known_names(re.split(f'["{_SEPARATORS}]', line), known)
        if count > 0:
            lines.append(line)
        if count > 1:
            break
    return lines


def _detect_separator(sample: list[str], header_lines: list[str], name: str) -> str:
    """Has CleverCSV choose among the separators that the header holds.

    Left to choose among all, it takes the commas and semicolons of prose for separators.
    """
    header = "".join(header_lines)
    candidates = [separator for separator in _SEPARATORS if separator in header]
    if not candidates:
        return _NO_SEPARATOR
    if len(candidates) == 1:
        return candidates[0]

    import clevercsv

    dialect = clevercsv.Detector().detect("\n".join(sample), candidates)
    if dialect is None or dialect.delimiter not in candidates:
        raise _unclear_separator_error(name, candidates)
    return dialect.delimiter


def _separator_without_header(sample: list[str], name: str) -> str:
    """Returns the separator that cuts nearly all rows into the same number of cells.

    With no header to narrow its choice, CleverCSV would cut prose at its commas, and nothing would show the mistake.
    """
    candidates = []
    for separator in _SEPARATORS_RAREST_IN_TEXT_FIRST:
        rows = islice(csv.reader(sample, delimiter=separator), HEADER_SEARCH_LINES)
        widths = Counter(map(len, rows))
        if any(width > 1 and count >= _MIN_EVEN_FRACTION * widths.total() for width, count in widths.items()):
            candidates.append(separator)
    if not candidates:
        return _NO_SEPARATOR
    if len(candidates) > 1 and candidates[0] != "\t":  # Texts seldom hold tabs.
        raise _unclear_separator_error(name, candidates)
    return candidates[0]


def _unclear_separator_error(name: str, candidates: list[str]) -> MacftError:
    choices = " or by ".join(candidates).replace("\t", "tabs")
    return MacftError(
        f"{name} may be separated by {choices}. Give it a header with usual names, such as text and label, in which "
        "only its separator occurs."
    )


def _is_quoted_tsv(stream: io.TextIOWrapper, name: str) -> bool:
    """Tells whether a TSV file parses with quoting, and no quoted cell then swallows whole rows.

    This reads all of the file, since its first quotation mark may come long after any sample.
    """
    try:
        for line in _split_lines(stream, name, "\t", is_quoted=True, is_aligned=True):
            if any("\n" in cell and _TAB_AFTER_TEXT.search(cell) for cell in map(str, line.cells)):
                return False
    except MacftError:
        return False
    return True


def _split_lines(
    stream: io.TextIOWrapper, name: str, separator: str, is_quoted: bool, is_aligned: bool
) -> Iterator[Line]:
    """Splits a file into cells, from its start."""
    stream.seek(0)
    raw_lines: list[str] = []  # The text of the row that is being parsed.

    def recorded_lines() -> Iterator[str]:
        for line in read_lines(stream, name):
            raw_lines.append(line)
            yield line

    reader = csv.reader(
        recorded_lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            raw_text = "".join(raw_lines)
            raw_lines.clear()
            cells = _strip_padding(cells, raw_text, is_quoted, is_aligned)
            if any(cells) or '"' in raw_text:  # A row of one empty cell is written as "".
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long_error(f"{name}, line {number}") from None
        raise MacftError(
            f"{name}, line {number}: the quotation marks do not pair up ({first_line(error)}). "
            'Put the whole cell in quotation marks, and write each one inside it as "".'
        ) from None


def _strip_padding(cells: list[str], raw_text: str, is_quoted: bool, is_aligned: bool) -> list[str]:
    """Strips the white space around each cell, unless it is inside quotation marks or is an indent.

    The csv module drops leading spaces and does not say which cells were quoted, so this follows them through the text.
    """
    stripped = []
    position = 0
    for cell in cells:
        cell_start = position
        while raw_text.startswith(" ", position):
            position += 1
        spaces = position - cell_start
        if is_quoted and raw_text.startswith('"', position):
            stripped.append(cell)
            position += cell.count('"') + 2  # Each quotation mark inside it was doubled.
        elif (spaces > 1 or cell.startswith("\t")) and not is_aligned and cell == cell.rstrip():
            stripped.append(" " * spaces + cell)
        else:
            stripped.append(cell.strip())
        position += len(cell) + 1
    return stripped


def _has_known_header(sheet: "ReadOnlyWorksheet", settings: Data) -> bool:
    return find_header_by_names(first_lines(_sheet_lines(sheet)), settings) is not None


def _sheet_lines(sheet: "ReadOnlyWorksheet") -> Iterator[Line]:
    sheet.reset_dimensions()  # A sheet's own record of its size is often wrong.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if not all(map(is_missing, values)):
            yield Line(number, [_sheet_cell(value) for value in values])


def _sheet_cell(value: object) -> object:
    """Returns a cell as a CSV file would hold it, if it is empty or a time."""
    if value is None:
        return ""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    return value
