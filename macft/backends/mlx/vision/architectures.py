"""Each kind of tower, with its projector, as a list of stages that are evaluated and differentiated one at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.backends.mlx.layers.encoders import ACTIVATIONS
from macft.backends.mlx.vision.layers import Layers, rotate
from macft.errors import MacftError, listing
from macft.models.configs import setting
from macft.models.spec import ACTIVATIONS as ACTIVATION_NAMES
from macft.models.vision.facts import Vision
from macft.models.vision.shapes import CLIPPING_BOUNDS
from macft.models.vision.tiles import Tile

State = list[mx.array]
"""What one stage hands to the next: the hidden states, (patches, width), and then any deepstack features so far."""

_QWEN_NORM_EPS = 1e-6


class Stage(NamedTuple):
    run: Callable[[Layers, State], State]
    modules: tuple[str, ...]
    """The modules that hold its linear layers."""


class Architecture(ABC):
    """The computation for one tile.

    The first stage takes an empty state. The last returns the features alone, (tokens, 1 + deepstack_layers, size).
    """

    def __init__(self, vision: Vision, blocks: list[str], tile: Tile, dtype: mx.Dtype) -> None:
        self.vision = vision
        self.config = vision.config
        self.blocks = blocks
        self.tile = tile
        self.dtype = dtype
        name = setting(self.config, "hidden_act", "hidden_activation")
        if ACTIVATION_NAMES.get(name) not in ACTIVATIONS:
            raise MacftError(f"The tower's activation {name} is not supported. These are: {listing(ACTIVATION_NAMES)}.")
        self.activation = ACTIVATIONS[ACTIVATION_NAMES[name]]

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Returns the embedding of the patches, each block, and the projector."""

    def by_head(self, x: mx.array, head_dim: int) -> mx.array:
        return x.reshape(len(x), -1, head_dim)

    def in_squares(self, x: mx.array) -> mx.array:
        """Groups patches that are in reading order by the token they become: (tokens, merge_size ** 2, width)."""
        side = self.vision.merge_size
        grid = x.reshape(self.tile.rows // side, side, self.tile.columns // side, side, -1)
        return grid.swapaxes(1, 2).reshape(-1, side * side, x.shape[-1])

    def axial_angles(self, coordinates: np.ndarray, head_dim: int) -> mx.array:
        """Returns rope's angles for each of a patch's two coordinates: (patches, 1, 2, head_dim / 4)."""
        size = head_dim // 2
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        frequencies = 1 / np.float32(self.config.rope_parameters["rope_theta"]) ** exponents
        return mx.array(coordinates[:, None, :, None].astype(np.float32) * frequencies)


class Siglip(Architecture):
    """A plain vision transformer, with a learned position for each patch of a square."""

    def stages(self) -> list[Stage]:
        blocks = [Stage(partial(self.block, name), (name,)) for name in self.blocks]
        return [Stage(self.embed, ()), *blocks, Stage(self.finish, (str(self.vision.projector),))]

    def embed(self, layers: Layers, _state: State) -> State:
        rows = self.tile.rows
        columns = self.tile.columns
        patch = self.vision.patch_size
        # As a convolution does, this drops the pixels that fill no whole patch.
        pixels = self.tile.pixel_values[:, : rows * patch, : columns * patch]
        patches = pixels.reshape(-1, rows, patch, columns, patch).transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)
        name = f"{self.vision.tower}.embeddings"
        x = layers.linear(f"{name}.patch_embedding", mx.array(patches).astype(self.dtype))
        return [x + layers.weights[f"{name}.position_embedding.weight"][mx.array(self.position_ids())]]

    def position_ids(self) -> np.ndarray:
        return np.arange(self.tile.rows * self.tile.columns)

    def block(self, name: str, layers: Layers, state: State) -> State:
        (x,) = state
        eps = self.config.layer_norm_eps
        head_dim = self.config.hidden_size // self.config.num_attention_heads
        normed = layers.layer_norm(f"{name}.layer_norm1", x, eps)
        q, k, v = (self.by_head(layers.linear(f"{name}.self_attn.{part}_proj", normed), head_dim) for part in "qkv")
        x = x + layers.linear(f"{name}.self_attn.out_proj", layers.attention(q, k, v, head_dim**-0.5))
        normed = layers.layer_norm(f"{name}.layer_norm2", x, eps)
        activated = self.activation(layers.linear(f"{name}.mlp.fc1", normed))
        return [x + layers.linear(f"{name}.mlp.fc2", activated)]

    def finish(self, layers: Layers, state: State) -> State:
        x = layers.layer_norm(f"{self.vision.tower}.post_layernorm", state[0], self.config.layer_norm_eps)
        return [self.project(layers, self.in_squares(x))[:, None]]

    @abstractmethod
    def project(self, layers: Layers, squares: mx.array) -> mx.array:
        """Maps what `in_squares` returns to the text model's (tokens, hidden_size)."""


