"""Reading tool calls out of an answer. How a template writes them is learned from marked calls."""

import ast
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.rendering import QUESTION, tool, tool_call
from macft.data.chat.spelling import spelled
from macft.data.chat.turns import Tools, render_turn
from macft.data.reading.rows import QUOTED, BadRow, SkipRow

Call = dict[str, Any]
"""`name` and `arguments`."""
_NAME, _KEYS, _NUMBERS = "MacftName7", ("MacftKeyA", "MacftKeyB"), (70707, 80808)
_WORD = r"([\w.-]+)"
_NOT_PARSED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Pairs:
    """Arguments that are not one JSON object: what stands around each key and value."""

    before_first: str
    before_value: str
    before_text: str
    """The same for a string, where that is not quoted."""
    between: str
    closing: str
    empty: str
    """What follows the name of a call that has no arguments."""
    quote: str
    """Around a string. With none, only a tool's schema tells a string from a number."""


@dataclass(frozen=True)
class CallSyntax:
    lead: str
    """All that a turn holds before its first call's name."""
    opening: str
    """That, without any empty reasoning."""
    before_name: str
    """The end of that, which later calls have too."""
    after_name: str
    """A pattern for what leads to the arguments, or ends a call that has none."""
    pairs: Pairs | None

    def start(self, text: str) -> re.Match[str] | None:
        return re.search(_loose(self.opening), text)

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call]]:
        """The text before the calls, and the calls. If one of them is malformed, all is text."""
        first = re.search(_loose(self.opening) + _WORD + self.after_name, text)
        found, calls, later = first, [], re.compile(_loose(self.before_name) + _WORD + self.after_name)
        try:
            while found:
                if self.pairs:
                    arguments, end = _read_pairs(self.pairs, text, found.end(), _text_keys(tools, found[1]))
                else:
                    arguments, end = json.JSONDecoder().raw_decode(text, found.end())
                calls.append({"name": found[1], "arguments": arguments})
                found = later.search(text, end)
        except _NOT_PARSED:
            return text, []
        return (
            (text[: first.start()], calls)
            if first and len(calls) >= len(re.findall(_loose(self.opening), text))
            else (text, [])
        )


def call_syntax(template: ChatTemplate) -> CallSyntax | None:
    """None if the template shows no calls, or shows them in a way that cannot be read back."""
    arguments = dict(zip(_KEYS, _NUMBERS))
    one, two = _written(template, arguments), _written(template, arguments, arguments)
    lead, _, rest = one.partition(_NAME)
    parts = re.split("|".join([*_KEYS, *map(str, _NUMBERS)]), rest)
    if len(parts) != 5 or not (opening := _without_reasoning(template, lead).strip()):
        return None
    before_first, before_value, between, _, closing = parts
    joint = re.search(f"{_NUMBERS[1]}(.*?){_NAME}", two, re.DOTALL)
    before_name = _common([opening[::-1], joint[1].rstrip()[::-1]])[::-1] if joint else opening
    if re.search(r'\{\s*"$', before_first):
        # A model may put more of its markers between a name and its arguments than its template does.
        # Where a call is bare JSON, only its keys tell it from an answer in JSON.
        is_exact = _NAME in before_first or opening.startswith("{")
        gap = _loose(before_first.rpartition("{")[0]) if is_exact else "[^{]{0,100}"
        syntax = CallSyntax(lead, opening, before_name, rf"(?![\w.-]){gap}(?=\{{)", None)
    else:
        text = _written(template, dict.fromkeys(_KEYS, "MacftText")).partition(_KEYS[0])[2].partition("MacftText")[0]
        before_text, quote = (before_value, text[len(before_value) :]) if text.startswith(before_value) else (text, "")
        empties = [_written(template, *[{}] * count).partition(_NAME)[2] for count in ((1, 2) if joint else (1,))]
        closing, empty = _common([closing, joint[1]]) if joint else closing, _common(empties)
        pairs, shared = (
            Pairs(before_first, before_value, before_text, between, closing, empty, quote),
            _common([empty, before_first]),
        )
        syntax = CallSyntax(lead, opening, before_name, rf"(?=\s*{_loose(shared)})", pairs)
    return syntax if syntax.read(one, None)[1] == [{"name": _NAME, "arguments": arguments}] else None


