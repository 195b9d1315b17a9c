"""An embedding model on `xquad`, with Spanish questions and English passages, beside sentence-transformers with PEFT.

    python -m benchmarks.embedding DATA_FOLDER [--only macft peer memory] [--runs FOLDER] [key=value ...]

Every fourth article is held out as the test. The peer trains on the rows that macft trained on, and validates on those
that macft held out. Its batches have no passage twice, which is how it avoids false negatives.
"""

import json
from functools import partial
from pathlib import Path

import macft
from benchmarks import xquad
from benchmarks.text_jobs import (
    Stopwatch,
    Trial,
    compare_with_peer,
    lora_config,
    parse_arguments,
    print_memory,
    stored_recipe,
    training_arguments,
    work_folder,
)
from macft.adapters.run_results import HELD_OUT_ROWS
from macft.json_types import JsonObject
from macft.tasks.datasets.stored_rows import load_rows
from macft.tasks.metrics.retrieval import RANKING_METRICS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def run_peer(run: Path, rows: list[JsonObject], test: Path) -> Trial:
    """Trains with the settings and the split of macft's finished `run`. macft scores the saved adapter."""
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    recipe = stored_recipe(run)
    held_out = load_rows(run / HELD_OUT_ROWS)
    folder = run.with_name("peer")

    stopwatch = Stopwatch()
    model = SentenceTransformer(recipe.model, device="cpu")
    model.max_seq_length = recipe.data.max_length
    model.add_adapter(lora_config(recipe, "FEATURE_EXTRACTION"))
    arguments = training_arguments(recipe, folder / "checkpoints")
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**arguments, batch_sampler="no_duplicates"),
        train_dataset=Dataset.from_list([row for number, row in enumerate(rows) if number not in held_out]),
        eval_dataset=Dataset.from_list([row.fields for row in held_out.values()]),
        loss=MultipleNegativesRankingLoss(model, scale=recipe.train.scale),
    )
    trainer.train()
    model.save_pretrained(str(folder / "adapter"), create_model_card=False)
    seconds = stopwatch.seconds

    with macft.load(folder / "adapter", machine={"backend": "torch"}) as tuned:
        result = tuned.evaluate(test)
    metrics = {name: result[name] for name in RANKING_METRICS}
    return Trial("sentence-transformers with PEFT", metrics, result["interval"], seconds)


def _write_rows(path: Path, rows: list[JsonObject]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def main() -> None:
    arguments = parse_arguments(__doc__)
    train_rows, test_rows = xquad.search_rows(arguments.data)
    with work_folder(arguments.runs) as folder:
        train = _write_rows(folder / "train.jsonl", train_rows)
        test = _write_rows(folder / "test.jsonl", test_rows)
        settings = {"model": MODEL, "data.train": str(train)} | arguments.settings
        on_torch = settings | {"machine.backend": "torch", "output": str(folder / "macft")}
        peer = partial(run_peer, folder / "macft", train_rows, test)
        compare_with_peer(
            f"xquad, {len(test_rows)} test questions", arguments.only, on_torch, test, RANKING_METRICS, peer
        )
        if "memory" in arguments.only:
            one_step = settings | {"train.steps": 1, "data.valid": 0.02}
            print_memory({"One micro-batch": one_step, "Two passes": one_step | {"machine.micro_batch_tokens": 1024}})


if __name__ == "__main__":
    main()
