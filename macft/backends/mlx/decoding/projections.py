"""A block's linear layers and its adapter, arranged so that a few tokens take few kernels.

The layers that share an input, such as the query, key and value projections, become one projection. With LoRA it is
three products: by the stacked frozen matrices, by the stacked A matrices, and by the B matrices, which adds the first.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx

from macft.adapters.adapter import MAGNITUDE, A, B
from macft.backends.devices import Device
from macft.backends.mlx.arrays import Arrays
from macft.backends.mlx.kernels.quantized_matmul import MATRIX_PARTS, QuantizationFormat, frozen_matmul
from macft.backends.mlx.layers.lora import LoraLayer

# A block-diagonal B saves kernels, but its zeros are read too. This many take about as long as a kernel's launch.
_MAX_ZEROS = 1 << 18
MAX_GROWTH = 2
"""How many times as many values an adapter may have once it is arranged."""


class StackedMatrix(NamedTuple):
    """The frozen matrices of layers that share an input, one above the other."""

    layers: list[LoraLayer]
    arrays: Arrays


class _Output(NamedTuple):
    """One layer's share of a segment's columns."""

    path: str
    width: int
    bias_dtype: mx.Dtype | None


class _Segment(NamedTuple):
    """Adjacent layers of a projection, whose updates are one product. Each pair is a start and a stop."""

    columns: tuple[int, int]
    """Within the frozen matrix's outputs."""
    ranks: tuple[int, int]
    """Within the stacked A's outputs."""
    outputs: tuple[_Output, ...]


class Projection(NamedTuple):
    """Everything about a projection but its arrays, so that it can be a constant of a compiled function.

    Its arrays are the frozen matrix's parts, and `lora_a`, (in_features, ranks), if any layer is adapted. Segment `n`
    may add `lora_b.n`, (ranks, columns), which includes LoRA's scale, and `dora.n` and `bias.n`, each (columns,).
    Where the tokens' adapters differ, `dora.n` is (tokens, columns), and `token_scales`, (tokens, ranks), the scale.
    """

    quantization: QuantizationFormat | None
    segments: tuple[_Segment, ...]

    def __call__(self, x: mx.array, arrays: Arrays, device: Device) -> Arrays:
        """Maps `x`, (..., in_features), to each layer's output, (..., out_features), by path."""
        tokens = x.flatten(0, -2)
        frozen_output = frozen_matmul(tokens, arrays, self.quantization, device.uses_quantized_matmul(len(tokens)))
        low_rank = tokens @ arrays["lora_a"] if "lora_a" in arrays else None
        if low_rank is not None and "token_scales" in arrays:
            low_rank = low_rank * arrays["token_scales"]

        outputs = {}
        for number, segment in enumerate(self.segments):
            y = self._columns(frozen_output, segment.columns)
            if low_rank is not None and f"lora_b.{number}" in arrays:
                y = mx.addmm(y, self._columns(low_rank, segment.ranks), arrays[f"lora_b.{number}"])
            if f"dora.{number}" in arrays:
                y = y + y * arrays[f"dora.{number}"]
            if f"bias.{number}" in arrays:
                y = y + arrays[f"bias.{number}"]

            pieces = [y.reshape(*x.shape[:-1], -1)]
            if len(segment.outputs) > 1:
                split_points = accumulate(output.width for output in segment.outputs[:-1])
                pieces = mx.split(pieces[0], list(split_points), axis=-1)
            for output, piece in zip(segment.outputs, pieces):
                # Only a layer whose own bias is float32 has a float32 output.
                dtype = frozen_output.dtype
                outputs[output.path] = piece.astype(mx.result_type(dtype, output.bias_dtype or dtype))
        return outputs

    def _columns(self, values: mx.array, span: tuple[int, int]) -> mx.array:
        if len(self.segments) == 1:
            return values
        return values[:, slice(*span)]


class BlockProjections:
    """Stands in for a block's linear layers during one call. The first to be called computes its whole projection."""

    def __init__(self, projections: Sequence[Projection], arrays: Sequence[Arrays], device: Device) -> None:
        self._device = device
        self._by_path = {
            output.path: (projection, projection_arrays)
            for projection, projection_arrays in zip(projections, arrays)
            for segment in projection.segments
            for output in segment.outputs
        }
        self._input: mx.array | None = None
        self._unused_outputs: Arrays = {}

    def __call__(self, path: str, x: mx.array) -> mx.array:
        if x is not self._input or path not in self._unused_outputs:
            projection, arrays = self._by_path[path]
            self._input = x
            self._unused_outputs = projection(x, arrays, self._device)
        return self._unused_outputs.pop(path)


