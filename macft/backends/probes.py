"""Measuring a model's matrices during a pass, as quantizing needs: their inputs, and their scales' gradients.

A probe sums its measure over all the micro-batches of a group, on the host, and hands the sums over block by block. So
only one block's sums are ever in memory. `mlx/probes.py` and `torch/probes.py` connect a probe to the layers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from macft.backends.devices import DEQUANTIZED_AT_ONCE
from macft.data.batching.objectives import Array

SumT = TypeVar("SumT")


@dataclass(frozen=True)
class ProbeOps:
    """What a probe needs of a framework."""

    outer_sum: Callable[[Array, Array], Array]
    """Maps (..., tokens, m) and (..., tokens, n) to the sum of their outer products, (..., m, n)."""
    take: Callable[[Array, np.ndarray], Array]
    """Selects along the first axis."""
    concatenate: Callable[[list[Array], int], Array]
    to_host: Callable[[Array], np.ndarray]


@dataclass(frozen=True)
class LayerCall:
    """One call of a linear layer, or of one projection of a block's experts."""

    name: str
    """The name of the layer's weight in the model."""
    inputs: Array
    """float32 (tokens, in_features)"""
    experts: np.ndarray | None
    """(tokens,): the expert that each token goes to."""
    output_grads: Array | None
    """float32 (tokens, out_features), in the backward pass."""
    codes: Callable[[int | None, slice], Array]
    """Unpacks some rows of a quantized matrix, or of one expert's, to float32 codes: (rows, in_features)."""


class Probe(ABC, Generic[SumT]):
    """Sums a measure of the matrices that have the given `shapes`, by their weights' names."""

    needs_grads: bool
    """Whether it measures in the backward pass. If not, it measures in the forward pass."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], consume: Callable[[int, dict[str, SumT]], None]) -> None:
        """`consume` is given each block's index and sums. Those lack any matrix that the pass did not reach."""
        self.shapes = shapes
        self._consume = consume
        self._sums: dict[str, SumT] = {}

    @abstractmethod
    def add(self, ops: ProbeOps, call: LayerCall) -> None:
        """Adds one call's tokens to its matrix's sum."""

    def finish_block(self, index: int) -> None:
        """Hands over the sums, once every micro-batch has passed the block."""
        sums = self._sums
        self._sums = {}
        self._consume(index, sums)


class InputMoments(NamedTuple):
    """The diagonal blocks of `X.T @ X`, for a matrix's inputs `X` of (tokens, in_features). A linear is one expert."""

    grams: np.ndarray
    """float32 (experts, spans, span_width, span_width). The inputs are padded with zeros to fill the last span."""
    token_counts: np.ndarray
    """(experts,)"""


class InputProbe(Probe[InputMoments]):
    """Measures the second moments of each matrix's inputs. `shapes` are those of `InputMoments.grams`."""

    needs_grads = False

    def add(self, ops: ProbeOps, call: LayerCall) -> None:
        shape = self.shapes[call.name]
        num_experts, num_spans, span_width, _ = shape
        if call.name not in self._sums:
            self._sums[call.name] = InputMoments(np.zeros(shape, np.float32), np.zeros(num_experts, int))
        moments = self._sums[call.name]

        inputs = call.inputs
        padding = num_spans * span_width - inputs.shape[1]
        if padding:
            inputs = ops.concatenate([inputs, 0 * inputs[:, :padding]], 1)
        for expert, (tokens,) in _by_expert(ops, call.experts, inputs):
            spans = tokens.reshape(-1, num_spans, span_width).swapaxes(0, 1)
            moments.grams[expert or 0] += ops.to_host(ops.outer_sum(spans, spans))
            moments.token_counts[expert or 0] += len(tokens)


class ScaleGradientProbe(Probe[np.ndarray]):
    """Measures the loss's gradient w.r.t. each affine matrix's scales and biases. `shapes` are those of the scales.

    A sum is float32 (2, ..., out_features, groups): the gradient of the scales, and that of the biases.
    """

    needs_grads = True

    def add(self, ops: ProbeOps, call: LayerCall) -> None:
        shape = self.shapes[call.name]
        *_, out_features, num_groups = shape
        if call.name not in self._sums:
            self._sums[call.name] = np.zeros((2, *shape), np.float32)
        all_sums = self._sums[call.name].reshape(2, -1, out_features, num_groups)

        # The gradient w.r.t. the dense matrix is formed for a few rows at a time, and reduced to its groups.
        rows_at_once = max(1, DEQUANTIZED_AT_ONCE // call.inputs.shape[1])
        for expert, (inputs, grads) in _by_expert(ops, call.experts, call.inputs, call.output_grads):
            scale_sums, bias_sums = all_sums[:, expert or 0]
            input_sums = inputs.reshape(len(inputs), num_groups, -1).sum(-1)
            bias_sums += ops.to_host(ops.outer_sum(grads, input_sums))
            for start in range(0, out_features, rows_at_once):
                rows = slice(start, start + rows_at_once)
                products = ops.outer_sum(grads[:, rows], inputs) * call.codes(expert, rows)
                scale_sums[rows] += ops.to_host(products.reshape(len(products), num_groups, -1).sum(-1))


def _by_expert(ops: ProbeOps, experts: np.ndarray | None, *arrays: Array) -> Iterator[tuple[int | None, list[Array]]]:
    """Yields each expert that has tokens, with its rows of the arrays. For a linear layer, it yields None and all."""
    if experts is None:
        yield None, list(arrays)
        return
    for expert in np.unique(experts).tolist():
        tokens = np.flatnonzero(experts == expert)
        yield expert, [ops.take(array, tokens) for array in arrays]
