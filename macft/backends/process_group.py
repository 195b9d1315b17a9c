"""`ProcessGroup`: the ranks that share a run, and the collective operations between them.

Only rank 0 reads and writes the run folder, and it broadcasts what the others need. So ranks need no common disk.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol, TypeVar

import numpy as np

from macft.adapters.adapter import Tensors
from macft.errors import MacftError

RANK_TIMEOUT = timedelta(seconds=float(os.environ.get("MACFT_RANK_TIMEOUT", "1800")))
"""How long a rank waits for the others before it gives up."""

T = TypeVar("T")


class ProcessGroup(Protocol):
    rank: int
    size: int

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """Sums a float32 or int32 array across the ranks."""

    def send(self, values: np.ndarray, to: int) -> None:
        """Sends an array to a neighbouring rank. It may block until that rank receives it."""

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        """Receives an array that a neighbouring rank sends."""


class SingleProcess:
    """The process group of a run with one rank."""

    rank = 0
    size = 1

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        return values

    def send(self, values: np.ndarray, to: int) -> None:
        raise AssertionError("There is no other rank.")

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        raise AssertionError("There is no other rank.")


class LostRank(MacftError):
    def __init__(self) -> None:
        super().__init__("Another rank has stopped or cannot be reached. Run the same command again to resume.")


def all_gather(group: ProcessGroup, *values: int) -> np.ndarray:
    """Returns every rank's values as an int32 array of shape (ranks, len(values))."""
    table = np.zeros((group.size, len(values)), np.int32)
    table[group.rank] = values
    return group.all_reduce(table)


def broadcast(group: ProcessGroup, value: T) -> T:
    """Returns rank 0's value, which must survive a round trip through JSON. The other ranks wait for rank 0 here."""
    encoded = b""
    if group.rank == 0:
        encoded = json.dumps(value).encode()
    # The other ranks add zeros, so each sum is rank 0's part: first the length, and then the bytes.
    (length,) = group.all_reduce(np.array([len(encoded)], np.int32))
    byte_values = np.zeros(length, np.int32)
    byte_values[: len(encoded)] = np.frombuffer(encoded, np.uint8)
    return json.loads(group.all_reduce(byte_values).astype(np.uint8).tobytes())


def broadcast_tensors(group: ProcessGroup, tensors: Tensors) -> Tensors:
    """Returns rank 0's tensors. The other ranks pass any tensors of the same names and shapes."""
    received = {}
    for name, tensor in tensors.items():
        if group.rank == 0:
            received[name] = group.all_reduce(np.asarray(tensor))
        else:
            received[name] = group.all_reduce(np.zeros(tensor.shape, np.float32))
    return received


@contextmanager
def exit_after_timeout() -> Iterator[None]:
    """Ends the process if the block outlasts `RANK_TIMEOUT`, since a blocked collective cannot be interrupted."""

    def give_up() -> None:
        print(f"Error: {LostRank()}", file=sys.stderr, flush=True)
        os._exit(2)

    timer = threading.Timer(RANK_TIMEOUT.total_seconds(), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
