"""The peak memory of a step, counted from the arrays that each backend holds. docs/memory.md explains the terms."""

from dataclasses import dataclass

from macft.backends.devices import TILE_HEIGHT, UNPACKED_AT_ONCE, Device
from macft.backends.model_runner import RuntimeConfig
from macft.backends.placement import Placement, buffer_bytes, head_bytes, matrix_bytes, place
from macft.data.batching.batches import SMALL_BATCH_TOKENS, Arrangement
from macft.data.batching.layouts import RowGroup, Varlen, tiles
from macft.models.architecture import Architecture
from macft.models.blocks import Attention
from macft.planning.block_sizes import BlockSizes
from macft.planning.workload import Workload

MIB = 1 << 20
_SLACK_ON_LASTING = 0.04
# On a step's own arrays. MLX allocates ahead of the work that frees, and a CPU's heap makes holes between trims.
# MPS's driver counts the freed blocks that torch keeps.
_SLACK_ON_PASSING = {"mlx": 0.18, "torch": 0.1, "heap": 0.55, "mps": 0.5}
# torch's kernels are read from disk, or generated, only once they run.
_KERNEL_CODE = 64 * MIB
# cuBLAS's workspaces, and blocks that the allocator has rounded up.
_CUDA_WORKSPACE = 128 * MIB
_METAL_TILE = 1024
_BYTES_PER_TILE_ENTRY = 16  # Four arrays of float32.
_CHUNK = 64
_MLX_SLICES_AHEAD = 4
# How many arrays of each size a backward pass holds at once, as measured.
_MLX_ROUTED_COPIES, _MLX_CONVOLVED_COPIES, _MLX_SCAN_COPIES, _TORCH_SCAN_COPIES = 3, 5, 6, 8


@dataclass(frozen=True)
class BatchShape:
    """The sizes in a micro-batch that memory depends on."""

    tokens: int
    loss_positions: int
    query_slots: int
    key_slots: int
    scores: int
    """Entries of the attention matrices that are held, for one head."""
    is_varlen: bool
    tiles: int = 0
    """Entries of the tiles in which Metal's fused attention works on its way back, for one head."""
    row_slots: int = 0
    """Of the padded rows, where blocks or their recurrences see such."""
    chunk_slots: int = 0
    """The same, with each row filled up to whole chunks."""


