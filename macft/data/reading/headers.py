"""Finding a table's header, which may lie under a title, span several rows or be missing, and the rows under it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

from macft.data.reading.columns import NO_HEADER, USUAL, chosen_names, is_bookkeeping, known_names, plain_name
from macft.data.reading.rows import ErrorValue, Row, RowError, is_missing
from macft.errors import MacftError, listing
from macft.notices import notice
from macft.recipe import Data

Cells = tuple[int, list[Any]]
"""A line's number, and what it holds."""

ROWS_SEARCHED = 30
_FENCE = "```"
# Excel's, also in German, French, Spanish, Portuguese, Italian and Dutch; Google Sheets'; and LibreOffice's.
_ERROR_VALUE = re.compile(
    r"\s*(#(N/[ABD]|NV|GETTING_DATA)|Err:5\d\d|#¿?(NAME|NOM|NOMBRE|NOME|NAAM)\?|#¡?(DIV/0|DEEL/0|NULL|NUL|NULO|N[UÚ]M"
    r"|ZAHL|NOMBRE|GETAL|REF|BEZUG|RIF|VERW|VALUE|WERT|VALEUR|VALOR|VALORE|WAARDE|SPILL|CALC|FIELD|BLOCKED|BUSY"
    r"|CONNECT|UNKNOWN|PYTHON|ERROR)!)\s*"
)


def under_header(lines: Iterator[Cells], name: str, settings: Data, every_row: bool) -> Iterator[Row]:
    """With `every_row`, a row that repeats the header is a row too."""
    first = first_rows(lines)
    if not first:
        return
    start, end = _header_rows(first, name, settings, every_row)
    above = [[str(cell).strip() for cell in cells] for _, cells in first[start:end]]
    titles = _titles(above, known_names(settings))
    if twice := [title for title, count in Counter(map(plain_name, titles)).items() if count > 1]:
        raise MacftError(f"{name}, line {first[start][0]}: the header has the column {twice[0]} twice. {NO_HEADER}")
    repeats = [] if every_row else [_without_empty_end(cells) for cells in above]
    is_pasted = len(titles) > 1 or any(str(cells[0]).startswith(_FENCE) for _, cells in first[:start])
    said: set[str] = set()

    def say_once(line: int, what: str) -> None:
        if what not in said:
            said.add(what)
            notice(f"{Path(name).name}, line {line}: {what}.")

    for line, cells in chain(first[end:], lines):
        if not above:
            titles += [str(number + 1) for number in range(len(titles), len(cells))]
        elif not all(map(is_missing, cells[len(titles) :])):
            raise MacftError(
                f"{name}, line {line}: this row has {len(cells)} cells, but the header ({listing(titles)}) has "
                f"{len(titles)}. A text that holds the separator needs quotation marks around it."
            )
        if _without_empty_end(cells) in repeats:
            say_once(line, "the header is repeated. Such lines are left out")
        elif not (is_pasted and cells == [_FENCE]):
            fields = dict(zip(titles, chain(cells, [""] * len(titles))))
            for title in [title for title, cell in fields.items() if _is_error(cell)]:
                say_once(line, "a cell holds a spreadsheet's error value, such as #N/A. Such cells count as empty")
                fields[title] = ErrorValue()
            yield Row(name, line, fields)


def named_header(first: list[Cells], settings: Data) -> int | None:
    """The first row that holds familiar column names. A title above it may hold one by chance, and so may a text."""
    known, width = known_names(settings), _usual_width(first)
    chosen = chosen_names(settings) & known
    counts = [familiar(cells, known) for _, cells in first]
    starts = [line > line_above + 1 for (line_above, _), (line, _) in pairwise([(-1, []), *first])]
    if width == 1 and first and str(first[0][1][0]).strip().isidentifier():
        # Under what could be the header itself, a familiar word further down is a text.
        counts = [count * (index < 2 or (index == 2 and starts[index])) for index, count in enumerate(counts)]
    named = (i for i, (_, cells) in enumerate(first) if chosen and familiar(cells, chosen) == len(chosen) >= width)
    sure = (index for index, count in enumerate(counts) if count >= width)
    # One familiar name is enough in a row that starts a table: after an empty line, or under something narrower.
    likely = (
        index
        for index, ((_, above), (_, cells)) in enumerate(pairwise([(-1, []), *first]))
        if (counts[index] or any(plain_name(str(cell)) == "id" for cell in cells))
        and _filled(cells) >= width
        and (starts[index] or _filled(above) < _filled(cells))
        and (not index or not any(map(_is_number, cells)) or sum(_filled(c) >= width for _, c in first[:index]) < 2)
    )
    return next(chain(named, sure, likely), None)


