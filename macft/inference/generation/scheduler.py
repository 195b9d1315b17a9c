"""Decides which completions are active, and how many of their prompts' tokens each forward pass computes.

The completions of one request start in their order. Among several requests, the model is shared in three ways:

- Admission: the client that has been served the fewest tokens goes first. Of its requests, it is the one with the
  fewest active rows, and then the one with the shortest prompt.
- Prefill: the requests that are in prefill get equal parts of a pass, and a prompt does not wait for a far longer one.
- The KV cache: if it is full, a request may preempt rows of one that has more rows, or far longer ones.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from macft.inference.fair_share import MAX_OVERTAKING, FairShare
from macft.inference.generation.completions import Completion
from macft.inference.generation.prefix_cache import PrefixCache
from macft.inference.generation.sequences import CachedSequence, Chunk, Request, Row
from macft.models.spec import ModelSpec
from macft.planning.kv_cache import KvCacheBudget

_RESERVED_TOKENS = 256  # A row is admitted if the KV cache has space for this much of its completion.
# A prompt is prefilled beside one that has this many times its tokens left. So the caches of all that are in prefill
# add up to about twice the longest.
_LENGTH_RATIO_TO_OVERTAKE = 2
_FAR_SHORTER_RATIO = 4
# A preempted row is prefilled again. Fairness may cost this fraction of the tokens that have been computed.
_MAX_RECOMPUTED_FRACTION = 0.05
# While a short request waits for its first token, the others get only this fraction of a pass, to end it soon.
_SHORT_PASS_FRACTION = 0.25


class _RowCounts:
    """The number of active rows that each client and each request has."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.by_request = Counter(row.request for row in rows)
        self.by_client: Counter[Hashable] = Counter(row.request.client for row in rows)

    def lead(self, request: Request, other: Request) -> int:
        """Returns how many more rows one request has than another, or if their clients differ, its client."""
        if request.client != other.client:
            return self.by_client[request.client] - self.by_client[other.client]
        return self.by_request[request] - self.by_request[other]

    def first_to_preempt(self, rows: Sequence[Row]) -> Row:
        """Of `rows`, the oldest first, it returns the newest of whoever has the most."""

        def excess(row: Row) -> tuple[int, int, int]:
            request = row.request
            return self.by_client[request.client], self.by_request[request], request.deadline

        return max(reversed(rows), key=excess)


