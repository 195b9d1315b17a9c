"""Cutting an image processor's output into tiles: the parts of an image that a tower encodes each on its own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from macft.models.vision.facts import Vision


class Tile(NamedTuple):
    """A rectangle of patches that all attend to each other. It has no padding, so its attention needs no mask."""

    pixel_values: np.ndarray
    """(channels, height, width) for a SigLIP tower. For Qwen's and Gemma 4's, it is (patches, values in a patch)."""
    rows: int
    columns: int
    """The rows and columns of its patches."""

    @property
    def coordinates(self) -> np.ndarray:
        """(patches, 2): each patch's row and column, in reading order."""
        return np.indices((self.rows, self.columns)).reshape(2, -1).T


def tiles_of(vision: Vision, pixel_inputs: Mapping[str, np.ndarray]) -> list[Tile]:
    """Returns one image's tiles, in the order of their tokens."""
    pixel_values = pixel_inputs["pixel_values"].astype(np.float32, copy=False)
    if vision.kind == "qwen":
        ((_, rows, columns),) = pixel_inputs["image_grid_thw"].tolist()
        return [Tile(pixel_values, rows, columns)]
    if vision.kind == "gemma4":
        # The processor pads every image to one number of patches, which come last and have the position -1.
        last_column, last_row = pixel_inputs["image_position_ids"][0].max(axis=0).tolist()
        num_patches = (last_row + 1) * (last_column + 1)
        return [Tile(pixel_values[0, :num_patches], last_row + 1, last_column + 1)]
    *_, channels, height, width = pixel_values.shape
    squares = pixel_values.reshape(-1, channels, height, width)
    return [Tile(square, height // vision.patch_size, width // vision.patch_size) for square in squares]
