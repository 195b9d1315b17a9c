"""The types of a recipe's values.

Values often arrive as text, from YAML or the command line. The parsers here bring them into shape before pydantic
checks them, and pass on whatever they do not recognise for pydantic to refuse.
"""

import difflib
import json
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    WithJsonSchema,
)

from macft.recipe_sources import MAX_REPEAT, BadSource, data_sources, parse_sources

# The built-in scorers are defined in macft/tasks/, which lies above this module in the import layers.
SCORERS = ("exact", "contains", "number", "json", "f1")

FUNCTION_IN_MEMORY = "(a function given in Python)"
"""What a stored recipe has in the place of a scorer that was a Python object."""

# These are variables that macft passes to a chat template itself, and Jinja's own words.
_RESERVED_TEMPLATE_VARIABLES = (
    "messages",
    "tools",
    "documents",
    "add_generation_prompt",
    "true",
    "false",
    "none",
    "self",
    "loop",
)
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?", re.ASCII)
_YES_OR_NO = {"yes": True, "no": False}
_HEADER_ROWS_BY_WORD = {"none": 0, "false": 0, "no": 0, "true": 1, "yes": 1}


def _parse_keyword(value: object) -> object:
    """Accepts a keyword in any letter case, a whole number as text, and null for `none`."""
    if value is None:
        return "none"
    if not isinstance(value, str):
        return value
    if value.isdecimal():
        return int(value)
    return value.strip().lower()


def _parse_names(value: object) -> object:
    """Accepts a list of names as `a,b`, and numbers among the names."""
    if isinstance(value, str) and value not in ("all", "auto"):
        return [name.strip() for name in value.split(",")]
    if isinstance(value, list | tuple):
        return [str(name) for name in value]
    return value


def parse_layers(value: object) -> object:
    """Accepts a list of layer indices as `0,1`."""
    if isinstance(value, str) and "," in value:
        return value.split(",")
    return _parse_keyword(value)


def _parse_path(value: object) -> object:
    """Turns a `Path` into text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _parse_columns(value: object) -> object:
    """Accepts a number as a column's name, as in a table with no header."""
    if isinstance(value, list):
        return [_parse_columns(column) for column in value]
    if type(value) is int:  # A bool is no column.
        return str(value)
    return value


def parse_header(value: object) -> object:
    """Accepts yes or no for the number of header rows."""
    word = str(value).strip().lower()
    if word in _HEADER_ROWS_BY_WORD:
        return _HEADER_ROWS_BY_WORD[word]
    return _parse_keyword(value)


