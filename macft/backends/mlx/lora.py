"""Frozen linear layers and experts, dense or quantized, with an optional LoRA update."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.backends.devices import FastPath
from macft.backends.mlx.call import Call
from macft.backends.mlx.products import Packing, gathered, multiply
from macft.models.adapter import A, B, dropout_threshold


class Adapted(nn.Module):
    def __init__(self, path: str, call: Call, adapted_as: tuple[str, slice] | None = None) -> None:
        super().__init__()
        self.path, self.call = path, call
        self.adapted, self.outputs = adapted_as or (path, slice(None))
        self.packing: Packing | None = None

    def once(self, project: Callable[..., mx.array], x: mx.array) -> mx.array:
        """`project(x, A, B)`, or `project(x)`. Its result is noted for the backward pass, or taken from the note."""
        binding = self.call.binding
        lora = [binding.trained[f"{self.adapted}.{part}"] for part in (A, B)] if self.adapted in binding.scales else []
        key = self.path if self.path not in binding.outputs else f"{self.path} {len(binding.outputs)}"
        binding.outputs[key] = (_with_known_output(project, binding.known[key]) if key in binding.known else project)(
            x, *lora
        )
        return binding.outputs[key]


class AdaptedLinear(Adapted):
    def __call__(self, x: mx.array) -> mx.array:
        if self.call.shared.is_running:
            return self.call.shared_product(self, lambda rows: self._project(rows, None), x)
        binding = self.call.binding
        # A layer's second use in a block is for something other than tokens, such as DeBERTa's relative positions.
        if self.path in binding.outputs or (binding.rows and not binding.rows.holds(x)):
            y = self._project(x.reshape(-1, x.shape[-1]), None)
        elif binding.rows:
            y = binding.rows.spread(self._project(binding.rows.distinct(x), binding.context.get("token_keys")))
        else:
            y = self._project(x.reshape(-1, x.shape[-1]), binding.context.get("token_keys"))
        return y.reshape(*x.shape[:-1], -1)

    def _project(self, x: mx.array, keys: mx.array | None) -> mx.array:
        frozen, scale, dropout = dict(self), self.call.binding.scales.get(self.adapted, 0.0), self.call.dropout
        fused = self.call.device.uses(FastPath.QUANTIZED_MATMUL)

        def project(x: mx.array, *lora: mx.array) -> mx.array:
            y = multiply(x, frozen, self.packing, fused)
            if lora:
                factor = scale
                if keys is not None:
                    x = x * (keys[:, None] * frozen["feature_keys"] >= dropout_threshold(dropout))
                    factor /= 1 - dropout
                y = y + ((x @ lora[0].astype(x.dtype).T) * factor) @ lora[1].astype(x.dtype).T
            return y + frozen["bias"] if "bias" in frozen else y

        return self.once(project, x)


class ExpertLinear(Adapted):
    """In the place of mlx-lm's `SwitchLinear`."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if self.call.need_experts:
            self.call.need_experts(np.unique(np.array(indices)).tolist())
        frozen, scale = dict(self), self.call.binding.scales.get(self.adapted, 0.0)
        routing = {"rhs_indices": indices, "sorted_indices": sorted_indices}
        # Even on a CPU: unpacking first would hold every expert, and not only those in use.
        fused = FastPath.QUANTIZED_MATMUL not in self.call.device.failed

        def project(x: mx.array, *lora: mx.array) -> mx.array:
            y = multiply(x, frozen, self.packing, fused, routing=routing)
            if lora:
                low = gathered(x, lora[0].swapaxes(1, 2), routing) * scale
                y = y + gathered(low, lora[1][:, self.outputs].swapaxes(1, 2), routing)
            return y + frozen["bias"][indices][..., None, :] if "bias" in frozen else y

        return self.once(project, x)


def _with_known_output(function: Callable[..., mx.array], output: mx.array) -> Callable[..., mx.array]:
    """Has the function's gradient. Its forward product is never needed, so lazy evaluation never runs it."""

    def gradient(primals: mx.array | tuple[mx.array, ...], grad: mx.array, _: mx.array) -> list[mx.array]:
        return mx.vjp(function, [primals] if isinstance(primals, mx.array) else list(primals), [grad])[1]

    known = mx.custom_function(lambda *_: output)
    known.vjp(gradient)
    return known
