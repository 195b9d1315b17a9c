"""Masks under real templates, read from the installed trl package."""

import datetime
import json
import re

import pytest

import macft
from macft.data.chat.normalization import normalize_messages
from macft.data.chat.rendering import render_prompt
from macft.data.chat.sandbox import TemplateRefusal
from macft.data.chat.template import SHIPPED, ChatTemplate
from macft.data.reading.rows import BadRow
from tests.support import runs, templates, tiny
from tests.support.templates import make_template, trained_runs

# Model-written, after the format that Meta describes for Llama 2's chat models.
LLAMA_2 = (
    "{% set ns = namespace(system='') %}{% for m in messages %}{% if m.role == 'system' %}"
    "{% set ns.system = '<<SYS>>\\n' + m.content + '\\n<</SYS>>\\n\\n' %}{% elif m.role == 'user' %}"
    "{{ bos_token + '[INST] ' + ns.system + m.content + ' [/INST]' }}{% set ns.system = '' %}"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
)
# As Mistral 7B v0.3 does, this puts the system prompt in the last message, and only if that is the user's.
WANDERING_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
OWN = {"llama2": LLAMA_2, "wandering-system": WANDERING_SYSTEM}
# Each template's end of turn, whether it has tools, and into how many examples a chat of three turns falls.
FAMILIES = {
    "llama2": ("</s>", False, 1),
    "llama3": ("<|eot_id|>", False, 1),
    "llama3_1": ("<|eot_id|>", True, 1),
    "llama3_2": ("<|eot_id|>", True, 1),
    "mistral": ("</s>", False, 1),
    "mistral_v3": ("</s>", False, 1),
    "mistral_medium_3_5": ("</s>", True, 1),
    "wandering-system": ("</s>", False, 3),
    "qwen2_5": ("<|im_end|>", True, 1),
    "qwen3": ("<|im_end|>", True, 3),
    "gemma": ("<end_of_turn>", False, 1),
    "gemma3": ("<end_of_turn>", False, 1),
    "phi3": ("<|end|>", False, 1),
    "phi3_5": ("<|end|>", False, 1),
    "smollm2": ("<|im_end|>", False, 1),
    "plain": ("</s>", False, 1),
    "plain-tools": ("</s>", True, 1),
}
ANSWERS = ["Ahoy, matey!", "Tokyo be the capital.", "Fair winds"]
CHAT = [{"role": "system", "content": "Be a captain."}]
CHAT += [
    {"role": role, "content": text}
    for pair in zip(["Hi", "Capital?", "Bye"], ANSWERS)
    for role, text in zip(("user", "assistant"), pair)
]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": PARAMETERS}}]


def template_text(name):
    return OWN.get(name) or templates.template_text(name)


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_answer_and_its_end_are_trained_after_generations_prompt(name, sentencepiece, tmp_path):
    template, (end, _, examples) = make_template(template_text(name), tmp_path, sentencepiece), FAMILIES[name]
    count, trained_turns = trained_runs(template, CHAT)
    assert count == examples
    assert len(trained_turns) == 3
    for turn, (prompt, answer) in enumerate(trained_turns):
        assert re.fullmatch(rf"\s*(<think>\s*</think>\s*)?{re.escape(ANSWERS[turn])} ?{re.escape(end)}", answer)
        before = normalize_messages(template, CHAT[: 2 * turn + 2])
        stock = template.tokenizer.library.apply_chat_template(
            before, chat_template=template.text, add_generation_prompt=True
        )
        assert prompt == stock["input_ids"] == render_prompt(template, CHAT[: 2 * turn + 2])
        assert prompt[:2] != [0, 0]
        assert "Be a captain." in template.tokenizer.decode(prompt)


