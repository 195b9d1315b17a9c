"""The shape of a transformer block, worked out from the names and shapes of its weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.published_layout import half_of
from macft.models.weights.quantization import GROUP_SIZE

FLOAT32_TENSORS = ("A_log", "dt_bias", "e_score_correction_bias", "expert_bias")
"""The endings of the tensors that stay in float32. They are gates, which half precision would blur."""

# Routers and their like choose, so rounding or tuning them changes much. Some are also read as bare matrices.
_NOT_LINEAR = re.compile(r"(^|\.)(gate|router|shared_expert_gate|altup|dt_proj|indexer)\.|norm")
_PER_POSITION = re.compile(
    r"(mlp|feed_forward|block_sparse_moe|shared_mlp|experts|ffn|intermediate|output)\.|"
    r"(self_attn|attention|attn|mixer)\.((q|o|out|c|up|down)_proj|(q|out)_lin|Wo|dense|self\.query|output\.dense)$"
)
_NORM_AFTER_THE_MLP = re.compile(r"post_feedforward|output[._]layer_?norm", re.IGNORECASE)
# Among the children of one module, those in the same set are called with the same input.
_SAME_INPUT = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"},
)

Shapes = dict[str, tuple[int, ...]]
"""The shapes of matrices, by the names of their modules."""


@dataclass(frozen=True)
class Attention:
    """The sizes of a block's attention."""

    heads: int
    """The number of query heads."""
    num_key_value_heads: int
    head_dim: int
    window: int | None
    """The length of the sliding window, or None for full attention."""


@dataclass(frozen=True)
class Recurrence:
    """The sizes of a gated delta or state-space layer. Each head has a state of (key_size, value_size)."""

    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class MatrixSizes:
    """The size of a block's matrices, parted by how they are stored."""

    packed_bytes: int
    """The bytes of the matrices that the checkpoint holds quantized."""
    quantizable: int
    """The parameters in the other matrices that could be quantized."""
    unquantizable: int
    """The parameters in the matrices whose width is no multiple of the group size."""


@dataclass(frozen=True, eq=False)
class Block:
    """The shape of one transformer block. Modules and weights go by their names within it."""

    prefix: str
    """The block's name in the model, such as `model.layers.0`."""
    weights: Mapping[str, StoredWeight]
    attention: Attention | None
    recurrence: Recurrence | None

    @cached_property
    def matrices(self) -> Shapes:
        """The modules that may be quantized: the `linears` and the `experts`."""
        matrices = {}
        for name, weight in self.weights.items():
            if not name.endswith(".weight"):
                continue
            path = name.removesuffix(".weight")
            is_experts = len(weight.shape) == 3 and "experts." in path
            is_linear = len(weight.shape) == 2 and not _NOT_LINEAR.search(f"{path}.")
            if is_experts or is_linear:
                matrices[path] = weight.shape
        return matrices

    @cached_property
    def linears(self) -> Shapes:
        """The linear layers, each of (outputs, inputs)."""
        return {path: shape for path, shape in self.matrices.items() if len(shape) == 2}

    @cached_property
    def linears_by_input(self) -> list[list[str]]:
        """The paths of the `linears`, in groups that take the same input. Any that is unknown is a group by itself."""
        groups: dict[tuple[str, str], list[str]] = {}
        for path in self.linears:
            parent, _, name = path.rpartition(".")
            siblings = next((names for names in _SAME_INPUT if name in names), {name})
            groups.setdefault((parent, min(siblings)), []).append(path)
        return list(groups.values())

    @cached_property
    def experts(self) -> Shapes:
        """The experts' projections, each of (num_experts, outputs, inputs)."""
        return {path: shape for path, shape in self.matrices.items() if len(shape) == 3}

    @cached_property
    def fused_experts(self) -> Shapes:
        """The experts' projections as PEFT adapts them, where the gate and the up projection are one."""
        fused: Shapes = {}
        for path, (num_experts, outputs, inputs) in self.experts.items():
            module, _ = self.adapted_as(path)
            if module == path:
                fused[module] = (num_experts, outputs, inputs)
            else:
                fused[module] = (num_experts, 2 * outputs, inputs)
        return fused

    def adapted_as(self, path: str, *, interleaved: bool = False) -> tuple[str, slice]:
        """Returns the module whose LoRA applies to this matrix, and the matrix's share of that module's outputs."""
        parent, _, name = path.rpartition(".")
        halves = ("gate_proj", "up_proj")
        if name not in halves or f"{parent}.gate_proj" not in self.experts:
            return path, slice(None)
        fused_outputs = 2 * self.experts[path][1]
        return f"{parent}.gate_up_proj", half_of(fused_outputs, halves.index(name), interleaved=interleaved)

    @property
    def parameters(self) -> int:
        """The number of parameters in the block's matrices."""
        return sum(map(math.prod, self.matrices.values()))

    @cached_property
    def matrix_weights(self) -> list[StoredWeight]:
        """The stored weight of each of the `matrices`."""
        return [self.weights[f"{path}.weight"] for path in self.matrices]

    @cached_property
    def matrix_sizes(self) -> MatrixSizes:
        packed_bytes = 0
        quantizable = 0
        unquantizable = 0
        for weight in self.matrix_weights:
            if weight.packed_bytes:
                packed_bytes += weight.packed_bytes
            elif weight.shape[-1] % GROUP_SIZE == 0:
                quantizable += math.prod(weight.shape)
            else:
                unquantizable += math.prod(weight.shape)
        return MatrixSizes(packed_bytes, quantizable, unquantizable)

    @cached_property
    def needs_rearranging(self) -> bool:
        """Whether some matrix is not stored as it is used, and so cannot be read straight into a buffer."""
        return any(weight.in_file is None for weight in self.matrix_weights)

    @cached_property
    def reads_last_output(self) -> bool:
        """Whether the backward pass needs the last linear layer's output. It does not if that is merely added on."""
        return bool(self.experts) or any(_NORM_AFTER_THE_MLP.search(name) for name in self.weights)

    @cached_property
    def per_position(self) -> frozenset[str]:
        """The matrices whose results reach no other position within the block. Any that is unknown is left out."""
        return frozenset(path for path in self.matrices if _PER_POSITION.match(path))

    @cached_property
    def has_convolution_or_recurrence(self) -> bool:
        """Whether it has a convolution, with or without a recurrence after it. Those need padded rows."""
        return any("conv" in name for name in self.weights)


@dataclass(frozen=True)
class WeightSizes:
    """What the planner needs to know of a model's weights, beside its blocks' matrices and a dense head."""

    other_parameters: int
    """The number of parameters in norms, biases and all else that is no block's matrix, embedding or head."""
    has_fp8: bool
    packed_head_bytes: int | None
    """The size of the head, if it is stored quantized."""


def weight_sizes(
    blocks: Sequence[Block], outside_blocks: Sequence[StoredWeight], packed_head_bytes: int | None
) -> WeightSizes:
    other_parameters = sum(math.prod(weight.shape) for weight in outside_blocks)
    has_fp8 = False
    for block in blocks:
        in_block = sum(math.prod(weight.shape) for weight in block.weights.values())
        other_parameters += in_block - block.parameters
        has_fp8 |= any(weight.is_fp8 for weight in block.matrix_weights)
    return WeightSizes(other_parameters, has_fp8, packed_head_bytes)
