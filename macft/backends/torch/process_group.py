"""`ProcessGroup` over `torch.distributed`, for the ranks that torchrun started.

Small arrays go through gloo on the host, so that they wait for no GPU. Gradients and a pipeline's activations go over a
`Link`: NCCL's if every rank has a card of its own and NCCL passes its self-check, and otherwise gloo's.
"""

import atexit
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor, distributed

from macft.backends.devices import Device
from macft.backends.process_group import RANK_TIMEOUT, LostRank, all_gather
from macft.backends.torch.arrays import from_host
from macft.errors import first_line
from macft.notices import notice

_CARD_BACKEND = "nccl"
_NO_CARD = 0
# The ranks have just met, so a wait this long means that the link hangs.
_CHECK_TIMEOUT = timedelta(seconds=120)
_CHECKED_VALUES = 1 << 20  # Enough for NCCL to set up the buffers that it uses for large messages.


@dataclass(frozen=True)
class Link:
    """Moves tensors between ranks by way of `device`, in their own dtype. It implements `Transport`."""

    group: distributed.ProcessGroup
    device: torch.device

    def dtype_name(self, values: Tensor) -> str:
        return str(values.dtype).removeprefix("torch.")

    def allocate(self, shape: tuple[int, ...], dtype_name: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype_name), device=self.device)

    def send(self, arrays: Sequence[Tensor], to: int) -> None:
        arrays = [values.to(self.device) for values in arrays]
        with _reporting_lost_ranks():
            for work in self._start(distributed.isend, arrays, to):
                work.wait()

    def receive(self, buffers: Sequence[Tensor], source: int) -> None:
        with _reporting_lost_ranks():
            for work in self._start(distributed.irecv, buffers, source):
                work.wait()

    def all_reduce_in_place(self, tensor: Tensor) -> None:
        total = tensor.to(self.device)
        with _reporting_lost_ranks(), self._on_device():
            distributed.all_reduce(total, group=self.group)
        if total is not tensor:
            tensor.copy_(total)

    def find_fault(self) -> str | None:
        """Sums known values, and passes them along the ranks and back. All ranks must call it."""
        rank = self.group.rank()
        size = self.group.size()

        def values_of(rank: int) -> Tensor:
            return torch.arange(_CHECKED_VALUES, dtype=torch.int32, device=self.device) + rank

        try:
            # The sum comes first, since NCCL needs every rank for a group's first operation.
            total = values_of(rank)
            with self._on_device():
                distributed.all_reduce(total, group=self.group, async_op=True).wait(_CHECK_TIMEOUT)
            is_right = torch.equal(total, size * values_of(0) + sum(range(size)))
            for source, destination in ((rank - 1, rank + 1), (rank + 1, rank - 1)):
                if source in range(size):
                    received = torch.zeros_like(total)
                    for work in self._start(distributed.irecv, [received], source):
                        work.wait(_CHECK_TIMEOUT)
                    is_right &= torch.equal(received, values_of(source))
                if destination in range(size):
                    for work in self._start(distributed.isend, [values_of(rank)], destination):
                        work.wait(_CHECK_TIMEOUT)
        except RuntimeError as error:
            return first_line(error)[:150]
        return None if is_right else "it changed the values that it carried"

    def _start(self, operation: Callable, tensors: Sequence[Tensor], peer: int) -> list[distributed.Work]:
        """Starts sends or receives. With NCCL, waiting for them holds up the card's stream, and not the host.

        As a batch, they use the group's one communicator and stream, so they run in the order of the calls. Single
        ones would each set up a communicator for their pair of ranks, with buffers of its own.
        """
        with self._on_device():
            operations = [distributed.P2POp(operation, tensor, peer, self.group) for tensor in tensors]
            return distributed.batch_isend_irecv(operations)

    def _on_device(self) -> AbstractContextManager[object]:
        """NCCL hangs unless the rank's own card is the current one."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


class TorchProcessGroup:
    def __init__(self, device: Device) -> None:
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=RANK_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._host_link = Link(distributed.new_group(backend="gloo", timeout=RANK_TIMEOUT), torch.device("cpu"))
        self.link = self._host_link

        has_nccl = distributed.is_backend_available(_CARD_BACKEND)
        cards, ranks_have_nccl = all_gather(self, _card_id(device), has_nccl).T.tolist()
        self.ranks_on_this_device = cards.count(cards[self.rank])
        """How many ranks use this rank's card, or have no card if this one has none."""
        # NCCL refuses two ranks on one card.
        if all(ranks_have_nccl) and _NO_CARD not in cards and len(set(cards)) == self.size:
            self._try_nccl(torch.device(device.name))

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        total = values.copy()
        self._host_link.all_reduce_in_place(from_host(total))
        return total

    def send(self, values: np.ndarray, to: int) -> None:
        self._host_link.send([from_host(values)], to)

    def receive(self, shape: tuple[int, ...], dtype: str, source: int) -> np.ndarray:
        values = np.empty(shape, dtype)
        self._host_link.receive([from_host(values)], source)
        return values

    def _try_nccl(self, card: torch.device) -> None:
        """Takes NCCL's link if it works on every rank. Trying it also allocates its buffers, ahead of the plan."""
        link = Link(distributed.new_group(backend=_CARD_BACKEND, timeout=RANK_TIMEOUT), card)
        fault = link.find_fault()
        faulty_ranks = np.flatnonzero(all_gather(self, fault is not None))
        if faulty_ranks.size:
            cause = fault or f"it failed on rank {faulty_ranks[0]}"
            notice(f"This does not work here, so a slower way is taken: NCCL ({cause}).")
        else:
            self.link = link


def _card_id(device: Device) -> int:
    """Returns a number for the physical card. An index would not do, since each rank may be shown other cards."""
    if device.kind != "cuda":
        return _NO_CARD
    uuid = str(torch.cuda.get_device_properties(device.name).uuid)
    return 1 + zlib.crc32(uuid.encode()) % (1 << 30)


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank from error
