"""Decoding steps whose graph is built while the device is still working on the token before.

The next token is not known by then, and its embedding row is on disk. So the graph starts from a placeholder in unified
memory, which the host fills just before it launches the step. The host thus sees every token before the next is
computed, and no work on the device is ever wasted or taken back. A graph that was built on a wrong guess is dropped.
"""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import mlx.core as mx
import numpy as np

from macft.backends.decoding.kv_cache import DecodeBatch, KVCache, SlottedKVCache
from macft.backends.devices import FastPath
from macft.backends.mlx.arrays import to_host, upload
from macft.backends.mlx.compiled import CompileCache
from macft.backends.mlx.decoding.blocks import (
    BlockWeights,
    DecodingBlock,
    StepArrays,
    StepOutputs,
    StepShape,
    arrange_block,
)
from macft.backends.mlx.decoding.cache_view import CacheView, cache_view
from macft.backends.mlx.decoding.projections import MAX_GROWTH, StackedMatrix, stack_matrices
from macft.backends.mlx.forward_context import Rotations
from macft.backends.mlx.kernels.quantized_matmul import MATRIX_PARTS
from macft.backends.mlx.layers.flat_cache import SHARED_KV, caches_that_share_kv
from macft.backends.mlx.model import BlockArguments, BlockOutput, MlxModel
from macft.backends.mlx.pytree import flatten
from macft.backends.model import DeviceAdapter
from macft.backends.token_rows import match_rows
from macft.data.batching.batches import MicroBatch

# The KV cache may come to take 60% of the spare memory, and a pass needs some of the rest for its own arrays.
_SHARE_OF_SPARE_MEMORY = 0.2
# MLX sorts a whole graph before it starts on it. So the first blocks go ahead, in pieces that end at these.
_BLOCKS_THAT_END_A_PIECE = (0, 3, 11)


@dataclass(eq=False)
class _ArrangedAdapter:
    """The model's blocks with one adapter, as its weights were at some time."""

    blocks: list[tuple[DecodingBlock, BlockWeights]]
    token_rows: np.ndarray | None
    """(new tokens, hidden_size): the embedding's trained rows."""
    size: int
    """The most bytes that it holds, beside the weights that it was made from."""


class _StepKey(NamedTuple):
    """All that a step's graph depends on, but the arrays in the cache and the placeholders' values."""

    adapter: _ArrangedAdapter
    row_adapters: tuple[int, ...]
    """The number of each row's adapter, if they differ."""
    lengths: tuple[int, ...]
    drafted: int
    is_long: tuple[bool, ...]
    rope_deltas: tuple[int, ...]
    """For each token, its position for rope less its position in the cache. They differ after an image with M-RoPE."""
    thread: threading.Thread
    """MLX's streams belong to a thread, and a stream of text may be read from several. Their numbers get reused."""


@dataclass(eq=False)
class _Step:
    """The graph of one step, of which nothing has been evaluated."""

    key: _StepKey
    embedding_rows: list[np.ndarray]
    """The placeholders' memory. For each embedding, (1 + tokens, width): token 0's row, and then each token's."""
    cache: KVCache = field(default_factory=KVCache)
    """The cache's arrays after the step."""
    pieces: list[mx.array] = field(default_factory=list)
    """Some blocks' outputs, and last the final hidden states, (tokens, hidden_size)."""


