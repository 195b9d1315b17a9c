"""`Device`: where a model runs, in which dtype, with how much memory, and on which fast paths."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from macft.data.batching.batches import Batcher
from macft.data.batching.padding import COARSE, FINE, USUAL
from macft.data.batching.prefix_tree import MIN_PREFIX_SAVING
from macft.errors import is_importable
from macft.models.blocks import Attention
from macft.models.configs import setting
from macft.models.families.verified import LATENT_HALVES
from macft.models.spec import ModelSpec

TILE_HEIGHT = 256
"""The queries in a tile of MLX's attention, where it is not fused."""
DEQUANTIZED_AT_ONCE = 1 << 22
"""How many values of a large matrix are dequantized for one matmul, where no kernel multiplies it quantized."""
METAL_RESERVED_BYTES = 384 << 20
"""Bytes of the GPU's working set that are left to Python, the tokenizer and the window server."""
FLASH_MAX_HEAD_DIM = 128
METAL_HEAD_DIMS = (64, 72, 80, 96, 128, 256)
"""Metal's attention is fused, forward and backward, at these sizes. At 192, its float32 kernel does not load."""


class FastPath(StrEnum):
    """An optimized kernel or mode. If it fails the device's self-check, a plain implementation takes its place."""

    QUANTIZED_MATMUL = "fused quantized matmul with LoRA"
    TRITON = "Triton quantized matmul with LoRA"
    FUSED_LORA = "fused LoRA update"
    FUSED_ATTENTION = "fused attention"
    FLASH_ATTENTION = "FlashAttention"
    FUSED_GATED_DELTA = "fused gated delta rule"
    FUSED_OPTIMIZER = "fused optimizer"
    COMPILED_BLOCK = "compiled block"
    CUDA_GRAPHS = "CUDA graphs"
    TRITON_LOSS = "Triton cross-entropy"
    GROUPED_EXPERTS = "grouped experts with LoRA"
    FLA_GATED_DELTA = "flash-linear-attention's gated delta rule"
    FLA_KDA = "flash-linear-attention's KDA"
    MAMBA_SCAN = "mamba-ssm's Mamba scan"
    MAMBA2_SCAN = "mamba-ssm's Mamba-2 scan"
    CAUSAL_CONV1D = "causal-conv1d's convolution"
    DECODING_STEP = "decoding step"
    COMPILED_DECODING = "compiled decoding step"


_REQUIRED_DEVICE_KIND = {
    FastPath.QUANTIZED_MATMUL: "gpu",
    FastPath.FUSED_GATED_DELTA: "gpu",
    FastPath.COMPILED_DECODING: "gpu",
    FastPath.TRITON: "cuda",
    FastPath.TRITON_LOSS: "cuda",
    FastPath.CUDA_GRAPHS: "cuda",
}
# Metal compiles a block anew for each shape, so it gets few. A CPU pays only for padding, so it gets little.
_SHAPE_ROUNDING = {"gpu": COARSE, "cpu": FINE}


class KernelPackage(NamedTuple):
    """An optional package of CUDA kernels, which transformers' code for some families can call."""

    name: str
    module: str
    speeds_up: str | None
    """The models that gain so much from it that its absence is worth a notice."""
    pip_flags: str = ""

    @property
    def install_command(self) -> str:
        return f"pip install {self.name} {self.pip_flags}".strip()

    def is_installed(self) -> bool:
        return is_importable(self.module)


_FLA = KernelPackage("flash-linear-attention", "fla", "Qwen3.5 and other models with gated delta layers")
_MAMBA_SSM = KernelPackage("mamba-ssm", "mamba_ssm", "Nemotron-H and other Mamba models", "--no-build-isolation")
KERNEL_PACKAGES = {
    FastPath.FLA_GATED_DELTA: _FLA,
    FastPath.FLA_KDA: _FLA,
    FastPath.MAMBA_SCAN: _MAMBA_SSM,
    FastPath.MAMBA2_SCAN: _MAMBA_SSM,
    FastPath.CAUSAL_CONV1D: KernelPackage("causal-conv1d", "causal_conv1d", speeds_up=None),
}
MODEL_PATHS = frozenset({FastPath.GROUPED_EXPERTS, *KERNEL_PACKAGES})
"""CUDA's fast paths for layers that only some models have. They are slow to compile, so only such models check them."""


