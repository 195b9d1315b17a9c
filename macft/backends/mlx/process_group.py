"""The ranks that mlx.launch started."""

import mlx.core as mx
import numpy as np

from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup
from macft.backends.rank_watch import deadline, lost_rank
from macft.errors import MacftError, first_line


def join(device: Device) -> ProcessGroup:
    return MlxProcessGroup(device)


class MlxProcessGroup:
    def __init__(self, device: Device) -> None:
        try:
            with deadline():
                self._group = mx.distributed.init(strict=True)
        except RuntimeError as error:
            raise MacftError(f"Cannot reach the other ranks: {first_line(error)}") from error
        self.rank, self.size = self._group.rank(), self._group.size()

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.all_reduce_arrays([mx.array(values)])[0])

    def all_reduce_arrays(self, arrays: list[mx.array]) -> list[mx.array]:
        totals = [mx.distributed.all_sum(a, group=self._group, stream=mx.cpu) if a.size else a for a in arrays]
        return list(map(_awaited, totals))  # One at a time, so that every rank sends them in the same order.

    def send(self, values: np.ndarray, to: int) -> None:
        _awaited(mx.distributed.send(mx.array(values), to, group=self._group, stream=mx.cpu))

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        coming = mx.distributed.recv(shape, getattr(mx, dtype), source, group=self._group, stream=mx.cpu)
        return np.array(_awaited(coming))


def _awaited(array: mx.array) -> mx.array:
    try:
        with deadline():
            mx.eval(array)
    except RuntimeError as error:
        raise lost_rank() from error
    return array
