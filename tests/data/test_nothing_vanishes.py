"""Whatever a row holds reaches its example, is named as unused, or stops the run."""

import json
import re

import numpy as np
import pytest

import macft
from tests.support import runs, samples
from tests.support.samples import assistant, user

CHAT = [user("Name a sea."), assistant("The Baltic.")]
OFF = [{"weight": 0}, {"weight": "0.0"}, {"train_on_turn": False}, {"Train": "no"}, {"training": False}]
OFF += [{"loss_mask": 0}, {"step_loss_mask": 0}, {"trainable": False}, {"masked": True}, {"skip_loss": True}]
OFF += [{"loss": False}, {"loss-weight": 0}, {"ignore": 1}, {"do_not_train": "TRUE"}]


def trained(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


def unused(summary):
    return [(entry["what"], entry["line"], entry["rows"]) for entry in summary["unused"]]


def test_a_turn_that_is_marked_in_any_spelling_is_context(shown):
    rows = [{"messages": [CHAT[0], assistant("Wrong.", **flag), *CHAT]} for flag in OFF]
    rows += [{"messages": [CHAT[0], assistant("Wrong."), *CHAT], "loss_mask": [0, 0, 0, 1]}]
    texts = shown(rows)
    assert list(map(trained, texts)) == [["The Baltic.<|im_end|>"]] * len(rows)
    assert all("Wrong." in t for t in texts)


def test_a_turn_that_is_marked_to_be_trained_is(shown):
    flags = [{"weight": 1}, {"train_on_turn": True}, {"masked": False}, {"weight": None}]
    assert len(set(shown([{"messages": [CHAT[0], CHAT[1] | flag]} for flag in [{}, *flags]]))) == 1


@pytest.mark.parametrize("flag", [{"mask": 1}, {"train": "maybe"}, {"weight": -1}])
def test_a_flag_that_could_mean_either_stops_the_run(flag, look):
    with pytest.raises(macft.MacftError, match=r"line 2: .*weight=0"):
        look([{"messages": CHAT}, {"messages": [CHAT[0], CHAT[1] | flag]}])


@pytest.mark.parametrize(
    ("row", "what"),
    [
        ({"question": "Who?", "passage": "The tenant signed.", "answer": "The tenant."}, "the column passage"),
        ({"text": "Fine", "label": "good", "title": "A stay"}, "the column title"),
        ({"prompt": "Who?", "chosen": "Me", "rejected": "You", "margin": 2}, "the column margin"),
        ({"messages": [CHAT[0] | {"name": "Ann"}, CHAT[1]]}, "the key name of a message"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "the size of a weight that is neither 0 nor 1"),
        ({"messages": [*CHAT, CHAT[0]]}, "messages after the last answer that is trained"),
        ({"messages": [{"role": "system", "content": "A"}, *CHAT], "system": "B"}, "the system column"),
        ({"messages": [user([{"type": "text", "text": "Hi", "lang": "en"}]), CHAT[1]]}, "the key lang of a message"),
    ],
)
def test_what_is_left_out_is_named_once(row, what, look, capsys):
    ((description, line, rows),) = unused(look([row, row | ({"label": "bad"} if "label" in row else {})]))
    assert what in description
    assert (line, rows) == (1, 2)
    assert capsys.readouterr().err.count(what) == 1


@pytest.mark.slow
def test_the_command_and_the_report_list_what_was_not_used(train, llama, tmp_path):
    path = samples.write_rows(tmp_path / "rows.jsonl", [row | {"<b>source": "a ship"} for row in samples.chats()])
    assert "line 1: the column <b>source (24 rows" in runs.macft_cli("data", f"model={llama}", f"data.train={path}").out
    assert "the column &lt;b&gt;source" in (train(data__train=path, report=True) / "report.html").read_text()


def test_a_key_that_first_appears_late_counts(look, monkeypatch):
    monkeypatch.setattr("macft.data.reading.shapes.SAMPLE_ROWS", 3)
    plain = [{"instruction": f"Add {number}", "output": "Done"} for number in range(6)]
    late = {"instruction": "Add", "input": "2 and 3", "system": "Be exact.", "output": "5", "grade": "A"}
    summary = look([*plain, late])
    alone = look([late])
    assert summary["examples"][-1]["tokens"] == alone["examples"][0]["tokens"]
    assert unused(summary) == [("the column grade", 7, 1)]
    flags = [{"text": "A", "sea": number % 2, "sky": 1} for number in range(6)] + [{"text": "B", "food": 1}]
    assert look(flags)["labels"] == ["food", "sea", "sky"]


@pytest.mark.parametrize("name", ["gptoss", "gemma3", "qwen2_5", "llama3_2"])
def test_a_second_system_message_reaches_the_prompt(name, chat_model, shown):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT, {"role": "system", "content": "Now in French."}]
    last = shown([{"messages": [*chat, user("Again."), assistant("La Baltique.")]}], model=chat_model(name))[-1]
    assert last.index("Be brief.") < last.index("The Baltic.") < last.index("Now in French.") < last.index("Baltique")


def test_a_template_that_drops_a_message_stops_the_run(look, tmp_path):
    (tmp_path / "last.jinja").write_text("{% for m in messages[-2:] %}{{ m.content }}<|im_end|>{% endfor %}")
    with pytest.raises(macft.MacftError, match=r"line 1: .* drops .*plain-tools"):
        look([{"prompt": [*CHAT, user("Again.")], "completion": "No."}], data__chat_template=tmp_path / "last.jinja")


