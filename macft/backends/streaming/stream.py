"""A fixed set of buffers, which a thread fills with the blocks that come next while the device computes."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from macft.backends.model_runner import LoadSpec
from macft.backends.placement import buffer_bytes, head_slice_bytes
from macft.backends.streaming.reading import ALIGNMENT, Contents, read_unit
from macft.models.architecture import Architecture
from macft.models.weights.quantization import Weight

_MOST_ARRAYS = 256
# A read that waits for the router cannot hide behind arithmetic, so it must be much the smaller one.
_SHARE_OF_EXPERTS_WORTH_PICKING = 0.5


class Buffer(Protocol):
    host: np.ndarray
    """Bytes. Where the device has memory of its own, they are only on their way there."""
    sends_in_background: bool

    def send(self, contents: Contents) -> None:
        """Gives the device what is unsent."""

    def view(self, contents: Contents, array: np.ndarray) -> Any:
        """The device's array for one of the contents' own."""

    def release(self) -> None:
        """No further work will read it, though queued work may."""


@dataclass(eq=False)
class _Slot:
    buffer: Buffer
    unit: int | None = None
    contents: "Future[Contents] | None" = None


Lend = Callable[[dict[str, Weight], Callable[[np.ndarray], Any]], None]
"""Takes the weights by module, and the way to their arrays on the device."""


def expected_share(architecture: Architecture, tokens: int) -> float:
    """Of a mixture's experts that this many tokens choose, if they choose evenly. Real ones choose fewer."""
    count = max((shape[0] for block in architecture.blocks for shape in block.experts.values()), default=0)
    return 1 - math.pow(1 - architecture.experts_per_token / count, tokens) if count else 1.0


def picks_experts(architecture: Architecture, tokens: int) -> bool:
    return 0 < expected_share(architecture, tokens) < _SHARE_OF_EXPERTS_WORTH_PICKING


class Stream:
    def __init__(
        self, load_spec: LoadSpec, make_buffer: Callable[[int], Buffer], keep: Callable[[int], np.ndarray] | None = None
    ):
        """`keep` gives host memory in which each unit stays, so that the disk is read only once."""
        self._load_spec, placed, architecture = load_spec, load_spec.placed, load_spec.weights.architecture
        count = placed.buffers if placed.streamed else 0
        self._slots = [_Slot(make_buffer(stream_buffer_bytes(load_spec))) for _ in range(count)]
        slices = len(placed.head_slices) if placed.streams_head and load_spec.has_lm_head else 0
        self.head_units = range(architecture.num_layers, architecture.num_layers + slices)
        self._keep, self._kept = keep, dict[int, Contents]()
        self._reader = ThreadPoolExecutor(1, "macft-stream")
        self._upcoming: deque[int] = deque()
        self._in_use: tuple[_Slot, Contents, Lend] | None = None
        self._chosen: defaultdict[int, set[int]] = defaultdict(set)
        self.picks_experts = False
        """Whether a mixture's experts are read only as its router chooses them."""

    def expect_forward(self, tokens: int, with_head: bool, down_to: int | None) -> None:
        """A pass begins. `down_to` is the block at which the backward pass after it will end."""
        streamed = self._load_spec.placed.streamed
        self.picks_experts = (
            bool(streamed) and not self._keep and picks_experts(self._load_spec.weights.architecture, tokens)
        )
        self._chosen.clear()
        back = [] if down_to is None else [index for index in reversed(streamed) if index >= down_to]
        self._expect(chain(streamed, self.head_units if with_head else (), back, streamed))

    def expect_backward(self, down_to: int) -> None:
        streamed = self._load_spec.placed.streamed
        self._expect(chain((index for index in reversed(streamed) if index >= down_to), streamed))

    @contextmanager
    def borrowed(self, unit: int, lend: Lend) -> Iterator[None]:
        """Whatever reads the weights must have been computed, or on CUDA queued, before the block ends."""
        self._load_spec.between_blocks()
        if not self._upcoming or self._upcoming[0] != unit:
            self._upcoming.appendleft(unit)
        self._read_ahead()
        slot = next(slot for slot in self._slots if slot.unit == unit)
        assert slot.contents
        try:
            contents = slot.contents.result()
        except BaseException:
            slot.unit = None
            raise
        self._in_use = slot, contents, lend
        try:
            if not self.picks_experts and contents.stacks:
                contents.add_experts(range(len(contents.stacks[0][1])))
            self._lend()
            yield
        finally:
            self._in_use = None
            slot.buffer.release()
        self._upcoming.popleft()
        self._read_ahead()

    def need_experts(self, experts: Iterable[int]) -> None:
        """Of the block that is borrowed, if one is."""
        if self._in_use:
            slot, contents, _ = self._in_use
            assert slot.unit is not None
            self._chosen[slot.unit].update(wanted := set(experts))
            if contents.add_experts(wanted):
                self._lend()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._slots, self._kept = [], {}

    def _lend(self) -> None:
        assert self._in_use
        slot, contents, lend = self._in_use
        slot.buffer.send(contents)
        lend(contents.weights, lambda array: slot.buffer.view(contents, array))

    def _expect(self, units: Iterable[int]) -> None:
        self._upcoming = deque(units)
        self._read_ahead()

    def _read_ahead(self) -> None:
        wanted = list(islice(dict.fromkeys(self._upcoming), len(self._slots)))
        for unit in wanted:
            if all(slot.unit != unit for slot in self._slots):
                slot = next(slot for slot in self._slots if slot.unit not in wanted)
                if slot.contents:
                    slot.contents.cancel()
                experts = set(self._chosen[unit]) if self.picks_experts else None
                slot.unit, slot.contents = unit, self._reader.submit(self._read, unit, slot.buffer, experts)

    def _read(self, unit: int, buffer: Buffer, experts: set[int] | None) -> Contents:
        if not self._keep:
            contents = read_unit(self._load_spec, unit, buffer.host, experts)
        else:
            contents = self._kept.get(unit) or read_unit(
                self._load_spec, unit, self._keep(stream_buffer_bytes(self._load_spec, unit in self.head_units)), None
            )
            self._kept[unit], contents = (
                contents,
                Contents(contents.memory, contents.weights, unsent=[slice(contents.used)]),
            )
        if buffer.sends_in_background:
            buffer.send(contents)
        return contents


def stream_buffer_bytes(load_spec: LoadSpec, of_head: bool = False) -> int:
    """Enough for any unit, or `of_head` for a slice of the head."""
    architecture, placed = load_spec.weights.architecture, load_spec.placed
    if of_head:
        size = head_slice_bytes(architecture, placed, load_spec.device)
    else:
        size = buffer_bytes(architecture, placed, load_spec.weights.bits, load_spec.device, load_spec.has_lm_head)
    return (size // ALIGNMENT + _MOST_ARRAYS) * ALIGNMENT
