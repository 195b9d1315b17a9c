"""Brings one message, as people store it (OpenAI's form, ShareGPT's), to the form that chat templates take.

Whatever a message holds beyond that form is described in the set `unused`, so that the user can be told.
"""

import json
import re
import secrets
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeGuard

from macft.data.chat.tools import read_calls
from macft.data.images.references import SOURCE_KEYS, has_image_suffix, is_blank, is_embedded
from macft.data.reading.image_columns import IMAGE_TAG
from macft.data.reading.labels import as_number
from macft.data.reading.rows import BadRow, SkipRow, as_text, is_filled, is_missing
from macft.errors import listing
from macft.json_types import JsonObject

Message = JsonObject
"""A message as templates take it: `role` and `content`, and perhaps `reasoning_content` and `tool_calls`.

A tool's result may have `name` and `tool_call_id`. A key with nothing to hold is left out. Until it is
rendered, a message may have `images` too: see `chat/images.py`.
"""
IMAGE_MARK = f"\ufffc{secrets.token_hex(16)}"
"""Stands for an image in a message's text. A user cannot guess it."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_CALL_KEYS = ("tool_calls", "function_call")

# The types of the parts that a message's content may be a list of. The last two are prefixes.
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_path")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_MEDIA_PARTS = ("image", "audio", "video", "file", "document")
_OTHER_PARTS = ("tool_", "refusal", "redacted_")

_SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high", "enabled", "disabled")
_LEADING_THINK_BLOCK = re.compile(r"\s*<think>.*?</think>", re.DOTALL)

# The keys with which data sets say whether a turn is trained, such as `weight`, `train_on_turn` and `loss_mask`,
# without separators or letter case. A bare `mask` is used with both meanings.
_LOSS_FLAG = re.compile(
    r"(?P<negated>no|not|dont|donot|skip|ignore|exclude|disable|mask)?"
    r"(?:do|is|should|has|use|compute|calc|calculate|with|step|turn|include)?"
    r"(?:in|for|from|on)?"
    r"(?:train(?:ing|able|ed)?|loss|weight|learn(?:able)?|supervised?)"
    r"(?:on|this|turn|message|mask|weight|scale|flag)*"
    r"|(?P<excluded>(?:is)?(?:masked|ignored?|skip(?:ped)?|excluded?))"
    r"|(?P<ambiguous>mask)"
)
_FLAG_WORDS = {"yes": 1, "y": 1, "on": 1, "no": 0, "n": 0, "off": 0}


def is_message(value: object) -> bool:
    """Tells a message from an answer that is an object, which may well have a key such as `role` or `text`."""
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    has_role = not keys.isdisjoint(_ROLE_KEYS)
    has_body = not keys.isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS))
    return has_role and (has_body or len(keys) == 1)


def is_chat(value: object) -> TypeGuard[list[JsonObject]]:
    """Tells whether a value is a list that starts with a message in a known role."""
    if not isinstance(value, list) or not value:
        return False
    return is_message(value[0]) and bool(_known_roles(value[0]))


def is_answer(value: object) -> bool:
    """Tells whether a value is a message of the assistant's."""
    return isinstance(value, dict) and "assistant" in _known_roles(value)


def is_content_parts(content: object, role: str, *, need_types: bool = False) -> bool:
    """Tells a list of content parts from a list that is itself the content, such as the files that a tool found.

    With `need_types`, an object that has only a `text` does not count as a part.
    """
    if not isinstance(content, list) or not all(isinstance(item, str | dict) for item in content):
        return False
    if not content:
        return role != "tool"
    return any(isinstance(item, dict) and _is_part(item, role, need_types) for item in content)


def is_switch(value: object) -> bool:
    """Tells whether a value only says if there is reasoning, as some data sets do under a name such as `reasoning`."""
    if isinstance(value, str):
        return value.strip().lower() in _SWITCH_WORDS
    return isinstance(value, bool | int | float)


@lru_cache(1024)
def match_loss_flag(key: str) -> re.Match[str] | None:
    """Returns a match if a key says whether a turn is trained. Its groups tell which way it is meant."""
    return _LOSS_FLAG.fullmatch(re.sub(r"[\s_-]", "", key[:60].lower()))


def as_json_text(value: object) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=str), "message")


