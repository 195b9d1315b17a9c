"""Parses tags in BIO and its variants, and finds the entities that a sequence of them marks.

Every scheme is brought to the prefixes B (begins), I (inside), E (ends), S (single) and O (outside).
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

UNTYPED = "ENTITY"
"""The type of entities whose tags are a bare B or I."""

_PREFIXED = re.compile(r"(?P<prefix>[BIESLUM])[-_](?P<type>\S.*)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<prefix>[BIESLUM])")
_BARE_PREFIXES = set("BIESLUM")
# BILOU has L and U, and BMES has M.
_USUAL_PREFIX = {"L": "E", "U": "S", "M": "I"}
_SPELLINGS_OF_OUTSIDE = ("O", "o", "0", "_")


class Tag(NamedTuple):
    prefix: str
    type: str


OUTSIDE = Tag("O", "")


class Span(NamedTuple):
    """An entity, or one word with its plain tag. It counts characters or words, and `end` is exclusive."""

    start: int
    end: int
    label: str


def is_bio_tag(name: str) -> bool:
    """Tells whether a tag is O, or has a prefix or a suffix such as B."""
    return name == "O" or bool(_PREFIXED.fullmatch(name) or _SUFFIXED.fullmatch(name))


def parse_tags(names: Iterable[str]) -> dict[str, Tag | None]:
    """Reads a tag set as a whole, since only that shows its scheme. A tag that does not fit the scheme gets None.

    Types with no prefix beside O are the IO scheme. With no O either they are plain tags, as parts of speech are, and
    each word is a span of its own.
    """
    names = set(names)
    others = names.difference(_SPELLINGS_OF_OUTSIDE)
    outside: dict[str, Tag | None] = dict.fromkeys(names - others, OUTSIDE)
    for pattern in (_PREFIXED, _SUFFIXED):
        matches = {name: pattern.fullmatch(name) for name in others}
        if 2 * sum(map(bool, matches.values())) > len(others):
            return outside | {name: match and _tag(match["prefix"], match["type"]) for name, match in matches.items()}
    if "B" in others and others <= _BARE_PREFIXES:
        return outside | {name: _tag(name, UNTYPED) for name in others}
    if "O" in names:
        return outside | {name: Tag("I", name) for name in others}
    return {name: Tag("S", name) for name in names}


def are_plain(tags: dict[str, Tag | None]) -> bool:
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


def _tag(prefix: str, entity_type: str) -> Tag:
    prefix = prefix.upper()
    return Tag(_USUAL_PREFIX.get(prefix, prefix), entity_type)
