"""Renders one answer as text: the prompt that generation would be given, and what the model should write after it."""

import re
from dataclasses import dataclass

from macft.data.chat.conversations import Conversation
from macft.data.chat.messages import Message
from macft.data.chat.probes import QUESTION, SENTINEL, SENTINEL_ANSWER, after_question
from macft.data.chat.reasoning import appears_in
from macft.data.chat.sandbox import USE_PLAIN_TOOLS
from macft.data.chat.template import ChatTemplate, reads_variable
from macft.data.chat.tools import Tools
from macft.data.images.record import ImageRecord
from macft.data.reading.rows import BadRow

_MARKER_OR_WORD = re.compile(r"<[^<>\s]+>|\[[^\s\]]+\]|[^\s<\[]+")
# Matches the start of a prompt that is in one of the well-known templates.
_ANY_TEMPLATE = re.compile(
    r"\s*(<[^<>\s]{1,30}>\s*)?"  # A BOS token may come first.
    r"(\[INST\].*\[/INST\]\s*$"
    r"|<[|｜](system|user)[|｜]>"
    r"|<[^<>\s]{0,20}[|_][^<>\s]{0,20}>(?-i:system|user)[\n<])",
    re.IGNORECASE | re.DOTALL,
)
_REASONING_WORD = re.compile("think|thought|reason|analysis", re.IGNORECASE)


@dataclass(slots=True)
class Turn:
    """One trained answer with its prompt, as text."""

    prompt: str
    answer: str
    """The answer, up to and including its end-of-turn token."""
    continues: bool = False
    """Whether the full prompt begins with all of the turn before. If so, `prompt` is only the rest."""
    images: tuple[ImageRecord, ...] = ()
    """The images whose placeholder tokens the full prompt has."""


class ReasoningIsOff(BadRow):
    """An answer has reasoning, and the template's prompt rules it out."""

    def __init__(self, template: ChatTemplate) -> None:
        super().__init__(
            f"an answer has reasoning, but the chat template ({template.name}) prompts for an answer without any. "
            "Turn it on in data.template_options, as with data.template_options.enable_thinking=true"
        )


def dropped_text_error(template: ChatTemplate, what: str) -> BadRow:
    """Returns the error for a template that leaves out a part of a row."""
    return BadRow(
        f"the chat template ({template.name}) drops {what}, so the wrong thing would be trained. "
        f"{USE_PLAIN_TOOLS} that does"
    )


def render_turn(template: ChatTemplate, messages: list[Message], tools: Tools) -> Turn:
    """Renders the last message as an answer to those before it."""
    message = messages[-1]
    content = message["content"]
    has_calls = "tool_calls" in message
    frame = template.answer_frame
    prompt = template.render(messages[:-1], tools, prompt=True)

    is_plain = len(message) == 2 and not tools and messages[-2]["role"] == "user" and content == content.strip()
    if frame and is_plain and prompt.endswith(frame.prompt_end):
        answer = frame.before + content + frame.after
    else:
        answer = _render_answer(template, prompt, messages, tools)
        if not appears_in(content, answer):
            raise dropped_text_error(template, "the text beside a tool call" if has_calls else "this answer's text")
    end = template.call_end if has_calls else template.answer_end
    return Turn(prompt, end.cut(answer, template.tokenizer))


def preformatted_turn(template: ChatTemplate, chat: Conversation) -> Turn | None:
    """Handles a prompt that has been put through a chat template already, and returns None for any other.

    One in this template's form is trained as it is, with one end of turn. One in another template's is refused.
    """
    if chat.messages[-2]["role"] != "user":
        return None
    prompt = chat.messages[-2]["content"]
    answer = chat.messages[-1]["content"]
    has_only_two_texts = len(chat.messages) == 2 and len(chat.messages[-1]) == 2
    if template.shipped_as == "raw":
        return _raw_turn(template, prompt, answer) if has_only_two_texts else None

    is_in_this_template = False
    if _starts_like_template(template, prompt):
        prompt, answer = _move_generation_prompt(template.generation_prompt, prompt, answer)
        is_in_this_template = template.generation_prompt in prompt
    if not is_in_this_template and not _ANY_TEMPLATE.match(prompt):
        return None
    if not is_in_this_template or not has_only_two_texts or chat.tools:
        raise BadRow(
            f"the prompt is in a chat template already, so the template ({template.name}) would be a second one. "
            "Give the bare prompt, or set data.chat_template=raw to train the texts as they are"
        )

    template.notice_once("templated", "Some prompts are in the chat template already. They are trained as given.")
    if template.tags and template.tags.closing not in answer:
        answer = _fit_reasoning_block(template, prompt, answer)
    while end := _final_end_text(template, answer):
        answer = answer.rstrip().removesuffix(end)
    tokenizer = template.tokenizer
    bos = tokenizer.decode(tokenizer.special_prefix_and_suffix[0])
    end_of_turn = template.end_of_turn or tokenizer.decode([tokenizer.eos])
    return Turn(bos + prompt.removeprefix(bos), answer + end_of_turn)


