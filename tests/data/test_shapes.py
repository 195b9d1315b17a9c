"""Recognising what rows are, and refusing to guess."""

import random

import pytest
import transformers

import macft
from tests.support import runs, samples, tiny
from tests.support.runs import essence

QUESTION = "Name the sea."
CONTEXT = "It is the largest."
ANSWER = "The Pacific."
WHOLE = f"{QUESTION}\n\n{CONTEXT}"
CHAT = [{"role": "user", "content": WHOLE}, {"role": "assistant", "content": ANSWER}]
SAME_CHAT = [
    {"conversations": [{"from": "Human", "value": WHOLE}, {"from": "GPT", "value": ANSWER}], "id": "7"},
    {"messages": [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]},
    {"messages": [*CHAT, {"role": "user", "content": "Thanks"}]},
    {"instruction": QUESTION, "input": CONTEXT, "output": ANSWER, "text": "Below is an instruction"},
    {"instruction": QUESTION, "context": CONTEXT, "response": ANSWER, "category": "open_qa"},
    {"prompt": WHOLE, "completion": ANSWER},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {"Question": WHOLE, "Answer": ANSWER + "<|im_end|>"},
]


def test_each_shape_of_one_chat_alone_and_mixed(look):
    (expected,) = essence(look([{"messages": CHAT}]))[2]
    assert [essence(look([row]))[2] for row in SAME_CHAT] == [[expected]] * 8
    assert essence(look(SAME_CHAT))[2] == [expected] * 8
    assert essence(look([{"q": WHOLE, "a": ANSWER}], data__prompt_column="Q", data__completion_column="a"))[2] == [
        expected
    ]


