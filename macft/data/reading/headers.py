"""Finds a table's header, which may lie under a title, span several rows or be missing, and reads the rows under it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat, zip_longest
from pathlib import Path
from typing import NamedTuple

from macft.data.reading.columns import NO_HEADER, USUAL, chosen_names, is_id_column, known_names, plain_name
from macft.data.reading.rows import ErrorValue, Row, RowError, is_missing
from macft.errors import MacftError, listing
from macft.notices import notice
from macft.recipe import Data

HEADER_SEARCH_LINES = 30
_MAX_NAME_LENGTH = 200
_MARKDOWN_FENCE = "```"
# Excel's, also in German, French, Spanish, Portuguese, Italian and Dutch; Google Sheets'; and LibreOffice's.
_ERROR_VALUE = re.compile(
    r"\s*(#(N/[ABD]|NV|GETTING_DATA)|Err:5\d\d|#¿?(NAME|NOM|NOMBRE|NOME|NAAM)\?|#¡?(DIV/0|DEEL/0|NULL|NUL|NULO|N[UÚ]M"
    r"|ZAHL|NOMBRE|GETAL|REF|BEZUG|RIF|VERW|VALUE|WERT|VALEUR|VALOR|VALORE|WAARDE|SPILL|CALC|FIELD|BLOCKED|BUSY"
    r"|CONNECT|UNKNOWN|PYTHON|ERROR)!)\s*"
)


class Line(NamedTuple):
    """A line of a table that is not empty. Empty lines show as gaps between the numbers."""

    number: int
    cells: Sequence[object]


def rows_under_header(lines: Iterator[Line], name: str, settings: Data, every_row: bool) -> Iterator[Row]:
    """Yields a table's rows, keyed by its column names. With `every_row`, a repeat of the header is a row too."""
    head = first_lines(lines)
    if not head:
        return
    start, end = _locate_header(head, name, settings, every_row)
    header = [_as_texts(line.cells) for line in head[start:end]]
    columns = _column_names(header, known_names(settings))
    for column, count in Counter(map(plain_name, columns)).items():
        if count > 1:
            place = f"{name}, line {head[start].number}"
            raise MacftError(f"{place}: the header has the column {column} twice. {NO_HEADER}")

    lines_to_skip = []
    if not every_row:
        lines_to_skip = [_without_trailing_blanks(cells) for cells in header]
    # A table that was pasted from Markdown ends with a fence. In a table of one column, a fence may be a text.
    opens_with_fence = any(str(line.cells[0]).startswith(_MARKDOWN_FENCE) for line in head[:start])
    skips_fences = len(columns) > 1 or opens_with_fence
    noticed: set[str] = set()

    def notice_once(number: int, message: str) -> None:
        if message not in noticed:
            noticed.add(message)
            notice(f"{Path(name).name}, line {number}: {message}.")

    for number, cells in chain(head[end:], lines):
        if not header:
            columns += [str(index + 1) for index in range(len(columns), len(cells))]
        elif not all(map(is_missing, cells[len(columns) :])):
            raise MacftError(
                f"{name}, line {number}: this row has {len(cells)} cells, but the header ({listing(columns)}) has "
                f"{len(columns)}. A text that holds the separator needs quotation marks around it."
            )
        if _without_trailing_blanks(cells) in lines_to_skip:
            notice_once(number, "the header is repeated. Such lines are left out")
            continue
        if skips_fences and cells == [_MARKDOWN_FENCE]:
            continue
        fields = {}
        for column, cell in zip(columns, chain(cells, repeat(""))):
            if isinstance(cell, str) and _ERROR_VALUE.fullmatch(cell):
                notice_once(number, "a cell holds a spreadsheet's error value, such as #N/A. Such cells count as empty")
                cell = ErrorValue()
            fields[column] = cell
        yield Row(name, number, fields)


def first_lines(lines: Iterable[Line]) -> list[Line]:
    """Takes the lines among which a header is looked for."""
    return list(islice(lines, HEADER_SEARCH_LINES))


def find_header_by_names(head: list[Line], settings: Data) -> int | None:
    """Returns the index of the first line that holds known column names, or None.

    A title above the header may hold one such name by chance, and so may a text, so the surest signs are tried first.
    """
    known = known_names(settings)
    min_width = _min_header_width(head)
    chosen = chosen_names(settings) & known
    if len(chosen) >= min_width:
        for index, line in enumerate(head):
            if count_known_names(line.cells, chosen) == len(chosen):
                return index

    counts = [count_known_names(line.cells, known) for line in head]
    if min_width == 1 and head and str(head[0].cells[0]).strip().isidentifier():
        # The first line could be the header itself, so a known word further down is a text.
        searched = 3 if len(head) > 2 and _starts_a_block(head, 2) else 2
        counts[searched:] = [0] * len(counts[searched:])
    for index, count in enumerate(counts):
        if count >= min_width:
            return index

    for index, line in enumerate(head):
        has_known_name = counts[index] > 0 or any(plain_name(str(cell)) == "id" for cell in line.cells)
        if has_known_name and _starts_a_table(head, index, min_width):
            return index
    return None