def _render_answer(template: ChatTemplate, prompt: str, messages: list[Message], tools: Tools) -> str:
    """Returns what follows `prompt` for the last message, by rendering the chat with that message in it."""
    message = messages[-1]
    reasoning = message.get("reasoning_content", "")
    end = template.end_of_turn or ""
    prompt_ends_turn = prompt.rstrip().endswith(end)
    if reasoning and template.tags and template.tags.leaves_closed(prompt):
        raise ReasoningIsOff(template)
    if end and prompt_ends_turn and not template.answer_header.rstrip().endswith(end):
        raise BadRow(
            f"the chat template ({template.name}) ends the model's turn where an answer should follow, as some do "
            f"after text beside a tool call. Move that text into reasoning. Or: {USE_PLAIN_TOOLS}"
        )

    rendered = template.render(messages, tools)
    answer = rendered[len(prompt) :]
    opens_a_turn = bool(template.generation_prompt) and answer.startswith(template.generation_prompt)
    if messages[-2]["role"] == "tool" and opens_a_turn and not prompt_ends_turn:
        raise BadRow(
            f"the chat template ({template.name}) opens a turn inside another after a tool's result. {USE_PLAIN_TOOLS}"
        )
    if rendered.startswith(prompt) and _has_complete_reasoning(template, prompt, answer, reasoning):
        return answer

    # The template has rewritten the history or the block of reasoning, so the turn is rendered alone.
    answer = _fit_reasoning_block(template, prompt, _render_alone(template, message, tools), reasoning)
    if not appears_in(reasoning, answer):
        raise dropped_text_error(template, "this answer's reasoning")
    return answer


def _has_complete_reasoning(template: ChatTemplate, prompt: str, answer: str, reasoning: str) -> bool:
    """Tells whether a rendered answer holds its reasoning, in a block that is closed if one is needed."""
    tags = template.tags
    if not tags:
        return appears_in(reasoning, answer)
    block, closing, _ = answer.partition(tags.closing)
    needs_closing = not template.shipped_as and (reasoning or tags.leaves_open(prompt))
    if needs_closing and not closing:
        return False
    return appears_in(reasoning, block)


def _render_alone(template: ChatTemplate, message: Message, tools: Tools) -> str:
    """Returns a turn's text after its header. Behind one plain question, the template has no history to rewrite."""
    header = template.answer_header
    turn = after_question(template.render([QUESTION, message], tools))
    if turn.startswith(header):
        return turn.removeprefix(header)
    if turn.startswith(header.rstrip()):
        return turn.removeprefix(header.rstrip()).lstrip()

    # The template's prompt differs from the header of a finished answer. That is harmless unless it opens a block.
    sample = template.render([QUESTION, SENTINEL_ANSWER], tools)
    finished_header = after_question(sample.partition(SENTINEL)[0])
    if not turn.startswith(finished_header) or _REASONING_WORD.search(header):
        raise BadRow(
            f"the chat template ({template.name}) writes an answer otherwise than it prompts for one. Its "
            f"data.template_options may settle that. Or: {USE_PLAIN_TOOLS}"
        )
    if not header.endswith(" "):
        finished_header = finished_header.rstrip(" ")
    return turn.removeprefix(finished_header)


def _fit_reasoning_block(template: ChatTemplate, prompt: str, turn: str, reasoning: str = "") -> str:
    """Returns the turn as it follows a prompt that may have opened or closed the block of reasoning."""
    tags = template.tags
    if not tags:
        return turn
    if tags.leaves_open(prompt) and not reasoning and reads_variable(template.text, "enable_thinking"):
        template.notice_once(
            "no reasoning",
            "Answers without reasoning are trained to close its block at once. For a model that never opens one, set "
            "data.template_options.enable_thinking=false.",
        )
    return tags.continuation(prompt, turn, reasoning)


def _starts_like_template(template: ChatTemplate, prompt: str) -> bool:
    """Tells whether a prompt starts with the template's first marker, or with its second, since BOS may be left out."""
    if not template.generation_prompt:
        return False
    first_words = _MARKER_OR_WORD.findall(template.sample_prompt[:200])[:2]
    markers = tuple(word for word in first_words if not word[0].isalnum())
    return prompt.lstrip().startswith(markers)


def _move_generation_prompt(generation_prompt: str, prompt: str, answer: str) -> tuple[str, str]:
    """Moves a generation prompt that is stored at the start of the answer to the prompt, with its newlines."""
    if not answer.lstrip().startswith(generation_prompt):
        return prompt, answer
    rest = answer.partition(generation_prompt)[2].lstrip("\n")
    return prompt + answer.removesuffix(rest), rest


def _final_end_text(template: ChatTemplate, answer: str) -> str | None:
    """Returns the end token that an answer ends with, if any."""
    stripped = answer.rstrip()
    return next((end for end in template.end_texts if stripped.endswith(end)), None)


def _raw_turn(template: ChatTemplate, prompt: str, answer: str) -> Turn | None:
    """Handles raw texts that hold their own BOS, or end at another stop token than EOS. Returns None for others."""
    bos = template.tokenizer.library.bos_token or ""
    eos = template.tokenizer.eos_text
    end = _final_end_text(template, answer) or eos
    has_bos = bool(bos) and prompt.startswith(bos)
    if end == eos and not has_bos:
        return None
    answer = answer.rstrip() if answer.rstrip().endswith(end) else answer + end
    return Turn(bos + prompt.removeprefix(bos), answer)
