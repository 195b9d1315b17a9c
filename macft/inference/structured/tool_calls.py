"""Writes the grammar of tool calls whose arguments fit their schemas, in the syntax of the model's chat template."""

import json
import re
from dataclasses import dataclass

from macft.data.chat.template import ChatTemplate
from macft.data.chat.tool_call_parser import IDENTIFIER, PROBE_NAME, KeyValueSyntax, ToolCallParser, any_spacing
from macft.errors import MacftError, listing
from macft.inference.structured.grammar import ANY_TEXT, Grammar
from macft.inference.structured.schemas import json_rule, subschemas, why_unsupported, within_limits
from macft.json_types import JsonObject

MAX_TOOLS_BYTES = 1 << 18

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
# What a grammar of keys and values can enforce of the arguments as a whole, and of a string that has no quotes.
_KEYWORDS_FOR_PAIRS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_KEYWORDS_FOR_BARE_STRING = {"type", "minLength", "maxLength", *_ANNOTATIONS}
_KEYWORDS_FOR_BARE_ENUM = {"type", "enum", *_ANNOTATIONS}
# These may bring arguments that `properties` does not list.
_KEYWORDS_WITH_OTHER_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
# The parser must read such a key, and Python's tables of letters are older than llguidance's.
_OTHER_KEY = r"/[[\p{L}&&\p{Age=13.0}]0-9_.-]{1,64}/"


@dataclass(frozen=True)
class AllowedCalls:
    """The tool calls that a reply may hold."""

    functions: list[JsonObject]
    """In OpenAI's form. A schema is refused only if it is `strict`. Any other is enforced as far as it can be."""
    is_required: bool
    may_be_several: bool

    def tools_for_parser(self) -> list[JsonObject]:
        """Returns tools that name as strings only those arguments that the grammar writes without JSON's quotes."""
        tools = []
        for function in self.functions:
            properties = _properties(function.get("parameters"))
            strings = {key: schema for key, schema in properties.items() if _is_bare_string(schema)}
            tools.append({"function": {"name": function["name"], "parameters": {"properties": strings}}})
        return tools


def required_calls(grammar: Grammar, allowed: AllowedCalls, template: ChatTemplate, parser: ToolCallParser) -> str:
    """Matches one or more calls, from where the reasoning ends."""
    opening = parser.prefill.lstrip()
    if template.tags:
        opening = parser.opening + _space_before_name(parser)
    return f"{grammar.literal(opening)} {_CallRules(grammar, parser).calls(allowed)}"


def text_and_calls(grammar: Grammar, allowed: AllowedCalls, template: ChatTemplate, parser: ToolCallParser) -> str:
    """Matches free text, which goes on as calls once it has begun one."""
    trigger = grammar.first_piece(parser.opening)
    channels = template.channels
    if channels and trigger in channels.opening + channels.closing:
        raise MacftError("With this chat template, a strict tool needs a tool_choice that requires a call.")

    after_trigger = parser.opening.removeprefix(trigger) + _space_before_name(parser)
    calls = f"{grammar.literal(after_trigger)} {_CallRules(grammar, parser).calls(allowed)}"
    if trigger in grammar.vocabulary.markers:
        text = grammar.text_without(trigger)
        ending = f"{text} ({grammar.literal(trigger)} {calls})?"
    else:
        text = ANY_TEXT
        # The parser takes an opening with any spacing. A lazy rule wins over the free text as soon as it matches.
        pattern = any_spacing(trigger).removesuffix(r"\s*").replace("/", r"\/")
        space = trigger[len(trigger.rstrip()) :]
        opening = grammar.rule(f"{ANY_TEXT} /{pattern}/", is_lazy=True)
        ending = grammar.one_of([text, f"{opening} {grammar.literal(space)} {calls}"])

    markers = _markers_in_free_text(grammar, template) - {grammar.vocabulary.markers.get(trigger)}
    if not markers:
        return ending
    return f"({text} <[{','.join(map(str, sorted(markers)))}]>)* {ending}"


def _markers_in_free_text(grammar: Grammar, template: ChatTemplate) -> set[int]:
    """Where reasoning cannot be told from other text as it begins, the text must allow the markers around it."""
    markers = grammar.vocabulary.markers
    if template.channels:
        return set(markers.values()) - set(grammar.vocabulary.stop_tokens)
    tags = template.tags
    if tags and grammar.first_piece(tags.opening) not in markers and tags.closing in markers:
        return {markers[tags.closing]}
    return set()


