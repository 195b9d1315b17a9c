"""The names and shapes of a vision tower's and a projector's tensors. They follow from the config alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from macft.models.blocks import Shapes
from macft.models.vision.facts import Vision

CHANNELS = 3
_CLIPPING_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
"""The scalars between which one of Gemma 4's linear layers clips its input and its output."""


@dataclass
class TowerShapes:
    """A tower with its projector, under the names that transformers gives their modules in memory."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    head_dim: int
    is_gated: bool = False
    """Whether its MLPs have a gate."""
    is_clipped: bool = False
    """Whether its blocks' linear layers clip their inputs and outputs."""
    blocks: list[str] = field(default_factory=list)
    """The name of each transformer block."""
    tensors: Shapes = field(default_factory=dict)
    linears: Shapes = field(default_factory=dict)
    """The (outputs, inputs) of each linear layer. These are what LoRA can adapt."""

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @cached_property
    def linears_in_a_block(self) -> Shapes:
        prefix = f"{self.blocks[0]}."
        return {name: shape for name, shape in self.linears.items() if name.startswith(prefix)}

    def add_linear(self, name: str, outputs: int, inputs: int, *, bias: bool = True) -> None:
        self.linears[name] = (outputs, inputs)
        self.add_layer(name, (outputs, inputs), bias=bias)

    def add_layer(self, name: str, shape: tuple[int, ...], *, bias: bool = True) -> None:
        self.tensors[f"{name}.weight"] = shape
        if bias:
            self.tensors[f"{name}.bias"] = shape[:1]


def tower_shapes(vision: Vision, text_size: int) -> TowerShapes:
    """Lists the tensors that turn pixels into features for a text model whose hidden size is `text_size`."""
    return _BY_KIND[vision.kind](vision, text_size)


