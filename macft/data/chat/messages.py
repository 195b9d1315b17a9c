"""One message as people store it (OpenAI's, ShareGPT's), brought to the form that chat templates take.

Whatever it holds beyond that form is added to `unused`.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from macft.data.chat.tool_calls import read_calls
from macft.data.chat.turn_flags import is_trained
from macft.data.reading.rows import BadRow, SkipRow, as_text, is_filled
from macft.errors import listing

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

_ROLES = dict.fromkeys(("user", "human", "prompter"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("system", "developer"), "system")
_ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool")
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning", "reasoning_text")
_MEDIA_PARTS, _OTHER_PARTS = ("image", "audio", "video", "file", "document"), ("tool_", "refusal", "redacted_")
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high", "enabled", "disabled")
_THOUGHT_FIRST = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


def is_message(value: Any) -> bool:
    """As against an answer that is an object, which may well have a key such as `role` or `text`."""
    keys = {str(key).lower() for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(_ROLE_KEYS) and (len(keys) == 1 or not keys.isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS)))


def is_chat(value: Any) -> bool:
    """Whether it is a list that starts with a message in a known role."""
    if not (isinstance(value, list) and value and is_message(value[0])):
        return False
    return any(str(key).lower() in _ROLE_KEYS and str(item).strip().lower() in _ROLES for key, item in value[0].items())


def is_answer(value: Any) -> bool:
    roles = (item for key, item in value.items() if str(key).lower() in _ROLE_KEYS) if isinstance(value, dict) else ()
    return any(_ROLES.get(str(role).strip().lower()) == "assistant" for role in roles)


def read_message(entry: dict[Any, Any], unused: set[str]) -> tuple[Message, bool]:
    """The message, and whether it may be trained."""
    if len(entry) == 2 and entry.get("role") in ("user", "assistant") and type(entry.get("content")) is str:
        return {"role": entry["role"], "content": as_text(entry["content"], f"{entry['role']} message")}, True
    rest = {str(key).lower(): item for key, item in entry.items() if item is not None}
    given = str(_take(rest, _ROLE_KEYS) or "").strip().lower()
    if given not in _ROLES:
        problem = f"the role {given[:40]!r} is unknown" if given else f"a message has no role, only {listing(rest)}"
        raise BadRow(f"{problem}. The roles are system, user (or human), assistant (or gpt) and tool")
    role, content = _ROLES[given], _take(rest, _CONTENT_KEYS)
    content, calls = (None, content) if given == "function_call" else (content, _take(rest, _CALL_KEYS))
    if content is None and isinstance(calls, str) and (thought := _THOUGHT_FIRST.match(calls)):
        content, calls = thought[0], calls[thought.end() :]
    text, reasoning = _content(content, role, unused)
    message: Message = {"role": role, "content": text}
    if calls := read_calls(calls, unused):
        message["tool_calls"] = calls
    keys = [key for key in REASONING_KEYS if not is_switch(rest.get(key))]
    if role == "assistant" and (reasoning := reasoning or _reasoning(_take(rest, keys))):
        message["reasoning_content"] = reasoning
    if role == "tool":
        message |= {key: as_text(rest.pop(key), key) for key in ("name", "tool_call_id") if key in rest}
    trained = is_trained(rest, role == "assistant", unused)
    unused.update(f"the key {key[:60]} of a message" for key, item in rest.items() if is_filled(item))
    return message, trained


def _take(rest: dict[str, Any], keys: Iterable[str]) -> Any:
    """The first of these that holds something. Another that differs from it is left, to be named as unused."""
    present = [key for key in keys if key in rest]
    value = next((rest[key] for key in present if is_filled(rest[key])), rest[present[0]] if present else None)
    for key in present:
        if rest[key] is value or rest[key] == value:
            del rest[key]
    return value


def _content(content: Any, role: str, unused: set[str]) -> tuple[str, str]:
    """Its text, and any reasoning among its parts."""
    if isinstance(content, dict) and content.keys() == {"type", "text"} and content["type"] in _TEXT_PARTS:
        content = [content]
    if not isinstance(content, dict | list):
        return as_text(content, f"{role} message"), ""
    if len(content) == 1 and isinstance(content, list) and isinstance(content[0], str) and role in ("user", "system"):
        return as_text(content[0], f"{role} message"), ""
    if not are_parts(content, role):
        return as_json_text(content), ""
    texts, reasonings = [], []
    for part in content:
        rest = {"text": part} if isinstance(part, str) else dict(part)
        kind = rest.pop("type", None) or "text"
        if kind in _TEXT_PARTS:
            texts.append(as_text(rest.pop("text", None), f"{role} message"))
        elif kind in _REASONING_PARTS and role == "assistant":
            reasonings.append(_reasoning(_take(rest, (*REASONING_KEYS, "text"))))
        else:
            raise SkipRow(f"a message has a part that is not text ({str(kind)[:40]})")
        if not is_trained(rest, role == "assistant", unused):
            raise BadRow("a part of an answer is marked as not to be trained, and only a whole turn can be")
        unused.update(f"the key {str(key)[:60]} of a message's part" for key, item in rest.items() if is_filled(item))
    return "".join(texts), "".join(reasonings)


def are_parts(content: Any, role: str, *, need_types: bool = False) -> bool:
    """As against a list that is the content itself, such as files that a tool found."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        kind = str(item.get("type") or "").removeprefix("input_")
        is_media = kind.startswith(_MEDIA_PARTS) and (role == "user" or bool(item.keys() & {kind, "source", "url"}))
        is_bare = item.keys() == {"text"} and not need_types
        return kind in (*_TEXT_PARTS, *_REASONING_PARTS) or kind.startswith(_OTHER_PARTS) or is_media or is_bare

    if not isinstance(content, list) or not all(isinstance(item, str | dict) for item in content):
        return False
    return any(map(is_part, content)) or (not content and role != "tool")


def is_switch(value: Any) -> bool:
    """Under a name such as `reasoning`, some data sets say only whether there is any."""
    return isinstance(value, bool | int | float) or (isinstance(value, str) and value.strip().lower() in _SWITCHES)


def as_json_text(value: Any) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=str), "message")


def _reasoning(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(step, str) for step in value):
        value = "\n".join(value)
    return _content(value, "reasoning", set())[0] if is_filled(value) else ""
