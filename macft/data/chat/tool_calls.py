"""Tools, calls and their results, in the form that chat templates take."""

import re
from itertools import chain, groupby
from typing import Any

from macft.data.reading.rows import SkipRow, as_text, is_filled, is_missing, parsed

_USABLE_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # The strictest template, Mistral's, takes no other.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_calls(value: Any, unused: set[str]) -> list[dict[str, Any]]:
    calls = parsed(value, "tool calls") if is_filled(value) else None
    return [_call(call, unused) for call in (calls if isinstance(calls, list) else [calls])] if calls else []


def read_tools(value: Any, unused: set[str]) -> list[dict[str, Any]] | None:
    tools = None if is_missing(value) else parsed(value, "tools")
    if not tools:
        return None
    listed = [parsed(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in listed):
        raise SkipRow("the tools are not a list of objects")
    for tool in listed:
        _name_others(tool if tool.get("function") else {}, ("type", "function"), "a tool", unused)
    bare = [tool.get("function") or {key: item for key, item in tool.items() if key != "type"} for tool in listed]
    unused.update("a built-in tool, which has only a type" for function in bare if not function)
    return [{"type": "function", "function": function} for function in bare if function] or None


def link_calls(messages: list[dict[str, Any]]) -> None:
    """Gives each call an id that any template takes, and each result the id and name of its call.

    Results are put in their calls' order, since most templates show no ids.
    """
    waiting: list[tuple[str, dict[str, Any]]] = []
    count, calls, places = 0, [], dict[int, int]()
    for message in messages:
        if "tool_calls" in message:
            calls = message["tool_calls"]
            waiting = [(call["id"], call) for call in calls]
            for given, call in waiting:
                count += 1
                call["id"] = given if _USABLE_CALL_ID.fullmatch(given) else f"call{count:05}"
        elif message["role"] == "tool" and waiting:
            ids, wanted = [given for given, _ in waiting], message.get("tool_call_id")
            _, call = waiting.pop(ids.index(wanted) if wanted in ids else 0)
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
            places[id(message)] = next(place for place, one in enumerate(calls) if one is call)
    runs = (sorted(run, key=lambda m: places.get(id(m), 0)) for _, run in groupby(messages, lambda m: id(m) in places))
    if (ordered := list(chain.from_iterable(runs))) != messages:
        messages[:] = ordered


def _call(call: Any, unused: set[str]) -> dict[str, Any]:
    call = parsed(call, "tool calls")
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or is_missing(function.get("name")):
        raise SkipRow("a tool call has no name")
    key = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
    arguments = parsed(function.get(key) or {}, "arguments of a tool call")
    arguments = parsed(arguments, "arguments of a tool call")  # Some were escaped twice when they were saved.
    if not isinstance(arguments, dict):
        raise SkipRow("the arguments of a tool call are not an object")
    _name_others(call | function, ("id", "index", "type", "function", "name", key), "a tool call", unused)
    name = as_text(function["name"], "tool name")
    return {"id": str(call.get("id") or ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _name_others(value: dict[Any, Any], read: tuple[str, ...], what: str, unused: set[str]) -> None:
    unused.update(f"the key {str(key)[:60]} of {what}" for key in value if key not in read and is_filled(value[key]))
