"""The generator behind `generate`, scoring, GRPO's samples, the report and the server.

- Continuous batching: each forward pass decodes one token for every active row, and a waiting row takes the place of
  one that has finished.
- Chunked prefill: the same pass also computes a limited number of the new rows' prompt tokens.
- Prefix caching: the start that several prompts share is computed once, and each row gets a copy of its KV cache.
- Multi-LoRA batching: the rows of one pass may have different adapters.
- Preemption: when the KV cache outgrows its memory, a row waits, and is prefilled again later.
- Speculative decoding: a row that is decoding alone verifies several drafted tokens in one pass.

None of these changes a row's completion. `scheduler.py` chooses the rows and the chunks, and this file runs the passes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from operator import attrgetter

import numpy as np

from macft.adapters.adapter import Adapter
from macft.backends.decoding.kv_cache import DecodeBatch, SlottedKVCache
from macft.backends.decoding.log_probs import TokenLogProbs
from macft.backends.decoding.logit_edits import LogitEdits
from macft.backends.decoding.sampling import NOT_FINITE, prepare_sampling
from macft.data.batching.batches import MicroBatch
from macft.data.batching.continuations import Continuation, continuation_batch
from macft.errors import MacftError
from macft.inference.generation.completions import Completion, TextCompletion
from macft.inference.generation.prompt_lookup import draft
from macft.inference.generation.scheduler import Scheduler
from macft.inference.generation.sequences import CachedSequence, Chunk, Request, Row
from macft.models.spec import ModelSpec
from macft.notices import notice
from macft.planning.kv_cache import KvCacheBudget, kv_cache_budget
from macft.runtime.engine import Engine

# Prompt tokens in one pass. More would stall the rows that are decoding, and fewer would hardly save memory.
_MAX_PREFILL_TOKENS = 512
_MIN_PREFILL_TOKENS = 16

_NewTokens = dict[Completion, list[int]]


class Generator:
    """Generates completions in a batch. `add` them at any time, and call `step` for as long as any are left."""

    def __init__(self, engine: Engine, cache_budget: KvCacheBudget | None = None) -> None:
        """Without a `cache_budget`, the KV cache is sized for all of the engine's spare memory."""
        self._engine = engine
        self._spec = engine.spec
        cache_budget = cache_budget or kv_cache_budget(engine.spec, engine.device, engine.free_bytes)
        self._scheduler = Scheduler(engine.spec, cache_budget)
        self._initial_max_rows = cache_budget.max_rows
        self._default_request = Request()
        self._slots = SlottedKVCache()
        self._slotted: list[Row] = []
        """The active rows that decode from `_slots`, in the order of their slots."""
        self._model_runner = engine.model_runner
        """The one that filled the caches."""
        self.failed_completions: list[Completion] = []
        """Those that were active in the last pass, if it raised an error."""
        # A recurrent state cannot take rejected tokens back, and in a mixture each drafted token needs other experts.
        self._may_speculate = self._spec.is_dense_attention

    def __len__(self) -> int:
        """Returns the number of completions that are waiting or active."""
        return len(self._scheduler)

    @property
    def cache_budget(self) -> KvCacheBudget:
        return self._scheduler.cache_budget

    @cache_budget.setter
    def cache_budget(self, cache_budget: KvCacheBudget) -> None:
        self._scheduler.cache_budget = cache_budget

    def add(self, completion: Completion, request: Request | None = None) -> None:
        """Queues a completion. Those without a `request` count as one request, and start in their order.

        Either every request names an adapter or none does. Where they name several, `can_mix` must hold for each.
        """
        check_prompt_length(self._spec, completion.prompt_length)
        self._scheduler.add(completion, request or self._default_request)

    def step(self) -> list[Completion]:
        """Runs one forward pass. Returns the completions that gained tokens or finished."""
        new_tokens = self._engine.retry_on_oom(self._run_pass, shrink=self._halve_batch)
        if [NOT_FINITE] in new_tokens.values():
            self._preempt_all()  # Such values would spoil the next row in the slot, even behind a mask.
            if self._engine.upcast():
                resized = kv_cache_budget(self._spec, self._engine.device, self.cache_budget.free_bytes)
                self.cache_budget = replace(resized, max_rows=self._initial_max_rows)
                return []

        for completion, tokens in new_tokens.items():
            if tokens == [NOT_FINITE]:
                completion.finish_reason = "error"
            for token in tokens:
                if completion.finish_reason:
                    break
                completion.add(token, self._spec.max_position_embeddings)
        self._scheduler.drop_finished()
        if not self._scheduler.active:
            self._free_slots()
        return list(new_tokens)

    def restore_batch_size(self) -> None:
        """Undoes the smaller batches that running out of memory forced."""
        self.cache_budget = replace(self.cache_budget, max_rows=self._initial_max_rows)

    # One forward pass.

    def _run_pass(self) -> _NewTokens:
        self.failed_completions = []
        if self._model_runner is not self._engine.model_runner:  # It was loaded again, perhaps in another dtype.
            self._preempt_all()
        try:
            self._scheduler.schedule(self._prefill_budget)
            self._assign_slots()
            new_tokens = self._decode_and_prefill()
            self._engine.check_budget_and_interrupt()
        except BaseException:
            # Whatever stopped the pass, Ctrl-C included, some layers' caches may now be a token ahead of the others.
            self.failed_completions = [row.completion for row in self._scheduler.active]
            self._preempt_all()
            raise
        return new_tokens

    def _decode_and_prefill(self) -> _NewTokens:
        unslotted_chunks = self._unslotted_chunks()
        if not self._slotted and not unslotted_chunks:
            return {}
        if self._may_speculate and len(self._slotted) == 1 and not unslotted_chunks:
            row = self._slotted[0]
            drafted = draft(row.tokens, self._max_draft_tokens(row)) if row.completion.can_be_drafted else []
            if row.images:  # The model hardly ever writes a placeholder, whose id may lie outside its vocabulary.
                drafted = list(takewhile(self._is_text, drafted))
            if drafted:
                return self._verify_draft(row, drafted)
        return self._next_tokens(unslotted_chunks)

    def _next_tokens(self, unslotted_chunks: list[Chunk]) -> _NewTokens:
        """Computes one token of each slot and these chunks, and samples for every row that is then wholly cached."""
        chunks = [Chunk(row, 1) for row in self._slotted] + unslotted_chunks
        continuations = []
        to_sample: dict[int, Completion] = {}  # By the number of the chunk.
        for number, (sequence, size) in enumerate(chunks):
            start = sequence.cached_count
            tokens = sequence.tokens[start : start + size]
            continuations.append(Continuation(tokens, start, sequence.is_long, sequence.images))
            if isinstance(sequence, Row) and size == sequence.uncached_count:
                to_sample[number] = sequence.completion

        # An adapter may change the images' features too, so it is in use before they are read.
        adapters = self._use_adapters([chunk.sequence for chunk in chunks])
        output_rows = list(to_sample) or [0]  # A pass needs at least one output, even if it is all prefill.
        batch = continuation_batch(self._engine.embeddings, continuations, output_rows, self._engine.image_features)
        self._slots.lengths = [row.cached_count for row in self._slotted]
        unslotted = [(sequence.cache, size) for sequence, size in unslotted_chunks]
        decoding = DecodeBatch(unslotted, self._slots, adapters=adapters)
        tokens = self._sample(batch, decoding, list(to_sample.values()))

        self._scheduler.record(chunks)
        return {completion: [token] for completion, token in zip(to_sample.values(), tokens)}

    def _sample(self, batch: MicroBatch, decoding: DecodeBatch, completions: list[Completion]) -> list[int]:
        """Runs the pass, whose outputs are those of these completions, and returns a token for each."""
        vocab_size = self._spec.vocab_size
        edits = LogitEdits.of([completion.row_state for completion in completions], vocab_size)
        samplings = [(completion.sampling, completion.noise_seed()) for completion in completions]
        sampling_inputs = prepare_sampling(samplings, vocab_size, edits)
        rows = [row for row, completion in enumerate(completions) if completion.sampling.top_log_probs is not None]
        if not rows:
            return self._model_runner.next_tokens(batch, decoding, sampling_inputs)

        tokens, logits_by_row = self._model_runner.next_tokens_with_logits(batch, decoding, sampling_inputs, rows)
        for row, logits in zip(rows, logits_by_row):
            completion = completions[row]
            if tokens[row] != NOT_FINITE:
                log_probs = TokenLogProbs.from_logits(logits, tokens[row], completion.sampling.top_log_probs or 0)
                # A pass that is repeated, after running out of memory for example, replaces its entry.
                position = len(completion.tokens) - completion.prompt_length
                completion.log_probs[position:] = [log_probs]
        return tokens

    def _use_adapters(self, sequences: list[CachedSequence]) -> list[Adapter]:
        """Switches the engine to the first sequence's adapter. Returns each one's adapter if they differ."""
        adapters = [sequence.request.adapter for sequence in sequences if sequence.request.adapter]
        if adapters:
            self._engine.use_adapter(adapters[0])
        if all(adapter is adapters[0] for adapter in adapters):
            return []
        return adapters

    # Speculative decoding.

    def _is_text(self, token: int) -> bool:
        return not self._spec.vision or token != self._spec.vision.image_token_id

    def _max_draft_tokens(self, row: Row) -> int:
        """A draft must stay within the row's slot and the context, and must not cross LongRoPE's threshold."""
        _, slot_capacity = self._slots.shape
        max_length = min(slot_capacity, self._spec.max_position_embeddings)
        if self._spec.longrope_threshold and not row.is_long:
            max_length = min(max_length, self._spec.longrope_threshold)
        return max_length - len(row.tokens)

    def _verify_draft(self, row: Row, drafted: list[int]) -> _NewTokens:
        """Samples after the row's last token and after each drafted one, and accepts up to the first mismatch.

        Each position gets the noise that it would get in a pass of its own, so a draft never changes the completion.
        """
        completion = row.completion
        position_count = len(drafted) + 1
        continuation = Continuation([row.tokens[-1], *drafted], row.cached_count, row.is_long, row.images)
        batch = continuation_batch(self._engine.embeddings, [continuation], [0])
        batch = replace(batch, loss_positions=np.arange(position_count, dtype=np.int32))
        self._slots.lengths = [row.cached_count]
        decoding = DecodeBatch([], self._slots, len(drafted), self._use_adapters([row]))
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
        self._scheduler.record([Chunk(row, len(accepted))])
        return {completion: accepted}

    # Continuous batching.

    @property
    def _prefill_budget(self) -> int:
        """The number of prompt tokens that one pass may compute."""
        return min(_MAX_PREFILL_TOKENS, max(self._engine.runtime.micro_batch_tokens, _MIN_PREFILL_TOKENS))

    def _unslotted_chunks(self) -> list[Chunk]:
        """Returns this pass's tokens of the sequences that have no slot.

        They are in prefill, unless the model can use only its library's cache, in which case they decode there too.
        """
        slotted = set(self._slotted)
        unslotted = [row for row in self._scheduler.active if row not in slotted]
        return self._scheduler.prefill_chunks(unslotted, self._prefill_budget)

    def _assign_slots(self) -> None:
        """Gives slots to the rows that have finished prefill. Rows in the last slots move down to close any gaps."""
        if not self._spec.family.runs_on_distinct_tokens:
            return
        active = set(self._scheduler.active)
        old_slots = {row: slot for slot, row in enumerate(self._slotted)}
        staying = [row for row in self._slotted if row in active]
        unslotted = [row for row in self._scheduler.active if row not in old_slots]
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
        if row_count > slot_count or longest > capacity or not self._scheduler.fits(slot_count, capacity):
            shape = self.cache_budget.shape(len(self._scheduler.active), longest)
        sources = [old_slots.get(row, row.cache) for row in self._slotted]
        self._model_runner.reorder_cache(self._slots, sources, shape)
        for row in joining:
            row.cache = self._slots  # This frees the cache of its prefill.

    def _free_slots(self) -> None:
        self._slots = SlottedKVCache()
        self._slotted = []

    # Recovery. A preempted row is prefilled again, and gets the same completion.

    def _preempt_all(self) -> None:
        self._scheduler.preempt_all()
        self._free_slots()
        self._model_runner = self._engine.model_runner

    def _halve_batch(self) -> bool:
        """Halves the number of rows after running out of memory. Returns False if there was only one."""
        row_count = len(self.failed_completions)
        if row_count <= 1:
            return False
        self.cache_budget = replace(self.cache_budget, max_rows=row_count // 2)
        return True


def stream_text(
    engine: Engine, completion: TextCompletion, text_of: Callable[[TextCompletion], str] = attrgetter("text")
) -> Iterator[str]:
    """Generates one completion, and yields each new piece of its text. `text_of` may show only a part of that."""
    generator = Generator(engine)
    generator.add(completion)
    sent_length = 0
    while generator:
        generator.step()
        piece = text_of(completion)[sent_length:]
        if piece:
            sent_length += len(piece)
            yield piece
    raise_if_failed(engine, completion)
    if completion.finish_reason == "length" and completion.sampling.schema is not None:
        token_count = len(completion.generated)
        raise MacftError(f"The JSON was not finished within {token_count:,} tokens. Allow more, or bound its strings.")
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
            raise_if_failed(engine, finished)
            yield finished


def check_prompt_length(spec: ModelSpec, length: int) -> None:
    """Raises if a prompt of this many tokens leaves no space in the context for a completion."""
    if length >= spec.max_position_embeddings:
        raise MacftError(
            f"The prompt has {length:,} tokens, and the model's context is {spec.max_position_embeddings:,}."
        )


def check_no_placeholders(spec: ModelSpec, prompt: Sequence[int]) -> None:
    """Raises if a prompt that comes with no images has the run of placeholder tokens that stands for one."""
    if not spec.vision:
        return
    is_placeholder = np.equal(prompt, spec.vision.image_token_id)
    if (is_placeholder[1:] & is_placeholder[:-1]).any():
        raise MacftError("The prompt has the placeholder tokens of an image, but no image came with it.")


def raise_if_failed(engine: Engine, completion: Completion) -> None:
    """Raises if the completion ended because its logits were not finite, or because its grammar failed."""
    if completion.grammar_failure:
        raise MacftError(completion.grammar_failure)
    if completion.finish_reason == "error":
        raise not_finite_error(engine)


def not_finite_error(engine: Engine) -> MacftError:
    return MacftError(f"The model's output is not finite in {engine.device.dtype}. Try machine.dtype=float32.")
