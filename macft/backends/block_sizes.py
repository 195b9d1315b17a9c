"""The sizes in a transformer block that its memory depends on, read from the shapes of its weights."""

import math
import re
from dataclasses import dataclass

from macft.backends.devices import DEQUANTIZED_AT_ONCE
from macft.models.blocks import Attention, Block, Recurrence
from macft.models.configs import setting
from macft.models.spec import ModelSpec

# The linear layers of attention, convolutions and recurrences. All others belong to an MLP.
_TOKEN_MIXER = re.compile(r"attn|attention|mamba|conv|mixer\.([qkvo]|in|out)_proj")


@dataclass(frozen=True)
class BlockSizes:
    """Sizes are counts of values for one token, unless they are called parameters."""

    attention: Attention | None
    recurrence: Recurrence | None
    convolution_size: int
    """What enters a convolution or recurrence, with its gates."""
    linear_inputs: int
    """The inputs of all linear layers together."""
    saved_outputs: int
    """The outputs of linear layers and experts that the backward pass reads."""
    intermediate_size: int
    """Inside the MLPs and the experts that a token is routed to."""
    is_gated: bool
    routed: int
    """The copies of a token's hidden state that go to its experts."""
    norm_sizes: tuple[int, ...]
    has_rms_norms: bool
    small_matrix_parameters: int
    """In the linear layers that are too small to be dequantized in slices."""
    largest_matrix: int
    """The parameters of the largest linear layer or expert."""
    largest_linear: int
    """The parameters of the largest linear layer alone."""
    expert_parameters: int
    num_linears: int
    lora_parameters_per_rank: int
    """With LoRA on every matrix."""

    @property
    def num_attention_heads(self) -> int:
        return self.attention.heads if self.attention else 0

    @property
    def query_size(self) -> int:
        return self.attention.heads * self.attention.head_dim if self.attention else 0

    @property
    def key_size(self) -> int:
        return self.attention.num_key_value_heads * self.attention.head_dim if self.attention else 0


def block_sizes(block: Block, spec: ModelSpec) -> BlockSizes:
    """Measures a block from its weights' shapes: (out_features, in_features), or (experts, out, in) for experts."""
    hidden_size = spec.hidden_size
    top_k = spec.experts_per_token

    mlp_shapes = [shape for path, shape in block.linears.items() if not _TOKEN_MIXER.search(path)]
    dense_intermediate = sum(in_features for out_features, in_features in mlp_shapes if out_features == hidden_size)
    # A gated MLP has two projections up to the intermediate size, and a plain one has one.
    mlp_outputs = sum(out_features for out_features, _ in mlp_shapes)
    is_gated = len(block.experts) == 3 or mlp_outputs > 1.5 * dense_intermediate + hidden_size
    expert_down_shapes = [shape for path, shape in block.experts.items() if path.endswith("down_proj")]

    saved_outputs = sum(shape[0] for shape in block.linears.values())
    saved_outputs += top_k * sum(shape[1] for shape in block.experts.values())
    if not block.reads_last_output:
        saved_outputs -= hidden_size

    convolution_size = 0
    if block.has_convolution_or_recurrence:
        convolution_size = sum(shape[0] for path, shape in block.linears.items() if "in_proj" in path)

    linear_parameters = [math.prod(shape) for shape in block.linears.values()]
    return BlockSizes(
        attention=block.attention,
        recurrence=block.recurrence,
        convolution_size=convolution_size,
        linear_inputs=sum(in_features for _, in_features in block.linears.values()),
        saved_outputs=saved_outputs,
        intermediate_size=dense_intermediate + top_k * sum(shape[2] for shape in expert_down_shapes),
        is_gated=is_gated,
        routed=top_k * sum(shape[1] for shape in expert_down_shapes),
        norm_sizes=_norm_sizes(block),
        has_rms_norms=setting(spec.config, "rms_norm_eps") is not None,
        small_matrix_parameters=sum(count for count in linear_parameters if count <= 2 * DEQUANTIZED_AT_ONCE),
        largest_matrix=max((math.prod(shape[-2:]) for shape in block.matrices.values()), default=0),
        largest_linear=max(linear_parameters, default=0),
        num_linears=len(block.linears),
        lora_parameters_per_rank=sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in block.matrices.values()),
        expert_parameters=sum(math.prod(shape) for shape in block.experts.values()),
    )


def _norm_sizes(block: Block) -> tuple[int, ...]:
    """Returns the size of each norm's input. A q_norm or k_norm is applied to every head."""
    attention = block.attention
    sizes = []
    for name, weight in block.weights.items():
        if not name.endswith(".weight") or len(weight.shape) != 1:
            continue
        size = weight.shape[0]
        if attention and size == attention.head_dim:
            norm_name = name.split(".")[-2]
            if norm_name.startswith("q_"):
                size *= attention.heads
            elif norm_name.startswith("k_"):
                size *= attention.num_key_value_heads
        sizes.append(size)
    return tuple(sizes)