def fast_paths_for(spec: ModelSpec) -> frozenset[FastPath]:
    """Returns those of `MODEL_PATHS` that this model's layers could take."""
    paths = set()
    if any(block.experts for block in spec.blocks):
        paths.add(FastPath.GROUPED_EXPERTS)
    if not any(block.has_convolution_or_recurrence for block in spec.blocks):
        return frozenset(paths)
    paths.add(FastPath.CAUSAL_CONV1D)
    recurrences = {block.recurrence for block in spec.blocks if block.recurrence}
    if setting(spec.config, "linear_num_value_heads"):
        paths.add(FastPath.FLA_GATED_DELTA)
    elif setting(spec.config, "linear_head_dim", "short_conv_kernel_size"):
        paths.add(FastPath.FLA_KDA)
    elif any(recurrence.value_size == 1 for recurrence in recurrences):
        paths.add(FastPath.MAMBA_SCAN)
    elif recurrences:
        paths.add(FastPath.MAMBA2_SCAN)
    return frozenset(paths)


class UnusableDevice(str):
    """The reason why a device that is present cannot be used. Unlike an absent device, it is worth a notice."""


@dataclass(frozen=True)
class Device:
    backend: str
    name: str
    """`cpu`, `cuda:0`, `mps`, or `gpu`, which is MLX's name for Metal."""
    dtype: str
    """The dtype of the frozen weights."""
    budget: int
    """The memory that a run may use, in bytes. A peak above it counts as running out of memory."""
    description: str
    has_flash_attention: bool = False
    upcasts: bool = False
    """Whether activations are float32 beside float16 weights, for a model that overflows float16."""
    fallback_dtype: str | None = None
    """The dtype to change to if float16, chosen only for its speed, overflows."""
    failed: frozenset[FastPath] = frozenset()
    """The fast paths that failed the self-check."""
    model_paths: frozenset[FastPath] = frozenset()
    """Those of `MODEL_PATHS` that the model wants and this machine has. The others are neither checked nor used."""
    skipped_cards: tuple[str, ...] = ()
    """Why the CUDA cards before this one were not taken."""
    unpacks_from: int | None = None
    """The token count from which Metal dequantizes a matrix and then multiplies, or None to keep it quantized always.

    `autotune.py` measures it and the next three. Run folders store them by name, so they cannot be renamed.
    """
    least_share: float = MIN_PREFIX_SAVING
    """Shared prefixes are merged only if that saves at least this fraction of a micro-batch's tokens."""
    fuses_gated_delta: bool = True
    """Whether Metal's fused gated delta call is taken where it applies. It is False if chunks were timed as faster."""
    groups_experts: bool = True
    """Whether CUDA's grouped product is taken. It is False if the experts were timed as faster in turn."""
    has_mixed_ranks: bool = False
    """Whether its pipeline has devices of another kind. All must then pad their micro-batches alike."""

    @property
    def kind(self) -> str:
        """The name without a card's index: `cpu`, `cuda`, `mps`, or `gpu` for MLX on Metal."""
        return self.name.partition(":")[0]

    @property
    def activation_dtype(self) -> str:
        return "float32" if self.upcasts else self.dtype

    @property
    def is_half_precision(self) -> bool:
        """Whether activations are float16 or bfloat16."""
        return self.activation_dtype != "float32"

    @property
    def activation_bytes(self) -> int:
        """The size of one activation value."""
        return 2 if self.is_half_precision else 4

    @property
    def weight_bytes(self) -> int:
        """The size of one frozen weight that is not quantized."""
        return 4 if self.dtype == "float32" else 2

    @property
    def has_left_float16(self) -> bool:
        """Whether activations have been moved from float16 to a dtype with a wider range, since they overflow."""
        return self.upcasts or self.dtype == self.fallback_dtype

    @property
    def peak_is_resident_size(self) -> bool:
        """Whether the peak is the process's resident set size. It is for torch on a CPU, which keeps no statistics."""
        return self.backend == "torch" and self.name == "cpu"

    def suited_to(self, spec: ModelSpec) -> "Device":
        """Returns the device with this model's fast paths, and with float32 activations if it overflows float16."""
        device = self.with_model_paths(fast_paths_for(spec))
        if self.dtype == "float16" and spec.family.overflows_float16:
            return replace(device, upcasts=True)
        return device

    def with_model_paths(self, paths: frozenset[FastPath]) -> "Device":
        """Turns on these of `MODEL_PATHS`, as far as their packages are installed. The self-check must follow."""
        if self.kind != "cuda":
            return self
        missing = {path for path in paths & KERNEL_PACKAGES.keys() if not KERNEL_PACKAGES[path].is_installed()}
        return replace(self, model_paths=paths - missing)

    def uses(self, path: FastPath) -> bool:
        if path in self.failed:
            return False
        if path is FastPath.GROUPED_EXPERTS and not self.groups_experts:
            return False
        if path in MODEL_PATHS:
            return path in self.model_paths
        if path is FastPath.FUSED_GATED_DELTA and not self.fuses_gated_delta:
            return False
        if path is FastPath.FLASH_ATTENTION:
            return self.has_flash_attention and self.is_half_precision
        return _REQUIRED_DEVICE_KIND.get(path, self.kind) == self.kind

    def without(self, path: FastPath) -> "Device":
        return replace(self, failed=self.failed | {path})

    def plain_cpu(self) -> "Device":
        """Returns the same backend's CPU, in float32 and with no fast path: the reference for the self-check."""
        return Device(self.backend, "cpu", "float32", self.budget, "the CPU", failed=frozenset(FastPath))

    def batcher(self, spec: ModelSpec, shift: int) -> Batcher:
        """Returns a batcher that lays micro-batches out as this device computes them fastest."""
        rounding = _SHAPE_ROUNDING.get(self.kind, USUAL)
        if self.has_mixed_ranks:
            rounding = USUAL
        varlen = self.takes_varlen(spec)
        return Batcher(spec, shift, varlen, rounding=rounding, min_prefix_saving=self.least_share)

    def uses_quantized_matmul(self, tokens: int) -> bool:
        """Tells whether MLX multiplies this many tokens by a quantized matrix without dequantizing it first."""
        if not self.uses(FastPath.QUANTIZED_MATMUL):
            return False
        return self.unpacks_from is None or tokens < self.unpacks_from

    def takes_varlen(self, spec: ModelSpec) -> bool:
        """Tells whether this model's attention runs as FlashAttention over sequences of variable length."""
        family = spec.family
        if not self.uses(FastPath.FLASH_ATTENTION):
            return False
        if not family.runs_on_distinct_tokens or family.has_sinks or spec.attention_cap:
            return False
        head_dims = {block.attention.head_dim for block in spec.blocks if block.attention}
        return all(head_dim % 8 == 0 and head_dim <= FLASH_MAX_HEAD_DIM for head_dim in head_dims)

    def materializes_scores(
        self, spec: ModelSpec, attention: Attention, queries: int, keys: int, reach: int = 0
    ) -> bool:
        """Tells whether attention of this shape builds its (queries, keys) matrix, since no fused kernel serves it.

        `reach` is how many keys after its own a query may see, as in an image.
        """
        family = spec.family
        if spec.attention_cap or self.kind == "mps" or not self.uses(FastPath.FUSED_ATTENTION):
            return True
        if self.backend == "torch":
            return family.is_encoder and not family.runs_on_distinct_tokens
        if self.kind == "cpu":
            return True
        # Metal's fused backward pass takes only a causal mask, no sinks, and keys as wide as the values.
        has_window = attention.window is not None and keys > attention.window
        if family.is_encoder or has_window or reach or family.has_sinks:
            return True
        return family.mlx.split_linear == LATENT_HALVES or attention.head_dim not in METAL_HEAD_DIMS
