"""Measures the time and peak resident size of preparing data, and of merging a large model, in fresh processes.

python -m benchmarks.costs data ROWS...
python -m benchmarks.costs growth
python -m benchmarks.costs merge MODEL_FOLDER [export flags]
python -m benchmarks.costs quantize CONFIG_FOLDER LAYERS [export flags]
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.clock import peak_resident_bytes
from benchmarks.random_model import TOKENIZER, write_random_model
from macft.adapters.adapter import A, B, new_adapter
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.files import readable
from macft.json_types import JsonObject
from macft.models.base import open_model
from macft.recipe import Lora
from macft.recipe_files import shipped_recipes

_QUICKSTART_CHATS = shipped_recipes()["quickstart"].parent / "data" / "captain.jsonl"
_WORDS = [word for word in _QUICKSTART_CHATS.read_text().replace('"', " ").split() if word.isalpha()]
_MIN_CHARACTERS_PER_WORD = 4  # On average, with the space after it.
_RNG = random.Random(0)


class Cost(NamedTuple):
    """What one macft command took."""

    seconds: float
    peak_bytes: int


class GrowthCase(NamedTuple):
    """One way in which data can grow."""

    unit: str
    """What the size counts, as it is printed."""
    smallest_size: int
    """At this size, the cost is all start-up."""
    size: int
    make_rows: Callable[[int], Iterable[JsonObject]]


def run_macft(title: str, *arguments: str) -> Cost:
    """Runs a macft command in a fresh process, and prints its cost."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "macft", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    peak_bytes = peak_resident_bytes(usage)
    exit_status = os.waitstatus_to_exitcode(status)
    print(f"{title}: {seconds:.1f} s, {readable(peak_bytes)}, exit status {exit_status}", flush=True)
    return Cost(seconds, peak_bytes)


def run_on_rows(title: str, command: str, folder: Path, rows: Iterable[JsonObject], times: int = 1) -> Cost:
    """Writes the rows, runs a macft command on them, and returns the cost of its fastest run."""
    path = folder / "rows.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return min(run_macft(title, command, f"model={TOKENIZER}", f"data.train={path}") for _ in range(times))


def random_sentence(words: int = 0) -> str:
    """Returns random words, 8 to 30 by default. No two sentences are alike, so a cache cannot help."""
    if not words:
        words = _RNG.randint(8, 30)
    return " ".join(_RNG.choices(_WORDS, k=words))


def random_text(characters: int) -> str:
    return random_sentence(characters // _MIN_CHARACTERS_PER_WORD)[:characters]


def random_chat(turns: int) -> JsonObject:
    roles = ("user", "assistant") * turns
    return {"messages": [{"role": role, "content": random_sentence()} for role in roles]}


def _long_chats(turns: int) -> Iterator[JsonObject]:
    for _ in range(200):
        yield random_chat(turns)


def _labelled_texts(labels: int) -> Iterator[JsonObject]:
    for index in range(5 * labels):
        yield {"text": random_sentence(), "label": index % labels}


def _long_texts(characters: int) -> Iterator[JsonObject]:
    for _ in range(4):
        yield {"text": random_text(characters)}


def _long_completion(characters: int) -> Iterator[JsonObject]:
    yield {"prompt": "Go", "completion": random_text(characters)}


_GROWTH_CASES = [
    GrowthCase("turns in each of 200 chats", 1, 50, _long_chats),
    GrowthCase("labels, on 5 rows each", 2, 1000, _labelled_texts),
    GrowthCase("characters in each of 4 texts", 9, 1_500_000, _long_texts),
    GrowthCase("characters in an answer", 9, 1_500_000, _long_completion),
]


def measure_data(folder: Path, *counts: str) -> None:
    """Prints the cost of `macft plan` on each count of chats. It does all that `train` does before loading weights."""
    for count in map(int, counts):
        chats = (random_chat(1) for _ in range(count))
        run_on_rows(f"{count:,} chats", "plan", folder, chats)


def measure_growth(folder: Path) -> None:
    """Prints what `macft data` costs above its start-up, at one size and at ten times that, as the best of three."""
    for case in _GROWTH_CASES:
        costs = []
        for size in (case.smallest_size, case.size, 10 * case.size):
            costs.append(run_on_rows(f"{size:,} {case.unit}", "data", folder, case.make_rows(size), times=3))
        startup, small, large = costs
        time_ratio = _ratio_above(startup.seconds, small.seconds, large.seconds)
        memory_ratio = _ratio_above(startup.peak_bytes, small.peak_bytes, large.peak_bytes)
        print(f"Ten times the size: {time_ratio:.1f} times the time, {memory_ratio:.1f} times the memory\n")


def _ratio_above(baseline: float, small: float, large: float) -> float:
    """Returns the large cost over the small one, both less the baseline. It is NaN if the small one is not above it."""
    if small <= baseline:
        return math.nan
    return (large - baseline) / (small - baseline)


def measure_merge(folder: Path, model_folder: str, *flags: str) -> None:
    """Prints the cost of `macft export` for an adapter that is marked as trained on 4-bit weights."""
    model = open_model(model_folder)
    adapter = new_adapter(model.spec, Lora(), 0)
    for module in adapter.scales:
        # A new B is zero, and would leave the weights unchanged. `flat` repeats or cuts the values to fit.
        adapter.tensors[f"{module}.{B}"].flat[:] = adapter.tensors[f"{module}.{A}"].ravel() / 10
    write_adapter(folder, Source(model, adapter, AdapterMetadata(quantize=4)))
    if not flags:
        flags = ("--to", "hf")
    run_macft("Merging and checking", "export", str(folder), "--out", str(folder / "merged"), *flags)


def measure_quantize(folder: Path, config_folder: str, layers: str, *flags: str) -> None:
    """Prints the cost of one training step at 4 bits on a few layers of a large model, and of its 4-bit export."""
    config = json.loads(Path(config_folder, "config.json").read_text()) | {"num_hidden_layers": int(layers)}
    # Another process writes it, since this one's children would inherit its peak.
    with ProcessPoolExecutor(1) as pool:
        model = pool.submit(write_random_model, config, folder / "model").result()
    run = folder / "run"
    recipe = [f"model={model}", f"data.train={_QUICKSTART_CHATS}", "data.valid=0.05", "quantize=4", "train.steps=1"]
    run_macft("Training", "train", *recipe, "machine.backend=torch", f"output={run}")
    export = ["export", str(run), "--out", str(folder / "export"), "--quantize", "4", "--min-kept", "0"]
    run_macft("Calibrating and checking", *export, *(flags or ("--to", "gguf")), "machine.backend=torch")


def main() -> None:
    benchmarks: dict[str, Callable[..., None]] = {
        "data": measure_data,
        "growth": measure_growth,
        "merge": measure_merge,
        "quantize": measure_quantize,
    }
    name, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[name](Path(scratch), *arguments)


if __name__ == "__main__":
    main()