@dataclass(frozen=True)
class Footprint:
    weights: int
    adapter_and_optimizer: int
    activations: int
    loss: int
    """What the loss needs beyond one layer's backward pass, which never runs at the same time."""
    slack: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def shape_of(arranged: Arrangement, architecture: Architecture, device: Device) -> BatchShape:
    layout, size, loss_positions = arranged.layout, arranged.size, len(arranged.loss_positions)
    count, length = arranged.rows.groups[0].keys.shape if arranged.rows else (0, 0)
    rows = {"row_slots": count * length, "chunk_slots": count * -(-length // _CHUNK) * _CHUNK}
    if isinstance(layout, Varlen):
        return BatchShape(size, loss_positions, size, 0 if layout.keys is None else len(layout.keys), 0, True, **rows)

    def held(group: RowGroup, attention: Attention) -> int:
        (rows, queries), keys = group.queries.shape, group.keys.shape[1]
        if not device.holds_scores(architecture, attention, queries, keys):
            return 0
        if device.backend == "torch" or architecture.family.is_encoder or not architecture.family.flat:
            return rows * queries * keys
        strips = tiles(queries, keys, attention.window, TILE_HEIGHT)
        return rows * sum((q.stop - q.start) * (k.stop - k.start) for q, k in strips)

    def tiled(group: RowGroup, attention: Attention) -> int:
        (rows, queries), keys = group.queries.shape, group.keys.shape[1]
        is_fused = device.kind == "gpu" and not device.holds_scores(architecture, attention, queries, keys)
        return rows * min(queries, _METAL_TILE) * min(keys, _METAL_TILE) if is_fused else 0

    groups, kinds = layout.groups, {block.attention for block in architecture.blocks if block.attention}
    scores, in_tiles = (
        max((sum(entries(group, kind) for group in groups) for kind in kinds), default=0) for entries in (held, tiled)
    )
    slots = sum(group.queries.size for group in groups), sum(group.keys.size for group in groups)
    return BatchShape(size, loss_positions, *slots, scores, is_varlen=False, tiles=in_tiles, **rows)


def footprint(work: Workload, device: Device, runtime: RuntimeConfig, shape: BatchShape, others: int = 0) -> Footprint:
    """`others` are the tokens of the micro-batches that are under way beside this one."""
    architecture, count = work.architecture, _mlx_layer if device.backend == "mlx" else _torch_layer
    (kinds, order), placement = work.blocks, place(architecture, device, runtime.stream, work.layers)
    layers = [count(work, sizes, device, runtime, shape) for sizes in kinds]
    layer_input, copies = _stream_bytes(architecture, device, shape), 1 + others / shape.tokens
    offloads_inputs = runtime.offload and placement.is_whole
    # The backward pass meets each layer with those below it still held. If recomputed, it holds what a kept one does.
    held = activations = int(copies * (2 * layer_input + _per_layer_inputs(architecture, device, shape)))
    for number, layer in enumerate(map(layers.__getitem__, order)):
        kept = layer.kept if number >= runtime.recompute else 0 if offloads_inputs else layer_input
        activations = max(activations, held + int((copies - 1) * kept) + layer.kept + layer.working)
        held += int(copies * kept)
    if runtime.graphs:  # Their pool cannot lend its memory to a larger micro-batch.
        pool = activations * min(shape.tokens, SMALL_BATCH_TOKENS) // shape.tokens
        held, activations = held + pool, activations + pool
    weights = weight_bytes(architecture, work.bits, device, work.has_lm_head, placement)
    weights -= sum(
        matrix_bytes(architecture, index, None, device) for index in work.whole_layers if index in work.layers
    )
    adapter = work.own_parameters * (8 if runtime.offload else 16)
    if work.stage and not work.stage.rank and device.counts_the_process:  # It gathers each checkpoint.
        adapter += 12 * work.trained_parameters
    loss = max(0, held + _loss(work, device, runtime, placement, shape, copies) - activations)
    return Footprint(weights, adapter, activations, loss, _slack(work, device, weights + adapter, activations + loss))


def without_holes(planned: Footprint) -> int:
    """The resident size of torch on a CPU if its heap wasted nothing."""
    return planned.total - int(_SLACK_ON_PASSING["heap"] * (planned.activations + planned.loss))


def _slack(work: Workload, device: Device, lasting: int, passing: int) -> int:
    fixed = _CUDA_WORKSPACE if device.kind == "cuda" else 0
    if device.counts_the_process:
        fixed = work.process_bytes + _KERNEL_CODE
    share = _SLACK_ON_PASSING[
        "heap" if device.counts_the_process else "mps" if device.kind == "mps" else device.backend
    ]
    return fixed + int(_SLACK_ON_LASTING * lasting + share * passing)


def weight_bytes(
    architecture: Architecture, bits: int | None, device: Device, has_lm_head: bool, placement: Placement
) -> int:
    """The tables of token embeddings are not counted: they stay in their file."""
    total = architecture.weight_sizes.plain * _width(device)
    total += sum(
        matrix_bytes(architecture, index, bits, device) for index in {*placement.layers} - {*placement.streamed}
    )
    total += placement.buffers * buffer_bytes(architecture, placement, bits, device, has_lm_head)
    if placement.streamed and (device.counts_the_process or device.kind in ("gpu", "mps")):
        total += _rearranging_bytes(architecture, placement, bits, device)
    if not has_lm_head or not placement.is_last or placement.streams_head:
        return total
    stays_packed = device.backend == "mlx" or bool(placement.head_slices)
    return total + head_bytes(architecture, device, stays_packed=stays_packed)


def _rearranging_bytes(architecture: Architecture, placement: Placement, bits: int | None, device: Device) -> int:
    """A matrix that its file holds in another form is read whole, and rearranged on its way to a buffer."""
    if not architecture.checkpoint or (bits and not architecture.stored_bits):
        return 0
    blocks = (index for index in placement.streamed if architecture.blocks[index].needs_rearranging)
    return max((4 * matrix_bytes(architecture, index, bits, device) // 3 for index in blocks), default=0)


@dataclass(frozen=True)
class _Layer:
    kept: int
    """From its forward pass until its backward pass."""
    working: int
    """During its backward pass, beyond that."""


def _torch_layer(
    work: Workload, sizes: BlockSizes, device: Device, runtime: RuntimeConfig, shape: BatchShape
) -> _Layer:
    architecture, width, hidden, inner = work.architecture, _width(device), work.architecture.hidden_size, sizes.inner
    heads, query, key = _attention_widths(sizes)
    tokens = _slots(architecture, shape)
    # transformers' RMS norm works in float32.
    norm_width = width if not sizes.has_rms_norms or runtime.compile else 4

    # Each norm keeps its input, and each LoRA its own. A gated MLP keeps both factors, the activation and the product.
    mlp = (4 if sizes.is_gated else 2) - (1 if runtime.compile and sizes.is_gated else 0)
    per_token = sum(sizes.norms) * norm_width + width * (min(2, len(sizes.norms)) * hidden + query + mlp * inner)
    per_token += (hidden * width if norm_width != width else 0) + 2 * width * sizes.routed
    per_token += (width + 1) * sizes.inputs if work.dropout else 0
    if shape.is_varlen:
        attention = shape.tokens * (query + 2 * key) * width
        attention_work = shape.tokens * query * (4 + 4 * width) + shape.key_slots * (
            2 * (query + 2 * key) * width + 4 * key
        )
    else:
        spread_key = key if device.kind == "cpu" and not shape.scores else query
        attention = 2 * (4 if shape.scores else width) * (shape.query_slots * query + shape.key_slots * spread_key)
        attention += shape.scores * heads * 8
        attention_work = attention
    mixing = 4 * width * shape.row_slots * sizes.convolved + _TORCH_SCAN_COPIES * _scan_bytes(sizes, shape)
    kept = tokens * per_token + attention + mixing + (architecture.streams - 1) * 8 * tokens * hidden * 4
    if width < 4:
        kept += width * work.trained_parameters // work.trained_layers

    mlp_work = tokens * ((2 if sizes.is_gated else 1) * inner * width + 3 * hidden * 4 + sizes.routed * (4 + width))
    unpacked = sizes.largest_matrix * width if work.bits else 0
    unpacked = min(unpacked, 2 * UNPACKED_AT_ONCE * width) if device.kind == "cpu" else unpacked
    return _Layer(kept, max(mlp_work, attention_work + mixing // 4 - tokens * mlp * inner * width) + unpacked)


def _mlx_layer(work: Workload, sizes: BlockSizes, device: Device, runtime: RuntimeConfig, shape: BatchShape) -> _Layer:
    architecture, width, hidden = work.architecture, _width(device), work.architecture.hidden_size
    heads, query, key = _attention_widths(sizes)
    kept = _stream_bytes(architecture, device, shape) + shape.tokens * width * sizes.replayed
    # The backward pass is one graph, in which each linear layer's input, and both its gradients, may be alive at once.
    per_token = width * (4 * sizes.inner + 6 * hidden * architecture.streams + _MLX_ROUTED_COPIES * sizes.routed)
    per_token += (width + 1) * sizes.inputs if work.dropout else 0
    # The backward pass attends in float32, on copies of the queries, keys and values.
    attention = 4 * (2 * shape.query_slots * query + 4 * shape.key_slots * key)
    attention += int(shape.scores * heads * 4 * (3 if architecture.attention_cap else 2))
    if runtime.keeps_attention and shape.scores:  # Then its weights are among what is kept.
        kept += 4 * (shape.scores * heads + shape.query_slots * query)
        attention -= 4 * shape.scores * heads
    attention += shape.tiles * heads * _BYTES_PER_TILE_ENTRY
    mixing = _MLX_CONVOLVED_COPIES * width * shape.row_slots * sizes.convolved + _MLX_SCAN_COPIES * _scan_bytes(
        sizes, shape
    )
    # A CPU unpacks before it multiplies, and MLX allocates far ahead of the work.
    is_fp8 = architecture.weight_sizes.has_fp8
    unpacked = mlx_unpacked_bytes(sizes, device) if (work.bits and device.kind == "cpu") or is_fp8 else 0
    unpacked += sizes.expert_parameters * width * is_fp8
    lora = 12 * work.trained_parameters // work.trained_layers
    return _Layer(kept, _slots(architecture, shape) * per_token + attention + mixing + unpacked + lora)


def mlx_unpacked_bytes(sizes: BlockSizes, device: Device) -> int:
    return _width(device) * (sizes.small_matrices + min(sizes.largest_matrix, _MLX_SLICES_AHEAD * UNPACKED_AT_ONCE))


def _attention_widths(sizes: BlockSizes) -> tuple[int, int, int]:
    """The number of heads, and the widths of the queries and the keys."""
    given = sizes.attention
    return (
        (given.heads, given.heads * given.head_dim, given.num_key_value_heads * given.head_dim) if given else (0, 0, 0)
    )


def _scan_bytes(sizes: BlockSizes, shape: BatchShape) -> int:
    """One float32 copy of what a chunked scan makes: for each token and head its values, and a share of a state."""
    state = sizes.recurrence
    if not state:
        return 0
    if state.value_size == 1:  # The first Mamba is not chunked, and holds a state for each token.
        return 4 * shape.row_slots * state.heads * state.key_size
    return (
        4
        * shape.chunk_slots
        * state.heads
        * (_CHUNK + state.value_size + state.key_size * state.value_size // _CHUNK // 2)
    )


def _slots(architecture: Architecture, shape: BatchShape) -> int:
    return shape.tokens if architecture.family.flat else max(shape.tokens, shape.row_slots)


def _stream_bytes(architecture: Architecture, device: Device, shape: BatchShape) -> int:
    return _slots(architecture, shape) * architecture.hidden_size * architecture.streams * _width(device)


def _per_layer_inputs(architecture: Architecture, device: Device, shape: BatchShape) -> int:
    """Gemma's inputs for each block, and the rows that they are made from."""
    width = architecture.num_layers * architecture.per_layer_width
    return int(3 * shape.tokens * width * _width(device))


def _loss(
    work: Workload, device: Device, runtime: RuntimeConfig, placement: Placement, shape: BatchShape, copies: float
) -> int:
    architecture, width = work.architecture, _width(device)
    scattered = shape.tokens * architecture.hidden_size * (4 + width)
    if not work.has_lm_head or not placement.is_last:
        return scattered
    # The logits and their softmax in float32, and a narrow copy of one of them.
    per_logit = 8 + (width if width < 4 else 0) + (4 if architecture.logit_cap else 0)
    if device.backend == "mlx":  # Compiled, the steps between them are fused. If not, each has an array.
        per_logit = 8 + (width if width < 4 else 0) if runtime.compile else per_logit + 5
    height = len(placement.head_slices[0]) if placement.head_slices else architecture.vocab_size
    chunk = min(runtime.loss_chunk, shape.loss_positions) * height * per_logit
    unpacks = device.kind == "cpu" if device.backend == "mlx" else bool(placement.head_slices)
    if architecture.weight_sizes.packed_head_bytes and unpacks:
        chunk += min(height * architecture.hidden_size, _MLX_SLICES_AHEAD * UNPACKED_AT_ONCE) * width
    rows = shape.loss_positions * architecture.hidden_size
    return int(copies * rows * (3 * width + 4)) + max(chunk, rows * 12, scattered)


def _width(device: Device) -> int:
    return 4 if device.activation_dtype == "float32" else 2
