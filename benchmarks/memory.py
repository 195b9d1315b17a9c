"""Sets the planned peak beside the measured one, each case in a fresh process, on models with random weights.

python -m benchmarks.memory DATA_FOLDER CONFIGS_FOLDER [CASE ...] [machine.backend=mlx ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.random_model import TOKENIZER, write_random_model
from benchmarks.workloads import write_long_text
from macft.models.base import open_model

_SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_MEDIUM = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 16}
_NARROW = {"hidden_size": 1024, "num_hidden_layers": 8, "vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}
_FEW_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
# The config to start from, and the changes to it.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "135m": ("Llama-2-7B", _SMALL | {"num_hidden_layers": 30, "vocab_size": 49152, "tie_word_embeddings": True}),
    "170m": ("Llama-2-7B", _MEDIUM | {"num_hidden_layers": 8}),
    "mistral-2-layers": ("Mistral-7B-v0.1", {"num_hidden_layers": 2}),
    "qwen-2-layers": ("Qwen2.5-7B", {"num_hidden_layers": 2}),
    "phi-4-layers": ("Phi-2", {"num_hidden_layers": 4}),
    "xlm-roberta": ("xlm-roberta-base", {}),
    "llama-2-7b": ("Llama-2-7B", {}),
    # The shortest stacks that have every kind of layer.
    "qwen3.5-27b": ("Qwen3.5-27B", {"num_hidden_layers": 4}),
    "qwen3.5-35b-a3b": ("Qwen3.5-35B-A3B", {"num_hidden_layers": 4}),
    "gemma-4-26b-a4b": ("gemma-4-26B-A4B", {"num_hidden_layers": 6}),
    "gpt-oss-20b": ("gpt-oss-20b", {"num_hidden_layers": 2}),
    # Two designs at a size that mlx-lm trains on a CPU.
    "small-qwen3.5": ("Qwen3.5-27B", _NARROW | {"intermediate_size": 3584, "linear_num_value_heads": 16} | _FEW_HEADS),
    "small-qwen3-moe": ("Qwen3-30B-A3B", _NARROW | {"num_experts": 32}),
    # Written at 4 bits.
    "packed-llama-3.1-8b": ("Llama-3.1-8B", {}),
    "packed-llama-3.1-8b-8-layers": ("Llama-3.1-8B", {"num_hidden_layers": 8}),
    "packed-llama-3.1-70b": ("Llama-3.1-70B", {}),
    "packed-qwen3.5-35b-a3b": ("Qwen3.5-35B-A3B", {}),
}
# MODEL/DATA/BITS. DATA is `chats`, `tools`, `pairs` or ROWSxTOKENS of plain text, with `c` after it to classify.
DEFAULT_CASES = [
    "135m/chats/none",
    "135m/4x512/none/machine.recompute=true,machine.micro_batch_tokens=2048",
    "170m/1x1024/4",
    "170m/tools/8",
    "170m/2x256c/none",
    "xlm-roberta/4x256c/none",
    "mistral-2-layers/1x256/4",
    "phi-4-layers/2x128c/8",
]
_MEASURE = """
import json, resource, sys, macft
recipe, lines = json.loads(sys.argv[1]), []
plan = macft.plan(recipe)
def report():
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = max(line["peak_memory_bytes"] for line in lines)
    print(json.dumps({"plan": plan, "measured": peak, "process": process, **lines[-1]}))
    sys.exit()
def record(line):
    lines.append(line)
    if line["step"] == recipe["train.steps"] and len(sys.argv) < 3:
        report()
