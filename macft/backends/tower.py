"""`Tower`: a vision tower with its projector, loaded on a device. Each backend's subclass supplies the arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.backends.devices import METAL_HEAD_DIMS, Device, FastPath
from macft.checksums import checksum
from macft.models.vision.shapes import TowerShapes
from macft.models.vision.tiles import Tile
from macft.models.weights.store import Weights

QUERIES_IN_A_SLICE = 256
"""Where no fused kernel serves, a tower's attention builds the scores of this many queries at a time."""


def fuses_attention(device: Device, shapes: TowerShapes) -> bool:
    """Tells whether the device has a kernel for this tower's attention that never builds the matrix of scores."""
    if not device.uses(FastPath.FUSED_ATTENTION) or device.kind == "mps":
        return False
    if device.backend == "torch":
        return True
    return device.kind == "gpu" and shapes.head_dim in METAL_HEAD_DIMS


class Tower(ABC):
    """Turns tiles into features, and features' gradients into LoRA's. It takes and returns host data.

    It runs one tile at a time. So its memory does not grow with a step, and an image's features have the same bits
    whatever other images there are.
    """

    def __init__(self, weights: Weights, device: Device, is_alone: bool) -> None:
        """Loads the weights. A tower that `is_alone`, with no text model beside it, sets the memory limits itself."""
        vision = weights.spec.vision
        assert vision
        self._vision = vision
        self._shapes = weights.spec.tower_shapes
        self._device = device
        self._is_alone = is_alone

    def encode(self, tiles: Sequence[Tile]) -> np.ndarray:
        """Returns an image's features, float32 (tokens, 1 + deepstack_layers, hidden_size)."""
        if len(tiles) == 1:
            return self._encode_tile(tiles[0])
        # A page's blank tiles are equal, and are encoded once.
        keys = [checksum(np.ascontiguousarray(tile.pixel_values).data) for tile in tiles]
        features = {key: self._encode_tile(tile) for key, tile in dict(zip(keys, tiles)).items()}
        return np.concatenate([features[key] for key in keys])

    def backward(self, tiles: Sequence[Tile], grad: np.ndarray, *, recompute: bool) -> None:
        """Adds to LoRA's gradient, given the gradient w.r.t. what `encode` returns for these tiles.

        With `recompute`, only each block's input is kept between the forward and the backward pass.
        """
        for tile, tile_grad in zip(tiles, np.split(grad, len(tiles))):
            self._backward_tile(tile, tile_grad, recompute)

    @abstractmethod
    def set_adapter(self, adapter: Adapter) -> None:
        """Applies this LoRA or DoRA, which is on the tower and the projector only, and clears the gradient."""

    @abstractmethod
    def take_gradient(self) -> Tensors:
        """Returns the gradient w.r.t. each of the adapter's tensors, and clears it."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Returns the peak in bytes since the last call, for a tower that is alone."""

    @abstractmethod
    def close(self) -> None:
        """Frees the weights, and restores any memory limits."""

    @abstractmethod
    def _encode_tile(self, tile: Tile) -> np.ndarray:
        """Does what `encode` does, for one tile."""

    @abstractmethod
    def _backward_tile(self, tile: Tile, grad: np.ndarray, recompute: bool) -> None:
        """Does what `backward` does, for one tile."""
