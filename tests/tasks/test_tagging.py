"""`tag`, against transformers, PEFT and seqeval."""

import csv
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from seqeval import metrics

import macft
from macft.data.reading.sources import choose_split, find_splits
from macft.models.base import open_model
from macft.recipe import Data
from macft.tasks.common.row_reader import RowReader
from macft.tasks.datasets.dataset import read_splits
from macft.tasks.tag import Tagging
from macft.tasks.tagging.windows import windows
from macft.tasks.tagging.words import JoinedWords, split_into_pieces
from tests.support import oracle, runs, samples, tagging, tiny
from tests.support.tagging import LABELS

TEXTS = ["Mara flew to New York, then left.", "😀 Zoë left São Paulo!", "在北京 to Oslo"]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A BERT whose random head finds entities all over a text."""
    return tagging.make_tagger(tmp_path_factory.mktemp("tagger"))


def entities_of(prediction):
    entities = prediction["entities"]
    return [
        (each["label"], each["start"], each["end"], pytest.approx(each["confidence"], abs=1e-3)) for each in entities
    ]


def stock_loss(model, tokenizer, rows):
    """Returns transformers' loss on one padded batch, with each word's tag on its first token."""
    batch = tokenizer([" ".join(row["tokens"]) for row in rows], padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for number, row in enumerate(rows):
        start = 0
        for word, tag in zip(row["tokens"], row["ner_tags"]):
            # A byte-level tokenizer may give the space before a word a token of its own.
            labels[number, batch.char_to_token(number, start)] = LABELS.index(tag)
            start += len(word) + 1
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss


@pytest.mark.slow_except("bert")
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "distilbert", "modernbert", "deberta-v2", "llama", "gpt2"])
def test_the_loss_and_gradients_are_transformers_under_any_split(family, tiny_model, machine, tmp_path):
    base = tiny_model(family)
    source = oracle.random_source(base, LABELS, "tag")
    rows = tagging.rows()[:30:5] + tagging.rows()[:2]  # Some share a prefix, and one comes twice.
    (examples,) = read_splits(RowReader(source.model, Data(train="")), [[rows]], "tag").task_data.splits
    stock = tagging.stock_tagger(base, oracle.saved(source, tmp_path / "adapter"))
    loss = stock_loss(stock, transformers.AutoTokenizer.from_pretrained(base), rows)
    loss.backward()
    expected = loss.item(), oracle.stock_gradients(stock)

    task = Tagging(LABELS)
    with oracle.Harness(source, machine) as harness:
        for micro_batch_tokens in (1024, 24):
            oracle.assert_same_gradient(
                harness.gradient(task, examples, micro_batch_tokens=micro_batch_tokens), expected
            )
        scores = task.score(harness.engine, examples)
    assert task.metrics(examples, scores)["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_stock_tagger_gives_its_pipelines_entities(tagger, machine):
    with macft.load(tagger, machine=machine) as model:
        predictions = model.predict([*TEXTS, " "])
    assert predictions.pop() == {"entities": []}
    for text, prediction in zip(TEXTS, predictions):
        assert prediction["entities"]
        assert entities_of(prediction) == tagging.stock_entities(str(tagger), str(tagger), text)
        assert all(entity["text"] == text[entity["start"] : entity["end"]] for entity in prediction["entities"])


@pytest.mark.parametrize("max_length", [128, 8])
def test_the_metrics_are_seqevals(max_length, tagger):
    rows = [*tagging.rows(), {"tokens": ["U.S.", "o'k", "Ana"], "ner_tags": ["B-LOC", "O", "B-PER"]}]
    with macft.load(tagger, data={"max_length": max_length}) as model:
        predicted = [prediction["tags"] for prediction in model.predict(rows)]
        result = model.evaluate(rows)
    true = [row["ner_tags"] for row in rows]
    report = metrics.classification_report(true, predicted, output_dict=True, zero_division=0)
    assert 0 < result["f1"] < 1
    assert result["rows"] == len(rows)
    assert result["interval"][0] < result["f1"] < result["interval"][1]
    for ours, name in [(result, "micro avg"), *((entry, entry["label"]) for entry in result["per_label"])]:
        expected = [report[name][key] for key in ("precision", "recall", "f1-score")]
        assert [ours["precision"], ours["recall"], ours["f1"]] == pytest.approx(expected)


def test_integer_tags_are_scored_in_the_order_that_is_given(tagger, tiny_model, capsys):
    rows = tagging.rows()
    order = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    numbered = [row | {"ner_tags": list(map(order.index, row["ner_tags"]))} for row in rows]
    with macft.load(tagger) as model:
        expected = model.evaluate(rows)["per_label"]
        assert model.evaluate(numbered)["per_label"] != expected
    assert "read in the model's order" in " ".join(capsys.readouterr().err.split())
    with macft.load(tagger, data={"labels": order}) as model:
        assert model.evaluate(numbered)["per_label"] == expected
    with pytest.raises(macft.MacftError, match="applies to training only"):
        macft.load(tiny_model("llama"), data={"labels": order}).evaluate(rows)


def test_each_word_of_a_list_has_the_tag_of_its_entity(tagger):
    characters = list("mara left 在北京 in 2008 for new york")
    with macft.load(tagger) as model:
        (prediction,) = model.predict([characters])
        threshold = np.median([entity["confidence"] for entity in prediction["entities"]])
        (confident,) = model.predict([characters], min_confidence=threshold)
    assert None not in prediction["tags"]
    assert 0 < len(confident["entities"]) < len(prediction["entities"])
    for each in (prediction, confident):
        marked = metrics.sequence_labeling.get_entities([tag or "O" for tag in each["tags"]])
        assert marked == [(entity["label"], entity["start"], entity["end"] - 1) for entity in each["entities"]]


def test_predictions_for_files_are_those_for_their_texts(tagger):
    words = ["Mara", "flew", "to", "New", "York"]
    lines = ["Mara left", "  \tflew to New York"]
    Path("lines.txt").write_text("\n\n".join(lines))
    Path("words.csv").write_text(f'text,tags\n"{words}",gold\n')
    with macft.load(tagger) as model:
        assert model.predict("lines.txt") == model.predict(lines)
        (expected,) = model.predict([words])
    runs.macft_cli("predict", tagger, "words.csv", "--out", "tagged.csv")
    (row,) = csv.DictReader(Path("tagged.csv").read_text().splitlines())
    assert (json.loads(row["tags"]), row["input_tags"]) == (expected["tags"], "gold")


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("max_length", [3, 16, 50])
def test_windows_tag_each_piece_once_with_context(family, max_length, tiny_model):
    model = open_model(str(tiny_model(family)))
    pieces = split_into_pieces(model.tokenizer, " ".join(TEXTS * 5) + "x" * 200 + " end")
    all_windows = list(windows(RowReader(model, Data(train="", max_length=max_length)), pieces))
    tagged = [token for window in all_windows for token, is_read in zip(window.ids, window.loss_mask) if is_read]
    assert tagged == [pieces.token_ids[position] for position in pieces.first_tokens]
    assert max(len(window.ids) for window in all_windows) <= max_length
    if max_length == 50:
        assert all(window.loss_mask.index(1) > 5 for window in all_windows[1:])


def test_an_untagged_handle_does_not_teach_bert_that_its_name_is_no_entity(tagger, llama):
    words = ["@mar", "left", "u.s", "@" * 40]
    rows = [{"tokens": words, "tags": ["O", "O", "B-LOC", "O"]}]

    def trained_texts(folder, max_length="auto"):
        model = open_model(str(folder))
        reader = RowReader(model, Data(train="", labels=LABELS, max_length=max_length))
        _, task_data = read_splits(reader, [choose_split(find_splits(rows), "train")], "tag")
        (examples,) = task_data.splits
        assert all(examples.loss_mask[examples.spans(index)[0]].any() for index in range(len(examples)))
        return [model.tokenizer.decode([token]).strip() for token in examples.tokens[examples.loss_mask]]

    assert trained_texts(tagger) == ["@", "left", "u", ".", "s", "@"]
    assert len(trained_texts(tagger, max_length=12)) > 6  # Some windows lie wholly within the last word.
    assert trained_texts(llama)[1].startswith("m")  # Its tokens show that there is no space.


@pytest.mark.parametrize("tokenizer", [tagging.wordpiece_tokenizer, tiny.sentencepiece_tokenizer, None])
def test_pieces_are_whole_characters_of_the_original_text(tokenizer, tagger, llama, tmp_path):
    folder = llama
    if tokenizer:
        folder = tmp_path / "model"
        tokenizer().save_pretrained(folder)
        (folder / "config.json").write_text((tagger / "config.json").read_text())
    text = " 👍 Cafe\u0301  İzmir,\n在北京 x2"
    pieces = split_into_pieces(open_model(str(folder)).tokenizer, text)
    expected = ["👍", "Cafe\u0301", "İzmir", ",", "在", "北", "京", "x2"]
    assert [text[start:end] for start, end in zip(pieces.starts, pieces.ends)] == expected


def test_words_are_joined_as_their_script_is_written():
    assert JoinedWords.of(["在", "北京", "的", "New", "York"], always_spaces=False) == "在北京的New York"
    assert JoinedWords.of(list("2008年"), always_spaces=False) == "2008年"
    assert JoinedWords.of(["在", "北京"], always_spaces=True).word_spans == [(0, 1), (2, 4)]


@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=pytest.mark.slow)])
def test_an_adapter_from_peft_gives_a_tag_for_each_word(family, tmp_path):
    base = tiny.make_model(tmp_path / "base", family, tokenizer=tagging.wordpiece_tokenizer())
    targets = ["query", "value"] if family == "bert" else ["Wqkv"]
    config = peft.LoraConfig(task_type="TOKEN_CLS", target_modules=targets, init_lora_weights=False)
    stock = peft.get_peft_model(tagging.stock_tagger(base), config).eval()
    stock.save_pretrained(tmp_path / "adapter")
    with macft.load(tmp_path / "adapter") as model:
        (prediction,) = model.predict("flew to new york")
    logits = oracle.stock_logits(stock, tagging.wordpiece_tokenizer()("flew to new york").input_ids)
    expected = [f"LABEL_{output}" for output in logits.argmax(-1).tolist()[1:-1]]
    assert [(each["text"], each["label"]) for each in prediction["entities"]] == list(
        zip(["flew", "to", "new", "york"], expected)
    )


@pytest.mark.slow
def test_a_run_from_its_rows_to_a_stock_pipeline(train, machine, tmp_path):
    base = tiny.make_model(tmp_path / "base", "bert", tokenizer=tagging.wordpiece_tokenizer())
    settings = {"model": base, "data__train": tagging.rows(), "train__steps": 40, "train__batch_size": 8}
    run = train(machine, **settings, train__learning_rate=5e-3, report=True)
    result = json.loads(runs.macft_cli("eval", run, "--json", "--out", "scored.csv").out)
    assert result["f1"] > 0.8
    assert len(Path("scored.csv").read_text().splitlines()) == 1 + result["rows"]
    assert "Per label" in (run / "report.html").read_text()

    text = "Tom Reed flew to Oslo ."
    Path("texts.txt").write_text(text)
    assert "Tom Reed (PER), Oslo (LOC)" in runs.macft_cli("predict", run, "texts.txt").out
    assert runs.macft_cli("predict", run, "texts.txt", "--out", "entities.csv").status == 0
    assert '""start"": 17, ""end"": 21' in Path("entities.csv").read_text()

    with macft.load(run, machine=machine) as model:
        (prediction,) = model.predict(text)
    for to in ("hf", "peft"):
        assert macft.export(run, to=to, out=to, dtype="float32")["check"]["library_gap"] < 1e-4
    assert entities_of(prediction) == tagging.stock_entities("hf", "hf", text)
    assert entities_of(prediction) == tagging.stock_entities(tagging.stock_tagger(base, "peft"), "peft", text)


@pytest.mark.slow
def test_long_texts_in_windows_resume_to_the_same_run(train, machine):
    sentences = tagging.rows()
    rows = []
    for start in range(12):
        rows.append({key: [item for row in sentences[start::12] for item in row[key]] for key in sentences[0]})
    settings = {"data__train": samples.write_rows(Path("rows.jsonl"), rows), "data__max_length": 24, "method": "dora"}
    unbroken = train(machine, **settings, train__steps=4, report=True)
    with pytest.raises(KeyboardInterrupt):
        train(machine, **settings, train__steps=4, output=Path("resumed"), callback=runs.stop_at(2))
    runs.assert_same_run(train(machine, **settings, train__steps=4, output=Path("resumed")), unbroken, machine)
    streamed = train(machine, **settings, train__steps=4, machine__stream=True)
    np.testing.assert_allclose(runs.losses_of(streamed), runs.losses_of(unbroken), rtol=1e-4)
    assert "(LOC)" in (unbroken / "report.html").read_text()  # A missed entity is among the worst mistakes.


@pytest.mark.slow
def test_training_keeps_a_head_for_the_same_entities_and_no_other(train, tmp_path, capsys):
    bioes = ["O", *(f"{prefix}-{name}" for name in ("PER", "LOC", "ORG") for prefix in "BIES")]
    base = tagging.make_tagger(tmp_path / "base", labels=bioes)
    run = train(model=base, data__train=tagging.rows(), train__learning_rate=0, train__steps=1)
    assert macft.load(run).predict(TEXTS) == macft.load(base).predict(TEXTS)

    # BERT's two kinds of head have the same names.
    rows = [{"text": f"text {number}", "label": label} for number, label in enumerate(bioes)]
    train(model=base, data__train=rows, data__labels=bioes, data__valid="none", train__steps=1)
    assert "replaced with a new one" in capsys.readouterr().err
