"""The experts of a mixture-of-experts block, frozen and with an optional LoRA update."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.backends.devices import FastPath
from macft.backends.mlx.forward_context import ForwardContext
from macft.backends.mlx.kernels.quantized_matmul import Routing, expert_matmul, frozen_matmul
from macft.backends.mlx.layers.lora import LoraLayer


class LoraExpertLinear(LoraLayer):
    """Takes the place of mlx-lm's `SwitchLinear`, which is one projection of all the experts."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """Maps `x`, (..., 1, in_features), through the experts in `indices`, to (*indices.shape, 1, out_features)."""
        block = self.context.block
        if self.context.need_experts:
            # Reading new indices would evaluate part of the backward pass early. MLX lays out a matmul's gradient,
            # and so rounds it, by whether its operands have been evaluated.
            indices = block.reuse_indices("experts", indices)
            self.context.need_experts(np.unique(np.array(indices)).tolist())

        frozen = dict(self)
        fully_trained = self._fully_trained()
        scale = block.lora_scales.get(self.lora_path, 0.0)
        routing = Routing(rhs_indices=indices, sorted_indices=sorted_indices)
        # Fused even on a CPU: dequantizing first would hold every expert, and not only those in use.
        fused = FastPath.QUANTIZED_MATMUL not in self.context.device.failed

        def project(x: mx.array, *trained: mx.array) -> mx.array:
            arrays = dict(frozen)
            for part, tensor in zip(fully_trained, trained):
                arrays[part] = tensor.astype(x.dtype)
            y = frozen_matmul(x, arrays, self.quantization, fused, routing=routing)
            if trained and not fully_trained:
                lora_a, lora_b = trained
                if block.projections:  # Casting a few tokens costs far less than casting every expert's A and B.
                    x = x.astype(lora_a.dtype)
                low_rank = expert_matmul(x, lora_a.swapaxes(1, 2), routing) * scale
                update = expert_matmul(low_rank, lora_b[:, self.lora_outputs].swapaxes(1, 2), routing)
                y = y + update.astype(y.dtype)
            if "bias" in arrays:
                y = y + arrays["bias"][indices][..., None, :]
            return y

        return self._compute_or_reuse(project, x, fully_trained)


class DistinctTokenExperts(nn.Module):
    """Wraps mlx-lm's experts so that they skip padding, repeated tokens and, in the last block, unread tokens."""

    def __init__(self, experts: nn.Module, context: ForwardContext) -> None:
        super().__init__()
        self.experts = experts
        self.context = context

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        """Maps `x`, (..., hidden_size), and `indices`, (..., top_k), to (..., top_k, hidden_size)."""
        if self.context.batched_decoding.is_running:
            return self.context.batched_matmul(self, self.experts, x, indices)

        block = self.context.block
        padded_rows = block.padded_rows
        indices = mx.stop_gradient(indices)
        if not padded_rows:
            return block.only_where_needed(self.experts, x, indices)
        if not padded_rows.matches(x):
            return self.experts(x, indices)
        y = block.only_where_needed(self.experts, padded_rows.unpad(x), padded_rows.unpad(indices))
        return padded_rows.pad(y).reshape(*indices.shape, -1)