def count_known_names(cells: Sequence[object], known: set[str]) -> int:
    return sum(plain_name(str(cell)[:_MAX_NAME_LENGTH]) in known for cell in cells)


def _starts_a_block(head: list[Line], index: int) -> bool:
    """Tells whether a line is the first, or comes after an empty one."""
    return index == 0 or head[index].number > head[index - 1].number + 1


def _starts_a_table(head: list[Line], index: int, min_width: int) -> bool:
    """Tells whether a line is wide enough for a header, and comes after an empty line or under something narrower."""
    cells = head[index].cells
    width = _count_filled(cells)
    if width < min_width:
        return False
    if not _starts_a_block(head, index) and _count_filled(head[index - 1].cells) >= width:
        return False
    # A line with a number in it, under others that are wide enough, is one more row of their table.
    has_number = any(str(cell).strip().isdecimal() for cell in cells)
    wide_lines_above = sum(_count_filled(line.cells) >= min_width for line in head[:index])
    return not has_number or wide_lines_above < 2


def _locate_header(head: list[Line], name: str, settings: Data, every_row: bool) -> tuple[int, int]:
    """Returns the indices in `head` at which the header starts and ends."""
    if settings.header == 0:
        return 0, 0
    line_count = 1 if settings.header == "auto" else settings.header
    min_width = _min_header_width(head)
    is_list_of_texts = every_row and min_width == 1
    # pandas leaves its index column's name empty.
    is_wide = [_count_filled(line.cells) + (line.cells[0] == "") >= min_width for line in head]

    start = find_header_by_names(head, settings)
    if is_list_of_texts and start and (start > 2 or not _starts_a_block(head, start)):
        start = None  # Among bare texts, a known word is a header only if a title is set apart above it.
    if start is None:
        start = is_wide.index(True) if any(is_wide) else 0
    # The known names may stand under a line of group names, which may be one merged cell.
    for _ in range(line_count - 1):
        if _starts_a_block(head, start):
            break
        last_header_line = start + line_count - 1
        if is_wide[start - 1] or _starts_with_data(head[last_header_line:]):
            start -= 1
    end = min(start + line_count, len(head))

    if start or line_count > 1:
        noun = "lines" if line_count > 1 else "line"
        message = f"{Path(name).name}: the header is on {noun} {listing(line.number for line in head[start:end])}."
        if start:
            message += " What is above it is left out."
        notice(message)
    if settings.header == "auto":
        _check_is_header(head[start:], name, is_list_of_texts)
    return start, end


def _check_is_header(lines: list[Line], name: str, is_list_of_texts: bool) -> None:
    """Refuses a first line that looks like data, and point out one that may be.

    In a list of texts, nothing shows whether the first line is one of them.
    """
    number = lines[0].number
    header = _as_texts(lines[0].cells)
    if count_known_names(header, USUAL) or any(is_id_column(cell) for cell in header if cell):
        return
    most_words = max(len(cell.split(maxsplit=3)) for cell in header)
    if most_words > 1 and _starts_with_data(lines):
        raise RowError(f"{name}, line {number} looks like a row. {NO_HEADER} If it is the header, set data.header=1.")
    if most_words > 2 or is_list_of_texts:
        notice(f"{Path(name).name}: line {number} is taken as the header. {NO_HEADER}")


def _starts_with_data(lines: list[Line]) -> bool:
    """Tells whether one of the first line's cells, such as a label, comes again below it in the same column."""
    if not lines:
        return False
    first_cells = _as_texts(lines[0].cells)
    for line in lines[1:]:
        cells = _as_texts(line.cells)
        if cells != first_cells and any(cell and cell == above for cell, above in zip(cells, first_cells)):
            return True
    return False


def _column_names(header: list[list[str]], known: set[str]) -> list[str]:
    """Names each column by the known name among its header cells, or else by the top one.

    Where that does not tell two columns apart, each is named by all of its header cells.
    """
    stacks = [list(filter(None, cells)) for cells in zip_longest(*header, fillvalue="")]
    most_known_first = sorted(header, key=lambda cells: -count_known_names(cells, known))
    short_names = []
    for cells, stack in zip(zip_longest(*most_known_first, fillvalue=""), stacks):
        known_cells = [cell for cell in cells if plain_name(cell) in known]
        short_names.append(next(chain(known_cells, stack), ""))

    uses = Counter(short_names)
    names = []
    for number, (name, stack) in enumerate(zip(short_names, stacks), 1):
        if uses[name] > 1:
            name = " ".join(stack)
        names.append(name or f"unnamed column {number}")
    return names


def _min_header_width(head: list[Line]) -> int:
    """Returns 2 for a table of several columns, even if most of its lines fill only one, and otherwise 1."""
    wide_lines = sum(_count_filled(line.cells) > 1 for line in head)
    return 2 if wide_lines > len(head) / 4 else 1


def _count_filled(cells: Sequence[object]) -> int:
    return sum(not is_missing(cell) for cell in cells)


def _as_texts(cells: Sequence[object]) -> list[str]:
    return [str(cell).strip() for cell in cells]


def _without_trailing_blanks(cells: Sequence[object]) -> Sequence[object]:
    end = len(cells)
    while end and cells[end - 1] == "":
        end -= 1
    return cells[:end]
