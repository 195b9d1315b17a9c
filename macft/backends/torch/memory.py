"""The memory that a training step takes on torch. It imports no torch, so a Mac can plan for CUDA."""

from macft.backends.block_sizes import BlockSizes
from macft.backends.devices import DEQUANTIZED_AT_ONCE, Device, FastPath
from macft.backends.memory_model import FLOAT32_BYTES, BatchShape, BlockMemory, MemoryInputs, MemoryModel, TowerPass
from macft.backends.placement import Placement
from macft.backends.tower import QUERIES_IN_A_SLICE, fuses_attention
from macft.models.spec import ModelSpec

# How many arrays of each size autograd holds, as measured.
_CONVOLUTION_COPIES = 4
_SCAN_COPIES = 8
_EXTRA_STREAM_COPIES = 8

_ALLOCATOR_OVERHEAD = {
    "cuda": 0.1,
    "mps": 0.5,  # The driver counts the freed blocks that torch caches.
    "cpu": 0.55,  # glibc's heap fragments between calls of malloc_trim.
}


class TorchMemoryModel(MemoryModel):
    def block_memory(self, setting: MemoryInputs, block: BlockSizes, batch: BatchShape) -> BlockMemory:
        spec = setting.spec
        device = setting.device
        value_bytes = device.activation_bytes
        hidden_size = spec.hidden_size
        tokens = batch.block_slots(spec)

        mlp_saved = tokens * _saved_mlp_arrays(setting, block) * block.intermediate_size * value_bytes
        attention = _attention_memory(device, block, batch)
        recurrence = _CONVOLUTION_COPIES * value_bytes * batch.row_slots * block.convolution_size
        recurrence += _SCAN_COPIES * batch.scan_bytes(block)

        saved = mlp_saved + attention.saved + recurrence
        saved += tokens * _other_saved_bytes_per_token(setting, block)
        saved += (spec.num_residual_streams - 1) * _EXTRA_STREAM_COPIES * tokens * hidden_size * FLOAT32_BYTES
        # Each float32 LoRA matrix is cast for its matmul, except those that the grouped product reads as they are.
        grouped_parameters = 0.0
        if device.uses(FastPath.GROUPED_EXPERTS):
            grouped_parameters = setting.expert_lora_parameters_per_block
        if device.is_half_precision:
            saved += int(value_bytes * (setting.trained_parameters_per_block - grouped_parameters))

        mlp_gradients = 2 if block.is_gated else 1
        mlp_working = tokens * mlp_gradients * block.intermediate_size * value_bytes
        mlp_working += tokens * 3 * hidden_size * FLOAT32_BYTES
        mlp_working += tokens * block.routed * (FLOAT32_BYTES + value_bytes)
        mlp_working += int(FLOAT32_BYTES * grouped_parameters)  # Their gradients, before autograd adds them up.
        # The MLP's saved arrays have been freed by the time that the backward pass reaches attention.
        attention_working = attention.working + recurrence // _CONVOLUTION_COPIES - mlp_saved
        working = max(mlp_working, attention_working)
        if setting.is_quantized:
            working += self.dequantized_bytes(block, device)
        return BlockMemory(saved, working)

    def tower_bytes(self, device: Device, tower: TowerPass) -> int:
        hidden = tower.hidden_values * device.activation_bytes
        intermediate = tower.intermediate_values * device.activation_bytes
        # Rope, and norms that transformers writes out, work on float32 copies.
        hidden_in_float32 = tower.hidden_values * FLOAT32_BYTES
        working = 6 * hidden + 4 * hidden_in_float32 + (4 if tower.shapes.is_gated else 2) * intermediate
        if not fuses_attention(device, tower.shapes):
            working += 3 * tower.score_bytes(QUERIES_IN_A_SLICE)
        if not tower.has_backward:
            return working

        saved_by_block = 8 * hidden + 2 * intermediate
        if tower.shapes.is_gated:  # Gemma 4 also has seven norms in a block, and clips around each linear layer.
            saved_by_block = 20 * hidden + 12 * hidden_in_float32 + 7 * intermediate
        num_blocks = len(tower.shapes.blocks)
        if tower.recomputes:
            return num_blocks * hidden + saved_by_block + working
        return num_blocks * saved_by_block + working

    def materialized_scores(self, spec: ModelSpec, queries: int, keys: int, window: int | None, reach: int = 0) -> int:
        return queries * keys

    def bytes_per_logit(self, setting: MemoryInputs) -> int:
        size = 2 * FLOAT32_BYTES  # The logits and their softmax.
        if setting.device.is_half_precision:
            size += setting.device.activation_bytes
        if setting.spec.logit_cap:
            size += FLOAT32_BYTES
        return size

    def keeps_lm_head_quantized(self, placement: Placement) -> bool:
        return bool(placement.head_slices)

    def dequantizes_lm_head(self, device: Device, placement: Placement) -> bool:
        return bool(placement.head_slices)

    def dequantized_bytes(self, block: BlockSizes, device: Device) -> int:
        values = block.largest_matrix
        if device.uses(FastPath.GROUPED_EXPERTS):  # It dequantizes the experts a tile at a time.
            values = block.largest_linear
        if device.kind == "cpu":  # A CPU dequantizes a large matrix in slices.
            values = min(values, 2 * DEQUANTIZED_AT_ONCE)
        return values * device.activation_bytes

    def allocator_overhead(self, device: Device) -> float:
        return _ALLOCATOR_OVERHEAD[device.kind]