def stack_matrices(layers: Sequence[LoraLayer]) -> Iterator[StackedMatrix]:
    """Stacks those of the layers' matrices that have the same format. The layers keep views, so none is held twice."""
    by_format: dict[Hashable, list[LoraLayer]] = {}
    for layer in layers:
        parts = tuple((name, layer[name].dtype, layer[name].shape[1]) for name in MATRIX_PARTS if name in layer)
        by_format.setdefault((layer.quantization, parts), []).append(layer)

    for alike in by_format.values():
        arrays = {name: mx.concatenate([layer[name] for layer in alike]) for name in MATRIX_PARTS if name in alike[0]}
        if len(alike) > 1:
            spans = _spans([len(layer["weight"]) for layer in alike])
            views = [{name: array[start:stop] for name, array in arrays.items()} for start, stop in spans]
            mx.eval(views)
            for layer, layer_views in zip(alike, views):
                layer.set_arrays(layer_views)
        yield StackedMatrix(alike, arrays)


def arrange(
    matrix: StackedMatrix, trained: Arrays, lora_scales: Mapping[str, float], dora_norms: Arrays, dtype: mx.Dtype
) -> tuple[Projection, Arrays]:
    """Adds an adapter's tensors, cast to `dtype`, to a stacked matrix. The three mappings are those of its block."""
    layers = matrix.layers
    lora_as = {layer.path: trained[f"{layer.path}.{A}"] for layer in layers if layer.path in lora_scales}
    widths = [len(layer["weight"]) for layer in layers]
    ranks = [len(lora_as.get(layer.path, ())) for layer in layers]
    arrays = dict(matrix.arrays)
    if lora_as:
        arrays["lora_a"] = mx.concatenate(list(lora_as.values())).astype(dtype).T

    # B is block-diagonal if its zeros cost little. Otherwise each layer has a product of its own.
    b_values = sum(width * rank for width, rank in zip(widths, ranks))
    num_values = b_values + sum(lora_a.size for lora_a in lora_as.values())
    num_zeros = sum(widths) * sum(ranks) - b_values
    groups = [slice(0, len(layers))]
    if num_zeros > min(_MAX_ZEROS, (MAX_GROWTH - 1) * num_values):
        groups = [slice(number, number + 1) for number in range(len(layers))]

    segments = []
    column_spans = _spans([sum(widths[group]) for group in groups])
    rank_spans = _spans([sum(ranks[group]) for group in groups])
    for number, (group, columns, group_ranks) in enumerate(zip(groups, column_spans, rank_spans)):
        for name, array in _segment_arrays(layers[group], trained, lora_scales, dora_norms, dtype).items():
            arrays[f"{name}.{number}"] = array
        outputs = tuple(map(_describe_output, layers[group]))
        segments.append(_Segment(columns, group_ranks, outputs))
    return Projection(layers[0].quantization, tuple(segments)), arrays


def _segment_arrays(
    layers: list[LoraLayer], trained: Arrays, lora_scales: Mapping[str, float], dora_norms: Arrays, dtype: mx.Dtype
) -> Arrays:
    """Returns those of `lora_b`, `dora` and `bias` that any of the layers has, with zeros for the other layers."""
    spans = _spans([len(layer["weight"]) for layer in layers])
    _, num_columns = spans[-1]
    b_blocks = []
    dora_terms = []
    biases = []
    for layer, (start, stop) in zip(layers, spans):
        path = layer.path
        zeros = mx.zeros(stop - start, dtype)
        if path in lora_scales:
            lora_b = (trained[f"{path}.{B}"] * lora_scales[path]).astype(dtype)
            b_blocks.append(mx.pad(lora_b.T, [(0, 0), (start, num_columns - stop)]))
        if path in dora_norms:
            dora_terms.append((trained[f"{path}.{MAGNITUDE}"] / dora_norms[path] - 1).astype(dtype))
        else:
            dora_terms.append(zeros)
        biases.append(layer.get("bias", zeros))

    arrays = {}
    if b_blocks:
        arrays["lora_b"] = mx.concatenate(b_blocks)
    if any(layer.path in dora_norms for layer in layers):
        arrays["dora"] = mx.concatenate(dora_terms)
    if any("bias" in layer for layer in layers):
        arrays["bias"] = mx.concatenate(biases)
    return arrays


def _describe_output(layer: LoraLayer) -> _Output:
    bias_dtype = layer["bias"].dtype if "bias" in layer else None
    return _Output(layer.path, len(layer["weight"]), bias_dtype)


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the start and the stop of each piece, when pieces of these sizes are laid end to end."""
    return list(pairwise(accumulate(sizes, initial=0)))
