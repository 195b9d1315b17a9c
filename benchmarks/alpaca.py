"""The `alpaca_style` data set, whose short chats most benchmarks use."""

import json
from pathlib import Path

AlpacaRow = dict[str, str]
"""Has `instruction`, `input` and `output`. The input may be empty."""


def alpaca_path(data: Path) -> Path:
    return data / "alpaca_style" / "instruction-data.json"


def read_alpaca(data: Path) -> list[AlpacaRow]:
    return json.loads(alpaca_path(data).read_text())


def alpaca_prompt(row: AlpacaRow) -> str:
    """Returns the user's turn: the instruction, and then the input if there is one."""
    parts = [row["instruction"], row["input"]]
    return "\n\n".join(part for part in parts if part)