def read_message(entry: JsonObject, unused: set[str]) -> tuple[Message, bool]:
    """Returns a stored message in the templates' form, and whether its flags let it be trained."""
    # Most messages are in that form already.
    if len(entry) == 2 and entry.get("role") in ("user", "assistant") and type(entry.get("content")) is str:
        return {"role": entry["role"], "content": as_text(entry["content"], f"{entry['role']} message")}, True

    # Each key is taken out of these as it is read, so that what is left is unused.
    fields = {str(key).lower(): value for key, value in entry.items() if value is not None}
    stored_role = _pop_role(fields)
    role = _ROLES[stored_role]
    if stored_role == "function_call":
        content = None
        stored_calls = _pop_first(fields, _CONTENT_KEYS)
    else:
        content = _pop_first(fields, _CONTENT_KEYS)
        stored_calls = _pop_first(fields, _CALL_KEYS)
    if content is None and isinstance(stored_calls, str):
        think_block = _LEADING_THINK_BLOCK.match(stored_calls)
        if think_block:
            content = think_block[0]
            stored_calls = stored_calls[think_block.end() :]

    images: list[object] = []
    text, reasoning = _read_content(content, role, unused, images)
    if role != "assistant" and not images:
        images = _pop_images_beside_content(fields)
        if images and IMAGE_MARK not in text:
            text = _with_image_marks(text, len(images))
    message: Message = {"role": role, "content": text}
    if images:
        message["images"] = images
    calls = read_calls(stored_calls, unused)
    if calls:
        message["tool_calls"] = calls
    if role == "assistant":
        if not reasoning:
            reasoning_keys = [key for key in REASONING_KEYS if not is_switch(fields.get(key))]
            reasoning = _read_reasoning(_pop_first(fields, reasoning_keys))
        if reasoning:
            message["reasoning_content"] = reasoning
    if role == "tool":
        for key in ("name", "tool_call_id"):
            if key in fields:
                message[key] = as_text(fields.pop(key), key)

    is_trained = _pop_loss_flags(fields, role, unused)
    _report_unused(fields, "a message", unused)
    return message, is_trained


def _known_roles(entry: JsonObject) -> list[str]:
    """Returns the known roles under an entry's role keys, by the names that templates use."""
    names = [str(value).strip().lower() for key, value in entry.items() if str(key).lower() in _ROLE_KEYS]
    return [_ROLES[name] for name in names if name in _ROLES]


def _is_part(item: JsonObject, role: str, need_types: bool) -> bool:
    kind = str(item.get("type") or "").removeprefix("input_")
    if kind in _TEXT_PARTS or kind in _REASONING_PARTS or kind.startswith(_OTHER_PARTS):
        return True
    if kind.startswith(_MEDIA_PARTS):
        return role in ("user", "system") or bool(item.keys() & {kind, "source", "url"})
    return item.keys() == {"text"} and not need_types


def _pop_role(fields: JsonObject) -> str:
    role = str(_pop_first(fields, _ROLE_KEYS) or "").strip().lower()
    if role in _ROLES:
        return role
    problem = f"the role {role[:40]!r} is unknown" if role else f"a message has no role, only {listing(fields)}"
    raise BadRow(f"{problem}. The roles are system, user (or human), assistant (or gpt) and tool")


def _pop_first(fields: JsonObject, keys: Iterable[str]) -> object:
    """Takes out the first of these keys that holds something. One that differs from it stays, to be named as unused."""
    present = [key for key in keys if key in fields]
    if not present:
        return None
    filled = [key for key in present if is_filled(fields[key])]
    value = fields[(filled or present)[0]]
    for key in present:
        if fields[key] is value or fields[key] == value:
            del fields[key]
    return value


def _read_content(content: object, role: str, unused: set[str], images: list[object]) -> tuple[str, str]:
    """Returns the text of a message's content, and any reasoning among its parts. Its images are added to `images`."""
    if isinstance(content, dict):
        if content.keys() == {"type", "text"} and content["type"] in _TEXT_PARTS:
            return _read_parts([content], role, unused, images)
        return as_json_text(content), ""
    if not isinstance(content, list):
        return as_text(content, f"{role} message"), ""
    if len(content) == 1 and isinstance(content[0], str) and role in ("user", "system"):
        return as_text(content[0], f"{role} message"), ""
    if is_content_parts(content, role):
        return _read_parts(content, role, unused, images)
    return as_json_text(content), ""


