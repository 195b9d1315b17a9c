"""Distils one real model into another, and compares the student with one that SFT tuned on the same rows.

python -m benchmarks.distillation DATA_FOLDER [--teacher MODEL] [--student MODEL] [machine.backend=mlx ...]

The distance from the teacher is measured on other rows, by transformers and PEFT alone, over the whole vocabulary.
"""

import argparse
import json
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil

import macft
from benchmarks.markdown import table_header, table_row
from macft.files import readable
from macft.json_types import JsonObject
from macft.recipe import Settings
from macft.recipe_files import parse_overrides

_SECONDS_BETWEEN_SAMPLES = 0.02


class Peaks(NamedTuple):
    """A process's largest resident sizes, in bytes."""

    teacher: int
    """Until the teacher is unloaded. It is 0 in a run that has none."""
    student: int
    """From then on."""


def read_chats(data: Path) -> list[JsonObject]:
    """Returns the Alpaca-style rows as chats, shuffled."""
    rows = json.loads((data / "alpaca_style" / "instruction-data.json").read_text("utf-8"))
    chats = []
    for index in np.random.default_rng(0).permutation(len(rows)):
        row = rows[index]
        prompt = f"{row['instruction']}\n\n{row['input']}".strip()
        chats.append(
            {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": row["output"]}]}
        )
    return chats


def train_and_watch_memory(recipe: Settings) -> Peaks:
    """Trains without a report, while a thread samples the resident size. It needs a process of its own."""
    from macft.inference.teacher.passes import TeacherPasses

    sizes: list[int] = []
    teacher_samples = 0
    close = TeacherPasses.close

    def sample() -> None:
        process = psutil.Process()
        while True:
            sizes.append(process.memory_info().rss)
            time.sleep(_SECONDS_BETWEEN_SAMPLES)

    def close_and_note(passes: TeacherPasses) -> None:
        nonlocal teacher_samples
        close(passes)
        teacher_samples = len(sizes)

    threading.Thread(target=sample, daemon=True).start()
    with patch.object(TeacherPasses, "close", close_and_note), patch("macft.report.page.write_report"):
        macft.train(recipe)
    return Peaks(max(sizes[:teacher_samples], default=0), max(sizes[teacher_samples:]))


def distances(teacher: str, student: str, adapters: dict[str, Path], chats: list[JsonObject]) -> dict[str, np.ndarray]:
    """Returns, for the untuned student and for each adapter, (chats, 4): sums over each answer's tokens.

    They are of the KL divergence from the teacher, of agreement with its top token, of the cross-entropy, and of 1.
    """
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(student)

    def answer_log_probs(model: torch.nn.Module, chat: JsonObject) -> tuple[torch.Tensor, torch.Tensor]:
        messages = chat["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        answer = [*tokenizer.encode(messages[-1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        return logits.log_softmax(-1), torch.tensor(answer)

    def load(name: str) -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    model = load(teacher)
    expected = [answer_log_probs(model, chat)[0] for chat in chats]
    results = {}
    for name, adapter in {"Untuned": None, **adapters}.items():
        model = load(student)
        if adapter:
            model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
        sums = []
        for chat, teacher_log_probs in zip(chats, expected):
            log_probs, answer = answer_log_probs(model, chat)
            divergence = torch.nn.functional.kl_div(log_probs, teacher_log_probs, log_target=True, reduction="sum")
            agreement = (log_probs.argmax(1) == teacher_log_probs.argmax(1)).sum()
            cross_entropy = torch.nn.functional.nll_loss(log_probs, answer, reduction="sum")
            sums.append([float(divergence), float(agreement), float(cross_entropy), len(answer)])
        results[name] = np.array(sums)
    return results


def print_distances(results: dict[str, np.ndarray]) -> None:
    print(table_header("Student", "KL from the teacher", "Same top token", "Cross-entropy of the rows' answers"))
    for name, sums in results.items():
        divergence, agreement, cross_entropy = sums[:, :3].sum(axis=0) / sums[:, 3].sum()
        print(table_row(name, f"{divergence:.3f}", f"{agreement:.1%}", f"{cross_entropy:.3f}"))
    is_nearer = results["Distilled"][:, 0] < results["SFT"][:, 0]
    print(f"\nThe distilled student is nearer the teacher than SFT's on {is_nearer.sum()} of {len(is_nearer)} rows.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="changes to both recipes")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train-rows", type=int, default=320)
    parser.add_argument("--test-rows", type=int, default=64)
    arguments = parser.parse_intermixed_args()
    chats = read_chats(arguments.data)

    recipe = {"model": arguments.student, "data.train": chats[: arguments.train_rows], "data.valid": "none"}
    recipe |= {"train.epochs": 1, **parse_overrides(arguments.overrides)}
    recipes = {"SFT": recipe, "Distilled": recipe | {"task": "distill", "teacher": arguments.teacher}}
    with tempfile.TemporaryDirectory() as scratch:
        peaks = {}
        for name, settings in recipes.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                peaks[name] = process.submit(
                    train_and_watch_memory, settings | {"output": f"{scratch}/{name}"}
                ).result()
        logits_bytes = sum(path.stat().st_size for path in Path(scratch, "Distilled", "teacher-logits").iterdir())
        adapters = {name: Path(scratch, name, "adapter") for name in recipes}
        print_distances(distances(arguments.teacher, arguments.student, adapters, chats[-arguments.test_rows :]))

    print(table_header("Run", "Peak while the teacher runs", "Peak while the student trains", "Teacher's logits"))
    print(table_row("SFT", "", readable(peaks["SFT"].student), ""))
    print(table_row("Distilled", *map(readable, peaks["Distilled"]), f"{logits_bytes / 1e6:.1f} MB"))


if __name__ == "__main__":
    main()
