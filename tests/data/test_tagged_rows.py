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


def label_studio_task(row):
    """Has a cancelled annotation first, and the answer to another control among the spans."""
    choice = {"from_name": "tone", "type": "choices", "value": {"choices": ["calm"]}}
    annotations = [{"result": [], "was_cancelled": True}, {"result": [choice, *row["result"]]}]
    return {"data": {"note": row["text"], "page": 1}, "annotations": annotations}


def span_for_each_word(words, tags):
    ends = [len(" ".join(words[:count])) for count in range(1, len(words) + 1)]
    spans = [[end - len(word), end, tag] for word, tag, end in zip(words, tags, ends)]
    return {"text": " ".join(words), "spans": spans}


def by_label(spans_of):
    """`spans_of` takes a text, and the start and the end of each of its spans with one label."""
    rows = []
    for row in with_spans("slots", lambda _, *span: span):
        places = {}
        for start, end, name in row["slots"]:
            places.setdefault(name, []).append((start, end))
        rows.append(row | {"slots": {name: spans_of(row["text"], each) for name, each in places.items()}})
    return rows


def word_rows(**sentence_columns):
    """Returns a row for each word, with its sentence's number in these columns, or else an empty row after each."""
    rows = []
    for number, sentence in enumerate(SENTENCES):
        rows += [dict.fromkeys(sentence_columns, number) | {"word": word, "tag": tag} for word, tag in zip(*sentence)]
        if not sentence_columns:
            rows.append({"word": None, "tag": None})
    return rows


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
    "label studio's other annotations": list(map(label_studio_task, with_spans("result", label_studio_span))),
    "a span for each word": [span_for_each_word(*sentence) for sentence in SENTENCES],
    "values beside offsets": with_spans(
        "entities", lambda _, start, end, name: {"span": [start, end], "entity": name, "value": {"to": 1}}
    ),
    "by label": by_label(lambda _, places: list(map(list, places))),
    "by label and text": by_label(lambda text, places: {text[start:end]: [[start, end - 1]] for start, end in places}),
    "spacy's tuples": [(row["text"], {"entities": row["label"]}) for row in with_spans("label", lambda _, *span: span)],
    "an unusual name": [{"tokens": words, "pos": ["NN"] * len(words), "entity": tags} for words, tags in SENTENCES],
    "words between empty rows": word_rows(),
    "words with a sentence": word_rows(sentence=True),
}


def conll(line, between="\n", before=""):
    sentences = ["".join(line(number, *pair) + "\n" for number, pair in enumerate(zip(*each), 1)) for each in SENTENCES]
    return before + between.join(sentences)


