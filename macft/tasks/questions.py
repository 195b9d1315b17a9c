"""Prompts to answer, each with the answer that the data has for it and the row that it came from."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError, first_line
from macft.files import encoded
from macft.models.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    """Empty for a row that has none."""
    expected: str | None = None
    """As the model is to write it."""
    row: Row | None = None
    tools: list[dict[str, Any]] | None = None
    """The row's own."""
    group: int | None = None
    """Shared by questions with equal inputs, whose scores are not independent."""


def last_answers(
    examples: Examples, tokenizer: Tokenizer, stops: Collection[int], rows: Mapping[int, Row]
) -> list[Question]:
    """Of each row, or for a pair the chosen one. Plain text has none, and one that was cut short is left out."""
    lasts = np.flatnonzero(np.diff(examples.rows, append=-1)).tolist()
    answers = ((index, *_last_answer(examples, index)) for index in lasts)
    whole = (
        index for index, start, end in answers if start > 1 and int(examples.sequences(index)[0][end - 1]) in stops
    )
    return [question_of(examples, index, tokenizer, rows) for index in whole]


def question_of(
    examples: Examples, index: int, tokenizer: Tokenizer, rows: Mapping[int, Row] | None = None
) -> Question:
    tokens, (start, end) = examples.sequences(index)[0].tolist(), _last_answer(examples, index)
    expected = tokenizer.decode_after(tokens[:start], tokens[start : end - 1])
    row = (rows or {}).get(int(examples.rows[index]))
    return Question(tokens[:start], expected, row, group=int(examples.independent_units[index]))


def _last_answer(examples: Examples, index: int) -> list[int]:
    """Its start and its end."""
    marks = examples.in_answer[examples.spans(index)[0]]
    return list((np.flatnonzero(np.diff(marks, append=False))[-2:] + 1).tolist())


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
