"""Multi-LoRA batching: one forward pass for rows that have different adapters, or none.

The frozen matrices multiply all tokens at once. For each layer, the adapters' A and B are stacked along the rank, and
each token's scale is zero outside its own adapter's ranks. So any number of adapters take the matmuls of one. A long
run of one adapter's tokens, as in prefill, is multiplied by only that adapter's part of the stack.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B
from macft.backends.decoding.kv_cache import ArrayOps, DecodeBatch, KVCache
from macft.backends.model import DeviceAdapter
from macft.data.batching.objectives import Array, Upload
from macft.models.spec import ModelSpec

_MIN_RUN_TOKENS = 16  # A shorter run of one adapter's tokens does not pay for matmuls of its own.
# Each adapter in the stack costs every pass time, so it has at most this many times those that the pass needs.
_MAX_STACK_RATIO = 3

RowNorms = Callable[[Array, Array, float], Array]
"""Takes A, B and the scale, and returns the norm of each row of a layer's matrix with that update, (out_features,)."""


def can_mix(spec: ModelSpec, adapter: Adapter) -> bool:
    """Tells whether this adapter's rows can share a pass with another's, and get the completions that they would alone.

    Each token's adapter must be known wherever it applies. That is lost among experts, and in a library's own caches.
    """
    if not spec.family.runs_on_distinct_tokens or adapter.fully_trained or adapter.tokens:
        return False
    if adapter.adapts_tower(spec) or any(adapter.adapts_experts(module) for module in adapter.scales):
        return False
    # A NaN times zero is still NaN, so it would reach the other adapters' rows.
    return all(np.isfinite(tensor).all() for tensor in adapter.tensors.values())


class _Ranks(NamedTuple):
    """One adapter's part of a layer's stack."""

    adapter_number: int
    start: int
    stop: int
    scale: float


class StackedLayer(NamedTuple):
    """The updates of those adapters that adapt one linear layer."""

    lora_a: Array
    """(total rank, in_features)"""
    lora_b: Array
    """(total rank, out_features), which is B transposed."""
    ranks: tuple[_Ranks, ...]
    has_dora: bool


class _Segment(NamedTuple):
    """Tokens whose updates are computed together."""

    start: int
    stop: int
    adapter_number: int | None
    """None if they have several adapters."""


