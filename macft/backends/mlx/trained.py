"""An adapter's tensors on the device, and what is derived from them."""

import mlx.core as mx

from macft.adapters.adapter import ROWS, Adapter
from macft.backends.devices import Device
from macft.backends.mlx.call import Arrays
from macft.backends.mlx.optimizer import Optimizer
from macft.backends.parameters import Parameters, cuts
from macft.models.architecture import Architecture


def named_pieces(vector: mx.array, shapes: dict[str, tuple[int, ...]]) -> Arrays:
    pieces = mx.split(vector, cuts(shapes)) if len(shapes) > 1 else [vector]
    return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces)}


class Trained:
    def __init__(self, adapter: Adapter, architecture: Architecture, device: Device, layers: range) -> None:
        self.adapter, self.parameters = adapter, Parameters(adapter, architecture, layers)
        self.optimizer, self.is_dora = Optimizer(self.parameters, adapter.tensors, device), adapter.is_dora
        self.norms: dict[int, Arrays] = {}
        """DoRA's, for the blocks that have run since the weights changed."""

    def tensors(self, index: int) -> Arrays:
        return named_pieces(self.optimizer.vectors("weights")[index], self.parameters.shapes[index])

    def token_rows(self, module: str) -> mx.array | None:
        return self.tensors(-1).get(f"{module}.{ROWS}") if self.adapter.tokens else None

    def add_row_grads(self, module: str, grad: mx.array) -> None:
        shapes, gradient = self.parameters.shapes[-1], self.optimizer.vectors("gradient")
        pieces = [grad if name == f"{module}.{ROWS}" else mx.zeros(shape) for name, shape in shapes.items()]
        gradient[-1] = gradient[-1] + mx.concatenate([piece.astype(mx.float32).flatten() for piece in pieces])
        mx.eval(gradient[-1])