def _written(template: ChatTemplate, *arguments: dict[str, Any]) -> str:
    """What the model is to write for these calls, without the token that ends them."""
    calls = [tool_call(own, _NAME) | {"id": f"call0000{number}"} for number, own in enumerate(arguments)]
    with suppress(SkipRow, BadRow):
        chat = spelled(template, [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}])
        end = template.call_end.marker or template.tokenizer.eos_text
        return render_turn(template, chat, [tool(_NAME)]).answer.removesuffix(end)
    return ""


def _without_reasoning(template: ChatTemplate, text: str) -> str:
    return text.rpartition(template.tags.closing)[2] if template.tags else text.removeprefix(template.answer_lead)


def _common(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _loose(text: str) -> str:
    """A pattern for it, with any white space or none between its words and marks. Some repeat the call's name."""
    parts = re.findall(r"\w+|\S", text)
    return "".join((r"[\w.-]+" if part == _NAME else re.escape(part)) + r"\s*" for part in parts)


def _text_keys(tools: Tools, name: str) -> set[str]:
    """The arguments that the tool's schema says are strings."""
    with suppress(AttributeError, KeyError, StopIteration, TypeError):
        schema = next(own["function"] for own in tools or () if own["function"]["name"] == name)["parameters"]
        return {key for key, own in schema["properties"].items() if "string" in own.get("type", "")}
    return set()


def _read_pairs(pairs: Pairs, text: str, place: int, text_keys: set[str]) -> tuple[dict[str, Any], int]:
    lead, arguments = pairs.before_first, dict[str, Any]()
    gap = pairs.before_value[len(pairs.before_value.rstrip()) :]
    joins = (_loose(own).removesuffix(r"\s*") for own in (pairs.before_value, pairs.before_text))
    key = f"{_WORD}(?:{'|'.join(joins)})"
    ending = re.compile(f"{_loose(pairs.between)}{key}|{_loose(pairs.closing)}")
    while found := re.compile(rf"\s*{_loose(lead)}{key}").match(text, place):
        if pairs.quote:
            arguments[found[1]], place = _quoted_value(pairs.quote, text, found.end(), ending)
        elif end := ending.search(text, found.end()):
            spacing = pairs.between[: len(pairs.between) - len(pairs.between.lstrip())]
            value, place = text[found.end() : end.start()].removeprefix(gap).removesuffix(spacing), end.start()
            arguments[found[1]] = value
            with suppress(*_NOT_PARSED):
                arguments[found[1]] = value if found[1] in text_keys else _literal(value)
        else:
            raise ValueError
        lead = pairs.between
    if not arguments and not re.match(_loose(pairs.empty), text[place:].lstrip()):
        raise ValueError
    return arguments, place


def _quoted_value(quote: str, text: str, place: int, ending: re.Pattern[str]) -> tuple[Any, int]:
    """Its strings and bare keys are brought to JSON's form."""
    is_marker = len(quote) > 1
    string = f"{re.escape(quote)}.*?{re.escape(quote)}" if is_marker else QUOTED
    pieces, depth = list[str](), 0
    for piece in re.compile(rf"(?P<string>{string})|(?P<key>[\w.-]+(?=\s*:))|.", re.DOTALL).finditer(text, place):
        if not depth and ending.match(text, piece.start()):
            return _literal("".join(pieces)), piece.start()
        depth += (piece[0] in ("[", "{", "(")) - (piece[0] in ("]", "}", ")"))
        if piece["string"] and is_marker:
            pieces.append(json.dumps(piece[0][len(quote) : -len(quote)]))
        else:
            pieces.append(
                json.dumps(piece[0]) if piece["key"] else piece[0].replace("\n", "\\n" if piece["string"] else " ")
            )
    raise ValueError


def _literal(text: str) -> Any:
    """In JSON, or as Python prints it."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
