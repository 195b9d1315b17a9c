"""The peak memory of a training step: the backend's `MemoryModel` for each block, added up over the model."""

import math
from dataclasses import dataclass, replace

from macft.backends.block_sizes import block_sizes
from macft.backends.devices import DEQUANTIZED_AT_ONCE, Device, FastPath
from macft.backends.memory_model import (
    DEQUANTIZED_SLICES_IN_FLIGHT,
    FLOAT32_BYTES,
    SCAN_CHUNK,
    BatchShape,
    MemoryInputs,
)
from macft.backends.placement import Placement, buffer_bytes, head_bytes, matrix_bytes, place
from macft.backends.registry import backend_of
from macft.backends.runtime_config import RuntimeConfig
from macft.data.batching.batches import SMALL_BATCH_TOKENS, Arrangement
from macft.data.batching.layouts import RowGroup, Varlen, reach_of
from macft.data.batching.prefix_tree import PrefixTree
from macft.data.images.record import is_image_key
from macft.models.spec import ModelSpec
from macft.planning.workload import Workload

MIB = 1 << 20
BYTES_PER_TRAINED_PARAMETER = 4 * FLOAT32_BYTES
"""The weight, its gradient, and Adam's two moments."""
_ADAM_MOMENT_BYTES = 2 * FLOAT32_BYTES
_CHECKPOINT_BYTES_PER_PARAMETER = 3 * FLOAT32_BYTES

# The allocator's overhead on arrays that last for the whole run, as a share of them.
_OVERHEAD_ON_PERSISTENT = 0.04
# torch's CPU kernels are read from disk, or generated, only once they run. oneDNN's cache alone nears 64 MiB.
_KERNEL_CODE = 96 * MIB
# cuBLAS's workspaces, and blocks that the allocator has rounded up.
_CUDA_WORKSPACE = 128 * MIB
# Metal's fused attention works in tiles of at most this many queries and keys in its backward pass.
_METAL_TILE = 1024


@dataclass(frozen=True)
class Footprint:
    """A step's peak memory in bytes, by part. `macft plan --json` prints these fields."""

    weights: int
    adapter_and_optimizer: int
    activations: int
    """The peak of the backward pass: what the forward pass saved, and one block's working arrays."""
    loss: int
    """How far the peak during the loss exceeds `activations`, if at all. The two peaks never coincide."""
    slack: int
    """The allocator's overhead, and for torch on a CPU the process itself."""
    vision_tower: int = 0
    """How far a vision tower takes the peak above the rest. A frozen one runs alone, before the text model loads."""

    @property
    def temporary(self) -> int:
        """What is freed between steps."""
        return self.activations + self.loss

    @property
    def total(self) -> int:
        return self.weights + self.adapter_and_optimizer + self.temporary + self.slack + self.vision_tower


def batch_shape(arrangement: Arrangement, spec: ModelSpec, device: Device) -> BatchShape:
    """Measures a micro-batch, as this device would compute it."""
    row_slots = 0
    chunk_slots = 0
    if arrangement.padded_rows:
        row_count, row_length = arrangement.padded_rows.groups[0].keys.shape
        row_slots = row_count * row_length
        chunk_slots = row_count * math.ceil(row_length / SCAN_CHUNK) * SCAN_CHUNK

    layout = arrangement.layout
    scores = 0
    tiles = 0
    if isinstance(layout, Varlen):
        query_slots = arrangement.size
        key_slots = 0 if layout.keys is None else len(layout.keys)
    else:
        query_slots = sum(group.queries.size for group in layout.groups)
        key_slots = sum(group.keys.size for group in layout.groups)
        scores, tiles = _attention_entries(layout.groups, spec, device)

    return BatchShape(
        tokens=arrangement.size,
        loss_positions=len(arrangement.loss_positions),
        query_slots=query_slots,
        key_slots=key_slots,
        scores=scores,
        is_varlen=isinstance(layout, Varlen),
        tiles=tiles,
        row_slots=row_slots,
        chunk_slots=chunk_slots,
        image_tokens=_image_token_count(arrangement.prefix_tree),
    )


def _image_token_count(tree: PrefixTree) -> int:
    if not any(sequence.images for sequence in tree.sequences):
        return 0
    keys = tree.flatten([sequence.keys for sequence in tree.sequences], tree.token_count)
    return int(is_image_key(keys).sum())


