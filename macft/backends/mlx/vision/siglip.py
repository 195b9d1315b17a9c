"""The SigLIP tower, with Idefics3's projector or Gemma 3's."""

from abc import abstractmethod

import mlx.core as mx
import numpy as np

from macft.backends.mlx.arrays import upload
from macft.backends.mlx.vision.architecture import Architecture, Stage, State
from macft.backends.mlx.vision.layers import Layers


class Siglip(Architecture):
    """A plain vision transformer, with a learned position for each patch of a square."""

    def stages(self) -> list[Stage]:
        return [Stage(self.embed), *self.block_stages(), Stage(self.finish, self.vision.projector)]

    def embed(self, layers: Layers, _state: State) -> State:
        name = f"{self.vision.tower}.embeddings"
        x = layers.linear(f"{name}.patch_embedding", upload(self.patches(), self.dtype))
        table = layers.weights[f"{name}.position_embedding.weight"]
        return [x + table[upload(self.position_ids())]]

    def patches(self) -> np.ndarray:
        """Returns (patches, channels * patch_size ** 2). As a convolution does, it drops pixels that are left over."""
        rows = self.tile.rows
        columns = self.tile.columns
        size = self.vision.patch_size
        pixels = self.tile.pixel_values[:, : rows * size, : columns * size]
        grid = pixels.reshape(-1, rows, size, columns, size)
        return grid.transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)

    def position_ids(self) -> np.ndarray:
        return np.arange(self.tile.rows * self.tile.columns)

    def block(self, name: str, layers: Layers, state: State) -> State:
        (x,) = state
        eps = self.config.layer_norm_eps
        normed = layers.layer_norm(f"{name}.layer_norm1", x, eps)
        x = x + self.attention(f"{name}.self_attn", layers, normed)

        normed = layers.layer_norm(f"{name}.layer_norm2", x, eps)
        up = layers.linear(f"{name}.mlp.fc1", normed)
        down = layers.linear(f"{name}.mlp.fc2", self.activation(up))
        return [x + down]

    def attention(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        q = self.by_head(layers.linear(f"{name}.q_proj", x))
        k = self.by_head(layers.linear(f"{name}.k_proj", x))
        v = self.by_head(layers.linear(f"{name}.v_proj", x))
        attended = layers.attention(q, k, v, scale=self.shapes.head_dim**-0.5)
        return layers.linear(f"{name}.out_proj", attended)

    def finish(self, layers: Layers, state: State) -> State:
        (x,) = state
        normed = layers.layer_norm(f"{self.vision.tower}.post_layernorm", x, self.config.layer_norm_eps)
        features = self.project(layers, self.in_squares(normed))
        return [features[:, None]]

    @abstractmethod
    def project(self, layers: Layers, squares: mx.array) -> mx.array:
        """Maps what `in_squares` returns to the text model's (tokens, hidden_size)."""


class Idefics3(Siglip):
    """Joins each square of patches into one vector, which is known as pixel shuffle."""

    def position_ids(self) -> np.ndarray:
        """Spreads a tile of any size over the learned square. The arithmetic is float32, as transformers' is."""
        side = self.config.image_size // self.vision.patch_size
        boundaries = (np.arange(1, side) / side).astype(np.float32)
        steps = 1 / np.array([self.tile.rows, self.tile.columns], np.float32)
        fractions = self.tile.coordinates.astype(np.float32) * steps
        rows, columns = np.searchsorted(boundaries, fractions, side="right").T
        return rows * side + columns

    def project(self, layers: Layers, squares: mx.array) -> mx.array:
        return layers.linear(f"{self.vision.projector}.modality_projection.proj", squares.flatten(1))


class Gemma3(Siglip):
    """Averages each square of patches."""

    def project(self, layers: Layers, squares: mx.array) -> mx.array:
        name = self.vision.projector
        pooled = squares.astype(mx.float32).mean(axis=1)
        norm_weight = 1 + layers.weights[f"{name}.mm_soft_emb_norm.weight"].astype(mx.float32)
        normed = mx.fast.rms_norm(pooled, norm_weight, self.config.layer_norm_eps)
        return normed.astype(self.dtype) @ layers.weights[f"{name}.mm_input_projection_weight"]
