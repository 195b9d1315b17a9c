"""Running the self-check's cases through the code that training runs. On a CPU too, they take Metal's routes.

This module implements `self_check.operations.Operations`.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import cast

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import A, B, Tensors
from macft.backends.decoding.kv_cache import DecodeBatch
from macft.backends.devices import Device, FastPath
from macft.backends.mlx import losses
from macft.backends.mlx.arrays import ARRAY_OPS, to_host, upload
from macft.backends.mlx.block_tensors import LoraGroup
from macft.backends.mlx.device import on_device
from macft.backends.mlx.forward_context import BlockContext, DeviceBatch, ForwardContext
from macft.backends.mlx.kernels.quantized_matmul import frozen_arrays
from macft.backends.mlx.layers import recurrence
from macft.backends.mlx.layers.attention import FlatAttention
from macft.backends.mlx.layers.lora import LoraLinear
from macft.backends.mlx.optimizer import MlxAdamW
from macft.backends.mlx.row_groups import upload_row_groups
from macft.backends.self_check.cases import (
    Arrays,
    AttentionCase,
    LossCase,
    MatmulCase,
    OptimizerCase,
    RandomInputs,
    decode_in_parts,
)
from macft.data.batching.layouts import as_row_groups
from macft.data.batching.objectives import LogitScaling
from macft.models import blocks
from macft.models.families.family import Family
from macft.models.spec import ModelSpec

_GATED_DELTA_LENGTH = 21


def forget_compiled() -> None:
    """Has nothing to do, since MLX's compiled functions go with their model."""


def quantized_matmul(device: Device, case: MatmulCase, fast: bool) -> Arrays:
    """Returns a quantized LoRA layer's output, and its gradients w.r.t. the input, A and B."""
    routed_as = _as_metal(device)
    if not fast:
        routed_as = routed_as.without(FastPath.QUANTIZED_MATMUL)
    context = ForwardContext(routed_as)
    layer = LoraLinear("layer", context)

    def linear(x: mx.array, lora_a: mx.array, lora_b: mx.array) -> mx.array:
        trained = {f"layer.{A}": lora_a, f"layer.{B}": lora_b}
        context.block = BlockContext(trained=trained, lora_scales={"layer": case.scale})
        return layer(x)

    with on_device(device):
        arrays, layer.quantization = frozen_arrays("weight", case.weight, device)
        layer.set_arrays(arrays)
        inputs = [_upload(device, case.x), upload(case.a), upload(case.b)]
        outputs, grads = mx.vjp(linear, inputs, [_upload(device, case.grad)])
        return [to_host(values) for values in (*outputs, *grads)]


def fused_lora(device: Device, inputs: RandomInputs) -> tuple[Arrays, Arrays]:
    """Returns the outputs and gradients of two layers that share an input: fused, and plainly in float32 on the CPU."""
    paths = ("gate_proj", "up_proj")
    rank = 8
    in_features = 192
    out_features = 72
    weights = [inputs.normal(out_features, in_features, std=0.02) for _ in paths]
    lora_a = inputs.normal(len(paths) * rank, in_features, std=0.1)
    lora_bs = [inputs.normal(out_features, rank, std=0.1) for _ in paths]
    # A GPU has different kernels for one token, for a few and for many.
    xs = [inputs.normal(tokens, in_features) for tokens in (1, 5, 300)]
    grads = [inputs.normal(len(x), len(paths) * out_features) for x in xs]

    def run(device: Device) -> Arrays:
        context = ForwardContext(device)
        layers = [LoraLinear(path, context) for path in paths]

        def project(x: mx.array, lora_a: mx.array, *lora_bs: mx.array) -> mx.array:
            group = LoraGroup(paths, (rank,) * len(paths), lora_a)
            context.block = BlockContext(lora_scales=dict.fromkeys(paths, 1.5), lora_groups=dict.fromkeys(paths, group))
            for path, layer_a, layer_b in zip(paths, mx.split(lora_a, len(paths)), lora_bs):
                context.block.trained |= {f"{path}.{A}": layer_a, f"{path}.{B}": layer_b}
            return mx.concatenate([layer(x) for layer in layers], axis=1)

        results: Arrays = []
        with on_device(device):
            for layer, weight in zip(layers, weights):
                layer.set_arrays({"weight": _upload(device, weight, device.dtype)})
            for x, grad in zip(xs, grads):
                primals = [_upload(device, values) for values in (x, lora_a, *lora_bs)]
                outputs, primal_grads = mx.vjp(project, primals, [_upload(device, grad)])
                results += map(to_host, (*outputs, *primal_grads))
        return results

    return run(device), run(device.plain_cpu())


