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

from benchmarks.random_model import TOKENIZER
from benchmarks.whole_run import HELD_OUT, TRAINED
from macft.recipe_files import parse_overrides, source_settings
from macft.report.doctor import diagnose, self_check

_CHATS = Path(__file__).parents[1] / "recipes" / "data" / "captain.jsonl"
_SHARED_SENTENCES, _COPIES_OF_THE_TEXT = 12, 40


def write_data(folder: Path) -> None:
    """The quickstart's chats, in the places and forms of the public sets that the benchmarks read."""
    lines = map(json.loads, _CHATS.read_text(encoding="utf-8").splitlines())
    pairs = [[turn["content"] for turn in row["messages"]] for row in lines]
    for name in ("alpaca_style", "openai_tool_calls", "movie_sentiment"):
        (folder / name).mkdir()
    chosen = list(islice(cycle(pairs), TRAINED + HELD_OUT))
    alpaca = [{"instruction": question, "input": "", "output": answer} for question, answer in chosen]
    (folder / "alpaca_style" / "instruction-data.json").write_text(json.dumps(alpaca))
    system = " ".join(answer for _, answer in pairs[:_SHARED_SENTENCES])
    turns = (zip(("system", "user", "assistant"), (system, *pair)) for pair in chosen)
    chats = (json.dumps({"messages": [{"role": role, "content": text} for role, text in own]}) for own in turns)
    (folder / "openai_tool_calls" / "train.jsonl").write_text("\n".join(chats))
    with (folder / "movie_sentiment" / "train.tsv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(pairs * _COPIES_OF_THE_TEXT)


def metadata(settings: list[str]) -> tuple[str, bool]:
    """The machine and its self-check, and whether it can train."""
    machine = source_settings(parse_overrides(settings))[0]
    found, (device, outcomes) = diagnose(machine), self_check(machine)
    lines = [f"{device.backend} on {device.description}, {device.dtype}, {device.budget / 2**30:.1f} GiB"]
    lines += [found["system"], ", ".join(f"{name} {version}" for name, version in found["versions"].items())]
    lines += ["", "| Check | Result | Gap |", "| --- " * 3 + "|"]
    for own in outcomes:
        gap = "" if own.gap is None else f"{own.gap:.1e}"
        lines.append(f"| {own.name} | {'passed' if own.passed else f'**failed**: {own.cause}'} | {gap} |")
    return "\n".join(lines), not any(own.is_fatal for own in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="machine.key=value")
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--quick", action="store_true", help="short chats alone, with one timed step")
    given = parser.parse_intermixed_args()
    first, is_sound = metadata(given.settings)
    sections = [f"### Machine\n\n{first}"]
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        speed = ["speed", "--out", f"{folder}/speed.json", "--rounds", "1", "--workloads", "short-chats"]
        whole = [*speed, "shared-prompt", "full-rows", "--warmup", "3"]
        runs = {
            "Training": whole,
            "Training at 4 bits": [*whole, "--quantize", "4"],
            "From command to exit": ["whole_run", "--rounds", "2"],
            "Generating": ["generation", "--singles", "8", "--rounds", "1"],
        }
        for title, (name, *words) in ({"Training": [*speed, "--steps", "1"]} if given.quick else runs).items():
            print(f"{title}…", file=sys.stderr)
            command = [sys.executable, "-m", f"benchmarks.{name}", folder, *given.settings, "--model", given.model]
            ended = subprocess.run([*command, *words], capture_output=True, text=True)
            cause = f"\n\n**Failed**: {''.join(ended.stderr.strip().splitlines()[-1:])}" if ended.returncode else ""
            sections.append(f"### {title}\n\n{ended.stdout.strip()}{cause}")
            is_sound = is_sound and not cause
    print("\n\n".join(sections).replace(str(Path.home()), "~"))
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
