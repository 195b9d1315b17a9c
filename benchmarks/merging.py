"""Trains on 4-bit weights, merges the adapter into each possible base, and scores every result on the held-out rows.

python -m benchmarks.merging DATA_FOLDER [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

import macft
from benchmarks.markdown import table_row
from benchmarks.random_model import TOKENIZER
from macft.recipe import Settings
from macft.recipe_files import load_recipe


def wikisql_recipe(data: Path, output: Path) -> Settings:
    """Returns the short run on 4-bit weights whose exports are scored."""
    return {"model": TOKENIZER, "quantize": 4, "data.train": data / "wikisql", "train.steps": 30, "output": output}


def evaluate_loss(source: Path, rows: Path) -> float:
    with macft.load(source) as model:
        return model.evaluate(rows)["loss"]


def main(data: Path, overrides: list[str], folder: Path) -> None:
    run = folder / "run"
    merged = folder / "merged"
    held_out = data / "wikisql" / "valid.jsonl"
    macft.train(load_recipe(wikisql_recipe(data, run) | {"data.valid": "none"}, overrides))
    print(f"| Base and adapter, as trained | {evaluate_loss(run, held_out):.3f} | |", flush=True)

    for base in ("dequantized", "original"):
        for export_format, bits in (("hf", None), ("mlx", 4)):
            result = macft.export(run, to=export_format, out=merged, quantize=bits, merge_into=base, overwrite=True)
            title = f"Merged into the {base} weights"
            if bits:
                title += f", then {bits} bits"
            survived = ""
            if result.check["tuning_survived"] is not None:
                survived = f"{result.check['tuning_survived']:.2f}"
            print(table_row(title, f"{evaluate_loss(merged, held_out):.3f}", survived), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
