"""Rerankers, against sentence-transformers' CrossEncoder."""

import json
from itertools import compress

import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

import macft
from macft.data.batching.batches import Batcher
from macft.recipe_files import load_recipe
from macft.tasks.common import candidates
from macft.tasks.common.bm25 import Bm25Index
from macft.training.setup import open_data
from tests.support import oracle, pairs, runs

QUERY = "Where is the ship?"
PASSAGES = ["The sea is wide.", "The ship is in the harbour, " * 9, "Mind the rope."]


@pytest.fixture
def read(pair_model):
    def dataset(rows, family="bert", **changes):
        settings = {"model": pair_model(family), "task": "rerank", "data.train": rows, "data.valid": "none"}
        return open_data(load_recipe(settings | {key.replace("__", "."): value for key, value in changes.items()}))[2]

    return dataset


def texts_of(dataset, examples):
    """Returns each example's query and passages, read back from a tiny BERT's tokens."""
    decode = dataset.reader.model.tokenizer.decode
    lists = []
    for index in range(len(examples)):
        sequences = compress(examples.sequences(index), ~np.isnan(examples.values[index]))
        texts = [decode(tokens[1:-1].tolist()).split("</s>") for tokens in sequences]
        lists.append((texts[0][0], [passage for _, passage in texts]))
    return lists


def test_a_mined_negative_neither_answers_its_query_nor_is_held_out(read):
    rows = pairs.search_rows(40)
    # Two more rows answer the first query, one with a passage that differs from another's only in case and spacing.
    rows += [rows[0] | {"positive": rows[2]["positive"]}, rows[0] | {"positive": rows[4]["positive"].upper() + " "}]
    dataset = read(rows, data__valid=0.2, train__negatives=13)
    held_out = {passages[0].lower() for _, passages in texts_of(dataset, dataset.valid)}
    for query, (_, *negatives) in texts_of(dataset, dataset.train):
        answers = {row["positive"].lower().strip() for row in rows if row["query"] == query}
        assert len(set(negatives)) == len(negatives) > 10
        assert not {passage.lower() for passage in negatives} & (answers | held_out)
    assert read(rows, data__valid=0.2, train__negatives=13).train.fingerprint() == dataset.train.fingerprint()


def test_mining_for_a_query_with_many_answers_looks_at_few_of_them(read, monkeypatch):
    rows = [{"query": f"Kind {number % 2}?", "positive": f"{number}"} for number in range(600)]
    drawn_counts = []
    first_allowed = candidates._first_allowed

    def counting(passages, count, excluded):
        if count == 1:  # This is the draw at random.
            drawn_counts.append(len(passages))
        return first_allowed(passages, count, excluded)

    monkeypatch.setattr(candidates, "_first_allowed", counting)
    monkeypatch.setattr(candidates, "_MAX_SPARE_DRAWS", 1)
    dataset = read(rows, train__negatives=2, data__pair_column="positive")  # Else its numbers would pass for ids.
    assert 0 < sum(drawn_counts) < 20 * len(rows)
    for _, (positive, *negatives) in texts_of(dataset, dataset.train):
        assert len(set(negatives)) == 2
        assert all(int(negative) % 2 != int(positive) % 2 for negative in negatives)


def test_given_negatives_are_all_used_and_none_is_added(read):
    negatives = [f"Wrong {number}." for number in range(5)]
    rows = [
        {"query": "One?", "positive": "Yes.", "negative": negatives},
        {"query": "Two?", "positive": ["Aye.", "So."], "negative": ["No."]},
    ]
    dataset = read(rows, train__negatives=3)
    lists = texts_of(dataset, dataset.train)
    assert [len(passages) for _, passages in lists] == [4, 4, 2, 2]
    assert {passage for _, passages in lists[:2] for passage in passages[1:]} == set(negatives)
    assert lists[2:] == [("Two?", ["Aye.", "No."]), ("Two?", ["So.", "No."])]
    with pytest.raises(macft.MacftError, match="nothing to rank"):
        read([{"query": "One?", "positive": "Yes."}, {"query": "Two?", "positive": "Yes."}])


