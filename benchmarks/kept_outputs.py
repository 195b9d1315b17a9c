"""The steps of three epochs with a quarter of the blocks adapted, with the frozen blocks' outputs kept and without.

python -m benchmarks.kept_outputs DATA_FOLDER [machine.backend=mlx ...]
"""

import argparse
import json
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import macft
from benchmarks.random_model import TOKENIZER
from macft.models.base import open_model
from macft.notices import quiet
from macft.recipe_files import parse_overrides


def steps(recipe: dict[str, Any], keeps: bool) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    plainly = nullcontext() if keeps else patch("macft.planning.spare_room.with_kept_outputs", lambda plan: plan)
    with tempfile.TemporaryDirectory() as folder, plainly, patch("macft.report.page.write_report"), quiet(True):
        macft.train(recipe | {"output": folder}, callback=records.append)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_intermixed_args()
    rows = json.loads((given.data / "alpaca_style" / "instruction-data.json").read_text())[: given.chats]
    recipe = {"model": given.model, "data.train": rows, "data.valid": "none", "train.epochs": 3, "train.batch_size": 8}
    recipe |= {"lora.layers": round(open_model(given.model).architecture.num_layers / 4)}
    rounds = [
        [steps(recipe | parse_overrides(given.settings), keeps) for keeps in (True, False)] for _ in range(given.rounds)
    ]
    kept, plain = (statistics.median(sum(r["seconds"] for r in run) for run in runs) for runs in zip(*rounds))
    gap = np.abs(np.divide(*([record["loss"] for record in run] for run in rounds[0])) - 1).max()
    print(f"{kept:.1f} s kept, and {plain:.1f} s plainly: {plain / kept:.2f} times. The losses differ by {gap:.0e}.")


if __name__ == "__main__":
    main()