class Scheduler:
    """Holds the completions that are waiting or active. Before each pass, call `schedule` and then `prefill_chunks`."""

    def __init__(self, spec: ModelSpec, cache_budget: KvCacheBudget) -> None:
        self.cache_budget = cache_budget
        self.active: list[Row] = []
        """The rows that are in prefill or decoding, the oldest first."""
        self._spec = spec
        self._waiting: dict[Request, None] = {}
        """The requests that have waiting completions, as an ordered set."""
        self._prefix_cache = PrefixCache()
        self._clients: FairShare[Hashable] = FairShare()
        # These two count from the last time that there was nothing to do.
        self._computed_tokens = 0
        self._recomputed_tokens = 0

    def __len__(self) -> int:
        return len(self.active) + sum(len(request.waiting) for request in self._waiting)

    def add(self, completion: Completion, request: Request) -> None:
        if not self.active and not self._waiting:
            self._computed_tokens = 0
            self._recomputed_tokens = 0
        request.waiting.append(completion)
        if request not in self._waiting:
            self._waiting[request] = None
            self._set_deadline(request)

    def schedule(self, prefill_budget: int) -> None:
        """Chooses the active rows for a pass that may compute `prefill_budget` prompt tokens."""
        self.drop_finished()
        self._preempt_to_fit()
        if self._waiting:
            self._admit_waiting(prefill_budget)

    def prefill_chunks(self, rows: Sequence[Row], budget: int) -> list[Chunk]:
        """Spends the prefill budget on these rows, and on the prefixes that others wait for.

        The requests share it equally, and each spends its part on its oldest sequences. A short request that has yet
        to get a token is not held up by a full pass of the others'.
        """
        by_request: dict[Request, list[CachedSequence]] = defaultdict(list)
        for sequence in (*rows, *self._prefix_cache.prefixes):
            if sequence.uncached_count:
                by_request[sequence.request].append(sequence)

        longest = max((len(group[0].tokens) for group in by_request.values()), default=0)
        small_budget = int(_SHORT_PASS_FRACTION * budget)
        short_length = min(small_budget, longest // _LENGTH_RATIO_TO_OVERTAKE)
        short = []
        others = []
        for request, group in by_request.items():
            is_short = not request.has_output and len(group[0].tokens) <= short_length
            if is_short:
                short.append(group)
            else:
                others.append(group)
        if short:
            return self._share_equally(short, budget - small_budget) + self._share_equally(others, small_budget)
        return self._share_equally(others, budget)

    def record(self, chunks: Sequence[Chunk]) -> None:
        """Notes that a pass has computed these chunks."""
        decoded: Counter[Hashable] = Counter()
        for sequence, size in chunks:
            sequence.cached_count += size
            self._computed_tokens += size
            if isinstance(sequence, Row) and sequence.uncached_count <= 0:
                sequence.request.has_output = True
                decoded[sequence.request.client] += 1
        for client, count in decoded.items():
            self._clients.charge(client, count)

    def drop_finished(self) -> None:
        self.active = [row for row in self.active if not row.completion.finish_reason]
        for request in list(self._waiting):
            unfinished = [completion for completion in request.waiting if not completion.finish_reason]
            request.waiting.clear()
            request.waiting.extend(unfinished)
            if not unfinished:
                del self._waiting[request]
        self._prefix_cache.keep_for(self._waiting)

    def fits(self, rows: int, longest: int) -> bool:
        """Tells whether the KV cache has space for so many rows of this length, beside the cached prefixes."""
        return self.cache_budget.fits(rows, longest, self._prefix_cache.extra_tokens)

    def preempt_all(self) -> None:
        """Lets go of every KV cache."""
        for row in self.active[::-1]:
            self._preempt(row)
        self._prefix_cache.clear()

    # Chunked prefill.

    def _share_equally(self, groups: list[list[CachedSequence]], budget: int) -> list[Chunk]:
        """The groups that need least go first, so that what they leave goes to the others."""
        groups = sorted(groups, key=lambda group: sum(sequence.uncached_count for sequence in group))
        chunks = []
        for number, group in enumerate(groups):
            group_chunks = self._cut_chunks(group, budget // (len(groups) - number))
            budget = max(0, budget - sum(chunk.size for chunk in group_chunks))
            chunks += group_chunks
        return chunks

    def _cut_chunks(self, sequences: list[CachedSequence], budget: int) -> list[Chunk]:
        can_chunk = self._spec.family.verified  # Some libraries' caches take a prompt only in one piece.
        chunks = []
        for sequence in sequences:
            size = sequence.uncached_count
            if can_chunk and size > 1:
                size = self._without_cutting_an_image(sequence, min(size, budget))
            if size:
                chunks.append(Chunk(sequence, size))
                budget = max(0, budget - size)
        return chunks

    def _without_cutting_an_image(self, sequence: CachedSequence, size: int) -> int:
        """An image whose tokens all see each other is computed in one pass, even if it is larger than the budget."""
        vision = self._spec.vision
        if not (size and sequence.images and vision and vision.bidirectional != "none"):
            return size
        start = sequence.cached_count
        return sequence.images.cut_outside_images(start, start + size) - start

    # Admission.

    def _admit_waiting(self, prefill_budget: int) -> None:
        """Activates waiting completions, for as long as the KV cache has space and the prefill budget is not spent."""
        self._clients.set_waiting(request.client for request in self._waiting)
        queue = list(self._waiting)
        while True:
            choice = self._next_to_admit(queue, prefill_budget)
            if not choice:
                return
            row, victims = choice
            is_admitted = self._admit(row, victims)
            if not is_admitted or not row.request.waiting:
                queue.remove(row.request)

    def _next_to_admit(self, requests: list[Request], prefill_budget: int) -> tuple[Row, list[Row]] | None:
        """Returns the first row in fair order that can start, and the rows that have to make way for it."""
        sequences = (*self.active, *self._prefix_cache.prefixes)
        in_prefill = [sequence for sequence in sequences if sequence.uncached_count > 1]
        row_counts = _RowCounts(self.active)
        blocked: Request | None = None  # The first for which the KV cache has no space.
        for request in self._in_fair_order(requests, row_counts):
            completion = request.waiting[0]
            if blocked and not _has_better_claim(request, blocked, row_counts):
                continue
            if _prefill_tokens_ahead(request, in_prefill) >= prefill_budget:
                continue
            tokens = completion.tokens
            is_long = self._is_long(tokens)
            row = Row(request=request, tokens=tokens, is_long=is_long, images=completion.images, completion=completion)
            victims = self._rows_to_preempt_for(row)
            if victims is None:
                blocked = blocked or request
            # A long row may need the space of several short ones, so those may take it only until its deadline.
            elif victims or not blocked or request.deadline < blocked.deadline:
                return row, victims
        return None

    def _in_fair_order(self, requests: list[Request], row_counts: _RowCounts) -> list[Request]:
        def rank(request: Request) -> tuple[float, int, int]:
            return self._clients[request.client], row_counts.by_request[request], request.deadline

        return sorted(requests, key=rank)

    def _admit(self, row: Row, victims: list[Row]) -> bool:
        """Activates a request's first waiting row in the place of `victims`, unless it must wait for its prefix."""
        prefix = None
        if self._spec.family.verified and self.cache_budget.max_rows > 1:
            # The row counts twice, since a lone row would be said to fit beside any number of prefixes.
            has_space = partial(self._has_space, [*(self.active or [row]), row])
            prefix = self._prefix_cache.choose(row, self._waiting, has_space)
        if prefix and prefix.uncached_count:
            return False

        request = row.request
        request.waiting.popleft()
        if request.waiting:
            self._set_deadline(request)
        else:
            del self._waiting[request]
        for victim in victims:
            self._recomputed_tokens += victim.cached_count
            victim.request.displaced.add(victim.completion)
            self._preempt(victim)
        self._prefix_cache.start(row, prefix)
        self._clients.charge(request.client, row.uncached_count)
        self.active.append(row)
        return True

    def _set_deadline(self, request: Request) -> None:
        request.deadline = self._computed_tokens + MAX_OVERTAKING * len(request.waiting[0].tokens)

    # The KV cache's space. A preempted row loses its cache, waits again, and gets the same completion.

    def _has_space(self, rows: Sequence[Row], prefix_tokens: int) -> bool:
        """Tells whether the rows fit with some of their completions, and with so many more tokens of prefixes."""
        longest = max(_reserved_length(row.completion) for row in rows)
        return self.cache_budget.fits(len(rows), longest, prefix_tokens)

    def _rows_to_preempt_for(self, row: Row) -> list[Row] | None:
        """Returns the rows, often none, that have to make way for this one. Returns None if it has to wait."""
        prefix_cache = self._prefix_cache
        if prefix_cache.extra_tokens and not self._has_space([*self.active, row], prefix_cache.extra_tokens):
            prefix_cache.drop_unclaimed()

        allowance = _MAX_RECOMPUTED_FRACTION * self._computed_tokens - self._recomputed_tokens
        # A request's first row may overdraw the allowance, and its others leave that to the next request's first.
        may_overdraw = allowance >= 0 and not any(other.request is row.request for other in self.active)
        staying = list(self.active)
        victims = []
        while not self._has_space([*staying, row], prefix_cache.extra_tokens):
            row_counts = _RowCounts(staying)
            candidates = [other for other in staying if _may_preempt(row, other, row_counts)]
            if not candidates:
                return None
            victim = row_counts.first_to_preempt(candidates)
            allowance -= victim.cached_count
            if allowance < 0 and not may_overdraw:
                return None
            staying.remove(victim)
            victims.append(victim)
        return victims

    def _preempt_to_fit(self) -> None:
        # Once a row passes LongRoPE's threshold, all its cached keys have the rotation of a short sequence.
        for row in list(self.active):
            if row.is_long != self._is_long(row.tokens):
                self._preempt(row)
        while len(self.active) > 1:
            longest = max(len(row.tokens) for row in self.active)
            if self.fits(len(self.active), longest):
                return
            if self._prefix_cache.extra_tokens:
                self._prefix_cache.clear()
            else:
                self._preempt(_RowCounts(self.active).first_to_preempt(self.active))

    def _preempt(self, row: Row) -> None:
        self.active.remove(row)
        row.request.waiting.appendleft(row.completion)
        self._waiting[row.request] = None

    def _is_long(self, tokens: list[int]) -> bool:
        threshold = self._spec.longrope_threshold
        return threshold is not None and len(tokens) > threshold


def _prefill_tokens_ahead(request: Request, in_prefill: list[CachedSequence]) -> int:
    """Returns the prompt tokens that are left to compute before the request's next completion has its turn."""
    far_longer = _LENGTH_RATIO_TO_OVERTAKE * len(request.waiting[0].tokens)
    count = 0
    for sequence in in_prefill:
        if sequence.request is request or sequence.uncached_count < far_longer:
            count += sequence.uncached_count - 1  # The last token is decoded, and is no prefill.
    return count


def _has_better_claim(request: Request, other: Request, row_counts: _RowCounts) -> bool:
    """Tells whether a waiting request might be given space that another has been refused."""
    return row_counts.lead(other, request) > 0 or _is_far_shorter(request.waiting[0], other.waiting[0])


def _may_preempt(row: Row, other: Row, row_counts: _RowCounts) -> bool:
    """Tells whether a waiting row may take an active one's place. If so, that one may not take it back."""
    if other.request is row.request or other.completion in other.request.displaced:
        return False
    lead = row_counts.lead(other.request, row.request)
    if lead > 1:
        return True
    return lead == 1 and _is_far_shorter(row.completion, other.completion)


def _is_far_shorter(completion: Completion, other: Completion) -> bool:
    """Many clients leave `max_tokens` at a large default, so a far shorter prompt is enough."""
    if _FAR_SHORTER_RATIO * completion.prompt_length <= other.prompt_length:
        return True
    has_like_prompt = completion.prompt_length <= _LENGTH_RATIO_TO_OVERTAKE * other.prompt_length
    return has_like_prompt and _FAR_SHORTER_RATIO * completion.sampling.max_tokens <= other.sampling.max_tokens


def _reserved_length(completion: Completion) -> int:
    """Returns the length that the KV cache should have space for, if this completion is to be active."""
    max_length = completion.prompt_length + completion.sampling.max_tokens
    return min(max_length, len(completion.tokens) + _RESERVED_TOKENS)
