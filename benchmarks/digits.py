"""Tunes SmolVLM to read scikit-learn's handwritten digits, and asks its exports the same in PEFT and in llama.cpp.

python -m benchmarks.digits [--only PART ...] [--runs FOLDER] [key=value ...]

The control is the same run with the training pictures shuffled among the rows. The parts `peft` and `gguf` use the run
that `tuned` has left.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import macft
from benchmarks.image_speed import MODEL, ONE_TILE
from benchmarks.llama_cpp import llama_cpp_image_answer
from benchmarks.markdown import table_header, table_row
from benchmarks.text_jobs import work_folder
from macft.recipe import Settings

_QUESTION = "Which digit is this?"
_TRAINING_DIGITS = 400
_HELD_OUT_DIGITS = 60
_MARGIN = 2
_SIDE = 192
_DARKEST = 16  # scikit-learn's pixels count the ink in 4 by 4 cells.
_MAX_TOKENS = 4
_PARTS = ("tuned", "shuffled", "peft", "gguf")


def write_data(folder: Path) -> list[tuple[Path, str]]:
    """Writes the pictures with train.csv, shuffled.csv and test.csv. Returns each held-out picture and its digit."""
    digits = load_digits()
    generator = np.random.default_rng(0)
    chosen = generator.permutation(len(digits.images))[: _TRAINING_DIGITS + _HELD_OUT_DIGITS]
    paths = [folder / f"{index}.png" for index in chosen]
    answers = [str(digit) for digit in digits.target[chosen]]
    for path, ink in zip(paths, digits.images[chosen]):
        pixels = np.pad(255 - ink * 255 / _DARKEST, _MARGIN, constant_values=255).astype(np.uint8)
        Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(path)

    rows = list(zip(paths, answers))
    shuffled_paths = [paths[index] for index in generator.permutation(_TRAINING_DIGITS)]
    _write_rows(folder / "train.csv", rows[:_TRAINING_DIGITS])
    _write_rows(folder / "shuffled.csv", list(zip(shuffled_paths, answers)))
    _write_rows(folder / "test.csv", rows[_TRAINING_DIGITS:])
    return rows[_TRAINING_DIGITS:]


def _write_rows(path: Path, rows: list[tuple[Path, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "prompt", "completion"])
        writer.writerows([picture.name, _QUESTION, answer] for picture, answer in rows)


def train(rows_file: Path, run: Path, changes: Settings) -> float:
    """Trains for one epoch, and returns the CPU seconds that it took. The held-out digits play no part in it."""
    settings = {
        "model": MODEL,
        "task": "sft",
        "output": run,
        "data": {"train": rows_file, "valid": "none", "image_size": ONE_TILE},
        "train": {"epochs": 1, "batch_size": 8, "learning_rate": 5e-4},
    }
    started = time.process_time()
    macft.train(settings, overrides=changes)
    return time.process_time() - started


def macft_answers(source: Path | str, pictures: list[Path], changes: Settings) -> list[str]:
    machine = {key.removeprefix("machine."): value for key, value in changes.items() if key.startswith("machine.")}
    with macft.load(source, machine=machine, data={"image_size": ONE_TILE}) as model:
        answers = model.generate_all([_QUESTION] * len(pictures), images=pictures, max_tokens=_MAX_TOKENS)
    return [answer.strip() for answer in answers]


def peft_answers(adapter: Path, pictures: list[Path]) -> list[str]:
    """Answers with stock transformers and PEFT, and with the processor that the export has."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(adapter)
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32), adapter)
    answers = []
    for picture in pictures:
        content = [{"type": "image", "path": str(picture)}, {"type": "text", "text": _QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        token_ids = model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)[0]
        answers.append(processor.decode(token_ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
    return answers


def print_row(name: str, answers: list[str], digits: list[str], remark: str = "") -> None:
    """An answer is right if it is the digit, with or without a full stop."""
    right = sum(answer.removesuffix(".") == digit for answer, digit in zip(answers, digits))
    print(table_row(name, len(answers), f"{right / len(answers):.2f}", remark), flush=True)


def _agreement(answers: list[str], expected: list[str]) -> str:
    return f"{sum(answer == other for answer, other in zip(answers, expected))} answers are macft's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("changes", nargs="*", help="changes to the recipe, as key=value")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--compared", type=int, default=10, help="the digits that PEFT and llama.cpp are asked about")
    parser.add_argument("--runs", type=Path, help="where to keep the data and the runs; by default they are deleted")
    arguments = parser.parse_intermixed_args()
    changes = dict(change.split("=", 1) for change in arguments.changes)

    print(table_header("Model", "Held-out digits", "Accuracy", "Remark"))
    with work_folder(arguments.runs) as folder:
        held_out = write_data(folder)
        pictures = [picture for picture, _ in held_out]
        digits = [digit for _, digit in held_out]
        run = folder / "tuned"
        if "tuned" in arguments.only:
            seconds = train(folder / "train.csv", run, changes)
            print_row("Tuned", macft_answers(run, pictures, changes), digits, f"trained in {seconds:.0f} CPU s")
            print_row("Untuned", macft_answers(MODEL, pictures, changes), digits)
        if "shuffled" in arguments.only:
            seconds = train(folder / "shuffled.csv", folder / "control", changes)
            answers = macft_answers(folder / "control", pictures, changes)
            print_row("Tuned on shuffled pictures", answers, digits, f"trained in {seconds:.0f} CPU s")

        compared = pictures[: arguments.compared]
        expected = macft_answers(run, compared, changes) if {"peft", "gguf"} & set(arguments.only) else []
        if "peft" in arguments.only:
            macft.export(run, to="peft", out=folder / "peft", overwrite=True)
            answers = peft_answers(folder / "peft", compared)
            print_row("Its adapter in PEFT", answers, digits, _agreement(answers, expected))
        if "gguf" in arguments.only:
            macft.export(run, to="gguf", out=folder / "gguf", overwrite=True)
            model_file = folder / "gguf" / "model.gguf"
            answers = [llama_cpp_image_answer(model_file, picture, _QUESTION, _MAX_TOKENS) for picture in compared]
            print_row("Its GGUF export in llama.cpp", answers, digits, _agreement(answers, expected))


if __name__ == "__main__":
    main()
