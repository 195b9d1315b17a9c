"""What the two backends' AdamW optimizers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.parameters import ParameterLayout

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OptimizerStep:
    """The hyperparameters of one AdamW step, which the training loop computes on the host."""

    learning_rate: float
    weight_decay: float
    gradient_factor: float
    """Multiplies the gradient first, to undo the loss scale and to clip."""
    number: int
    """Counts the steps from 1, for Adam's bias correction."""


class FlatAdamW(ABC):
    """Owns the trained tensors and trains them with AdamW.

    Its state has four parts, all float32 and laid out as `layout` says: `weights`, `gradient`, `exp_avg` and
    `exp_avg_sq`. Each is allocated on first use, so a model that only generates holds the weights alone.
    """

    def __init__(self, layout: ParameterLayout) -> None:
        self._layout = layout

    @abstractmethod
    def allocate(self) -> None:
        """Claims all of training's lasting memory, so that a shortage shows in the first micro-batch."""

    @abstractmethod
    def zero_grad(self) -> None:
        """Clears the gradient."""

    @abstractmethod
    def gradient_norm(self) -> float:
        """Returns the L2 norm of the whole gradient."""

    @abstractmethod
    def step(self, step: OptimizerStep) -> None:
        """Updates the weights and the moments, and clears the gradient."""

    def state_dict(self, part: str, copy: bool = True) -> Tensors:
        """Returns one part of the state on the host. Without `copy`, the arrays may be views of the optimizer's."""
        tensors = self._layout.unflatten(self._read_vectors(part, copy))
        if part == "weights":
            return self._layout.with_output_scales(tensors, 1)
        return tensors

    def load_state_dict(self, part: str, tensors: Tensors) -> None:
        """Replaces one part of the state."""
        if part == "weights":
            tensors = self._layout.with_output_scales(tensors, -1)
        # A generator, so that the host holds one extra vector at a time.
        vectors = (self._layout.flatten(index, tensors) for index in range(len(self._layout.sizes)))
        self._write_vectors(part, vectors)

    def add_gradient(self, index: int, gradient: Tensors) -> None:
        """Adds to the gradient w.r.t. one vector. `gradient` has all of its tensors."""
        self._add_to_gradient(index, self._layout.flatten(index, gradient))

    @abstractmethod
    def _add_to_gradient(self, index: int, vector: np.ndarray) -> None:
        """Adds a vector from the host to the gradient's vector of this index."""

    @abstractmethod
    def _read_vectors(self, part: str, copy: bool) -> list[np.ndarray]:
        """Brings one part's vectors to the host."""

    @abstractmethod
    def _write_vectors(self, part: str, vectors: Iterator[np.ndarray]) -> None:
        """Puts one part's vectors on the device."""
