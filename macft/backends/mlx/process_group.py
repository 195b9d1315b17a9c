"""`ProcessGroup` over `mx.distributed`, for the ranks that mlx.launch started."""

import mlx.core as mx
import numpy as np

from macft.backends.process_group import LostRank, exit_after_timeout
from macft.errors import MacftError, first_line


class MlxProcessGroup:
    def __init__(self) -> None:
        try:
            with exit_after_timeout():
                self._group = mx.distributed.init(strict=True)
        except RuntimeError as error:
            raise MacftError(f"Cannot reach the other ranks: {first_line(error)}") from error
        self.rank = self._group.rank()
        self.size = self._group.size()

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        (total,) = self.all_reduce_arrays([mx.array(values)])
        return np.array(total)

    def all_reduce_arrays(self, arrays: list[mx.array]) -> list[mx.array]:
        """Sums arrays that are on the device, such as the gradient's, with no copy to NumPy."""
        totals = []
        for array in arrays:
            if array.size:
                array = mx.distributed.all_sum(array, group=self._group, stream=mx.cpu)
            totals.append(_evaluate(array))  # One at a time, so that every rank sends them in the same order.
        return totals

    def send(self, values: np.ndarray, to: int) -> None:
        _evaluate(mx.distributed.send(mx.array(values), to, group=self._group, stream=mx.cpu))

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        received = mx.distributed.recv(shape, getattr(mx, dtype), source, group=self._group, stream=mx.cpu)
        return np.array(_evaluate(received))


def _evaluate(array: mx.array) -> mx.array:
    """MLX is lazy, so this is where a rank waits for the others."""
    try:
        with exit_after_timeout():
            mx.eval(array)
    except RuntimeError as error:
        raise LostRank from error
    return array
