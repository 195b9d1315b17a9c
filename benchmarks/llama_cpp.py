"""Trains on 4-bit weights, exports to GGUF, and scores the held-out rows in llama.cpp, which must be on the PATH.

python -m benchmarks.llama_cpp DATA_FOLDER [key=value ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from scipy.special import log_softmax

import macft
from benchmarks.merging import wikisql_recipe
from macft.adapters.source import Source, open_source
from macft.convert.gguf.file_names import adapter_beside
from macft.data.examples import Examples
from macft.json_types import JsonObject
from macft.recipe_files import load_recipe


def llama_cpp_logits(file: Path, text: str, *options: str | Path) -> tuple[list[int], np.ndarray]:
    """Returns llama.cpp's tokens for a text, and the logits after each: (tokens, vocab_size)."""
    results = file.with_name("results.bin")
    command = ["llama-results", "-m", file, "-p", text, "--no-escape", "-o", results, "-c", "256", "-t", "1", *options]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0, process.stderr[-1500:]
    tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors)
    results.unlink()
    return tokens.tolist(), logits.reshape(len(tokens), -1)


def held_out_loss(source: Source, file: Path, *options: str | Path) -> float:
    """Returns a GGUF file's mean loss for a token, on the run's held-out examples."""
    assert source.validation_examples_file
    examples = Examples.load(source.validation_examples_file)
    total = 0.0
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        inputs = examples.tokens[span][:-1].tolist()
        targets = examples.tokens[span][1:]
        loss_mask = examples.loss_mask[span][1:]
        tokens, logits = llama_cpp_logits(file, source.model.tokenizer.decode(inputs), *options)
        assert tokens == inputs
        target_log_probs = log_softmax(logits, axis=1)[np.arange(len(inputs)), targets]
        total -= target_log_probs[loss_mask].sum()
    return float(total / examples.loss_mask.sum())


def main(data: Path, overrides: list[str], folder: Path) -> None:
    run = folder / "run"
    history: list[JsonObject] = []
    macft.train(load_recipe(wikisql_recipe(data, run), overrides), callback=history.append)
    before, *_, after = (metrics["valid_loss"] for metrics in history if "valid_loss" in metrics)
    print(f"| In macft, as trained | {before:.3f} | {after:.3f} | |", flush=True)

    source = open_source(str(run))
    base_file = folder / "packed.gguf"
    merged_file = folder / "merged.gguf"
    macft.export(run, to="gguf", out=base_file, quantize=4)
    macft.export(run, to="gguf", out=merged_file, quantize=8)

    # The last column is the share of the training's gain that is left.
    gain = before - after
    base_loss = held_out_loss(source, base_file)
    adapted_loss = held_out_loss(source, base_file, "--lora", adapter_beside(base_file))
    share = (base_loss - adapted_loss) / gain
    print(f"| In llama.cpp: Q4_1 and the adapter | {base_loss:.3f} | {adapted_loss:.3f} | {share:.1%} |", flush=True)

    merged_loss = held_out_loss(source, merged_file)
    share = (before - merged_loss) / gain
    print(f"| In llama.cpp: merged, in Q8_0 | | {merged_loss:.3f} | {share:.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
