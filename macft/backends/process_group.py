"""The processes that share a run. Only the first rank reads the run folder, so they need no common disk."""

import json
from typing import Any, Protocol

import numpy as np

from macft.adapters.adapter import Tensors


class ProcessGroup(Protocol):
    rank: int
    size: int

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """Adds float32 or int32 arrays across the ranks."""

    def send(self, values: np.ndarray, to: int) -> None:
        """To a neighbour. It may wait until that receives."""

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray: ...


class SingleProcess:
    rank, size = 0, 1

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        return values

    def send(self, values: np.ndarray, to: int) -> None:
        raise AssertionError("There is no other rank.")

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        raise AssertionError("There is no other rank.")


def all_gather(group: ProcessGroup, *values: int) -> np.ndarray:
    """[ranks, values]: each rank's int32 values."""
    table = np.zeros((group.size, len(values)), np.int32)
    table[group.rank] = values
    return group.all_reduce(table)


def broadcast(group: ProcessGroup, value: Any) -> Any:
    """For anything that JSON can hold. It also makes the other ranks wait for the first."""
    text = json.dumps(value).encode() if group.rank == 0 else b""
    codes = np.zeros(int(group.all_reduce(np.array([len(text)], np.int32))[0]), np.int32)
    codes[: len(text)] = np.frombuffer(text, np.uint8)
    return json.loads(group.all_reduce(codes).astype(np.uint8).tobytes())


def broadcast_tensors(group: ProcessGroup, tensors: Tensors) -> Tensors:
    """The other ranks give tensors of the same shapes."""
    return {
        name: group.all_reduce(np.zeros(value.shape, np.float32) if group.rank else np.asarray(value))
        for name, value in tensors.items()
    }