def _siglip(vision: Vision) -> TowerShapes:
    config = vision.config
    size = config.hidden_size
    patch = vision.patch_size
    shapes = TowerShapes(size, config.intermediate_size, config.num_attention_heads, size // config.num_attention_heads)
    num_positions = (config.image_size // patch) ** 2
    shapes.add_layer(f"{vision.tower}.embeddings.patch_embedding", (size, CHANNELS, patch, patch))
    shapes.add_layer(f"{vision.tower}.embeddings.position_embedding", (num_positions, size), bias=False)
    for index in range(config.num_hidden_layers):
        block = f"{vision.tower}.encoder.layers.{index}"
        shapes.blocks.append(block)
        for norm in ("layer_norm1", "layer_norm2"):
            shapes.add_layer(f"{block}.{norm}", (size,))
        for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
            shapes.add_linear(f"{block}.self_attn.{projection}", size, size)
        shapes.add_linear(f"{block}.mlp.fc1", config.intermediate_size, size)
        shapes.add_linear(f"{block}.mlp.fc2", size, config.intermediate_size)
    shapes.add_layer(f"{vision.tower}.post_layernorm", (size,))
    return shapes


def _idefics3(vision: Vision, text_size: int) -> TowerShapes:
    shapes = _siglip(vision)
    merged_size = vision.config.hidden_size * vision.merge_size**2
    shapes.add_linear(f"{vision.projector}.modality_projection.proj", text_size, merged_size, bias=False)
    return shapes


def _gemma3(vision: Vision, text_size: int) -> TowerShapes:
    shapes = _siglip(vision)
    size = vision.config.hidden_size
    shapes.add_layer(f"{vision.projector}.mm_soft_emb_norm", (size,), bias=False)
    shapes.tensors[f"{vision.projector}.mm_input_projection_weight"] = (size, text_size)
    return shapes


def _qwen(vision: Vision, text_size: int) -> TowerShapes:
    config = vision.config
    size = config.hidden_size
    patch = vision.patch_size
    shapes = TowerShapes(size, config.intermediate_size, config.num_attention_heads, size // config.num_attention_heads)
    shapes.add_layer(f"{vision.tower}.patch_embed.proj", (size, CHANNELS, config.temporal_patch_size, patch, patch))
    shapes.add_layer(f"{vision.tower}.pos_embed", (config.num_position_embeddings, size), bias=False)
    for index in range(config.depth):
        block = f"{vision.tower}.blocks.{index}"
        shapes.blocks.append(block)
        for norm in ("norm1", "norm2"):
            shapes.add_layer(f"{block}.{norm}", (size,))
        shapes.add_linear(f"{block}.attn.qkv", 3 * size, size)
        shapes.add_linear(f"{block}.attn.proj", size, size)
        shapes.add_linear(f"{block}.mlp.linear_fc1", config.intermediate_size, size)
        shapes.add_linear(f"{block}.mlp.linear_fc2", size, config.intermediate_size)

    # The last merger normalizes each patch, and deepstack's normalize the merged ones.
    merged_size = size * vision.merge_size**2
    norm_sizes = {f"{vision.tower}.merger": size}
    for index in range(vision.deepstack_layers):
        norm_sizes[f"{vision.tower}.deepstack_merger_list.{index}"] = merged_size
    for merger, norm_size in norm_sizes.items():
        shapes.add_layer(f"{merger}.norm", (norm_size,))
        shapes.add_linear(f"{merger}.linear_fc1", merged_size, merged_size)
        shapes.add_linear(f"{merger}.linear_fc2", text_size, merged_size)
    return shapes


def _gemma4(vision: Vision, text_size: int) -> TowerShapes:
    config = vision.config
    size = config.hidden_size
    shapes = TowerShapes(size, config.intermediate_size, config.num_attention_heads, config.head_dim, is_gated=True)
    shapes.is_clipped = config.use_clipped_linears
    embedder = f"{vision.tower}.patch_embedder"
    shapes.add_linear(f"{embedder}.input_proj", size, CHANNELS * vision.patch_size**2, bias=False)
    shapes.tensors[f"{embedder}.position_embedding_table"] = (2, config.position_embedding_size, size)
    for index in range(config.num_hidden_layers):
        _add_gemma4_block(shapes, vision, f"{vision.tower}.encoder.layers.{index}")
    if config.standardize:
        shapes.tensors[f"{vision.tower}.std_bias"] = (size,)
        shapes.tensors[f"{vision.tower}.std_scale"] = (size,)
    shapes.add_linear(f"{vision.projector}.embedding_projection", text_size, size, bias=False)
    return shapes


def _add_gemma4_block(shapes: TowerShapes, vision: Vision, block: str) -> None:
    config = vision.config
    size = config.hidden_size
    query_size = config.num_attention_heads * config.head_dim
    key_size = config.num_key_value_heads * config.head_dim
    shapes.blocks.append(block)
    for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        shapes.add_layer(f"{block}.{norm}_layernorm", (size,), bias=False)
    for norm in ("q_norm", "k_norm"):
        shapes.add_layer(f"{block}.self_attn.{norm}", (config.head_dim,), bias=False)
    projections = {
        "self_attn.q_proj": (query_size, size),
        "self_attn.k_proj": (key_size, size),
        "self_attn.v_proj": (key_size, size),
        "self_attn.o_proj": (size, query_size),
        "mlp.gate_proj": (config.intermediate_size, size),
        "mlp.up_proj": (config.intermediate_size, size),
        "mlp.down_proj": (size, config.intermediate_size),
    }
    for path, (outputs, inputs) in projections.items():
        shapes.add_linear(f"{block}.{path}.linear", outputs, inputs, bias=False)
        if config.use_clipped_linears:
            shapes.tensors |= {f"{block}.{path}.{bound}": () for bound in _CLIPPING_BOUNDS}


_BY_KIND: dict[str, Callable[[Vision, int], TowerShapes]] = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "qwen": _qwen,
    "gemma4": _gemma4,
}
