"""The generator behind `generate`, scoring, GRPO's samples, the report and the server.

- Continuous batching: each forward pass decodes one token for every active row, and a waiting row takes the place of
  one that has finished.
- Chunked prefill: the same pass also computes a limited number of the new rows' prompt tokens.
- Prefix caching: the start that several prompts share is computed once, and each row gets a copy of its KV cache.
- Preemption: when the KV cache outgrows its memory, the newest row waits, and is prefilled again later.
- Speculative decoding: a row that is decoding alone verifies several drafted tokens in one pass.

None of these changes a row's completion.
"""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from macft.backends.decoding.kv_cache import DecodeBatch, KVCache, SlottedKVCache
from macft.backends.decoding.sampling import NOT_FINITE, prepare_sampling
from macft.data.batching.batches import Continuation, continuation_batch
from macft.data.batching.prefix_tree import TokenSequence
from macft.errors import MacftError
from macft.inference.generation.completions import Completion, TextCompletion
from macft.inference.generation.prompt_lookup import draft
from macft.models.spec import ModelSpec
from macft.notices import notice
from macft.planning.kv_cache import kv_cache_budget
from macft.runtime.engine import Engine

# Prompt tokens in one pass. More would stall the rows that are decoding, and fewer would hardly save memory.
_MAX_PREFILL_TOKENS = 512
_MIN_PREFILL_TOKENS = 16
_MIN_TOKENS_SAVED_BY_PREFIX = 32  # A smaller saving does not pay for the extra pass and the copies.
_PROMPTS_SEARCHED_FOR_PREFIX = 64  # About one batch.
_RESERVED_TOKENS = 256  # A row is admitted if the KV cache has space for this much of its completion.
_NO_LOSS_POSITIONS = np.empty(0, int)

_NewTokens = dict[Completion, list[int]]


@dataclass(eq=False, kw_only=True)
class _Sequence:
    """Tokens of which the first are in a KV cache: a row, or a prefix that rows share."""

    tokens: list[int]
    is_long: bool
    """Whether its keys are rotated as for a sequence past LongRoPE's threshold."""
    cache: KVCache = field(default_factory=KVCache)
    cached_count: int = 0

    @property
    def uncached_count(self) -> int:
        return len(self.tokens) - self.cached_count


@dataclass(eq=False, kw_only=True)
class _Row(_Sequence):
    """An active completion. `tokens` is the completion's own list, and so grows with it."""

    completion: Completion


class _Chunk(NamedTuple):
    """The next `size` uncached tokens of a sequence, which one pass computes."""

    sequence: _Sequence
    size: int


