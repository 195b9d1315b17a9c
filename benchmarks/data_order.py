"""Compares the validation loss after plain shuffling with that after grouping by prefix, on `xquad`.

python -m benchmarks.data_order DATA_FOLDER [--articles 40] [--seeds 0 1 2] [key=value ...]

Validation is on articles that training does not have. Both orders start from the same adapter for each seed.
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import macft
from benchmarks import xquad
from benchmarks.markdown import table_header, table_row
from macft.json_types import JsonObject
from macft.recipe import Settings
from macft.recipe_files import parse_overrides


class Outcome(NamedTuple):
    validation_loss: float
    seconds: float
    """Of the training steps alone."""


class _Evaluated(Exception):
    """Ends a run at the evaluation after its last step, since the report would only take time."""


def train(settings: Settings) -> Outcome:
    """Trains a run that is evaluated at its start and its end."""
    lines: list[JsonObject] = []

    def record(line: JsonObject) -> None:
        lines.append(line)
        if line["step"] > 0 and "valid_loss" in line:
            raise _Evaluated

    with tempfile.TemporaryDirectory() as folder, suppress(_Evaluated):
        macft.train(settings | {"output": folder, "train.eval_every": 1_000_000}, callback=record)
    return Outcome(lines[-1]["valid_loss"], sum(line.get("seconds", 0) for line in lines))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds xquad")
    parser.add_argument("settings", nargs="*", help="key=value, for both runs")
    parser.add_argument("--articles", type=int, default=40, help="to train on")
    parser.add_argument("--valid-articles", type=int, default=8)
    parser.add_argument("--shortest", action="store_true", help="take the articles with the shortest passages")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return parser.parse_intermixed_args()


def _data_settings(arguments: argparse.Namespace, folder: Path) -> Settings:
    articles = xquad.read_articles(arguments.data)
    if arguments.shortest:
        articles.sort(key=lambda chats: len(str(chats)) / len(chats))
    valid_articles = articles[arguments.articles :][: arguments.valid_articles]
    return {
        "data.train": xquad.write_chats(folder / "train.jsonl", articles[: arguments.articles]),
        "data.valid": xquad.write_chats(folder / "valid.jsonl", valid_articles),
    }


def main() -> None:
    arguments = _parse_arguments()
    differences = []
    print(table_header("Seed", "Loss, shuffled", "Loss, grouped", "Difference", "Speed-up"))
    with tempfile.TemporaryDirectory() as scratch:
        settings: Settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "train.epochs": 1}
        settings |= _data_settings(arguments, Path(scratch)) | parse_overrides(arguments.settings)
        for seed in arguments.seeds:
            shuffled = train(settings | {"seed": seed, "train.group_by_prefix": False})
            grouped = train(settings | {"seed": seed, "train.group_by_prefix": True})
            difference = grouped.validation_loss - shuffled.validation_loss
            differences.append(difference)
            losses = [f"{outcome.validation_loss:.3f}" for outcome in (shuffled, grouped)]
            speed_up = shuffled.seconds / grouped.seconds
            print(table_row(str(seed), *losses, f"{difference:+.3f}", f"{speed_up:.1f}"), flush=True)
    if len(differences) > 1:
        low, high = stats.ttest_1samp(differences, 0).confidence_interval()
        print(f"\nThe mean difference is {np.mean(differences):+.3f} (95% interval {low:+.3f} to {high:+.3f}).")


if __name__ == "__main__":
    main()
