"""One answer as text: the prompt that generation would be given, and what the model should write after it."""

import re
from dataclasses import dataclass
from typing import Any

from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.messages import Message
from macft.data.chat.reasoning import is_within
from macft.data.chat.rendering import MARK, QUESTION, WAY_OUT
from macft.data.chat.template_options import reads
from macft.data.reading.rows import BadRow

Tools = list[dict[str, Any]] | None


@dataclass(slots=True)
class Turn:
    prompt: str
    answer: str
    """Up to and including its end-of-turn token."""
    continues: bool = False
    """If so, the prompt begins with all of the turn before, and `prompt` is only the rest."""


class ReasoningIsOff(BadRow):
    def __init__(self, template: ChatTemplate) -> None:
        super().__init__(
            f"an answer has reasoning, but the chat template ({template.name}) prompts for an answer without any. "
            "Turn it on in data.template_options, as with data.template_options.enable_thinking=true"
        )


def drops(template: ChatTemplate, what: str) -> BadRow:
    return BadRow(
        f"the chat template ({template.name}) drops {what}, so the wrong thing would be trained. {WAY_OUT} that does"
    )


def render_turn(template: ChatTemplate, messages: list[Message], tools: Tools) -> Turn:
    """Of the last message."""
    message, frame = messages[-1], template.frame
    prompt, content = template.render(messages[:-1], tools, prompt=True), message["content"]
    is_plain = len(message) == 2 and not tools and messages[-2]["role"] == "user" and content == content.strip()
    if frame and is_plain and prompt.endswith(frame.prompt_end):
        answer = frame.before + content + frame.after
    else:
        answer = _answer(template, prompt, messages, tools)
        if not is_within(content, answer):
            raise drops(template, "the text beside a tool call" if "tool_calls" in message else "this answer's text")
    end = template.call_end if "tool_calls" in message else template.answer_end
    return Turn(prompt, end.cut(answer, template.tokenizer))


def closed(template: ChatTemplate, prompt: str, turn: str, reasoning: str = "") -> str:
    """The turn after a prompt that may have opened or closed the block of reasoning."""
    tags = template.tags
    if tags and tags.leaves_open(prompt) and not reasoning and reads(template.text, "enable_thinking"):
        template.notice_once(
            "no reasoning",
            "Answers without reasoning are trained to close its block at once. For a model that never opens one, set "
            "data.template_options.enable_thinking=false.",
        )
    return tags.continuing(prompt, turn, reasoning) if tags else turn


def _answer(template: ChatTemplate, prompt: str, messages: list[Message], tools: Tools) -> str:
    message, tags, end = messages[-1], template.tags, template.end_of_turn
    reasoning = message.get("reasoning_content", "")
    if reasoning and tags and tags.leaves_closed(prompt):
        raise ReasoningIsOff(template)
    if end and prompt[-100:].rstrip().endswith(end) and not template.header.rstrip().endswith(end):
        raise BadRow(
            f"the chat template ({template.name}) ends the model's turn where an answer should follow, as some do "
            f"after text beside a tool call. Move that text into reasoning. Or: {WAY_OUT}"
        )
    whole = template.render(messages, tools)
    answer = whole[len(prompt) :]
    call = template.call_to_answer
    if messages[-2]["role"] == "tool" and call and answer.startswith(call) and not prompt.rstrip().endswith(end or ""):
        raise BadRow(
            f"the chat template ({template.name}) opens a turn inside another after a tool's result. {WAY_OUT}"
        )
    is_whole = is_within(reasoning, answer.partition(tags.closing)[0] if tags and tags.closing in answer else answer)
    if tags and not template.shipped_as:
        is_whole &= tags.closing in answer or not (reasoning or tags.leaves_open(prompt))
    if whole.startswith(prompt) and is_whole:
        return answer
    answer = closed(template, prompt, _turn_alone(template, message, tools), reasoning)
    if not is_within(reasoning, answer):
        raise drops(template, "this answer's reasoning")
    return answer


def _turn_alone(template: ChatTemplate, message: Message, tools: Tools) -> str:
    """The turn after its header. Behind one plain question, the template has no history to rewrite."""
    header = template.header
    turn = template.render([QUESTION, message], tools).partition(QUESTION["content"])[2]
    if turn.startswith(header.rstrip()):
        return turn.removeprefix(header) if turn.startswith(header) else turn.removeprefix(header.rstrip()).lstrip()
    # The template calls for an answer otherwise than it shows one. That is harmless unless the call opens a block.
    lead = template.render([QUESTION, {"role": "assistant", "content": MARK}], tools).partition(MARK)[0]
    lead = lead.partition(QUESTION["content"])[2]
    if not turn.startswith(lead) or re.search("think|thought|reason|analysis", header, re.IGNORECASE):
        raise BadRow(
            f"the chat template ({template.name}) writes an answer otherwise than it prompts for one. Its "
            f"data.template_options may settle that. Or: {WAY_OUT}"
        )
    return turn[len(lead if header.endswith(" ") else lead.rstrip(" ")) :]
