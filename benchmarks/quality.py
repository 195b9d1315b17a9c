"""Trains on public data with default settings, and scores rows that played no part in training.

python -m benchmarks.quality DATA_FOLDER [CASE ...] [key=value ...]
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

import macft
from macft.json_types import JsonObject
from macft.recipe import Recipe, Settings
from macft.recipe_files import load_recipe

_BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PER_LABEL_DETAILS = ("labels", "per_label", "confusion", "confused_pairs", "coverage")  # They are too long for a line.


@dataclass(frozen=True)
class Case:
    """A recipe, and the files or rows that test its result, if there are any."""

    recipe: Settings
    test_data: Path | list[Path] | list[dict[str, str]] | None = None


def read_wikisql_questions(data: Path, split: str) -> list[dict[str, str]]:
    """Returns WikiSQL's texts as questions and answers. Each is cut before its query."""
    rows = []
    for line in (data / "wikisql" / f"{split}.jsonl").read_text().splitlines():
        question, _, answer = json.loads(line)["text"].rpartition("\nA: ")
        rows.append({"question": question, "answer": answer})
    return rows


def all_cases(data: Path) -> dict[str, Case]:
    nlupp_folds = [data / "nlupp" / "banking" / f"fold{index}.json" for index in range(20)]
    nusax = data / "nusax_senti" / "indonesian"
    banking77 = data / "banking77"
    wikisql_answers = {
        "model": _CHAT_MODEL,
        "data": {"train": read_wikisql_questions(data, "train"), "valid": read_wikisql_questions(data, "valid")},
        "train": {"score": "exact", "max_new_tokens": 96},
    }
    dpo = {
        "model": _CHAT_MODEL,
        "data": {"train": data / "dpo_pairs", "valid": 0.25, "max_length": 256},
        "train": {"epochs": 1},
    }
    return {
        "wikisql-answers": Case(wikisql_answers, test_data=read_wikisql_questions(data, "test")),
        "wikisql": Case({"model": _CHAT_MODEL, "data": {"train": data / "wikisql"}}),
        "nusax": Case({"model": "FacebookAI/xlm-roberta-base", "data": {"train": nusax}}, test_data=nusax / "test.csv"),
        "nlupp": Case({"model": _BASE_MODEL, "data": {"train": nlupp_folds[:18]}}, test_data=nlupp_folds[18:]),
        "banking77": Case(
            {"model": "distilbert/distilbert-base-uncased", "data": {"train": banking77}},
            test_data=banking77 / "test.csv",
        ),
        "dpo": Case(dpo),
    }


def evaluate_run(recipe: Recipe, test_data: object) -> JsonObject:
    """Returns a finished run's metrics on the test data, scored as its validation was."""
    score = None if recipe.train.score == "none" else recipe.train.score
    with macft.load(str(recipe.output), machine=dict(recipe.machine)) as model:
        metrics = model.evaluate(test_data, score=score, max_tokens=recipe.train.max_new_tokens)
    return {key: value for key, value in metrics.items() if key not in _PER_LABEL_DETAILS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", help="cases to run, and changes to their recipes")
    parser.add_argument("--no-test", action="store_true", help="for choosing settings: leave the test data alone")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"), help="a finished run here is not repeated")
    arguments = parser.parse_intermixed_args()
    cases = all_cases(arguments.data)
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word]

    for name in names or cases:
        case = cases[name]
        output = arguments.runs / "-".join([name, *overrides])
        recipe = load_recipe(case.recipe | {"output": output}, overrides)
        started = time.perf_counter()
        result = macft.train(recipe)
        seconds = time.perf_counter() - started
        record = {
            "case": name,
            "backend": result.backend,
            "changes": overrides,
            "measures": result.measures,
            "seconds": round(seconds),
        }
        if case.test_data and not arguments.no_test:
            record["test"] = evaluate_run(recipe, case.test_data)
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
