"""A whole chat as turns, in time that grows with its length, and with proof that the template kept all of it."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.conversations import Conversation
from macft.data.chat.messages import Message
from macft.data.chat.rendering import Refused, tool, tool_call
from macft.data.chat.spelling import escaped, spelled, tidied
from macft.data.chat.templated import templated_turn
from macft.data.chat.turns import Tools, Turn, drops, render_turn
from macft.data.reading.rows import SkipRow, as_text, is_missing
from macft.models.tokenization.tokenizer import MOST_CHARACTERS_PER_TOKEN

_ANSWERS_IN_A_WINDOW = 4
_MOST_SHAPES_KEPT = 4096
_NUMBERED = re.compile(r"MacftText\d+x")
_TEXTS = {"system": "a system message", "user": "a user's message", "tool": "tool calls or their results"}
_REASONING = "reasoning in earlier turns that are not trained, which the chat template leaves out"


def render_prompt(template: ChatTemplate, messages: list[Message], tools: Tools = None) -> list[int]:
    """The tokens from which generation answers."""
    messages = [_tidied_context(template, message) for message in messages]
    marked, meanings = _marked(messages)
    marked_tools = [tool("MacftText0x"), tool()] if tools else None
    meanings = ({"MacftText0x": "tools and tool calls"} if tools else {}) | meanings
    _check_marks(template, meanings, [template.render.probe(spelled(template, marked), marked_tools, prompt=True)])
    text = template.render(spelled(template, messages), _as_plain_tools(template, tools), prompt=True)
    return template.tokenizer.encode_marked([text])[0]


def render_turns(template: ChatTemplate, chat: Conversation, max_length: int) -> list[Turn]:
    """Adds to `chat.unused`."""
    answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    # A greeting that opens the chat follows no prompt, so generation could never be asked for it.
    trained = [index > 0 and index not in chat.context_only for index in answers]
    _check_filled(chat.messages, answers, trained)
    if chat.has_text_prompt and (turn := templated_turn(template, chat)):
        return [turn]
    end = max(index for index, wanted in zip(answers, trained) if wanted) + 1
    if end < len(chat.messages):
        chat.unused.add("messages after the last answer that is trained")
    messages = chat.messages[:end]
    if chat.reasoning_column and (not template.takes_reasoning or template.shipped_as == "plain"):
        chat.unused.add(f"the column {chat.reasoning_column}")
        messages[-1] = {key: value for key, value in messages[-1].items() if key != "reasoning_content"}
    for index in answers:
        if index < end:
            messages[index] = tidied(template, messages[index])
    chat.unused |= _left_out(template, messages, trained, bool(chat.tools))

    messages, tools = spelled(template, messages), _as_plain_tools(template, chat.tools)
    ends = _ends(messages, trained)
    turns = _in_windows(template, messages, ends, tools) if len(ends) > 2 * _ANSWERS_IN_A_WINDOW else None
    turns = turns or list(_chained(_one_by_one(template, messages, ends, tools, max_length)))
    for turn in turns:
        as_text(turn.prompt, "prompt"), as_text(turn.answer, "answer")
    if chat.prefill:
        _move_to_prompt(turns[-1], chat.prefill)
    return turns


def _move_to_prompt(turn: Turn, prefill: str) -> None:
    """With whatever the template writes before it. A space at its end stays with the word that follows."""
    before, begun, rest = turn.answer.partition(prefill.strip())
    if not begun:
        raise SkipRow("the chat template changes the answer that its prompt has begun")
    turn.prompt, turn.answer = turn.prompt + before + begun, rest


def _as_plain_tools(template: ChatTemplate, tools: Tools) -> Tools:
    return escaped(template, tools) if tools and template.controls.search(str(tools)) else tools


def _check_filled(messages: list[Message], answers: list[int], trained: list[bool]) -> None:
    for message in messages[: max(answers, default=-1) + 1]:
        if is_missing(message["content"]) and message["role"] in ("user", "assistant") and "tool_calls" not in message:
            raise SkipRow("a user's message is empty" if message["role"] == "user" else "an answer is empty")
    if not any(trained):
        raise SkipRow("it has no answer to train on")


def _tidied_context(template: ChatTemplate, message: Message) -> Message:
    try:
        return tidied(template, message) if message["role"] == "assistant" else message
    except SkipRow:  # An earlier answer was cut off while it reasoned.
        return message


def _ends(messages: list[Message], trained: list[bool]) -> list[int]:
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return [index + 1 for index, wanted in zip(answers, trained) if wanted]


def _one_by_one(
    template: ChatTemplate, messages: list[Message], ends: list[int], tools: Tools, max_length: float
) -> Iterator[Turn]:
    is_past_the_cut = False
    for end in ends:
        if end == ends[-1] or not is_past_the_cut:
            turn = render_turn(template, messages[:end], tools)
            is_past_the_cut = len(turn.prompt) > MOST_CHARACTERS_PER_TOKEN * max_length
            yield turn


def _chained(turns: Iterable[Turn]) -> Iterator[Turn]:
    before = None
    for turn in turns:
        continues = before is not None and turn.prompt.startswith(before)
        yield Turn(turn.prompt[len(before or "") :], turn.answer, True) if continues else turn
        before = turn.prompt + turn.answer


def _windows(messages: list[Message], ends: list[int]) -> Iterator[tuple[list[Message], list[int]]]:
    """Short chats that hold a few answers each. All but the first begin with the last answer of the one before."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    yield messages[: ends[:_ANSWERS_IN_A_WINDOW][-1]], ends[:_ANSWERS_IN_A_WINDOW]
    for at in range(_ANSWERS_IN_A_WINDOW, len(ends), _ANSWERS_IN_A_WINDOW):
        own = ends[at - 1 : at + _ANSWERS_IN_A_WINDOW]
        first = own[0] - 1
        asked = next((index for index in range(first, -1, -1) if messages[index]["role"] == "user"), None)
        lead = system + ([] if asked is None else [messages[asked]])
        yield lead + messages[first : own[-1]], [end - first + len(lead) for end in own]


