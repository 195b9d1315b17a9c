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

from benchmarks.alpaca import alpaca_path
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER, write_random_model
from benchmarks.workloads import write_long_text
from macft.json_types import JsonObject
from macft.models.base import open_model
from macft.recipe import Settings

_SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_MEDIUM = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 16}
_NARROW = {"hidden_size": 1024, "num_hidden_layers": 8, "vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}
_FEW_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
# Each model has the folder of the config to start from, and the changes to that config.
MODELS: dict[str, tuple[str, JsonObject]] = {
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
# A case is MODEL/DATA/BITS, and may end in /key=value,key=value. `data_settings` lists the kinds of DATA.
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
_COLUMNS = (
    "Case",
    "Runs on",
    "Planned, MiB",
    "Measured, MiB",
    "Ratio",
    "Above the weights, MiB",
    "Process, MiB",
    "Streamed",
    "Last step, s",
)
_MIB = 1 << 20
_ROTATION_CHARACTERS = 99

# This script plans and trains the recipe in its first argument. It prints the plan, the peaks and the last step's
# metrics. It imports nothing from the benchmarks, which would add to the peak.
_MEASURE = """
import json, resource, sys, macft

recipe = json.loads(sys.argv[1])
runs_to_the_end = len(sys.argv) > 2
plan = macft.plan(recipe)
history = []

def report_and_exit():
    process_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":
        process_peak *= 1024
    peak = max(metrics["peak_memory_bytes"] for metrics in history)
    print(json.dumps({"plan": plan, "measured": peak, "process": process_peak, **history[-1]}))
    sys.exit()

def record(metrics):
    history.append(metrics)
    if metrics["step"] == recipe["train.steps"] and not runs_to_the_end:
        report_and_exit()

macft.train(recipe, callback=record)
report_and_exit()
"""


def model_config(name: str, configs: Path) -> JsonObject:
    """Returns the config of one of `MODELS`. In a multimodal config, the changes are to the text model."""
    config_folder, changes = MODELS[name]
    config = json.loads((configs / config_folder / "config.json").read_text())
    text_config = config.get("text_config", config)
    text_config.update(changes)
    if "layer_types" in text_config:
        text_config["layer_types"] = text_config["layer_types"][: text_config["num_hidden_layers"]]
    return config


def ensure_model(name: str, configs: Path, models: Path, tokenizer: str = TOKENIZER) -> Path:
    """Returns the folder of one of `MODELS`, and first writes the model if it is not there."""
    folder = models / name
    if not (folder / "tokenizer.json").is_file():
        packed = name.startswith("packed-")
        # Another process writes it, since this one's children would inherit its peak.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_random_model, model_config(name, configs), folder, tokenizer, packed).result()
    return folder


def data_settings(kind: str, data: Path, folder: Path, model: Path, steps: int) -> Settings:
    """Returns the recipe's settings for a kind of data, and writes that data into `folder` if it must be made.

    The kinds are `chats`, `tools`, `pairs`, and ROWSxTOKENS of plain text, with `c` after it to classify.
    """
    if kind == "chats":
        return {"data.train": str(alpaca_path(data))}
    if kind == "pairs":
        return {"data.train": str(data / "dpo_pairs"), "data.max_length": 256, "train.batch_size": 2}
    if kind == "tools":
        return {"data.train": str(data / "openai_tool_calls"), "data.chat_template": "plain-tools"}
    batch_size, length = map(int, kind.removesuffix("c").split("x"))
    rows = batch_size * steps
    path = write_long_text(data, folder, str(model), rows, length)
    if kind.endswith("c"):
        _rewrite_with_labels(path, max(2, rows))
    return {"data.train": str(path), "data.max_length": length, "train.batch_size": batch_size}


def _rewrite_with_labels(path: Path, rows: int) -> None:
    """Turns a file of one long text into rows with two labels. Each row starts elsewhere, so none shares a prefix."""
    text = json.loads(path.read_text())["text"]
    lines = []
    for index in range(rows):
        start = index * _ROTATION_CHARACTERS
        rotated = text[start:] + text[:start]
        lines.append(json.dumps({"text": rotated * 2, "label": index % 2}) + "\n")
    path.write_text("".join(lines))


def case_recipe(case: str, arguments: argparse.Namespace, overrides: list[str], folder: Path) -> Settings:
    """Returns a case's recipe. The case's own overrides come after those of the command line."""
    model_name, data_kind, bits, *override_lists = case.split("/")
    model = arguments.models / model_name
    recipe = {
        "model": str(model),
        "quantize": bits,
        "output": str(folder / "run"),
        "data.valid": "none",
        "train.steps": arguments.steps,
        **data_settings(data_kind, arguments.data, folder, model, arguments.steps),
    }
    case_overrides = [override for override in ",".join(override_lists).split(",") if override]
    for override in overrides + case_overrides:
        key, value = override.split("=")
        recipe[key] = value
    return recipe


def measure(case: str, arguments: argparse.Namespace, overrides: list[str]) -> str:
    """Trains a case in a fresh process, and returns its row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = case_recipe(case, arguments, overrides, Path(folder))
        command = [sys.executable, "-c", _MEASURE, json.dumps(recipe)]
        if arguments.to_the_end:
            command.append("to the end")
        process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        cause = process.stderr.strip().splitlines()[-1]
        return table_row(case, f"failed: {cause}")

    result = json.loads(process.stdout)
    plan = result["plan"]
    measured_bytes = result["measured"]
    ratio = f"{plan['peak_bytes'] / measured_bytes:.2f}"
    if "Short of memory" in process.stderr:
        ratio += "; the guard stepped in"
    cells = [
        case,
        f"{plan['backend']} {plan['device']} {plan['dtype']}",
        plan["peak_bytes"] // _MIB,
        measured_bytes // _MIB,
        ratio,
        (measured_bytes - plan["memory"]["weights"]) // _MIB,
        result["process"] // _MIB,
        plan["machine"]["stream"],
        f"{result['seconds']:.1f}",
    ]
    if arguments.verbose:
        cells.append({part: size // _MIB for part, size in plan["memory"].items()})
        cells.append(plan["machine"])
        cells.append(f"loss {result['loss']:.3f}")
        cells.append(f"planned {plan['seconds']:.0f} s in all")
    return table_row(*cells)


def _model_name(case: str) -> str:
    return case.partition("/")[0]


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
    arguments = parser.parse_intermixed_args()
    cases = [word for word in arguments.words if _model_name(word) in MODELS]
    overrides = [word for word in arguments.words if word not in cases]
    if not cases:
        cases = DEFAULT_CASES

    for name in {_model_name(case) for case in cases}:
        folder = ensure_model(name, arguments.configs, arguments.models, arguments.tokenizer)
        # The tokenizer is loaded before the threads start, since transformers' lazy imports are not thread-safe.
        open_model(str(folder)).tokenizer  # noqa: B018

    print(table_header(*_COLUMNS))
    with ThreadPoolExecutor(arguments.at_once) as pool:
        for row in pool.map(lambda case: measure(case, arguments, overrides), cases):
            print(row, flush=True)


if __name__ == "__main__":
    main()
