"""A device, and which of the fast paths it takes."""

from dataclasses import dataclass, replace
from enum import StrEnum

from macft.data.batching.batches import Batcher
from macft.data.batching.packing import COARSE, FINE, LEAST_SHARE, USUAL
from macft.models.architecture import Architecture
from macft.models.blocks import Attention
from macft.models.families.verified import LATENT_HALVES

TILE_HEIGHT = 256
UNPACKED_AT_ONCE = 1 << 22
"""The values of a large matrix that are unpacked for one product, where no kernel multiplies it packed."""
METAL_HEADROOM = 384 << 20
"""Python, the tokenizer and the window server also draw on the GPU's working set."""
FLASH_MAX_HEAD_DIM = 128
METAL_HEAD_DIMS = (64, 72, 80, 96, 128, 256)
"""Those for which Metal needs no score matrix, forward or backward. At 192, its float32 kernel does not load."""


class FastPath(StrEnum):
    """Each has a plain way to take its place, should it fail the device's self-check."""

    QUANTIZED_MATMUL = "fused quantized product with LoRA"
    TRITON = "Triton quantized product with LoRA"
    FUSED_ATTENTION = "fused attention"
    FLASH_ATTENTION = "FlashAttention"
    FUSED_GATED_DELTA = "fused gated delta rule"
    FUSED_OPTIMIZER = "fused optimizer"
    COMPILED_BLOCK = "compiled block"
    CUDA_GRAPHS = "CUDA graphs"


_ONLY_ON = dict.fromkeys((FastPath.QUANTIZED_MATMUL, FastPath.FUSED_GATED_DELTA), "gpu")
_ONLY_ON |= dict.fromkeys((FastPath.TRITON, FastPath.CUDA_GRAPHS), "cuda")


class PassedOver(str):
    """Why a device that is there cannot be used. Unlike one that is absent, it is worth a notice."""


@dataclass(frozen=True)
class Device:
    backend: str
    name: str
    """`cpu`, `cuda:0`, `mps`, or `gpu` for MLX."""
    dtype: str
    budget: int
    """Bytes, of the quantity that `ModelRunner.peak_memory` measures."""
    description: str
    has_flash_attention: bool = False
    upcasts: bool = False
    """Whether activations are float32 beside float16 weights, for a model that overflows float16."""
    fallback_dtype: str | None = None
    """What takes the place of a float16 that was chosen only for its speed, should it overflow."""
    failed: frozenset[FastPath] = frozenset()
    passed_over: tuple[str, ...] = ()
    """Why the cards before this one were not taken."""
    unpacks_from: int | None = None
    """With so many tokens or more, MLX unpacks a quantized matrix before it multiplies."""
    least_share: float = LEAST_SHARE
    has_unlike_ranks: bool = False
    """Whether it shares micro-batches with devices of another kind, and so must round as they do."""

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def activation_dtype(self) -> str:
        return "float32" if self.upcasts else self.dtype

    @property
    def has_left_float16(self) -> bool:
        return self.upcasts or self.dtype == self.fallback_dtype

    @property
    def counts_the_process(self) -> bool:
        """torch has no allocator of its own on a CPU, so there the peak is the process's resident size."""
        return (self.backend, self.name) == ("torch", "cpu")

    def suited_to(self, architecture: Architecture) -> "Device":
        return replace(
            self, upcasts=self.upcasts or (self.dtype == "float16" and architecture.family.overflows_float16)
        )

    def uses(self, path: FastPath) -> bool:
        if path is FastPath.FLASH_ATTENTION and (not self.has_flash_attention or self.activation_dtype == "float32"):
            return False
        return _ONLY_ON.get(path, self.kind) == self.kind and path not in self.failed

    def batcher(self, architecture: Architecture, shift: int) -> Batcher:
        varlen = self.takes_varlen(architecture)
        rounding = USUAL if self.has_unlike_ranks else {"cpu": FINE, "gpu": COARSE}.get(self.kind, USUAL)
        return Batcher(architecture, shift, varlen, rounding=rounding, least_share=self.least_share)

    def multiplies_packed(self, tokens: int) -> bool:
        return self.uses(FastPath.QUANTIZED_MATMUL) and (self.unpacks_from is None or tokens < self.unpacks_from)

    def takes_varlen(self, architecture: Architecture) -> bool:
        family, sizes = (
            architecture.family,
            {block.attention.head_dim for block in architecture.blocks if block.attention},
        )
        is_plain = family.flat and not family.has_sinks and not architecture.attention_cap
        return (
            self.uses(FastPath.FLASH_ATTENTION)
            and is_plain
            and all(size % 8 == 0 and size <= FLASH_MAX_HEAD_DIM for size in sizes)
        )

    def holds_scores(self, architecture: Architecture, attention: Attention, queries: int, keys: int) -> bool:
        """Whether attention of this shape keeps its queries-by-keys matrix for the backward pass."""
        family = architecture.family
        if architecture.attention_cap or self.kind == "mps" or not self.uses(FastPath.FUSED_ATTENTION):
            return True
        if self.backend == "torch":
            return family.is_encoder and not family.flat
        needs_mask = family.is_encoder or (attention.window is not None and keys > attention.window)
        is_unusual = family.has_sinks or family.mlx_halves == LATENT_HALVES or attention.head_dim not in METAL_HEAD_DIMS
        return self.kind == "cpu" or needs_mask or is_unusual