def tool_chat(arguments):
    call = {"id": "call_abc123", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_abc123", "content": "Stormy"}
    return [CHAT[1], {"role": "assistant", "content": None, "tool_calls": [call]}, result, CHAT[2]]


@pytest.mark.parametrize("name", FAMILIES)
def test_tool_calls_are_trained_or_the_template_is_refused(name, tmp_path):
    template = make_template(template_text(name), tmp_path)
    if not FAMILIES[name][1]:
        with pytest.raises((BadRow, TemplateRefusal), match="plain-tools"):
            trained_runs(template, tool_chat({"city": "Oslo"}), TOOLS)
        return
    _, trained_turns = trained_runs(template, tool_chat({"city": "Oslo"}), TOOLS)
    (_, call), (prompt, answer) = trained_turns
    assert '{"city": "Oslo"}' in call
    assert "weather" in call
    assert "Stormy" not in call + answer
    assert ANSWERS[0] in answer
    assert all(word in template.tokenizer.decode(prompt) for word in ("Stormy", "The weather"))
    assert trained_runs(template, tool_chat('{"city":"Oslo"}'), TOOLS)[1] == trained_turns
    turns = zip(
        ["human", "function_call", "observation", "gpt"],
        ["Hi", '{"name": "weather", "arguments": {"city": "Oslo"}}', "Stormy", ANSWERS[0]],
    )
    assert (
        trained_runs(template, [{"from": a, "value": b} for a, b in turns], json.dumps([TOOLS[0]["function"]]))[1]
        == trained_turns
    )


def test_a_template_that_takes_arguments_only_as_text(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    text = "{% for m in messages %}{{ m.content }}" + calls + ";{% endfor %}"
    _, trained_turns = trained_runs(make_template(text, tmp_path), tool_chat({"city": "Oslo"}))
    assert [answer for _, answer in trained_turns] == ['weather{"city": "Oslo"};</s>', "Ahoy, matey!;</s>"]


@pytest.mark.parametrize(
    "answer", [{"content": "<think>\nHm\n</think>\n\nYes"}, {"content": "Yes", "reasoning_content": "Hm"}]
)
def test_reasoning_is_trained_or_the_template_is_refused(answer, tmp_path):
    chat = [CHAT[1], {"role": "assistant"} | answer] * 2
    _, trained_turns = trained_runs(make_template(template_text("qwen3"), tmp_path), chat)
    assert [text for _, text in trained_turns] == ["<think>\nHm\n</think>\n\nYes<|im_end|>"] * 2
    # This one opens the block in its prompt, and strips it from every answer.
    _, trained_turns = trained_runs(make_template(template_text("deepseek_r1_distill"), tmp_path), chat)
    assert [text for _, text in trained_turns] == ["Hm\n</think>\n\nYes<｜end▁of▁sentence｜>"] * 2
    without = make_template(template_text("qwen2_5"), tmp_path)
    if "reasoning_content" in answer:
        with pytest.raises(BadRow, match="drops this answer's reasoning"):
            trained_runs(without, chat)
    else:
        assert [text for _, text in trained_runs(without, chat)[1]] == [answer["content"] + "<|im_end|>"] * 2


def test_a_template_that_prints_the_date_keeps_the_runs_first_day(tmp_path):
    today = make_template(template_text("llama3_2"), tmp_path)
    assert "03 Feb 2001" in ChatTemplate(today.text, "model", today.tokenizer, datetime.date(2001, 2, 3)).render(CHAT)


def test_a_refused_system_role_is_folded_with_a_notice(tmp_path, capsys):
    template = make_template(template_text("gemma"), tmp_path)
    assert "user\nBe a captain.\n\nHi<end_of_turn>" in template.tokenizer.decode(trained_runs(template, CHAT)[1][0][0])
    assert capsys.readouterr().err.count("no system role") == 1


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_an_answer_that_would_merge_with_its_prompt(sentencepiece, tmp_path):
    template = make_template(template_text("raw"), tmp_path, sentencepiece)
    ((prompt, answer),) = trained_runs(
        template, [{"role": "user", "content": "Ahoy, ma"}, {"role": "assistant", "content": "tey"}]
    )[1]
    assert prompt == template.tokenizer.encode(["<s>Ahoy, ma"])[0]
    assert answer == "tey</s>"


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, tiny.CHATML], ids=["no template", "an end of turn that it never learned"])
def test_a_base_model_gets_a_plain_template_which_is_saved(template, train, tmp_path, capsys):
    tokenizer = tiny.byte_level_tokenizer(("<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"), template)
    run = train(model=tiny.make_model(tmp_path / "base", tokenizer=tokenizer))
    assert "Using macft's plain template" in capsys.readouterr().err
    assert (run / "adapter" / "chat_template.jinja").read_text() == SHIPPED["plain"].read_text()
    session = macft.load(run)._session
    assert session.source.model.tokenizer.decode(session.read_prompt("Hi").ids) == "<s>### User:\nHi\n### Assistant:\n"
    assert session.template.stops == {2}


def test_the_command_stops_at_a_template_that_drops_tool_calls(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": tool_chat({})}))
    assert runs.macft_cli("data", f"model={llama}", "data.train=rows.jsonl").refused(
        "line 1", "tool calls", "data.chat_template=plain-tools"
    )
    shown = runs.macft_cli("data", f"model={llama}", "data.train=rows.jsonl", "data.chat_template=plain-tools").out
    assert "### Assistant:\n⟦Ahoy, matey!<|im_end|>⟧" in shown and "\x1b" not in shown