def _attention_entries(row_groups: list[RowGroup], spec: ModelSpec, device: Device) -> tuple[int, int]:
    """Returns `BatchShape`'s `scores` and `tiles`, for these groups, in the block that has most."""
    memory_model = backend_of(device).memory_model
    most_scores = 0
    most_tiles = 0
    for attention in {block.attention for block in spec.blocks if block.attention}:
        scores = 0
        tiles = 0
        for group in row_groups:
            rows, queries = group.queries.shape
            keys = group.keys.shape[1]
            reach = reach_of(group.lookahead) if spec.vision and spec.vision.is_bidirectional_in(attention) else 0
            if device.materializes_scores(spec, attention, queries, keys, reach):
                scores += rows * memory_model.materialized_scores(spec, queries, keys, attention.window, reach)
            elif device.kind == "gpu":
                tiles += rows * min(queries, _METAL_TILE) * min(keys, _METAL_TILE)
        most_scores = max(most_scores, scores)
        most_tiles = max(most_tiles, tiles)
    return most_scores, most_tiles


def footprint(
    workload: Workload, device: Device, runtime: RuntimeConfig, batch: BatchShape, other_tokens: int = 0
) -> Footprint:
    """Predicts the peak for one micro-batch. `other_tokens` are in the micro-batches that are in flight beside it."""
    spec = workload.spec
    placement = place(spec, device, runtime.stream, workload.layers)
    setting = _memory_inputs(workload, device, runtime)
    batches_in_flight = 1 + other_tokens / batch.tokens

    saved, activations = _activation_bytes(workload, setting, placement, batch, batches_in_flight)
    peak_in_loss = saved + _loss_bytes(workload, setting, placement, batch, batches_in_flight)
    loss = max(0, peak_in_loss - activations)

    weights = weight_bytes(spec, workload.bits, device, workload.has_lm_head, placement)
    for layer in workload.fully_trained_layers:
        if layer in workload.layers:  # Its matrices are counted with the adapter.
            weights -= matrix_bytes(spec, layer, None, device)

    adapter = _adapter_bytes(workload, device, runtime)
    slack = _slack(workload, device, persistent=weights + adapter, temporary=activations + loss)
    return _with_tower(Footprint(weights, adapter, activations, loss, slack), workload, device, runtime)


def forward_bytes(workload: Workload, device: Device, runtime: RuntimeConfig, batch: BatchShape) -> int:
    """Bounds the temporary arrays of a pass with no gradient, by what training holds for one block and the loss."""
    spec = workload.spec
    setting = _memory_inputs(workload, device, runtime)
    memory_model = backend_of(device).memory_model
    # The frozen blocks below the lowest trained one run too, and may be of another kind.
    all_sizes = {block_sizes(spec.blocks[layer], spec) for layer in workload.layers}
    blocks = [memory_model.block_memory(setting, sizes, batch) for sizes in all_sizes]
    in_a_block = max(block.saved + block.working for block in blocks)
    placement = place(spec, device, runtime.stream, workload.layers)
    in_the_loss = _loss_bytes(workload, setting, placement, batch, batches_in_flight=1)
    inputs = 2 * batch.hidden_state_bytes(spec, device) + _per_layer_input_bytes(setting, batch)
    return inputs + max(in_a_block, in_the_loss)


def _memory_inputs(workload: Workload, device: Device, runtime: RuntimeConfig) -> MemoryInputs:
    return MemoryInputs(
        workload.spec,
        device,
        runtime,
        is_quantized=bool(workload.bits),
        has_lora=not workload.fully_trained_layers,
        has_dropout=workload.dropout,
        trained_parameters_per_block=workload.trained_parameters / workload.trained_layer_count,
        expert_lora_parameters_per_block=workload.expert_lora_parameters / workload.trained_layer_count,
    )


