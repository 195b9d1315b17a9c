"""Tagged rows in the forms that people have them, which must all give the same examples."""

import csv
import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from macft import MacftError
from macft.data.reading.readers import read_file
from macft.data.reading.tag_schemes import find_spans, parse_tags
from macft.recipe import Data
from tests.support import runs

SENTENCES = [
    (["Tom", "Reed", "left", "Oslo", "Lima", "."], ["B-PER", "I-PER", "O", "B-LOC", "B-LOC", "O"]),
    (["#Oslo", "is", '"', "far", "'"], ["B-LOC", "O", "O", "O", "O"]),
    (["😀", "Zoë", "van", "Dijk", "sails"], ["O", "B-PER", "I-PER", "I-PER", "O"]),
    (["no", "one", "came"], ["O", "O", "O"]),
]
LABELS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
CLEAN = [{"tokens": words, "ner_tags": tags} for words, tags in SENTENCES]


def retagged(tag_of):
    """`tag_of` takes a type, whether a word is its entity's first and last, and whether one of that type precedes."""
    rows = []
    for words, tags in SENTENCES:
        new_tags = ["O"] * len(words)
        for name, first, last in get_entities(tags):
            touches = first > 0 and tags[first - 1].endswith(name)
            for index in range(first, last + 1):
                new_tags[index] = tag_of(name, index == first, index == last, touches)
        rows.append({"tokens": words, "tags": new_tags})
    return rows


def with_spans(column, span_of):
    rows = []
    for words, tags in SENTENCES:
        text = " ".join(words)
        spans = []
        for name, first, last in get_entities(tags):
            end = len(" ".join(words[: last + 1]))
            spans.append(span_of(text, end - len(" ".join(words[first : last + 1])), end, name))
        rows.append({"text": text, column: spans})
    return rows


def label_studio_span(text, start, end, name):
    start_in_utf16, end_in_utf16 = (len(text[:offset].encode("utf-16-le")) // 2 for offset in (start, end))
    return {"value": {"start": start_in_utf16, "end": end_in_utf16, "text": text[start:end], "labels": [name]}}


FORMS = {
    "iob1": retagged(lambda name, first, _, touches: f"{'B' if first and touches else 'I'}-{name}"),
    "bioes": retagged(lambda name, first, last, _: f"{'IEBS'[2 * first + last]}-{name}"),
    "bilou": retagged(lambda name, first, last, _: f"{'ILBU'[2 * first + last]}_{name}"),
    "suffixes": retagged(lambda name, first, *_: f"{name}-{'IB'[first]}"),
    "a text with tags": [{"text": " ".join(words), "labels": " ".join(tags)} for words, tags in SENTENCES],
    "printed by pandas": [{"words": str(words), "labels": str(tags)} for words, tags in SENTENCES],
    "printed by numpy": [{"tokens": str(np.array(words)), "tags": str(np.array(tags))} for words, tags in SENTENCES],
    "beside other tags": [{"pos_tags": ["NN"] * len(row["tokens"])} | row for row in CLEAN],
    "a row for each word": [
        {"Sentence #": None if index else f"Sentence: {number}", "Word": word, "Tag": tag}
        for number, sentence in enumerate(SENTENCES)
        for index, (word, tag) in enumerate(zip(*sentence))
    ],
    "doccano": with_spans("label", lambda _, *span: list(span)),
    "objects": with_spans("entities", lambda _, start, end, name: {"start": start, "end": end, "entity": name}),
    "inclusive ends": with_spans(
        "spans", lambda text, start, end, name: {"start": start, "end": end - 1, "label": name, "text": text[start:end]}
    ),
    "spacy": [
        {"text": row["text"], "annotations": json.dumps({"entities": row["entities"]})}
        for row in with_spans("entities", lambda _, *span: span)
    ],
    "label studio": [
        {"data": {"text": row["text"]}, "annotations": [{"result": row["result"]}]}
        for row in with_spans("result", label_studio_span)
    ],
}


def conll(line, between="\n", before=""):
    sentences = ["".join(line(number, *pair) + "\n" for number, pair in enumerate(zip(*each), 1)) for each in SENTENCES]
    return before + between.join(sentences)


FILES = {
    "a.conll": conll(lambda _, word, tag: f"{word}\t{tag}", between="\t\n"),
    "eng.train": conll(lambda _, word, tag: f"{word} NN B-NP {tag}", before="-DOCSTART- -X- -X- O\n\n"),
    "aligned.txt": conll(lambda _, word, tag: f"{word:10} {tag}\r", between="\r\n\r\n"),
    "header.tsv": conll(lambda _, word, tag: f"{word}\t{tag}", before="\ufeffWord\tLabel\n"),
    "numbered.iob2": conll(lambda number, word, tag: f"{number}\t{word}\t{tag}\t-\t-", between="\n# text = a b\n"),
    "comments.bio.gz": conll(lambda _, word, tag: f"{word} _ _ {tag}", between="\n# id 7 x\n", before="# id 6\n"),
}


@pytest.fixture
def essence(look):
    return lambda data, **settings: runs.essence(look(data, **settings))


def test_each_word_has_its_tag(look):
    summary = look(CLEAN)
    assert (summary["task"], summary["labels"]) == ("tag", LABELS)
    assert summary["examples"][0]["labels"] == SENTENCES[0][1]
    assert summary["examples"][1]["labels"][:3] == ["B-LOC", "I-LOC", "O"]  # The hash and the name are two pieces.


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_examples(form, essence):
    assert essence(FORMS[form]) == essence(CLEAN)


@pytest.mark.parametrize("name", FILES)
def test_each_conll_file_gives_the_same_examples(name, essence):
    content = FILES[name].encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert essence(name) == essence(CLEAN)


def test_a_table_of_printed_lists(essence):
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("tokens", "ner_tags"), *SENTENCES])
    assert essence("rows.csv") == essence(CLEAN)