def parse_template_options(value: object) -> object:
    """Turns text that spells a boolean, a number or null into that. To a template, the text "false" would be true."""
    if isinstance(value, dict):
        return {key: parse_template_options(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [parse_template_options(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.lower()
    if _JSON_SCALAR.fullmatch(word):
        return json.loads(word)
    return _YES_OR_NO.get(word, value)


def check_template_variables(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name in options:
        is_identifier = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
        if not is_identifier or name.lower() in _RESERVED_TEMPLATE_VARIABLES:
            raise ValueError(f"{name[:40]} is no variable that can be set")
    return options


def _parse_validation_source(value: object) -> object:
    """Tells apart the forms of `data.valid`: `none`, a fraction, and files or rows."""
    if value is None or value is False:
        return "none"
    if not isinstance(value, str | int | float):
        sources = parse_sources(value)
        if any(source.repeat != 1 for source in data_sources(sources)):
            raise BadSource("repeat applies to data.train only.")
        return sources
    if isinstance(value, str) and value.lower() in ("none", "false"):
        return "none"
    try:
        fraction = float(value)
    except ValueError:
        return value
    if not 0 <= fraction < 1:
        raise ValueError("a fraction of the training rows lies between 0 and 1")
    if fraction == 0:
        return "none"
    return fraction


class UnknownScorer(ValueError):
    """A scorer's name is not known. Its message is complete, and is shown as it is."""


def _parse_scorer(value: object) -> object:
    """Accepts `none`, a built-in scorer, a function or `FILE.py:NAME`. It does not open the file."""
    is_keyword = isinstance(value, str) and value.strip().lower() in ("none", *SCORERS)
    if value is None or is_keyword:
        return _parse_keyword(value)
    if callable(value) or value == FUNCTION_IN_MEMORY:
        return value
    if re.fullmatch(r".+\.py:\w+", str(value), re.IGNORECASE):
        return value
    raise UnknownScorer(unknown_scorer_message(str(value)))


def parse_scorers(value: object) -> list[object]:
    """Accepts one scorer, a list of them or `a,b`, and drops `none`."""
    if callable(value):
        value = [value]
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    scorers = []
    for entry in entries:
        if isinstance(entry, str):
            entry = entry.strip()
        if str(entry).lower() != "none":
            scorers.append(entry)
    return scorers


def parse_new_tokens(value: object) -> object:
    """Accepts a list of tokens as `a,b`, and drops repeats. Only a real list can keep a token's outer spaces."""
    if isinstance(value, str):
        value = [token.strip() for token in value.split(",")]
    if isinstance(value, list | tuple) and all(isinstance(token, str) for token in value):
        return list(dict.fromkeys(value))
    return value


def _parse_tracker_destination(value: object) -> object:
    """Accepts yes or no in the place of a name, as `tensorboard` does."""
    word = str(value).strip().lower()
    if word in ("none", "false", "no"):
        return None
    if word in ("true", "yes"):
        return "macft"
    return value


def parse_metric_name(value: object) -> object:
    """Accepts a metric as metrics.jsonl names it, so `valid_loss` for `loss`."""
    if isinstance(value, str):
        return value.strip().lower().removeprefix("valid_")
    return value


Auto = Literal["auto"]
Keyword = BeforeValidator(_parse_keyword)
Names = BeforeValidator(_parse_names)
Columns = BeforeValidator(_parse_columns)
PathText = Annotated[str, BeforeValidator(_parse_path), Field(min_length=1)]
Positive = Annotated[float, Field(gt=0, le=1e9)]
NonNegative = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(gt=0, le=1_000_000_000)]
CountOrAuto = Annotated[Auto | Count, Keyword]
BoolOrAuto = Annotated[Auto | bool, Keyword]
DType = Literal["float32", "bfloat16", "float16"]
LayerIndices = Annotated[list[NonNegativeInt], Field(min_length=1)]
SearchPrompt = Annotated[str, Field(max_length=4096)]
TrackerDestination = Annotated[str | None, BeforeValidator(_parse_tracker_destination)]
NewToken = Annotated[str, Field(pattern=r"\S", max_length=256)]

# From Python, these three may also be objects: a table of any library, or a function. The schema has only the forms
# that a file can hold.
_FILES_SCHEMAS = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
_REPEATED_SOURCE_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "repeat": {"type": "number", "exclusiveMinimum": 0, "maximum": MAX_REPEAT},
    },
    "required": ["path"],
    "additionalProperties": False,
}
_SOURCE_SCHEMAS = [{"type": "string"}, _REPEATED_SOURCE_SCHEMA]
TrainingSource = Annotated[
    Any,
    BeforeValidator(parse_sources),
    WithJsonSchema({"anyOf": [*_SOURCE_SCHEMAS, {"type": "array", "items": {"anyOf": _SOURCE_SCHEMAS}}]}),
]
ValidationSource = Annotated[
    Any,
    BeforeValidator(_parse_validation_source),
    WithJsonSchema({"anyOf": [*_FILES_SCHEMAS, {"type": "number"}]}),
]
ScorerSetting = Annotated[Any, BeforeValidator(_parse_scorer), WithJsonSchema({"type": "string"})]


def unknown_scorer_message(name: str) -> str:
    """Says that there is no such scorer, and lists those that there are."""
    return (
        f"Unknown scorer {name[:80]!r}.{did_you_mean(name, SCORERS)} The scorers are {', '.join(SCORERS)}, "
        "and FILE.py:NAME for a function of your own."
    )


def did_you_mean(value: str, choices: Sequence[str]) -> str:
    """Returns a sentence that quotes the nearest choice, after a space, or nothing if none is near."""
    nearest = difflib.get_close_matches(value.lower(), choices, n=1)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]!r}?"