def _with_tower(text: Footprint, workload: Workload, device: Device, runtime: RuntimeConfig) -> Footprint:
    image_work = workload.image_work
    if not image_work:
        return text
    persistent = image_work.weight_bytes(device)
    temporary = image_work.working_bytes(device, recomputes=runtime.recompute > 0)
    if image_work.is_trained:  # It stays in memory, and takes turns with the micro-batches.
        persistent += text.weights + text.adapter_and_optimizer
        if _shares_host_memory(device):  # The gradients by the features are summed there until the step's end.
            persistent += image_work.float32_bytes(workload.most_image_tokens_in_a_step)
        temporary = max(temporary, text.temporary)
    peak = persistent + temporary + _slack(workload, device, persistent, temporary)
    return replace(text, vision_tower=max(0, peak - text.total))


def _activation_bytes(
    workload: Workload, setting: MemoryInputs, placement: Placement, batch: BatchShape, batches_in_flight: float
) -> tuple[int, int]:
    """Returns what is saved at the end of the forward pass, and the peak of the backward pass."""
    spec = setting.spec
    runtime = setting.runtime
    memory_model = backend_of(setting.device).memory_model
    kinds = [memory_model.block_memory(setting, sizes, batch) for sizes in workload.block_kinds.sizes]

    block_input = batch.hidden_state_bytes(spec, setting.device)
    saved_if_recomputed = block_input
    if runtime.offload and placement.is_fully_resident:
        saved_if_recomputed = 0

    saved = int(batches_in_flight * (2 * block_input + _per_layer_input_bytes(setting, batch)))
    if workload.image_work:
        saved += int(batches_in_flight * workload.image_work.micro_batch_bytes(setting.device, batch))
    if workload.is_pipeline_parallel and setting.device.kind == "cuda":
        # NCCL receives the next stage's gradients and the next inputs into the card's memory, a whole group at once.
        saved += int(batches_in_flight * 2 * block_input)
    peak = saved
    for number, kind in enumerate(workload.block_kinds.kind_of_layer):
        block = kinds[kind]
        saved_by_block = saved_if_recomputed if number < runtime.recompute else block.saved
        # The backward pass meets this block with all below it still saved. A recomputed block is whole again then.
        saved_by_other_batches = int((batches_in_flight - 1) * saved_by_block)
        peak = max(peak, saved + saved_by_other_batches + block.saved + block.working)
        saved += int(batches_in_flight * saved_by_block)

    if runtime.cuda_graphs:  # The pool of the CUDA graphs cannot lend its memory to a larger micro-batch.
        pool = peak * min(batch.tokens, SMALL_BATCH_TOKENS) // batch.tokens
        return saved + pool, peak + pool
    return saved, peak


def _per_layer_input_bytes(setting: MemoryInputs, batch: BatchShape) -> int:
    """Counts Gemma's per-layer embeddings, and the two arrays that they are made from."""
    values_per_token = setting.spec.num_hidden_layers * setting.spec.hidden_size_per_layer_input
    return 3 * batch.tokens * values_per_token * setting.device.activation_bytes


def _loss_bytes(
    workload: Workload, setting: MemoryInputs, placement: Placement, batch: BatchShape, batches_in_flight: float
) -> int:
    spec = setting.spec
    device = setting.device
    memory_model = backend_of(device).memory_model
    # The gradient w.r.t. all hidden states is summed in float32, and then cast.
    hidden_gradient = batch.tokens * spec.hidden_size * (FLOAT32_BYTES + device.activation_bytes)
    if workload.token_labels and placement.is_last:
        return hidden_gradient + _token_head_bytes(workload, batch)
    if not workload.has_lm_head or not placement.is_last:
        return hidden_gradient

    vocab_rows = len(placement.head_slices[0]) if placement.head_slices else spec.vocab_size
    chunk_positions = min(setting.runtime.loss_chunk, batch.loss_positions)
    chunk = chunk_positions * vocab_rows * _bytes_per_logit(workload, setting)
    if spec.weight_sizes.packed_head_bytes and memory_model.dequantizes_lm_head(device, placement):
        values = min(vocab_rows * spec.hidden_size, DEQUANTIZED_SLICES_IN_FLIGHT * DEQUANTIZED_AT_ONCE)
        chunk += values * device.activation_bytes

    # The hidden states at the loss positions and their gradients last from the first chunk to the last.
    hidden_values = batch.loss_positions * spec.hidden_size
    gathered = int(batches_in_flight * hidden_values * (3 * device.activation_bytes + FLOAT32_BYTES))
    weighted_gradients = 3 * FLOAT32_BYTES * hidden_values
    return gathered + max(chunk, weighted_gradients, hidden_gradient)


