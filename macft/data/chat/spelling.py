"""Messages in the form that one template needs, with nothing in their text that it would take for a marker."""

import json
import re
from typing import Any

from macft.data.chat.chat_template import ChatTemplate, with_reasoning
from macft.data.chat.messages import Message
from macft.data.chat.reasoning import Tags
from macft.data.reading.rows import SkipRow
from macft.models.tokenization.tokenizer import as_plain_text

_OTHER_TAGS = re.compile(r"\s*(<thinking>|<thought>|\[THINK\]|<\|begin_of_thought\|>)")
_IN_TAGS = re.compile(r"\s*(<tool_response>)\n?((?:(?!</?tool_response>).)*?)\n?</tool_response>\s*", re.DOTALL)


def tidied(template: ChatTemplate, answer: Message) -> Message:
    """Without an end token, which the template would add again, and with reasoning in its text as a field."""
    content = answer["content"]
    while content[-200:].rstrip().endswith(template.end_texts):
        content = content.rstrip()
        content = content.removesuffix(next(end for end in template.end_texts if content.endswith(end)))
    # macft's own templates show tags as they were typed.
    if template.takes_reasoning and not template.shipped_as:
        given = answer.get("reasoning_content", "")
        if inner := next(filter(None, (tags.split(given, False) for tags in (template.tags or Tags(), Tags()))), None):
            answer = answer | {"reasoning_content": "\n\n".join(filter(None, inner))}
        is_open = bool(template.tags and template.tags.leaves_open(template.prompt))
        for tags in filter(None, (template.tags, template.channels, Tags())):
            if parts := tags.split(content, is_open and tags is template.tags):
                reasoning = "\n\n".join(
                    filter(str.strip, dict.fromkeys([answer.get("reasoning_content", ""), parts[0]]))
                )
                return answer | {"content": parts[1]} | ({"reasoning_content": reasoning} if reasoning else {})
            if content.lstrip().startswith(tags.opening):
                raise SkipRow("an answer's reasoning is never closed")
        if other := _OTHER_TAGS.match(content):
            template.notice_once(
                "other tags",
                f"An answer starts with {other[1]}, which is trained as its text. Put reasoning in <think> tags.",
            )
        if template.answer_lead and content.lstrip().startswith(template.answer_lead):
            content = content.lstrip().removeprefix(template.answer_lead)
    return answer if content is answer["content"] else answer | {"content": content}


def spelled(template: ChatTemplate, messages: list[Message]) -> list[Message]:
    systems = [index for index, message in enumerate(messages) if message["role"] == "system"]
    if systems and not template.takes_system:
        template.notice_once(
            "system", "The chat template has no system role, so system prompts are put at the start of a user's turn."
        )
        messages = _fold_system(messages, keeps_first=False)
    elif systems and systems != [0] and not template.takes_later_system:
        template.notice_once(
            "system", "The chat template takes one system message, so later ones are put at the start of a user's turn."
        )
        messages = _fold_system(messages, keeps_first=True)
    return [_spelled(template, message) for message in messages]


def escaped(template: ChatTemplate, value: Any, markers: re.Pattern[str] | None = None) -> Any:
    """Any JSON value, with the markers in its strings kept as text."""
    markers = markers or template.controls
    if isinstance(value, dict):
        return {escaped(template, key): escaped(template, item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(template, item) for item in value]
    while isinstance(value, str) and (found := markers.search(value)):
        template.notice_once(
            "markers", f"A message holds {found[0]}, which is one of the model's markers. It is kept as plain text."
        )
        value = markers.sub(lambda marker: as_plain_text(marker[0]), value)
    return value


def _spelled(template: ChatTemplate, message: Message) -> Message:
    if message["role"] == "tool" and (found := _IN_TAGS.fullmatch(message["content"])) and found[1] in template.text:
        message = message | {"content": found[2]}
    if len(message) > 2 or template.controls.search(message["content"]):
        message = escaped(template, message)
    if message["role"] == "assistant" and template.tags and not template.shipped_as:
        # Any tag that is left is talked about, and would make the template cut the answer there.
        texts = {key: message[key] for key in ("content", "reasoning_content") if key in message}
        tags = template.tokenizer.matcher((template.tags.opening, template.tags.closing))
        message = message | {key: escaped(template, text, tags) for key, text in texts.items()}
    if "reasoning_content" in message:
        message = message | with_reasoning(message["reasoning_content"])
    if "tool_calls" in message and template.wants_arguments_as_text:
        message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _fold_system(messages: list[Message], keeps_first: bool) -> list[Message]:
    """Each goes before the user's next text, or after the last one if an answer comes sooner."""
    folded: list[Message] = []
    waiting: list[str] = []
    for message in [*messages, {"role": "", "content": ""}]:
        if message["role"] == "system":
            waiting += filter(None, [message["content"]])
            continue
        if waiting and keeps_first and not folded:
            folded.append({"role": "system", "content": "\n\n".join(waiting)})
        elif waiting and message["role"] == "user":
            message = message | {"content": "\n\n".join([*waiting, message["content"]])}
        elif waiting:
            before = [folded.pop()["content"]] if folded and folded[-1]["role"] == "user" else []
            folded.append({"role": "user", "content": "\n\n".join([*before, *waiting])})
        waiting = []
        folded.append(message)
    return folded[:-1]
