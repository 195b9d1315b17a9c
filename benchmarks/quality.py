"""Trains on public data with default settings, and scores rows that played no part in training.

python -m benchmarks.quality DATA_FOLDER [CASE ...] [key=value ...]
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import macft
from macft.recipe_files import load_recipe
from macft.training.run_folder import read_metrics


def cases(data: Path) -> dict[str, tuple[dict[str, Any], Any]]:
    """Each one's recipe, and its test data if it has any."""
    folds = [data / "nlupp" / "banking" / f"fold{index}.json" for index in range(20)]
    nusax, small = data / "nusax_senti" / "indonesian", "HuggingFaceTB/SmolLM2-135M"
    return {
        "wikisql": ({"model": f"{small}-Instruct", "data": {"train": data / "wikisql"}}, None),
        "nusax": ({"model": "FacebookAI/xlm-roberta-base", "data": {"train": nusax}}, nusax / "test.csv"),
        "nlupp": ({"model": small, "data": {"train": folds[:18]}}, folds[18:]),
        "banking77": (
            {"model": "distilbert/distilbert-base-uncased", "data": {"train": data / "banking77"}},
            data / "banking77" / "test.csv",
        ),
        "dpo": (
            {
                "model": f"{small}-Instruct",
                "data": {"train": data / "dpo_pairs", "valid": 0.25, "max_length": 256},
                "train": {"epochs": 1},
            },
            None,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", help="cases to run, and changes to their recipes")
    parser.add_argument("--no-test", action="store_true", help="for choosing settings: leave the test data alone")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"), help="a finished run here is not repeated")
    given = parser.parse_intermixed_args()
    known, changes = cases(given.data), [word for word in given.words if "=" in word]
    for name in [word for word in given.words if word not in changes] or known:
        folder = given.runs / "-".join([name, *changes])
        recipe, started = load_recipe(known[name][0] | {"output": folder}, changes), time.perf_counter()
        result = macft.train(recipe)
        first = next(record for record in read_metrics(Path(recipe.output)) if "valid_loss" in record)
        line = {
            "case": name,
            "backend": result.backend,
            "changes": changes,
            "before": first,
            "after": result.metrics,
        }
        line["seconds"] = round(time.perf_counter() - started)
        if known[name][1] and not given.no_test:
            with macft.load(recipe.output, machine=dict(recipe.machine)) as model:
                line["test"] = {
                    key: value for key, value in model.evaluate(known[name][1]).items() if isinstance(value, float)
                }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
