"""Parses tags in BIO and its variants, and finds the entities that a sequence of them marks.

Every scheme is brought to the prefixes B (begins), I (inside), E (ends), S (single) and O (outside).
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

UNTYPED = "ENTITY"
"""The type of entities whose tags are a bare B or I."""

_PREFIXED = re.compile(r"(?P<prefix>[BIESLUM])[-_](?P<type>\S.*)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<prefix>[BIESLUM])")
_BARE_PREFIXES = set("BIESLUM")
# BILOU has L and U, and BMES has M.
_USUAL_PREFIX = {"L": "E", "U": "S", "M": "I"}
# In a set of plain tags, all but the first are tags like any other.
_SPELLINGS_OF_OUTSIDE = ("O", "o", "0", "_")


class Tag(NamedTuple):
    """What a word's tag means, in any scheme."""

    prefix: str
    """B, I, E, S or O."""
    type: str
    """The type of its entity. A plain tag is its own type, with the prefix S."""


OUTSIDE = Tag("O", "")


class Span(NamedTuple):
    """An entity, or one word with its plain tag. It counts characters or words, and `end` is exclusive."""

    start: int
    end: int
    label: str


def is_bio_tag(name: str) -> bool:
    """Tells whether a tag is O, or has a prefix or a suffix such as B."""
    if name == "O":
        return True
    return bool(_PREFIXED.fullmatch(name) or _SUFFIXED.fullmatch(name))


def mark_entities(names: Iterable[str]) -> bool:
    """Tells whether these can only be the tags of entities: O, and at least one with a prefix or a suffix."""
    names = set(names)
    if len(names) < 2 or "O" not in names:
        return False
    return all(map(is_bio_tag, names))


def parse_tags(names: Iterable[str]) -> dict[str, Tag | None]:
    """Reads a tag set as a whole, since only that shows its scheme. A tag that does not fit the scheme gets None.

    Types with no prefix beside O are the IO scheme. With no O either they are plain tags, as parts of speech are, and
    each word is a span of its own.
    """
    names = set(names)
    others = names.difference(_SPELLINGS_OF_OUTSIDE)
    outside: dict[str, Tag | None] = dict.fromkeys(names - others, OUTSIDE)
    for pattern in (_PREFIXED, _SUFFIXED):
        tags = {name: _matched_tag(pattern, name) for name in others}
        if sum(map(bool, tags.values())) > len(others) / 2:
            return outside | tags
    if _are_bare_prefixes(others):
        return outside | {name: _tag(name, UNTYPED) for name in others}
    if "O" in names:
        return outside | {name: Tag("I", name) for name in others}
    return {name: Tag("S", name) for name in names}


def are_plain(tags: Mapping[str, Tag | None]) -> bool:
    """Tells whether `parse_tags` found tags for single words, and not for entities."""
    return all(tag == Tag("S", name) for name, tag in tags.items())


def find_spans(tags: Sequence[Tag]) -> Iterator[Span]:
    """Yields the entities of one text, by word. As in conlleval and seqeval, an I with no B before it begins one."""
    start = 0
    previous = OUTSIDE
    for index, tag in enumerate([*tags, OUTSIDE]):
        continues = previous.prefix in "BI" and tag.prefix in "IE" and tag.type == previous.type
        if not continues:
            if previous != OUTSIDE:
                yield Span(start, index, previous.type)
            start = index
        previous = tag


def _are_bare_prefixes(names: set[str]) -> bool:
    """Tells whether the tags are B, I and the like with no type, as in data that has only one kind of entity."""
    prefixes = set(map(str.upper, names))
    return "B" in prefixes and prefixes <= _BARE_PREFIXES


def _matched_tag(pattern: re.Pattern[str], name: str) -> Tag | None:
    """Returns the tag that a name stands for, if it has this pattern's prefix or suffix."""
    match = pattern.fullmatch(name)
    if match is None:
        return None
    return _tag(match["prefix"], match["type"])


def _tag(prefix: str, entity_type: str) -> Tag:
    """Makes a tag from any scheme's prefix."""
    prefix = prefix.upper()
    return Tag(_USUAL_PREFIX.get(prefix, prefix), entity_type)