def attention(device: Device, case: AttentionCase, varlen: bool) -> Arrays:
    """Returns attention's output, and its gradients w.r.t. q, k and v. MLX has no variable-length form."""
    with on_device(device):
        layout = as_row_groups(case.prefix_tree, len(case.q), case.causal)
        device_batch = DeviceBatch(row_groups=upload_row_groups(layout))
        q, k, v, grad = (_upload(device, values) for values in (case.q, case.k, case.v, case.grad))
        attend = _attention_function(device, case, device_batch, forward_only=False)
        outputs, grads = mx.vjp(attend, [q, k, v], [grad])
        if device.activation_dtype != "float32":  # With no gradient, half precision goes to other kernels.
            attend = _attention_function(device, case, device_batch, forward_only=True)
            outputs = [attend(q, k, v)]
        return [to_host(values) for values in (*outputs, *grads)]


def decoding(device: Device, case: AttentionCase) -> np.ndarray:
    """Returns attention's output when the case's tokens are decode_in_parts through KV caches."""

    def decode_step(decoding: DecodeBatch, tokens: np.ndarray) -> np.ndarray:
        q, k, v = (_upload(device, values[tokens]) for values in (case.q, case.k, case.v))
        attend = _attention_function(device, case, {"decoding": decoding, "cache_views": {}}, forward_only=True)
        return to_host(attend(q, k, v))

    with on_device(device):
        return decode_in_parts(len(case.q), ARRAY_OPS, decode_step)


def gated_delta(device: Device, inputs: RandomInputs) -> tuple[Arrays, Arrays]:
    """Returns the gated delta rule's output and gradients twice: from Metal's fused call, and in float32 on the CPU."""
    num_key_heads, num_value_heads = recurrence.FUSED_HEADS[1]
    head_dim = recurrence.FUSED_HEAD_DIM
    key_shape = (1, _GATED_DELTA_LENGTH, num_key_heads, head_dim)
    gate_shape = (1, _GATED_DELTA_LENGTH, num_value_heads)
    q = inputs.normal(*key_shape, std=head_dim**-0.5)
    k = inputs.normal(*key_shape, std=head_dim**-0.5)
    v = inputs.normal(*gate_shape, head_dim)
    decay_gate = inputs.normal(*gate_shape)
    write_gate = inputs.normal(*gate_shape)
    grad = inputs.normal(*gate_shape, head_dim)

    def run(device: Device, routed_as: Device) -> Arrays:
        def update(q: mx.array, k: mx.array, v: mx.array, a: mx.array, b: mx.array) -> mx.array:
            per_head = mx.full(num_value_heads, -1.0)
            output, _ = recurrence.gated_delta_update(routed_as, q, k, v, a, b, A_log=per_head, dt_bias=per_head)
            return output

        with on_device(device):
            arrays = [_upload(device, values) for values in (q, k, v, decay_gate, write_gate)]
            outputs, grads = mx.vjp(update, arrays, [_upload(device, grad)])
            return [to_host(values[0]) for values in (*outputs, *grads)]

    cpu = device.plain_cpu()
    return run(device, _as_metal(device)), run(cpu, cpu)


def loss(device: Device, case: LossCase) -> Arrays:
    """Returns the targets' log-probabilities, (positions, 1), and their gradients w.r.t. the hidden states."""
    with on_device(device):
        config = losses.HeadConfig(LogitScaling(1.0, case.cap))
        head = {"weight": _upload(device, case.head, device.dtype)}
        hidden = _upload(device, case.hidden)
        log_probs, hidden_grads, _ = losses.score_targets(config, True, head, hidden, upload(case.targets))
        return [to_host(log_probs[:, None]), to_host(hidden_grads)]


def adamw(device: Device, case: OptimizerCase) -> tuple[Tensors, float]:
    """Returns the weights after the case's steps, and the last gradient's norm."""
    with on_device(device):
        return case.run(MlxAdamW(case.layout, case.weights, device))


def _attention_function(
    device: Device, case: AttentionCase, device_batch: DeviceBatch, *, forward_only: bool
) -> Callable[[mx.array, mx.array, mx.array], mx.array]:
    """Returns attention as a function of q, k and v, each (tokens, heads, head_dim)."""
    # AttentionCase reads only these two of a spec's facts.
    spec = SimpleNamespace(attention_cap=case.cap, family=Family(is_encoder=not case.causal))
    shape = blocks.Attention(case.q.shape[1], case.k.shape[1], case.head_dim, case.window)
    context = ForwardContext(_as_metal(device), block=BlockContext(batch=device_batch, forward_only=forward_only))
    layer = FlatAttention(cast(ModelSpec, spec), shape, context)

    def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return layer(q[:, :, None], k[:, :, None], v[:, :, None], None, case.scale, None)[:, :, 0]

    return attend


def _as_metal(device: Device) -> Device:
    return replace(device, name="gpu")


def _upload(device: Device, values: np.ndarray, dtype: str | None = None) -> mx.array:
    return upload(values, getattr(mx, dtype or device.activation_dtype))
