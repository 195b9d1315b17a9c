"""Tokenizing a long text piece by piece, since the tokenizers library needs a hundred bytes for each character."""

from collections.abc import Callable, Sequence
from itertools import chain

LONG = 1 << 16
_CONTEXT, _TRIES = 256, 64

Encode = Callable[[Sequence[str]], list[list[int]]]


def encode_in_pieces(text: str, encode: Encode) -> list[int]:
    """Each piece is encoded after the end of the one before, and cut where what follows changes no token."""
    tokens: list[int] = []
    shared: dict[int, int] = {}  # One int object for each distinct token: a fifth of the memory.
    start = 0
    while start < len(text):
        end, context = _next_cut(text, start + LONG, encode), max(0, start - _CONTEXT)
        before, after = encode([text[context:start], text[context:end]])
        tokens += map(shared.setdefault, after[len(before) :], after[len(before) :])
        start = end
    return tokens


def _next_cut(text: str, earliest: int, encode: Encode) -> int:
    for first in range(earliest, len(text) - _CONTEXT, LONG):
        space = text.find(" ", first, first + LONG // 2)
        for cut in chain(range(space, space + _TRIES) if space > 0 else (), range(first, first + _TRIES)):
            before, around = encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            if around[: len(before)] == before:
                return cut
    return len(text)