class MixedLora:
    """Adds each token's own update to the linear layers' outputs, within `applied`."""

    def __init__(self, ops: ArrayOps, upload: Upload, cast: Callable[[Array], Array]) -> None:
        """`cast` gives an array the dtype of the model's activations."""
        self._ops = ops
        self._upload = upload
        self._cast = cast
        self.adapters: tuple[DeviceAdapter, ...] = ()
        """Those in the stack, by number."""
        self.layers: dict[tuple[int, str], StackedLayer] = {}
        """By their block's index, and their path within that."""
        self._stacked_gains: dict[tuple[int, str], Array] = {}
        self._gains: dict[tuple[DeviceAdapter, int, str], Array] = {}
        """DoRA's, which take a pass over the frozen matrix, and so outlast the stack."""

        # The rest is for one pass.
        self.token_adapters = np.empty(0, np.int32)
        """(tokens,): the number of each token's adapter."""
        self._segments: list[_Segment] = []
        self._span = slice(0, 0)
        self._scales: dict[tuple[int, int, tuple[_Ranks, ...]], Array] = {}

    @contextmanager
    def applied(self, decoding: DecodeBatch, adapters: Sequence[DeviceAdapter]) -> Iterator[None]:
        """Sets it up for one pass. `adapters` has one for each slot in use, and then one for each of the other rows."""
        needed = dict.fromkeys(adapters)
        if len(self.adapters) > _MAX_STACK_RATIO * len(needed):
            self._stack(list(needed))
        elif not needed.keys() <= set(self.adapters):
            # Some that are not needed stay, so that a few adapters whose requests come and go are stacked only once.
            spare = [adapter for adapter in self.adapters if adapter not in needed]
            self._stack([*needed, *spare[: len(needed)]])
        numbers = {adapter: number for number, adapter in enumerate(self.adapters)}
        slot_count = len(decoding.slots.lengths)
        token_counts = [1] * slot_count + [count for _, count in decoding.rows]
        self.token_adapters = np.repeat([numbers[adapter] for adapter in adapters], token_counts).astype(np.int32)
        self._segments = _segments(self.token_adapters, slot_count)
        self._span = slice(0, len(self.token_adapters))
        try:
            yield
        finally:
            self._scales.clear()

    def parts(self, decoding: DecodeBatch) -> Iterator[tuple[KVCache, slice]]:
        """Yields `decoding.parts()` for a recurrence, whose layers get one part's tokens at a time."""
        whole_span = self._span
        for cache, span in decoding.parts():
            self._span = span
            yield cache, span
        self._span = whole_span

    def add_updates(self, index: int, path: str, x: Array, y: Array, row_norms: RowNorms) -> Array:
        """Returns a layer's output before its bias, given the frozen matrix's `y`, (tokens, out_features).

        x: (tokens, in_features).
        """
        layer = self.layers.get((index, path))
        if not layer:
            return y
        span = self._span
        assert len(x) == span.stop - span.start, f"{path} is not given the pass's tokens"

        outputs = []
        for segment in self._segments:
            start = max(segment.start, span.start)
            stop = min(segment.stop, span.stop)
            in_span = _Segment(start, stop, segment.adapter_number)
            if stop - start == len(x):
                outputs.append(self._add_update(layer, in_span, x, y))
            elif start < stop:
                rows = slice(start - span.start, stop - span.start)
                outputs.append(self._add_update(layer, in_span, x[rows], y[rows]))
        y = outputs[0] if len(outputs) == 1 else self._ops.concatenate(outputs)

        if layer.has_dora:
            gains = self.dora_gains(index, path, row_norms)
            y = y + y * gains[self._upload(self.token_adapters[span])]
        return y

    def _add_update(self, layer: StackedLayer, segment: _Segment, x: Array, y: Array) -> Array:
        """`x` and `y` have only the segment's tokens."""
        if segment.adapter_number is None:
            return y + ((x @ layer.lora_a.T) * self._token_scales(segment, layer.ranks)) @ layer.lora_b
        for adapter_number, start, stop, scale in layer.ranks:
            if adapter_number == segment.adapter_number:
                return y + ((x @ layer.lora_a[start:stop].T) * scale) @ layer.lora_b[start:stop]
        return y

    def _token_scales(self, segment: _Segment, ranks: tuple[_Ranks, ...]) -> Array:
        """Returns (tokens, total rank): each token's scale at its adapter's ranks, and 0 at the others."""
        key = (segment.start, segment.stop, ranks)  # Most layers have the same.
        if key not in self._scales:
            token_adapters = self.token_adapters[segment.start : segment.stop]
            scales = np.zeros((len(token_adapters), ranks[-1].stop), np.float32)
            for adapter_number, start, stop, scale in ranks:
                scales[token_adapters == adapter_number, start:stop] = scale
            self._scales[key] = self._cast(self._upload(scales))
        return self._scales[key]

    def dora_gains(self, index: int, path: str, row_norms: RowNorms) -> Array:
        """Returns (adapters, out_features): the fraction of itself that DoRA adds to each output, or else 0."""
        if (index, path) not in self._stacked_gains:
            out_features = self.layers[index, path].lora_b.shape[1]
            zeros = self._upload(np.zeros((1, out_features), np.float32))
            gains = []
            for adapter in self.adapters:
                tensors = adapter.tensors(index)
                key = (adapter, index, path)
                if key not in self._gains and f"{path}.{MAGNITUDE}" in tensors:
                    scale = adapter.layout.lora_scales[index][path]
                    norms = row_norms(tensors[f"{path}.{A}"], tensors[f"{path}.{B}"], scale)
                    self._gains[key] = (tensors[f"{path}.{MAGNITUDE}"] / norms - 1)[None]
                gains.append(self._gains.get(key, zeros))
            self._stacked_gains[index, path] = self._cast(self._ops.concatenate(gains))
        return self._stacked_gains[index, path]

    def forget(self) -> None:
        """Frees all that it has made from the adapters' weights. It must be called whenever those change."""
        self._free_stack()
        self._gains.clear()

    def _free_stack(self) -> None:
        self.adapters = ()
        self.layers.clear()
        self._stacked_gains.clear()

    def _stack(self, adapters: list[DeviceAdapter]) -> None:
        """Replaces the stack. The old one is freed first, and the new one is built a block at a time."""
        self._free_stack()
        for index in range(len(adapters[0].layout.lora_scales)):
            self._stack_block(index, adapters)
        self.adapters = tuple(adapters)

    def _stack_block(self, index: int, adapters: list[DeviceAdapter]) -> None:
        scales = [adapter.layout.lora_scales[index] for adapter in adapters]
        tensors = [adapter.tensors(index) for adapter in adapters]
        stacked = []
        for path in dict.fromkeys(path for adapted in scales for path in adapted):
            numbers = [number for number, adapted in enumerate(scales) if path in adapted]
            all_a = [tensors[number][f"{path}.{A}"] for number in numbers]
            all_b = [tensors[number][f"{path}.{B}"].T for number in numbers]
            starts = [0, *accumulate(map(len, all_a))]
            ranks = [_Ranks(*part, scales[part[0]][path]) for part in zip(numbers, starts, starts[1:])]
            layer = StackedLayer(
                lora_a=self._cast(self._ops.concatenate(all_a)),
                lora_b=self._cast(self._ops.concatenate(all_b)),
                ranks=tuple(ranks),
                has_dora=any(f"{path}.{MAGNITUDE}" in tensors[number] for number in numbers),
            )
            self.layers[index, path] = layer
            stacked += [layer.lora_a, layer.lora_b]
        self._ops.evaluate(stacked)


def _segments(token_adapters: np.ndarray, slot_count: int) -> list[_Segment]:
    """Cuts a pass's tokens, (tokens,), around each long run of one adapter. The slots' tokens stay together."""
    cuts = {0, len(token_adapters)}
    start = slot_count
    for _, run in groupby(token_adapters[slot_count:].tolist()):
        stop = start + len(list(run))
        if stop - start >= _MIN_RUN_TOKENS:
            cuts |= {start, stop}
        start = stop

    segments = []
    for start, stop in pairwise(sorted(cuts)):
        numbers = set(token_adapters[start:stop].tolist())
        segments.append(_Segment(start, stop, numbers.pop() if len(numbers) == 1 else None))
    return segments
