"""Holds a completion to a grammar: before each token, llguidance gives a mask of those that may come next."""

import re
from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from macft.errors import MacftError, first_line
from macft.models.tokenization.tokenizer import Tokenizer

_GRAMMARS_KEPT = 16
# A schema bounds a number's value and never its digits, on which a model can loop. With many more decimals than
# these, 0.999... would be read as 1, which an exclusive bound may forbid.
_LONG_NUMBER = re.compile(rb"(\d{24}|\.\d{12,})\Z")
_TAIL_BYTES = 32
_AFTER_A_NUMBER = ",}])\n"


class Vocabulary:
    """A tokenizer as llguidance sees it: the bytes of each token, and which tokens are markers."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int]) -> None:
        self.stop_tokens = stop_tokens
        self._tokenizer = tokenizer
        size = max(vocab_size, len(tokenizer.library))
        try:
            self._library = LLTokenizer(tokenizer.library.backend_tokenizer.to_str(), size, sorted(stop_tokens))
        except ValueError as error:
            raise MacftError(f"Cannot tell the bytes of this tokenizer's tokens: {first_line(error)}") from None
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def bytes_of(self, token: int) -> bytes:
        return self._library.decode_bytes([token])

    @cached_property
    def markers(self) -> dict[str, int]:
        """The tokens that a grammar must name by id, since no text in it matches them."""
        added_tokens = self._tokenizer.library.get_added_vocab()
        return {text: token for text, token in added_tokens.items() if self._library.is_special_token(token)}

    def constraint(self, grammar: str) -> "Constraint":
        """Returns a new constraint for a grammar in llguidance's Lark syntax."""
        return Constraint(self._compiled(grammar).deep_copy(), self)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._library, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # A schema that allows nothing, or that is too complex, fails here at the latest.
        if matcher.is_error():
            raise MacftError(f"Cannot hold answers to this schema. {_problem_of(matcher)}.")
        return matcher

    def without_digits_after_number(self, mask: np.ndarray) -> np.ndarray:
        """Takes the digits out of a mask, if it is one for a place where a number may end, and not within a string."""
        allowed = np.unpackbits(mask, bitorder="little")
        (quote,) = self._library.greedy_tokenize('"')
        endings = [self._library.greedy_tokenize(character)[0] for character in _AFTER_A_NUMBER]
        may_end = allowed[[*endings, *self.stop_tokens, *self.markers.values()]].any()
        if allowed[quote] or not may_end:
            return mask
        allowed[self._digit_tokens] = 0
        return np.packbits(allowed, bitorder="little")

    @cached_property
    def _digit_tokens(self) -> list[int]:
        return [token for token in range(self._library.vocab_size) if self.bytes_of(token)[:1].isdigit()]


class Constraint:
    """One completion's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._tail = b""

    def mask(self) -> np.ndarray:
        """Returns uint8 with a bit for each token, the lowest bit first. It is set if the token may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if _LONG_NUMBER.search(self._tail):
            return self._vocabulary.without_digits_after_number(mask)
        return mask

    def consume(self, token: int) -> str | None:
        """Moves past a token that `mask` allowed. Returns what went wrong, if the grammar has failed."""
        self._tail = (self._tail + self._vocabulary.bytes_of(token))[-_TAIL_BYTES:]
        if self._matcher.consume_token(token):
            return None
        return f"The answer could not be held to its schema. {_problem_of(self._matcher)}."


def _problem_of(matcher: LLMatcher) -> str:
    problem = matcher.get_error().partition("\n")[0][:300].rstrip(".")
    if problem.startswith("NoExtension"):
        return "No value fits it"
    return problem