def test_spacys_pairs_of_a_text_and_its_entities(essence):
    Path("rows.json").write_text(json.dumps([[row["text"], {"entities": row["label"]}] for row in FORMS["doccano"]]))
    assert essence("rows.json") == essence(CLEAN)


def test_integer_tags_take_their_names(essence, look, capsys):
    rows = [{"tokens": words, "ner_tags": list(map(LABELS.index, tags))} for words, tags in SENTENCES]
    assert essence(rows, data__labels=LABELS) == essence(CLEAN)
    assert look(rows)["labels"] == ["0", "1", "3", "4"]
    assert "numbers with no names" in capsys.readouterr().err
    with pytest.raises(MacftError, match="line 1: there is no tag number 3"):
        look(rows, data__labels=LABELS[:3])

    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list(rows).cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=LABELS)))
    table.to_parquet("rows.parquet")
    assert essence("rows.parquet") == essence(CLEAN)


def test_conllu_gives_parts_of_speech_or_the_chosen_column(look):
    lines = ["# text = del mar", "1-2\tdel" + "\t_" * 8, "1\tde\tde\tADP\tSP\t_\t3\tcase\t_\t_"]
    lines += ["2\tel\tel\tDET\tDA\t_\t3\tdet\t_\t_", "3\tmar\tmar\tNOUN\tNC\t_\t0\troot\t_\t_"]
    Path("a.conllu").write_text("\n".join(lines))
    assert look("a.conllu")["examples"][0]["labels"] == ["ADP", "DET", "NOUN"]
    assert look("a.conllu", data__label_column="xpos")["examples"][0]["labels"] == ["SP", "DA", "NC"]


def test_a_column_of_a_conll_file_is_chosen_by_number(look):
    Path("a.conll").write_text("the DT B-NP O\nsea NN I-NP B-LOC\n")
    assert look("a.conll", data__label_column=2)["labels"] == ["DT", "NN"]
    assert look("a.conll", data__label_column=4)["labels"] == ["O", "B-LOC", "I-LOC"]


@pytest.mark.parametrize("text", ["Plan B\nVitamin C\n", "red sky\nat night\nall well\n\nred sky\nby day\nat night\n"])
def test_short_lines_of_text_are_not_taken_for_conll(text):
    Path("a.txt").write_text(text)
    assert list(next(read_file(Path("a.txt"), Data(train=""))).fields) == ["text"]


def test_rows_that_cannot_be_tagged_are_named(look, capsys):
    rows = [*CLEAN, {"tokens": ["a", "b"], "ner_tags": ["O"]}, {"tokens": ["a", "b"], "ner_tags": ["O", None]}]
    assert [(row["line"], row["reason"]) for row in look(rows)["skipped"]] == [
        (5, "it does not have one tag for each word"),
        (6, "a word has no tag"),
    ]
    rows = [
        {"text": "New York Times", "spans": [[0, 8, "LOC"], [0, 14, "ORG"]]},
        {"text": "in Oslo", "spans": [[4, 7, "LOC"]]},
        {"text": "in Oslo", "spans": [[3, 9, "LOC"]]},
    ]
    summary = look(rows)
    assert [example["labels"] for example in summary["examples"]] == [["B-ORG", "I-ORG", "I-ORG"], ["O", "B-LOC"]]
    notices = capsys.readouterr().err
    assert "Left out 1 span for overlapping" in notices
    assert "Widened 1 span" in notices
    assert "lies outside the text" in notices


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (CLEAN, {"task": "multilabel"}, "Set task=tag"),
        ([*CLEAN, {"tokens": ["a", "b"], "ner_tags": ["O", "PER"]}], {}, "line 5: the tag 'PER' has no prefix"),
        (CLEAN, {"data__labels": LABELS[:3]}, "line 1: the label 'PER' is not one of LOC"),
        (CLEAN[3:], {"task": "tag"}, "every word has the tag O"),
        ([{"tokens": ["a", "b"], "ner": [[0, 1, "X"]]}], {}, "need a column of text"),
    ],
)
def test_refusals(rows, settings, message, look):
    with pytest.raises(MacftError, match=message):
        look(rows, **settings)


def test_a_line_with_too_many_columns_is_named(look):
    Path("a.conll").write_text("a\tO\nb\tB-X\nc\tO\td\tO\n")
    with pytest.raises(MacftError, match="line 3: this line has 4 columns"):
        look("a.conll")


def test_any_sequence_of_tags_has_seqevals_entities():
    names = ["O", *(f"{prefix}-{name}" for prefix in "BIES" for name in ("a", "b-c"))]
    tags = parse_tags(names)
    sequence = random.Random(0).choices(names, k=5000)
    spans = find_spans([tags[name] for name in sequence])
    assert [(span.label, span.start, span.end - 1) for span in spans] == get_entities(sequence)
