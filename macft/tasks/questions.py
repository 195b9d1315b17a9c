"""Prompts to answer, each with the answer that the data has for it and the row that it came from."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line
from macft.files import encoded
from macft.models.tokenizer import Tokenizer

_CONTEXT_FOR_SPACING = 4


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    """Empty for a row that has none."""
    expected: str | None = None
    """As the model is to write it."""
    row: Row | None = None


def last_answers(
    examples: Examples, tokenizer: Tokenizer, stops: Collection[int], rows: Mapping[int, Row]
) -> list[Question]:
    """Of each row, or for a pair the chosen one. Plain text has none, and one that was cut short is left out."""
    questions = []
    for index in np.flatnonzero(np.diff(examples.rows, append=-1)).tolist():
        span = examples.spans(index)[0]
        tokens, trained = examples.tokens[span].tolist(), examples.trained[span]
        start, end = (np.flatnonzero(np.diff(trained, append=False))[-2:] + 1).tolist()
        if start > 1 and tokens[end - 1] in stops:
            first = max(0, start - _CONTEXT_FOR_SPACING)
            before, whole = (tokenizer.decode(tokens[first:last]) for last in (start, end - 1))
            questions.append(Question(tokens[:start], whole[len(before) :], rows.get(int(examples.rows[index]))))
    return questions


def save_rows(path: Path, rows: Mapping[int, Row]) -> None:
    with path.open("wb") as file:
        for number, row in rows.items():
            record = {"number": number, "file": Path(row.file).name, "line": row.line, "fields": row.fields}
            file.write(encoded(json.dumps(record, ensure_ascii=False, default=str) + "\n"))


def load_rows(path: Path) -> dict[int, Row]:
    try:
        records = list(map(json.loads, path.read_bytes().splitlines()))
        return {record["number"]: Row(record["file"], record["line"], record["fields"]) for record in records}
    except (ValueError, KeyError, TypeError) as error:
        raise MacftError(f"Cannot read {path} ({first_line(error)}). Name the data with --data FILE.") from None
