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


def as_questions(path: Path) -> list[dict[str, str]]:
    """WikiSQL's texts, each cut before its query."""
    parts = (json.loads(line)["text"].rpartition("\nA: ") for line in path.read_text().splitlines())
    return [{"question": question, "answer": answer} for question, _, answer in parts]


def cases(data: Path) -> dict[str, tuple[dict[str, Any], Any]]:
    """Each one's recipe, and its test data if it has any."""
    folds = [data / "nlupp" / "banking" / f"fold{index}.json" for index in range(20)]
    nusax, small = data / "nusax_senti" / "indonesian", "HuggingFaceTB/SmolLM2-135M"
    train, valid, test = (as_questions(data / "wikisql" / f"{name}.jsonl") for name in ("train", "valid", "test"))
    scored = {"data": {"train": train, "valid": valid}, "train": {"score": "exact", "max_new_tokens": 96}}
    return {
        "wikisql-answers": ({"model": f"{small}-Instruct"} | scored, test),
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
        line = {"case": name, "backend": result.backend, "changes": changes, "measures": result.measures}
        line["seconds"] = round(time.perf_counter() - started)
        if known[name][1] and not given.no_test:
            with macft.load(recipe.output, machine=dict(recipe.machine)) as model:
                score = None if recipe.train.score == "none" else recipe.train.score
                found = model.evaluate(known[name][1], score=score, max_tokens=recipe.train.max_new_tokens)
            line["test"] = {
                key: value for key, value in found.items() if key not in ("labels", "per_label", "confusion")
            }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
