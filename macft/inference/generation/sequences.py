"""What the generator schedules: requests, and the sequences that have a KV cache."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from macft.adapters.adapter import Adapter
from macft.backends.decoding.kv_cache import KVCache
from macft.data.batching.image_inputs import SequenceImages
from macft.inference.generation.completions import Completion


@dataclass(eq=False)
class Request:
    """Completions that were asked for together. They start in their order, and count as one in sharing the model."""

    client: Hashable = None
    """The model is shared among clients first, and then among each one's requests."""
    adapter: Adapter | None = None
    """None stands for whichever adapter the engine has in use."""

    # The rest is the scheduler's.
    waiting: deque[Completion] = field(default_factory=deque, init=False)
    deadline: int = field(default=0, init=False)
    """The number of tokens that the model may have computed by the time that the next completion starts."""
    has_output: bool = field(default=False, init=False)
    displaced: set[Completion] = field(default_factory=set, init=False)
    """Those that have been preempted for another request. Each is so at most once, and therefore finishes."""


@dataclass(eq=False, kw_only=True)
class CachedSequence:
    """Tokens of which the first are in a KV cache: a row, or a prefix that rows share."""

    request: Request
    tokens: list[int]
    is_long: bool
    """Whether its keys are rotated as for a sequence past LongRoPE's threshold."""
    images: SequenceImages | None = None
    """Those of the prompt. A prefix has those of the prompt that it was cut from."""
    cache: KVCache = field(default_factory=KVCache)
    cached_count: int = 0

    @property
    def uncached_count(self) -> int:
        return len(self.tokens) - self.cached_count


@dataclass(eq=False, kw_only=True)
class Row(CachedSequence):
    """An active completion. `tokens` is the completion's own list, and so grows with it."""

    completion: Completion


class Chunk(NamedTuple):
    """The next `size` uncached tokens of a sequence, which one pass computes."""

    sequence: CachedSequence
    size: int