def _space_before_name(parser: ToolCallParser) -> str:
    return parser.prefill.rpartition(parser.opening)[2]


class _CallRules:
    """Writes the rules for calls, from the first one's name on."""

    def __init__(self, grammar: Grammar, parser: ToolCallParser) -> None:
        self._grammar = grammar
        self._parser = parser

    def calls(self, allowed: AllowedCalls) -> str:
        schemas = [function.get("parameters") or {} for function in allowed.functions]
        if sum(len(within_limits(schema)) for schema in schemas) > MAX_TOOLS_BYTES:
            raise MacftError(f"The tools' schemas are over the limit of {MAX_TOOLS_BYTES >> 10} KiB together.")
        layout = self._parser.layout
        last = self._any_call(allowed, layout.after_last_call)
        if not allowed.may_be_several or layout.before_next_name is None:
            return last
        return f"{self._any_call(allowed, layout.before_next_name)}* {last}"

    def _any_call(self, allowed: AllowedCalls, following: str) -> str:
        return self._grammar.one_of([self._call(function, following) for function in allowed.functions])

    def _call(self, function: JsonObject, following: str) -> str:
        name = function["name"]
        is_strict = bool(function.get("strict"))
        schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if not isinstance(schema, dict):
            raise MacftError(f"The parameters of the tool {name} are not a JSON Schema.")
        schema = schema | {"type": "object"}
        syntax = self._parser.key_value_syntax
        problem = why_unsupported(schema, is_strict=is_strict)
        if syntax and is_strict:
            problem = problem or _why_not_pairs(schema)
        if problem and is_strict:
            raise MacftError(f"Cannot hold the tool {name} to its schema. {problem}.")

        if syntax:
            return _PairRules(self._grammar, syntax, name, following).arguments(schema, is_strict)
        if problem:
            schema = {"type": "object"}
        literal = self._grammar.literal
        opening = name + self._parser.layout.before_arguments.replace(PROBE_NAME, name)
        return f"{literal(opening)} {self._grammar.rule(json_rule(schema, is_strict=is_strict))} {literal(following)}"


class _PairRules:
    """Writes the rules for one function's name and arguments, where those are keys and values and not one object."""

    def __init__(self, grammar: Grammar, syntax: KeyValueSyntax, name: str, following: str) -> None:
        self._grammar = grammar
        self._syntax = syntax
        self._name = name
        self._following = following
        closing_tag = re.match(r"\s*</[^>]*>", syntax.between_pairs)
        self._value_end = closing_tag[0] if closing_tag else ""

    def arguments(self, schema: JsonObject, is_strict: bool) -> str:
        """The keys come in the schema's order, and then any that it allows without listing them.

        The rules are written from the last, so that each can name the next.
        """
        syntax = self._syntax
        literal = self._grammar.literal
        # These stay apart from the keys. Joined to one, they would commit the lexer to it at its first letter.
        before_first_key = literal(self._name + syntax.before_first_key.replace(PROBE_NAME, self._name))
        before_later_key = literal(syntax.between_pairs.removeprefix(self._value_end))
        required = schema.get("required")
        required_keys = required if isinstance(required, list) else []

        # What matches the keys from here on: if no key has been written yet, and if one has.
        from_start = literal(self._name + syntax.no_arguments.replace(PROBE_NAME, self._name) + self._following)
        after_a_pair = literal(syntax.closing.removeprefix(self._value_end) + self._following)
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        other_values = _schema_of_other_values(schema)
        if other_values is not False:
            other_key = self._grammar.other_than(_OTHER_KEY, _properties(schema))
            pair = self._grammar.rule(f"{other_key} {self._other_value(other_values, definitions, is_strict)}")
            after_a_pair = self._grammar.rule(f"({before_later_key} {pair})* {after_a_pair}")
            from_start = self._grammar.one_of([f"{before_first_key} {pair} {after_a_pair}", from_start])
        for key, value_schema in reversed(_properties(schema).items()):
            if value_schema is False or not re.fullmatch(IDENTIFIER, key):
                continue
            rest = self._grammar.rule(f"{self._value(value_schema, definitions, is_strict)} {after_a_pair}")
            from_key = f"{literal(key + self._before(value_schema))} {rest}"
            as_first = [f"{before_first_key} {from_key}"]
            as_later = [f"{before_later_key} {from_key}"]
            if key not in required_keys:
                as_first.append(from_start)
                as_later.append(after_a_pair)
            from_start = self._grammar.one_of(as_first)
            after_a_pair = self._grammar.one_of(as_later)
        return from_start

    @property
    def _bare_string_end(self) -> str:
        """What ends a string that is not JSON. It is empty if the syntax has none such."""
        is_marker = len(self._syntax.quote) > 1
        return self._syntax.quote if is_marker else self._value_end

    def _before(self, schema: object) -> str:
        if self._bare_string_end and _is_bare_string(schema):
            return self._syntax.before_string + self._syntax.quote
        return self._syntax.before_value

    def _value(self, schema: object, definitions: JsonObject, is_strict: bool) -> str:
        grammar = self._grammar
        if not isinstance(schema, dict):
            schema = {}
        if self._bare_string_end and _is_bare_string(schema):
            if "enum" in schema:
                return grammar.one_of([grammar.literal(choice + self._bare_string_end) for choice in schema["enum"]])
            length = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            return grammar.until(self._bare_string_end, f"/(?s:.{{{length}}})/")
        return self._json_value(schema, definitions, is_strict)

    def _other_value(self, schema: object, definitions: JsonObject, is_strict: bool) -> str:
        """Matches what follows an unlisted key. The parser knows no type for it, so one with a schema is JSON."""
        grammar = self._grammar
        syntax = self._syntax
        if not isinstance(schema, dict):
            schema = {}
        as_json = f"{grammar.literal(syntax.before_value)} {self._json_value(schema, definitions, is_strict)}"
        if schema.keys() - _ANNOTATIONS or not self._bare_string_end:
            return as_json
        before_string = syntax.before_string + syntax.quote
        as_string = f"{grammar.literal(before_string)} {grammar.until(self._bare_string_end)}"
        if before_string == syntax.before_value:  # Such a string may spell any JSON too.
            return as_string
        return grammar.one_of([as_string, as_json])

    def _json_value(self, schema: JsonObject, definitions: JsonObject, is_strict: bool) -> str:
        grammar = self._grammar
        schema = schema | definitions
        if not is_strict and why_unsupported(schema, is_strict=False):
            schema = {}
        return f"{grammar.rule(json_rule(schema, is_strict=is_strict))} {grammar.literal(self._value_end)}"


