"""A row's chat: from its messages, from a prompt and an answer, or from a preference pair."""

import re
from contextlib import suppress
from typing import Any

from macft.data.chat.conversations import Conversation, continue_last_answer, read_conversation
from macft.data.chat.messages import REASONING_KEYS, as_json_text, is_answer, is_chat, is_switch
from macft.data.chat.transcripts import has_two_answers_in_a_row, read_transcript
from macft.data.chat.turn_flags import flag_named
from macft.data.reading import columns as names
from macft.data.reading.columns import matching, plain_name
from macft.data.reading.labels import as_flag
from macft.data.reading.rows import Row, SkipRow, as_text, is_filled, is_missing, parsed

_OPENS_A_LIST = re.compile(r"\s*\[\s*[{\[(\]]")


def whole_chat(row: Row, column: str) -> Conversation:
    value = row.cell(column)
    if is_missing(value):
        raise SkipRow("it has no messages")
    messages = value if isinstance(value, list) else _transcript(value) or parsed(value, "messages")
    return _chat(row, _with_row_flags(row, messages) if len(row.fields) > 1 else messages, None)


def answered_prompt(row: Row, prompt: str, answer: str, reads_transcripts: bool) -> Conversation:
    reply = _messages_or_text(row.cell(answer))
    lead = _lead(row, prompt, reads_transcripts)
    if not is_filled(lead) or is_missing(reply):
        raise SkipRow("the answer is empty" if is_filled(lead) else "the prompt is empty")
    reply = _after_transcript(row.cell(prompt), lead, reply)
    earlier = _history(row) if isinstance(lead, str) else []
    if earlier and not is_chat(reply):
        turns = [("user", lead), ("assistant", reply)]
        chat = _chat(row, [*earlier, *({"role": role, "content": text} for role, text in turns)], None)
    else:
        reply = _without_repeated_prompt(lead, reply)
        chat = _chat(row, [*earlier, {"role": "user", "content": lead}] if earlier else lead, reply)
    last = chat.messages[-1]
    for column in matching(row.fields, REASONING_KEYS):
        is_text = isinstance(row.fields[column], str) and is_filled(row.fields[column])
        is_text = is_text and not is_switch(row.fields[column])
        if is_text and column not in row.used and last["role"] == "assistant" and "reasoning_content" not in last:
            last["reasoning_content"], chat.reasoning_column = as_text(row.cell(column), "reasoning"), column
    return chat


def preference_pair(
    row: Row, prompt: str | None, reads_transcripts: bool
) -> tuple[Conversation, Conversation] | tuple[str, str]:
    """Two conversations that differ in their last answer, or two plain texts."""
    chosen, rejected = (_messages_or_text(row.cell(column)) for column in names.PAIR)
    if not (is_filled(chosen) and is_filled(rejected)):
        raise SkipRow("one of its two answers is missing")
    if chosen == rejected:
        raise SkipRow("its two answers are the same")
    if reads_transcripts and read_transcript(chosen) and read_transcript(rejected):
        chosen, rejected = _transcript(chosen), _transcript(rejected)
    lead = _lead(row, prompt, reads_transcripts)
    if is_chat(chosen) and is_chat(rejected) and chosen[0] == rejected[0]:
        # Each side is a whole chat: what they share is the prompt.
        same = next((i for i, (a, b) in enumerate(zip(chosen[:-1], rejected[:-1])) if a != b), None)
        shared = min(len(chosen), len(rejected)) - 1 if same is None else same
        before = lead if isinstance(lead, list) and lead[:1] != chosen[:1] else []
        if not before and not _is_within(lead, chosen[:shared]):
            row.used -= {*matching(row.fields, (plain_name(prompt or ""), *names.CONTEXT))}
        lead, chosen, rejected = before + chosen[:shared], chosen[shared:], rejected[shared:]
    elif not is_filled(lead):
        if not isinstance(chosen, str) or not isinstance(rejected, str):
            raise SkipRow("it has no prompt")
        return as_text(chosen, "chosen text"), as_text(rejected, "rejected text")
    else:
        chosen, rejected = (_after_transcript(row.cell(prompt), lead, side) for side in (chosen, rejected))
        chosen, rejected = (_without_repeated_prompt(lead, side) for side in (chosen, rejected))
    return _chat(row, lead, chosen), _chat(row, lead, rejected)


