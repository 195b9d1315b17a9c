"""Measures a classifier's calibration on test rows, and how many planted wrong labels `audit` finds.

python -m benchmarks.confidence DATA_FOLDER [CASE ...] [key=value ...]
"""

import argparse
import csv
import random
from dataclasses import dataclass, field
from pathlib import Path

import macft
from benchmarks.markdown import table_header, table_row
from macft.recipe import Settings, nested
from macft.recipe_files import load_recipe

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CALIBRATION_CASE = "calibration"
_CHANGED_SHARE = 0.05
_FIRST_LINE = 2  # It follows the header.
# With no validation rows to choose an earlier checkpoint by, these settings learn the wrong labels too.
_MEMORISING: Settings = {"data.valid": "none", "train.epochs": 12, "train.batch_size": 32, "train.learning_rate": 3e-3}


@dataclass(frozen=True)
class AuditCase:
    """Rows to sample from a file, and to change some labels of."""

    file: str
    label_column: str
    rows: int
    seed: int
    settings: Settings = field(default_factory=dict)


AUDIT_CASES = {
    "banking77": AuditCase("banking77/train.csv", "category", 2000, seed=0),
    "banking77-memorised": AuditCase("banking77/train.csv", "category", 2000, seed=1, settings=_MEMORISING),
    "nusax": AuditCase("nusax_senti/english/train.csv", "label", 500, seed=2),
}


def write_noisy_sample(data: Path, case: AuditCase, path: Path) -> dict[int, str]:
    """Writes the case's rows, one to a line, and returns the true label of each line whose label was changed."""
    with (data / case.file).open(encoding="utf-8", newline="") as file:
        all_rows = list(csv.DictReader(file))
    generator = random.Random(case.seed)
    rows = generator.sample(all_rows, case.rows)
    labels = sorted({row[case.label_column] for row in rows})
    changed = set(generator.sample(range(case.rows), round(_CHANGED_SHARE * case.rows)))

    true_label_by_line = {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for index, row in enumerate(rows):
            label = row[case.label_column]
            if index in changed:
                true_label_by_line[index + _FIRST_LINE] = label
                label = generator.choice([other for other in labels if other != label])
            writer.writerow([" ".join(row["text"].split()), label])
    return true_label_by_line


def measure_calibration(data: Path, output: Path, overrides: list[str]) -> list[str]:
    """Trains on all of banking77, and returns a table's rows for the kept checkpoint and the calibrated result."""
    settings = {"model": _MODEL, "data": {"train": data / "banking77" / "train.csv"}, "output": output}
    recipe = load_recipe(settings, overrides)
    result = macft.train(recipe)
    sources = {"As trained": output / "checkpoints" / f"step-{result.best_step}", "Calibrated": output}
    rows = []
    for title, source in sources.items():
        with macft.load(source, machine=dict(recipe.machine)) as model:
            metrics = model.evaluate(data / "banking77" / "test.csv")
        (at_90,) = (entry for entry in metrics["coverage"] if entry["min_confidence"] == 0.9)
        figures = [metrics["accuracy"], metrics["calibration_error"], at_90["coverage"], at_90["accuracy"]]
        rows.append(table_row(title, *(f"{figure:.3f}" for figure in figures)))
    return rows


def measure_audit(data: Path, name: str, output: Path, overrides: list[str]) -> str:
    """Trains on a sample with changed labels, audits it, and returns a table's row."""
    case = AUDIT_CASES[name]
    sample = output.with_name(f"{output.name}.csv")
    true_label_by_line = write_noisy_sample(data, case, sample)
    settings = {"model": _MODEL, "data.train": sample, "output": output, "seed": case.seed, **case.settings}
    recipe = load_recipe(nested(settings), overrides)
    macft.train(recipe)
    with macft.load(output, machine=dict(recipe.machine)) as model:
        entries = model.audit()["rows"]
        label_by_line = {entry["line"]: entry["label"] for entry in entries}
        # What a script would do without `audit`: sort the rows by the model's own probability of their label.
        predictions = dict(enumerate(model.predict(sample), _FIRST_LINE))
    by_loss = sorted(label_by_line, key=lambda line: predictions[line]["scores"][label_by_line[line]])

    count = len(true_label_by_line)
    memorised = sum(predictions[line]["label"] == label_by_line[line] for line in true_label_by_line)
    hits = [entry for entry in entries[:count] if entry["line"] in true_label_by_line]
    restored = sum(entry["suggested"] == true_label_by_line[entry["line"]] for entry in hits)
    hits_by_loss = sum(line in true_label_by_line for line in by_loss[:count])
    return table_row(name, f"{count} of {case.rows:,}", memorised, len(hits), restored, hits_by_loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", help="cases to run, and changes to their recipes")
    parser.add_argument("--runs", type=Path, default=Path("runs/confidence"), help="a finished run is not repeated")
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word] or [_CALIBRATION_CASE, *AUDIT_CASES]

    if _CALIBRATION_CASE in names:
        names.remove(_CALIBRATION_CASE)
        rows = measure_calibration(arguments.data, arguments.runs / _CALIBRATION_CASE, overrides)
        header = table_header("Head", "Accuracy", "Calibration error", "Answered at 0.9", "Right of those")
        print(header, *rows, "", sep="\n", flush=True)
    if names:
        rows = [measure_audit(arguments.data, name, arguments.runs / name, overrides) for name in names]
        header = table_header("Case", "Labels changed", "Memorised", "Found", "True label suggested", "Found by loss")
        print(header, *rows, sep="\n")


if __name__ == "__main__":
    main()
