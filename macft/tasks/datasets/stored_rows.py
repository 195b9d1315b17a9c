"""Saves and loads the original validation rows that a run keeps, for scorers that read a row's columns."""

import json
from collections.abc import Mapping
from pathlib import Path

from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line
from macft.files import encoded


def save_rows(path: Path, rows: Mapping[int, Row]) -> None:
    """Writes rows as JSON Lines, each with its number. A row's file is stored without its folder."""
    with path.open("wb") as file:
        for number, row in rows.items():
            record = {
                "number": number,
                "file": Path(row.file).name,
                "line": row.line,
                "fields": row.fields,
            }
            line = json.dumps(record, ensure_ascii=False, default=str)
            file.write(encoded(line + "\n"))


def load_rows(path: Path) -> dict[int, Row]:
    """Reads what `save_rows` wrote, and returns the rows by number."""
    rows = {}
    try:
        for line in path.read_bytes().splitlines():
            record = json.loads(line)
            rows[record["number"]] = Row(record["file"], record["line"], record["fields"])
    except (ValueError, KeyError, TypeError) as error:
        raise MacftError(f"Cannot read {path} ({first_line(error)}). Name the data with --data FILE.") from None
    return rows
