"""The one generator. In each pass, the rows that are answering gain a token, and waiting ones replace the finished."""

import copy
import secrets
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from macft.backends.decoding.caches import Cache, Decoding, Slots
from macft.backends.decoding.sampling import NOT_FINITE, Sampling, draw
from macft.data.batching.batches import Continuation, continuing
from macft.data.batching.packing import TokenSequence
from macft.errors import MacftError
from macft.inference.prompt_lookup import draft
from macft.models.architecture import Architecture
from macft.planning.cache_room import cache_room
from macft.runtime.engine import Engine

_PROMPT_TOKENS_AT_ONCE, _LEAST_AT_ONCE = 512, 16
_LEAST_SAVED_TOKENS, _PROMPTS_COMPARED = 32, 64
_TOKENS_FORESEEN = 256  # A row is let in if there is room for so much of its answer.
_NO_PICKS = np.empty(0, int)


class Completion:
    """One row's tokens. It is under way until it has a `finish_reason`, which anyone may give it."""

    def __init__(self, prompt: Sequence[int], stops: Collection[int], sampling: Sampling) -> None:
        self.tokens, self.prompt_length, self.sampling = list(prompt), len(prompt), sampling
        self.prompt, self._stops = np.array(prompt, np.int32), stops
        self.stop_token: int | None = None
        self.finish_reason: str | None = None
        """`stop`, `length`, or `error` if the logits were not finite."""
        # With the prompt in the seed, the rows of a file do not all get the same noise.
        self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed, zlib.crc32(self.prompt.data)

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def noise_key(self, ahead: int = 0) -> list[int]:
        return [*self._seed, len(self.tokens) + ahead]

    def add(self, token: int, context: int) -> None:
        if token in self._stops:
            self.stop_token, self.finish_reason = token, "stop"
            return
        self.tokens.append(token)
        if len(self.tokens) >= min(context, self.prompt_length + self.sampling.max_tokens):
            self.finish_reason = "length"


@dataclass(eq=False)
class _Cached:
    """The first tokens of a row, or of a prompt that rows share."""

    tokens: list[int]
    is_long: bool
    row: Completion | None = None
    cache: Cache = field(default_factory=Cache)
    length: int = 0

    @property
    def left(self) -> int:
        return len(self.tokens) - self.length


def check_prompt(architecture: Architecture, length: int) -> None:
    if length >= architecture.context:
        raise MacftError(f"The prompt has {length:,} tokens, and the model's context is {architecture.context:,}.")


