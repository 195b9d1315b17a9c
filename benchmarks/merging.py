"""Trains on 4-bit weights, merges the adapter into each possible base, and scores every result on the held-out rows.

python -m benchmarks.merging DATA_FOLDER [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

import macft
from benchmarks.random_model import TOKENIZER
from macft.recipe_files import load_recipe


def loss(source: Path, rows: Path) -> str:
    with macft.load(source) as model:
        return f"{model.evaluate(rows)['loss']:.3f}"


def main(data: Path, changes: list[str], folder: Path) -> None:
    run, rows = folder / "run", data / "wikisql" / "valid.jsonl"
    recipe = {"model": TOKENIZER, "quantize": 4, "data.train": data / "wikisql", "train.steps": 30, "output": run}
    macft.train(load_recipe(recipe | {"data.valid": "none"}, changes))
    print(f"| Base and adapter, as trained | {loss(run, rows)} | |", flush=True)
    for base in ("dequantized", "original"):
        for to, bits in (("hf", None), ("mlx", 4)):
            check = macft.export(
                run, to=to, out=folder / "merged", quantize=bits, merge_into=base, overwrite=True
            ).check
            survived = "" if check["tuning_survived"] is None else f"{check['tuning_survived']:.2f}"
            title = f"Merged into the {base} weights{', then 4 bits' if bits else ''}"
            print(f"| {title} | {loss(folder / 'merged', rows)} | {survived} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
