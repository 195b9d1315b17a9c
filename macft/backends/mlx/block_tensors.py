"""Cutting one block's flat vector into the tensors that its layers multiply by."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from macft.adapters.adapter import A, B
from macft.backends.mlx.adapter import split_vector
from macft.backends.mlx.arrays import Arrays, split
from macft.backends.parameters import ParameterLayout, Shapes


@dataclass(frozen=True, eq=False)
class LoraGroup:
    """Adapted layers that take the same input, such as `q_proj`, `k_proj` and `v_proj`. One matmul serves their A."""

    paths: tuple[str, ...]
    ranks: tuple[int, ...]
    lora_a: mx.array
    """(sum of the ranks, in_features)"""


class BlockTensors(NamedTuple):
    by_name: Arrays
    lora_groups: dict[str, LoraGroup]
    """Each adapted layer's group, by the layer's path."""


def block_tensors(vector: mx.array, layout: ParameterLayout, index: int, dtype: mx.Dtype) -> BlockTensors:
    """Returns block `index`'s trained tensors. LoRA's A and B are cast to `dtype`, all in one kernel."""
    shapes = layout.shapes[index]
    paths_by_group = layout.lora_groups[index]
    lora_shapes: Shapes = {}
    for paths in paths_by_group:
        ranks_or_experts = sum(shapes[f"{path}.{A}"][0] for path in paths)
        first_name = f"{paths[0]}.{A}"
        lora_shapes[first_name] = (ranks_or_experts, *shapes[first_name][1:])
    lora_shapes |= {name: shape for name, shape in shapes.items() if name.endswith(f".{B}")}
    other_shapes = {name: shape for name, shape in shapes.items() if not name.endswith((f".{A}", f".{B}"))}

    lora_vector = vector
    other_vector = vector
    if lora_shapes and other_shapes:
        lora_vector, other_vector = mx.split(vector, [sum(map(math.prod, lora_shapes.values()))])
    tensors = split_vector(lora_vector.astype(dtype), lora_shapes) | split_vector(other_vector, other_shapes)

    lora_groups = {}
    for paths in paths_by_group:
        names = [f"{path}.{A}" for path in paths]
        group = LoraGroup(paths, tuple(shapes[name][0] for name in names), lora_a=tensors[names[0]])
        lora_groups.update(dict.fromkeys(paths, group))
        tensors.update(zip(names, split(group.lora_a, group.ranks)))
    return BlockTensors(tensors, lora_groups)