macft.train(recipe, callback=record)
report()
"""


def config_of(name: str, configs: Path) -> dict[str, Any]:
    config = json.loads((configs / MODELS[name][0] / "config.json").read_text())
    text = config.get("text_config", config)
    text |= MODELS[name][1]
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
    return config


def ensure_model(name: str, configs: Path, models: Path, tokenizer: str = TOKENIZER) -> Path:
    if not (models / name / "tokenizer.json").is_file():  # In another process, whose peak no child then inherits.
        with ProcessPoolExecutor(1) as pool:
            packed = name.startswith("packed-")
            pool.submit(write_random_model, config_of(name, configs), models / name, tokenizer, packed).result()
    return models / name


def data_settings(kind: str, data: Path, folder: Path, model: Path, steps: int) -> dict[str, Any]:
    if kind == "chats":
        return {"data.train": str(data / "alpaca_style" / "instruction-data.json")}
    if kind == "pairs":
        return {"data.train": str(data / "dpo_pairs"), "data.max_length": 256, "train.batch_size": 2}
    if kind == "tools":
        return {"data.train": str(data / "openai_tool_calls"), "data.chat_template": "plain-tools"}
    rows, length = map(int, kind.removesuffix("c").split("x"))
    path = write_long_text(data, folder, str(model), rows * steps, length)
    if kind.endswith("c"):
        text = json.loads(path.read_text())["text"]
        texts = [text[start:] + text[:start] for start in range(0, 99 * max(2, rows * steps), 99)]
        path.write_text(
            "".join(json.dumps({"text": text * 2, "label": index % 2}) + "\n" for index, text in enumerate(texts))
        )
    return {"data.train": str(path), "data.max_length": length, "train.batch_size": rows}


def measure(case: str, given: argparse.Namespace, changes: list[str]) -> str:
    name, kind, bits, *own = case.split("/")
    with tempfile.TemporaryDirectory() as folder:
        model = given.models / name
        recipe = {
            "model": str(model),
            "quantize": bits,
            "output": f"{folder}/run",
            "data.valid": "none",
            "train.steps": given.steps,
        }
        recipe |= data_settings(kind, given.data, Path(folder), model, given.steps)
        recipe |= dict(change.split("=") for change in [*changes, *filter(None, ",".join(own).split(","))])
        command = [sys.executable, "-c", _MEASURE, json.dumps(recipe), *["to the end"] * given.to_the_end]
        ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        return f"| {case} | failed: {ended.stderr.strip().splitlines()[-1]} |"
    found = json.loads(ended.stdout)
    plan, measured = found["plan"], found["measured"]
    guard = "; the guard stepped in" if "Short of memory" in ended.stderr else ""
    cells = [case, f"{plan['backend']} {plan['device']} {plan['dtype']}", plan["peak_bytes"] >> 20, measured >> 20]
    cells += [
        f"{plan['peak_bytes'] / measured:.2f}{guard}",
        (measured - plan["memory"]["weights"]) >> 20,
        found["process"] >> 20,
        plan["machine"]["stream"],
        f"{found['seconds']:.1f}",
    ]
    if given.verbose:
        cells += [{part: size >> 20 for part, size in plan["memory"].items()}, plan["machine"]]
        cells += [f"loss {found['loss']:.3f}", f"planned {plan['seconds']:.0f} s in all"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("configs", type=Path)
    parser.add_argument("words", nargs="*", help="cases such as llama-2-7b/1x2048/4, and changes to their recipes")
    parser.add_argument("--models", type=Path, default=Path("runs/random-models"), help="where the models are kept")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--at-once", type=int, default=1)
    parser.add_argument("--to-the-end", action="store_true", help="the process's peak then includes saving")
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_intermixed_args()
    cases = [word for word in given.words if word.partition("/")[0] in MODELS]
    changes = [word for word in given.words if word not in cases]
    for name in {case.partition("/")[0] for case in cases or DEFAULT_CASES}:
        ensure_model(name, given.configs, given.models, given.tokenizer)
        open_model(str(given.models / name)).tokenizer  # noqa: B018 (transformers' lazy imports are not thread-safe)
    print(
        "| Case | Runs on | Planned, MiB | Measured, MiB | Ratio | Above the weights, MiB | Process, MiB | Streamed "
        "| Last step, s |\n" + "| --- " * 9 + "|"
    )
    with ThreadPoolExecutor(given.at_once) as pool:
        for line in pool.map(lambda case: measure(case, given, changes), cases or DEFAULT_CASES):
            print(line, flush=True)


if __name__ == "__main__":
    main()