def test_bm25_puts_passages_in_the_order_of_its_formula():
    random = np.random.default_rng(0)
    passages = [random.integers(0, 40, length) for length in random.integers(3, 30, 25)]
    query = np.array([1, 5, 5, 9])
    mean_length = np.mean([len(passage) for passage in passages])

    def score(passage):
        total = 0
        for term in set(query):
            passage_count = sum(term in other for other in passages)
            idf = np.log(1 + (len(passages) - passage_count + 0.5) / (passage_count + 0.5))
            count = np.count_nonzero(passage == term)
            total += idf * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(passage) / mean_length))
        return total

    (matches,) = Bm25Index(passages, 40).search([query])
    expected = sorted(filter(None, map(score, passages)), reverse=True)
    assert [score(passages[index]) for index in matches] == pytest.approx(expected)


def test_a_query_meets_every_passage_unless_the_pairs_would_be_too_many(read, monkeypatch, capsys):
    rows = pairs.search_rows(60)
    valid = [*rows[10:], rows[10] | {"positive": rows[20]["positive"]}]
    dataset = read(rows[:10], data__valid=valid)
    assert len(dataset.valid) == 50 * 25
    assert dataset.row_counts["valid"] == 51

    logits = np.random.default_rng(0).normal(size=(len(dataset.valid), 1))
    by_query = np.argsort(dataset.valid.text_keys[:, 0], kind="stable").reshape(50, 25)
    expected = ndcg_score(dataset.valid.relevance[by_query], logits[by_query, 0], k=10)
    assert dataset.task.metrics(dataset.valid, logits)["ndcg"] == pytest.approx(expected)

    monkeypatch.setattr(candidates, "_MAX_EVALUATED_PAIRS", 100)
    limited = read(rows[:10], data__valid=valid).valid
    assert (len(limited), limited.relevance.sum()) == (50 * 20, 51)
    assert "among 20 of the 25 passages" in capsys.readouterr().err


def test_a_decoder_computes_a_querys_tokens_once(read):
    dataset = read(pairs.search_rows(), "llama")
    (query,) = dataset.reader.model.tokenizer.encode([pairs.search_rows()[0]["query"]])
    tree = Batcher(dataset.reader.model.spec, shift=0).arrange(dataset.train, [0]).prefix_tree
    assert tree.token_count <= dataset.train.token_counts([0])[0] - 4 * len(query)


