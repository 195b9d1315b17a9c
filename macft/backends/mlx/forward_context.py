"""The state that macft's layers read while a block runs.

mlx-lm's code calls those layers, and passes on nothing of macft's. So each layer holds the model's `ForwardContext`,
whose `block` is set anew for each call of a block. The trained tensors and the micro-batch's indices arrive that way,
which lets one compiled function serve many blocks and many micro-batches.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import mlx.core as mx

from macft.backends.decoding.kv_cache import DecodeBatch
from macft.backends.decoding.mixed_lora import MixedLora
from macft.backends.decoding.shared_matmul import SharedMatmul
from macft.backends.devices import Device
from macft.backends.mlx.arrays import Arrays
from macft.backends.mlx.block_tensors import LoraGroup
from macft.backends.mlx.decoding.cache_view import CacheView
from macft.backends.mlx.padded_rows import PaddedRows
from macft.backends.mlx.row_groups import DeviceRowGroups, Lookahead

Rotations = dict[tuple[bytes, bool, mx.Dtype], tuple[mx.array, mx.array]]
"""RoPE's cosines and signed sines at one step's positions, by its frequencies, its layout and their dtype."""


class DeviceBatch(TypedDict, total=False):
    """What a micro-batch gives to each block. It is a dict because `mx.compile` takes only trees of arrays.

    Indices must be a compiled function's inputs. Otherwise it would keep those of its first call.
    """

    row_groups: DeviceRowGroups
    padded_rows: list[mx.array]
    """The fields of a `PaddedRows`."""
    dropout_keys: mx.array
    """(tokens,): a hash for each token. Times a layer's `feature_keys`, it decides which inputs are dropped."""
    is_long: mx.array
    """(tokens,): whether the token's sequence is past longrope's threshold."""
    mrope: list[mx.array]
    """Only with images: M-RoPE's cosines and sines, each float32 (tokens, 1, 1, rotary_dim / 2)."""
    last_layer_positions: mx.array
    """Only in the last block: the tokens whose final hidden states are read."""
    decoding: DecodeBatch
    """Only in decoding: the KV caches."""
    prefill_lookaheads: list[Lookahead | None]
    """For each of `decoding.parts()`, if any has an image that attends in both directions."""
    cache_views: dict[int | None, CacheView]
    """By sliding window. If one is missing, the first layer that needs it makes it."""
    rotations: Rotations
    """Only in a decoding step on a CPU. The first layer that needs an entry makes it."""


class DownProjection(NamedTuple):
    """A group's product with A, which the first of its layers computes for all of them."""

    source: mx.array
    """The input that it was computed from, (tokens, in_features)."""
    x: mx.array
    """The same values, for the frozen matrices to take. See `lora_down`."""
    low_ranks: Arrays
    """Each layer's share, (tokens, rank), by path."""


