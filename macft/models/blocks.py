"""A block's shape, from the names and shapes of its weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.published_layout import half_of
from macft.models.weights.quantization import GROUP_SIZE

FLOAT32_TENSORS = ("A_log", "dt_bias", "e_score_correction_bias", "expert_bias")
"""Gates that half precision would blur."""
# Routers and their like choose, so rounding or tuning them changes much. Some are also read as bare matrices.
_NOT_LINEAR = re.compile(r"(^|\.)(gate|router|shared_expert_gate|altup|dt_proj|indexer)\.|norm")

_PER_POSITION = re.compile(
    r"(mlp|feed_forward|block_sparse_moe|shared_mlp|experts|ffn|intermediate|output)\.|"
    r"(self_attn|attention|attn|mixer)\.((q|o|out|c|up|down)_proj|(q|out)_lin|Wo|dense|self\.query|output\.dense)$"
)
_NORM_AFTER = re.compile(r"post_feedforward|output[._]layer_?norm", re.IGNORECASE)


@dataclass(frozen=True)
class Attention:
    heads: int
    num_key_value_heads: int
    head_dim: int
    window: int | None


@dataclass(frozen=True)
class Recurrence:
    """A gated delta or state-space layer. Each head has a state of [key size, value size]."""

    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class MatrixSizes:
    packed_bytes: int
    quantizable: int
    """Parameters in matrices that are not stored packed, and could be."""
    odd: int
    """Those in matrices whose width is no multiple of a group."""


@dataclass(frozen=True, eq=False)
class Block:
    prefix: str
    weights: Mapping[str, StoredWeight]
    """By name within the block."""
    attention: Attention | None
    recurrence: Recurrence | None

    @cached_property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        """What may be quantized, by module: linear layers [outputs, inputs], and experts [count, outputs, inputs]."""
        shapes = {name.removesuffix(".weight"): w.shape for name, w in self.weights.items() if name.endswith(".weight")}
        return {
            path: shape
            for path, shape in shapes.items()
            if (len(shape) == 3 and "experts." in path) or (len(shape) == 2 and not _NOT_LINEAR.search(f"{path}."))
        }

    @cached_property
    def linears(self) -> dict[str, tuple[int, ...]]:
        return {path: shape for path, shape in self.matrices.items() if len(shape) == 2}

    @cached_property
    def experts(self) -> dict[str, tuple[int, ...]]:
        return {path: shape for path, shape in self.matrices.items() if len(shape) == 3}

    @cached_property
    def fused_experts(self) -> dict[str, tuple[int, ...]]:
        """As PEFT adapts them: the gate and the up projection are one."""
        fused: dict[str, tuple[int, ...]] = {}
        for path, (count, outputs, inputs) in self.experts.items():
            module = self.adapted_as(path)[0]
            fused[module] = count, outputs * (1 if module == path else 2), inputs
        return fused

    def adapted_as(self, path: str, *, interleaved: bool = False) -> tuple[str, slice]:
        """The module whose LoRA applies to this matrix, and the matrix's share of its outputs."""
        parent, _, name = path.rpartition(".")
        if name not in ("gate_proj", "up_proj") or f"{parent}.gate_proj" not in self.experts:
            return path, slice(None)
        return f"{parent}.gate_up_proj", half_of(
            2 * self.experts[path][1], int(name == "up_proj"), interleaved=interleaved
        )

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.matrices.values()))

    @cached_property
    def matrix_sizes(self) -> MatrixSizes:
        matrices = [self.weights[f"{path}.weight"] for path in self.matrices]
        dense = [weight.shape for weight in matrices if not weight.packed_bytes]
        return MatrixSizes(
            sum(weight.packed_bytes or 0 for weight in matrices),
            sum(math.prod(shape) for shape in dense if shape[-1] % GROUP_SIZE == 0),
            sum(math.prod(shape) for shape in dense if shape[-1] % GROUP_SIZE),
        )

    @cached_property
    def needs_rearranging(self) -> bool:
        return any(self.weights[f"{path}.weight"].in_file is None for path in self.matrices)

    @cached_property
    def reads_last_output(self) -> bool:
        """Whether the backward pass needs the last linear layer's output. It does not if that is merely added on."""
        return bool(self.experts) or any(_NORM_AFTER.search(name) for name in self.weights)

    @cached_property
    def per_position(self) -> frozenset[str]:
        """The matrices whose results reach no other position within the block. Any that is unknown counts as not."""
        return frozenset(filter(_PER_POSITION.match, self.matrices))

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether it has a convolution, with or without a recurrence after it. Those need padded rows."""
        return any("conv" in name for name in self.weights)


@dataclass(frozen=True)
class WeightSizes:
    """Of a model, beside its blocks' matrices and a dense head."""

    plain: int
    """All other parameters."""
    has_fp8: bool
    packed_head_bytes: int | None


def weight_sizes(
    blocks: Sequence[Block], outside: Sequence[StoredWeight], packed_head_bytes: int | None
) -> WeightSizes:
    matrices = [block.weights[f"{path}.weight"] for block in blocks for path in block.matrices]
    everything = [*outside, *(weight for block in blocks for weight in block.weights.values())]
    return WeightSizes(
        sum(math.prod(weight.shape) for weight in everything) - sum(block.parameters for block in blocks),
        any(weight.is_fp8 for weight in matrices),
        packed_head_bytes,
    )
