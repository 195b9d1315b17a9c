"""What a model is trained to write reads back as the message that it was made from."""

import pytest

from macft.data.chat.conversations import read_conversation
from macft.data.chat.rendering import render_prompt
from macft.data.chat.replies import ReplyParser
from macft.data.chat.template import ChatTemplate
from macft.data.reading.rows import BadRow, SkipRow
from macft.models.tokenization.tokenizer import Tokenizer
from tests.support import templates, tiny
from tests.support.samples import assistant, user

SCHEMA = {"city": "string", "zip": "string", "days": "integer", "exact": "boolean", "hours": "array", "more": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in SCHEMA.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": PARAMETERS}}
    for name in ("get_weather", "get-time")
]
FULL = {"city": "São Paulo, (SP) {x}", "zip": "12", "days": 3, "exact": True, "hours": [1, 2.5], "more": {"a": ["b"]}}
CALLS = [{"name": "get_weather", "arguments": FULL}, {"name": "get-time", "arguments": {}}]
ONLY_FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")
NAMES = ["plain-tools", *(name for name in templates.NAMES if name not in ONLY_FOR_IMAGES)]


def written(template, message, tools=None):
    """The prompt and the answer, or None if the template cannot show the message."""
    try:
        ((prompt, text),) = templates.trained_runs(template, [user("How is it?"), message], tools)[1]
    except (SkipRow, BadRow):
        return None
    return prompt, template.tokenizer.decode(template.tokenizer.encode([text])[0][:-1])


def assert_grows_into(replies, prompt, text, tools, final_reply):
    for end in range(len(text) + 1):
        if not any(mark.start() < end < mark.end() for mark in replies._tokenizer.ending_markers.finditer(text)):
            part = replies.read(prompt, text[:end], tools, is_whole=False)
            assert final_reply.content.startswith(part.content) and final_reply.reasoning.startswith(part.reasoning), (
                text[:end]
            )


@pytest.mark.parametrize("name", NAMES)
def test_calls_reasoning_and_text_read_back(name, tmp_path):
    library = templates.make_tokenizer(text := templates.template_text(name))
    library.add_tokens(["</assistant>"], special_tokens=True)
    library.save_pretrained(tmp_path)
    template = ChatTemplate(text, "model", Tokenizer(tmp_path, tiny.make_config("llama")))
    replies = ReplyParser(template.tokenizer, template)
    for calls in (CALLS[:1], CALLS[1:], CALLS):
        if shown := written(template, assistant("", tool_calls=calls), TOOLS):
            reply = replies.read(*shown, TOOLS)
            assert (reply.content, reply.calls) == ("", calls), shown[1]
            assert_grows_into(replies, *shown, TOOLS, reply)
            assert not replies.read(
                shown[0], shown[1][: shown[1].index("get") + 30 * bool(calls[0]["arguments"])], TOOLS
            ).calls
            assert render_prompt(template, read_conversation([user("How is it?")]).messages, TOOLS) == shown[0]
    for message in (assistant("It is warm."), assistant("It is warm.", reasoning_content="Let me see.")):
        if shown := written(template, message):
            reply = replies.read(*shown, TOOLS)
            assert replies.plain(*shown) == "It is warm." and not reply.calls, shown[1]
            assert reply.reasoning == message.get("reasoning_content", "")
            assert_grows_into(replies, *shown, TOOLS, reply)
            assert replies.last_question(shown[0]) == "How is it?"


def test_text_before_a_call_is_kept_and_a_malformed_call_stays_text(tmp_path):
    template = templates.make_template(templates.template_text("plain-tools"), tmp_path)
    replies = ReplyParser(template.tokenizer, template)
    call = '<tool_call>\n{"name":"a", "arguments":{"b":1}}</tool_call>'
    reply = replies.read([0], f"One moment.\n{call}", TOOLS)
    assert (reply.content, reply.calls) == ("One moment.", [{"name": "a", "arguments": {"b": 1}}])
    for text in (call.replace("1", "one"), call + call[:-20], 'As in {"name": "a", "arguments": {}}'):
        assert replies.read([0], text, TOOLS).content == text
        assert not replies.read([0], text, TOOLS).calls
    assert replies.read([0], call).content == call


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
def test_an_answer_in_json_is_no_call_where_calls_are_bare_json(name, tmp_path):
    templates.make_tokenizer(text := templates.template_text(name)).save_pretrained(tmp_path)
    template = ChatTemplate(text, "model", Tokenizer(tmp_path, tiny.make_config("llama")))
    answer = '{"name": "Ann", "age": 3, "address": {"city": "Rome"}}'
    assert ReplyParser(template.tokenizer, template).plain([], answer) == answer
