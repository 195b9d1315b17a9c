"""`MemoryModel`: how many bytes a backend's arrays take in a training step. The planner adds these up to a peak.

The counts follow the arrays that each backend really holds. `python -m benchmarks.memory` compares them with
measured peaks.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace

from macft.backends.block_sizes import BlockSizes
from macft.backends.devices import Device
from macft.backends.placement import Placement
from macft.backends.runtime_config import RuntimeConfig
from macft.models.spec import ModelSpec
from macft.models.vision.shapes import TowerShapes

FLOAT32_BYTES = 4
SCAN_CHUNK = 64
"""The tokens in a chunk of a recurrence that is computed chunk by chunk."""
DEQUANTIZED_SLICES_IN_FLIGHT = 4
"""MLX allocates ahead of the work that frees, so about this many dequantized slices of a matrix are alive at once."""


@dataclass(frozen=True)
class BatchShape:
    """The sizes in a micro-batch that memory depends on. A slot is a position in a padded array."""

    tokens: int
    """Distinct tokens, after shared prefixes are merged and the count is rounded up."""
    loss_positions: int
    query_slots: int
    """The queries that attention is given, with their padding."""
    key_slots: int
    """The keys that are gathered for attention, with their padding. A shared token counts once for each row."""
    scores: int
    """Entries of the attention matrices that are materialized, for one head."""
    is_varlen: bool
    """Whether attention takes unpadded sequences, as FlashAttention does."""
    tiles: int = 0
    """Entries of the tiles in which Metal's fused attention works in its backward pass, for one head."""
    row_slots: int = 0
    """The size of the padded rows, for a model whose blocks or recurrences need such rows."""
    chunk_slots: int = 0
    """The same, with each row padded to a multiple of `SCAN_CHUNK`."""
    image_tokens: int = 0
    """Those of the `tokens` that stand for images, and so come with features."""

    def repeated(self, count: int) -> "BatchShape":
        """Returns the shape of a micro-batch with `count` times as many rows like these."""
        sizes = {name: count * size for name, size in asdict(self).items() if name != "is_varlen"}
        return replace(self, **sizes)

    def block_slots(self, spec: ModelSpec) -> int:
        """Counts the positions that a block computes."""
        if spec.family.runs_on_distinct_tokens:
            return self.tokens
        return max(self.tokens, self.row_slots)

    def hidden_state_bytes(self, spec: ModelSpec, device: Device) -> int:
        """Returns the size of the hidden states that go from one block to the next."""
        values = self.block_slots(spec) * spec.hidden_size * spec.num_residual_streams
        return values * device.activation_bytes

    def scan_bytes(self, block: BlockSizes) -> int:
        """Returns the size of one float32 copy of a chunked scan's intermediate results."""
        recurrence = block.recurrence
        if not recurrence:
            return 0
        if recurrence.value_size == 1:  # The first Mamba is not chunked, and holds a state for each token.
            return FLOAT32_BYTES * self.row_slots * recurrence.heads * recurrence.key_size
        # Each token and head has its scores within the chunk, its values, and a share of the chunk's state.
        state_share = recurrence.key_size * recurrence.value_size // SCAN_CHUNK // 2
        values_per_head = SCAN_CHUNK + recurrence.value_size + state_share
        return FLOAT32_BYTES * self.chunk_slots * recurrence.heads * values_per_head


@dataclass(frozen=True)
class MemoryInputs:
    """What a block's memory depends on, apart from its own sizes and the micro-batch's."""

    spec: ModelSpec
    device: Device
    runtime: RuntimeConfig
    is_quantized: bool
    has_lora: bool
    has_dropout: bool
    trained_parameters_per_block: float
    expert_lora_parameters_per_block: float
    """Those of them that are LoRA's on experts."""

    def low_rank_size(self, block: BlockSizes) -> int:
        """Estimates the sum of the ranks of the block's linear layers, from the number of trained parameters."""
        if not self.has_lora or not block.lora_parameters_per_rank:
            return 0
        return int(block.num_linears * self.trained_parameters_per_block / block.lora_parameters_per_rank)

    def dropout_bytes_per_token(self, block: BlockSizes) -> int:
        """LoRA's dropout keeps each linear layer's dropped input, and a mask of one byte for each value."""
        if not self.has_dropout:
            return 0
        return (self.device.activation_bytes + 1) * block.linear_inputs


@dataclass(frozen=True)
class BlockMemory:
    saved: int
    """Bytes that are held from the block's forward pass until its backward pass."""
    working: int
    """Further bytes that are held during its backward pass."""


@dataclass(frozen=True)
class TowerPass:
    """One tile's way through a vision tower."""

    shapes: TowerShapes
    patches: int
    has_backward: bool
    recomputes: bool

    @property
    def hidden_values(self) -> int:
        return self.patches * self.shapes.hidden_size

    @property
    def intermediate_values(self) -> int:
        return self.patches * self.shapes.intermediate_size

    def score_bytes(self, queries: int, keys: int | None = None) -> int:
        """Counts all heads' float32 scores, for at most this many queries and keys."""
        pairs = min(queries, self.patches) * min(keys or self.patches, self.patches)
        return FLOAT32_BYTES * self.shapes.num_attention_heads * pairs


class MemoryModel(ABC):
    """Counts the bytes that one backend holds, from shapes alone."""

    @abstractmethod
    def block_memory(self, setting: MemoryInputs, block: BlockSizes, batch: BatchShape) -> BlockMemory:
        """Counts the activations of one block that is not recomputed."""

    @abstractmethod
    def tower_bytes(self, device: Device, tower: TowerPass) -> int:
        """Counts the most that a vision tower holds beside its weights."""

    @abstractmethod
    def materialized_scores(self, spec: ModelSpec, queries: int, keys: int, window: int | None, reach: int = 0) -> int:
        """Counts the attention scores of one row and one head, where attention is not fused. See `tiles`."""

    @abstractmethod
    def bytes_per_logit(self, setting: MemoryInputs) -> int:
        """Counts what the loss holds for each logit of a chunk."""

    @abstractmethod
    def keeps_lm_head_quantized(self, placement: Placement) -> bool:
        """Tells whether an lm_head that is stored quantized stays so in memory."""

    @abstractmethod
    def dequantizes_lm_head(self, device: Device, placement: Placement) -> bool:
        """Tells whether the loss dequantizes slices of a quantized lm_head, and does not multiply them as they are."""

    @abstractmethod
    def dequantized_bytes(self, block: BlockSizes, device: Device) -> int:
        """Counts a block's dequantized matrices that are alive at once, where no kernel multiplies them quantized."""

    @abstractmethod
    def allocator_overhead(self, device: Device) -> float:
        """Returns what the allocator holds beyond a step's temporary arrays, as a share of them."""
