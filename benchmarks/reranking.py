"""Tunes a cross-encoder on XQuAD's Spanish questions and English passages, with macft and with sentence-transformers.

python -m benchmarks.reranking DATA_FOLDER [--only macft peer memory] [key=value ...]

Both train on a sample of the training articles' questions, with the negatives that macft mines, and neither validates.
Each test question is ranked against all the passages of the articles that were not trained on.
"""

import json
from functools import partial
from itertools import groupby, islice, product
from pathlib import Path

import numpy as np

from benchmarks import text_jobs, xquad
from benchmarks.text_jobs import Stopwatch, Trial
from macft.json_types import JsonObject
from macft.recipe import Settings
from macft.recipe_files import load_recipe
from macft.tasks.metrics.retrieval import RANKING_METRICS, Rankings, ranks_of_relevant
from macft.training.setup import Setup, set_up

_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_TRAINING_ROWS = 300
_QUESTIONS_PER_TEST_PASSAGE = 2
_ROWS_FOR_MEMORY = 4
_TOKENS_THAT_TELL_A_PASSAGE = 32


def sampled_rows(data: Path) -> tuple[list[JsonObject], list[JsonObject]]:
    """Returns evenly spaced training rows, and the first questions about each test passage."""
    train, test = xquad.search_rows(data)
    test_sample: list[JsonObject] = []
    for _, questions in groupby(test, key=lambda row: row["positive"]):
        test_sample += islice(questions, _QUESTIONS_PER_TEST_PASSAGE)
    return [train[index] for index in np.linspace(0, len(train) - 1, _TRAINING_ROWS).astype(int)], test_sample


def _labelled_pairs(setup: Setup, rows: list[JsonObject]) -> list[JsonObject]:
    """Returns, as text, each pair that macft trains on."""
    passages = list({row["positive"] for row in rows})
    starts = [tuple(ids[:_TOKENS_THAT_TELL_A_PASSAGE]) for ids in setup.model.tokenizer.encode(passages)]
    passage_by_start = dict(zip(starts, passages))
    examples = setup.dataset.train
    assert examples.token_type_ids is not None and examples.values is not None
    pairs = []
    for index, number in enumerate(examples.rows):
        for span, label in zip(examples.spans(index), examples.values[index].tolist()):
            passage_ids = examples.tokens[span][examples.token_type_ids[span] == 1][:-1]
            passage = passage_by_start[tuple(passage_ids[:_TOKENS_THAT_TELL_A_PASSAGE].tolist())]
            pairs.append({"query": rows[number]["query"], "passage": passage, "label": label})
    return pairs


def run_sentence_transformers(settings: Settings, train: list[JsonObject], test: list[JsonObject]) -> Trial:
    """Trains with `BinaryCrossEntropyLoss`, its default for a reranker, on as many pairs in a step as macft has."""
    import datasets
    import torch
    from sentence_transformers import cross_encoder
    from sentence_transformers.cross_encoder import CrossEncoderTrainer, losses

    setup = set_up(load_recipe(settings))
    recipe = setup.recipe
    pairs = _labelled_pairs(setup, train)
    arguments = text_jobs.training_arguments(recipe, Path(settings["output"]).with_name("peer")) | {
        # A whole step as one padded batch takes several GiB, and is slower for its padding.
        "gradient_accumulation_steps": setup.dataset.train.width,
        "eval_strategy": "no",
        "load_best_model_at_end": False,
    }

    stopwatch = Stopwatch()
    torch.manual_seed(recipe.seed)
    model = cross_encoder.CrossEncoder(recipe.model, device="cpu")
    model.add_adapter(text_jobs.lora_config(recipe, "SEQ_CLS", ["pooler", "classifier"]))
    trainer = CrossEncoderTrainer(
        model,
        cross_encoder.CrossEncoderTrainingArguments(**arguments),
        train_dataset=datasets.Dataset.from_list(pairs),
        loss=losses.BinaryCrossEntropyLoss(model, pos_weight=torch.tensor(float(recipe.train.negatives))),
    )
    trainer.train()
    seconds = stopwatch.seconds

    passages = list(dict.fromkeys(row["positive"] for row in test))
    scores = model.predict(list(product([row["query"] for row in test], passages)), batch_size=8)
    ranks = [
        ranks_of_relevant(query_scores, np.array(passages) == row["positive"])
        for query_scores, row in zip(scores.reshape(len(test), -1), test)
    ]
    metrics = Rankings.from_ranks(np.arange(len(test)), ranks).metrics()
    return Trial("sentence-transformers + PEFT", metrics, seconds=seconds)


def main() -> None:
    arguments = text_jobs.parse_arguments(__doc__)
    train, test = sampled_rows(arguments.data)
    with text_jobs.work_folder(arguments.runs) as folder:
        (folder / "test.json").write_text(json.dumps(test), "utf-8")
        settings = {
            "model": _MODEL,
            "task": "rerank",
            "data.train": train,
            "data.valid": "none",
            "output": folder / "run",
            "machine.backend": "torch",
        } | arguments.settings

        peer = partial(run_sentence_transformers, settings, train, test)
        text_jobs.compare_with_peer("xquad", arguments.only, settings, folder / "test.json", RANKING_METRICS, peer)
        if "memory" in arguments.only:
            print()
            few_rows = {"data.train": train[:: _TRAINING_ROWS // _ROWS_FOR_MEMORY], "train.steps": 1}
            text_jobs.print_memory({"rerank": settings | few_rows})


if __name__ == "__main__":
    main()
