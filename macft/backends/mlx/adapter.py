"""An adapter's tensors on an MLX device."""

import math

import mlx.core as mx

from macft.adapters.adapter import ROWS, Adapter
from macft.backends.load_spec import LoadSpec
from macft.backends.mlx.arrays import Arrays, split
from macft.backends.mlx.optimizer import MlxAdamW
from macft.backends.model import DeviceAdapter
from macft.backends.parameters import OUTSIDE_BLOCKS, Shapes


class MlxAdapter(DeviceAdapter[mx.array]):
    """Holds the trained vectors. The layers do not hold them: a block is given its vector for each call."""

    optimizer: MlxAdamW

    def __init__(self, adapter: Adapter, load_spec: LoadSpec) -> None:
        super().__init__(adapter, load_spec)
        self.optimizer = MlxAdamW(self.layout, adapter.tensors, load_spec.device)
        self.is_dora = adapter.is_dora
        self.dora_norms: dict[int, Arrays] = {}
        """By block and then by layer, for the blocks that have run since the weights last changed."""

    def vector(self, index: int) -> mx.array:
        """Returns one block's trained tensors as a flat vector."""
        return self.optimizer.vectors("weights")[index]

    def tensors(self, index: int) -> Arrays:
        return split_vector(self.vector(index), self.layout.shapes[index])

    def gradient(self, index: int) -> mx.array:
        """Returns the gradient so far by one block's vector."""
        return self.optimizer.vectors("gradient")[index]

    def add_gradient(self, index: int, grad: mx.array) -> None:
        """Adds to the gradient w.r.t. one block's vector, without evaluating the sum."""
        gradient = self.optimizer.vectors("gradient")
        gradient[index] = gradient[index] + grad

    def add_row_grads(self, module: str, grad: mx.array) -> None:
        """Adds to the gradient w.r.t. this module's `token_rows`. `grad` is (new tokens, hidden_size)."""
        pieces = []
        for name, shape in self.layout.shapes[OUTSIDE_BLOCKS].items():
            piece = grad if name == f"{module}.{ROWS}" else mx.zeros(shape)
            pieces.append(piece.astype(mx.float32).flatten())
        self.add_gradient(OUTSIDE_BLOCKS, mx.concatenate(pieces))
        mx.eval(self.gradient(OUTSIDE_BLOCKS))


def split_vector(vector: mx.array, shapes: Shapes) -> Arrays:
    """Cuts a flat vector into its tensors, in a way that a gradient flows back through."""
    if not shapes:
        return {}
    pieces = split(vector, [math.prod(shape) for shape in shapes.values()])
    return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces)}