def familiar(cells: list[Any], known: set[str]) -> int:
    return sum(plain_name(str(cell)[:200]) in known for cell in cells)


def first_rows(lines: Iterable[Cells]) -> list[Cells]:
    return list(islice(lines, ROWS_SEARCHED))


def _header_rows(first: list[Cells], name: str, settings: Data, every_row: bool) -> tuple[int, int]:
    if settings.header == 0:
        return 0, 0
    count, width = 1 if settings.header == "auto" else settings.header, _usual_width(first)
    # pandas leaves its index column's name empty.
    wide = [_filled(cells) + (cells[0] == "") >= width for _, cells in first]
    start = named_header(first, settings)
    if every_row and width == 1 and start and (start > 2 or first[start][0] == first[start - 1][0] + 1):
        start = None  # Among bare texts, a familiar word is a header only if a title is set apart above it.
    if start is None:
        start = wide.index(True) if any(wide) else 0
    for _ in range(count - 1):  # The familiar names may stand under a row of groups, which may be one merged cell.
        is_below = start and first[start - 1][0] + 1 == first[start][0]
        start -= bool(is_below and (wide[start - 1] or _starts_with_a_row(first[start + count - 1 :])))
    end = min(start + count, len(first))
    if start or count > 1:
        lines = f"line{'s' * (count > 1)} {listing(line for line, _ in first[start:end])}"
        notice(f"{Path(name).name}: the header is on {lines}.{' What is above it is left out.' * bool(start)}")
    if settings.header == "auto":
        _check_is_header(first[start:], name, is_bare=every_row and width == 1)
    return start, end


def _check_is_header(first: list[Cells], name: str, is_bare: bool) -> None:
    """`is_bare` is for one column of texts, in which nothing shows whether the first is one of them."""
    line, header = first[0][0], [str(cell).strip() for cell in first[0][1]]
    words = max(len(cell.split(maxsplit=3)) for cell in header)
    if familiar(header, USUAL) or any(is_bookkeeping(cell) for cell in header if cell):
        return
    if words > 1 and _starts_with_a_row(first):
        raise RowError(f"{name}, line {line} looks like a row. {NO_HEADER} If it is the header, set data.header=1.")
    if words > 2 or is_bare:
        notice(f"{Path(name).name}: line {line} is taken as the header. {NO_HEADER}")


def _starts_with_a_row(lines: list[Cells]) -> bool:
    """Whether one of the first line's cells, such as a label, comes again below it."""
    first, *below = [[str(cell).strip() for cell in cells] for _, cells in lines] or [[]]
    return any(a and a == b for cells in below if cells != first for a, b in zip(first, cells))


def _titles(above: list[list[str]], known: set[str]) -> list[str]:
    """A column goes by the familiar name among its header cells, or else by the top one where that tells it apart."""
    stacks = [list(filter(None, stack)) for stack in zip_longest(*above, fillvalue="")]
    likeliest = zip_longest(*sorted(above, key=lambda cells: -familiar(cells, known)), fillvalue="")
    firsts = [
        next(chain((cell for cell in cells if plain_name(cell) in known), stack), "")
        for cells, stack in zip(likeliest, stacks)
    ]
    uses = Counter(firsts)
    titles = [title if uses[title] == 1 else " ".join(stack) for title, stack in zip(firsts, stacks)]
    return [title or f"unnamed column {number}" for number, title in enumerate(titles, 1)]


def _is_error(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_ERROR_VALUE.fullmatch(cell))


def _is_number(cell: Any) -> bool:
    return str(cell).strip().isdecimal()


def _without_empty_end(cells: list[Any]) -> list[Any]:
    return cells[: next((at for at in range(len(cells), 0, -1) if cells[at - 1] != ""), 0)]


def _filled(cells: list[Any]) -> int:
    return sum(not is_missing(cell) for cell in cells)


def _usual_width(first: list[Cells]) -> int:
    """2 for a table of several columns, even if some of its rows fill only one."""
    return 2 if 4 * sum(_filled(cells) > 1 for _, cells in first) > len(first) else 1