def _token_head_bytes(workload: Workload, batch: BatchShape) -> int:
    """Counts the float32 arrays of a head on each token: its layers' inputs, its logits, and their gradients."""
    spec = workload.spec
    hidden_arrays = 6 if spec.family.token_head.dense else 2
    # The logits, the log-probabilities and the targets' weights, and two gradients.
    logit_arrays = 5
    values_per_position = hidden_arrays * spec.hidden_size + logit_arrays * workload.token_labels
    return batch.loss_positions * values_per_position * FLOAT32_BYTES


def _bytes_per_logit(workload: Workload, setting: MemoryInputs) -> int:
    memory_model = backend_of(setting.device).memory_model
    if not workload.has_soft_targets:
        return memory_model.bytes_per_logit(setting)
    # Soft targets take no fused kernel and are never compiled, and they keep one more array for a soft cap's slope.
    device = setting.device.without(FastPath.TRITON_LOSS)
    unfused = replace(setting, device=device, runtime=replace(setting.runtime, compile=False))
    return memory_model.bytes_per_logit(unfused) + FLOAT32_BYTES * bool(setting.spec.logit_cap)


def _adapter_bytes(workload: Workload, device: Device, runtime: RuntimeConfig) -> int:
    bytes_per_parameter = BYTES_PER_TRAINED_PARAMETER
    if runtime.offload:
        bytes_per_parameter -= _ADAM_MOMENT_BYTES
    size = workload.local_trained_parameters * bytes_per_parameter
    is_first_stage = workload.stage is not None and workload.stage.rank == 0
    if is_first_stage and device.peak_is_resident_size:  # It gathers each checkpoint from all stages.
        size += _CHECKPOINT_BYTES_PER_PARAMETER * workload.trained_parameters
    return size


def _slack(workload: Workload, device: Device, persistent: int, temporary: int) -> int:
    overhead_on_temporary = backend_of(device).memory_model.allocator_overhead(device)
    slack = int(_OVERHEAD_ON_PERSISTENT * persistent + overhead_on_temporary * temporary)
    if device.peak_is_resident_size:
        return slack + workload.process_bytes + _KERNEL_CODE
    if device.kind == "cuda":
        return slack + _CUDA_WORKSPACE
    return slack


def without_fragmentation(planned: Footprint, device: Device) -> int:
    """Returns what the peak would be if the allocator wasted nothing on a step's temporary arrays."""
    overhead = backend_of(device).memory_model.allocator_overhead(device)
    return planned.total - int(overhead * planned.temporary)


def weight_bytes(spec: ModelSpec, bits: int | None, device: Device, has_lm_head: bool, placement: Placement) -> int:
    """Counts the frozen weights in memory. The rows of `embed_tokens` are read from disk for each batch instead."""
    total = spec.weight_sizes.other_parameters * device.activation_bytes
    for layer in set(placement.layers) - set(placement.streamed):
        total += matrix_bytes(spec, layer, bits, device)
    total += placement.buffers * buffer_bytes(spec, placement, bits, device, has_lm_head)

    if placement.streamed and _shares_host_memory(device):
        total += _rearranging_bytes(spec, placement, bits, device)

    if has_lm_head and placement.is_last and not placement.streams_head:
        stays_quantized = backend_of(device).memory_model.keeps_lm_head_quantized(placement)
        total += head_bytes(spec, device, stays_quantized=stays_quantized)
    return total


def _shares_host_memory(device: Device) -> bool:
    return device.peak_is_resident_size or device.kind in ("gpu", "mps")


def _rearranging_bytes(spec: ModelSpec, placement: Placement, bits: int | None, device: Device) -> int:
    """Counts the host copies of a streamed matrix that its file holds in another layout, while it is rearranged."""
    is_read_from_quantized_cache = bits and not spec.stored_bits
    if not spec.headers or is_read_from_quantized_cache:
        return 0
    largest = 0
    for layer in placement.streamed:
        if spec.blocks[layer].needs_rearranging:
            largest = max(largest, matrix_bytes(spec, layer, bits, device))
    return 4 * largest // 3  # Two copies of its largest matrix, which is at most about two thirds of a block.
