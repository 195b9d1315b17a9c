"""Rows that would be trained as something that they are not."""

import pytest

from macft import MacftError
from tests.support import samples
from tests.support.samples import assistant, user

TEXTS = ["the sea is wide", "a red sky", "tea and bread", "fair winds to you"]
PICTURE = {"bytes": "x", "path": None}


def labelled(labels, column="label"):
    return [{"text": text, column: label} for text, label in zip(TEXTS, labels)]


REFUSED = {
    "image files": ([{"prompt": "What is it?", "completion": "A cat.", "image": "cat.PNG"}], "images"),
    "embedded images": ([{"messages": [user("What is it?"), assistant("A cat.")], "images": [PICTURE]}], "images"),
    "kto": ([{"prompt": "Hi", "completion": text, "label": i % 2 == 0} for i, text in enumerate(TEXTS)], "task=kto"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_they_are_refused_by_name(kind, look):
    rows, phrase = REFUSED[kind]
    with pytest.raises(MacftError, match=phrase) as refusal:
        look(rows)
    assert "task=sft" not in str(refusal.value)


def test_rows_that_only_look_like_them_are_read(look):
    assert look(labelled([1.0, 2.0, 3.0, 1.0]))["task"] == "classify"
    assert look(labelled([0.5, 1.5, 0.5, 1.5]), task="classify")["labels"] == ["0.5", "1.5"]
    assert look(labelled([[0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]], "labels"))["task"] == "multilabel"
    assert look([row | {"text_pair": "so"} for row in labelled("abab")], data__text_column="text")["task"] == "classify"
    assert look([{"prompt": "Hi", "completion": "Ho", "image": None}])["rows"]["train"] == 1


def test_each_file_has_a_shape_of_its_own(shown, tmp_path):
    files = {
        "a.jsonl": {"prompt": "A tree?", "completion": "An oak."},
        "b.jsonl": {"instruction": "A river?", "output": "The Nile."},
        "c.jsonl": {"question": "A sea?", "answer": "The Baltic."},
    }
    paths = [samples.write_rows(tmp_path / name, [row]) for name, row in files.items()]
    assert shown(paths) == [text for path in paths for text in shown(path)]


def test_a_prompt_that_an_answer_repeats_is_there_once_or_the_row_is_skipped(look, shown):
    question = user("Is it open?")
    system = {"role": "system", "content": "Be polite."}
    plain = {"prompt": "Is it open?", "chosen": "Yes.", "rejected": "No."}
    assert shown([plain | {"chosen": [question, assistant("Yes.")]}]) == shown([plain])
    one_sided = plain | {"chosen": [system, question, assistant("Yes.")], "rejected": [question, assistant("No.")]}
    assert [entry["line"] for entry in look([plain, one_sided])["skipped"]] == [2]


def test_grpo_compares_with_the_answer_column_and_not_with_the_chats_last_turn(shown):
    rows = [{"messages": [user("6 times 7?"), assistant("Maybe 41.")], "ground_truth": "42"}]
    (text,) = shown(rows, task="grpo", reward="number")
    assert text.endswith("assistant\n⟦42<|im_end|>⟧")
    assert "41" not in text


def test_an_answer_that_the_prompt_has_begun_is_continued(shown):
    rows = [{"prompt": [user("6 times 7?"), assistant("Working it out:")], "answer": " 42"}]
    for changes in ({}, {"task": "grpo", "reward": "number"}):
        assert shown(rows, **changes)[0].endswith("assistant\nWorking it out:⟦ 42<|im_end|>⟧")
