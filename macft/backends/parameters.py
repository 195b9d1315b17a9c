"""The layout of the trained tensors: a flat vector for each block, one for a vision tower, and one for the rest.

Flat vectors need few buffers, and the optimizer needs few kernels for them.
"""

import math
from itertools import chain

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B, Tensors
from macft.adapters.classifier_head import head_layers
from macft.adapters.output_layer import with_scaled_outputs
from macft.errors import MacftError
from macft.models.blocks import Block
from macft.models.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]
"""The shapes of the tensors in one vector, by name and in their order."""

TOWER = -2
"""The index of the vector that holds the LoRA on a vision tower and its projector."""
OUTSIDE_BLOCKS = -1
"""The index of the last vector, which holds a classifier's head and the rows of new tokens."""


class ParameterLayout:
    """Says where each of an adapter's tensors lies in the flat vectors.

    With pipeline parallelism, `layers` are this rank's blocks. The other blocks' vectors are then empty, and so are the
    last two on every rank but the last.
    """

    def __init__(self, adapter: Adapter, spec: ModelSpec, layers: range | None = None) -> None:
        self.first_layer = adapter.first_layer(spec)
        """The lowest block that the backward pass must reach."""
        self.lora_scales: list[dict[str, float]] = []
        """For each block, the LoRA scale of each adapted layer, by its path within the block."""
        self.lora_groups: list[list[tuple[str, ...]]] = []
        """For each block, its adapted layers in groups that have the same input and scale.

        A vector begins with all the A, group by group, so that a group's form one matrix. All the B follow.
        """
        self.fully_trained: list[list[str]] = []
        """For each block, the names of the trained tensors that replace the base model's."""
        self.shapes: list[Shapes] = []
        """For each vector, its tensors' shapes, by their names within the block."""
        self._prefixes: list[str] = []
        self._output_layer = head_layers(spec, adapter.output).output
        self._output_scales = adapter.output_scales

        for block in spec.blocks:
            self._add_block(adapter, block)
        on_tower = adapter.on_tower(spec)
        if sum(map(len, self.lora_scales)) + len(on_tower.scales) != len(adapter.scales):
            raise MacftError("The model's weights lack linear layers that its config says it has.")

        for tensors in (on_tower.tensors, adapter.without_block_changes().tensors):
            self._prefixes.append("")
            self.shapes.append({name: tensors[name].shape for name in sorted(tensors)})

        if layers:
            self._keep_only(layers, spec.num_hidden_layers)
        self.sizes = [sum(map(math.prod, shapes.values())) for shapes in self.shapes]
        """The length of each vector."""

    def flatten(self, index: int, tensors: Tensors) -> np.ndarray:
        """Builds one float32 vector from the adapter's tensors."""
        prefix = self._prefixes[index]
        pieces = [np.ravel(tensors[prefix + name]) for name in self.shapes[index]]
        if not pieces:
            return np.empty(0, np.float32)
        return np.concatenate(pieces, dtype=np.float32)

    def unflatten(self, vectors: list[np.ndarray]) -> Tensors:
        """Returns views of all the vectors, under the adapter's names."""
        tensors: Tensors = {}
        for prefix, shapes, vector in zip(self._prefixes, self.shapes, vectors):
            pieces = np.split(vector, split_points(shapes))
            for name, piece in zip(shapes, pieces):
                tensors[prefix + name] = piece.reshape(shapes[name])
        return tensors

    def with_output_scales(self, weights: Tensors, power: int) -> Tensors:
        """Folds any `Adapter.output_scales` into the weights if `power` is 1, and takes them out if it is -1."""
        if self._output_scales is None or f"{self._output_layer}.weight" not in weights:
            return weights
        return with_scaled_outputs(weights, self._output_layer, self._output_scales**power)

    def _add_block(self, adapter: Adapter, block: Block) -> None:
        prefix = f"{block.prefix}."
        lora_scales = {}
        for path in (*block.linears, *block.fused_experts):
            if prefix + path in adapter.scales:
                lora_scales[path] = adapter.scales[prefix + path]
        lora_groups = _lora_groups(block, lora_scales)

        lora_parts = (A, B, MAGNITUDE) if adapter.is_dora else (A, B)
        lora_names = [f"{path}.{part}" for part in lora_parts for path in chain(*lora_groups)]
        fully_trained = [name for name in block.weights if prefix + name in adapter.fully_trained]

        self._prefixes.append(prefix)
        self.lora_scales.append(lora_scales)
        self.lora_groups.append(lora_groups)
        self.fully_trained.append(fully_trained)
        self.shapes.append({name: adapter.tensors[prefix + name].shape for name in lora_names + fully_trained})

    def _keep_only(self, layers: range, num_layers: int) -> None:
        for index in range(num_layers):
            if index not in layers:
                self.lora_scales[index] = {}
                self.lora_groups[index] = []
                self.fully_trained[index] = []
                self.shapes[index] = {}
        if layers.stop != num_layers:
            self.shapes[TOWER] = {}
            self.shapes[OUTSIDE_BLOCKS] = {}


def _lora_groups(block: Block, lora_scales: dict[str, float]) -> list[tuple[str, ...]]:
    groups: list[tuple[str, ...]] = []
    for same_input in (*block.linears_by_input, *([path] for path in block.fused_experts)):
        paths_by_scale: dict[float, list[str]] = {}
        for path in same_input:
            if path in lora_scales:
                paths_by_scale.setdefault(lora_scales[path], []).append(path)
        groups += map(tuple, paths_by_scale.values())
    return groups


def split_points(shapes: Shapes) -> list[int]:
    """Returns the offsets in a vector at which one tensor ends and the next begins."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    return np.cumsum(sizes, dtype=int)[:-1].tolist()
