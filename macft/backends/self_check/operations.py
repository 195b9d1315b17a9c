"""What a backend offers the self-check. Each backend's `checks.py` module has these functions.

They run a case from `cases.py` through the code that training runs, and return NumPy arrays in the order of the case's
`expected`.
"""

from typing import Protocol

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.devices import Device
from macft.backends.self_check.cases import Arrays, AttentionCase, LossCase, MatmulCase, OptimizerCase


class Operations(Protocol):
    def quantized_matmul(self, device: Device, case: MatmulCase, fast: bool) -> Arrays:
        """Runs a quantized linear layer with LoRA, with the fast kernel or without."""

    def attention(self, device: Device, case: AttentionCase, varlen: bool) -> Arrays:
        """Runs attention over padded rows, or with `varlen` over sequences of variable length."""

    def decoding(self, device: Device, case: AttentionCase) -> np.ndarray:
        """Runs the same attention over a KV cache, through `cases.decode_in_parts`."""

    def loss(self, device: Device, case: LossCase) -> Arrays:
        """Runs the chunked lm_head."""

    def adamw(self, device: Device, case: OptimizerCase) -> tuple[Tensors, float]:
        """Takes the case's optimizer steps. Returns the weights after them, and the last gradient's norm."""

    def forget_compiled(self) -> None:
        """Drops whatever compiling the self-check's model has left in the framework."""
