"""Prefetches streamed weights: a thread reads the next layers into a fixed set of buffers while the device computes."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from macft.backends.load_spec import LoadSpec
from macft.backends.placement import buffer_bytes, head_slice_bytes
from macft.backends.streaming.reading import ALIGNMENT, BufferContents, read_unit
from macft.data.batching.objectives import Array
from macft.models.spec import ModelSpec
from macft.models.weights.quantization import Weight

_MAX_ARRAYS_IN_A_BUFFER = 256  # A buffer has space for the alignment padding of this many.
# A read that waits for the router cannot overlap with computing, so it pays only if it is much the smaller read.
_MAX_EXPERT_FRACTION_ON_DEMAND = 0.5

BindWeights = Callable[[dict[str, Weight], Callable[[np.ndarray], Array]], None]
"""Puts weights into the model. It takes them by module, with a function from each host array to the device's."""


class Buffer(Protocol):
    """Memory on a backend's device, for one unit's weights."""

    host: np.ndarray
    """The bytes to read into. If the device has memory of its own, this is a staging area."""
    sends_in_background: bool
    """Whether the reading thread may call `send`."""

    def send(self, contents: BufferContents) -> None:
        """Copies the unsent bytes to the device."""

    def view(self, contents: BufferContents, array: np.ndarray) -> Array:
        """Returns the device's array for one of the arrays in `contents`."""

    def release(self) -> None:
        """Marks that no further work will read the buffer, though work that is already queued may."""


@dataclass(eq=False)
class _Slot:
    """A buffer, and the unit that it holds or is being filled with."""

    buffer: Buffer
    unit: int | None = None
    read: "Future[BufferContents] | None" = None


class _UnitInUse(NamedTuple):
    unit: int
    buffer: Buffer
    contents: BufferContents
    bind: BindWeights

    def send_and_bind(self) -> None:
        self.buffer.send(self.contents)
        self.bind(self.contents.weights, partial(self.buffer.view, self.contents))


def expected_expert_fraction(spec: ModelSpec, tokens: int) -> float:
    """Returns the fraction of a layer's experts that this many tokens reach under uniform routing, or 1 if dense.

    Real routers reach fewer.
    """
    expert_counts = [shape[0] for block in spec.blocks for shape in block.experts.values()]
    expert_count = max(expert_counts, default=0)
    if not expert_count:
        return 1.0
    missed_by_one_token = 1 - spec.experts_per_token / expert_count
    return 1 - math.pow(missed_by_one_token, tokens)


def reads_experts_on_demand(spec: ModelSpec, tokens: int) -> bool:
    """Returns whether a pass of this many tokens should read only the experts that the router chooses."""
    return 0 < expected_expert_fraction(spec, tokens) < _MAX_EXPERT_FRACTION_ON_DEMAND


