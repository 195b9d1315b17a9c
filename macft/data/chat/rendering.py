"""Renders a whole conversation as turns, in time that grows with its length, and proves that nothing was dropped.

An answer is identified by its `end`: the number of messages up to and including it.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from macft.data.chat.conversations import Conversation
from macft.data.chat.messages import Message
from macft.data.chat.normalization import normalize_answer, normalize_messages, normalize_tools
from macft.data.chat.probes import probe_call, probe_tool
from macft.data.chat.sandbox import TemplateRefusal
from macft.data.chat.template import ChatTemplate
from macft.data.chat.tools import Tools
from macft.data.chat.turns import Turn, dropped_text_error, preformatted_turn, render_turn
from macft.data.reading.rows import SkipRow, as_text, is_missing
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN

_ANSWERS_PER_WINDOW = 4
_MAX_CACHED_SHAPES = 4096
_NUMBERED_SENTINEL = re.compile(r"MacftText\d+x")
_TEXT_DESCRIPTIONS = {"system": "a system message", "user": "a user's message", "tool": "tool calls or their results"}
_EARLIER_REASONING = "reasoning in earlier turns that are not trained, which the chat template leaves out"


class _Window(NamedTuple):
    """A short chat that stands for a few answers of a long one."""

    messages: list[Message]
    ends: list[int]


class _SentinelChat(NamedTuple):
    """A chat with a numbered sentinel in place of each text, since real texts repeat and get quoted."""

    messages: list[Message]
    tools: Tools
    descriptions: dict[str, str]
    """What each sentinel stands for, in the words of a message to the user."""


def render_prompt(template: ChatTemplate, messages: list[Message], tools: Tools = None) -> list[int]:
    """Returns the token ids from which generation answers these messages."""
    return template.tokenizer.encode_marked([prompt_text(template, messages, tools)])[0]


def prompt_text(template: ChatTemplate, messages: list[Message], tools: Tools) -> str:
    """Renders these messages as a prompt, or raises if any part of them would be left out."""
    if any("images" in message for message in messages):
        raise SkipRow("a message has a part that is not text (image)")
    messages = [_normalize_earlier_message(template, message) for message in messages]
    sentinels = _with_sentinels(messages, bool(tools))
    rendered = template.render.probe(normalize_messages(template, sentinels.messages), sentinels.tools, prompt=True)
    _check_sentinels(template, sentinels.descriptions, [rendered])

    return template.render(normalize_messages(template, messages), normalize_tools(template, tools), prompt=True)


def render_turns(template: ChatTemplate, chat: Conversation, max_length: int) -> list[Turn]:
    """Returns a turn for each trained answer, and add to `chat.unused` what those leave out."""
    answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    # A greeting that opens the chat follows no prompt, so generation could never be asked for it.
    is_trained = [index > 0 and index not in chat.context_only for index in answers]
    if answers:
        _skip_empty_messages(chat.messages[: answers[-1] + 1])
    if not any(is_trained):
        raise SkipRow("it has no answer to train on")
    if chat.has_text_prompt:
        preformatted = preformatted_turn(template, chat)
        if preformatted:
            return [preformatted]

    last_end = max(index for index, trained in zip(answers, is_trained) if trained) + 1
    if last_end < len(chat.messages):
        chat.unused.add("messages after the last answer that is trained")
    messages = chat.messages[:last_end]
    if chat.reasoning_column and (not template.takes_reasoning or template.shipped_as == "plain"):
        chat.unused.add(f"the column {chat.reasoning_column}")
        messages[-1] = {key: value for key, value in messages[-1].items() if key != "reasoning_content"}
    for index in answers:
        if index < last_end:
            messages[index] = normalize_answer(template, messages[index])
    chat.unused |= _find_omissions(template, messages, is_trained, bool(chat.tools))

    messages = normalize_messages(template, messages)
    tools = normalize_tools(template, chat.tools)
    ends = _trained_ends(messages, is_trained)
    turns = None
    if len(ends) > 2 * _ANSWERS_PER_WINDOW:
        turns = _render_in_windows(template, messages, ends, tools)
    if not turns:
        turns = _render_each(template, messages, ends, tools, max_length)
    for turn in turns:
        # These raise for a text that cannot be encoded, as a tool's definition may have brought in.
        as_text(turn.prompt, "prompt")
        as_text(turn.answer, "answer")
    if chat.prefill:
        _move_prefill_to_prompt(turns[-1], chat.prefill)
    return turns


def _move_prefill_to_prompt(turn: Turn, prefill: str) -> None:
    """Moves a prefill, and all that the template writes before it. A space at its end stays with the next word."""
    before, begun, rest = turn.answer.partition(prefill.strip())
    if not begun:
        raise SkipRow("the chat template changes the answer that its prompt has begun")
    turn.prompt += before + begun
    turn.answer = rest


def _skip_empty_messages(messages: list[Message]) -> None:
    for message in messages:
        if is_missing(message["content"]) and "tool_calls" not in message:
            if message["role"] == "user":
                raise SkipRow("a user's message is empty")
            if message["role"] == "assistant":
                raise SkipRow("an answer is empty")


def _normalize_earlier_message(template: ChatTemplate, message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    try:
        return normalize_answer(template, message)
    except SkipRow:  # An earlier answer was cut off while it reasoned.
        return message


def _trained_ends(messages: list[Message], is_trained: list[bool]) -> list[int]:
    """Returns the end of each trained answer. `is_trained` has an entry for each answer."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return [index + 1 for index, trained in zip(answers, is_trained) if trained]


