"""The memory that a training step takes on MLX. It imports no MLX, so any machine can plan for a Mac."""

import os

from macft.backends.block_sizes import BlockSizes
from macft.backends.devices import DEQUANTIZED_AT_ONCE, TILE_HEIGHT, Device, FastPath
from macft.backends.memory_model import (
    DEQUANTIZED_SLICES_IN_FLIGHT,
    FLOAT32_BYTES,
    BatchShape,
    BlockMemory,
    MemoryInputs,
    MemoryModel,
    TowerPass,
)
from macft.backends.placement import Placement
from macft.backends.tower import QUERIES_IN_A_SLICE, fuses_attention
from macft.data.batching.layouts import tiles
from macft.models.spec import ModelSpec

# How many arrays of each size the backward pass holds at once, as measured.
_ROUTED_COPIES = 3
_CONVOLUTION_COPIES = 5
_SCAN_COPIES = 6
# Metal's fused attention works on four float32 arrays for each tile in its backward pass.
_BYTES_PER_TILE_ENTRY = 4 * FLOAT32_BYTES
_METAL_TILE = 1024


class MlxMemoryModel(MemoryModel):
    def block_memory(self, setting: MemoryInputs, block: BlockSizes, batch: BatchShape) -> BlockMemory:
        spec = setting.spec
        device = setting.device
        value_bytes = device.activation_bytes

        # The tape keeps the block's input, LoRA's products with A, and the linear outputs that are read again.
        saved = batch.hidden_state_bytes(spec, device)
        saved += batch.tokens * value_bytes * (block.saved_outputs + setting.low_rank_size(block))

        # The backward pass is one graph, in which each linear layer's input and both its gradients may be alive.
        hidden_values = spec.hidden_size * spec.num_residual_streams
        values_per_token = 4 * block.intermediate_size + 6 * hidden_values + _ROUTED_COPIES * block.routed
        if not setting.runtime.compile:  # The activation's and the norms' intermediate results are then arrays too.
            values_per_token += block.intermediate_size + 2 * hidden_values
        bytes_per_token = value_bytes * values_per_token + setting.dropout_bytes_per_token(block)
        working = batch.block_slots(spec) * bytes_per_token

        # The backward pass attends in float32, on copies of the queries, keys and values.
        queries = batch.query_slots * block.query_size
        keys = batch.key_slots * block.key_size
        working += FLOAT32_BYTES * (2 * queries + 4 * keys)
        score_bytes = FLOAT32_BYTES * batch.scores * block.num_attention_heads
        working += 2 * score_bytes
        if spec.attention_cap:
            working += score_bytes
        working += batch.tiles * block.num_attention_heads * _BYTES_PER_TILE_ENTRY

        working += _CONVOLUTION_COPIES * value_bytes * batch.row_slots * block.convolution_size
        working += _SCAN_COPIES * batch.scan_bytes(block)

        # A CPU dequantizes a matrix before it multiplies, and so does any device for FP8.
        has_fp8 = spec.weight_sizes.has_fp8
        if has_fp8 or (setting.is_quantized and device.kind == "cpu"):
            working += self.dequantized_bytes(block, device)
        if has_fp8:
            working += block.expert_parameters * value_bytes

        # The block's trained tensors, their new gradient, and its sum with the old one.
        working += int(3 * FLOAT32_BYTES * setting.trained_parameters_per_block)
        return BlockMemory(saved, working)

    def tower_bytes(self, device: Device, tower: TowerPass) -> int:
        # The numbers of arrays are as measured.
        hidden = tower.hidden_values * device.activation_bytes
        hidden_in_float32 = tower.hidden_values * FLOAT32_BYTES
        intermediate = tower.intermediate_values * device.activation_bytes
        is_fused = fuses_attention(device, tower.shapes)
        if tower.has_backward:
            scores = (
                4 * tower.score_bytes(_METAL_TILE, _METAL_TILE) if is_fused else 3 * tower.score_bytes(tower.patches)
            )
            block_inputs = len(tower.shapes.blocks) * hidden
            in_mlp = (20 if tower.shapes.is_clipped else 8) * intermediate
            # A block's backward pass is one graph. How far MLX allocates ahead in it varies from step to step.
            allocated_ahead = 6 * (hidden + hidden_in_float32)
            return block_inputs + 14 * (hidden + hidden_in_float32) + in_mlp + scores + allocated_ahead

        in_mlp = 3 * hidden + (6 if tower.shapes.is_gated else 4) * intermediate
        if not device.uses(FastPath.COMPILED_BLOCK) or "MLX_DISABLE_COMPILE" in os.environ:
            in_mlp += 3 * intermediate  # The activation's intermediate results are then arrays too.
        in_attention = 4 * (hidden + hidden_in_float32)
        if is_fused:  # The whole block is then one graph.
            return in_mlp + in_attention
        return max(in_mlp, in_attention + 3 * tower.score_bytes(QUERIES_IN_A_SLICE))

    def materialized_scores(self, spec: ModelSpec, queries: int, keys: int, window: int | None, reach: int = 0) -> int:
        family = spec.family
        if family.is_encoder or not family.runs_on_distinct_tokens:
            return queries * keys
        # Causal attention is tiled, and leaves out what the mask hides from a whole tile.
        count = 0
        for query_slice, key_slice in tiles(queries, keys, window, TILE_HEIGHT, reach):
            count += (query_slice.stop - query_slice.start) * (key_slice.stop - key_slice.start)
        return count

    def bytes_per_logit(self, setting: MemoryInputs) -> int:
        size = 2 * FLOAT32_BYTES  # The logits and their softmax.
        if setting.device.is_half_precision:
            size += setting.device.activation_bytes
        if setting.runtime.compile:  # The operations between those arrays are fused.
            return size
        size += FLOAT32_BYTES + 1  # One more intermediate result, and the targets' mask.
        if setting.spec.logit_cap:
            size += FLOAT32_BYTES
        return size

    def keeps_lm_head_quantized(self, placement: Placement) -> bool:
        return True

    def dequantizes_lm_head(self, device: Device, placement: Placement) -> bool:
        return device.kind == "cpu"

    def dequantized_bytes(self, block: BlockSizes, device: Device) -> int:
        in_slices = min(block.largest_matrix, DEQUANTIZED_SLICES_IN_FLIGHT * DEQUANTIZED_AT_ONCE)
        return device.activation_bytes * (block.small_matrix_parameters + in_slices)

    def allocator_overhead(self, device: Device) -> float:
        return 0.18  # MLX allocates ahead of the work that frees.
