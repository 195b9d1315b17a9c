"""Decoding steps whose rows have different adapters. Their stack is arranged as one adapter of their total rank."""

import mlx.core as mx

from macft.adapters.adapter import A, B
from macft.backends.decoding.mixed_lora import MixedLora
from macft.backends.mlx.arrays import Arrays
from macft.backends.mlx.decoding.projections import Projection, StackedMatrix, arrange
from macft.backends.mlx.layers.mixed_lora import row_norms_of


def arrange_mixed(
    matrix: StackedMatrix, mixed_lora: MixedLora, index: int, dtype: mx.Dtype
) -> tuple[Projection, Arrays]:
    """Adds the stacked adapters' tensors for block `index` to a matrix. Each step must pass them through `for_rows`."""
    trained = {}
    lora_scales = {}
    rank_adapters = []
    rank_scales = []
    gains = {}
    for layer in matrix.layers:
        stacked = mixed_lora.layers.get((index, layer.path))
        if not stacked:
            continue
        trained[f"{layer.path}.{A}"] = stacked.lora_a
        trained[f"{layer.path}.{B}"] = stacked.lora_b.T
        lora_scales[layer.path] = 1.0
        for adapter_number, start, stop, scale in stacked.ranks:
            rank_adapters += [adapter_number] * (stop - start)
            rank_scales += [scale] * (stop - start)
        if stacked.has_dora:
            gains[layer.path] = mixed_lora.dora_gains(index, layer.path, row_norms_of(layer))

    projection, arrays = arrange(matrix, trained, lora_scales, {}, dtype)
    if trained:
        arrays["rank_adapters"] = mx.array(rank_adapters)
        arrays["rank_scales"] = mx.array(rank_scales, dtype)
    for number, segment in enumerate(projection.segments):
        if any(output.path in gains for output in segment.outputs):
            columns = []
            for output in segment.outputs:
                zeros = mx.zeros((len(mixed_lora.adapters), output.width), dtype)
                columns.append(gains.get(output.path, zeros))
            arrays[f"dora.{number}"] = mx.concatenate(columns, axis=1)
    return projection, arrays


def for_rows(arrays: Arrays, row_adapters: mx.array) -> Arrays:
    """Picks each row's part of a projection's arrays. `row_adapters`, (rows,), has the number of each one's adapter."""
    picked = {name: array[row_adapters] for name, array in arrays.items() if name.startswith("dora.")}
    if "rank_adapters" in arrays:
        picked["token_scales"] = (row_adapters[:, None] == arrays["rank_adapters"]) * arrays["rank_scales"]
    return arrays | picked