class Generator:
    """Generates completions in a batch. `add` them at any time, and call `step` for as long as any are left."""

    def __init__(self, engine: Engine, memory_share: float = 1.0) -> None:
        """`memory_share` is the fraction of the engine's spare memory that the KV cache may take."""
        self._engine = engine
        self._spec = engine.spec
        self.cache_budget = kv_cache_budget(engine.spec, engine.device, int(memory_share * engine.free_bytes))
        self._initial_max_rows = self.cache_budget.max_rows
        self._waiting: deque[Completion] = deque()
        self._active: list[_Row] = []
        """The rows that are in prefill or decoding, the oldest first."""
        self._slots = SlottedKVCache()
        self._slotted: list[_Row] = []
        """The active rows that decode from `_slots`, in the order of their slots."""
        self._prefix: _Sequence | None = None
        self._model_runner = engine.model_runner
        """The one that filled the caches."""
        self._last_admitted: Completion | None = None
        self._rows_at_failure = 0
        # A recurrent state cannot take rejected tokens back, and in a mixture each drafted token needs other experts.
        self._may_speculate = self._spec.is_dense_attention

    def __len__(self) -> int:
        """Returns the number of completions that are waiting or active."""
        return len(self._waiting) + len(self._active)

    def add(self, completion: Completion) -> None:
        check_prompt_length(self._spec, completion.prompt_length)
        self._waiting.append(completion)

    def step(self) -> list[Completion]:
        """Runs one forward pass. Returns the completions that gained tokens or finished."""
        new_tokens = self._engine.retry_on_oom(self._run_pass, shrink=self._halve_batch)
        if [NOT_FINITE] in new_tokens.values():
            self._preempt_all()  # Such values would spoil the next row in the slot, even behind a mask.
            if self._engine.upcast():
                self.cache_budget = kv_cache_budget(self._spec, self._engine.device, self.cache_budget.free_bytes)
                return []

        for completion, tokens in new_tokens.items():
            if tokens == [NOT_FINITE]:
                completion.finish_reason = "error"
            for token in tokens:
                if completion.finish_reason:
                    break
                completion.add(token, self._spec.max_position_embeddings)
        self._drop_finished()
        return list(new_tokens)

    def restore_batch_size(self) -> None:
        """Undoes the smaller batches that running out of memory forced."""
        self.cache_budget = replace(self.cache_budget, max_rows=self._initial_max_rows)

    # One forward pass.

    def _run_pass(self) -> _NewTokens:
        if self._model_runner is not self._engine.model_runner:  # It was loaded again, perhaps in another dtype.
            self._preempt_all()
        try:
            self._drop_finished()
            self._preempt_to_fit()
            self._admit_waiting()
            self._assign_slots()
            new_tokens = self._decode_and_prefill()
            self._engine.check_budget_and_interrupt()
        except BaseException:
            # Whatever stopped the pass, Ctrl-C included, some layers' caches may now be a token ahead of the others.
            self._rows_at_failure = len(self._active)
            self._preempt_all()
            raise
        return new_tokens

    def _decode_and_prefill(self) -> _NewTokens:
        unslotted_chunks = self._unslotted_chunks()
        if not self._slotted and not unslotted_chunks:
            return {}
        if self._may_speculate and len(self._slotted) == 1 and not unslotted_chunks:
            row = self._slotted[0]
            drafted = draft(row.tokens, self._max_draft_tokens(row))
            if drafted:
                return self._verify_draft(row, drafted)
        return self._next_tokens(unslotted_chunks)

    def _next_tokens(self, unslotted_chunks: list[_Chunk]) -> _NewTokens:
        """Computes one token of each slot and these chunks, and samples for every row that is then wholly cached."""
        chunks = [_Chunk(row, 1) for row in self._slotted] + unslotted_chunks
        continuations = []
        to_sample: dict[int, Completion] = {}  # By the number of the chunk.
        for number, (sequence, size) in enumerate(chunks):
            start = sequence.cached_count
            continuations.append(Continuation(sequence.tokens[start : start + size], start, sequence.is_long))
            if isinstance(sequence, _Row) and size == sequence.uncached_count:
                to_sample[number] = sequence.completion

        # A pass needs at least one output, even if it is all prefill.
        batch = continuation_batch(self._engine.embeddings, continuations, list(to_sample) or [0])
        self._slots.lengths = [row.cached_count for row in self._slotted]
        decoding = DecodeBatch([(sequence.cache, size) for sequence, size in unslotted_chunks], self._slots)
        samplings = [(completion.sampling, completion.noise_seed()) for completion in to_sample.values()]
        tokens = self._model_runner.next_tokens(batch, decoding, prepare_sampling(samplings, self._spec.vocab_size))

        for sequence, size in chunks:
            sequence.cached_count += size
        return {completion: [token] for completion, token in zip(to_sample.values(), tokens)}

    # Speculative decoding.

    def _max_draft_tokens(self, row: _Row) -> int:
        """A draft must stay within the row's slot and the context, and must not cross LongRoPE's threshold."""
        _, slot_capacity = self._slots.shape
        max_length = min(slot_capacity, self._spec.max_position_embeddings)
        if self._spec.longrope_threshold and not row.is_long:
            max_length = min(max_length, self._spec.longrope_threshold)
        return max_length - len(row.tokens)

    def _verify_draft(self, row: _Row, drafted: list[int]) -> _NewTokens:
        """Samples after the row's last token and after each drafted one, and accepts up to the first mismatch.

        Each position gets the noise that it would get in a pass of its own, so a draft never changes the completion.
        """
        completion = row.completion
        position_count = len(drafted) + 1
        continuation = Continuation([row.tokens[-1], *drafted], row.cached_count, row.is_long)
        batch = continuation_batch(self._engine.embeddings, [continuation], [0])
        batch = replace(batch, loss_positions=np.arange(position_count, dtype=np.int32))
        self._slots.lengths = [row.cached_count]
        decoding = DecodeBatch([], self._slots, len(drafted))
        samplings = [(completion.sampling, completion.noise_seed(ahead)) for ahead in range(position_count)]
        tokens = self._model_runner.next_tokens(batch, decoding, prepare_sampling(samplings, self._spec.vocab_size))
        if NOT_FINITE in tokens:  # The cause may be a drafted token that the model would never generate.
            self._may_speculate = False
            self._preempt_all()
            return {}

        matched = 0
        while matched < len(drafted) and drafted[matched] == tokens[matched]:
            matched += 1
        accepted = tokens[: matched + 1]
        row.cached_count += len(accepted)
        return {completion: accepted}

    # Chunked prefill.

    @property
    def _prefill_budget(self) -> int:
        """The number of prompt tokens that one pass may compute."""
        return min(_MAX_PREFILL_TOKENS, max(self._engine.runtime.micro_batch_tokens, _MIN_PREFILL_TOKENS))

    def _unslotted(self) -> list[_Sequence]:
        """Returns the sequences that have tokens to compute and no slot.

        They are in prefill, unless the model can use only its library's cache, in which case they decode there too.
        """
        slotted = set(self._slotted)
        sequences: list[_Sequence] = [row for row in self._active if row not in slotted]
        if self._prefix:
            sequences.append(self._prefix)
        return [sequence for sequence in sequences if sequence.uncached_count]

    def _unslotted_chunks(self) -> list[_Chunk]:
        """Spends the prefill budget on the unslotted sequences, the oldest first."""
        budget = self._prefill_budget
        can_chunk = self._spec.family.verified  # Some libraries' caches take a prompt only in one piece.
        chunks = []
        for sequence in self._unslotted():
            size = sequence.uncached_count
            if can_chunk and size > 1:
                size = min(size, budget)
            if size:
                chunks.append(_Chunk(sequence, size))
                budget = max(0, budget - size)
        return chunks

    # Continuous batching.

    def _drop_finished(self) -> None:
        self._waiting = deque(completion for completion in self._waiting if not completion.finish_reason)
        self._active = [row for row in self._active if not row.completion.finish_reason]
        if not self._active:
            self._free_slots()

    def _admit_waiting(self) -> None:
        """Activates waiting completions, for as long as the KV cache has space and the prefill budget is not spent."""
        longest = max((_reserved_length(row.completion) for row in self._active), default=0)
        # A sequence's last token is decoded, and does not count as prefill.
        prefill_tokens = sum(sequence.uncached_count - 1 for sequence in self._unslotted())
        while self._waiting and prefill_tokens < self._prefill_budget:
            completion = self._waiting[0]
            longest = max(longest, _reserved_length(completion))
            if not self.cache_budget.fits(len(self._active) + 1, longest):
                return
            row = _Row(tokens=completion.tokens, is_long=self._is_long(completion.tokens), completion=completion)
            prefix = self._choose_prefix(row)
            if prefix:
                if prefix.uncached_count:
                    return  # The row waits until its prefix has been computed.
                row.cache = copy.deepcopy(prefix.cache)
                row.cached_count = prefix.cached_count
            self._last_admitted = self._waiting.popleft()
            self._active.append(row)
            prefill_tokens += row.uncached_count - 1

    def _assign_slots(self) -> None:
        """Gives slots to the rows that have finished prefill. Rows in the last slots move down to close any gaps."""
        if not self._spec.family.runs_on_distinct_tokens:
            return
        active = set(self._active)
        old_slots = {row: slot for slot, row in enumerate(self._slotted)}
        staying = [row for row in self._slotted if row in active]
        unslotted = [row for row in self._active if row not in old_slots]
        joining = [row for row in unslotted if row.cached_count and row.uncached_count == 1]
        row_count = len(staying) + len(joining)
        if not row_count:
            self._free_slots()
            return

        in_place = {old_slots[row]: row for row in staying if old_slots[row] < row_count}
        moving_down = [row for row in staying if old_slots[row] >= row_count]
        to_place = iter(moving_down + joining)
        self._slotted = [in_place.get(slot) or next(to_place) for slot in range(row_count)]

        shape = self._slots.shape
        slot_count, capacity = shape
        longest = max(len(row.tokens) for row in self._slotted)
        if row_count > slot_count or longest > capacity or not self.cache_budget.fits(slot_count, capacity):
            shape = self.cache_budget.shape(len(self._active), longest)
        sources = [old_slots.get(row, row.cache) for row in self._slotted]
        self._model_runner.reorder_cache(self._slots, sources, shape)
        for row in joining:
            row.cache = self._slots  # This frees the cache of its prefill.

    def _free_slots(self) -> None:
        self._slots = SlottedKVCache()
        self._slotted = []

    # Prefix caching.

    def _choose_prefix(self, row: _Row) -> _Sequence | None:
        """Returns the shared prefix that the first waiting row should start from, which may have yet to be computed.

        It is the start of the row's prompt that saves the most tokens, over this row and the ones that wait behind it.
        """
        if not self._spec.family.verified or self.cache_budget.max_rows == 1:
            return None
        shareable = row.completion.prompt[:-1]  # The row needs the last token's logits, so it computes that itself.
        prefix = self._prefix
        if prefix and (prefix.is_long != row.is_long or prefix.tokens != shareable[: len(prefix.tokens)].tolist()):
            prefix = None

        followers = list(islice(self._waiting, 1, _PROMPTS_SEARCHED_FOR_PREFIX))
        if not followers and self._last_admitted:
            followers = [self._last_admitted]  # Requests that come one by one have only the one before to go by.
        if not followers:
            return prefix
        start = TokenSequence(shareable, _NO_LOSS_POSITIONS)
        shared_lengths = [start.shared_with(TokenSequence(other.prompt, _NO_LOSS_POSITIONS)) for other in followers]
        # Entry i is the prefix that the first i + 1 followers all share.
        candidate_lengths = np.minimum.accumulate(shared_lengths)
        current_length = len(prefix.tokens) if prefix else 0
        saved_tokens = (candidate_lengths - current_length) * np.arange(1, len(followers) + 1)
        if saved_tokens.max() < _MIN_TOKENS_SAVED_BY_PREFIX:
            return prefix

        self._prefix = prefix or _Sequence(tokens=[], is_long=row.is_long)
        self._prefix.tokens = row.tokens[: candidate_lengths[saved_tokens.argmax()]]
        return self._prefix

    # Preemption. A preempted row loses its cache, waits at the front of the queue, and gets the same completion.

    def _preempt_to_fit(self) -> None:
        # Once a row passes LongRoPE's threshold, all its cached keys have the rotation of a short sequence.
        for row in list(self._active):
            if row.is_long != self._is_long(row.tokens):
                self._preempt(row)
        while True:
            longest = max((len(row.tokens) for row in self._active), default=0)
            if self.cache_budget.fits(len(self._active), longest):
                return
            self._preempt(self._active[-1])

    def _preempt(self, row: _Row) -> None:
        self._active.remove(row)
        self._waiting.appendleft(row.completion)

    def _preempt_all(self) -> None:
        for row in self._active[::-1]:
            self._preempt(row)
        self._free_slots()
        self._prefix = None
        self._model_runner = self._engine.model_runner

    def _halve_batch(self) -> bool:
        """Halves the number of rows after running out of memory. Returns False if there was only one."""
        if self._rows_at_failure <= 1:
            return False
        self.cache_budget = replace(self.cache_budget, max_rows=self._rows_at_failure // 2)
        return True

    def _is_long(self, tokens: list[int]) -> bool:
        threshold = self._spec.longrope_threshold
        return threshold is not None and len(tokens) > threshold


def _reserved_length(completion: Completion) -> int:
    """Returns the length that the KV cache should have space for, if this completion is to be active."""
    max_length = completion.prompt_length + completion.sampling.max_tokens
    return min(max_length, len(completion.tokens) + _RESERVED_TOKENS)


def stream_text(engine: Engine, completion: TextCompletion) -> Iterator[str]:
    """Generates one completion, and yields each new piece of its text."""
    generator = Generator(engine)
    generator.add(completion)
    sent_length = 0
    while generator:
        generator.step()
        piece = completion.text[sent_length:]
        if piece:
            sent_length += len(piece)
            yield piece
    check_finite(engine, completion)
    if completion.finish_reason == "length" and len(completion.tokens) >= engine.spec.max_position_embeddings:
        notice("The answer has reached the model's context length, and stops here.")


def generate_in_order(engine: Engine, completions: Iterable[TextCompletion]) -> Iterator[TextCompletion]:
    """Generates the completions in batches, and yields each once it and all before it have finished."""
    generator = Generator(engine)
    not_started = iter(completions)
    started: deque[TextCompletion] = deque()
    while True:
        # One batch waits behind the active one, so that free slots are refilled and shared prefixes are seen.
        vacancies = max(0, 2 * generator.cache_budget.max_rows - len(generator))
        for completion in islice(not_started, vacancies):
            generator.add(completion)
            started.append(completion)
        if not started:
            return
        generator.step()
        while started and started[0].finish_reason:
            finished = started.popleft()
            check_finite(engine, finished)
            yield finished


def check_prompt_length(spec: ModelSpec, length: int) -> None:
    """Raises if a prompt of this many tokens leaves no space in the context for a completion."""
    if length >= spec.max_position_embeddings:
        raise MacftError(
            f"The prompt has {length:,} tokens, and the model's context is {spec.max_position_embeddings:,}."
        )


def check_finite(engine: Engine, completion: Completion) -> None:
    """Raises if the completion ended because its logits were not finite."""
    if completion.finish_reason == "error":
        raise not_finite_error(engine)


def not_finite_error(engine: Engine) -> MacftError:
    return MacftError(f"The model's output is not finite in {engine.device.dtype}. Try machine.dtype=float32.")