@dataclass
class BlockContext:
    """The state of one call of one block."""

    layer_index: int = 0
    batch: DeviceBatch = field(default_factory=DeviceBatch)
    trained: Arrays = field(default_factory=dict)
    """The block's trained tensors, by name."""
    lora_scales: dict[str, float] = field(default_factory=dict)
    lora_groups: dict[str, LoraGroup] = field(default_factory=dict)
    """Each adapted layer's group, by the layer's path."""
    saved_outputs: Arrays = field(default_factory=dict)
    """In the backward pass: the forward pass's `outputs`, which need not be computed again."""
    padded_rows: PaddedRows | None = None
    """Is set while the code that runs sees padded rows, and not the flat list of tokens."""
    forward_only: bool = False
    """Whether no gradient will be taken through this call."""
    is_compiled: bool = False
    """Whether this call is traced by `mx.compile`."""
    projections: Callable[[str, mx.array], mx.array] | None = None
    """In a decoding step, it computes each linear layer's output in the layer's place, from its path and its input."""

    outputs: Arrays = field(default_factory=dict)
    """The linear layers' outputs, and whatever else is given to `record`, in the order of their calls."""
    fused_outputs: Arrays = field(default_factory=dict)
    """The outputs of the linear layers that mlx-lm holds as two halves, by path."""
    called_replacements: set[str] = field(default_factory=set)
    """Those of macft's replacement functions that the library's code has called."""
    flattened_inputs: dict[LoraGroup, tuple[mx.array, mx.array]] = field(default_factory=dict)
    """For each group: the input that one of its layers was last called with, and that input as a list of tokens."""
    down_projections: dict[LoraGroup, DownProjection] = field(default_factory=dict)
    """For each group: its last product with A."""
    _call_counts: Counter[str] = field(default_factory=Counter)

    def compute_or_reuse(self, name: str, function: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        """Returns `function(*inputs)`. In the backward pass, only its gradient is computed if its output was saved."""
        saved = self.saved(name)
        if saved is not None:
            function = _with_saved_output(function, saved)
        return self.record(name, function(*inputs))

    def reuse_indices(self, name: str, indices: mx.array) -> mx.array:
        """Returns `indices`, or in the backward pass their saved copy, which is evaluated already."""
        saved = self.saved(name)
        return self.record(name, indices if saved is None else saved)

    def saved(self, name: str) -> mx.array | None:
        """Returns, in the backward pass, what the forward pass gave to the next call of `record` with this name."""
        return self.saved_outputs.get(self._next_key(name))

    def record(self, name: str, output: mx.array) -> mx.array:
        """Adds an array to `outputs`, and returns it."""
        self.outputs[self._next_key(name)] = output
        self._call_counts[name] += 1
        return output

    def only_where_needed(self, compute: Callable[..., mx.array], x: mx.array, per_token: mx.array | None) -> mx.array:
        """Returns `compute(x, per_token)`, but in the last block zeros for the tokens whose states nothing reads.

        The inputs and the result are all (tokens, ...).
        """
        positions = self.batch.get("last_layer_positions")
        if positions is None:
            return compute(x, per_token)
        if per_token is not None:
            per_token = per_token[positions]
        y = compute(x[positions], per_token)
        return mx.zeros((len(x), *y.shape[1:]), y.dtype).at[positions].add(y)

    @contextmanager
    def on_padded_rows(self, padded_rows: PaddedRows) -> Iterator[None]:
        """Tells the layers that their inputs are padded rows, within the `with`."""
        before = self.padded_rows
        self.padded_rows = padded_rows
        try:
            yield
        finally:
            self.padded_rows = before

    def _next_key(self, name: str) -> str:
        """Numbers the calls after the first, since a block may call one layer several times."""
        count = self._call_counts[name]
        return f"{name} {count}" if count else name


@dataclass(eq=False)
class ForwardContext:
    """What all of a model's layers share, for as long as it is loaded."""

    device: Device
    dropout: float = 0.0
    block: BlockContext = field(default_factory=BlockContext)
    """The block that is running."""
    need_experts: Callable[[list[int]], None] | None = None
    """Has these experts read from disk. It is set while a streamed block's experts are read only on demand."""
    batched_decoding: SharedMatmul = field(default_factory=lambda: SharedMatmul(mx.concatenate))
    """Batches the matmuls of sequences that each decode in a pass of their own."""
    mixed_lora: MixedLora | None = None
    """Is set for a pass whose tokens have different adapters."""

    def batched_matmul(self, layer: object, compute: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        """Runs `compute` once for all the sequences that are decoding. Each input is (..., features)."""
        block = self.block

        def compute_in_block(*joined: mx.array) -> mx.array:
            self.block = block
            return compute(*joined)

        flat_inputs = [x.reshape(-1, x.shape[-1]) for x in inputs]
        y = self.batched_decoding.matmul(layer, compute_in_block, *flat_inputs)
        self.block = block  # The other sequences' passes have run meanwhile, each with its own.
        return y.reshape(*inputs[-1].shape[:-1], *y.shape[1:])


def _with_saved_output(function: Callable[..., mx.array], output: mx.array) -> Callable[..., mx.array]:
    """Returns a function that gives `output` and has the gradient of `function`.

    The gradient traces `function` again, but nothing reads that result, so lazy evaluation never computes it.
    """

    def gradient(primals: mx.array | tuple[mx.array, ...], grad: mx.array, _output: mx.array) -> list[mx.array]:
        if isinstance(primals, mx.array):
            primals = (primals,)
        _, input_grads = mx.vjp(function, list(primals), [grad])
        return input_grads

    replacement = mx.custom_function(lambda *_: output)
    replacement.vjp(gradient)
    return replacement
