"""Learns EmoBank's three ratings with macft, and with transformers' Trainer and PEFT, and scores the test split.

python -m benchmarks.regression DATA_FOLDER [--only macft peer memory] [key=value ...]
"""

import csv
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import text_jobs
from benchmarks.text_jobs import Stopwatch, Trial
from macft.recipe import Settings
from macft.tasks.metrics.regression import REGRESSION_METRICS, mean_metrics

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TARGETS = ["V", "A", "D"]
_SPLITS = ("train", "dev", "test")
_ROWS_FOR_MEMORY = 64


def write_splits(data: Path, folder: Path) -> None:
    """Writes train.csv, dev.csv and test.csv, by the data's own column of splits."""
    rows = _read_rows(data / "emobank" / "emobank.csv")
    for split in _SPLITS:
        with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["text", *_TARGETS], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(row for row in rows if row["split"] == split)


def _read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_trainer(folder: Path) -> Trial:
    """Trains the recipe of macft's run with Trainer. It is given standardized targets, as macft trains on."""
    import datasets
    import peft
    import transformers
    from transformers import Trainer

    recipe = text_jobs.stored_recipe(folder / "run")
    stopwatch = Stopwatch()
    rows = {split: _read_rows(folder / f"{split}.csv") for split in _SPLITS}
    truth = {split: np.array([[float(row[name]) for name in _TARGETS] for row in rows[split]]) for split in _SPLITS}
    mean = truth["train"].mean(axis=0)
    std = truth["train"].std(axis=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)

    def tokenized(split: str) -> datasets.Dataset:
        encodings = tokenizer([row["text"] for row in rows[split]], truncation=True)
        return datasets.Dataset.from_dict({**encodings, "labels": ((truth[split] - mean) / std).tolist()})

    transformers.set_seed(recipe.seed)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        recipe.model, num_labels=len(_TARGETS), problem_type="regression"
    )
    trainer = Trainer(
        peft.get_peft_model(base, text_jobs.lora_config(recipe, "SEQ_CLS", ["pooler", "classifier"])),
        transformers.TrainingArguments(**text_jobs.training_arguments(recipe, folder / "trainer")),
        train_dataset=tokenized("train"),
        eval_dataset=tokenized("dev"),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    seconds = stopwatch.seconds
    predicted = trainer.predict(tokenized("test")).predictions * std + mean
    return Trial("Trainer + PEFT", mean_metrics(truth["test"], predicted), seconds=seconds)


def _memory_cases(settings: Settings, folder: Path) -> dict[str, Settings]:
    rows = _read_rows(folder / "train.csv")[:_ROWS_FOR_MEMORY]
    pairs = [row | {"text_pair": other["text"]} for row, other in zip(rows, reversed(rows))]
    common = {"model": settings["model"], "task": "regress"}
    return {"regress": common | {"data.train": rows}, "regress, on pairs": common | {"data.train": pairs}}


def main() -> None:
    arguments = text_jobs.parse_arguments(__doc__)
    with text_jobs.work_folder(arguments.runs) as folder:
        write_splits(arguments.data, folder)
        settings = {
            "model": _MODEL,
            "task": "regress",
            "data.train": folder / "train.csv",
            "data.valid": folder / "dev.csv",
            "output": folder / "run",
            "machine.backend": "torch",
        } | arguments.settings

        peer = partial(run_trainer, folder)
        text_jobs.compare_with_peer("emobank", arguments.only, settings, folder / "test.csv", REGRESSION_METRICS, peer)
        if "memory" in arguments.only:
            print()
            text_jobs.print_memory(_memory_cases(settings, folder))


if __name__ == "__main__":
    main()
