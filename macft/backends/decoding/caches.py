"""What generation keeps of the tokens so far. The host decides where each row lies, and a backend fills the arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

Array = Any


class ArrayOps(NamedTuple):
    zeros: Callable[[tuple[int, ...], Array], Array]
    """Of this shape, in that array's type."""
    concatenate: Callable[[list[Array]], Array]
    evaluate: Callable[[Any], None]


@dataclass(eq=False)
class Cache:
    """Of one row, unless it is `Slots`."""

    keys_and_values: dict[int, list[Array]] = field(default_factory=dict)
    """By layer, each [rows, heads, tokens, head size]."""
    states: dict[int, list[Array]] = field(default_factory=dict)
    """By layer, of its convolution and recurrence, each [rows, ...]."""
    library: Any = None
    """In their place, the library's own cache, where macft's attention does not serve."""


@dataclass(eq=False)
class Slots(Cache):
    """Of the rows that gain one token in each pass. They fill the first slots, so attention reads them with no copy."""

    lengths: list[int] = field(default_factory=list)
    shape: tuple[int, int] = (0, 0)
    """The slots that are allocated, and the tokens that each can hold."""

    def refill(self, sources: Sequence[int | Cache], shape: tuple[int, int], ops: ArrayOps) -> None:
        """Each slot takes what another held, or a row's own cache."""
        joining = {slot: source for slot, source in enumerate(sources) if isinstance(source, Cache)}
        staying = {slot: source for slot, source in enumerate(sources) if isinstance(source, int)}
        like = next(iter(joining.values()), self)
        if shape != self.shape:
            self._reallocate(like, staying, shape, ops)
        elif moves := {slot: source for slot, source in staying.items() if slot != source}:
            buffers = [buffer for pair in self.keys_and_values.values() for buffer in pair]
            moved = [buffer[list(moves.values())] for buffer in buffers]
            ops.evaluate(moved)  # MLX updates an array in place only once nothing else waits to read it.
            for buffer, values in zip(buffers, moved):
                buffer[list(moves)] = values
        for slot, cache in joining.items():
            for layer, pair in cache.keys_and_values.items():
                for buffer, values in zip(self.keys_and_values[layer], pair):
                    buffer[slot : slot + 1, :, : values.shape[2]] = values
        for layer in list(like.states) if list(sources) != list(range(len(self.lengths))) else ():
            held = self.states.get(layer, [])
            rows = [s.states[layer] if isinstance(s, Cache) else [part[s : s + 1] for part in held] for s in sources]
            self.states[layer] = [ops.concatenate(list(parts)) for parts in zip(*rows)]
            ops.evaluate(self.states[layer])

    def _reallocate(self, like: Cache, staying: dict[int, int], shape: tuple[int, int], ops: ArrayOps) -> None:
        """One layer at a time, so that the cache is never held twice."""
        width, self.shape = min(shape[1], self.shape[1]), shape
        for layer in list(like.keys_and_values):
            pair = [ops.zeros((shape[0], x.shape[1], shape[1], x.shape[3]), x) for x in like.keys_and_values[layer]]
            for buffer, old in zip(pair, self.keys_and_values[layer]) if staying else ():
                buffer[list(staying), :, :width] = old[list(staying.values()), :, :width]
            self.keys_and_values[layer] = pair
            ops.evaluate(pair)


@dataclass(frozen=True)
class Decoding:
    """A pass that continues several rows. Its flat list has a token for each slot, and then each other row's tokens."""

    rows: Sequence[tuple[Cache, int]]
    """Each with how many tokens it gains."""
    slots: Slots = field(default_factory=Slots)
    drafted: int = 0
    """Tokens that follow the first, if there is only one slot. Those that prove wrong are later overwritten."""

    def parts(self) -> Iterator[tuple[Cache, slice]]:
        caches = [(self.slots, len(self.slots.lengths) + self.drafted), *self.rows]
        edges = pairwise(accumulate((count for _, count in caches), initial=0))
        return ((cache, slice(*span)) for (cache, count), span in zip(caches, edges) if count)


def keys_in_view(lengths: Sequence[int], window: int | None) -> slice:
    """The places in the slots that any row's new token can see."""
    return slice(max(0, min(lengths) + 1 - window) if window else 0, max(lengths) + 1)
