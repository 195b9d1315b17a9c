"""Brings tool definitions, tool calls and their results to OpenAI's form, which chat templates take."""

import re
from itertools import groupby

from macft.data.reading.rows import SkipRow, as_text, is_filled, is_missing, parse_cell
from macft.json_types import JsonObject

Tools = list[JsonObject] | None
"""The definitions of the tools that a conversation offers, if any."""

_USABLE_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # The strictest template, Mistral's, takes no other.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_calls(value: object, unused: set[str]) -> list[JsonObject]:
    """Reads a message's tool calls, from one call, a list, or the JSON text of either."""
    if not is_filled(value):
        return []
    calls = _as_list(parse_cell(value, "tool calls"))
    return [_read_call(call, unused) for call in calls]


def read_tools(value: object, unused: set[str]) -> Tools:
    """Reads tool definitions, from one, a list, or the JSON text of either."""
    if is_missing(value):
        return None
    entries = [parse_cell(entry, "tools") for entry in _as_list(parse_cell(value, "tools"))]
    tools = []
    for entry in entries:
        if not isinstance(entry, dict):
            raise SkipRow("the tools are not a list of objects")
        function = entry.get("function")
        if function:
            _report_other_keys(entry, ("type", "function"), "a tool", unused)
        else:
            function = {key: item for key, item in entry.items() if key != "type"}
        if function:
            tools.append({"type": "function", "function": function})
        else:
            unused.add("a built-in tool, which has only a type")
    return tools or None


def link_calls(messages: list[JsonObject]) -> None:
    """Gives each call an id that any template takes, and each result the id and name of its call.

    Results are put in their calls' order, since most templates show no ids.
    """
    calls: list[JsonObject] = []
    unanswered: dict[int, str] = {}  # The stored id of each call that has no result yet, by its index in `calls`.
    call_indices: dict[int, int] = {}  # The index of each result's call, by the `id` of the result's message.
    call_count = 0
    for message in messages:
        if "tool_calls" in message:
            calls = message["tool_calls"]
            unanswered = {index: call["id"] for index, call in enumerate(calls)}
            for call in calls:
                call_count += 1
                if not _USABLE_CALL_ID.fullmatch(call["id"]):
                    call["id"] = f"call{call_count:05}"
        elif message["role"] == "tool" and unanswered:
            same_id = [index for index, call_id in unanswered.items() if call_id == message.get("tool_call_id")]
            index = min(same_id or unanswered)
            del unanswered[index]
            message["tool_call_id"] = calls[index]["id"]
            message.setdefault("name", calls[index]["function"]["name"])
            call_indices[id(message)] = index

    ordered = []
    for _, run in groupby(messages, lambda message: id(message) in call_indices):
        ordered += sorted(run, key=lambda message: call_indices.get(id(message), 0))
    messages[:] = ordered


def _as_list(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _read_call(value: object, unused: set[str]) -> JsonObject:
    call = parse_cell(value, "tool calls")
    if not isinstance(call, dict):
        raise SkipRow("a tool call has no name")
    function = call.get("function") or call
    if not isinstance(function, dict) or is_missing(function.get("name")):
        raise SkipRow("a tool call has no name")

    arguments_key = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
    arguments = parse_cell(function.get(arguments_key) or {}, "arguments of a tool call")
    arguments = parse_cell(arguments, "arguments of a tool call")  # Some were escaped twice when they were saved.
    if not isinstance(arguments, dict):
        raise SkipRow("the arguments of a tool call are not an object")
    read_keys = ("id", "index", "type", "function", "name", arguments_key)
    _report_other_keys(call | function, read_keys, "a tool call", unused)
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": as_text(function["name"], "tool name"), "arguments": arguments},
    }


def _report_other_keys(fields: JsonObject, read_keys: tuple[str, ...], owner: str, unused: set[str]) -> None:
    for key, value in fields.items():
        if key not in read_keys and is_filled(value):
            unused.add(f"the key {str(key)[:60]} of {owner}")
