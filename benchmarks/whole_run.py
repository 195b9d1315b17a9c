"""Times one epoch of 128 chats from command to exit, with macft's command and its peer's in turns.

python -m benchmarks.whole_run DATA_FOLDER [machine.backend=mlx ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

import macft
from benchmarks.alpaca import alpaca_prompt, read_alpaca
from benchmarks.markdown import table_header, table_row
from benchmarks.peers import on_mkl
from benchmarks.random_model import TOKENIZER
from macft.backends.choice import choose_device
from macft.backends.devices import Device
from macft.recipe_files import parse_overrides, source_settings
from macft.runs.metrics_log import read_metrics

TRAIN_ROWS = 128
VALID_ROWS = 16
_BATCH_SIZE = 8
_LORA_RANK = 16
_LEARNING_RATE = 2e-4
_PROJECT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Command:
    """A trainer's command, which reads its settings from a YAML file."""

    module: str
    arguments: list[str]
    """Those that come before the YAML file's name."""
    settings: dict[str, object]


def write_chats(data: Path, folder: Path) -> None:
    """Writes the chats as `messages` in chats/, for macft and mlx-lm, and as prompts and completions in apart/.

    TRL needs the second form in order to train on the completions alone.
    """
    rows = read_alpaca(data)
    splits = {"train": rows[:TRAIN_ROWS], "valid": rows[TRAIN_ROWS : TRAIN_ROWS + VALID_ROWS]}
    for split, split_rows in splits.items():
        chats = []
        prompts_and_completions = []
        for row in split_rows:
            user = {"role": "user", "content": alpaca_prompt(row)}
            assistant = {"role": "assistant", "content": row["output"]}
            chats.append({"messages": [user, assistant]})
            prompts_and_completions.append({"prompt": [user], "completion": [assistant]})
        _write_jsonl(folder / "chats" / f"{split}.jsonl", chats)
        _write_jsonl(folder / "apart" / f"{split}.jsonl", prompts_and_completions)


def _write_jsonl(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def macft_command(device: Device, output: str = "macft-run") -> Command:
    settings: dict[str, object] = {
        "model": "model",
        "output": output,
        "quantize": "none",
        "data": {"train": "chats/train.jsonl", "valid": "chats/valid.jsonl"},
        "lora": {"rank": _LORA_RANK, "alpha": 2 * _LORA_RANK},
        "train": {"epochs": 1, "batch_size": _BATCH_SIZE, "learning_rate": _LEARNING_RATE},
        "machine": {"backend": device.backend, "device": device.name, "dtype": device.dtype},
    }
    return Command("macft", ["train", "--overwrite"], settings)


def macft_on_mkl_command(device: Device) -> Command:
    command = macft_command(device, output="macft-on-mkl-run")
    return Command(on_mkl.__name__, [command.module, *command.arguments], command.settings)


def mlx_lm_command() -> Command:
    settings = {
        "model": "model",
        "train": True,
        "data": "chats",
        "mask_prompt": True,
        "num_layers": -1,
        "iters": TRAIN_ROWS // _BATCH_SIZE,
        "batch_size": _BATCH_SIZE,
        "learning_rate": _LEARNING_RATE,
        "optimizer": "adamw",
        "lora_parameters": {"rank": _LORA_RANK, "scale": 2.0, "dropout": 0.0},
    }
    return Command("mlx_lm", ["lora", "--config"], settings)


def trl_command(device: Device) -> Command:
    settings = {
        "model_name_or_path": "model",
        "dtype": device.dtype,
        "output_dir": "trl-run",
        "report_to": "none",
        "dataset_name": "apart",
        "dataset_test_split": "validation",
        "use_cpu": device.kind == "cpu",
        "use_peft": True,
        "lora_r": _LORA_RANK,
        "lora_alpha": 2 * _LORA_RANK,
        "lora_dropout": 0.0,
        "lora_target_modules": "all-linear",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "num_train_epochs": 1,
        "per_device_train_batch_size": _BATCH_SIZE,
        "learning_rate": _LEARNING_RATE,
        "eval_strategy": "epoch",
        "eval_on_start": True,
        "bf16": device.dtype == "bfloat16",
    }
    return Command("trl.scripts.sft", ["--config"], settings)


def commands_for(device: Device, with_peer: bool) -> dict[str, Command]:
    """Returns the commands to compare on a device, by their names in the table."""
    commands = {"macft": macft_command(device)}
    if on_mkl.differs_from_peers(device):
        commands["macft_on_mkl"] = macft_on_mkl_command(device)
    if with_peer and device.backend == "mlx":
        commands["mlx_lm"] = mlx_lm_command()
    elif with_peer:
        commands["trl"] = trl_command(device)
    return commands


def seconds_to_exit(command: Command, folder: Path) -> float:
    (folder / "settings.yaml").write_text(yaml.safe_dump(command.settings))
    arguments = [sys.executable, "-m", command.module, *command.arguments, "settings.yaml"]
    environment = os.environ | {"PYTHONPATH": str(_PROJECT)}
    started = time.perf_counter()
    process = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True)
    if process.returncode:
        sys.exit(f"{command.module} failed:\n{process.stderr.decode()[-3000:]}")
    return time.perf_counter() - started


def compare(data: Path, model: str, device: Device, rounds: int, with_peer: bool) -> str:
    """Runs each command once in every round, and returns the table."""
    commands = commands_for(device, with_peer)
    timings: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_chats(data, folder)
        # mlx-lm's command computes in the dtype that the weights are stored in.
        macft.export(model, to="hf", out=folder / "model", dtype=device.dtype)
        for _ in range(rounds):
            for name, command in commands.items():
                timings[name].append(seconds_to_exit(command, folder))
        logged = read_metrics(folder / "macft-run")

    lines = [table_header("Command", "Seconds to exit", "Range", "macft's lead")]
    macft_median = statistics.median(timings["macft"])
    for name, seconds in timings.items():
        median = statistics.median(seconds)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        lines.append(table_row(name, f"{median:.1f}", spread, f"{median / macft_median:.2f}"))
    lines.append("")
    step_seconds = sum(metrics.get("seconds", 0) for metrics in logged)
    validation_seconds = sum(metrics.get("valid_seconds", 0) for metrics in logged)
    lines.append(
        f"Of the {timings['macft'][-1]:.1f} seconds of macft's last run, the steps took {step_seconds:.1f} "
        f"and validation {validation_seconds:.1f}."
    )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="time only macft")
    arguments = parser.parse_intermixed_args()
    machine, _ = source_settings(parse_overrides(arguments.settings))
    device = choose_device(machine)
    print(compare(arguments.data, arguments.model, device, arguments.rounds, with_peer=not arguments.no_peer))


if __name__ == "__main__":
    main()
