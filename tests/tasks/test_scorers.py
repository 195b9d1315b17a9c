"""Each scorer's right value."""

import numpy as np
import pytest

from macft import MacftError
from macft.data.reading.rows import Row
from macft.tasks.scoring.scorers import open_scorer
from macft.tasks.scoring.user_functions import ScorerInput, TrainingProgress

ROW = Row("rows.csv", 7, {"city": "Oslo", "tags": ["a"]})


@pytest.mark.parametrize(
    ("name", "answer", "expected", "score"),
    [
        ("exact", " Oslo\n", "Oslo", 1),
        ("exact", "oslo", "Oslo", 0),
        ("exact", "cafe\u0301", "café", 1),
        ("contains", "It is OSLO, I think.", "Oslo", 1),
        ("contains", "Os", "Oslo", 0),
        ("contains", "", "Oslo", 0),
        ("contains", "I do not know", "no", 0),
        ("contains", "No, never.", "no", 1),
        ("contains", "I can't", "can", 0),
        ("contains", "2.5 or -5 or 15", "5", 0),
        ("contains", "नमस्ते", "नम", 0),
        ("contains", "答案是东京。", "东京", 1),
        ("contains", "Use C++.", "c++", 1),
        ("number", "3 boxes make $1,200.50.", "#### 1200.5", 1),
        ("number", "It is 18.", "18", 1),
        ("number", "10-3", "3", 1),
        ("number", "so −4", "-4", 1),
        ("number", "-$4", "4", 0),
        ("number", "1,2,3", "3", 1),
        ("number", "about .5", "0.50", 1),
        ("number", "12345678901234567891", "12345678901234567890", 0),
        ("number", "none", "0", 0),
        ("json", '```json\n{"b": [1.0], "a": null}\n```', '{"a":null,"b":[1]}', 1),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": "1"}', '{"a": 1}', 0),
        ("json", "{", "null", 0),
        ("json", "null", "null", 1),
        ("json", "[" * 100_000, "[]", 0),
        ("f1", "The sea, the SEA!", "the sea", 2 / 3),
        ("f1", "东京很大", "东京", 2 / 3),
        ("f1", "नमस्ते दुनिया", "नमस्ते", 2 / 3),
        ("f1", "-2.5", "5.2", 0),
        ("F1", "", "sea", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_scorer_compares_with_the_rows_own_answer(name, answer, expected, score):
    assert open_scorer(name)(answer, expected, None) == pytest.approx(score)


def test_a_function_gets_the_answer_and_a_copy_of_the_row(tmp_path):
    (tmp_path / "my checks.py").write_text(
        "def has(answer, row):\n    row['tags'].clear()\n    return row['city'] in answer\n"
    )
    assert open_scorer("my checks.py:has")("In Oslo", None, ROW) == 1
    assert ROW.fields["tags"] == ["a"]
    assert open_scorer(lambda *_: np.float32(2.5))("", None, ROW) == 2.5
    assert [path.name for path in tmp_path.iterdir()] == ["my checks.py"]


@pytest.mark.parametrize("result", [None, "1", float("nan"), float("inf"), [1], KeyError("town")], ids=repr)
def test_a_function_that_fails_names_the_row(result):
    def check(answer, row):
        if isinstance(result, Exception):
            raise result
        return result

    with pytest.raises(MacftError, match=r"rows\.csv, line 7: the scorer check (gave|raised KeyError)"):
        open_scorer(check)("", None, ROW)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("exakt", "Unknown scorer 'exakt'. Did you mean 'exact'"),
        ("a.py", "FILE.py:NAME"),
        ("b.py:f", "no file"),
        ("a.py:chek", "Did you mean check"),
        ("bad.py:f", "SyntaxError"),
    ],
)
def test_a_scorer_that_is_not_there_is_refused(name, phrase, tmp_path):
    (tmp_path / "a.py").write_text("def check(answer, row): return 1")
    (tmp_path / "bad.py").write_text("def f(:")
    with pytest.raises(MacftError, match=phrase):
        open_scorer(name)


def test_a_function_may_import_the_file_beside_it(tmp_path):
    (folder := tmp_path / "own").mkdir()
    (folder / "marks_beside.py").write_text("FULL = 7")
    (folder / "mine.py").write_text("from marks_beside import FULL\ndef mark(answer, row): return FULL")
    assert open_scorer(f"{folder}/mine.py:mark")("", None, Row("f", 1, {})) == 7


THOUGHT = ScorerInput("4", "4", Row("rows.jsonl", 1, {"prompt": "2+2?", "n": 4}), "<think>Two twos.</think>\n4", [5, 6])


def test_a_function_can_have_the_answer_as_it_was_written():
    def asks(answer, row, raw_answer):
        return answer == "4" and raw_answer == THOUGHT.raw_answer

    def looks_for_the_tag(answer, row):
        return "</think>" in answer

    def wants_only_the_answer(answer, row):
        return answer == "4"

    assert open_scorer([asks, looks_for_the_tag, wants_only_the_answer]).scores([THOUGHT]) == [3]


def test_a_reward_function_for_trl_gets_what_trl_gives():
    calls = []

    def reward(prompts, completions, n, **kwargs):
        calls.append((prompts, completions, n, kwargs["completion_ids"], kwargs["trainer_state"].global_step))
        return [0.5, None]

    chat = [{"role": "user", "content": "3+3?"}]
    other = ScorerInput("6", None, Row("rows.jsonl", 2, {"prompt": chat}), "6", [7])
    assert open_scorer(reward).scores([THOUGHT, other], TrainingProgress(3, 10)) == [0.5, 0]
    completions = [THOUGHT.raw_answer, [{"role": "assistant", "content": "6"}]]
    assert calls == [(["2+2?", chat], completions, [4, None], [[5, 6], [7]], 3)]


def test_a_function_with_other_arguments_is_refused_before_it_is_called():
    with pytest.raises(MacftError, match=r"should take \(answer, row\)"):
        open_scorer(lambda answer: 1)
    with pytest.raises(MacftError, match="not a list of 1 rewards"):
        open_scorer(lambda completions, **_: 1.0).scores([THOUGHT])
