"""Writes an HTML table of data as a Markdown table."""

from typing import TYPE_CHECKING

from macft.data.documents.document import check_length
from macft.data.documents.formats.html.elements import attribute_number, text_in_one_line

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_MAX_SPAN = 50


def is_for_layout(table: "Element") -> bool:
    """Tells whether a table only arranges a page, or has text outside its cells. Either is read as plain blocks."""
    if table.get("role") == "presentation" or next(table.iterdescendants("table", "pre", "h1", "h2"), None) is not None:
        return True
    rows = [list(row.iterchildren("td", "th")) for row in table.iter("tr")]
    cells = [*table.iter("caption"), *(cell for row in rows for cell in row)]
    has_columns = any(len(row) > 1 for row in rows)
    return not has_columns or sum(map(_visible_length, cells)) != _visible_length(table)


def _visible_length(element: "Element") -> int:
    return sum(len(word) for text in element.itertext() for word in text.split())


def table_lines(table: "Element") -> list[str]:
    """Returns a line for each row. A merged cell's text is in its first column, and in each of its rows."""
    lines: list[str] = []
    length = 0
    from_above: dict[int, list[str]] = {}
    for row in table.iter("tr"):
        cells: list[str] = []
        for cell in row.iterchildren("td", "th"):
            while from_above.get(len(cells)):
                cells.append(from_above[len(cells)].pop())
            cell_text = text_in_one_line(cell).replace("|", "\\|")
            empty_columns = [""] * (_span(cell, "colspan") - 1)
            for text in [cell_text, *empty_columns]:
                from_above[len(cells)] = [text] * (_span(cell, "rowspan") - 1)
                cells.append(text)
        while from_above.get(len(cells)):
            cells.append(from_above[len(cells)].pop())
        length += len(cells) + sum(map(len, cells))
        check_length(length)  # Merged cells make a table's text longer than its HTML.
        if any(cells):
            line = f"| {' | '.join(cells)} |"
            if not lines:
                line += "\n|" + " --- |" * len(cells)
            lines.append(line)
    return lines


def _span(cell: "Element", attribute: str) -> int:
    return min(max(1, attribute_number(cell.get(attribute), 1)), _MAX_SPAN)
