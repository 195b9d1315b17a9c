"""Brings messages to the form that one template needs, with nothing in their text that it would take for a marker."""

import json
import re
from typing import Any

from macft.data.chat.messages import Message
from macft.data.chat.reasoning import THINK_TAGS, reasoning_fields
from macft.data.chat.template import ChatTemplate
from macft.data.chat.tools import Tools
from macft.data.reading.rows import SkipRow
from macft.json_types import JsonObject
from macft.models.tokenization.tokenizer import as_plain_text

_UNKNOWN_REASONING_TAG = re.compile(r"\s*(<thinking>|<thought>|\[THINK\]|<\|begin_of_thought\|>)")
_TOOL_RESPONSE_TAG = "<tool_response>"
_TAGGED_TOOL_RESPONSE = re.compile(
    r"\s*<tool_response>\n?(?P<content>(?:(?!</?tool_response>).)*?)\n?</tool_response>\s*", re.DOTALL
)
# Only this much of an answer's end is looked at, since stripping all of a long answer would copy it.
_ANSWER_TAIL = 200


def normalize_answer(template: ChatTemplate, answer: Message) -> Message:
    """Drops an answer's end token, which the template would add again, and move reasoning in its text to its field."""
    content = answer["content"]
    while content[-_ANSWER_TAIL:].rstrip().endswith(template.end_texts):
        content = content.rstrip()
        end = next(end for end in template.end_texts if content.endswith(end))
        content = content.removesuffix(end)
    if content is not answer["content"]:
        answer = answer | {"content": content}
    # macft's own templates show tags as they were typed.
    if template.takes_reasoning and not template.shipped_as:
        return _extract_reasoning(template, _untag_reasoning_field(template, answer))
    return answer


def normalize_messages(template: ChatTemplate, messages: list[Message]) -> list[Message]:
    """Moves the system prompts that the template has no place for, and escapes the markers in each message."""
    system_indices = [index for index, message in enumerate(messages) if message["role"] == "system"]
    if system_indices and not template.takes_system:
        template.notice_once(
            "system", "The chat template has no system role, so system prompts are put at the start of a user's turn."
        )
        messages = _merge_system_prompts(messages, keeps_first=False)
    elif system_indices and system_indices != [0] and not template.takes_later_system:
        template.notice_once(
            "system", "The chat template takes one system message, so later ones are put at the start of a user's turn."
        )
        messages = _merge_system_prompts(messages, keeps_first=True)
    return [_normalize_message(template, message) for message in messages]


def normalize_tools(template: ChatTemplate, tools: Tools) -> Tools:
    """Escapes the markers in tools' definitions."""
    if tools and template.control_markers.search(str(tools)):
        return _escape_json(template, tools)
    return tools


def _untag_reasoning_field(template: ChatTemplate, answer: Message) -> Message:
    """Removes tags that are stored within the reasoning's own field."""
    for tags in (template.tags or THINK_TAGS, THINK_TAGS):
        parts = tags.split(answer.get("reasoning_content", ""), is_open=False)
        if parts:
            return answer | {"reasoning_content": "\n\n".join(filter(None, parts))}
    return answer


def _extract_reasoning(template: ChatTemplate, answer: Message) -> Message:
    """Moves a block of reasoning, in the template's tags or in `<think>`, from an answer's text to its field."""
    content = answer["content"]
    for tags in (template.tags, template.channels, THINK_TAGS):
        if tags is None:
            continue
        parts = tags.split(content, is_open=tags is template.tags and template.prompt_opens_reasoning)
        if parts:
            return _with_reasoning(answer, *parts)
        if content.lstrip().startswith(tags.opening):
            raise SkipRow("an answer's reasoning is never closed")

    unknown_tag = _UNKNOWN_REASONING_TAG.match(content)
    if unknown_tag:
        template.notice_once(
            "other tags",
            f"An answer starts with {unknown_tag[1]}, which is trained as its text. Put reasoning in <think> tags.",
        )
    header = template.final_channel_header
    if header and content.lstrip().startswith(header):
        return answer | {"content": content.lstrip().removeprefix(header)}
    return answer


def _with_reasoning(answer: Message, reasoning: str, content: str) -> Message:
    """Returns the answer with this content, and with this reasoning after any other that it has."""
    reasonings = [answer.get("reasoning_content", "")]
    if reasoning not in reasonings:
        reasonings.append(reasoning)
    joined = "\n\n".join(text for text in reasonings if text.strip())
    answer = answer | {"content": content}
    if joined:
        answer["reasoning_content"] = joined
    return answer


def _normalize_message(template: ChatTemplate, message: Message) -> Message:
    """Returns the same object where nothing needs to change, since `Renderer.prefetch` goes by identity."""
    if message["role"] == "tool" and _TOOL_RESPONSE_TAG in template.text:
        # The template would add these tags again.
        tagged = _TAGGED_TOOL_RESPONSE.fullmatch(message["content"])
        if tagged:
            message = message | {"content": tagged["content"]}
    has_other_fields = len(message) > 2
    if has_other_fields or template.control_markers.search(message["content"]):
        message = _escape_json(template, message)
    if message["role"] == "assistant" and template.tags and not template.shipped_as:
        # Any tag that is left is talked about, and would make the template cut the answer there.
        tags = template.tokenizer.matcher((template.tags.opening, template.tags.closing))
        message = dict(message)
        for key in ("content", "reasoning_content"):
            if key in message:
                message[key] = _escape_text(template, message[key], tags)
    if "reasoning_content" in message:
        message = message | reasoning_fields(message["reasoning_content"])
    if "tool_calls" in message and template.wants_arguments_as_text:
        message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
    return message


def _escape_json(template: ChatTemplate, value: object) -> Any:
    """Returns a JSON value of the same structure, in whose strings the template's markers are plain text."""
    if isinstance(value, str):
        return _escape_text(template, value, template.control_markers)
    if isinstance(value, dict):
        return {_escape_json(template, key): _escape_json(template, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_json(template, item) for item in value]
    return value


def _escape_text(template: ChatTemplate, text: str, markers: re.Pattern[str]) -> str:
    while marker := markers.search(text):
        template.notice_once(
            "markers", f"A message holds {marker[0]}, which is one of the model's markers. It is kept as plain text."
        )
        text = markers.sub(lambda match: as_plain_text(match[0]), text)
    return text


def _with_text_arguments(call: JsonObject) -> JsonObject:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return call | {"function": function | {"arguments": arguments}}


def _merge_system_prompts(messages: list[Message], keeps_first: bool) -> list[Message]:
    """Puts each system prompt before the user's next text, or after the last one if an answer comes sooner.

    With `keeps_first`, those that open the chat become one system message.
    """
    merged: list[Message] = []
    pending: list[str] = []
    end_of_chat: Message = {"role": "", "content": ""}
    for message in [*messages, end_of_chat]:
        if message["role"] == "system":
            if message["content"]:
                pending.append(message["content"])
            continue
        if pending:
            if keeps_first and not merged:
                merged.append({"role": "system", "content": "\n\n".join(pending)})
            elif message["role"] == "user":
                message = message | {"content": "\n\n".join([*pending, message["content"]])}
            else:
                if merged and merged[-1]["role"] == "user":
                    pending.insert(0, merged.pop()["content"])
                merged.append({"role": "user", "content": "\n\n".join(pending)})
            pending = []
        if message is not end_of_chat:
            merged.append(message)
    return merged
