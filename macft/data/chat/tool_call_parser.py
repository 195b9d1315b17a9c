"""Parses the tool calls in a model's output. How a template writes them is learned by rendering probe calls.

A call's arguments are either one JSON object, or key-value pairs in a syntax of the template's own, such as XML.
"""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass

from macft.data.chat.normalization import normalize_messages
from macft.data.chat.probes import QUESTION, calling_answer, probe_call, probe_tool
from macft.data.chat.template import ChatTemplate, common_prefix, common_suffix
from macft.data.chat.tools import Tools
from macft.data.chat.turns import render_turn
from macft.data.reading.rows import PARSE_ERRORS, QUOTED, BadRow, SkipRow
from macft.json_types import JsonObject

# The sentinels of a probe call.
PROBE_NAME = "MacftName7"
_KEYS = ("MacftKeyA", "MacftKeyB")
_NUMBERS = (70707, 80808)
_STRING = "MacftText"

IDENTIFIER = r"[\w.-]+"

ToolCall = JsonObject
"""A call's `name` and `arguments`."""


@dataclass(frozen=True)
class KeyValueSyntax:
    """The texts around each key and value, for arguments that are not one JSON object."""

    before_first_key: str
    before_value: str
    before_string: str
    """What comes before a string value, if that differs and is not a quotation mark."""
    between_pairs: str
    closing: str
    no_arguments: str
    """What follows the name of a call that has no arguments."""
    quote: str
    """What stands around a string. If nothing does, only a tool's schema tells a string from a number."""

    def parse(self, text: str, position: int, string_keys: set[str]) -> tuple[JsonObject, int]:
        """Returns the arguments that start at `position`, and where they end. Raise `ValueError` if malformed."""
        # White space after the key's closing text belongs to the value.
        before_value = any_spacing(self.before_value).removesuffix(r"\s*")
        before_string = any_spacing(self.before_string).removesuffix(r"\s*")
        key_pattern = f"({IDENTIFIER})(?:{before_value}|{before_string})"
        first_key = re.compile(rf"\s*{any_spacing(self.before_first_key)}{key_pattern}")
        later_key = re.compile(rf"\s*{any_spacing(self.between_pairs)}{key_pattern}")
        value_end = re.compile(f"{any_spacing(self.between_pairs)}{key_pattern}|{any_spacing(self.closing)}")

        arguments: JsonObject = {}
        key = first_key.match(text, position)
        while key:
            name = key[1]
            if self.quote:
                value, position = self._parse_quoted_value(text, key.end(), value_end)
            else:
                value, position = self._parse_bare_value(text, key.end(), value_end, name in string_keys)
            arguments[name] = value
            key = later_key.match(text, position)
        if not arguments and not re.match(any_spacing(self.no_arguments), text[position:].lstrip()):
            raise ValueError("The call has neither arguments nor an end.")
        return arguments, position

    def _parse_bare_value(
        self, text: str, start: int, value_end: re.Pattern[str], is_string: bool
    ) -> tuple[object, int]:
        """Reads a value in a syntax that quotes nothing. It is a string unless it parses as something else."""
        end = value_end.search(text, start)
        if not end:
            raise ValueError("A value is never closed.")
        space_before = self.before_value[len(self.before_value.rstrip()) :]
        space_after = self.between_pairs.removesuffix(self.between_pairs.lstrip())
        value = text[start : end.start()].removeprefix(space_before).removesuffix(space_after)
        if not is_string:
            with suppress(*PARSE_ERRORS):
                return _parse_literal(value), end.start()
        return value, end.start()

    def _parse_quoted_value(self, text: str, start: int, value_end: re.Pattern[str]) -> tuple[object, int]:
        """Reads a value in a syntax that quotes its strings, by bringing those and any bare keys to JSON's form."""
        quote_is_marker = len(self.quote) > 1
        string = QUOTED
        if quote_is_marker:
            # Under a grammar, the strings within a list or an object are JSON's.
            string = rf'{re.escape(self.quote)}.*?{re.escape(self.quote)}|"(?:[^"\\]|\\.)*"'
        lexer = re.compile(rf"(?P<string>{string})|(?P<key>{IDENTIFIER}(?=\s*:))|.", re.DOTALL)

        pieces: list[str] = []
        depth = 0
        for match in lexer.finditer(text, start):
            if depth == 0 and value_end.match(text, match.start()):
                return _parse_literal("".join(pieces)), match.start()
            piece = match[0]
            if piece in ("[", "{", "("):
                depth += 1
            elif piece in ("]", "}", ")"):
                depth -= 1

            if match["string"] and quote_is_marker and piece.startswith(self.quote):
                pieces.append(json.dumps(piece[len(self.quote) : -len(self.quote)]))
            elif match["string"]:
                pieces.append(piece.replace("\n", "\\n"))
            elif match["key"]:
                pieces.append(json.dumps(piece))
            else:
                pieces.append(piece.replace("\n", " "))
        raise ValueError("A value is never closed.")


