"""A block's linear layers in a pass whose tokens have different adapters."""

from collections.abc import Mapping

import mlx.core as mx

from macft.adapters.adapter import A, B
from macft.backends.decoding.mixed_lora import MixedLora, RowNorms
from macft.backends.mlx.kernels.quantized_matmul import frozen_matmul
from macft.backends.mlx.layers.lora import LoraLayer


def project_mixed(mixed_lora: MixedLora, layers: Mapping[str, LoraLayer], path: str, x: mx.array) -> mx.array:
    """Maps `x`, (..., in_features), to (..., out_features), in the place of the layer at `path`."""
    layer = layers[path]
    block = layer.context.block
    tokens = x.flatten(0, -2)
    y = frozen_matmul(tokens, layer, layer.quantization, layer.context.device.uses_quantized_matmul(len(tokens)))
    y = mixed_lora.add_updates(block.layer_index, path, tokens, y, row_norms_of(layer))
    if "bias" in layer:
        y = y + layer["bias"]
    y = block.compute_or_reuse(path, lambda: y)  # This shows that the layer has run.
    return y.reshape(*x.shape[:-1], -1)


def row_norms_of(layer: LoraLayer) -> RowNorms:
    def row_norms(lora_a: mx.array, lora_b: mx.array, scale: float) -> mx.array:
        return layer.dora_norms({f"{layer.path}.{A}": lora_a, f"{layer.path}.{B}": lora_b}, scale)

    return row_norms