class WeightStream:
    """Supplies the weights of the streamed units: layers, and slices of the LM head.

    A pass first says which units it expects, so that they can be read ahead. It then computes each inside `load`.
    """

    def __init__(
        self,
        load_spec: LoadSpec,
        make_buffer: Callable[[int], Buffer],
        allocate_host_cache: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        """Both functions take a size in bytes. With `allocate_host_cache`, each unit is read from disk only once."""
        placement = load_spec.resolved_placement
        self._load_spec = load_spec
        self._slots: list[_Slot] = []
        if placement.streamed:
            size = stream_buffer_bytes(load_spec)
            self._slots = [_Slot(make_buffer(size)) for _ in range(placement.buffers)]

        num_layers = load_spec.weights.spec.num_hidden_layers
        streams_head = placement.streams_head and load_spec.has_lm_head
        slice_count = len(placement.head_slices) if streams_head else 0
        self.head_units = range(num_layers, num_layers + slice_count)
        """The units that are slices of the LM head. There are none if the head stays in memory."""
        self.reads_experts_on_demand = False
        """Whether the current pass reads only the experts that the router chooses."""

        self._allocate_host_cache = allocate_host_cache
        self._host_cache: dict[int, BufferContents] = {}
        self._reader = ThreadPoolExecutor(1, "macft-stream")
        self._upcoming: deque[int] = deque()
        self._in_use: _UnitInUse | None = None
        self._routed_experts: defaultdict[int, set[int]] = defaultdict(set)
        """By layer, the experts that the forward pass used, which are read ahead for the backward pass."""

    def expect_forward(self, tokens: int, with_head: bool, down_to: int | None) -> None:
        """Starts reading for a forward pass. If a backward pass will follow, `down_to` is the layer where it ends."""
        streamed = self._load_spec.resolved_placement.streamed
        reads_from_disk = bool(streamed) and not self._allocate_host_cache
        self.reads_experts_on_demand = reads_from_disk and reads_experts_on_demand(self._load_spec.weights.spec, tokens)
        self._routed_experts.clear()

        units = list(streamed)
        if with_head:
            units += self.head_units
        if down_to is not None:
            units += self._backward_order(down_to)
        self._expect(units)

    def expect_head(self) -> None:
        """Puts one more pass over the slices of the LM head before the units that are expected already."""
        self._upcoming.extendleft(reversed(self.head_units))

    def expect_backward(self, down_to: int) -> None:
        """Starts reading for a backward pass that ends at the layer `down_to`."""
        self._expect(self._backward_order(down_to))

    @contextmanager
    def load(self, unit: int, bind: BindWeights) -> Iterator[None]:
        """Gives the model a unit's weights within the block, after which their buffer is reused.

        So whatever reads the weights must have been computed, or on CUDA queued, before the block ends.
        """
        self._load_spec.between_blocks()
        if not self._upcoming or self._upcoming[0] != unit:
            self._upcoming.appendleft(unit)
        self._read_ahead()
        slot = next(slot for slot in self._slots if slot.unit == unit)
        assert slot.read
        try:
            contents = slot.read.result()
        except Exception:
            # Whatever made the read fail, the buffer does not hold the unit, and a retry must read it again.
            slot.unit = None
            raise

        self._in_use = _UnitInUse(unit, slot.buffer, contents, bind)
        try:
            if not self.reads_experts_on_demand:
                contents.read_all_experts()  # It may have been read ahead for a pass that wanted only some.
            self._in_use.send_and_bind()
            yield
        finally:
            self._in_use = None
            slot.buffer.release()
        self._upcoming.popleft()
        self._read_ahead()

    def need_experts(self, experts: Iterable[int]) -> None:
        """Reads the experts that the router has chosen, if the layer that is running has them read on demand.

        Otherwise `experts` is not iterated, so a lazy one need not wait for the device.
        """
        in_use = self._in_use
        if in_use is None or not self.reads_experts_on_demand:
            return
        routed = set(experts)
        self._routed_experts[in_use.unit].update(routed)
        if in_use.contents.read_experts(routed):
            in_use.send_and_bind()

    def forget(self) -> None:
        """Drops all that has been read, between two passes."""
        wait([slot.read for slot in self._slots if slot.read])
        for slot in self._slots:
            slot.unit = None
        self._host_cache = {}

    def close(self) -> None:
        """Stops the reading thread, and frees the buffers."""
        self._reader.shutdown(cancel_futures=True)
        self._slots = []
        self._host_cache = {}

    def _backward_order(self, down_to: int) -> list[int]:
        return [index for index in reversed(self._load_spec.resolved_placement.streamed) if index >= down_to]

    def _expect(self, units: list[int]) -> None:
        """Queues these units, and behind them the layers of the forward pass that is likely to come next."""
        self._upcoming = deque(units)
        self._upcoming.extend(self._load_spec.resolved_placement.streamed)
        self._read_ahead()

    def _read_ahead(self) -> None:
        """Starts a read for each of the next units that no buffer has, as far as there are buffers."""
        distinct_upcoming = dict.fromkeys(self._upcoming)
        next_units = list(islice(distinct_upcoming, len(self._slots)))
        for unit in next_units:
            if any(slot.unit == unit for slot in self._slots):
                continue
            slot = next(slot for slot in self._slots if slot.unit not in next_units)
            if slot.read:
                slot.read.cancel()
            experts = set(self._routed_experts[unit]) if self.reads_experts_on_demand else None
            slot.read = self._reader.submit(self._read, unit, slot.buffer, experts)
            slot.unit = unit

    def _read(self, unit: int, buffer: Buffer, experts: set[int] | None) -> BufferContents:
        """Fills a buffer with a unit. This runs in the reading thread."""
        if self._allocate_host_cache is None:
            contents = read_unit(self._load_spec, unit, buffer.host, experts)
        else:
            if unit not in self._host_cache:
                size = stream_buffer_bytes(self._load_spec, of_head=unit in self.head_units)
                self._host_cache[unit] = read_unit(self._load_spec, unit, self._allocate_host_cache(size), None)
            cached = self._host_cache[unit]
            contents = BufferContents(cached.memory, cached.weights, unsent=[slice(cached.used_bytes)])
        if buffer.sends_in_background:
            buffer.send(contents)
        return contents


def stream_buffer_bytes(load_spec: LoadSpec, of_head: bool = False) -> int:
    """Returns the size of a buffer that holds any unit, or with `of_head` any slice of the LM head."""
    model_spec = load_spec.weights.spec
    placement = load_spec.resolved_placement
    if of_head:
        size = head_slice_bytes(model_spec, placement, load_spec.device)
    else:
        size = buffer_bytes(model_spec, placement, load_spec.weights.bits, load_spec.device, load_spec.has_lm_head)
    return (size // ALIGNMENT + _MAX_ARRAYS_IN_A_BUFFER) * ALIGNMENT