def _properties(schema: object) -> JsonObject:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _schema_of_other_values(schema: JsonObject) -> object:
    """Returns the schema of the arguments that `properties` does not list, or False if there may be none.

    As in an answer, an object that lists its properties has no others, unless it says that it may.
    """
    if schema.keys() & _KEYWORDS_WITH_OTHER_KEYS:
        return schema.get("additionalProperties") or True
    required = schema.get("required")
    required_keys = required if isinstance(required, list) else []
    lists_every_key = all(isinstance(key, str) and key in _properties(schema) for key in required_keys)
    return schema.get("additionalProperties", "properties" not in schema or not lists_every_key)


def _is_bare_string(schema: object) -> bool:
    """Tells whether a value may be written without JSON's quotes: it is always a string, and has no pattern to fit."""
    if not isinstance(schema, dict) or schema.get("type") != "string":
        return False
    choices = schema.get("enum")
    if isinstance(choices, list) and schema.keys() <= _KEYWORDS_FOR_BARE_ENUM:
        return bool(choices) and all(isinstance(choice, str) for choice in choices)
    lengths = [schema.get("minLength", 0), schema.get("maxLength", 0)]
    return schema.keys() <= _KEYWORDS_FOR_BARE_STRING and all(type(length) is int and length >= 0 for length in lengths)


def _why_not_pairs(schema: JsonObject) -> str:
    """Returns what keeps a schema from being enforced one argument at a time, or nothing."""
    properties = _properties(schema)
    other_keywords = schema.keys() - _KEYWORDS_FOR_PAIRS
    if other_keywords:
        return f"This model's calls cannot follow {listing(sorted(other_keywords), 3)} at the top of the parameters"
    for key in [*properties, *schema.get("required", [])]:
        if key not in properties or not re.fullmatch(IDENTIFIER, key):
            return f"This model's calls need {json.dumps(key[:60])} to be among the properties, and a plain name"
    prefixes = tuple(f"#/{key}/" for key in _DEFINITIONS)
    if any(not str(part["$ref"]).startswith(prefixes) for part in subschemas(schema) if "$ref" in part):
        return "This model's calls can follow a $ref only into $defs"
    return ""