class Idefics3(Siglip):
    """Joins each square of patches into one vector, which its paper calls pixel shuffle."""

    def position_ids(self) -> np.ndarray:
        """Spreads a tile of any size over the learned square. The arithmetic is float32, as transformers' is."""
        side = self.config.image_size // self.vision.patch_size
        boundaries = (np.arange(1, side) / side).astype(np.float32)
        steps = 1 / np.array([self.tile.rows, self.tile.columns], np.float32)
        buckets = np.searchsorted(boundaries, self.tile.coordinates.astype(np.float32) * steps, side="right")
        return buckets[:, 0] * side + buckets[:, 1]

    def project(self, layers: Layers, squares: mx.array) -> mx.array:
        return layers.linear(f"{self.vision.projector}.modality_projection.proj", squares.flatten(1))


class Gemma3(Siglip):
    """Averages each square of patches."""

    def project(self, layers: Layers, squares: mx.array) -> mx.array:
        name = self.vision.projector
        norm_weight = 1 + layers.weights[f"{name}.mm_soft_emb_norm.weight"].astype(mx.float32)
        normed = mx.fast.rms_norm(squares.astype(mx.float32).mean(axis=1), norm_weight, self.config.layer_norm_eps)
        return normed.astype(self.dtype) @ layers.weights[f"{name}.mm_input_projection_weight"]