class Generator:
    def __init__(self, engine: Engine, share: float = 1.0) -> None:
        """`share` is its part of the engine's spare memory."""
        self._engine, self._architecture = engine, engine.architecture
        self.room = cache_room(engine.architecture, engine.device, int(share * engine.spare_bytes))
        self._waiting: deque[Completion] = deque()
        self._active: list[_Cached] = []
        """The oldest first."""
        self._slotted: list[_Cached] = []
        self._slots, self._backend = Slots(), engine.backend
        self._prefix: _Cached | None = None
        self._last_admitted: Completion | None = None
        self._rows_at_failure = 0
        # A state cannot take tokens back, and in a mixture each token needs other experts.
        self._may_draft = self._architecture.is_dense_attention

    def __len__(self) -> int:
        return len(self._waiting) + len(self._active)

    def add(self, row: Completion) -> None:
        check_prompt(self._architecture, row.prompt_length)
        self._waiting.append(row)

    def step(self) -> list[Completion]:
        """One pass. Returns the rows that gained tokens, or ended."""
        chosen = self._engine.guarded(self._pass, self._halve)
        if [NOT_FINITE] in chosen.values():
            self._start_over()  # Such values would spoil the next row in the slot, even behind a mask.
            if self._engine.upcast():
                self.room = cache_room(self._architecture, self._engine.device, self.room.spare_bytes)
                return []
        for row, tokens in chosen.items():
            row.finish_reason = "error" if tokens == [NOT_FINITE] else row.finish_reason
            while tokens and not row.finish_reason:
                row.add(tokens.pop(0), self._architecture.context)
        self._drop_finished()
        return list(chosen)

    def _pass(self) -> dict[Completion, list[int]]:
        engine = self._engine
        if self._backend is not engine.backend:  # It was loaded again, perhaps in another float type.
            self._start_over()
        try:
            self._drop_finished()
            self._make_room()
            self._admit()
            self._fill_slots()
            pieces = [(own, 1) for own in self._slotted] + self._pieces_apart()
            drafted = self._draft() if len(pieces) == len(self._slotted) == 1 else []
            chosen = self._confirmed(drafted) if drafted else self._next_tokens(pieces) if pieces else {}
            engine.watch()
        except BaseException:  # Some layers' caches may be a step ahead.
            self._rows_at_failure = len(self._active)
            self._start_over()
            raise
        return chosen

    def _next_tokens(self, pieces: list[tuple[_Cached, int]]) -> dict[Completion, list[int]]:
        self._slots.lengths = [own.length for own in self._slotted]
        decoding = Decoding([(own.cache, count) for own, count in pieces[len(self._slotted) :]], self._slots)
        ready = {number: own.row for number, (own, count) in enumerate(pieces) if own.row and count == own.left}
        parts = [Continuation(own.tokens[own.length : own.length + n], own.length, own.is_long) for own, n in pieces]
        batch = continuing(self._engine.embeddings, parts, list(ready) or [0])
        draws = draw([(row.sampling, row.noise_key()) for row in ready.values()], self._architecture.vocab_size)
        tokens = self._backend.next_tokens(batch, decoding, draws)
        for own, count in pieces:
            own.length += count
        return {row: [token] for row, token in zip(ready.values(), tokens)}

    def _draft(self) -> list[int]:
        """For a row that answers alone."""
        own, architecture = self._slotted[0], self._architecture
        limits = self._slots.shape[1], architecture.context, not own.is_long and architecture.long_after
        return draft(own.tokens, min(filter(None, limits)) - len(own.tokens)) if self._may_draft else []

    def _confirmed(self, drafted: list[int]) -> dict[Completion, list[int]]:
        """Each position draws as it would in a pass of its own, so a draft never changes the answer."""
        own, count = self._slotted[0], len(drafted) + 1
        row = own.row
        assert row
        self._slots.lengths = [own.length]
        batch = continuing(
            self._engine.embeddings, [Continuation([own.tokens[-1], *drafted], own.length, own.is_long)], [0]
        )
        draws = draw([(row.sampling, row.noise_key(ahead)) for ahead in range(count)], self._architecture.vocab_size)
        batch, decoding = (
            replace(batch, loss_positions=np.arange(count, dtype=np.int32)),
            Decoding([], self._slots, len(drafted)),
        )
        tokens = self._backend.next_tokens(batch, decoding, draws)
        if NOT_FINITE in tokens:  # The cause may be a token that the model would never write.
            self._may_draft = False
            self._start_over()
            return {}
        count = next((place + 1 for place, token in enumerate(drafted) if token != tokens[place]), count)
        own.length += count
        return {row: tokens[:count]}

    def _pieces_apart(self) -> list[tuple[_Cached, int]]:
        """Those that are in no slot, each with how many of its tokens this pass reads."""
        allowed, pieces = self._prompt_tokens_at_once, []
        for own in self._apart():
            # Some libraries' caches take a prompt only in one piece.
            is_whole = own.left == 1 or not self._architecture.family.verified
            if count := own.left if is_whole else min(own.left, allowed):
                pieces.append((own, count))
                allowed = max(0, allowed - count)
        return pieces

    def _apart(self) -> list[_Cached]:
        slotted = set(self._slotted)
        return [own for own in (*self._active, self._prefix) if own and own.left and own not in slotted]

    @property
    def _prompt_tokens_at_once(self) -> int:
        return min(_PROMPT_TOKENS_AT_ONCE, max(self._engine.runtime.micro_batch_tokens, _LEAST_AT_ONCE))

    def _drop_finished(self) -> None:
        self._waiting = deque(row for row in self._waiting if not row.finish_reason)
        self._active = [own for own in self._active if own.row and not own.row.finish_reason]
        if not self._active:
            self._slotted, self._slots = [], Slots()

    def _make_room(self) -> None:
        """A row that is sent back to wait is read again later, and gets the same answer."""
        # Past longrope's threshold, every cached key was rotated for a short sequence.
        for own in [own for own in self._active if own.is_long != self._is_long(own.tokens)]:
            self._send_back(own)
        while not self.room.fits(len(self._active), max((len(own.tokens) for own in self._active), default=0)):
            self._send_back(self._active[-1])

    def _admit(self) -> None:
        def foreseen(row: Completion | None) -> int:
            assert row
            return min(row.prompt_length + row.sampling.max_tokens, len(row.tokens) + _TOKENS_FORESEEN)

        longest = max((foreseen(own.row) for own in self._active), default=0)
        unread = sum(own.left - 1 for own in self._apart())
        while self._waiting and unread < self._prompt_tokens_at_once:
            row = self._waiting[0]
            if not self.room.fits(len(self._active) + 1, longest := max(longest, foreseen(row))):
                return
            own = _Cached(row.tokens, self._is_long(row.tokens), row)
            if prefix := self._prefix_for(own):
                if prefix.left:
                    return
                own.cache, own.length = copy.deepcopy(prefix.cache), prefix.length
            self._last_admitted = self._waiting.popleft()
            self._active.append(own)
            unread += own.left - 1

    def _prefix_for(self, own: _Cached) -> _Cached | None:
        """The start of this prompt that saves the most, if it is computed once for this row and the next."""
        if not self._architecture.family.verified or self.room.most_rows == 1:
            return None
        head, kept = TokenSequence(self._waiting[0].prompt[:-1], _NO_PICKS), self._prefix
        if kept and not (kept.is_long == own.is_long and kept.tokens == head.tokens[: len(kept.tokens)].tolist()):
            kept = None
        # Requests that come one by one have only the one before to go by.
        others = list(islice(self._waiting, 1, _PROMPTS_COMPARED)) or list(filter(None, [self._last_admitted]))
        shared = np.minimum.accumulate([head.shared_with(TokenSequence(row.prompt, _NO_PICKS)) for row in others] + [0])
        saved = (shared - (len(kept.tokens) if kept else 0)) * np.arange(1, len(shared) + 1)
        if saved.max() < _LEAST_SAVED_TOKENS:
            return kept
        self._prefix = kept or _Cached([], own.is_long)
        self._prefix.tokens = own.tokens[: shared[saved.argmax()]]
        return self._prefix

    def _fill_slots(self) -> None:
        """Rows whose prompts are read take the slots of those that left. The last rows close any gaps."""
        if not self._architecture.family.flat:
            return
        active, before = set(self._active), {own: slot for slot, own in enumerate(self._slotted)}
        rows = [own for own in self._slotted if own in active]
        rows += [own for own in self._apart() if own.row and own.length and own.left == 1]
        if not rows:
            self._slotted, self._slots = [], Slots()
            return
        moving = iter(own for own in rows if before.get(own, len(rows)) >= len(rows))
        kept = [own if own in active else None for own in self._slotted] + [None] * len(rows)
        self._slotted = [own or next(moving) for own in kept[: len(rows)]]
        shape, longest = self._slots.shape, max(len(own.tokens) for own in rows)
        if len(rows) > shape[0] or longest > shape[1] or not self.room.fits(*shape):
            shape = self.room.shape(len(self._active), longest)
        self._backend.refill(self._slots, [before.get(own, own.cache) for own in self._slotted], shape)
        for own in rows:
            own.cache = self._slots

    def _is_long(self, tokens: list[int]) -> bool:
        return self._architecture.long_after is not None and len(tokens) > self._architecture.long_after

    def _send_back(self, own: _Cached) -> None:
        assert own.row
        self._active.remove(own)
        self._waiting.appendleft(own.row)

    def _start_over(self) -> None:
        for own in self._active[::-1]:
            self._send_back(own)
        self._slotted, self._slots, self._prefix, self._backend = [], Slots(), None, self._engine.backend

    def _halve(self) -> bool:
        """After running out of memory. False if there is only one row to blame."""
        if self._rows_at_failure <= 1:
            return False
        self.room = replace(self.room, most_rows=self._rows_at_failure // 2)
        return True


def not_finite(engine: Engine) -> MacftError:
    return MacftError(f"The model's output is not finite in {engine.device.dtype}. Try machine.dtype=float32.")