def cross_encoder(folder, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", **options).eval()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_gradient_is_that_of_sentence_transformers_under_any_split(family, read, pair_model, machine, tmp_path):
    from sentence_transformers.cross_encoder import losses

    rows = pairs.search_rows(10)[::2]
    passages = [row["positive"] for row in rows]
    lists = [[passages[index], *passages[:index], *passages[index + 1 :]][: 2 + index % 3] for index in range(5)]
    dataset = read([row | {"negative": texts[1:]} for row, texts in zip(rows, lists)], family)
    source = oracle.random_source(pair_model(family), ["LABEL_0"], task="rerank")
    base = pair_model(family, labels=["LABEL_0"])
    stock = cross_encoder(base, processor_kwargs={"chat_template": None})
    stock[0].modality_config.pop("message", None)
    stock[0].model = oracle.stock_model(pair_model(family), oracle.saved(source, tmp_path / "adapter"), ["LABEL_0"])

    loss = 0
    for row, texts in zip(rows, lists):
        truth = torch.eye(len(texts))[0]
        loss += losses.ListNetLoss(stock)([[row["query"]], [texts]], [100 * truth])
        pointwise = losses.BinaryCrossEntropyLoss(stock, pos_weight=torch.tensor(len(texts) - 1.0))
        loss += pointwise([[row["query"]] * len(texts), texts], truth)
    loss /= len(rows)
    loss.backward()

    with oracle.Harness(source, machine) as harness:
        for tokens in (4096, 24):
            gradient = harness.gradient(dataset.task, dataset.train, micro_batch_tokens=tokens)
            oracle.assert_same_gradient(gradient, (loss.item(), oracle.stock_gradients(stock[0].model)))
        scores = dataset.task.score(harness.engine, dataset.train)
        assert dataset.task.metrics(dataset.train, scores)["loss"] == pytest.approx(loss.item(), rel=1e-4)


def scores_of(source, **options):
    with macft.load(source, **options) as model:
        ranking = model.rerank(QUERY, PASSAGES)
    scores = [entry["score"] for entry in ranking]
    assert scores == sorted(scores, reverse=True)
    assert all(entry["text"] == PASSAGES[entry["index"]] for entry in ranking)
    return [entry["score"] for entry in sorted(ranking, key=lambda entry: entry["index"])]


def stock_scores(folder):
    return cross_encoder(folder).predict([(QUERY, passage) for passage in PASSAGES])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [("bert", {"report": True}), ("llama", {"method": "dora", "data__valid": "none", "report": True})],
)
def test_the_export_and_the_adapter_give_macfts_scores(family, changes, train, pair_model, machine, tmp_path):
    settings = {"task": "rerank", "data__train": pairs.search_rows(), "data__max_length": 48, "train__steps": 3}
    run = train(machine, model=pair_model(family), **settings, **changes)
    scores = scores_of(run, machine=machine)
    macft.export(run, to="hf", out="exported")
    np.testing.assert_allclose(stock_scores("exported"), scores, atol=1e-5)
    stock = oracle.stock_model(pair_model(family), run / "adapter", ["relevance"])
    inputs = pairs.stock_inputs(pair_model(family), [{"text": QUERY, "text_pair": PASSAGES[0]}])
    assert stock(**inputs).logits.sigmoid().item() == pytest.approx(scores[0], abs=1e-5)
    assert "rank 1" in (run / "report.html").read_text()

    (tmp_path / "test.json").write_text(json.dumps(pairs.search_rows(8)))
    result = runs.macft_cli("eval", run, "--data", "test.json", "--out", "ranks.jsonl", "--json").json
    lines = [json.loads(line) for line in (tmp_path / "ranks.jsonl").read_text().splitlines()]
    assert [line["query"] for line in lines] == [row["query"] for row in pairs.search_rows(8)]
    assert np.mean([1 / line["rank"] for line in lines]) == pytest.approx(result["mrr"])
    assert len(runs.macft_cli("predict", run, "test.json", "--json").json["predictions"]) == 8


@pytest.mark.slow
@pytest.mark.parametrize("activation", [None, torch.nn.Identity()], ids=["unmarked", "logits"])
def test_a_stock_cross_encoder_gives_its_scores_and_keeps_its_head(activation, train, pair_model, tmp_path):
    base = pair_model("bert", labels=["LABEL_0"])
    if activation:
        stock = cross_encoder(base, activation_fn=activation, max_length=40)
        stock.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
        base = tmp_path / "saved"
    expected = stock_scores(base)
    np.testing.assert_allclose(scores_of(base), expected, atol=1e-5)
    assert macft.load(base).evaluate(pairs.search_rows(4))["rows"] == 4

    settings = {"task": "rerank", "data__train": pairs.search_rows(), "data__max_length": 40 if activation else "auto"}
    run = train(model=base, train__learning_rate=0, train__steps=1, **settings)
    probabilities = 1 / (1 + np.exp(-expected)) if activation else expected
    np.testing.assert_allclose(scores_of(run), probabilities, atol=1e-5)
    with macft.load(run) as model:
        assert [entry["index"] for entry in model.rerank(QUERY, ["", PASSAGES[0]])] == [1, 0]
        assert len(model.rerank(QUERY, PASSAGES, top_n=2)) == 2
        assert model.rerank(QUERY, []) == []
        with pytest.raises(macft.MacftError, match="list of texts"):
            model.rerank(QUERY, PASSAGES[0])


@pytest.mark.slow
def test_a_resumed_run_mines_the_same_negatives(train, pair_model, machine, tmp_path):
    settings = {"model": pair_model("llama"), "task": "rerank", "data__train": pairs.search_rows(), "quantize": 4}
    unbroken = train(machine, train__steps=3, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(machine, callback=runs.stop_at(1), output=tmp_path / "broken", train__steps=3, **settings)
    runs.assert_same_run(train(machine, output=tmp_path / "broken", train__steps=3, **settings), unbroken, machine)