class Decoder:
    """Runs the passes of generation in which every row has a slot. `MlxModel.decode` runs any pass, more slowly."""

    def __init__(self, model: MlxModel) -> None:
        self._model = model
        self._device = model.load_spec.device
        self._compiled = CompileCache(self._device.uses(FastPath.COMPILED_DECODING))
        self._matrices: list[list[StackedMatrix]] = []
        """By block."""
        self._known_blocks: dict[Hashable, DecodingBlock] = {}
        self._arranged: dict[tuple[DeviceAdapter, ...], _ArrangedAdapter] = {}
        """By the one adapter, or the several that are mixed."""
        self._caches_with_next_step: WeakSet[SlottedKVCache] = WeakSet()

    def prepare(self, decoding: DecodeBatch) -> None:
        """Arranges this pass's adapters, if that is needed and possible. A mix of them must be applied to the model."""
        model = self._model
        if decoding.rows or not self._device.uses(FastPath.DECODING_STEP):
            return
        adapters = self._adapters_for(decoding)
        if adapters in self._arranged:
            return
        # Unverified code may look at values. Streamed or fully trained matrices would be stacked anew for each pass.
        has_static_weights = model.load_spec.resolved_placement.is_fully_resident
        if not model.spec.family.verified or not has_static_weights or model.adapter.on_host.fully_trained:
            return
        if len(adapters) > 1:  # Only the latest mix of adapters is kept.
            self._arranged = {key: arranged for key, arranged in self._arranged.items() if len(key) == 1}
            decoding.slots.next_step = None
        size = sum(map(self._arranged_size, adapters))
        if self._has_room_for(size):
            self._arranged[adapters] = self._arrange(size)

    def can_decode(self, decoding: DecodeBatch) -> bool:
        """Tells whether `prepare` has made the fast path ready for this pass."""
        return not decoding.rows and self._adapters_for(decoding) in self._arranged

    def forget_adapters(self) -> None:
        """Frees the arranged adapters, and keeps the compiled code. It must be called whenever weights change."""
        self._arranged.clear()
        for slots in self._caches_with_next_step:  # A step holds its arranged adapter, and the whole model.
            slots.next_step = None

    def decode(self, batch: MicroBatch, decoding: DecodeBatch) -> mx.array:
        """Launches a step, and returns its final hidden states, (tokens, hidden_size), without waiting for them."""
        slots = decoding.slots
        key = self._key(batch, decoding, slots.lengths, decoding.drafted)
        step = slots.next_step
        slots.next_step = None
        if not isinstance(step, _Step) or step.key != key:
            step = self._build(key, slots, batch)
        self._fill_placeholders(step, batch)

        # MLX updates an array in place only if nothing else holds it, so the cache lets go of the old ones first.
        slots.keys_and_values = step.cache.keys_and_values
        slots.states = step.cache.states
        hidden = step.pieces.pop()
        for piece in step.pieces:
            mx.async_eval(piece)
        mx.async_eval(hidden, list(slots.states.values()))
        return hidden

    def build_next_step(self, batch: MicroBatch, decoding: DecodeBatch) -> None:
        """Builds the step that is likeliest to follow this one, in which each of its rows gains one more token."""
        slots = decoding.slots
        _, capacity = slots.shape
        lengths = [length + 1 for length in slots.lengths]
        if max(lengths) < capacity:
            slots.next_step = self._build(self._key(batch, decoding, lengths, 0), slots, batch)
            self._caches_with_next_step.add(slots)

    # Arranging the weights

    def _adapters_for(self, decoding: DecodeBatch) -> tuple[DeviceAdapter, ...]:
        if decoding.adapters:
            return self._model.mixed_lora.adapters
        return (self._model.adapter,)

    def _arranged_size(self, adapter: DeviceAdapter) -> int:
        model = self._model
        num_values = 0
        for block_spec, shapes in zip(model.spec.blocks, adapter.layout.shapes):
            prefixes = tuple(f"{path}." for path in block_spec.linears)
            num_values += sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(prefixes))
        return MAX_GROWTH * num_values * self._device.activation_bytes

    def _has_room_for(self, size: int) -> bool:
        """Tells whether one more arranged adapter fits in memory that no plan counts on."""
        model = self._model
        largest_copy = 0  # Matrices are held twice for the moment in which they are stacked.
        for block, block_spec in list(zip(model.blocks, model.spec.blocks))[len(self._matrices) :]:
            for paths in block_spec.linears_by_input:
                layers = [block.layers[path] for path in paths]
                copy_size = sum(layer[name].nbytes for layer in layers for name in MATRIX_PARTS if name in layer)
                largest_copy = max(largest_copy, copy_size)
        held = sum(adapter.size for adapter in self._arranged.values())
        spare = self._device.budget - mx.get_active_memory()
        return size + held <= _SHARE_OF_SPARE_MEMORY * spare and size + largest_copy <= spare / 2

    def _arrange(self, size: int) -> _ArrangedAdapter:
        model = self._model
        for index in range(len(self._matrices), len(model.blocks)):
            matrices: list[StackedMatrix] = []
            for paths in model.spec.blocks[index].linears_by_input:
                matrices += stack_matrices([model.blocks[index].layers[path] for path in paths])
            self._matrices.append(matrices)

        blocks = [arrange_block(model, *numbered, self._known_blocks) for numbered in enumerate(self._matrices)]
        trained_rows = model.adapter.token_rows(model.spec.embed_tokens)
        token_rows = None if trained_rows is None else to_host(trained_rows)
        return _ArrangedAdapter(blocks, token_rows, size)

    # One step

    def _key(self, batch: MicroBatch, decoding: DecodeBatch, lengths: list[int], drafted: int) -> _StepKey:
        adapter = self._arranged[self._adapters_for(decoding)]
        row_adapters = self._model.mixed_lora.token_adapters.tolist() if decoding.adapters else []
        num_tokens = len(lengths) + drafted
        is_long = batch.is_long[:num_tokens].tolist()
        rope_deltas = (batch.rope_positions - batch.position_ids)[:num_tokens].tolist()
        thread = threading.current_thread()
        return _StepKey(
            adapter, tuple(row_adapters), tuple(lengths), drafted, tuple(is_long), tuple(rope_deltas), thread
        )

    def _build(self, key: _StepKey, slots: SlottedKVCache, batch: MicroBatch) -> _Step:
        """Records a step, and changes nothing. `batch` is any micro-batch, and only shows the embeddings' widths."""
        model = self._model
        spec = model.spec
        positions = np.array([length + ahead for length in key.lengths for ahead in range(1 + key.drafted)], np.int32)
        step = _Step(key, self._install_placeholders(len(positions), batch))
        is_long = upload(np.array(key.is_long)) if spec.longrope_threshold else None
        row_adapters = mx.array(key.row_adapters) if key.row_adapters else None
        _, capacity = slots.shape
        rounded_within = capacity if self._compiled.enabled else None
        views: dict[int | None, CacheView] = {}
        rotations: Rotations = {}

        def run_block(index: int, arguments: BlockArguments) -> BlockOutput:
            keys_in_view = (0, 0)
            view_arrays: list[mx.array | None] = []
            attention = spec.blocks[index].attention
            if attention:
                if attention.window not in views:
                    views[attention.window] = cache_view(key.lengths, key.drafted, attention.window, rounded_within)
                start, stop, *view_arrays = views[attention.window]
                keys_in_view = (start, stop)

            inputs = arguments.flatten()
            shape = StepShape(len(key.lengths), key.drafted, keys_in_view, inputs.structure)
            keys_and_values = slots.keys_and_values.get(index, [])
            states = slots.states.get(index, [])
            arrays = StepArrays(inputs.arrays, keys_and_values, states, view_arrays, is_long, row_adapters)
            code, weights = key.adapter.blocks[index]
            function = self._compiled.get(slots.shape, code, shape)
            if self._device.kind == "cpu" and not self._compiled.enabled:
                function = partial(function, rotations=rotations)
            outputs = StepOutputs(*function(tuple(weights), tuple(arrays)))

            for cache, shared_kv in zip(caches_that_share_kv(*arguments), outputs.shared_kv):
                cache[SHARED_KV] = shared_kv
            if outputs.keys_and_values:
                step.cache.keys_and_values[index] = outputs.keys_and_values
            if outputs.states:
                step.cache.states[index] = outputs.states
            output = outputs.block_output
            if index in _BLOCKS_THAT_END_A_PIECE:
                step.pieces.append(flatten(output).arrays[0])
            return output

        tokens = upload(np.arange(1, len(positions) + 1, dtype=np.int32))
        inputs = model.flat_inputs(
            tokens, upload(positions + np.array(key.rope_deltas, np.int32) + spec.first_position)
        )
        hidden = model.forward(inputs, {}, run_block)
        step.pieces.append(hidden)
        return step

    def _install_placeholders(self, num_tokens: int, batch: MicroBatch) -> list[np.ndarray]:
        """Gives each embedding rows that have yet to be written, and returns their memory."""
        model = self._model
        factor = model.spec.family.mlx.embedding_factor(model.spec.config)
        placeholders = []
        for embedding, example_rows in zip(model.embeddings, batch.embedding_rows):
            # Should anything read them too early, its result is not finite, and so cannot pass for an answer.
            rows = mx.array(np.full((1 + num_tokens, example_rows.shape[1]), np.nan, np.float32))
            placeholders.append(np.array(rows, copy=False))
            if factor != 1 and embedding is model.embeddings[0]:
                rows = rows * factor
            embedding.weight = rows.astype(model.activation_dtype)
        return placeholders

    def _fill_placeholders(self, step: _Step, batch: MicroBatch) -> None:
        sources = np.append(0, batch.embedding_indices)
        for placeholder, rows in zip(step.embedding_rows, batch.embedding_rows):
            placeholder[:] = rows[sources]
        token_rows = step.key.adapter.token_rows
        if token_rows is not None:
            matches = match_rows(batch.embedding_token_ids[sources], self._model.adapter.new_tokens)
            step.embedding_rows[0][matches.in_table] = token_rows[matches.in_adapter]
