"""A chat, from whichever of its parts a row holds."""

from dataclasses import dataclass, field
from typing import Any

from macft.data.chat.messages import Message, are_parts, as_json_text, is_chat, is_message, read_message
from macft.data.chat.tool_calls import link_calls, read_tools
from macft.data.reading.rows import MAX_MESSAGES, BadRow, as_text, is_missing


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    context_only: set[int] = field(default_factory=set)
    """Assistant messages that are not to be trained: part of a prompt, or marked so."""
    unused: set[str] = field(default_factory=set)
    """What the row held, and the example will not."""
    has_text_prompt: bool = False
    """Such a prompt may have been put through a chat template already."""
    reasoning_column: str | None = None
    """Where the last answer's reasoning came from a column, which a template need not have a place for."""
    prefill: str = ""
    """The start of the last answer, which belongs to the prompt."""

    def is_short_exchange(self) -> bool:
        return 2 <= len(self.messages) <= 3 and not self.tools and all(len(m["content"]) < 4096 for m in self.messages)


def read_conversation(prompt: Any, answer: Any = None, system: Any = None, tools: Any = None) -> Conversation:
    """`prompt` is a whole chat, or the part of one that leads to `answer`. Each is text or a list of messages."""
    chat = Conversation([], has_text_prompt=answer is not None and isinstance(prompt, str))
    entries = _entries(prompt, "user", is_whole=answer is None)
    if answer is not None:
        chat.context_only.update(range(len(entries)))
        entries = entries + _entries(answer, "assistant", is_whole=False)
    if len(entries) > MAX_MESSAGES:
        raise BadRow(f"it has {len(entries):,} messages, and the limit is {MAX_MESSAGES:,}")
    has_calls = False
    for index, entry in enumerate(entries):
        message, trained = read_message(entry, chat.unused)
        chat.messages.append(message)
        has_calls = has_calls or "tool_calls" in message
        if not trained:
            chat.context_only.add(index)
    if has_calls:
        link_calls(chat.messages)
    if not is_missing(system):
        _add_system(chat, as_text(system, "system prompt"))
    if tools is not None:
        chat.tools = read_tools(tools, chat.unused)
    return chat


def continue_last_answer(chat: Conversation) -> None:
    """Joins the answer to one that its prompt has begun, as transformers' `continue_final_message` does."""
    if len(chat.messages) < 3:
        return
    begun, answer = chat.messages[-2:]
    if begun["role"] == answer["role"] == "assistant" and len(begun) == len(answer) == 2 and begun["content"].strip():
        chat.prefill = begun["content"]
        chat.messages[-2:] = [answer | {"content": chat.prefill + answer["content"]}]
        chat.context_only.discard(len(chat.messages) - 1)


def _add_system(chat: Conversation, text: str) -> None:
    if not chat.messages or chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": text})
        chat.context_only = {index + 1 for index in chat.context_only}
    elif chat.messages[0]["content"] != text:
        chat.unused.add("the system column, where the messages have a system prompt of their own")


def _entries(value: Any, role: str, is_whole: bool) -> list[dict[Any, Any]]:
    if not isinstance(value, list | tuple | dict):
        return [{"role": role, "content": value}]
    entries = [value] if isinstance(value, dict) else list(value)
    if is_whole or is_chat(entries) or (role == "user" and any(map(is_message, entries))):
        if not all(isinstance(entry, dict) for entry in entries):
            raise BadRow("each message should be an object with a role and content")
        return entries
    has_parts = bool(value) and are_parts(value, role, need_types=True)
    return [{"role": role, "content": value if has_parts else as_json_text(value)}]
