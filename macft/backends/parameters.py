"""The trained tensors as one flat vector for each block, and one for the head: few buffers, and few kernels."""

import math

import numpy as np

from macft.adapters.adapter import MAGNITUDE, A, Adapter, B, Tensors
from macft.errors import MacftError
from macft.models.architecture import Architecture


class Parameters:
    def __init__(self, adapter: Adapter, architecture: Architecture, layers: range | None = None) -> None:
        """Given `layers`, the others' tensors are left out, and so is the head unless the last block is there."""
        self.first_layer = adapter.first_layer(architecture)
        self.scales: list[dict[str, float]] = []
        """For each block, its adapted layers' scales by their path within it."""
        self.shapes: list[dict[str, tuple[int, ...]]] = []
        """For each block and then the head, its tensors' shapes by their name within it."""
        self.whole: list[list[str]] = []
        """For each block, those of its tensors that take the place of the base's."""
        self._prefixes = [f"{block.prefix}." for block in architecture.blocks] + [""]
        parts = (A, B, MAGNITUDE) if adapter.is_dora else (A, B)
        for prefix, block in zip(self._prefixes, architecture.blocks):
            paths = [path for path in (*block.linears, *block.fused_experts) if prefix + path in adapter.scales]
            self.scales.append({path: adapter.scales[prefix + path] for path in paths})
            self.whole.append([name for name in block.weights if prefix + name in adapter.whole])
            names = [f"{path}.{part}" for path in paths for part in parts] + self.whole[-1]
            self.shapes.append({name: adapter.tensors[prefix + name].shape for name in names})
        if sum(map(len, self.scales)) != len(adapter.scales):
            raise MacftError("The model's weights lack linear layers that its config says it has.")
        self.shapes.append({name: value.shape for name, value in sorted(adapter.without_lora().tensors.items())})
        if layers:
            for index in set(range(architecture.num_layers)) - set(layers):
                self.scales[index], self.shapes[index], self.whole[index] = {}, {}, []
            self.shapes[-1] = self.shapes[-1] if layers.stop == architecture.num_layers else {}
        self.sizes = [sum(map(math.prod, shapes.values())) for shapes in self.shapes]

    def vector(self, index: int, tensors: Tensors) -> np.ndarray:
        parts = [np.ravel(tensors[self._prefixes[index] + name]) for name in self.shapes[index]]
        return np.concatenate([np.empty(0, np.float32), *parts], dtype=np.float32)

    def tensors(self, vectors: list[np.ndarray]) -> Tensors:
        return {
            prefix + name: piece.reshape(shape)
            for prefix, shapes, vector in zip(self._prefixes, self.shapes, vectors)
            for (name, shape), piece in zip(shapes.items(), np.split(vector, cuts(shapes)))
        }


def cuts(shapes: dict[str, tuple[int, ...]]) -> list[int]:
    """Where one tensor ends and the next begins."""
    return np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)[:-1].tolist()
