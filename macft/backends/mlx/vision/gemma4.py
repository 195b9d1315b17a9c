"""Gemma 4's tower and projector."""

from functools import cached_property

import mlx.core as mx

from macft.backends.mlx.arrays import upload
from macft.backends.mlx.vision.architecture import Architecture, Stage, State
from macft.backends.mlx.vision.layers import Layers, rotate


class Gemma4(Architecture):
    """Has Gemma's own blocks. It takes a tile of any size, and averages each square of patches."""

    def stages(self) -> list[Stage]:
        embedding = Stage(self.embed, f"{self.vision.tower}.patch_embedder")
        return [embedding, *self.block_stages(), Stage(self.finish, self.vision.projector)]

    def embed(self, layers: Layers, _state: State) -> State:
        name = f"{self.vision.tower}.patch_embedder"
        pixels = upload(2 * (self.tile.pixel_values - 0.5), self.dtype)
        x = layers.linear(f"{name}.input_proj", pixels)
        by_column, by_row = layers.weights[f"{name}.position_embedding_table"]
        positions = by_row[: self.tile.rows, None] + by_column[: self.tile.columns]
        return [x + positions.flatten(0, 1)]

    def block(self, name: str, layers: Layers, state: State) -> State:
        (x,) = state
        eps = self.config.rms_norm_eps
        normed = layers.rms_norm(f"{name}.input_layernorm", x, eps)
        attended = self.attention(f"{name}.self_attn", layers, normed)
        x = x + layers.rms_norm(f"{name}.post_attention_layernorm", attended, eps)

        normed = layers.rms_norm(f"{name}.pre_feedforward_layernorm", x, eps)
        gate = self.clipped_linear(f"{name}.mlp.gate_proj", layers, normed)
        up = self.clipped_linear(f"{name}.mlp.up_proj", layers, normed)
        down = self.clipped_linear(f"{name}.mlp.down_proj", layers, self.activation(gate) * up)
        return [x + layers.rms_norm(f"{name}.post_feedforward_layernorm", down, eps)]

    def attention(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        eps = self.config.rms_norm_eps
        q = self.by_head(self.clipped_linear(f"{name}.q_proj", layers, x))
        k = self.by_head(self.clipped_linear(f"{name}.k_proj", layers, x))
        v = self.by_head(self.clipped_linear(f"{name}.v_proj", layers, x))

        q = self.rotated(layers.rms_norm(f"{name}.q_norm", q, eps))
        k = self.rotated(layers.rms_norm(f"{name}.k_norm", k, eps))
        v = mx.fast.rms_norm(v, None, eps)
        attended = layers.attention(q, k, v, scale=1.0)
        return self.clipped_linear(f"{name}.o_proj", layers, attended)

    def rotated(self, x: mx.array) -> mx.array:
        """Rotates the first half of each head by the patch's column, and the second by its row."""
        halves = mx.unflatten(x, -1, (2, -1))
        return rotate(halves, self.angles).reshape(x.shape)

    @cached_property
    def angles(self) -> mx.array:
        return self.axial_angles(self.tile.coordinates[:, ::-1])

    def clipped_linear(self, name: str, layers: Layers, x: mx.array) -> mx.array:
        if not self.shapes.is_clipped:
            return layers.linear(f"{name}.linear", x)
        weights = layers.weights
        x = mx.clip(x, weights[f"{name}.input_min"], weights[f"{name}.input_max"])
        y = layers.linear(f"{name}.linear", x)
        return mx.clip(y, weights[f"{name}.output_min"], weights[f"{name}.output_max"])

    def finish(self, layers: Layers, state: State) -> State:
        (x,) = state
        tower = self.vision.tower
        # The factor can take the values past float16's range.
        pooled = self.in_squares(x).astype(mx.float32).mean(axis=1)
        pooled = pooled * self.config.hidden_size**0.5
        if self.config.standardize:
            pooled = (pooled - layers.weights[f"{tower}.std_bias"]) * layers.weights[f"{tower}.std_scale"]
        normed = mx.fast.rms_norm(pooled, None, self.config.rms_norm_eps)
        features = layers.linear(f"{self.vision.projector}.embedding_projection", normed.astype(self.dtype))
        return [features[:, None]]
