"""Runs the self-check, times macft beside its peer, and prints a block to paste into an issue. It needs no data.

python -m benchmarks.this_machine [machine.backend=mlx ...]
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.alpaca import alpaca_path
from benchmarks.markdown import table_header, table_row
from benchmarks.random_model import TOKENIZER
from benchmarks.whole_run import TRAIN_ROWS, VALID_ROWS
from macft.backends.choice import choose_device
from macft.recipe_files import parse_overrides, source_settings
from macft.report.doctor import diagnose, self_check

_QUICKSTART_CHATS = Path(__file__).parents[1] / "recipes" / "data" / "captain.jsonl"
_ANSWERS_IN_SYSTEM_PROMPT = 12
_COPIES_OF_THE_TEXT = 150  # Enough to fill the rows of the full-rows workload.
# On CUDA, every trainer compiles kernels or records graphs for the shapes that it meets, and a step is brief.
_CUDA_STEPS = ["--warmup", "20", "--steps", "20"]


class Section(NamedTuple):
    """One part of the printed block."""

    title: str
    text: str
    passed: bool


def write_data(folder: Path) -> None:
    """Writes the quickstart's chats in the places and forms of the public data sets that the benchmarks read."""
    pairs = []
    for line in _QUICKSTART_CHATS.read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        pairs.append([message["content"] for message in messages])
    repeated_pairs = list(islice(cycle(pairs), TRAIN_ROWS + VALID_ROWS))
    for name in ("alpaca_style", "openai_tool_calls", "movie_sentiment"):
        (folder / name).mkdir()

    alpaca_rows = [{"instruction": question, "input": "", "output": answer} for question, answer in repeated_pairs]
    alpaca_path(folder).write_text(json.dumps(alpaca_rows))

    system_prompt = " ".join(answer for _, answer in pairs[:_ANSWERS_IN_SYSTEM_PROMPT])
    chats = []
    for question, answer in repeated_pairs:
        messages = [
            {"role": "system", "content": system_prompt},
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
        chats.append(json.dumps({"messages": messages}))
    (folder / "openai_tool_calls" / "train.jsonl").write_text("\n".join(chats))

    with (folder / "movie_sentiment" / "train.tsv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(pairs * _COPIES_OF_THE_TEXT)


def check_machine(settings: list[str]) -> Section:
    """Describes the machine and runs its self-check. The section has passed if the machine can train."""
    machine, _ = source_settings(parse_overrides(settings))
    diagnosis = diagnose(machine)
    device, checks = self_check(machine)
    lines = [
        f"{device.backend} on {device.description}, {device.dtype}, {device.budget / 2**30:.1f} GiB",
        diagnosis["system"],
        ", ".join(f"{name} {version}" for name, version in diagnosis["versions"].items()),
        "",
        table_header("Check", "Result", "Gap"),
    ]
    for check in checks:
        outcome = "passed" if check.passed else f"**failed**: {check.cause}"
        gap = "" if check.gap is None else f"{check.gap:.1e}"
        lines.append(table_row(check.name, outcome, gap))
    can_train = not any(check.is_fatal for check in checks)
    return Section("Machine", "\n".join(lines), passed=can_train)


def benchmarks_to_run(folder: str, quick: bool, on_cuda: bool) -> dict[str, list[str]]:
    """Returns, for each section's title, the benchmark's name and its flags."""
    short_chats = ["speed", "--out", f"{folder}/speed.json", "--rounds", "1", "--workloads", "short-chats"]
    if quick:
        return {"Training": [*short_chats, "--steps", "1"]}
    steps = _CUDA_STEPS if on_cuda else ["--warmup", "3"]
    three_workloads = [*short_chats, "shared-prompt", "full-rows", *steps]
    training = {"Training": three_workloads, "Training at 4 bits": [*three_workloads, "--quantize", "4"]}
    if on_cuda:  # These runs are too short for macft to choose to compile.
        training["Training, compiled as a long run is"] = [*three_workloads, "machine.compile=true"]
    return {
        **training,
        "From command to exit": ["whole_run", "--rounds", "2"],
        "Generating": ["generation", "--singles", "8", "--rounds", "1"],
    }


def run_benchmark(title: str, name: str, arguments: list[str]) -> Section:
    """Runs a benchmark in a fresh process. The section holds what it printed, and the last line of any error."""
    print(f"{title}…", file=sys.stderr)
    process = subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], capture_output=True, text=True)
    text = process.stdout.strip()
    if process.returncode:
        error_lines = process.stderr.strip().splitlines() or [""]
        text += f"\n\n**Failed**: {error_lines[-1]}"
    return Section(title, text, passed=process.returncode == 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--quick", action="store_true", help="short chats alone, with one timed step")
    arguments = parser.parse_intermixed_args()

    sections = [check_machine(arguments.settings)]
    machine, _ = source_settings(parse_overrides(arguments.settings))
    on_cuda = choose_device(machine).kind == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        common_arguments = [folder, *arguments.settings, "--model", arguments.model]
        for title, (name, *flags) in benchmarks_to_run(folder, arguments.quick, on_cuda).items():
            sections.append(run_benchmark(title, name, common_arguments + flags))

    block = "\n\n".join(f"### {section.title}\n\n{section.text}" for section in sections)
    print(block.replace(str(Path.home()), "~"))  # The user's name stays out of a public issue.
    if not all(section.passed for section in sections):
        sys.exit(1)


if __name__ == "__main__":
    main()
