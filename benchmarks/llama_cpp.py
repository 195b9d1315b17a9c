"""Trains on 4-bit weights, exports to GGUF, and scores the held-out rows in llama.cpp, which must be on the PATH.

python -m benchmarks.llama_cpp DATA_FOLDER [key=value ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from scipy.special import log_softmax

import macft
from benchmarks.random_model import TOKENIZER
from macft.adapters.source import Source, open_source
from macft.convert.gguf.file_names import adapter_beside
from macft.data.examples import Examples
from macft.recipe_files import load_recipe


def llama_cpp_logits(file: Path, text: str, *options: str | Path) -> tuple[list[int], np.ndarray]:
    """The text's tokens, and the logits after each."""
    results = file.with_name("results.bin")
    command = ["llama-results", "-m", file, "-p", text, "--no-escape", "-o", results, "-c", "256", "-t", "1", *options]
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert ended.returncode == 0, ended.stderr[-1500:]
    tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors)
    results.unlink()
    return tokens.tolist(), logits.reshape(len(tokens), -1)


def loss(source: Source, file: Path, *options: str | Path) -> float:
    assert source.held_out
    examples, total = Examples.load(source.held_out), 0.0
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        given, targets = examples.tokens[span][:-1].tolist(), examples.tokens[span][1:]
        tokens, logits = llama_cpp_logits(file, source.model.tokenizer.decode(given), *options)
        assert tokens == given
        total -= log_softmax(logits, axis=1)[np.arange(len(given)), targets][examples.loss_mask[span][1:]].sum()
    return float(total / examples.loss_mask.sum())


def main(data: Path, changes: list[str], folder: Path) -> None:
    run, packed, merged = folder / "run", folder / "packed.gguf", folder / "merged.gguf"
    recipe = {"model": TOKENIZER, "quantize": 4, "data.train": data / "wikisql", "train.steps": 30, "output": run}
    lines: list[dict[str, Any]] = []
    macft.train(load_recipe(recipe, changes), callback=lines.append)
    before, *_, after = (line["valid_loss"] for line in lines if "valid_loss" in line)
    print(f"| In macft, as trained | {before:.3f} | {after:.3f} | |", flush=True)
    source = open_source(str(run))
    macft.export(run, to="gguf", out=packed, quantize=4)
    macft.export(run, to="gguf", out=merged, quantize=8)
    base, tuned = loss(source, packed), loss(source, packed, "--lora", adapter_beside(packed))
    kept = (base - tuned) / (before - after)
    print(f"| In llama.cpp: Q4_1 and the adapter | {base:.3f} | {tuned:.3f} | {kept:.1%} |", flush=True)
    tuned = loss(source, merged)
    print(f"| In llama.cpp: merged, in Q8_0 | | {tuned:.3f} | {(before - tuned) / (before - after):.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