def _without_repeated_prompt(lead: Any, reply: Any) -> Any:
    """An answer may be given as a whole chat, which then has the prompt in it once more."""
    if not is_chat(reply) or is_answer(reply[0]):
        return reply
    prompt, turns = (read_conversation(own).messages for own in (lead, reply))
    if turns[: len(prompt)] == prompt:
        return reply[len(prompt) :]
    if prompt[-1] in turns:
        raise SkipRow("an answer is a whole chat that opens otherwise than the prompt does, as with a system prompt")
    return reply


def _after_transcript(prompt: Any, lead: Any, reply: Any) -> Any:
    """An answer that carries a transcript on is in its form, and may hold further turns."""
    if not (isinstance(reply, str) and is_chat(lead) and read_transcript(prompt)):
        return reply
    turns = (_transcript(prompt.rstrip() + reply) or [])[len(lead) :]
    return turns[0]["content"] if len(turns) == 1 else turns


def _lead(row: Row, prompt: str | None, reads_transcripts: bool) -> Any:
    """The prompt, as messages or as text. Alpaca's `input` and Dolly's `context` follow the instruction."""
    lead = _messages_or_text(row.cell(prompt))
    if isinstance(lead, list):
        return lead
    extra = [column for column in matching(row.fields, names.CONTEXT) if column not in row.used]
    parts = [_text(part) for part in (lead, *map(row.cell, extra))] if prompt else []
    row.used -= set() if prompt else set(extra)
    text = "\n\n".join(part for part in parts if not is_missing(part))
    # A dialogue that does not end by calling for the next turn is something to write about.
    asks = reads_transcripts and text.rstrip().endswith(":") and (turns := read_transcript(text))
    if asks and turns and turns[-1] == {"role": "assistant", "content": ""}:
        return turns[:-1]
    return text


def _history(row: Row) -> list[Any]:
    """Earlier exchanges, as pairs of a prompt and an answer or as messages."""
    for column in matching(row.fields, ("history",)):
        value = row.fields[column]
        if isinstance(value, str) and _OPENS_A_LIST.match(value):
            value = parsed(value, "earlier turns")
        if is_chat(value):
            turns = value
        elif isinstance(value, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
            turns = [
                {"role": role, "content": text} for pair in value for role, text in zip(("user", "assistant"), pair)
            ]
        else:
            continue
        row.used.add(column)
        return turns
    return []


def _with_row_flags(row: Row, messages: Any) -> Any:
    """A column such as `loss_mask` may hold a flag for each message, for each answer, or for the row."""
    for column in [column for column in row.fields if flag_named(column) and is_chat(messages)]:
        flags = row.fields[column]
        if isinstance(flags, str) and flags.startswith("["):
            flags = parsed(flags, "flags")
        places = list(range(len(messages)))
        if not isinstance(flags, list) or len(flags) != len(messages):
            places = [place for place, message in enumerate(messages) if is_answer(message)]
        if as_flag(flags) is not None:
            flags = [flags] * len(places)
        if isinstance(flags, list) and len(flags) == len(places):
            given = dict(zip(places, flags))
            messages = [
                m | {column: given[n]} if n in given and isinstance(m, dict) else m for n, m in enumerate(messages)
            ]
            row.used.add(column)
    return messages


def _chat(row: Row, lead: Any, reply: Any) -> Conversation:
    if len(row.fields) == 1:
        return read_conversation(lead, reply)
    system, tools = (
        row.cell(next((column for column in matching(row.fields, usual) if is_filled(row.fields[column])), None))
        for usual in (names.SYSTEM, names.TOOLS)
    )
    chat = read_conversation(lead, reply, system, tools)
    if isinstance(reply, str):
        continue_last_answer(chat)
    return chat


def _messages_or_text(value: Any) -> Any:
    """Messages that a table holds as text are parsed. Any other text, JSON included, stays text."""
    if isinstance(value, str) and _OPENS_A_LIST.match(value):
        if value.startswith(('[{"role"', "[{'role'", '[{"from"', "[{'from'")):
            found = parsed(value, "messages")
            return found if is_chat(found) else value
        with suppress(SkipRow):
            if is_chat(found := parsed(value, "messages")):
                return found
    return value


def _transcript(value: Any) -> list[Any] | None:
    turns = read_transcript(value)
    if turns and has_two_answers_in_a_row(turns):
        raise SkipRow("its transcript has two answers in a row, so the first may hold another speaker's words")
    return turns


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return as_json_text(value) if value else ""
    return as_text(value, "prompt")


def _is_within(lead: Any, messages: list[Any]) -> bool:
    if isinstance(lead, list):
        return lead == messages[: len(lead)]
    return not lead or any(lead in message.values() for message in messages if isinstance(message, dict))
