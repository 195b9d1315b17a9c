"""Tunes a chat model on WikiSQL as JSON answers: hard, hard with `train.replay`, and gently. Each is judged.

python -m benchmarks.forgetting DATA_FOLDER [--train-rows N] [--quickstart] [key=value ...]

The task's score is the share of the test rows whose generated JSON is right. With --quickstart, it only times the
measurement of forgetting in that recipe.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import macft
from benchmarks.markdown import table_header, table_row
from benchmarks.quality import read_wikisql_questions
from macft.json_types import JsonObject
from macft.recipe import Settings
from macft.recipe_files import parse_overrides
from macft.report.metric_tables import with_interval
from macft.training.final_model import FinalModel
from macft.training.forgetting import Forgetting, measure_forgetting
from macft.training.training_run import TrainingRun

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = "What is the capital of France?"
_ANSWER_TOKENS = 96
_CHANGES_BY_RUN: dict[str, Settings] = {
    "hard": {"train.learning_rate": 1e-3},
    "replay": {"train.learning_rate": 1e-3, "train.replay": 0.2},
    "gentle": {"train.learning_rate": 1e-4},
}


def json_answers(data: Path, split: str) -> list[JsonObject]:
    """Returns WikiSQL's questions, each with its query in a JSON object."""
    rows = read_wikisql_questions(data, split)
    return [row | {"answer": json.dumps({"sql": row["answer"]}, ensure_ascii=False)} for row in rows]


def train_and_print_row(recipe: Settings, changes: Settings) -> float:
    """Returns the rise in the general loss."""
    result = macft.train(recipe | changes)
    machine = {key.removeprefix("machine."): value for key, value in recipe.items() if key.startswith("machine.")}
    with macft.load(result.output, machine=machine) as model:
        answer = model.generate(_QUESTION, max_tokens=24)
    general = result.measures["general_loss"]
    settings = " ".join(f"{key}={value:g}" for key, value in changes.items())
    is_told = "Yes" if "forgot" in result.verdict else "No"
    losses = f"{general['before']:.3f} to {general['after']:.3f}"
    print(table_row(f"`{settings}`", result.steps, losses, is_told, f"`{answer}`"), flush=True)
    return general["after"] - general["before"]


def print_task_scores(runs: list[Path], test_rows: list[JsonObject], overrides: Settings) -> None:
    machine = {key: value for key, value in overrides.items() if key.startswith("machine.")}
    comparison = macft.compare(*runs, data=test_rows, score="json", max_tokens=_ANSWER_TOKENS, overrides=machine)
    print(table_header("Run", "Score (95%)"))
    for run in comparison.runs:
        print(table_row(Path(run["output"]).name, with_interval(run["metrics"]["score"], run["intervals"]["score"])))
    (test,) = comparison.tests
    print(f"\nThe lower score is {test['change']}, by a paired test: p = {test['p_value']:.2f}.")


def print_cost_in_quickstart(overrides: Settings) -> None:
    """Goes by the process's CPU time, which other programs do not disturb."""
    measuring_seconds = 0.0

    def timed(run: TrainingRun, final_model: FinalModel | None) -> Forgetting | None:
        nonlocal measuring_seconds
        started = time.process_time()
        forgetting = measure_forgetting(run, final_model)
        measuring_seconds = time.process_time() - started
        return forgetting

    with tempfile.TemporaryDirectory() as scratch, patch("macft.experiments.run.measure_forgetting", timed):
        result = macft.train("quickstart", overrides=overrides | {"output": f"{scratch}/run"})
    total_seconds = time.process_time()
    print(table_header("The whole process", "Measuring forgetting", "Share"))
    print(table_row(f"{total_seconds:.1f} s", f"{measuring_seconds:.1f} s", f"{measuring_seconds / total_seconds:.1%}"))
    print(f"\n{result.verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="changes to all the recipes")
    parser.add_argument("--train-rows", type=int, default=256)
    parser.add_argument("--quickstart", action="store_true")
    parser.add_argument("--runs", type=Path, default=Path("runs/forgetting"), help="a finished run is not repeated")
    arguments = parser.parse_intermixed_args()
    overrides = parse_overrides(arguments.overrides)
    if arguments.quickstart:
        print_cost_in_quickstart(overrides)
        return

    rows = json_answers(arguments.data, "train")
    # The file has each table's questions together, so rows from all over it are more varied than its first.
    rows = [rows[index * len(rows) // arguments.train_rows] for index in range(arguments.train_rows)]
    recipe = {"model": _MODEL, "data.train": rows, "data.valid": "none", "train.epochs": 1, **overrides}
    print(table_header("Settings", "Steps", "`general_loss`", "Told that it forgot", _QUESTION))
    rises = {}
    for name, changes in _CHANGES_BY_RUN.items():
        rises[name] = train_and_print_row(recipe | {"output": arguments.runs / name}, changes)
    print(f"\nWith replay, {1 - rises['replay'] / rises['hard']:.0%} of the rise is gone.\n", flush=True)
    print_task_scores(
        [arguments.runs / "hard", arguments.runs / "replay"], json_answers(arguments.data, "test"), overrides
    )


if __name__ == "__main__":
    main()
