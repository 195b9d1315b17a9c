"""Counts the kernels that torch and Triton would launch on CUDA, with no GPU."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

# These only allocate, or make a view without declaring it.
_WITHOUT_A_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class _CountedOperations(TorchDispatchMode):
    def __init__(self, launches: Counter[str]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(
        self, operation: torch._ops.OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        name = operation.overloadpacket.__name__
        if not operation.is_view and name not in _WITHOUT_A_KERNEL:
            self._launches[name] += 1
        return operation(*args, **kwargs or {})


@contextmanager
def counting_launches() -> Iterator[Counter[str]]:
    """Counts each torch operation and each Triton kernel by name. Triton's are not run, so results mean nothing.

    An operation counts as one launch, though a sort takes several.
    """
    launches: Counter[str] = Counter()

    def launcher(kernel: KernelInterface, _grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *_, **__: launches.update([kernel.fn.__name__])

    with patch.object(KernelInterface, "__getitem__", launcher), _CountedOperations(launches):
        yield launches
