"""AdamW on MLX.

It is written out here, since mlx.optimizers would leave out the bias correction, and would make each hyperparameter a
constant of the compiled graph.
"""

from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.devices import Device, FastPath
from macft.backends.mlx.arrays import upload
from macft.backends.optimizer import ADAM_BETAS, ADAM_EPSILON, ADAM_MOMENTS, FlatAdamW, OptimizerStep
from macft.backends.parameters import ParameterLayout


class MlxAdamW(FlatAdamW):
    """Holds each part of the state as a list of vectors, in the order of its `ParameterLayout`."""

    def __init__(self, layout: ParameterLayout, tensors: Tensors, device: Device) -> None:
        super().__init__(layout)
        self.evaluate: Callable[..., object] = mx.eval
        """Is called on each block's results. It is `mx.async_eval` where a whole step is queued."""
        self._adamw = _compiled_adamw if device.uses(FastPath.FUSED_OPTIMIZER) else _adamw
        self._vectors: dict[str, list[mx.array]] = {}
        self.load_state_dict("weights", tensors)

    def vectors(self, part: str) -> list[mx.array]:
        """Returns the optimizer's own list for this part, which starts as zeros. Callers assign to its items."""
        if part not in self._vectors:
            self._vectors[part] = [mx.zeros(size, mx.float32) for size in self._layout.sizes]
            mx.async_eval(self._vectors[part])
        return self._vectors[part]

    def allocate(self) -> None:
        for part in ADAM_MOMENTS:
            if part not in self._vectors:
                # `mx.zeros` alone would hold one number, and broadcast it when read.
                self._vectors[part] = [mx.contiguous(vector) for vector in self.vectors(part)]
                mx.eval(self._vectors[part])

    def zero_grad(self) -> None:
        self._vectors.pop("gradient", None)

    def gradient_norm(self) -> float:
        sums_of_squares = [mx.square(vector).sum() for vector in self.vectors("gradient") if vector.size]
        if not sums_of_squares:
            return 0.0
        # Evaluated together, the squares would be a second copy of the whole gradient.
        for block_sum in sums_of_squares:
            self.evaluate(block_sum)
        return float(mx.sqrt(mx.stack(sums_of_squares).sum()))

    def step(self, step: OptimizerStep) -> None:
        beta1, beta2 = ADAM_BETAS
        decay_factor = 1 - step.learning_rate * step.weight_decay
        step_size = step.learning_rate / (1 - beta1**step.number)
        bias_correction2 = 1 - beta2**step.number
        # As arrays, since a compiled function is traced again for each new Python number.
        scalars = list(mx.array([step.gradient_factor, decay_factor, step_size, bias_correction2]))

        weights = self.vectors("weights")
        gradient = self.vectors("gradient")
        exp_avg = self.vectors("exp_avg")
        exp_avg_sq = self.vectors("exp_avg_sq")
        for index, size in enumerate(self._layout.sizes):
            if size:
                updated = self._adamw(weights[index], gradient[index], exp_avg[index], exp_avg_sq[index], *scalars)
                weights[index], exp_avg[index], exp_avg_sq[index] = updated
                self.evaluate(updated)
        mx.eval(weights)
        self.zero_grad()

    def _add_to_gradient(self, index: int, vector: np.ndarray) -> None:
        gradient = self.vectors("gradient")
        gradient[index] = gradient[index] + upload(vector)
        mx.eval(gradient[index])

    def _read_vectors(self, part: str, copy: bool) -> list[np.ndarray]:
        return [np.array(vector, copy=copy) for vector in self.vectors(part)]

    def _write_vectors(self, part: str, vectors: Iterator[np.ndarray]) -> None:
        self._vectors.pop(part, None)  # So that the old and the new are never held together.
        self._vectors[part] = list(map(upload, vectors))


def _adamw(
    weights: mx.array,
    gradient: mx.array,
    exp_avg: mx.array,
    exp_avg_sq: mx.array,
    gradient_factor: mx.array,
    decay_factor: mx.array,
    step_size: mx.array,
    bias_correction2: mx.array,
) -> tuple[mx.array, mx.array, mx.array]:
    """Returns the new weights and moments. The first four arguments are (size,), and the others are scalars."""
    beta1, beta2 = ADAM_BETAS
    gradient = gradient * gradient_factor
    exp_avg = beta1 * exp_avg + (1 - beta1) * gradient
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * mx.square(gradient)
    denominator = mx.sqrt(exp_avg_sq / bias_correction2) + ADAM_EPSILON
    weights = weights * decay_factor - step_size * exp_avg / denominator
    return weights, exp_avg, exp_avg_sq


_compiled_adamw = mx.compile(_adamw)