def _render_each(
    template: ChatTemplate, messages: list[Message], ends: list[int], tools: Tools, max_length: float = math.inf
) -> list[Turn]:
    """Renders each answer after all the messages before it. The time grows with the square of their number.

    Once a prompt is surely longer than `max_length` tokens, only the last answer is still rendered.
    """
    turns = []
    previous_text = None
    is_past_max_length = False
    for end in ends:
        if is_past_max_length and end != ends[-1]:
            continue
        turn = render_turn(template, messages[:end], tools)
        is_past_max_length = len(turn.prompt) > MOST_CHARACTERS_PER_TOKEN * max_length
        if previous_text is not None and turn.prompt.startswith(previous_text):
            turns.append(Turn(turn.prompt[len(previous_text) :], turn.answer, continues=True))
        else:
            turns.append(turn)
        previous_text = turn.prompt + turn.answer
    return turns


def _windows(messages: list[Message], ends: list[int]) -> Iterator[_Window]:
    """Cuts a chat into windows of a few answers each. Each later one begins with the last answer of the one before."""
    first_ends = ends[:_ANSWERS_PER_WINDOW]
    yield _Window(messages[: first_ends[-1]], first_ends)

    for number in range(_ANSWERS_PER_WINDOW, len(ends), _ANSWERS_PER_WINDOW):
        window_ends = ends[number - 1 : number + _ANSWERS_PER_WINDOW]
        start = window_ends[0] - 1
        # The system prompt and the latest question make it a chat that templates accept.
        opening = [message for message in messages[:1] if message["role"] == "system"]
        for index in range(start, -1, -1):
            if messages[index]["role"] == "user":
                opening.append(messages[index])
                break
        shift = len(opening) - start
        yield _Window(opening + messages[start : window_ends[-1]], [end + shift for end in window_ends])


def _render_in_windows(
    template: ChatTemplate, messages: list[Message], ends: list[int], tools: Tools
) -> list[Turn] | None:
    """Renders a long chat window by window, in linear time.

    Return None unless the turns join up to exactly the whole chat, which shows that no earlier turn is rewritten.
    """
    turns: list[Turn] = []
    for window in _windows(messages, ends):
        try:
            first_turn, *later_turns = _render_each(template, window.messages, window.ends, tools)
        except TemplateRefusal:
            return None
        if not all(turn.continues for turn in later_turns):
            return None
        if not turns:  # In every later window, the first turn is a repeat.
            turns.append(first_turn)
        turns += later_turns

    last_turn = render_turn(template, messages, tools)
    joined = "".join(turn.prompt + turn.answer for turn in turns)
    if joined == last_turn.prompt + last_turn.answer and turns[-1].answer == last_turn.answer:
        return turns
    return None


def _find_omissions(
    template: ChatTemplate, messages: list[Message], is_trained: list[bool], has_tools: bool
) -> set[str]:
    """Returns what the template harmlessly leaves out of a chat, and raise if it leaves out anything else.

    That depends only on the chat's shape, so each shape is checked once.
    """
    message_shapes = [
        (message["role"], not message["content"], "reasoning_content" in message, len(message.get("tool_calls", ())))
        for message in messages
    ]
    shape = (*message_shapes, *is_trained, has_tools)
    cache = template.omissions_by_shape
    if shape in cache:
        return cache[shape]

    sentinels = _with_sentinels(messages, has_tools)
    sentinel_messages = normalize_messages(template, sentinels.messages)
    texts = []
    try:
        for window in _windows(sentinel_messages, _trained_ends(sentinel_messages, is_trained)):
            turns = _render_each(template, window.messages, window.ends, sentinels.tools)
            texts += [turn.prompt + turn.answer for turn in turns]
    except TemplateRefusal:  # Rendering the row itself will say why, or else show that the sentinels were at fault.
        texts = []
    if len(cache) >= _MAX_CACHED_SHAPES:
        cache.clear()
    cache[shape] = _check_sentinels(template, sentinels.descriptions, texts)
    return cache[shape]


def _with_sentinels(messages: list[Message], has_tools: bool) -> _SentinelChat:
    descriptions: dict[str, str] = {}

    def new_sentinel(description: str) -> str:
        sentinel = f"MacftText{len(descriptions)}x"
        descriptions[sentinel] = description
        return sentinel

    tools = None
    if has_tools:
        tools = [probe_tool(new_sentinel("tools and tool calls")), probe_tool()]
    copies = []
    for message in messages:
        copy = dict(message)
        text_description = "an answer"
        calls = message.get("tool_calls")
        if calls:
            text_description = "the text beside a tool call"
            description = "tool calls" if len(calls) == 1 else "tool calls, or all but the first of a turn"
            copy["tool_calls"] = [probe_call({"key": new_sentinel(description)}, call_id=call["id"]) for call in calls]
        if message["content"]:
            copy["content"] = new_sentinel(_TEXT_DESCRIPTIONS.get(message["role"], text_description))
        if "reasoning_content" in message:
            copy["reasoning_content"] = new_sentinel(_EARLIER_REASONING)
        if "name" in message:
            copy["name"] = "tool"
        copies.append(copy)
    return _SentinelChat(copies, tools, descriptions)


def _check_sentinels(template: ChatTemplate, descriptions: dict[str, str], texts: Iterable[str]) -> set[str]:
    """Raises if a sentinel is missing from the rendered texts, unless it is reasoning. Returns what may be missing.

    Many templates keep reasoning for the last turn alone. With no texts, the template refused the chat.
    """
    rendered = "\n".join(filter(None, texts))
    if not rendered:
        return set()
    present = set(_NUMBERED_SENTINEL.findall(rendered))
    missing = [description for sentinel, description in descriptions.items() if sentinel not in present]
    for description in missing:
        if description != _EARLIER_REASONING:
            raise dropped_text_error(template, description)
    return set(missing)
