"""Prefix caching: the start that several prompts share is computed once, and each row gets a copy of its KV cache."""

import copy
from collections.abc import Callable, Collection
from itertools import chain, islice

import numpy as np

from macft.data.batching.prefix_tree import TokenSequence
from macft.inference.generation.completions import Completion
from macft.inference.generation.sequences import CachedSequence, Request, Row

_MIN_TOKENS_SAVED = 32  # A smaller saving does not pay for the extra pass and the copies.
_PROMPTS_SEARCHED = 64  # About one batch.
_NO_LOSS_POSITIONS = np.empty(0, int)


class PrefixCache:
    """Holds a prefix for each waiting request, and for each adapter the one that was used last.

    Prefixes may nest, as an instruction and then each of several passages do. A request then also keeps the shorter
    ones that its later prompts start from.

    Keys and values depend on the adapter, so a prefix serves only rows of the adapter that it was computed with.
    """

    def __init__(self) -> None:
        self._by_request: dict[Request, CachedSequence] = {}
        self._outer: dict[Request, list[CachedSequence]] = {}
        # These two are by the adapter's `id`.
        self._last_used: dict[int, CachedSequence] = {}
        self._last_admitted: dict[int, Completion] = {}

    @property
    def prefixes(self) -> list[CachedSequence]:
        outer = chain.from_iterable(self._outer.values())
        return list(dict.fromkeys([*self._by_request.values(), *self._last_used.values(), *outer]))

    @property
    def extra_tokens(self) -> int:
        """The tokens of all prefixes but the longest, for which the KV cache's budget always leaves space."""
        return _all_but_longest(self.prefixes)

    def choose(self, row: Row, waiting: Collection[Request], has_space: Callable[[int], bool]) -> CachedSequence | None:
        """Returns the prefix that a request's first waiting row should start from, which may have yet to be computed.

        It is the start of the row's prompt that saves the most tokens, over this row and the ones that wait behind it.
        `has_space` tells whether the prefixes may have so many `extra_tokens`.
        """
        matches = [prefix for prefix in self.prefixes if _can_start_from(row, prefix)]
        prefix = max(matches, key=lambda match: len(match.tokens), default=None)
        outer = [other for other in self._outer.get(row.request, []) if other in matches and other is not prefix]
        self._outer[row.request] = outer
        if not prefix or not prefix.uncached_count:
            shared_lengths = self._shared_lengths(row, waiting)
            length = _best_length(shared_lengths, len(prefix.tokens) if prefix else 0)
            if length:
                if prefix and ((len(prefix.tokens) <= shared_lengths) & (shared_lengths < length)).any():
                    outer.append(prefix)
                prefix = self._extend(prefix, row, length, has_space)
        if prefix:
            self._by_request[row.request] = prefix
        return prefix

    def start(self, row: Row, prefix: CachedSequence | None) -> None:
        """Notes that the row is admitted, and gives it a copy of the prefix's cache."""
        adapter_id = id(row.request.adapter)
        self._last_admitted[adapter_id] = row.completion
        if prefix:
            self._last_used[adapter_id] = prefix
            row.cache = copy.deepcopy(prefix.cache)
            row.cached_count = prefix.cached_count

    def keep_for(self, waiting: Collection[Request]) -> None:
        """Lets go of the prefixes of all other requests."""
        self._by_request = {request: prefix for request, prefix in self._by_request.items() if request in waiting}
        self._outer = {request: prefixes for request, prefixes in self._outer.items() if request in waiting}

    def drop_unclaimed(self) -> None:
        """Frees the prefixes that no waiting request has chosen."""
        claimed = set(self._by_request.values())
        self._last_used = {key: prefix for key, prefix in self._last_used.items() if prefix in claimed}
        self._outer.clear()

    def clear(self) -> None:
        self._by_request.clear()
        self._last_used.clear()
        self._outer.clear()

    def _shared_lengths(self, row: Row, waiting: Collection[Request]) -> np.ndarray:
        """Returns (followers,). Entry i is the length of the prefix that the row shares with i + 1 other prompts."""
        request = row.request
        start = TokenSequence(_shareable(row), _NO_LOSS_POSITIONS)

        def shared_with(followers: list[Completion]) -> list[int]:
            return [start.shared_with(TokenSequence(other.prompt_keys, _NO_LOSS_POSITIONS)) for other in followers]

        followers = list(islice(request.waiting, 1, _PROMPTS_SEARCHED))
        if followers:  # They start in this order, and the request's prefix lasts only until one needs another.
            return np.minimum.accumulate(shared_with(followers))

        others = [other for other in waiting if other is not request and other.adapter is request.adapter]
        followers = [other.waiting[0] for other in others[:_PROMPTS_SEARCHED]]
        # Requests that come one by one have only the one before to go by.
        last_admitted = self._last_admitted.get(id(request.adapter))
        if last_admitted:
            followers.append(last_admitted)
        return np.array(sorted(shared_with(followers), reverse=True), int)

    def _extend(
        self, prefix: CachedSequence | None, row: Row, length: int, has_space: Callable[[int], bool]
    ) -> CachedSequence | None:
        """Returns a prefix of the row's first `length` tokens that goes on from `prefix`, or that if it cannot fit."""
        self._by_request.pop(row.request, None)
        self._last_used.pop(id(row.request.adapter), None)
        longer = CachedSequence(request=row.request, tokens=row.tokens[:length], is_long=row.is_long, images=row.images)
        if self._outer[row.request] and not has_space(_all_but_longest([*self.prefixes, longer])):
            del self._outer[row.request]
        others = self.prefixes
        if others and not has_space(_all_but_longest([*others, longer])):
            return prefix
        if prefix:
            longer.cache = copy.deepcopy(prefix.cache) if prefix in others else prefix.cache
            longer.cached_count = prefix.cached_count
        return longer


def _best_length(shared_lengths: np.ndarray, cached_length: int) -> int:
    """Returns the length of a prefix that is worth computing, beyond `cached_length` tokens, or else 0."""
    saved_tokens = (shared_lengths - cached_length) * np.arange(1, len(shared_lengths) + 1)
    if saved_tokens.max(initial=0) < _MIN_TOKENS_SAVED:
        return 0
    return int(shared_lengths[saved_tokens.argmax()])


def _shareable(row: Row) -> np.ndarray:
    """Returns the keys of the row's prompt. It needs the logits of the last token, so it computes that one itself."""
    return row.completion.prompt_keys[:-1]


def _can_start_from(row: Row, prefix: CachedSequence) -> bool:
    if prefix.request.adapter is not row.request.adapter or prefix.is_long != row.is_long:
        return False
    length = len(prefix.tokens)
    keys = prefix.images.keys[:length] if prefix.images else prefix.tokens
    return np.array_equal(keys, _shareable(row)[:length])


def _all_but_longest(prefixes: list[CachedSequence]) -> int:
    lengths = [len(prefix.tokens) for prefix in prefixes]
    return sum(lengths) - max(lengths, default=0)