@dataclass(frozen=True)
class CallLayout:
    """The exact texts around a call's arguments, from which a grammar for calls is written."""

    before_arguments: str
    """What lies between a name and a JSON object of arguments. It may repeat the name, as `PROBE_NAME`."""
    after_last_call: str
    before_next_name: str | None
    """What follows a call's arguments if another call comes. It is None if the template shows only one."""


@dataclass(frozen=True)
class ToolCallParser:
    """Parses tool calls in one template's syntax."""

    prefill: str
    """All that a turn holds before its first call's name. A prompt that ends with it forces a call."""
    opening: str
    """The same, without any empty block of reasoning."""
    before_name: str
    """The end of `opening`, which later calls have too."""
    after_name: str
    """A regular expression for what leads to the arguments, or ends a call that has none."""
    key_value_syntax: KeyValueSyntax | None
    """None if the arguments are one JSON object."""
    layout: CallLayout

    def from_first_call(self, text: str) -> str:
        """Returns a text from its first call on, or all of it if it has none."""
        opening = re.search(any_spacing(self.opening), text)
        if not opening:
            return text
        return text[opening.start() :]

    def has_begun(self, text: str) -> bool:
        """Tells whether a text has the opening of a call, or ends partway through one."""
        opening = "".join(self.opening.split())
        unspaced = "".join(text.split())
        beginnings = tuple(opening[:length] for length in range(1, len(opening)))
        return opening in unspaced or unspaced.endswith(beginnings)

    def parse(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """Returns the text before the calls, and the calls. If one of them is malformed, all is text."""
        opening = any_spacing(self.opening)
        name_pattern = f"({IDENTIFIER}){self.after_name}"
        later_call = re.compile(any_spacing(self.before_name) + name_pattern)
        call = re.search(opening + name_pattern, text)
        if not call:
            return text, []
        before_calls = text[: call.start()]

        calls = []
        between_calls = []
        while call:
            name = call[1]
            try:
                if self.key_value_syntax:
                    arguments, end = self.key_value_syntax.parse(text, call.end(), _string_parameters(tools, name))
                else:
                    arguments, end = json.JSONDecoder().raw_decode(text, call.end())
            except PARSE_ERRORS:
                return text, []
            calls.append({"name": name, "arguments": arguments})
            call = later_call.search(text, end)
            between_calls.append(text[end : call.start() if call else None])
        # Only outside the arguments is an opening that of a call which could not be read.
        if any(re.search(opening, outside) for outside in (before_calls, *between_calls)):
            return text, []
        return before_calls, calls


def learn_tool_call_parser(template: ChatTemplate) -> ToolCallParser | None:
    """Builds the parser for a template. Returns None if it shows no calls, or shows them in an unreadable way."""
    arguments = dict(zip(_KEYS, _NUMBERS))
    one_call = _render_calls(template, arguments)
    prefill, _, after_name = one_call.partition(PROBE_NAME)
    # Around two keys and two values lie five texts.
    around_arguments = re.split("|".join([*_KEYS, *map(str, _NUMBERS)]), after_name)
    opening = _without_reasoning(template, prefill).strip()
    if len(around_arguments) != 5 or not opening:
        return None

    two_calls = re.search(f"{_NUMBERS[1]}(.*?){PROBE_NAME}", _render_calls(template, arguments, arguments), re.DOTALL)
    between_calls = None  # Some templates show only one call.
    before_name = opening
    if two_calls:
        between_calls = two_calls[1]
        before_name = common_suffix(opening, between_calls.rstrip())

    before_first_key = around_arguments[0]
    if re.search(r'\{\s*"$', before_first_key):
        layout = _learn_layout(before_first_key.rpartition("{")[0], around_arguments[-1], between_calls, r"\s*\}")
        after_name = _before_json_pattern(opening, before_first_key)
        parser = ToolCallParser(prefill, opening, before_name, after_name, None, layout)
    else:
        syntax = _learn_key_value_syntax(template, around_arguments, between_calls)
        always_after_name = any_spacing(common_prefix(syntax.no_arguments, before_first_key))
        layout = _learn_layout("", around_arguments[-1], between_calls, re.escape(syntax.closing))
        parser = ToolCallParser(prefill, opening, before_name, rf"(?=\s*{always_after_name})", syntax, layout)

    _, calls = parser.parse(one_call, None)
    if calls != [{"name": PROBE_NAME, "arguments": arguments}]:
        return None
    return parser


def _learn_layout(before_arguments: str, after_value: str, between_calls: str | None, closing: str) -> CallLayout:
    """The two texts follow a call's last value. The pattern `closing` is their start, which ends the arguments."""
    if between_calls is not None:
        between_calls = re.sub(f"^{closing}", "", between_calls)
    return CallLayout(before_arguments, re.sub(f"^{closing}", "", after_value), between_calls)


def _before_json_pattern(opening: str, before_first_key: str) -> str:
    """Returns a regular expression for what lies between a call's name and the JSON object of its arguments."""
    if PROBE_NAME in before_first_key or opening.startswith("{"):
        # Where a call is bare JSON, only its keys tell it from an answer in JSON.
        gap = any_spacing(before_first_key.rpartition("{")[0])
    else:
        # A model may put more of its markers between a name and its arguments than its template does.
        gap = "[^{]{0,100}"
    return rf"(?![\w.-]){gap}(?=\{{)"


def _learn_key_value_syntax(
    template: ChatTemplate, around_arguments: list[str], between_calls: str | None
) -> KeyValueSyntax:
    before_first_key, before_value, between_pairs, _, closing = around_arguments
    with_strings = _render_calls(template, dict.fromkeys(_KEYS, _STRING))
    before_string = with_strings.partition(_KEYS[0])[2].partition(_STRING)[0]
    quote = ""
    if before_string.startswith(before_value):
        quote = before_string.removeprefix(before_value)
        before_string = before_value

    no_arguments = _render_calls(template, {}).partition(PROBE_NAME)[2]
    if between_calls is not None:
        # Only what a call ends with whether or not another follows belongs to it.
        closing = common_prefix(closing, between_calls)
        no_arguments = common_prefix(no_arguments, _render_calls(template, {}, {}).partition(PROBE_NAME)[2])
    return KeyValueSyntax(before_first_key, before_value, before_string, between_pairs, closing, no_arguments, quote)


def _render_calls(template: ChatTemplate, *argument_sets: JsonObject) -> str:
    """Returns what the model is to write for calls with these arguments, without the token that ends them."""
    calls = [probe_call(arguments, PROBE_NAME, f"call0000{number}") for number, arguments in enumerate(argument_sets)]
    try:
        messages = normalize_messages(template, [QUESTION, calling_answer(*calls)])
        turn = render_turn(template, messages, [probe_tool(PROBE_NAME)])
    except (SkipRow, BadRow):
        return ""
    return turn.answer.removesuffix(template.call_end.marker or template.tokenizer.eos_text)


def _without_reasoning(template: ChatTemplate, text: str) -> str:
    if template.tags:
        return text.rpartition(template.tags.closing)[2]
    return text.removeprefix(template.final_channel_header)


def any_spacing(text: str) -> str:
    """Returns a regular expression for a text, with any white space or none after each word and punctuation mark."""
    pattern = ""
    for part in re.findall(r"\w+|\S", text):
        # Some templates repeat the call's name.
        pattern += IDENTIFIER if part == PROBE_NAME else re.escape(part)
        pattern += r"\s*"
    return pattern


def _string_parameters(tools: Tools, name: str) -> set[str]:
    """Returns the parameters that a tool's schema declares as strings. The user's schema may be anything."""
    with suppress(AttributeError, KeyError, TypeError):
        for tool in tools or ():
            if tool["function"]["name"] == name:
                properties = tool["function"]["parameters"]["properties"]
                return {key for key, schema in properties.items() if "string" in schema.get("type", "")}
    return set()


def _parse_literal(text: str) -> object:
    """Parses a value that is in JSON, or is printed as Python prints it."""
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
