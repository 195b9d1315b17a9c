"""One epoch of 128 chats from command to exit, with macft's command and its peer's, in turns.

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
from pathlib import Path
from typing import Any

import yaml

import macft
from benchmarks.peers import on_mkl
from benchmarks.random_model import TOKENIZER
from macft.backends.choice import choose_device
from macft.backends.devices import Device
from macft.recipe_files import parse_overrides, source_settings

TRAINED, HELD_OUT, _BATCH, _RANK, _RATE = 128, 16, 8, 16, 2e-4
_STEPS = TRAINED // _BATCH
_PROJECT = Path(__file__).resolve().parents[1]
Command = tuple[list[str], dict[str, Any]]
"""The words before the name of a YAML file, and what it holds."""


def write_chats(data: Path, folder: Path) -> None:
    """As `messages` for macft and mlx-lm. TRL trains on the answers alone only if they are apart."""
    rows = json.loads((data / "alpaca_style" / "instruction-data.json").read_text())
    for name, own in (("train", rows[:TRAINED]), ("valid", rows[TRAINED : TRAINED + HELD_OUT])):
        asked = ["\n\n".join(filter(None, (row["instruction"], row["input"]))) for row in own]
        chats = [
            [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]
            for question, row in zip(asked, own)
        ]
        forms = {
            "chats": [{"messages": chat} for chat in chats],
            "apart": [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats],
        }
        for form, lines in forms.items():
            (folder / form).mkdir(exist_ok=True)
            (folder / form / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def with_macft(device: Device) -> Command:
    return ["macft", "train", "--overwrite"], {
        "model": "model",
        "output": "macft-run",
        "quantize": "none",
        "data": {"train": "chats/train.jsonl", "valid": "chats/valid.jsonl"},
        "lora": {"rank": _RANK, "alpha": 2 * _RANK},
        "train": {"epochs": 1, "batch_size": _BATCH, "learning_rate": _RATE},
        "machine": {"backend": device.backend, "device": device.name, "dtype": device.dtype},
    }


def with_macft_on_mkl(device: Device) -> Command:
    words, settings = with_macft(device)
    return [on_mkl.__name__, *words], settings | {"output": "macft-on-mkl-run"}


def with_mlx_lm(_: Device) -> Command:
    settings = {"model": "model", "train": True, "data": "chats", "mask_prompt": True, "num_layers": -1}
    settings |= {"iters": _STEPS, "batch_size": _BATCH, "learning_rate": _RATE, "optimizer": "adamw"}
    lora = {"rank": _RANK, "scale": 2.0, "dropout": 0.0}
    return ["mlx_lm", "lora", "--config"], settings | {"lora_parameters": lora}


def with_trl(device: Device) -> Command:
    settings = {"model_name_or_path": "model", "dtype": device.dtype, "output_dir": "trl-run", "report_to": "none"}
    settings |= {"dataset_name": "apart", "dataset_test_split": "validation", "use_cpu": device.kind == "cpu"}
    settings |= {"use_peft": True, "lora_r": _RANK, "lora_alpha": 2 * _RANK, "lora_dropout": 0.0}
    settings |= {"lora_target_modules": "all-linear", "gradient_checkpointing": False, "save_strategy": "no"}
    settings |= {"num_train_epochs": 1, "per_device_train_batch_size": _BATCH, "learning_rate": _RATE}
    settings |= {"eval_strategy": "epoch", "eval_on_start": True, "bf16": device.dtype == "bfloat16"}
    return ["trl.scripts.sft", "--config"], settings


def seconds_to_exit(command: Command, folder: Path) -> float:
    (folder / "settings.yaml").write_text(yaml.safe_dump(command[1]))
    started = time.perf_counter()
    words, variables = [sys.executable, "-m", *command[0], "settings.yaml"], {"PYTHONPATH": str(_PROJECT)}
    ended = subprocess.run(words, cwd=folder, env=os.environ | variables, capture_output=True)
    if ended.returncode:
        sys.exit(f"{command[0][0]} failed:\n{ended.stderr.decode()[-3000:]}")
    return time.perf_counter() - started


def compare(data: Path, model: str, device: Device, rounds: int) -> str:
    peer = with_mlx_lm if device.backend == "mlx" else with_trl
    contenders = [with_macft, *[with_macft_on_mkl] * on_mkl.differs_from_peers(device), peer]
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(data, folder := Path(scratch))
        # mlx-lm's command computes in the type that it finds.
        macft.export(model, to="hf", out=folder / "model", dtype=device.dtype)
        turns = [[seconds_to_exit(own(device), folder) for own in contenders] for _ in range(rounds)]
        records = map(json.loads, (folder / "macft-run" / "metrics.jsonl").read_text().splitlines())
        in_steps = sum(record.get("seconds", 0) for record in records)
    lines = ["| Command | Seconds to exit | Range | macft's lead |", "| --- " * 4 + "|"]
    medians = list(map(statistics.median, zip(*turns)))
    for contender, own, median in zip(contenders, zip(*turns), medians):
        cells = [contender.__name__.removeprefix("with_"), f"{median:.1f}", f"{min(own):.1f} to {max(own):.1f}"]
        lines.append(f"| {' | '.join(cells)} | {median / medians[0]:.2f} |")
    return "\n".join([*lines, "", f"In macft's last run, the steps took {in_steps:.1f} of {turns[-1][0]:.1f} seconds."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_intermixed_args()
    device = choose_device(source_settings(parse_overrides(given.settings))[0])
    print(compare(given.data, given.model, device, given.rounds))


if __name__ == "__main__":
    main()
