"""Frozen linear layers, dense or quantized, with an optional LoRA or DoRA update."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from macft.adapters.adapter import MAGNITUDE, A, B, dropout_threshold
from macft.backends.devices import DEQUANTIZED_AT_ONCE, FastPath
from macft.backends.mlx.arrays import Arrays, split
from macft.backends.mlx.block_tensors import LoraGroup
from macft.backends.mlx.forward_context import DownProjection, ForwardContext
from macft.backends.mlx.kernels.lora import add_lora_up, lora_down
from macft.backends.mlx.kernels.quantized_matmul import QuantizationFormat, dequantize, frozen_matmul, select_rows


class LoraLayer(nn.Module):
    """Holds a frozen matrix's arrays as its own items, and finds its trained tensors in the forward context.

    `path` is the layer's name within its block. `adapted_as` is for a layer that shares its LoRA tensors with another:
    it gives their path, and this layer's share of their outputs.
    """

    def __init__(self, path: str, context: ForwardContext, adapted_as: tuple[str, slice] | None = None) -> None:
        super().__init__()
        self.path = path
        self.context = context
        self.lora_path, self.lora_outputs = adapted_as or (path, slice(None))
        self.quantization: QuantizationFormat | None = None
        self.is_per_position = False
        """Whether a token's output matters only to that token, so that the last block may skip some."""

    def set_arrays(self, arrays: Arrays) -> None:
        """Adds or replaces frozen arrays. `nn.Module.update` would refuse names that it does not have yet."""
        dict.update(self, arrays)

    def dora_norms(self, trained: Arrays, scale: float) -> mx.array:
        """Returns the norm of each row of the matrix with its update, (out_features,). It takes a slice at a time."""
        lora_a = trained[f"{self.path}.{A}"]
        lora_b = trained[f"{self.path}.{B}"]
        dtype = getattr(mx, self.context.device.dtype)
        rows_at_once = max(1, DEQUANTIZED_AT_ONCE // lora_a.shape[1])

        norms = []
        for start in range(0, len(lora_b), rows_at_once):
            rows = slice(start, start + rows_at_once)
            frozen = select_rows(self, rows)
            weight = dequantize(frozen, self.quantization, dtype).astype(mx.float32) * frozen.get("row_scales", 1)
            norms.append(mx.linalg.norm(weight + scale * lora_b[rows] @ lora_a, axis=1))
            mx.eval(norms[-1])
        return mx.concatenate(norms)

    def _lora_tensors(self) -> list[mx.array]:
        """Returns LoRA's A and B, or nothing if this layer is not adapted."""
        block = self.context.block
        if self.lora_path not in block.lora_scales:
            return []
        return [block.trained[f"{self.lora_path}.{A}"], block.trained[f"{self.lora_path}.{B}"]]

    def _fully_trained(self) -> Arrays:
        """Returns this layer's `weight` and `bias`, where full fine-tuning trains them."""
        trained = self.context.block.trained
        tensors = {}
        for part in ("weight", "bias"):
            name = f"{self.path}.{part}"
            if name in trained:
                tensors[part] = trained[name]
        return tensors

    def _compute_or_reuse(self, project: Callable[..., mx.array], x: mx.array, fully_trained: Arrays) -> mx.array:
        """Returns `project(x, *trained tensors)`, which the backward pass does not compute again.

        The trained tensors must be arguments, since only those get a gradient when the saved output is reused.
        """
        trained = self._lora_tensors() or fully_trained.values()
        return self.context.block.compute_or_reuse(self.path, project, x, *trained)


class LoraLinear(LoraLayer):
    """Takes the place of `nn.Linear`."""

    def __call__(self, x: mx.array) -> mx.array:
        """Maps (..., in_features) to (..., out_features), and computes each distinct token once."""
        block = self.context.block
        if block.projections:
            return block.projections(self.path, x)
        if self.context.batched_decoding.is_running:
            return self.context.batched_matmul(self, self._project, x)

        padded_rows = block.padded_rows
        # A layer's second use in a block is for something other than tokens, such as DeBERTa's relative positions.
        is_second_use = self.path in block.outputs
        if is_second_use or (padded_rows and not padded_rows.matches(x)):
            y = self._project(x.reshape(-1, x.shape[-1]))
        elif padded_rows:
            y = padded_rows.pad(self._project_tokens(self._as_tokens(x)))
        else:
            y = self._project_tokens(self._as_tokens(x))
        return y.reshape(*x.shape[:-1], -1)

    def _as_tokens(self, x: mx.array) -> mx.array:
        """Returns `x` as (tokens, in_features). A group's layers get the very same array, if they were given one."""
        block = self.context.block
        group = block.lora_groups.get(self.path)
        if group in block.flattened_inputs:
            source, tokens = block.flattened_inputs[group]
            if source is x:
                return tokens

        tokens = block.padded_rows.unpad(x) if block.padded_rows else x.reshape(-1, x.shape[-1])
        if group:
            block.flattened_inputs[group] = (x, tokens)
        return tokens

    def _project_tokens(self, x: mx.array) -> mx.array:
        """Projects the micro-batch's distinct tokens, (tokens, in_features), with dropout if there is any."""
        block = self.context.block
        dropout_keys = block.batch.get("dropout_keys")
        if self.is_per_position:
            return block.only_where_needed(self._project, x, dropout_keys)
        return self._project(x, dropout_keys)

    def _project(self, x: mx.array, dropout_keys: mx.array | None = None) -> mx.array:
        """Maps `x`, (tokens, in_features), to (tokens, out_features). `dropout_keys` is (tokens,)."""
        block = self.context.block
        group = block.lora_groups.get(self.path)
        if group and dropout_keys is None and self.context.device.uses(FastPath.FUSED_LORA):
            y = self._project_fused(x, group)
        else:
            y = self._project_plainly(x, dropout_keys)
        if not self._is_dora:
            return y

        # DoRA rescales each output feature, before the bias. As in PEFT, dropout applies to all that it adds.
        rescaled = y
        if dropout_keys is not None:
            dropped = _drop(x, dropout_keys, self, self.context.dropout)
            rescaled = self._frozen_projection(len(x))(dropped) / (1 - self.context.dropout)
            lora_a, lora_b = self._lora_tensors()
            rescaled = rescaled + _lora_update(dropped, lora_a, lora_b, self._lora_scale(dropout_keys))
        magnitude = block.trained[f"{self.path}.{MAGNITUDE}"]
        y = y + rescaled * (magnitude / self["dora_norms"] - 1).astype(y.dtype)
        if "bias" in self:
            y = y + self["bias"]
        return y

    # The backward pass may trace the `project` of the next two methods again, after the block's call has ended. So it
    # holds copies of all that can change.

    def _project_fused(self, x: mx.array, group: LoraGroup) -> mx.array:
        """Takes two matmuls and no other kernel, beside the one that the group shares."""
        block = self.context.block
        down = self._down_projection(x, group)
        frozen_projection = self._frozen_projection(len(x))
        bias = None if self._is_dora else self.get("bias")

        def project(x: mx.array, low_rank: mx.array, lora_b: mx.array) -> mx.array:
            y = add_lora_up(frozen_projection(x), low_rank, lora_b)
            return y if bias is None else y + bias

        lora_b = block.trained[f"{self.path}.{B}"].astype(x.dtype)
        return block.compute_or_reuse(self.path, project, down.x, down.low_ranks[self.path], lora_b)

    def _project_plainly(self, x: mx.array, dropout_keys: mx.array | None) -> mx.array:
        """Serves a layer with no adapter, one that is fully trained, and LoRA with dropout."""
        frozen = dict(self)
        fully_trained = self._fully_trained()
        fused = self.context.device.uses_quantized_matmul(len(x))
        scale = self._lora_scale(dropout_keys)
        adds_bias = not self._is_dora
        dropout = self.context.dropout

        def project(x: mx.array, *trained: mx.array) -> mx.array:
            arrays = dict(frozen)
            for part, tensor in zip(fully_trained, trained):
                dtype = frozen.get("bias", x).dtype if part == "bias" else x.dtype
                arrays[part] = tensor.astype(dtype)
            y = frozen_matmul(x, arrays, self.quantization, fused)
            if trained and not fully_trained:
                lora_a, lora_b = trained
                y = y + _lora_update(_drop(x, dropout_keys, frozen, dropout), lora_a, lora_b, scale)
            if "bias" in arrays and adds_bias:
                y = y + arrays["bias"]
            return y

        return self._compute_or_reuse(project, x, fully_trained)

    def _down_projection(self, x: mx.array, group: LoraGroup) -> DownProjection:
        """Multiplies `x` by the group's A, unless another of its layers has done so."""
        block = self.context.block
        down = block.down_projections.get(group)
        if down and down.source is x:
            return down

        name = f"{group.paths[0]}.{A}"
        lora_a = group.lora_a.astype(x.dtype)
        same_x, low_rank = lora_down(x, lora_a, block.lora_scales[self.path], block.saved(name))
        low_ranks = split(block.record(name, low_rank), group.ranks, axis=1)
        down = DownProjection(x, same_x, dict(zip(group.paths, low_ranks)))
        block.down_projections[group] = down
        return down

    def _frozen_projection(self, num_tokens: int) -> Callable[[mx.array], mx.array]:
        """Returns the product with the frozen matrix as it is now, without the bias."""
        fused = self.context.device.uses_quantized_matmul(num_tokens)
        return partial(frozen_matmul, matrix=dict(self), quantization=self.quantization, fused=fused)

    def _lora_scale(self, dropout_keys: mx.array | None) -> float:
        scale = self.context.block.lora_scales.get(self.lora_path, 0.0)
        if dropout_keys is None:
            return scale
        return scale / (1 - self.context.dropout)

    @property
    def _is_dora(self) -> bool:
        block = self.context.block
        return self.path in block.lora_scales and f"{self.path}.{MAGNITUDE}" in block.trained


def _lora_update(x: mx.array, lora_a: mx.array, lora_b: mx.array, scale: float) -> mx.array:
    low_rank = (x @ lora_a.astype(x.dtype).T) * scale
    return low_rank @ lora_b.astype(x.dtype).T


def _drop(x: mx.array, dropout_keys: mx.array | None, frozen: Arrays, dropout: float) -> mx.array:
    """Zeroes the inputs that dropout drops. It leaves the rescaling of the others to the caller."""
    if dropout_keys is None:
        return x
    hashes = dropout_keys[:, None] * frozen["feature_keys"]
    return x * (hashes >= dropout_threshold(dropout))


class LinearHalf(nn.Module):
    """Stands for one of two layers in mlx-lm that are a single linear layer in transformers and in the adapter.

    `index` says which half. The outputs are simply cut in two, unless the layer is latent attention's up-projection.
    Then `num_heads` is given, and each head's outputs are `key_dim` for its key, followed by its value.
    """

    def __init__(self, fused: LoraLinear, in_features: int, index: int, num_heads: int = 0, key_dim: int = 0) -> None:
        super().__init__()
        self.in_features = in_features
        self.index = index
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.get_fused = lambda: fused  # As an attribute, the layer would become a child of both halves.

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        """`transpose` is in mlx-lm's signature. The shape of `x` and `index` already say what is wanted."""
        if not self.num_heads:
            return mx.split(self._fused_output(x), 2, axis=-1)[self.index]

        # Latents, (rows, 1, length, rank), become each head's keys or values, (rows, heads, length, dim).
        if x.shape[1] == 1 and x.shape[2] > 1:
            return self._per_head(self._fused_output(x[:, 0])).swapaxes(1, 2)

        # For one token, mlx-lm moves the query into the latent space and the result out of it, which takes the matrix.
        identity = mx.eye(self.in_features, dtype=x.dtype)
        matrices = self._per_head(self._fused_output(identity)).swapaxes(0, 1)
        if self.index == 0:
            matrices = matrices.swapaxes(1, 2)
        return x @ matrices

    def _per_head(self, output: mx.array) -> mx.array:
        """Picks this half, (..., heads, dim), from the fused layer's `output`, (..., out_features)."""
        by_head = mx.unflatten(output, -1, (self.num_heads, -1))
        return mx.split(by_head, [self.key_dim], axis=-1)[self.index]

    def _fused_output(self, x: mx.array) -> mx.array:
        """Runs the fused layer for whichever half is called first, and keeps the output for the other."""
        fused = self.get_fused()
        outputs = fused.context.block.fused_outputs
        if fused.path not in outputs:
            outputs[fused.path] = fused(x)
        return outputs[fused.path]
