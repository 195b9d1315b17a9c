"""Reasoning, and the template's variables, from the data to generation and exports."""

import pytest
import transformers

import macft
from macft.data.chat.template import with_options
from tests.support import runs, samples, templates
from tests.support.samples import assistant, user

QUESTION = user("What is 6 times 7?")
REASONED = [{"messages": [QUESTION, assistant("42", reasoning_content="Six sevens.")]}]


def test_a_block_that_the_prompt_opens_is_closed_before_a_plain_answer(shown, chat_model):
    (text,) = shown([{"messages": [QUESTION, assistant("42")]}], model=chat_model("olmo3_think"))
    assert "<think>⟦</think>\n\n42" in text


def test_reasoning_turns_on_a_switch_that_is_off_by_default(look, shown, chat_model):
    model = chat_model("qwen3_5_nothink")
    plain = {"messages": [QUESTION, assistant("42")]}
    assert look([plain], model=model)["template_options"] == {}
    assert look([plain, *REASONED], model=model)["template_options"] == {"enable_thinking": True}
    first, second = shown([plain, *REASONED], model=model)
    assert "<think>\n⟦" in first
    assert second.endswith("<think>\n⟦Six sevens.\n</think>\n\n42<|im_end|>⟧")
    with pytest.raises(macft.MacftError, match=r"line 1: .*data\.template_options"):
        look(REASONED, model=model, data__template_options={"enable_thinking": False})


def test_reasoning_is_the_same_as_a_field_a_column_a_part_or_tags(shown, chat_model):
    parts = [{"type": "thinking", "thinking": "Six sevens."}, {"type": "text", "text": "42"}]
    answers = [assistant("42", thinking="Six sevens."), assistant(parts), assistant("<think>Six sevens.</think>42")]
    rows = [{"messages": [QUESTION, answer]} for answer in answers]
    rows += [{"question": QUESTION["content"], "reasoning": "Six sevens.", "answer": "42"}]
    for name in ("qwen3", "gptoss"):
        assert shown(rows, model=chat_model(name)) == shown(REASONED, model=chat_model(name)) * 4


@pytest.mark.parametrize("value", [False, 3, 0.5, None, 'a "b" %} {{ 1 }}\n\\é', [1, {"a": True}]])
def test_an_option_is_what_transformers_would_pass(value, tmp_path):
    text = "{{ option | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    render = templates.make_tokenizer(text).apply_chat_template
    twice = with_options(with_options(text, {"option": "other"}), {"option": value})
    assert render([QUESTION], chat_template=twice, tokenize=False) == render([QUESTION], tokenize=False, option=value)


def test_an_option_that_the_template_does_not_read_is_named(look, capsys):
    look(samples.chats(2), data__template_options={"enable_thinkng": False})
    assert "does not read enable_thinkng" in capsys.readouterr().err
    with pytest.raises(macft.MacftError, match="messages is no variable"):
        look(samples.chats(2), data__template_options={"messages": []})


@pytest.mark.slow
def test_options_are_saved_and_used_by_generation_and_exports(chat_model, chats, tmp_path):
    from mlx_lm.utils import load_tokenizer

    model = chat_model("qwen3")
    run = tmp_path / "run"
    words = [f"model={model}", f"data.train={chats}", f"output={run}", "train.steps=2", "machine.backend=torch"]
    assert runs.macft_cli("train", *words, "data.template_options.enable_thinking=False").status == 0
    stock = transformers.AutoTokenizer.from_pretrained(model)
    expected = stock.apply_chat_template([QUESTION], add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert expected != stock.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    with macft.load(run / "adapter") as loaded:
        assert loaded._session.read_prompt(QUESTION["content"]).ids == expected
    assert "already finished" in runs.macft_cli("train", run / "recipe.yaml").err
    macft.export(run, to="hf", out="hf"), macft.export(run, to="mlx", out="mlx")
    exported = transformers.AutoTokenizer.from_pretrained("hf")
    assert exported.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"] == expected
    assert load_tokenizer(tmp_path / "mlx").apply_chat_template([QUESTION], add_generation_prompt=True) == expected


def test_a_switch_is_no_reasoning_and_tags_are_not_doubled(look, shown, chat_model):
    model = chat_model("qwen3")
    tagged = "<think>Six sevens.</think>"
    rows = [{"input": QUESTION["content"], "output": f"{tagged}42", "reasoning": "on"}]
    rows += [{"messages": [QUESTION, assistant("42", reasoning_content=tagged, thinking=True)]}]
    assert shown(rows, model=model) == shown(REASONED, model=model) * 2
    assert [e["what"] for e in look(rows, model=model)["unused"]] == [
        "the column reasoning",
        "the key thinking of a message",
    ]
    turns = [{"from": "human", "value": "Go"}, {"from": "function_call", "value": tagged + '\n{"name": "add"}'}]
    assert 'Six sevens.\n</think>\n\n<tool_call>\n{"name": "add"' in shown([{"conversations": turns}], model=model)[0]