def _saved_mlp_arrays(setting: MemoryInputs, block: BlockSizes) -> int:
    """Counts the arrays of the MLP's intermediate size that autograd saves."""
    if not block.is_gated:
        return 2
    # A gated MLP saves both factors, the activation and the product. The compiler fuses the activation away.
    return 3 if setting.runtime.compile else 4


def _other_saved_bytes_per_token(setting: MemoryInputs, block: BlockSizes) -> int:
    """Counts what the norms, LoRA's inputs and the routing to experts save."""
    value_bytes = setting.device.activation_bytes
    hidden_size = setting.spec.hidden_size
    # transformers' RMS norm works in float32, unless the compiler fuses the casts.
    upcasts_norms = block.has_rms_norms and not setting.runtime.compile
    norm_bytes = FLOAT32_BYTES if upcasts_norms else value_bytes

    size = sum(block.norm_sizes) * norm_bytes
    if norm_bytes != value_bytes:
        size += hidden_size * value_bytes
    lora_inputs = min(2, len(block.norm_sizes)) * hidden_size + block.query_size
    size += lora_inputs * value_bytes
    size += 2 * block.routed * value_bytes
    return size + setting.dropout_bytes_per_token(block)


def _attention_memory(device: Device, block: BlockSizes, batch: BatchShape) -> BlockMemory:
    value_bytes = device.activation_bytes
    if batch.is_varlen:
        qkv_bytes = (block.query_size + 2 * block.key_size) * value_bytes
        query_gradients = batch.tokens * block.query_size * (FLOAT32_BYTES + 4 * value_bytes)
        gathered_keys = batch.key_slots * (2 * qkv_bytes + FLOAT32_BYTES * block.key_size)
        return BlockMemory(saved=batch.tokens * qkv_bytes, working=query_gradients + gathered_keys)

    # Only the CPU's fused kernel takes grouped keys as they are. The others need a copy for each query head.
    takes_grouped_keys = device.kind == "cpu" and not batch.scores
    key_size = block.key_size if takes_grouped_keys else block.query_size
    if batch.scores:  # Attention that is not fused runs in float32.
        value_bytes = FLOAT32_BYTES
    size = 2 * value_bytes * (batch.query_slots * block.query_size + batch.key_slots * key_size)
    size += 2 * FLOAT32_BYTES * batch.scores * block.num_attention_heads
    return BlockMemory(saved=size, working=size)