def _in_windows(template: ChatTemplate, messages: list[Message], ends: list[int], tools: Tools) -> list[Turn] | None:
    """None unless the windows' turns join up to exactly the last prompt, so that nothing earlier was rewritten."""
    turns: list[Turn] = []
    for window, own in _windows(messages, ends):
        try:
            found = list(_chained(_one_by_one(template, window, own, tools, float("inf"))))
        except Refused:
            return None
        if not all(turn.continues for turn in found[1:]):
            return None
        turns += found[bool(turns) :]
    last = render_turn(template, messages, tools)
    is_same = "".join(turn.prompt + turn.answer for turn in turns) == last.prompt + last.answer
    return turns if is_same and turns[-1].answer == last.answer else None


def _left_out(template: ChatTemplate, messages: list[Message], trained: list[bool], has_tools: bool) -> set[str]:
    """Renders a chat of the same shape with a mark for each text, since real texts repeat and get quoted."""
    kinds = [(m["role"], not m["content"], "reasoning_content" in m, len(m.get("tool_calls", ()))) for m in messages]
    shape = (*kinds, *trained, has_tools)
    if shape not in template.checked_shapes:
        marked, meanings = _marked(messages)
        tools = [tool("MacftText0x"), tool()] if has_tools else None
        marked = spelled(template, marked)
        try:
            turns = [
                turn
                for window, own in _windows(marked, _ends(marked, trained))
                for turn in _chained(_one_by_one(template, window, own, tools, float("inf")))
            ]
        except Refused:  # The row's own turn will say why, or else show that the marks were at fault.
            turns = []
        meanings = ({"MacftText0x": "tools and tool calls"} if has_tools else {}) | meanings
        if len(template.checked_shapes) >= _MOST_SHAPES_KEPT:
            template.checked_shapes.clear()
        template.checked_shapes[shape] = _check_marks(template, meanings, [t.prompt + t.answer for t in turns])
    return template.checked_shapes[shape]


def _marked(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages with a mark for each text, and what each mark stands for."""
    meanings: dict[str, str] = {}
    numbers = count(1)

    def mark(meaning: str) -> str:
        meanings[text := f"MacftText{next(numbers)}x"] = meaning
        return text

    marked = []
    for message in messages:
        copy, calls = dict(message), message.get("tool_calls", ())
        what = "tool calls" if len(calls) == 1 else "tool calls, or all but the first of a turn"
        if calls:
            copy["tool_calls"] = [tool_call({"key": mark(what)}) | {"id": call["id"]} for call in calls]
        if message["content"]:
            copy["content"] = mark(_TEXTS.get(message["role"], "the text beside a tool call" if calls else "an answer"))
        if "reasoning_content" in message:
            copy["reasoning_content"] = mark(_REASONING)
        if "name" in message:
            copy["name"] = "tool"
        marked.append(copy)
    return marked, meanings


def _check_marks(template: ChatTemplate, meanings: dict[str, str], texts: list[str]) -> set[str]:
    """Raises if any is missing but reasoning, which many templates keep for the last turn alone."""
    shown = {mark for text in texts for mark in _NUMBERED.findall(text)}
    missing = [meaning for mark, meaning in meanings.items() if mark not in shown] if any(texts) else []
    if lost := [meaning for meaning in missing if meaning != _REASONING]:
        raise drops(template, lost[0])
    return set(missing)
