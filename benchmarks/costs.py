"""The time and peak resident size of preparing data, and of merging a large model. Each runs in a fresh process.

python -m benchmarks.costs data ROWS...
python -m benchmarks.costs growth
python -m benchmarks.costs merge MODEL_FOLDER [export flags]
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.random_model import TOKENIZER
from macft.adapters.adapter import A, B, new_adapter
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.source import Source
from macft.adapters.writing import write_adapter
from macft.files import readable
from macft.models.base import open_model
from macft.recipe import Lora
from macft.recipe_files import shipped_recipes

CAPTAIN = shipped_recipes()["quickstart"].parent / "data" / "captain.jsonl"
WORDS = [word for word in CAPTAIN.read_text().replace('"', " ").split() if word.isalpha()]
CHANCE = random.Random(0)


def measure(title: str, *words: str) -> tuple[float, int]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "macft", *words], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds, code = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
    print(f"{title}: {seconds:.1f} s, {readable(peak)}, exit status {code}", flush=True)
    return seconds, peak


def sentence(count: int = 0) -> str:
    """No two are alike, so a cache cannot help."""
    return " ".join(CHANCE.choices(WORDS, k=count or CHANCE.randint(8, 30)))


def chat(turns: int) -> dict:
    roles = ("user", "assistant") * turns
    return {"messages": [{"role": role, "content": sentence()} for role in roles]}


def on_rows(title: str, command: str, folder: Path, rows: Iterable[dict], times: int = 1) -> tuple[float, int]:
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    words = command, f"model={TOKENIZER}", f"data.train={folder / 'rows.jsonl'}"
    return min(measure(title, *words) for _ in range(times))


def data(folder: Path, *counts: str) -> None:
    """`plan` does all that `train` does before it loads weights."""
    for count in map(int, counts):
        on_rows(f"{count:,} chats", "plan", folder, (chat(1) for _ in range(count)))


def growth(folder: Path) -> None:
    """What `macft data` costs above its start-up, at one size and at ten times that. Each is the best of three."""
    cases = {
        "turns in each of 200 chats": (1, 50, lambda size: (chat(size) for _ in range(200))),
        "labels, on 5 rows each": (2, 1000, lambda n: ({"text": sentence(), "label": i % n} for i in range(5 * n))),
        "characters in each of 4 texts": (9, 1_500_000, lambda n: ({"text": sentence(n // 4)[:n]} for _ in range(4))),
        "characters in an answer": (9, 1_500_000, lambda n: [{"prompt": "Go", "completion": sentence(n // 4)[:n]}]),
    }
    for what, (least, size, rows) in cases.items():
        start, small, large = (on_rows(f"{n:,} {what}", "data", folder, rows(n), 3) for n in (least, size, 10 * size))
        seconds, peak = ((b - base) / (a - base) if a > base else math.nan for base, a, b in zip(start, small, large))
        print(f"Ten times the size: {seconds:.1f} times the time, {peak:.1f} times the memory\n")


def merge(folder: Path, model_folder: str, *flags: str) -> None:
    model = open_model(model_folder)
    adapter = new_adapter(model.spec, Lora(), 0)
    for module in adapter.scales:
        adapter.tensors[f"{module}.{B}"].flat = adapter.tensors[f"{module}.{A}"].ravel() / 10
    write_adapter(folder, Source(model, adapter, AdapterMetadata(quantize=4)))
    measure("Merging and checking", "export", str(folder), "--out", str(folder / "merged"), *flags or ("--to", "hf"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"data": data, "growth": growth, "merge": merge}[sys.argv[1]](Path(scratch), *sys.argv[2:])
