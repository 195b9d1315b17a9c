"""The ranks that torchrun started."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import distributed

from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup
from macft.backends.rank_watch import RANK_TIMEOUT, lost_rank
from macft.backends.torch.arrays import from_host


def join(device: Device) -> ProcessGroup:
    return TorchProcessGroup(device)


class TorchProcessGroup:
    def __init__(self, device: Device) -> None:
        # Small sums go through gloo on the host, so that they wait for no GPU. Ranks that share a GPU cannot use NCCL.
        owns_a_gpu = device.name == f"cuda:{os.environ.get('LOCAL_RANK', '0')}" and distributed.is_nccl_available()
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=RANK_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        self._host = distributed.new_group(backend="gloo", timeout=RANK_TIMEOUT)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        all_own_one = self.all_reduce(np.array([owns_a_gpu], np.int32))[0] == self.size
        self._gpus = distributed.new_group(backend="nccl", timeout=RANK_TIMEOUT) if all_own_one else None

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        total = values.copy()
        self._reduce(from_host(total), self._host)
        return total

    def all_reduce_in_place(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu or self._gpus is not None:
            self._reduce(tensor, self._host if tensor.is_cpu else self._gpus)
        else:
            tensor.copy_(from_host(self.all_reduce(tensor.cpu().numpy())))

    def send(self, values: np.ndarray, to: int) -> None:
        with _among_ranks():
            distributed.send(from_host(values), to, self._host)

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        values = np.empty(shape, dtype)
        with _among_ranks():
            distributed.recv(from_host(values), source, self._host)
        return values

    def _reduce(self, tensor: torch.Tensor, group: distributed.ProcessGroup | None) -> None:
        with _among_ranks():
            distributed.all_reduce(tensor, group=group)


@contextmanager
def _among_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise lost_rank() from error
