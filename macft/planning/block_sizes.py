"""The sizes in a block that its memory depends on. Widths are values for each token."""

import math
import re
from dataclasses import dataclass

from macft.backends.devices import UNPACKED_AT_ONCE
from macft.models.architecture import Architecture
from macft.models.blocks import Attention, Block, Recurrence
from macft.models.configs import setting

_MIXER = re.compile(r"attn|attention|mamba|conv|mixer\.([qkvo]|in|out)_proj")


@dataclass(frozen=True)
class BlockSizes:
    attention: Attention | None
    recurrence: Recurrence | None
    convolved: int
    """The width that enters a convolution or recurrence, with its gates."""
    inputs: int
    """Of all linear layers."""
    replayed: int
    """Of the outputs of linear layers and experts that the backward pass reads."""
    inner: int
    """Inside the MLPs, and the experts that a token goes to."""
    is_gated: bool
    routed: int
    """The copies of a token that go to its experts."""
    norms: tuple[int, ...]
    has_rms_norms: bool
    small_matrices: int
    """The parameters of the linear layers that are never unpacked in slices."""
    largest_matrix: int
    expert_parameters: int


def sizes_of(block: Block, architecture: Architecture) -> BlockSizes:
    hidden, copies = architecture.hidden_size, architecture.experts_per_token
    mlp = [shape for path, shape in block.linears.items() if not _MIXER.search(path)]
    inner = sum(inputs for outputs, inputs in mlp if outputs == hidden)
    down = [shape for path, shape in block.experts.items() if path.endswith("down_proj")]
    outputs = sum(shape[0] for shape in block.linears.values()) + copies * sum(s[1] for s in block.experts.values())
    attention = block.attention
    heads = {"q_": attention.heads, "k_": attention.num_key_value_heads} if attention else {}
    norms = [
        weight.shape[0] * heads.get(name.split(".")[-2][:2], 1)
        if attention and weight.shape[0] == attention.head_dim
        else weight.shape[0]
        for name, weight in block.weights.items()
        if name.endswith(".weight") and len(weight.shape) == 1
    ]
    return BlockSizes(
        attention,
        block.recurrence,
        sum(shape[0] for path, shape in block.linears.items() if "in_proj" in path) if block.mixes_rows else 0,
        sum(inputs for _, inputs in block.linears.values()),
        outputs - (0 if block.reads_last_output else hidden),
        inner + copies * sum(shape[2] for shape in down),
        len(block.experts) == 3 or sum(shape[0] for shape in mlp) > 1.5 * inner + hidden,
        copies * sum(shape[1] for shape in down),
        tuple(norms),
        setting(architecture.config, "rms_norm_eps") is not None,
        sum(size for size in map(math.prod, block.linears.values()) if size <= 2 * UNPACKED_AT_ONCE),
        max((math.prod(shape[-2:]) for shape in block.matrices.values()), default=0),
        sum(map(math.prod, block.experts.values())),
    )
