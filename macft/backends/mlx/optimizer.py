"""The trained tensors, their gradient and Adam's moments, each as one float32 vector for each block."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.devices import Device, FastPath
from macft.backends.mlx.arrays import upload
from macft.backends.model_runner import ADAM_BETAS, ADAM_EPSILON, Update
from macft.backends.parameters import Parameters


class Optimizer:
    def __init__(self, parameters: Parameters, tensors: Tensors, device: Device) -> None:
        self._parameters = parameters
        self._adamw = _compiled_adamw if device.uses(FastPath.FUSED_OPTIMIZER) else _adamw
        self._vectors: dict[str, list[mx.array]] = {}
        self.restore("weights", tensors)

    def vectors(self, part: str) -> list[mx.array]:
        """Made on first use, so that a model that only answers holds no gradient."""
        if part not in self._vectors:
            self._vectors[part] = [mx.zeros(size, mx.float32) for size in self._parameters.sizes]
            mx.async_eval(self._vectors[part])
        return self._vectors[part]

    def prepare(self) -> None:
        """Claims all of training's lasting memory, so that the first micro-batch meets it."""
        for part in ("exp_avg", "exp_avg_sq"):
            if part not in self._vectors:  # `zeros` alone would hold one number, and spread it when read.
                self._vectors[part] = [mx.contiguous(vector) for vector in self.vectors(part)]
                mx.eval(self._vectors[part])

    def clear(self) -> None:
        self._vectors.pop("gradient", None)

    def norm(self, evaluate: Callable[..., object] = mx.eval) -> float:
        squares = [mx.square(vector).sum() for vector in self.vectors("gradient") if vector.size]
        for square in squares:  # Evaluated together, they would be a second copy of the whole gradient.
            evaluate(square)
        return float(mx.sqrt(mx.stack(squares).sum())) if squares else 0.0

    def update(self, update: Update, evaluate: Callable[..., object] = mx.eval) -> None:
        # mlx.optimizers would leave out the bias correction, and make each number a constant of the compiled graph.
        corrections = [1 - beta**update.number for beta in ADAM_BETAS]
        rate = update.learning_rate
        numbers = list(
            mx.array([update.gradient_factor, 1 - rate * update.weight_decay, rate / corrections[0], corrections[1]])
        )
        weights, gradient, exp_avg, exp_avg_sq = map(self.vectors, ("weights", "gradient", "exp_avg", "exp_avg_sq"))
        for index, size in enumerate(self._parameters.sizes):
            if size:
                found = weights[index], exp_avg[index], exp_avg_sq[index] = self._adamw(
                    weights[index], gradient[index], exp_avg[index], exp_avg_sq[index], *numbers
                )
                evaluate(found)
        mx.eval(weights)
        self.clear()

    def state(self, part: str, copy: bool = True) -> Tensors:
        return self._parameters.tensors([np.array(vector, copy=copy) for vector in self.vectors(part)])

    def restore(self, part: str, tensors: Tensors) -> None:
        self._vectors.pop(part, None)
        self._vectors[part] = [upload(self._parameters.vector(i, tensors)) for i in range(len(self._parameters.sizes))]


def _adamw(
    weights: mx.array, gradient: mx.array, exp_avg: mx.array, exp_avg_sq: mx.array,
    factor: mx.array, kept: mx.array, rate: mx.array, correction: mx.array,
) -> tuple[mx.array, mx.array, mx.array]:  # fmt: skip
    gradient = gradient * factor
    exp_avg = ADAM_BETAS[0] * exp_avg + (1 - ADAM_BETAS[0]) * gradient
    exp_avg_sq = ADAM_BETAS[1] * exp_avg_sq + (1 - ADAM_BETAS[1]) * mx.square(gradient)
    return weights * kept - rate * exp_avg / (mx.sqrt(exp_avg_sq / correction) + ADAM_EPSILON), exp_avg, exp_avg_sq


_compiled_adamw = mx.compile(_adamw)
