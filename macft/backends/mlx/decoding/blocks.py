"""A block's decoding step as a pure function of arrays, which one compiled function computes for all blocks alike."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from macft.backends.decoding.kv_cache import DecodeBatch, SlottedKVCache
from macft.backends.mlx.arrays import Arrays
from macft.backends.mlx.decoding.cache_view import CacheView
from macft.backends.mlx.decoding.mixed_adapters import arrange_mixed, for_rows
from macft.backends.mlx.decoding.projections import BlockProjections, Projection, StackedMatrix, arrange
from macft.backends.mlx.forward_context import BlockContext, DeviceBatch, Rotations
from macft.backends.mlx.layers.flat_cache import SHARED_KV, KeysAndValues, caches_that_share_kv
from macft.backends.mlx.layers.lora import LoraLinear
from macft.backends.mlx.model import BlockArguments, BlockOutput, MlxModel
from macft.backends.mlx.module_tree import ItemRef, array_refs
from macft.backends.mlx.pytree import Structure, unflatten


class BlockWeights(NamedTuple):
    """All of a block's arrays that stay the same from token to token."""

    projections: list[Arrays]
    experts_lora: Arrays
    """The trained tensors of the experts, which are too large to be copied."""
    others: list[mx.array]
    """Those that mlx-lm's layers and the experts hold themselves."""


class StepShape(NamedTuple):
    """What is constant in a compiled step, beside the shapes of its arrays."""

    num_rows: int
    drafted: int
    keys_in_view: tuple[int, int]
    arguments: Structure


class StepArrays(NamedTuple):
    """A block's inputs that change from token to token."""

    arguments: list[mx.array]
    """The arrays among those that mlx-lm calls the block with."""
    keys_and_values: list[mx.array]
    states: list[mx.array]
    cache_view: list[mx.array | None]
    """The arrays of a `CacheView`, if the block has attention."""
    is_long: mx.array | None
    row_adapters: mx.array | None
    """(rows,): the number of each row's adapter, if they differ."""


class StepOutputs(NamedTuple):
    block_output: BlockOutput
    shared_kv: list[KeysAndValues]
    """What the block has left in each of its `caches_that_share_kv`."""
    keys_and_values: list[mx.array]
    states: list[mx.array]


@dataclass(eq=False)
class DecodingBlock:
    """The code of a decoding step, for all the blocks that differ from block `index` only in their weights."""

    model: MlxModel
    index: int
    projections: tuple[Projection, ...]
    lora_scales: dict[str, float]
    other_refs: list[ItemRef]

    def __call__(self, shape: StepShape, weights: tuple, arrays: tuple, rotations: Rotations | None = None) -> tuple:
        """Takes the fields of a `BlockWeights` and of a `StepArrays`, and returns those of a `StepOutputs`.

        They are plain tuples for `mx.compile`. No array that it is given is changed. Only a call that is not compiled
        may bring `rotations`, which the step's blocks then share.
        """
        block_weights = BlockWeights(*weights)
        step = StepArrays(*arrays)
        context = self.model.context
        arguments = BlockArguments(*unflatten(step.arguments, shape.arguments))

        # The layers update this cache, which has only the block's own arrays. Its lengths only count the rows.
        slots = SlottedKVCache(lengths=[0] * shape.num_rows)
        slots.keys_and_values[self.index] = list(map(copy.copy, step.keys_and_values))
        slots.states[self.index] = list(map(copy.copy, step.states))
        device_batch: DeviceBatch = {"decoding": DecodeBatch([], slots, shape.drafted)}
        attention = self.model.spec.blocks[self.index].attention
        if attention and step.cache_view:
            device_batch["cache_views"] = {attention.window: CacheView(*shape.keys_in_view, *step.cache_view)}
        if rotations is not None:
            device_batch["rotations"] = rotations
        if step.is_long is not None:
            device_batch["is_long"] = step.is_long

        projection_arrays = block_weights.projections
        if step.row_adapters is not None:
            projection_arrays = [for_rows(arrays, step.row_adapters) for arrays in projection_arrays]

        originals = [item.get() for item in self.other_refs]
        context.block = BlockContext(
            layer_index=self.index,
            batch=device_batch,
            trained=block_weights.experts_lora,
            lora_scales=self.lora_scales,
            forward_only=True,
            projections=BlockProjections(self.projections, projection_arrays, context.device),
        )
        try:
            self._set_others(block_weights.others)
            output = self.model.blocks[self.index].module(*arguments.args, **arguments.kwargs)
        finally:
            self._set_others(originals)
            context.block = BlockContext()
        shared_kv = [cache[SHARED_KV] for cache in caches_that_share_kv(*arguments)]
        return output, shared_kv, slots.keys_and_values[self.index], slots.states[self.index]

    def _set_others(self, arrays: list[mx.array]) -> None:
        for item, array in zip(self.other_refs, arrays, strict=True):
            item.set(array)


def arrange_block(
    model: MlxModel, index: int, matrices: list[StackedMatrix], known_blocks: dict[Hashable, DecodingBlock]
) -> tuple[DecodingBlock, BlockWeights]:
    """Arranges a block with the adapter that is in use, or with those that the pass mixes.

    Its code is taken from `known_blocks`, or added to them.
    """
    adapter = model.adapter
    trained = adapter.tensors(index)
    lora_scales = adapter.layout.lora_scales[index]
    with model.block_loaded(index):
        dora_norms = adapter.dora_norms.get(index, {})

    projections = []
    projection_arrays = []
    for matrix in matrices:
        if model.context.mixed_lora:
            projection, arrays = arrange_mixed(matrix, model.context.mixed_lora, index, model.activation_dtype)
        else:
            projection, arrays = arrange(matrix, trained, lora_scales, dora_norms, model.activation_dtype)
        projections.append(projection)
        projection_arrays.append(arrays)
    linears = model.spec.blocks[index].linears
    experts_scales = {path: scale for path, scale in lora_scales.items() if path not in linears}
    experts_lora = {name: tensor for name, tensor in trained.items() if name.startswith(tuple(experts_scales))}
    block = model.blocks[index]
    other_refs = [item for item in array_refs(block.module) if not isinstance(item.container, LoraLinear)]
    weights = BlockWeights(projection_arrays, experts_lora, [item.get() for item in other_refs])
    mx.eval(tuple(weights))

    signature = (block.signature, tuple(projections), tuple(experts_scales.items()))
    code = DecodingBlock(model, index, tuple(projections), experts_scales, other_refs)
    return known_blocks.setdefault(signature, code), weights
