"""Pairs of texts, against transformers' tokenizers and stock PEFT."""

import csv
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import macft
from macft.models.base import open_model
from macft.models.tokenization.pairs import PairTemplate
from macft.recipe_files import load_recipe
from macft.training.setup import open_data
from tests.support import oracle, pairs, runs, samples

PAIRS = [("the sea", "a ship on the wide and salty sea, far from any land"), ("rope and sail and mast", "wind")]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_a_pair_is_joined_and_truncated_as_the_tokenizer_does_it(family, side, pair_model):
    model = open_model(str(pair_model(family)))
    model.tokenizer.library.truncation_side = side
    template = PairTemplate.of(model.tokenizer, model.spec)
    stock = transformers.AutoTokenizer.from_pretrained(pair_model(family), truncation_side=side)
    texts = ["1234567890"[:length] for length in (1, 3, 4, 5, 9, 10)]
    for first, second, max_length in itertools.product(texts, texts, (8, 11, 12, 30)):
        expected = stock(first, second, truncation=True, max_length=max_length)
        ids, token_type_ids = template.join(*model.tokenizer.encode([first, second]), max_length)
        assert ids == expected["input_ids"]
        assert (token_type_ids and list(token_type_ids)) == expected.get("token_type_ids")


@pytest.mark.slow_except("bert")
@pytest.mark.parametrize("family", ["bert", "deberta-v2", "modernbert", "llama"])
def test_the_gradient_on_pairs_is_that_of_transformers_under_any_split(family, pair_model, machine, tmp_path):
    base = pair_model(family)
    rows = pairs.scored_pairs(7)
    _, _, dataset = open_data(load_recipe({"model": base, "data.train": rows, "data.valid": "none"}))
    source = oracle.random_source(base, dataset.labels)
    stock = oracle.stock_model(base, oracle.saved(source, tmp_path / "adapter"), dataset.labels)
    truth = torch.tensor([dataset.labels.index(row["label"]) for row in rows])
    loss = stock(**pairs.stock_inputs(base, rows), labels=truth).loss
    loss.backward()
    expected = (loss.item(), oracle.stock_gradients(stock))

    with oracle.Harness(source, machine) as harness:
        for tokens in (4096, 24):
            gradient = harness.gradient(dataset.task, dataset.train, micro_batch_tokens=tokens)
            oracle.assert_same_gradient(gradient, expected)
        if family == "bert":  # The comparison can tell if the token types are lost.
            with pytest.raises(AssertionError):
                without_types = replace(dataset.train, token_type_ids=None)
                oracle.assert_same_gradient(harness.gradient(dataset.task, without_types), expected)


@pytest.mark.slow
def test_every_way_to_give_pairs_gets_the_scores_of_the_exported_pipeline(train, pair_model, machine, tmp_path):
    renamed = [{"claim": row["text"], "proof": row["text_pair"], "label": row["label"]} for row in pairs.scored_pairs()]
    columns = {"data__text_column": "claim", "data__pair_column": "proof"}
    run = train(machine, model=pair_model("bert"), data__train=renamed, data__max_length=16, **columns)
    macft.export(run, to="hf", out="exported")
    pipeline = transformers.pipeline("text-classification", "exported", top_k=None, truncation=True, device="cpu")
    as_objects = [{"text": first, "text_pair": second} for first, second in PAIRS]
    expected = [{entry["label"]: entry["score"] for entry in entries} for entries in pipeline(as_objects)]

    with macft.load(run, machine=machine) as model:
        as_trained = [{"proof": second, "claim": first} for first, second in PAIRS]
        for inputs in (PAIRS, as_objects, as_trained, PAIRS[0], as_objects[0]):
            for prediction, scores in zip(model.predict(inputs), expected):
                assert prediction["scores"] == pytest.approx(scores, abs=1e-5)
        assert model.predict([("the sea", None)])[0]["label"] is None
        assert model.evaluate(renamed)["rows"] == len(renamed)
        for single_texts in (["the sea", "the sky"], samples.labelled()):
            with pytest.raises(macft.MacftError, match="for pairs of texts"):
                model.predict(single_texts)

    samples.write_rows(tmp_path / "new.jsonl", as_objects)
    assert runs.macft_cli("predict", run, "new.jsonl", "--out", "out.csv").status == 0
    with (tmp_path / "out.csv").open() as file:
        written = list(csv.DictReader(file))
    assert [(row["text"], row["text_pair"]) for row in written] == PAIRS
    np.testing.assert_allclose([float(row["score_same"]) for row in written], [e["same"] for e in expected], atol=1e-5)


def test_a_model_for_single_texts_refuses_pairs(train):
    with macft.load(train(data__train=samples.labelled(), train__steps=1)) as model:
        rows = [row | {"text_pair": "so"} for row in samples.labelled()]
        for use in (model.predict, model.evaluate):
            with pytest.raises(macft.MacftError, match="single texts"):
                use(rows)
        with pytest.raises(macft.MacftError, match="not a reranker"):
            model.rerank("the sea", ["a ship"])
