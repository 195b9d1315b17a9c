"""`Architecture`: a tower with its projector, as stages that are evaluated and differentiated one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from macft.backends.mlx.layers.encoders import ACTIVATIONS
from macft.backends.mlx.vision.layers import Layers
from macft.errors import MacftError, listing
from macft.models.configs import setting
from macft.models.spec import ACTIVATIONS as ACTIVATION_NAMES
from macft.models.vision.facts import Vision
from macft.models.vision.shapes import TowerShapes
from macft.models.vision.tiles import Tile

State = list[mx.array]
"""What one stage hands to the next: the hidden states, (patches, width), and then any deepstack features so far."""


class Stage(NamedTuple):
    run: Callable[[Layers, State], State]
    module: str | None = None
    """The module that holds its linear layers, if it has any."""


class Architecture(ABC):
    """The computation for one tile.

    The first stage takes an empty state. The last returns the features alone, (tokens, 1 + deepstack_layers, size).
    """

    def __init__(self, vision: Vision, shapes: TowerShapes, tile: Tile, dtype: mx.Dtype) -> None:
        self.vision = vision
        self.config = vision.config
        self.shapes = shapes
        self.tile = tile
        self.dtype = dtype
        name = setting(self.config, "hidden_act", "hidden_activation")
        if name not in ACTIVATION_NAMES:
            raise MacftError(f"The tower's activation {name} is not supported. These are: {listing(ACTIVATION_NAMES)}.")
        self.activation = ACTIVATIONS[ACTIVATION_NAMES[name]]

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Returns the embedding of the patches, each block, and the projector."""

    @abstractmethod
    def block(self, name: str, layers: Layers, state: State) -> State:
        """Runs the transformer block of this name."""

    def block_stages(self) -> list[Stage]:
        return [Stage(partial(self.block, name), name) for name in self.shapes.blocks]

    def by_head(self, x: mx.array) -> mx.array:
        """Reshapes (patches, heads * head_dim) to (patches, heads, head_dim)."""
        return x.reshape(len(x), -1, self.shapes.head_dim)

    def in_squares(self, x: mx.array) -> mx.array:
        """Groups patches that are in reading order by the token they become: (tokens, merge_size ** 2, width)."""
        side = self.vision.merge_size
        rows = self.tile.rows // side
        columns = self.tile.columns // side
        grid = x.reshape(rows, side, columns, side, -1)
        return grid.swapaxes(1, 2).reshape(rows * columns, side * side, -1)

    def axial_angles(self, coordinates: np.ndarray) -> mx.array:
        """Returns rope's angles for each of a patch's two coordinates: (patches, 1, 2, head_dim / 4)."""
        size = self.shapes.head_dim // 2
        theta = np.float32(self.config.rope_parameters["rope_theta"])
        frequencies = 1 / theta ** (np.arange(0, size, 2, dtype=np.float32) / size)
        positions = coordinates[:, None, :, None].astype(np.float32)
        return mx.array(positions * frequencies)
