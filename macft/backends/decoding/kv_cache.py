"""The KV cache of generation. The host decides where each row's keys and values go, and a backend fills the arrays.

A row has a cache of its own during prefill. For decoding it moves into a slot of one cache that the batch shares.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from macft.adapters.adapter import Adapter
from macft.data.batching.objectives import Array


class ArrayOps(NamedTuple):
    """The few array functions that the cache needs from a framework."""

    zeros: Callable[[tuple[int, ...], Array], Array]
    """Takes a shape, and an array whose dtype and device to copy."""
    concatenate: Callable[[list[Array]], Array]
    evaluate: Callable[[list[Array]], None]
    """Computes arrays that a lazy framework has only recorded."""


@dataclass(eq=False)
class KVCache:
    """What the model remembers of one row's tokens, or in `SlottedKVCache` of several rows'."""

    keys_and_values: dict[int, list[Array]] = field(default_factory=dict)
    """By layer, the keys and the values, each (rows, num_key_value_heads, tokens, head_dim)."""
    states: dict[int, list[Array]] = field(default_factory=dict)
    """By layer, the states of its convolution and its recurrence, each (rows, ...)."""
    library_cache: Any = None
    """transformers' or mlx-lm's own cache, which replaces both where macft's attention does not serve the model."""


@dataclass(eq=False)
class SlottedKVCache(KVCache):
    """The preallocated cache of the rows that are decoding, with one slot for each.

    The rows always fill the first slots, so attention reads them without a copy.
    """

    lengths: list[int] = field(default_factory=list)
    """For each slot in use, the number of tokens in it."""
    shape: tuple[int, int] = (0, 0)
    """The number of slots that are allocated, and the number of tokens that each can hold."""
    next_step: object = None
    """What a lazy backend has recorded of the next pass, on the guess that the same rows each decode one more token."""

    def refill(self, sources: Sequence[int | KVCache], shape: tuple[int, int], ops: ArrayOps) -> None:
        """Rearranges the rows, and resizes the cache to `shape`.

        `sources` says what each slot is to hold: the row that is now in the slot of that number, or a row's own cache.
        """
        is_unchanged = list(sources) == list(range(len(self.lengths)))
        if is_unchanged and shape == self.shape:
            return
        self.next_step = None  # It reads the arrays as they are, so they could not be updated in place.

        joining = {slot: source for slot, source in enumerate(sources) if isinstance(source, KVCache)}
        staying = {slot: source for slot, source in enumerate(sources) if isinstance(source, int)}
        template = next(iter(joining.values()), self)  # It shows which layers have a cache, and their shapes.

        if shape == self.shape:
            self._move_rows(staying, ops)
        else:
            self._reallocate(template, staying, shape, ops)
        for slot, cache in joining.items():
            self._copy_into_slot(slot, cache)
        if not is_unchanged:
            self._gather_states(list(template.states), sources, ops)

    def _move_rows(self, old_slots: dict[int, int], ops: ArrayOps) -> None:
        """Moves keys and values in place. `old_slots` maps each row's new slot to its old one."""
        moves = {new: old for new, old in old_slots.items() if new != old}
        if not moves:
            return
        buffers = [buffer for pair in self.keys_and_values.values() for buffer in pair]
        moved_rows = [buffer[list(moves.values())] for buffer in buffers]
        ops.evaluate(moved_rows)  # MLX updates an array in place only once nothing else waits to read it.
        for buffer, rows in zip(buffers, moved_rows):
            buffer[list(moves)] = rows

    def _reallocate(self, template: KVCache, old_slots: dict[int, int], shape: tuple[int, int], ops: ArrayOps) -> None:
        """Moves the rows to new buffers, one layer at a time, so that the whole cache is never held twice."""
        slot_count, capacity = shape
        copied_tokens = min(capacity, self.shape[1])
        self.shape = shape
        for layer in list(template.keys_and_values):
            buffers = []
            for example in template.keys_and_values[layer]:
                _, heads, _, head_dim = example.shape
                buffers.append(ops.zeros((slot_count, heads, capacity, head_dim), example))
            if old_slots:
                for new, old in zip(buffers, self.keys_and_values[layer]):
                    new[list(old_slots), :, :copied_tokens] = old[list(old_slots.values()), :, :copied_tokens]
            self.keys_and_values[layer] = buffers
            ops.evaluate(buffers)

    def _copy_into_slot(self, slot: int, cache: KVCache) -> None:
        for layer, pair in cache.keys_and_values.items():
            for buffer, row in zip(self.keys_and_values[layer], pair):
                buffer[slot : slot + 1, :, : row.shape[2]] = row

    def _gather_states(self, layers: list[int], sources: Sequence[int | KVCache], ops: ArrayOps) -> None:
        """Stacks the rows' states in the order of their slots. States do not grow, so they are not preallocated."""
        for layer in layers:
            states_by_row = []
            for source in sources:
                if isinstance(source, KVCache):
                    states_by_row.append(source.states[layer])
                else:
                    states_by_row.append([state[source : source + 1] for state in self.states.get(layer, [])])
            self.states[layer] = [ops.concatenate(list(rows)) for rows in zip(*states_by_row)]
            ops.evaluate(self.states[layer])


@dataclass(frozen=True)
class DecodeBatch:
    """The caches that one forward pass of generation extends.

    The pass's flat list of tokens has one token for each slot in use, and then the new tokens of each other row.
    """

    rows: Sequence[tuple[KVCache, int]]
    """The cache of each row that has no slot, with its number of new tokens."""
    slots: SlottedKVCache = field(default_factory=SlottedKVCache)
    drafted: int = 0
    """The number of speculative tokens after the first, if only one slot is in use. Rejected ones are overwritten."""
    adapters: Sequence[Adapter] = ()
    """If they differ, the adapter of each slot in use and then of each other row. If not, all have the one in use."""

    def parts(self) -> Iterator[tuple[KVCache, slice]]:
        """Yields each cache that gains tokens, and where those are in the flat list."""
        slot_tokens = len(self.slots.lengths) + self.drafted
        start = 0
        for cache, count in [(self.slots, slot_tokens), *self.rows]:
            if count:
                yield cache, slice(start, start + count)
                start += count


def keys_in_view(lengths: Sequence[int], window: int | None) -> slice:
    """Returns the positions in the slots that any row's new token attends to, given a sliding window or None."""
    start = 0
    if window:
        start = max(0, min(lengths) + 1 - window)
    return slice(start, max(lengths) + 1)