class Qwen(Architecture):
    """Qwen3-VL's and Qwen3.5's tower, which takes any size. Its patches come grouped by the token they become."""

    def stages(self) -> list[Stage]:
        tower = self.vision.tower
        deepstack_blocks = sorted(setting(self.config, "deepstack_visual_indexes", default=()))
        stages = [Stage(self.embed, ())]
        for index, name in enumerate(self.blocks):
            stages.append(Stage(partial(self.block, name), (name,)))
            if index in deepstack_blocks:
                merger = f"{tower}.deepstack_merger_list.{self.config.deepstack_visual_indexes.index(index)}"
                stages.append(Stage(partial(self.add_deepstack, merger), (merger,)))
        return [*stages, Stage(self.finish, (f"{tower}.merger",))]

    @cached_property
    def coordinates(self) -> np.ndarray:
        """(patches, 2): each patch's row and column."""
        side = self.vision.merge_size
        grid = self.tile.coordinates.reshape(self.tile.rows // side, side, -1, side, 2)
        return grid.swapaxes(1, 2).reshape(-1, 2)

    @cached_property
    def angles(self) -> mx.array:
        """(patches, 1, head_dim / 2): the row's angles, and then the column's."""
        return self.axial_angles(self.coordinates, self.config.hidden_size // self.config.num_heads).flatten(2)

    def embed(self, layers: Layers, _state: State) -> State:
        tower = self.vision.tower
        x = layers.linear(f"{tower}.patch_embed.proj", mx.array(self.tile.pixel_values).astype(self.dtype))
        return [x + self.resized_positions(layers.weights[f"{tower}.pos_embed.weight"]).astype(self.dtype)]

    def resized_positions(self, table: mx.array) -> mx.array:
        """Resizes the learned square of positions to the tile, bilinearly and with aligned corners."""
        side = math.isqrt(len(table))
        square = table[: side * side].astype(mx.float32).reshape(side, -1)
        by_row = (_interpolation(self.tile.rows, side) @ square).reshape(self.tile.rows, side, -1)
        resized = _interpolation(self.tile.columns, side) @ by_row
        return self.in_squares(resized.flatten(0, 1)).flatten(0, 1)

    def block(self, name: str, layers: Layers, state: State) -> State:
        x, *deepstack = state
        head_dim = self.config.hidden_size // self.config.num_heads
        qkv = layers.linear(f"{name}.attn.qkv", layers.layer_norm(f"{name}.norm1", x, _QWEN_NORM_EPS))
        q, k, v = mx.split(self.by_head(qkv, head_dim), 3, axis=1)
        attended = layers.attention(rotate(q, self.angles), rotate(k, self.angles), v, head_dim**-0.5)
        x = x + layers.linear(f"{name}.attn.proj", attended)
        normed = layers.layer_norm(f"{name}.norm2", x, _QWEN_NORM_EPS)
        activated = self.activation(layers.linear(f"{name}.mlp.linear_fc1", normed))
        return [x + layers.linear(f"{name}.mlp.linear_fc2", activated), *deepstack]

    def add_deepstack(self, merger: str, layers: Layers, state: State) -> State:
        return [*state, self.merge(merger, layers, state[0])]

    def finish(self, layers: Layers, state: State) -> State:
        x, *deepstack = state
        return [mx.stack([self.merge(f"{self.vision.tower}.merger", layers, x), *deepstack], axis=1)]

    def merge(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        """Maps (patches, width) to (tokens, hidden_size). The norm's size says if it is for patches or for squares."""
        norm_size = layers.weights[f"{name}.norm.weight"].size
        normed = layers.layer_norm(f"{name}.norm", x.reshape(-1, norm_size), _QWEN_NORM_EPS)
        squares = normed.reshape(len(x) // self.vision.merge_size**2, -1)
        return layers.linear(f"{name}.linear_fc2", nn.gelu(layers.linear(f"{name}.linear_fc1", squares)))


def _interpolation(size: int, source_size: int) -> mx.array:
    """Returns (size, source_size): the weights of linear interpolation, with the first and last points aligned."""
    points = np.linspace(0, source_size - 1, size)
    distances = np.abs(points[:, None] - np.arange(source_size))
    return mx.array(np.maximum(0, 1 - distances).astype(np.float32))


class Gemma4(Architecture):
    """A tower of Gemma's own blocks, which takes any size and averages each square of patches."""

    def stages(self) -> list[Stage]:
        embedding = Stage(self.embed, (f"{self.vision.tower}.patch_embedder",))
        blocks = [Stage(partial(self.block, name), (name,)) for name in self.blocks]
        return [embedding, *blocks, Stage(self.finish, (str(self.vision.projector),))]

    @cached_property
    def angles(self) -> mx.array:
        """The first half of each head turns with the column, and the second with the row."""
        return self.axial_angles(self.tile.coordinates[:, ::-1], self.config.head_dim)

    def embed(self, layers: Layers, _state: State) -> State:
        name = f"{self.vision.tower}.patch_embedder"
        pixels = mx.array(2 * (self.tile.pixel_values - 0.5)).astype(self.dtype)
        table = layers.weights[f"{name}.position_embedding_table"]
        positions = table[0, None, : self.tile.columns] + table[1, : self.tile.rows, None]
        return [layers.linear(f"{name}.input_proj", pixels) + positions.flatten(0, 1)]

    def block(self, name: str, layers: Layers, state: State) -> State:
        (x,) = state
        eps = self.config.rms_norm_eps
        attended = self.attention(f"{name}.self_attn", layers, layers.rms_norm(f"{name}.input_layernorm", x, eps))
        x = x + layers.rms_norm(f"{name}.post_attention_layernorm", attended, eps)
        normed = layers.rms_norm(f"{name}.pre_feedforward_layernorm", x, eps)
        gate = self.activation(self.clipped_linear(f"{name}.mlp.gate_proj", layers, normed))
        up = self.clipped_linear(f"{name}.mlp.up_proj", layers, normed)
        down = self.clipped_linear(f"{name}.mlp.down_proj", layers, gate * up)
        return [x + layers.rms_norm(f"{name}.post_feedforward_layernorm", down, eps)]

    def attention(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        eps = self.config.rms_norm_eps
        head_dim = self.config.head_dim
        q, k, v = (self.by_head(self.clipped_linear(f"{name}.{part}_proj", layers, x), head_dim) for part in "qkv")
        q = self.rotated(layers.rms_norm(f"{name}.q_norm", q, eps))
        k = self.rotated(layers.rms_norm(f"{name}.k_norm", k, eps))
        v = mx.fast.rms_norm(v, None, eps)
        return self.clipped_linear(f"{name}.o_proj", layers, layers.attention(q, k, v, scale=1.0))

    def rotated(self, x: mx.array) -> mx.array:
        halves = x.reshape(*x.shape[:2], 2, -1)
        return rotate(halves, self.angles).reshape(x.shape)

    def clipped_linear(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        if not self.config.use_clipped_linears:
            return layers.linear(f"{name}.linear", x)
        input_min, input_max, output_min, output_max = (layers.weights[f"{name}.{part}"] for part in CLIPPING_BOUNDS)
        return mx.clip(layers.linear(f"{name}.linear", mx.clip(x, input_min, input_max)), output_min, output_max)

    def finish(self, layers: Layers, state: State) -> State:
        tower = self.vision.tower
        pooled = self.in_squares(state[0]).astype(mx.float32).mean(axis=1) * self.config.hidden_size**0.5
        if self.config.standardize:
            pooled = (pooled - layers.weights[f"{tower}.std_bias"]) * layers.weights[f"{tower}.std_scale"]
        normed = mx.fast.rms_norm(pooled, None, self.config.rms_norm_eps).astype(self.dtype)
        return [layers.linear(f"{self.vision.projector}.embedding_projection", normed)[:, None]]


ARCHITECTURES: dict[str, type[Architecture]] = {"idefics3": Idefics3, "gemma3": Gemma3, "qwen": Qwen, "gemma4": Gemma4}
"""By `Vision.kind`."""
