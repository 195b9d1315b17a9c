"""Frozen linear layers and experts, dense or quantized, with an optional LoRA update."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, B, dropout_threshold
from macft.backends.devices import UNPACKED_AT_ONCE, FastPath
from macft.backends.mlx.call import Arrays, Call
from macft.backends.mlx.kernels.quantized_matmul import Packing, all_gather, multiply, rows_of, unpacked


class Adapted(nn.Module):
    def __init__(self, path: str, call: Call, adapted_as: tuple[str, slice] | None = None) -> None:
        super().__init__()
        self.path, self.call = path, call
        self.adapted, self.outputs = adapted_as or (path, slice(None))
        self.packing: Packing | None = None
        self.is_per_position = False

    @property
    def whole(self) -> dict[str, mx.array]:
        """Its own tensors that are trained in full."""
        trained = self.call.binding.trained
        return {part: trained[f"{self.path}.{part}"] for part in ("weight", "bias") if f"{self.path}.{part}" in trained}

    def row_norms(self, trained: Arrays, scale: float) -> mx.array:
        """Of the matrix with its update, a slice at a time."""
        (a, b), norms = (trained[f"{self.path}.{part}"] for part in (A, B)), []
        for start in range(0, len(b), height := max(1, UNPACKED_AT_ONCE // a.shape[1])):
            part = rows_of(self, slice(start, start + height))
            weight = unpacked(part, self.packing, getattr(mx, self.call.device.dtype)).astype(mx.float32) * part.get(
                "row_scales", 1
            )
            norms.append(mx.linalg.norm(weight + scale * b[start : start + height] @ a, axis=1))
            mx.eval(norms[-1])
        return mx.concatenate(norms)

    def once(self, project: Callable[..., mx.array], x: mx.array) -> mx.array:
        """`project(x, *trained)`, which the backward pass does not compute again."""
        binding = self.call.binding
        trained = (
            [binding.trained[f"{self.adapted}.{part}"] for part in (A, B)] if self.adapted in binding.scales else []
        )
        return binding.once(self.path, project, x, *trained or self.whole.values())


class AdaptedLinear(Adapted):
    def __call__(self, x: mx.array) -> mx.array:
        if self.call.shared.is_running:
            return self.call.shared_product(self, lambda rows: self._project(rows, None), x)
        binding, keys = self.call.binding, self.call.binding.context.get("token_keys")
        of_tokens = partial(binding.only_where_needed, self._project) if self.is_per_position else self._project
        # A layer's second use in a block is for something other than tokens, such as DeBERTa's relative positions.
        if self.path in binding.outputs or (binding.rows and not binding.rows.holds(x)):
            y = self._project(x.reshape(-1, x.shape[-1]), None)
        elif binding.rows:
            y = binding.rows.spread(of_tokens(binding.rows.distinct(x), keys))
        else:
            y = of_tokens(x.reshape(-1, x.shape[-1]), keys)
        return y.reshape(*x.shape[:-1], -1)

    def _project(self, x: mx.array, keys: mx.array | None) -> mx.array:
        frozen, scale, dropout = dict(self), self.call.binding.scales.get(self.adapted, 0.0), self.call.dropout
        fused = self.call.device.multiplies_packed(len(x))

        binding, whole = self.call.binding, list(self.whole)
        magnitude = binding.trained.get(f"{self.path}.{MAGNITUDE}") if self.path in binding.scales else None

        def dropped(x: mx.array) -> mx.array:
            return x if keys is None else x * (keys[:, None] * frozen["feature_keys"] >= dropout_threshold(dropout))

        def update(x: mx.array, a: mx.array, b: mx.array) -> mx.array:
            return ((x @ a.astype(x.dtype).T) * (scale if keys is None else scale / (1 - dropout))) @ b.astype(
                x.dtype
            ).T

        def project(x: mx.array, *trained: mx.array) -> mx.array:
            dtypes = {"weight": x.dtype, "bias": frozen.get("bias", x).dtype}
            own = frozen | {part: values.astype(dtypes[part]) for part, values in zip(whole, trained)}
            y = multiply(x, own, self.packing, fused)
            y = y + update(dropped(x), *trained) if trained and not whole else y
            return y + own["bias"] if "bias" in own and magnitude is None else y

        y = self.once(project, x)
        if magnitude is None:
            return y
        scaled = y
        if keys is not None:  # As in PEFT, dropout applies to all that DoRA adds.
            lora = (binding.trained[f"{self.path}.{part}"] for part in (A, B))
            scaled = multiply(dropped(x), frozen, self.packing, fused) / (1 - dropout) + update(dropped(x), *lora)
        y = y + scaled * (magnitude / frozen["norms"] - 1).astype(y.dtype)
        return y + frozen["bias"] if "bias" in frozen else y


class ExpertLinear(Adapted):
    """In the place of mlx-lm's `SwitchLinear`."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if self.call.need_experts:
            # MLX lays out a product's gradient, and so rounds it, by whether its operands have been evaluated.
            indices = self.call.binding.as_in_forward("experts", indices)
            self.call.need_experts(np.unique(np.array(indices)).tolist())
        frozen, scale = dict(self), self.call.binding.scales.get(self.adapted, 0.0)
        routing = {"rhs_indices": indices, "sorted_indices": sorted_indices}
        # Even on a CPU: unpacking first would hold every expert, and not only those in use.
        fused = FastPath.QUANTIZED_MATMUL not in self.call.device.failed

        whole = list(self.whole)

        def project(x: mx.array, *trained: mx.array) -> mx.array:
            own = frozen | {part: values.astype(x.dtype) for part, values in zip(whole, trained)}
            y = multiply(x, own, self.packing, fused, routing=routing)
            if trained and not whole:
                low = all_gather(x, trained[0].swapaxes(1, 2), routing) * scale
                y = y + all_gather(low, trained[1][:, self.outputs].swapaxes(1, 2), routing)
            return y + own["bias"][indices][..., None, :] if "bias" in own else y

        return self.once(project, x)
