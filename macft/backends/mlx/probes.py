"""Connects a `Probe` to the model's layers on MLX.

MLX's modules have no hooks. So each probed layer gets a subclass for the while, as torch's parametrizations do it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from macft.backends.mlx.arrays import to_host, upload
from macft.backends.mlx.kernels.quantized_matmul import dequantize
from macft.backends.mlx.layers.experts import LoraExpertLinear
from macft.backends.mlx.layers.lora import LoraLayer, LoraLinear
from macft.backends.mlx.model import MlxModel
from macft.backends.probes import LayerCall, Probe, ProbeOps

_OPS = ProbeOps(
    outer_sum=lambda first, second: first.swapaxes(-1, -2) @ second,
    take=lambda values, rows: values[upload(rows)],
    concatenate=mx.concatenate,
    to_host=to_host,
)

_Observe = Callable[[mx.array, mx.array | None, mx.array], mx.array]
"""Takes a layer's input, its experts' indices if it has any, and its output. Returns what stands for the output."""


class _ProbedLinear(LoraLinear):
    observe: _Observe

    def __call__(self, x: mx.array) -> mx.array:
        return self.observe(x, None, super().__call__(x))


class _ProbedExpertLinear(LoraExpertLinear):
    observe: _Observe

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        y = super().__call__(x, indices, sorted_indices)
        return self.observe(mx.broadcast_to(x, (*y.shape[:-1], x.shape[-1])), indices, y)


class _Observation(NamedTuple):
    name: str
    layer: LoraLayer
    inputs: mx.array
    indices: mx.array | None
    output_grads: mx.array | None


@contextmanager
def connected(model: MlxModel, probe: Probe) -> Iterator[Callable[[int], None]]:
    """Has the layers report to the probe. Yields what is to be called at each block's end, with its index.

    The blocks must not be compiled.
    """
    # Gradients wait for the block's end. An evaluation within `mx.vjp` would keep the whole block's graph in memory.
    waiting: list[_Observation] = []

    def observe(name: str, layer: LoraLayer, x: mx.array, indices: mx.array | None, y: mx.array) -> mx.array:
        if not probe.needs_grads:
            _report(probe, _Observation(name, layer, x, indices, None))
            return y

        def pass_gradient_on(_primal: mx.array, grad: mx.array, _output: mx.array) -> mx.array:
            waiting.append(_Observation(name, layer, x, indices, grad))
            return grad

        identity = mx.custom_function(lambda values: values)
        identity.vjp(pass_gradient_on)
        return identity(y)

    def finish_block(index: int) -> None:
        while waiting:
            _report(probe, waiting.pop())
        probe.finish_block(index)

    with ExitStack() as stack:
        for block, block_spec in zip(model.blocks, model.spec.blocks):
            for path, layer in block.layers.items():
                name = f"{block_spec.prefix}.{path}.weight"
                if name in probe.shapes:
                    stack.enter_context(_observed(layer, partial(observe, name, layer)))
        yield finish_block


@contextmanager
def _observed(layer: LoraLayer, observe: _Observe) -> Iterator[None]:
    plain_class = type(layer)
    layer.__class__ = _ProbedExpertLinear if isinstance(layer, LoraExpertLinear) else _ProbedLinear
    layer.observe = observe
    try:
        yield
    finally:
        del layer.observe
        layer.__class__ = plain_class


def _report(probe: Probe, observation: _Observation) -> None:
    name, layer, inputs, indices, output_grads = observation
    call = LayerCall(
        name,
        inputs=_as_tokens(inputs),
        experts=None if indices is None else np.array(indices).ravel(),
        output_grads=None if output_grads is None else _as_tokens(output_grads),
        codes=partial(_codes, layer),
    )
    probe.add(_OPS, call)


def _as_tokens(values: mx.array) -> mx.array:
    return values.reshape(-1, values.shape[-1]).astype(mx.float32)


def _codes(layer: LoraLayer, expert: int | None, rows: slice) -> mx.array:
    index = rows if expert is None else (expert, rows)
    ones = mx.ones(layer["scales"][index].shape)
    unscaled = {"weight": layer["weight"][index], "scales": ones, "biases": mx.zeros_like(ones)}
    return dequantize(unscaled, layer.quantization, mx.float32)