NUMBERED_LINES = "".join("{id}\t{word}\t{tag}\n".format(**row) for row in word_rows(id=True))
FILES = {
    "a.conll": conll(lambda _, word, tag: f"{word}\t{tag}", between="\t\n"),
    "eng.train": conll(lambda _, word, tag: f"{word} NN B-NP {tag}", before="-DOCSTART- -X- -X- O\n\n"),
    "aligned.txt": conll(lambda _, word, tag: f"{word:10} {tag}\r", between="\r\n\r\n"),
    "header.tsv": conll(lambda _, word, tag: f"{word}\t{tag}", before="\ufeffWord\tLabel\n"),
    "numbered.iob2": conll(lambda number, word, tag: f"{number}\t{word}\t{tag}\t-\t-", between="\n# text = a b\n"),
    "deu.train": conll(lambda _, word, tag: f"{word} {word} NN I-NC {tag}"),
    "tags first.bio": conll(lambda _, word, tag: f"{tag}\t{word}"),
    "named.tsv": conll(lambda _, word, tag: f"{word}\tNN\t{tag}", before="word\tpos\tentity\n"),
    "sentence and word.conll": conll(lambda number, word, tag: f"7-{number}\t{word}\t{tag}"),
    "sentence ids.tsv": "sentence_id\tword\ttag\n" + NUMBERED_LINES,
    "sentence ids.txt": NUMBERED_LINES,
    "empty rows.csv": conll(lambda _, word, tag: '"{}",{}'.format(word.replace('"', '""'), tag), ",\n", "Word,Tag\n"),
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


def test_the_json_files_of_spacy_and_rasa(essence):
    pairs = FORMS["spacy's tuples"]
    files = [
        json.dumps(pairs),
        "\n".join(map(json.dumps, pairs)),
        json.dumps({"classes": ["PER", "LOC"], "annotations": [*pairs, None]}),
        json.dumps({"rasa_nlu_data": {"common_examples": FORMS["objects"]}}),
    ]
    for content in files:
        Path("rows.json").write_text(content)
        assert essence("rows.json") == essence(CLEAN)


@pytest.mark.parametrize("tags", [SENTENCES[0][1], [3, 4, 0, 1, 1, 0]])
def test_a_file_of_one_row_is_no_table_of_words(tags, essence):
    Path("one.jsonl").write_text(json.dumps({"tokens": SENTENCES[0][0], "labels": tags}))
    assert essence("one.jsonl", task="tag", data__labels=LABELS) == essence(CLEAN[:1])


def test_a_table_of_words_may_begin_with_a_name_and_have_an_index(essence):
    cells = [("New York", "B-LOC"), ("won", "O"), (None, None), ("Ana", "B-PER"), ("left", "O")]
    rows = [{"index": index, "word": word, "tag": tag} for index, (word, tag) in enumerate(cells)]
    sentences = [
        {"tokens": ["New York", "won"], "tags": ["B-LOC", "O"]},
        {"tokens": ["Ana", "left"], "tags": ["B-PER", "O"]},
    ]
    assert essence(rows) == essence(sentences)


def test_words_to_classify_stay_rows_of_their_own(look):
    rows = [{"id": number // 4, "word": f"w{number}", "label": "OX"[number % 2]} for number in range(8)]
    assert len(look(rows, task="classify")["examples"]) == 8


def test_offsets_that_count_an_emoji_twice_show_by_the_words_that_they_cut(essence):
    text = "😀😀 Ana left"
    assert essence([{"text": text, "label": [[5, 8, "PER"]]}]) == essence([{"text": text, "label": [[3, 6, "PER"]]}])


def test_offsets_that_count_a_windows_line_break(essence):
    Path("rows.csv").write_bytes(b'text,label\r\n"Hi\r\n\r\nso\r\nAna left","[[10, 13, ""PER""]]"\r\n')
    clean = essence([{"text": "Hi\n\nso\nAna left", "label": [[7, 10, "PER"]]}])
    assert essence("rows.csv") == clean
    quoted = {"start": 3, "end": 9, "text": "Ana\\nLi", "labels": ["PER"]}
    assert essence([{"text": "Hi Ana\nLi", "label": [quoted]}])[1] == ["O", "B-PER", "I-PER"]


def test_rows_that_nobody_has_accepted_do_not_teach_that_they_have_no_entity(look):
    tasks = FORMS["label studio"][:1] * 3
    tasks[1] = tasks[1] | {"annotations": []}
    tasks[2] = tasks[2] | {"annotations": [{"result": [], "was_cancelled": True}]}
    assert [row["line"] for row in look(tasks)["skipped"]] == [2, 3]
    rows = [row | {"answer": answer} for row, answer in zip(FORMS["objects"], ["accept", "reject", "ignore", "accept"])]
    assert [row["line"] for row in look(rows)["skipped"]] == [2, 3]


def test_a_span_is_left_out_only_for_one_that_is_kept(look):
    rows = [{"text": "a b c d e f g", "spans": [[0, 3, "A"], [2, 7, "B"], [6, 13, "C"]]}]
    assert look(rows)["examples"][0]["labels"] == ["B-A", "I-A", "O", "B-C", "I-C", "I-C", "I-C"]


def test_a_space_among_characters_is_kept(essence):
    Path("a.conll").write_text("## 1\t서울 역\n서\tB-LOC\n울\tI-LOC\n \tO\n역\tO\n", encoding="utf-8")
    assert essence("a.conll") == essence([{"text": "서울 역", "spans": [[0, 2, "LOC"]]}])


def test_a_hashtag_with_a_plain_tag_is_no_comment(look):
    Path("a.conll").write_text("# id 1\ngo\tVB\n#team\tHT\n\n#win\tHT\nnow\tRB\n")
    assert look("a.conll")["examples"][1]["labels"] == ["HT", "HT", "RB"]


def test_chinese_words_are_joined_whatever_tags_a_row_has(essence):
    words = [["北京", "上海"], ["在", "北京"]]
    bioes = [{"tokens": each, "tags": tags} for each, tags in zip(words, [["S-LOC", "S-LOC"], ["O", "S-LOC"]])]
    bio = [{"tokens": each, "tags": tags} for each, tags in zip(words, [["B-LOC", "B-LOC"], ["O", "B-LOC"]])]
    assert essence(bioes) == essence(bio)


def test_numbers_for_plain_tags_give_a_head_of_plain_tags(essence):
    names = ["VERB", "NOUN", "ADJ"]
    numbers = [{"tokens": ["old", "red", "ships", "sail"], "upos": [2, 2, 1, 0]}]
    named = [{"tokens": ["old", "red", "ships", "sail"], "upos": ["ADJ", "ADJ", "NOUN", "VERB"]}]
    assert essence(numbers, data__labels=names) == essence(named, data__labels=names)
    assert essence(numbers + named, data__labels=names) == essence(named + named, data__labels=names)


@pytest.mark.parametrize(
    ("tags", "message"),
    [(["Other", "Other", "Other", "PER"], "rename it to O"), (["O", "N", "N", "V"], "If O is a tag like the others")],
)
def test_a_scheme_that_the_name_o_may_have_misled_is_pointed_out(tags, message, look, capsys):
    look([{"tokens": list("abcd"), "tags": tags}])
    assert message in " ".join(capsys.readouterr().err.split())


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
        ([{"text": "Mara flew to Oslo", "spans": [[3, 4, "LOC"]]}] * 10, {}, "line 1: the span 'a' begins inside"),
        ([{"text": "in Oslo", "entities": [{"text": "Oslo", "label": "LOC"}]}], {"task": "tag"}, "a span should be"),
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
