"""Measures `tag` on WNUT 2017's named entities, beside transformers' Trainer with PEFT.

    python -m benchmarks.tagging DATA [--only macft peer memory] [--runs FOLDER] [key=value ...]

Both choose their checkpoint by F1 on the development set, and are scored on the test set. The peer labels each word's
first token, as transformers' guide does, and is scored by seqeval.
"""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import text_jobs
from benchmarks.text_jobs import Stopwatch, Trial
from macft.data.reading.readers import read_file
from macft.json_types import JsonObject
from macft.recipe import Data, Settings

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
METRICS = ("f1", "precision", "recall")

_FILES = {"train": "wnut17train.conll", "valid": "emerging.dev.conll", "test": "emerging.test.annotated"}
_NO_LOSS = -100
_SENTENCES_FOR_MEMORY = 16


def run_trainer(run: Path, wnut17: Path, folder: Path) -> Trial:
    """Trains the recipe of macft's run with Trainer and PEFT."""
    import peft
    import transformers
    from seqeval import metrics

    recipe = text_jobs.stored_recipe(run)
    trainer_class = transformers.Trainer  # transformers imports it only here, which is not to be timed.
    stopwatch = Stopwatch()
    transformers.set_seed(recipe.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
    rows = {split: [row.fields for row in read_file(wnut17 / name, Data(train=""))] for split, name in _FILES.items()}
    labels = sorted({tag for row in rows["train"] for tag in row["tags"]})

    def encode(row: JsonObject) -> JsonObject:
        encoding = tokenizer(row["tokens"], is_split_into_words=True)
        words = encoding.word_ids()
        targets = []
        for previous, word in zip([None, *words], words):
            targets.append(_NO_LOSS if word in (None, previous) else labels.index(row["tags"][word]))
        return {**encoding, "labels": targets}

    def entity_metrics(output: transformers.EvalPrediction) -> dict[str, float]:
        true = []
        predicted = []
        for targets, logits in zip(output.label_ids, output.predictions):
            is_word = targets != _NO_LOSS
            true.append([labels[index] for index in targets[is_word]])
            predicted.append([labels[index] for index in np.argmax(logits[is_word], axis=-1)])
        return {name: getattr(metrics, f"{name}_score")(true, predicted, zero_division=0) for name in METRICS}

    base = transformers.AutoModelForTokenClassification.from_pretrained(recipe.model, num_labels=len(labels))
    arguments = text_jobs.training_arguments(recipe, folder) | {"metric_for_best_model": "f1"}
    trainer = trainer_class(
        peft.get_peft_model(base, text_jobs.lora_config(recipe, "TOKEN_CLS")),
        transformers.TrainingArguments(**arguments),
        data_collator=transformers.DataCollatorForTokenClassification(tokenizer),
        train_dataset=list(map(encode, rows["train"])),
        eval_dataset=list(map(encode, rows["valid"])),
        compute_metrics=entity_metrics,
    )
    trainer.train()
    trainer.save_model(str(folder / "adapter"))
    seconds = stopwatch.seconds
    result = trainer.predict(list(map(encode, rows["test"]))).metrics
    return Trial("Trainer with PEFT", {name: result[f"test_{name}"] for name in METRICS}, seconds=seconds)


def _memory_cases(wnut17: Path, folder: Path) -> dict[str, Settings]:
    """Returns recipes for short sentences, and for one long text in windows. The data is cut short to save time."""
    sentences = (wnut17 / _FILES["valid"]).read_text().split("\n\n")
    short = folder / "sentences.conll"
    short.write_text("\n\n".join(sentences[:_SENTENCES_FOR_MEMORY]))
    long = folder / "document.conll"
    long.write_text("\n".join(sentences[: 3 * _SENTENCES_FOR_MEMORY]))
    shared: Settings = {"data.valid": "none", "machine.dtype": "float32", "machine.memory": "2GiB", "train.steps": 1}
    return {
        "MiniLM, sentences": shared | {"model": ENCODER, "data.train": short},
        "MiniLM, windows of 512": shared | {"model": ENCODER, "data.train": long},
        "SmolLM2-135M, sentences": shared | {"model": DECODER, "data.train": short},
    }


def main() -> None:
    arguments = text_jobs.parse_arguments(__doc__)
    wnut17 = arguments.data / "wnut17"
    with text_jobs.work_folder(arguments.runs) as folder:
        run = folder / "wnut17"
        settings = {"model": ENCODER, "data.train": wnut17, "machine.backend": "torch", "output": run}
        peer = partial(run_trainer, run, wnut17, folder / "trainer")
        test = wnut17 / _FILES["test"]
        text_jobs.compare_with_peer("wnut17", arguments.only, settings | arguments.settings, test, METRICS, peer)
        if "memory" in arguments.only:
            text_jobs.print_memory(_memory_cases(wnut17, folder))


if __name__ == "__main__":
    main()
