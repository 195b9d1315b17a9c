"""The tower of Qwen3-VL and Qwen3.5."""

import math
from functools import cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.backends.mlx.arrays import upload
from macft.backends.mlx.vision.architecture import Architecture, Stage, State
from macft.backends.mlx.vision.layers import Layers, rotate
from macft.models.configs import setting

_NORM_EPS = 1e-6


class Qwen(Architecture):
    """Takes a tile of any size. Its patches come grouped by the token that they become, and not in reading order."""

    def stages(self) -> list[Stage]:
        tower = self.vision.tower
        deepstack_blocks = list(setting(self.config, "deepstack_visual_indexes", default=()))
        stages = [Stage(self.embed)]
        for index, block in enumerate(self.block_stages()):
            stages.append(block)
            if index in deepstack_blocks:
                merger = f"{tower}.deepstack_merger_list.{deepstack_blocks.index(index)}"
                stages.append(Stage(partial(self.add_deepstack, merger), merger))
        return [*stages, Stage(self.finish, f"{tower}.merger")]

    def embed(self, layers: Layers, _state: State) -> State:
        tower = self.vision.tower
        x = layers.linear(f"{tower}.patch_embed.proj", upload(self.tile.pixel_values, self.dtype))
        positions = self.resized_positions(layers.weights[f"{tower}.pos_embed.weight"])
        return [x + positions.astype(self.dtype)]

    def resized_positions(self, table: mx.array) -> mx.array:
        """Resizes the learned square of positions to the tile, bilinearly. Returns (patches, width)."""
        side = math.isqrt(len(table))
        square = table[: side * side].astype(mx.float32)
        by_row = _interpolation(self.tile.rows, side) @ square.reshape(side, -1)
        resized = _interpolation(self.tile.columns, side) @ by_row.reshape(self.tile.rows, side, -1)
        return self.in_squares(resized).flatten(0, 1)

    def block(self, name: str, layers: Layers, state: State) -> State:
        x, *deepstack = state
        normed = layers.layer_norm(f"{name}.norm1", x, _NORM_EPS)
        x = x + self.attention(f"{name}.attn", layers, normed)

        normed = layers.layer_norm(f"{name}.norm2", x, _NORM_EPS)
        up = layers.linear(f"{name}.mlp.linear_fc1", normed)
        down = layers.linear(f"{name}.mlp.linear_fc2", self.activation(up))
        return [x + down, *deepstack]

    def attention(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        qkv = self.by_head(layers.linear(f"{name}.qkv", x))
        q, k, v = mx.split(qkv, 3, axis=1)
        q = rotate(q, self.angles)
        k = rotate(k, self.angles)
        attended = layers.attention(q, k, v, scale=self.shapes.head_dim**-0.5)
        return layers.linear(f"{name}.proj", attended)

    @cached_property
    def angles(self) -> mx.array:
        """(patches, 1, head_dim / 2): the row's angles, and then the column's."""
        in_reading_order = self.axial_angles(self.tile.coordinates)
        return self.in_squares(in_reading_order).reshape(len(in_reading_order), 1, -1)

    def add_deepstack(self, merger: str, layers: Layers, state: State) -> State:
        return [*state, self.merge(merger, layers, state[0])]

    def finish(self, layers: Layers, state: State) -> State:
        x, *deepstack = state
        features = self.merge(f"{self.vision.tower}.merger", layers, x)
        return [mx.stack([features, *deepstack], axis=1)]

    def merge(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        """Maps (patches, width) to (tokens, hidden_size). The norm's size says if it is for patches or for squares."""
        num_tokens = len(x) // self.vision.merge_size**2
        norm_size = layers.weights[f"{name}.norm.weight"].size
        normed = layers.layer_norm(f"{name}.norm", x.reshape(-1, norm_size), _NORM_EPS)
        up = layers.linear(f"{name}.linear_fc1", normed.reshape(num_tokens, -1))
        return layers.linear(f"{name}.linear_fc2", nn.gelu(up))


def _interpolation(size: int, source_size: int) -> mx.array:
    """Returns (size, source_size): the weights of linear interpolation, with the first and last points aligned."""
    points = np.linspace(0, source_size - 1, size)
    distances = np.abs(points[:, None] - np.arange(source_size))
    weights = np.maximum(0, 1 - distances)
    return upload(weights.astype(np.float32))