def test_developer_is_system_and_a_weight_of_0_is_context(look):
    as_system = essence(look([{"system": "Be brief.", "messages": CHAT}]))
    assert essence(look([{"messages": [{"role": "developer", "content": "Be brief."}, *CHAT]}])) == as_system
    unweighted = essence(look([{"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT]}]))
    assert (
        unweighted
        == essence(look([{"prompt": [*CHAT, CHAT[0]], "completion": CHAT[1:]}]))
        != essence(look([{"messages": CHAT * 2}]))
    )


def test_rows_with_nothing_to_train_are_counted_by_line(look, capsys):
    image = [{"role": "user", "content": [{"type": "image_url"}]}, CHAT[1]]
    rows = [
        CHAT,
        [CHAT[0], {"role": "assistant", "content": None}],
        CHAT[:1],
        image,
        [CHAT[0] | {"content": "\ud83d"}, CHAT[1]],
        CHAT,
    ]
    summary = look([{"messages": messages} for messages in rows])
    assert summary["rows"]["train"] == 2
    assert [entry["line"] for entry in summary["skipped"]] == [2, 3, 4, 5]
    assert [entry["line"] for entry in summary["duplicates"]] == [6]
    assert "an answer is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"messages": CHAT}, {"messages": [{"role": "narrator", "content": "x"}]}],
            "line 2: the role 'narrator' is unknown",
        ),
        ([{"text": "a", "liked": i % 2} for i in range(6)], "data.label_column=liked"),
        ([{"question": "a", "answer": "b", "label": 1}], "SFT would learn the bad answers"),
        ([{"text": "a", "review": "b", "label": 1}], "data.text_column"),
        ([{"text": "a", "label": 1, "category": 2}], "data.label_column"),
        ([{"text": "a", "label": name} for name in ("Food, Drink", "Food, Pets", "Toys")], "one name or several"),
        ([{"text": "a", "labels": marks} for marks in ([0, 1, 0], [0, 1])], "differ in length"),
        ([{"text": "a", "label": "only"}] * 2, "at least two labels"),
    ],
)
def test_no_guess_between_two_readings(rows, message, look):
    with pytest.raises(macft.MacftError, match=message):
        look(rows)


def test_each_way_of_writing_several_labels(look):
    names = ["card", "fee", "loan"]
    chosen = [["card", "fee"], ["loan"], [], ["card", "loan"], ["card"]]
    marks = [[int(name in labels) for name in names] for labels in chosen]

    def read(values, **changes):
        return essence(
            look(
                [{"text": f"row {i}"} | (v if isinstance(v, dict) else {"labels": v}) for i, v in enumerate(values)],
                **changes,
            )
        )

    expected = read(chosen)
    assert expected[:2] == ("multilabel", names)
    assert [example[2] for example in expected[2]] == chosen
    for join in (str, lambda labels: str(labels).replace(",", ""), "|".join, ", ".join, lambda labels: labels or {}):
        assert read([join(labels) for labels in chosen]) == expected
    assert (
        read([dict(zip(names, row)) for row in marks])
        == read([dict(zip(names, map(str, map(bool, row)))) for row in marks])
        == expected
    )
    assert read(marks, data__labels=names) == read([str(row) for row in marks], data__labels=names) == expected
    assert read(marks)[:2] == ("multilabel", ["0", "1", "2"])


def test_labels_stay_as_typed(llama, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\na,no\nb,yes\nc,NA\nd,null\ne,007\n")
    (tmp_path / "recipe.yaml").write_text(
        f"model: {llama}\ndata:\n  train: rows.csv\n  labels: [yes, no, NA, null, 007]\n"
    )
    assert runs.macft_cli("data", "recipe.yaml", "--json").json["labels"] == ["yes", "no", "NA", "null", "007"]


def test_labels_that_differ_in_case_or_spaces_are_named(look, capsys):
    rows = [{"text": "a", "label": label} for label in ("spam", "spam", "Spam", "spam ", "ham")]
    assert look(rows)["label_counts"] == {"ham": 1, "spam": 4}
    assert "'spam', 'Spam', 'spam ' differ only in letter case, spaces" in capsys.readouterr().err
    assert look(rows, data__labels=["spam", "Spam", "ham"])["label_counts"] == {"spam": 3, "Spam": 1, "ham": 1}
    assert look([{"text": "a", "label": label} for label in (10, 2.0, "2", -1)])["labels"] == ["-1", "2", "10"]


def test_the_validation_split_is_stratified(look):
    rows = [
        {"text": f"row {i}", "label": "rare" if i % 10 == 0 else "single" if i == 1 else "common"} for i in range(100)
    ]
    for seed in range(5):
        assert look(rows, data__valid=0.2, seed=seed)["label_counts"] == {"common": 71, "rare": 8, "single": 1}


def test_long_plain_text_is_split_with_every_token_trained_once(look, llama):
    text = "The ship sailed on through the night. " * 20
    summary = look([{"text": text}], data__max_length=50)
    tokens = transformers.AutoTokenizer.from_pretrained(llama)(text).input_ids
    trained = [token for e in summary["examples"] for token, wanted in zip(e["tokens"], e["trained"]) if wanted]
    assert trained == [*tokens[1:], 2]
    assert summary["split"] == 1
    assert max(len(e["tokens"]) for e in summary["examples"]) == 50


def test_long_chats_are_cut_or_skipped_with_a_count(look, capsys):
    long = "The ship sailed on. " * 30
    rows = [{"prompt": "Hi", "completion": long}, {"prompt": long, "completion": "Hi"}]
    summary = look(rows, data__max_length=40)
    assert summary["cut"] == 1
    assert [entry["line"] for entry in summary["skipped"]] == [2]
    assert summary["examples"][0]["tokens"][-1] != 2
    assert "Cut 1 text to 40 tokens" in capsys.readouterr().err
    needed = len(look(rows[1:])["examples"][0]["tokens"])
    with pytest.raises(macft.MacftError, match=f"No answer fits.*data.max_length={needed}"):
        look(rows[1:], data__max_length=40)


def test_a_text_past_the_models_context_is_cut_and_keeps_its_frame(look, tiny_model, capsys):
    summary = look(
        [{"text": "sea " * 2000, "label": 0}, {"text": "sky", "label": 1}],
        model=tiny_model("roberta"),
        data__max_length=5000,
    )
    tokens = summary["examples"][0]["tokens"]
    assert (len(tokens), tokens[0], tokens[-1]) == (
        1022,
        0,
        2,
    )
    assert "Cut 1 text to 1,022 tokens: by " in capsys.readouterr().err


@pytest.mark.slow
def test_rows_of_any_json_give_examples_or_a_clear_error(llama):
    from macft.models.base import open_model
    from macft.recipe_files import load_recipe
    from macft.tasks.datasets.dataset import prepare_dataset, read_data

    chance = random.Random(0)
    model = open_model(str(llama))
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    tools = {"messages": [CHAT[0], call, {"role": "tool", "content": "1"}, CHAT[1]], "tools": [{"name": "f"}]}
    seeds = [
        *SAME_CHAT,
        tools,
        tools,
        *samples.pairs(2),
        *samples.labelled(2),
        *samples.multilabelled(2),
        *tiny.corpus()[:1],
    ]

    def damaged(value):
        if chance.random() < 0.12:
            return chance.choice(
                [None, 3, 0.5, True, "", "[", "[1]", [], {}, [[]], [None], {"role": {}}, [{"type": []}], "\udc00"]
            )
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items() if chance.random() > 0.05}
        return [damaged(item) for item in value] if isinstance(value, list) else value

    for _ in range(1200):
        row = chance.choice(seeds)
        rows = chance.sample([row, {key: damaged(value) for key, value in row.items()}], 2)
        try:
            recipe = load_recipe({"model": llama, "data.train": rows, "data.chat_template": "plain-tools"})
            assert len(prepare_dataset(recipe, read_data(recipe, model, None, None)).train)
        except macft.MacftError as error:
            assert 10 < len(str(error)) < 1000


def test_a_label_is_the_same_in_any_unicode_form_or_with_a_full_stop(look):
    spellings = ["café", "café", "cafe\u0301", "café.", "ｃａｆé", "1.5", "15"]
    assert look([{"text": "tea", "label": label} for label in spellings])["labels"] == ["1.5", "15", "café"]


def test_0_and_1_in_any_spelling_and_a_stray_value_among_them(look):
    table = "text,a,b,c\ntea,1.00,0,TRUE\nsea,0,1e0,0\nsky,0,0,{}\n```\n"
    assert [row["labels"] for row in look("clean.csv", table.format(""))["examples"]] == [["a", "c"], ["b"], []]
    with pytest.raises(macft.MacftError, match="line 4: the column c should hold 0 or 1, not 'n/a'"):
        look("stray.csv", table.format("n/a"))


def test_a_chat_with_an_empty_question_is_skipped(look):
    summary = look([{"messages": CHAT}, {"messages": [{"role": "user", "content": None}, CHAT[1]]}])
    assert [(entry["line"], entry["reason"]) for entry in summary["skipped"]] == [(2, "a user's message is empty")]
