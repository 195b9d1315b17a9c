"""Finds the words of a text among its tokens, and joins words that come in a list into a text.

A text is always tokenized whole, as transformers' pipeline does it. A *piece* is the stretch that gets one tag: a run
of letters and digits, or any other token. In a script with no spaces, each token is a piece. Pieces follow from the
text alone, so they are the same in training and for a new text. A word of the data, such as "U.S.", may have several.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from macft.models.tokenization.long_texts import LONG
from macft.models.tokenization.tokenizer import Tokenizer

# Thai, Lao, Tibetan, Myanmar and Khmer; CJK punctuation, kana and Han; full-width forms; and the rarer Han.
_HAS_NO_SPACES = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U000323af]"
)
# Korean has spaces, but a particle follows a name without one.
_HANGUL = re.compile("[\uac00-\ud7af]")
_ZERO_WIDTH_JOINERS = "\u200c\u200d"


class JoinedWords(str):
    """A text that was given as a list of words, and knows where each of them lies."""

    word_spans: list[tuple[int, int]]

    @classmethod
    def of(cls, words: Sequence[str], *, always_spaces: bool) -> Self:
        """Joins words as they would be written: with spaces, except in a script that has none."""
        are_characters = not always_spaces and _are_characters(words)
        parts = []
        spans = []
        length = 0
        previous = ""
        for word in words:
            is_tight = not always_spaces and _HAS_NO_SPACES.search(previous[-1:] + word[:1])
            if previous and word and not is_tight and not are_characters:
                parts.append(" ")
                length += 1
            parts.append(word)
            spans.append((length, length + len(word)))
            length += len(word)
            previous = word or previous
        joined = cls("".join(parts))
        joined.word_spans = spans
        return joined


class Pieces(NamedTuple):
    """A tokenized text, with no special tokens. The last three lists have an entry for each piece."""

    token_ids: list[int]
    first_tokens: list[int]
    starts: list[int]
    """In characters, as are the `ends`."""
    ends: list[int]


def split_into_pieces(tokenizer: Tokenizer, text: str) -> Pieces:
    pieces = Pieces([], [], [], [])
    previous_start = -1
    for index, (token_id, start, end) in enumerate(_tokens(tokenizer, text)):
        pieces.token_ids.append(token_id)
        covered = text[start:end]
        start = end - len(covered.lstrip())
        end = start + len(covered.strip())
        if start == end:
            continue
        # The tokens of one character's bytes all have its offsets.
        continues = pieces.starts and (start <= previous_start or _continues(text[start - 1], text[start]))
        previous_start = start
        while end < len(text) and _is_mark(text[end]):  # An uncased tokenizer drops accents.
            end += 1
        if continues:
            pieces.ends[-1] = max(pieces.ends[-1], end)
            continue
        if pieces.ends:
            pieces.ends[-1] = min(pieces.ends[-1], start)
        pieces.first_tokens.append(index)
        pieces.starts.append(start)
        pieces.ends.append(end)
    return pieces


def word_of_each_piece(text: str, pieces: Pieces) -> list[int]:
    """Returns the number of the word that each piece begins in. In a text with no list of words, each is its own."""
    if not isinstance(text, JoinedWords):
        return list(range(len(pieces.starts)))
    words = []
    word = 0
    for start in pieces.starts:
        while text.word_spans[word][1] <= start:
            word += 1
        words.append(word)
    return words


def _tokens(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int, int]]:
    """Yields each token's id, start and end. A long text is cut at spaces, which bounds the tokenizer's memory."""
    offset = 0
    while offset < len(text):
        cut = text.find(" ", offset + LONG, offset + 2 * LONG)
        if cut < 0:
            cut = offset + 2 * LONG
        token_ids, spans = tokenizer.encode_with_spans(text[offset:cut])
        for token_id, (start, end) in zip(token_ids, spans):
            yield token_id, offset + start, offset + end
        offset = cut


def _are_characters(words: Sequence[str]) -> bool:
    """Tells whether the "words" are the characters of a text, its spaces among them."""
    if any(len(word) > 1 for word in words):
        return False
    return " " in words or any(map(_HAS_NO_SPACES.match, words))


def _continues(previous: str, character: str) -> bool:
    if _is_mark(character):
        return not previous.isspace()
    return _is_in_a_run(previous) and _is_in_a_run(character)


@lru_cache(4096)
def _is_mark(character: str) -> bool:
    """Tells whether a character only changes the one before it, as a combining accent does."""
    return unicodedata.category(character).startswith("M") or character in _ZERO_WIDTH_JOINERS


@lru_cache(4096)
def _is_in_a_run(character: str) -> bool:
    if _HAS_NO_SPACES.match(character) or _HANGUL.match(character):
        return False
    is_variation_selector = "\ufe00" <= character <= "\ufe0f"  # It ends an emoji.
    return character.isalnum() or (_is_mark(character) and not is_variation_selector)
