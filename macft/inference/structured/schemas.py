"""Reads a JSON Schema as users give it, checks it, and prepares it for llguidance."""

import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path

from llguidance import LLMatcher

from macft.errors import MacftError, first_line, listing
from macft.json_types import JsonObject

MAX_SCHEMA_BYTES = 1 << 16
MAX_SCHEMA_DEPTH = 64
"""In levels of the schema's own JSON. A level of nested objects takes two."""

# Between two of JSON's tokens: a space, or a line break with its indentation. A model can loop on anything longer.
_WHITE_SPACE = r"( |\n[ \t]{0,16})"
_KEYWORDS_THAT_CONSTRAIN = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_KEYWORDS_THAT_COMBINE = {"anyOf", "oneOf", "$ref"}
_KEYWORDS_FOR_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
# The keywords whose value is a schema, a list of schemas, and schemas by name.
_SINGLE = ("items", "additionalProperties")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")


def read_schema(source: object) -> str | None:
    """Returns a checked schema as JSON text. `source` is None, a dict, a Pydantic class, JSON text or a file's path."""
    if source is None:
        return None
    if hasattr(source, "model_json_schema"):
        source = source.model_json_schema()
    elif isinstance(source, str) and source.lstrip().startswith("{"):
        source = _parse(source, "The schema")
    elif isinstance(source, str | os.PathLike):
        source = _read_file(Path(source).expanduser())
    if not isinstance(source, dict):
        raise MacftError('A schema is a JSON object, such as {"type": "object", "properties": {...}}.')

    schema = _without_envelope(source)
    text = within_limits(schema)
    if schema and not schema.keys() & _KEYWORDS_THAT_CONSTRAIN:
        raise MacftError(
            f"This is not a JSON Schema: it has {listing(schema, 4)}, and no type or properties. Write it as "
            '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
        )
    problem = why_unsupported(schema)
    if problem:
        raise MacftError(f"Cannot hold answers to this schema. {problem}.")
    return text


def _read_file(path: Path) -> object:
    try:
        with path.open("rb") as file:
            # Indentation may make a file several times as large as its schema.
            content = file.read(8 * MAX_SCHEMA_BYTES)
            is_cut_short = bool(file.read(1))
    except OSError as error:
        raise MacftError(f"Cannot read the schema {str(path)[:200]}: {error.strerror}.") from None
    if is_cut_short:
        raise _too_large()
    return _parse(content, str(path))


def _parse(content: str | bytes, origin: str) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise MacftError(f"{origin} is not valid JSON: {first_line(error)}.") from None


def _without_envelope(schema: JsonObject) -> JsonObject:
    """Takes a schema out of OpenAI's `response_format`, in which people often keep it."""
    for key in ("json_schema", "schema"):
        if isinstance(schema.get(key), dict) and "properties" not in schema:
            schema = schema[key]
    return schema


def within_limits(schema: object) -> str:
    """Returns a schema as compact JSON text, or refuses one that is too deep or too large."""
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [child for value in level for child in _children(value)]
        if len(level) > MAX_SCHEMA_BYTES:
            raise _too_large()
    if level:
        raise MacftError(f"The schema is nested over {MAX_SCHEMA_DEPTH} levels deep.")
    try:
        text = json.dumps(schema, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise MacftError(f"The schema is not JSON: {first_line(error)}.") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise _too_large()
    return text


def _children(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _too_large() -> MacftError:
    return MacftError(f"The schema is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB.")


def why_unsupported(schema: JsonObject, *, is_strict: bool = True) -> str:
    """Returns what llguidance cannot enforce in a schema, or nothing."""
    problem = LLMatcher.validate_grammar(f"start: {json_rule(schema, is_strict=is_strict)}")
    # The message starts with a place in the grammar, and may end with an option that users cannot set.
    problem = problem.partition("\n")[0].rpartition("JSON schema: ")[2]
    return problem.partition(". Enable ")[0][:300].rstrip(".")


def json_rule(schema: JsonObject, *, is_strict: bool = True) -> str:
    """Returns the Lark rule for a value of this schema. Unless `is_strict`, unsupported keywords are ignored."""
    prepared = _with_closed_objects(schema)
    prepared["x-guidance"] = {"whitespace_pattern": _WHITE_SPACE, "lenient": not is_strict}
    return f"%json {json.dumps(prepared)}"


def _with_closed_objects(schema: JsonObject) -> JsonObject:
    """Returns a copy in which an object that lists its properties has no others, unless it says that it may.

    JSON Schema allows any other key by default, and a model that is free to invent keys may never stop.
    """
    schema = copy.deepcopy(schema)
    parts = list(subschemas(schema))
    # Where several schemas apply to one object, each may list only some of its keys.
    for part in parts:
        if "allOf" in part or ("properties" in part and part.keys() & _KEYWORDS_THAT_COMBINE):
            return schema
    for part in parts:
        properties = part.get("properties")
        required = part.get("required", [])
        if not properties or not isinstance(properties, dict) or not isinstance(required, list):
            continue
        lists_every_key = all(isinstance(key, str) and key in properties for key in required)
        if lists_every_key and not part.keys() & _KEYWORDS_FOR_OTHER_KEYS:
            part["additionalProperties"] = False
    return schema


def subschemas(schema: object) -> Iterator[JsonObject]:
    """Yields a schema and all those within it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in _SINGLE:
            yield from subschemas(value)
        elif keyword in _LISTED or keyword in _NAMED:
            for child in _children(value):
                yield from subschemas(child)
