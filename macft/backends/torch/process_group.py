"""`ProcessGroup` over `torch.distributed`, for the ranks that torchrun started."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import distributed

from macft.backends.devices import Device
from macft.backends.process_group import RANK_TIMEOUT, LostRank
from macft.backends.torch.arrays import from_host


class TorchProcessGroup:
    def __init__(self, device: Device) -> None:
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=RANK_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        # Small sums go through gloo on the host, so that they wait for no GPU.
        self._gloo = distributed.new_group(backend="gloo", timeout=RANK_TIMEOUT)

        # NCCL needs a GPU for each rank.
        local_rank = os.environ.get("LOCAL_RANK", "0")
        has_own_gpu = device.name == f"cuda:{local_rank}" and distributed.is_nccl_available()
        (ranks_with_own_gpu,) = self.all_reduce(np.array([has_own_gpu], np.int32))
        self._nccl = None
        if ranks_with_own_gpu == self.size:
            self._nccl = distributed.new_group(backend="nccl", timeout=RANK_TIMEOUT)

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        total = values.copy()
        self._reduce(from_host(total), self._gloo)
        return total

    def all_reduce_in_place(self, tensor: torch.Tensor) -> None:
        """Sums a tensor that may be on a GPU, such as the gradient's."""
        if tensor.is_cpu:
            self._reduce(tensor, self._gloo)
        elif self._nccl is not None:
            self._reduce(tensor, self._nccl)
        else:
            total = self.all_reduce(tensor.cpu().numpy())
            tensor.copy_(from_host(total))

    def send(self, values: np.ndarray, to: int) -> None:
        with _reporting_lost_ranks():
            distributed.send(from_host(values), to, self._gloo)

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        values = np.empty(shape, dtype)
        with _reporting_lost_ranks():
            distributed.recv(from_host(values), source, self._gloo)
        return values

    def _reduce(self, tensor: torch.Tensor, group: distributed.ProcessGroup | None) -> None:
        with _reporting_lost_ranks():
            distributed.all_reduce(tensor, group=group)


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank from error
