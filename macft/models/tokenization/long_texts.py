"""Tokenizing a long text piece by piece, since the tokenizers library needs a hundred bytes for each character."""

from collections.abc import Callable, Iterator, Sequence

LONG = 1 << 16
"""The number of characters past which a text is encoded in pieces, and about the length of each piece."""

_CONTEXT = 256  # The characters on each side of a cut that are taken to be able to change its tokens.
_TRIES = 64  # The neighbouring positions that are tried for a cut, before the search moves on.

Encode = Callable[[Sequence[str]], list[list[int]]]


def encode_in_pieces(text: str, encode: Encode) -> list[int]:
    """Returns the tokens that `encode` would give for the entire text.

    Each piece is encoded after the end of the one before, and is cut where what follows changes none of its tokens.
    """
    tokens: list[int] = []
    interned: dict[int, int] = {}  # With one int object for each distinct token, the list takes a fifth of the memory.
    for context_start, start, end in pieces_of(text, encode):
        context_tokens, with_piece = encode([text[context_start:start], text[context_start:end]])
        piece_tokens = with_piece[len(context_tokens) :]
        tokens += map(interned.setdefault, piece_tokens, piece_tokens)
    return tokens


def pieces_of(text: str, encode: Encode) -> Iterator[tuple[int, int, int]]:
    """Yields for each piece of a text where the context that it is encoded after starts, and its own start and end."""
    start = 0
    while start < len(text):
        end = _next_cut(text, start + LONG, encode)
        yield max(0, start - _CONTEXT), start, end
        start = end


def _next_cut(text: str, earliest: int, encode: Encode) -> int:
    """Returns a position from `earliest` on that no token spans, or the text's end if none is found."""
    for start in range(earliest, len(text) - _CONTEXT, LONG):
        candidates: list[int] = []
        space = text.find(" ", start, start + LONG // 2)
        if space > 0:  # Most tokenizers cut at spaces, so the positions there are tried first.
            candidates += range(space, space + _TRIES)
        candidates += range(start, start + _TRIES)
        for cut in candidates:
            before, around = encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            if around[: len(before)] == before:
                return cut
    return len(text)
