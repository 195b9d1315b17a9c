"""`Transport`: how a pipeline's activations and their gradients get from one stage to the next."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from macft.backends.process_group import ProcessGroup

ValuesT = TypeVar("ValuesT")


class Transport(Protocol[ValuesT]):
    """Moves the arrays that a `ModelRunner` gives and takes at the two ends of its blocks."""

    def dtype_name(self, values: ValuesT) -> str:
        """Returns `float32`, `float16` or `bfloat16`."""

    def allocate(self, shape: tuple[int, ...], dtype_name: str) -> ValuesT:
        """Makes room for an array that will be received. This is the only step that may exhaust the device's memory."""

    def send(self, arrays: Sequence[ValuesT], to: int) -> None:
        """Sends arrays to a neighbouring rank. It may block the host or the device until that rank receives them."""

    def receive(self, buffers: Sequence[ValuesT], source: int) -> None:
        """Fills these buffers with what a neighbouring rank sends."""


class HostTransport:
    """Sends NumPy arrays through the process group."""

    def __init__(self, stages: ProcessGroup) -> None:
        self._stages = stages

    def dtype_name(self, values: np.ndarray) -> str:
        return values.dtype.name

    def allocate(self, shape: tuple[int, ...], dtype_name: str) -> np.ndarray:
        return np.empty(shape, dtype_name)

    def send(self, arrays: Sequence[np.ndarray], to: int) -> None:
        for values in arrays:
            self._stages.send(np.ascontiguousarray(values), to)

    def receive(self, buffers: Sequence[np.ndarray], source: int) -> None:
        for buffer in buffers:
            buffer[...] = self._stages.receive(buffer.shape, buffer.dtype.name, source)
