"""Builds a `Conversation` from its stored parts, and parses chats that are stored as one text."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from macft.data.chat.messages import Message, as_json_text, is_chat, is_content_parts, is_message, read_message
from macft.data.chat.tools import Tools, link_calls, read_tools
from macft.data.reading.rows import MAX_MESSAGES, BadRow, as_text, is_missing
from macft.json_types import JsonObject

_MAX_SHORT_MESSAGE_CHARACTERS = 4096

# A transcript is one text with `Human:` or `User:`, and `Assistant:`, before its turns.
_TRANSCRIPT_START = re.compile(r"\s*(?:#+ ?)?(?:system|human|user) ?:", re.IGNORECASE)
_USER_LABEL = re.compile(r"(?:^|\s|#)(?P<name>human|user) ?:", re.IGNORECASE)
_ASSISTANT_LABEL = re.compile(
    r"(?P<separator>\n?\r?\n|#+ ?| (?=ASSISTANT))(?P<name>assistant|ai|bot|gpt) ?:", re.IGNORECASE
)
_END_TOKEN = r"</s>|<\|endoftext\|>"
_AROUND_A_TURN = re.compile(rf"\A(?:\s*\n| +)|(?:{_END_TOKEN})\Z")


@dataclass(slots=True)
class Conversation:
    """A chat in the form that templates take, with what is known about how to train it."""

    messages: list[Message]
    tools: Tools = None
    context_only: set[int] = field(default_factory=set)
    """The indices of messages that are not trained, because they are part of a prompt or are marked so."""
    unused: set[str] = field(default_factory=set)
    """Descriptions of what the row held and the example will not."""
    has_text_prompt: bool = False
    """Whether the prompt was one text, which may have been put through a chat template already."""
    reasoning_column: str | None = None
    """The column that the last answer's reasoning came from, if any. A template need not have a place for it."""
    prefill: str = ""
    """The start of the last answer, which belongs to the prompt."""
    image_folder: Path | None = None
    """Where the paths of its images start. With None, as for a request to the server, it may name no file."""

    @property
    def has_images(self) -> bool:
        return any("images" in message for message in self.messages)

    def is_short_exchange(self) -> bool:
        """Tells whether this is one short question and its answer, whose prompt can be rendered along with others."""
        if self.tools or not 2 <= len(self.messages) <= 3:
            return False
        for message in self.messages:
            if len(message["content"]) >= _MAX_SHORT_MESSAGE_CHARACTERS or "images" in message:
                return False
        return True


def read_conversation(
    prompt: object, answer: object = None, system: object = None, tools: object = None
) -> Conversation:
    """Builds a conversation. `prompt` is a whole chat, or the part of one that leads to `answer`.

    Each of those two is a text or a list of messages.
    """
    chat = Conversation([], has_text_prompt=answer is not None and isinstance(prompt, str))
    entries = _as_entries(prompt, "user", is_whole_chat=answer is None)
    if answer is not None:
        chat.context_only.update(range(len(entries)))
        entries += _as_entries(answer, "assistant", is_whole_chat=False)
    if len(entries) > MAX_MESSAGES:
        raise BadRow(f"it has {len(entries):,} messages, and the limit is {MAX_MESSAGES:,}")

    has_calls = False
    for index, entry in enumerate(entries):
        message, is_trained = read_message(entry, chat.unused)
        chat.messages.append(message)
        has_calls |= "tool_calls" in message
        if not is_trained:
            chat.context_only.add(index)
    if has_calls:
        link_calls(chat.messages)
    if not is_missing(system):
        _add_system_prompt(chat, as_text(system, "system prompt"))
    if tools is not None:
        chat.tools = read_tools(tools, chat.unused)
    return chat


def continue_last_answer(chat: Conversation) -> None:
    """Joins the answer to one that its prompt has begun, as transformers' `continue_final_message` does."""
    if len(chat.messages) < 3:
        return
    prefill, answer = chat.messages[-2:]
    if prefill["role"] != "assistant" or answer["role"] != "assistant":
        return
    have_only_text = len(prefill) == len(answer) == 2
    if have_only_text and prefill["content"].strip():
        chat.prefill = prefill["content"]
        chat.messages[-2:] = [answer | {"content": chat.prefill + answer["content"]}]
        chat.context_only.discard(len(chat.messages) - 1)


def read_transcript(text: object) -> list[Message] | None:
    """Returns the messages of a transcript, or None if the value is not one.

    Only the names and the separator that it starts with open a turn, so a line that quotes another speaker does not.
    """
    if not isinstance(text, str) or not _TRANSCRIPT_START.match(text):
        return None
    user = _USER_LABEL.search(text)
    if not user:
        return None
    assistant = _find_assistant_label(text, user.end())
    if not assistant:
        return None

    roles = {user["name"]: "user", assistant["name"]: "assistant"}
    separator = _separator_pattern(assistant["separator"])
    messages = _split_transcript(text, roles, separator)
    if has_two_answers_in_a_row(messages):
        # A single newline may have opened the user's turn between them.
        return _split_transcript(text, roles, rf"{separator}|\n")
    return messages


def has_two_answers_in_a_row(messages: list[Message]) -> bool:
    return any(first["role"] == second["role"] == "assistant" for first, second in pairwise(messages))


def _add_system_prompt(chat: Conversation, text: str) -> None:
    if not chat.messages or chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": text})
        chat.context_only = {index + 1 for index in chat.context_only}
    elif chat.messages[0]["content"] != text:
        chat.unused.add("the system column, where the messages have a system prompt of their own")


def _as_entries(value: object, role: str, is_whole_chat: bool) -> list[JsonObject]:
    """Returns the stored messages that a value holds. Any other value is the content of one message in `role`."""
    if not isinstance(value, list | tuple | dict):
        return [{"role": role, "content": value}]
    entries = [value] if isinstance(value, dict) else list(value)
    if is_whole_chat or is_chat(entries) or (role == "user" and any(map(is_message, entries))):
        if not all(isinstance(entry, dict) for entry in entries):
            raise BadRow("each message should be an object with a role and content")
        return entries
    if value and is_content_parts(value, role, need_types=True):
        return [{"role": role, "content": value}]
    return [{"role": role, "content": as_json_text(value)}]


def _find_assistant_label(text: str, start: int) -> re.Match[str] | None:
    for label in _ASSISTANT_LABEL.finditer(text, start):
        # In mid-line, only Vicuna's capitals open a turn.
        if label["separator"] != " " or label["name"] == "ASSISTANT":
            return label
    return None


def _separator_pattern(first_separator: str) -> str:
    """Returns a regular expression for what stands between turns, from what stood before the first answer."""
    if first_separator.count("\n") > 1:
        return r"\n\r?\n"
    if first_separator == "\r\n":
        return r"\n"
    if first_separator == " ":
        return r"\s"
    return re.escape(first_separator[-4:])


def _split_transcript(text: str, roles: dict[str, str], separator: str) -> list[Message]:
    names = "|".join(roles)
    before_first_turn = rf"^\s*(?:#+ ?)?(?=(?i:system)|{names})"
    before_later_turn = rf"(?:{separator}|{_END_TOKEN})(?={names})"
    pieces = re.split(rf"(?:{before_first_turn}|{before_later_turn})(\w+) ?:", text)
    messages = []
    for name, content in zip(pieces[1::2], pieces[2::2]):
        content = _AROUND_A_TURN.sub("", content.rstrip()).rstrip()
        messages.append({"role": roles.get(name, "system"), "content": content})
    return messages