@pytest.mark.parametrize("key", ["examples", "data", "items"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_rows_own_list_does_not_replace_it(key, count, shown):
    row = {"prompt": "Mouse?", "completion": "mice", key: [{"prompt": "Ox?", "completion": "oxen"}]}
    texts = shown("rows.jsonl", (json.dumps(row) + "\n") * count)
    assert list(map(trained, texts)) == [["mice<|im_end|>"]] * count


def test_the_order_of_a_messages_keys_does_not_matter(shown):
    turned = [dict(reversed(message.items())) for message in CHAT]
    expected = shown([{"messages": CHAT}])
    assert shown("bare.jsonl", (json.dumps(turned) + "\n") * 2) == expected * 2
    assert shown([{"prompt": json.dumps(turned[:1]), "completion": json.dumps(turned[1:])}]) == expected


@pytest.mark.parametrize("answer", [{"city": "Tromsø", "role": None, "count": 2}, [{"item": "lamp"}], ["a", "b"]])
def test_an_answer_that_is_an_object_is_json_text(answer, shown):
    (text,) = shown([{"prompt": "Extract", "completion": answer}])
    assert trained(text) == [json.dumps(answer, ensure_ascii=False) + "<|im_end|>"]


@pytest.mark.parametrize(
    "form", ["\n\nHuman: {}\n\nAssistant: {}", "User: {}\nAssistant: {}", "### Human: {}### Assistant: {}"]
)
def test_transcripts_are_chats(form, look):
    pair = {"chosen": form.format("Name a sea.", "The Baltic."), "rejected": form.format("Name a sea.", "No.")}
    expected = look([{"prompt": "Name a sea.", "chosen": "The Baltic.", "rejected": "No."}])["examples"]
    assert look([pair])["examples"] == expected
    assert look([{"conversation": pair["chosen"]}])["examples"][0]["tokens"] == expected[0]["tokens"]


def test_flags_may_stand_for_a_row_or_for_each_answer(look, shown):
    twice = [CHAT[0], assistant("Wrong."), *CHAT]
    rows = [{"messages": twice, "loss_mask": [0, 1]}, {"messages": [CHAT[0], twice[1] | {"label": False}, *CHAT]}]
    assert list(map(trained, shown(rows))) == [["The Baltic.<|im_end|>"]] * 2
    summary = look([{"messages": CHAT, "weight": 1}, {"messages": twice, "weight": 0}])
    assert [entry["line"] for entry in summary["skipped"]] == [2]
    assert not summary["unused"]


@pytest.mark.parametrize("value", [["apple", "pear"], ["apple"], [{"type": "file", "name": "a.txt"}]])
def test_a_list_in_a_message_is_json_text(value, shown, chat_model):
    call = assistant("", tool_calls=[{"name": "find", "arguments": {}}])
    (text,) = shown(
        [{"messages": [CHAT[0], call, {"role": "tool", "content": value}, assistant(value)]}],
        model=chat_model("qwen2_5"),
    )
    assert text.count(json.dumps(value)) == 2


def test_results_are_in_their_calls_order_and_in_one_pair_of_tags(shown, chat_model):
    calls = [{"id": city, "name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    results = [
        {"role": "tool", "tool_call_id": city, "content": text} for city, text in (("Oslo", "4"), ("Rome", "20"))
    ]
    stored = [results[1], results[0] | {"content": "<tool_response>\n4\n</tool_response>"}]
    rows = [
        {"messages": [CHAT[0], assistant("", tool_calls=calls), *tool_messages, CHAT[1]]}
        for tool_messages in (results, stored)
    ]
    assert len(set(shown(rows, model=chat_model("qwen2_5")))) == 1


@pytest.mark.parametrize(
    "text",
    [
        "User: Hi\n\nAssistant: Yes\nUser: Code\n\nAssistant:\n    pass\nSystem: Linux",
        "USER: Hi ASSISTANT: Yes</s>USER: Code ASSISTANT:\n    pass\nSystem: Linux</s>",
    ],
)
def test_a_transcript_never_trains_the_users_words(text, shown, look):
    assert trained(shown([{"chat": text}])[0]) == ["Yes<|im_end|>", "    pass\nSystem: Linux<|im_end|>"]
    (carried,) = shown([{"prompt": "Human: Hi\n\nAssistant:", "completion": " Yes\n\nHuman: More\n\nAssistant: No"}])
    assert trained(carried) == ["Yes<|im_end|>", "No<|im_end|>"]
    with_tool = "USER: Hi\n\nASSISTANT: <functioncall>\n\nFUNCTION RESPONSE: 4\n\nASSISTANT: It is 4."
    assert "two answers in a row" in look([{"chat": text}, {"chat": with_tool}])["skipped"][0]["reason"]


def test_tables_as_numpy_and_pandas_print_them(shown):
    chat = [user("Is } { text?"), assistant("It's so.")]
    assert shown([{"messages": str(np.array(chat))}]) == shown([{"messages": chat}])
    rows = [{"prompt": "Sea?", "completion": "Baltic"}, {"prompt": "River?", "completion": "Danube"}]
    assert shown("rows.json", json.dumps({key: [row[key] for row in rows] for key in rows[0]})) == shown(rows)