def _read_parts(parts: list[str | JsonObject], role: str, unused: set[str], images: list[object]) -> tuple[str, str]:
    text = ""
    reasoning = ""
    for part in parts:
        fields: JsonObject = {"text": part} if isinstance(part, str) else dict(part)
        kind = fields.pop("type", None) or ("image" if _is_untyped_image(fields) else "text")
        if kind in _TEXT_PARTS:
            text += as_text(fields.pop("text", None), f"{role} message")
        elif kind in _REASONING_PARTS and role == "assistant":
            reasoning += _read_reasoning(_pop_first(fields, (*REASONING_KEYS, "text")))
        elif kind in _IMAGE_PARTS and role in ("user", "system", "tool"):
            text += IMAGE_MARK
            images.append(_pop_image(fields))
        else:
            raise SkipRow(f"a message has a part that is not text ({str(kind)[:40]})")
        if not _pop_loss_flags(fields, role, unused):
            raise BadRow("a part of an answer is marked as not to be trained, and only a whole turn can be")
        _report_unused(fields, "a message's part", unused)
    return text, reasoning


def _pop_images_beside_content(fields: JsonObject) -> list[object]:
    """Takes out a message's list of `images`, as Ollama has it, or a single image."""
    if isinstance(fields.get("images"), list):
        return list(fields.pop("images"))
    for key in ("images", "image"):
        if has_image_suffix(fields.get(key)) or is_embedded(fields.get(key)):
            return [fields.pop(key)]
    return []


def _with_image_marks(text: str, count: int) -> str:
    """Marks the places of a message's images: at its `<image>` tags if it has as many, or else before it."""
    if text.count(IMAGE_TAG) == count:
        return text.replace(IMAGE_TAG, IMAGE_MARK)
    return IMAGE_MARK * count + text


def _is_untyped_image(part: JsonObject) -> bool:
    """Qwen's examples write a part as `{"image": ...}`."""
    return not is_blank(part.get("image")) and is_blank(part.get("text"))


def _pop_image(part: JsonObject) -> object:
    """Takes out whatever names or holds a part's image.

    For a part whose image comes beside the chat, that is its `index` among the row's images, or None.
    """
    index = part.pop("index", None)
    sources = [part.pop(key, None) for key in (*SOURCE_KEYS, "image_path")]
    for source in sources:
        if not is_blank(source):
            return source
    return index if isinstance(index, int) else None


def _read_reasoning(value: object) -> str:
    if isinstance(value, list) and all(isinstance(step, str) for step in value):
        value = "\n".join(value)
    if not is_filled(value):
        return ""
    text, _ = _read_content(value, "reasoning", set(), [])
    return text


def _pop_loss_flags(fields: JsonObject, role: str, unused: set[str]) -> bool:
    """Takes out the keys that say whether a turn is trained, and returns whether it is."""
    is_trained = True
    if role == "assistant" and isinstance(fields.get("label"), bool):
        is_trained = fields.pop("label")
    for key in list(fields):
        flag = match_loss_flag(str(key))
        if not flag:
            continue
        value = fields.pop(key)
        if is_missing(value):
            continue
        number = _FLAG_WORDS.get(str(value).strip().lower(), as_number(value))
        is_inverted = bool(flag["negated"] or flag["excluded"])
        asks_for_loss = bool(number) != is_inverted
        if role != "assistant":
            if asks_for_loss or flag["ambiguous"]:
                unused.add(f"the key {key} of a message that is no answer")
            continue
        if flag["ambiguous"] or number is None or number < 0:
            raise BadRow(
                f"an answer has {key}={str(value)[:40]}, which may or may not mean that it is to be trained. "
                "Mark the answers to leave out with weight=0, and remove that key"
            )
        if number not in (0, 1):
            unused.add(f"the size of a {key} that is neither 0 nor 1")
        is_trained &= asks_for_loss
    return is_trained


def _report_unused(fields: JsonObject, owner: str, unused: set[str]) -> None:
    for key, value in fields.items():
        if is_filled(value):
            unused.add(f"the key {str(key)[:60]} of {owner}")
