"""The sources that `data.train` lists, each with how often its rows occur in an epoch.

A recipe holds them as plain values, which YAML and JSON can store. An entry of the list is a name, or a mapping with
exactly the keys `path` and `repeat`. From Python, a `path` may be a table in the place of a name.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

MAX_REPEAT = 10_000

_KEYS = ("path", "repeat")
_EXAMPLE = "{path: b.jsonl, repeat: 3}"
# Beside `path`, one of these shows that a mapping was meant as a source, and not as a row with a column of paths.
_WORDS_FOR_REPEAT = {"repeat", "repeats", "repetitions", "weight", "times", "epochs", "ratio", "probability"}
# Without a space after its colon, YAML reads `path:a.jsonl` as a key that has no value.
_JOINED_SETTING = re.compile(r"(path|repeat)\s*[:=](.+)", re.DOTALL)


class BadSource(ValueError):
    """An entry of a list of sources is malformed. Its message is complete, and is shown as it is."""


class DataSource(NamedTuple):
    """One entry of `data.train`."""

    path: object
    """A file, a folder, a glob pattern or a data set on the Hub, by name, or a table in memory."""
    repeat: float = 1.0

    @property
    def is_named(self) -> bool:
        return _is_name(self.path)


def data_sources(value: object) -> list[DataSource]:
    """Returns the sources in a recipe's `data.train` or `data.valid`. Whatever is not a list of them is one source."""
    if not isinstance(value, list | tuple) or not value or not _is_parsed_entry(value[0]):
        return [DataSource(value)]
    return [DataSource(**entry) if _is_parsed_mapping(entry) else DataSource(entry) for entry in value]


def names_files(value: object) -> bool:
    """Tells whether every source in a setting is a name, and none is the rows themselves."""
    return all(source.is_named for source in data_sources(value))


def described_entry(entry: object) -> str:
    """Writes an entry of a list in a recipe on one line, as in `b.jsonl x3` for a source with a repeat."""
    if not _is_parsed_mapping(entry):
        return str(entry)
    (source,) = data_sources([entry])
    if not source.is_named:
        return f"table x{source.repeat:g}"
    return f"{source.path} x{source.repeat:g}"


def parse_sources(value: object) -> object:
    """Brings a list of sources into the form that a recipe holds. A table, or anything else, is passed on."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _looks_like_source(value):
        value = [value]
    if not isinstance(value, list | tuple) or not _lists_sources(value):
        return value
    entries = []
    for number, entry in enumerate(value, 1):
        try:
            entries.append(_parse_entry(entry))
        except BadSource as problem:
            raise BadSource(f"source {number} {problem}.") from None
    return entries


def with_paths(value: object, convert: Callable[[object], object]) -> object:
    """Applies `convert` to each source's path, in a setting that may not have been parsed yet."""
    if _looks_like_source(value):
        value = [value]
    if not isinstance(value, list | tuple) or not _lists_sources(value):
        return convert(value)
    entries: list[object] = []
    for entry in value:
        if not isinstance(entry, Mapping):
            entries.append(convert(entry))
            continue
        settings = _settings_of(entry)
        if "path" in settings:
            settings["path"] = convert(settings["path"])
        entries.append(settings)
    return entries


def _is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_parsed_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == set(_KEYS)


def _is_parsed_entry(value: object) -> bool:
    return _is_name(value) or _is_parsed_mapping(value)


def _is_table(value: object) -> bool:
    """Knows a DataFrame and a Dataset by their attributes, since their libraries are optional."""
    return hasattr(value, "column_names") or (hasattr(value, "iloc") and hasattr(value, "columns"))


def _settings_of(entry: Mapping[object, object]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, value in entry.items():
        joined = _JOINED_SETTING.fullmatch(str(key))
        if joined and isinstance(value, str) and not value:
            settings[joined[1]] = joined[2].strip()
        else:
            settings[str(key)] = value
    return settings


def _looks_like_source(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = _settings_of(value).keys()
    return "path" in keys and keys - {"path"} <= _WORDS_FOR_REPEAT


def _lists_sources(entries: list[object] | tuple[object, ...]) -> bool:
    """Tells a list of sources from a list of rows."""
    if not entries:
        return False
    first = entries[0]
    if _is_name(first) or _is_table(first) or _looks_like_source(first):
        return True
    # A source with a wrong key, or a list of rows, is known by the source that follows it.
    may_be_source = isinstance(first, list) or (isinstance(first, Mapping) and not first.keys().isdisjoint(_KEYS))
    return may_be_source and any(_is_name(entry) or _looks_like_source(entry) for entry in entries[1:2])


def _parse_entry(entry: object) -> object:
    settings = _settings_of(entry) if isinstance(entry, Mapping) else {"path": entry}
    for key in settings:
        if key not in _KEYS:
            raise BadSource(f"has the unknown key {key[:40]}. Write it as {_EXAMPLE}")
    path = settings.get("path")
    if isinstance(path, os.PathLike):
        path = os.fspath(path)
    if path is None or isinstance(path, int | float) or (isinstance(path, str) and not path.strip()):
        raise BadSource(f"has no path. Write it as {_EXAMPLE}")
    if isinstance(path, list | tuple) and any(map(_is_name, path[:1])):
        raise BadSource("has several paths. List each as a source, or name a folder or a pattern such as parts/*.jsonl")
    repeat = _parse_repeat(settings.get("repeat", 1))
    if isinstance(path, str) and repeat == 1:
        return path
    return {"path": path, "repeat": repeat}


def _parse_repeat(value: object) -> float:
    try:
        repeat = float(str(value))
    except ValueError:
        repeat = math.nan
    if not 0 < repeat <= MAX_REPEAT:
        raise BadSource(
            f"cannot have the repeat {str(value)[:40]}. That is a number above 0 and at most {MAX_REPEAT:,}, "
            "such as 3 or 0.2"
        )
    return int(repeat) if repeat.is_integer() else repeat
